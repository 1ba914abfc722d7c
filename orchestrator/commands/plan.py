"""`orchestrate plan`: predicts each set-up's memory and cost. Needs neither Ray nor the hardware."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from ..config.identity import Namer, input_paths
from ..config.overrides import parse_override
from ..config.question import Question, as_chosen, load_question
from ..config.revisions import model_named_in
from ..definitions import Sweep, Trial
from ..judging.budget import usable_bytes
from ..judging.cost.forecasts import forecast_of
from ..redaction import hidden
from ..reports import wording
from ..reports.prediction import Plan, Row, plan_json, plan_table, row_in_brief
from ..running import inspection
from ..running.console import say
from ..running.planning import traced
from ..scheduling.here import Here
from ..workers.schema.messages import PlanRequest
from .dry_run import named_without_hardware
from .sweep import with_budget


def run(arguments: Namespace) -> int:
    overrides = with_budget(arguments)
    question = load_question(arguments.config, overrides)
    sweep = named_without_hardware(question.sweep)
    plan = Plan(sweep, _rows(question, sweep), ranked=question.of_a_recipe)
    if not question.of_a_recipe:
        plan = replace(plan, proof=["orchestrate", "sweep", arguments.config, *overrides])
    elif plan.cheapest:
        plan = replace(plan, proof=_check_command(plan.cheapest.trial, overrides))
    plan = hidden(plan)
    print(plan_json(plan) if arguments.format == "json" else plan_table(plan))
    return 0


def _rows(question: Question, sweep: Sweep) -> list[Row]:
    trials, namer = [trial for trial in sweep.trials if not trial.added], Namer(sweep)
    unread = list(map(_with_weights_unread, trials))
    request = PlanRequest(
        [trial.spec for trial in unread],
        usable_bytes(sweep.memory) if sweep.memory else None,
        finds_largest_batch=not question.chooses_accumulation,
        chooses_accumulation=question.chooses_accumulation,
        chooses_checkpointing=question.chooses_checkpointing,
    )
    rows = []
    with Here(sweep, device="cpu") as here:
        inspection.say_notes(inspection.look(unread, here))
        for found in traced(request, here):
            trial = trials[found.index]
            if (chosen := replace(found.spec, model=trial.spec.model)) != trial.spec:
                trial = namer.named(replace(as_chosen(trial, chosen), twin=None))
            trial = replace(trial, forecast=forecast_of(trial.spec, found.prediction, sweep.gpu))
            rows.append((found.index, Row(trial, found.prediction, sweep)))
            if question.of_a_recipe or sweep.gpu:
                say(row_in_brief(rows[-1][1]))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0])]


def _with_weights_unread(trial: Trial) -> Trial:
    """Sizes come from a model's config, so that planning a large one downloads and loads nothing large."""
    model = trial.spec.model
    if not model_named_in(trial.spec) or model.get("weights") not in (None, "pretrained"):
        return trial
    return replace(trial, spec=replace(trial.spec, model=model | {"weights": "unread"}))


def _check_command(trial: Trial, overrides: list[str]) -> list[str]:
    chosen = {parse_override(word).key: word for word in (*overrides, *wording.overrides_of(trial))}
    folder = input_paths(trial.spec).get("recipe")
    if folder and not any(file.suffix in (".safetensors", ".bin") for file in Path(folder).iterdir()):
        chosen["model.weights"] = "model.weights=random"
    return ["orchestrate", "check", trial.recipe, *chosen.values()]
