"""Runs the searches for several trials side by side, and stores what they find."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import redaction
from ..config.identity import identified, input_paths, measuring_version, with_digests
from ..config.paths import locate_recipe
from ..definitions import Fix, Sweep, Trial
from ..errors import InputError, MachineryError
from ..judging.results import Result, Results, result_of
from ..reports import wording
from ..running import inspection
from ..running.console import say
from ..running.progress import Progress
from ..running.training import Training
from ..scheduling.addresses import executor_for, is_this_machine
from ..scheduling.executor import Executor
from ..scheduling.work import Work
from ..store import PLAN_FORMAT
from ..workers.schema.spec import PLAN_KEYS
from . import remedies
from .search import Asking, Cure, ModuleSearch, Search


def fix_trials(
    results: Results, failed: list[Result], address: str
) -> Iterator[tuple[Result, Fix | MachineryError]]:
    """Yields each trial's fix once it is stored, or else the error that cut its search short."""
    try:
        stored = redaction.revealed(results.sweep)
    except redaction.NotRevealed as error:
        raise InputError(str(error)) from None
    failed = [replace(result, trial=redaction.revealed(result.trial)) for result in failed]
    sweep = replace(stored, trials=[result.trial for result in failed], twins=True)
    _require_inputs(sweep, here=is_this_machine(address))
    sweep = with_digests(replace(sweep, digests={}, sources={}))  # the recipe may have changed since
    with executor_for(sweep, address) as executor:
        machine, digests = executor.survey()
        sweep = replace(sweep, machine=machine, digests=sweep.digests | digests)
        executor.require_room(max(trial.spec.world_size for trial in sweep.trials))
        # The sweep as a whole read its keys; these trials alone need not.
        found = inspection.look(sweep.trials, executor, check_keys=False)
        inspection.set_aside_other_runs(found, stored.trials, results.store)
        yield from _Fixer(results, sweep, executor).run(failed)


def _require_inputs(sweep: Sweep, here: bool) -> None:
    if not Path(sweep.directory).is_dir():
        raise InputError(
            f"The sweep was run in {sweep.directory}, which is not here. Run it again where its recipe is."
        )
    for spec in (trial.spec for trial in sweep.trials):
        if spec.recipe.startswith(("/", "script:/")):
            locate_recipe(spec.recipe, [Path()], must_be_here=True)
        for path in input_paths(spec).values():
            if here and not Path(path).exists():
                raise InputError(f"{path}: the sweep read this, but it is not here.")


class _Fixer:
    def __init__(self, results: Results, sweep: Sweep, executor: Executor) -> None:
        self._store, self._sweep, self._executor = results.store, sweep, executor
        self._new_seed = max(trial.spec.seed for trial in results.sweep.trials) + 1
        self._training = Training(sweep, self._store, executor, Progress())

    def run(self, failed: list[Result]) -> Iterator[tuple[Result, Fix | MachineryError]]:
        searches = [Search(result.trial, self._new_seed) for result in failed]
        active: dict[int, Asking[Cure | None]] = {
            index: search.run() for index, search in enumerate(searches)
        }
        answers: dict[int, Any] = dict.fromkeys(active)
        while active:
            asked = {}
            for index in list(active):
                try:
                    asked[index] = active[index].send(answers[index])
                except StopIteration as stop:
                    del active[index]
                    yield failed[index], self._record(failed[index], searches[index], stop.value)
                except MachineryError as error:  # the other searches go on
                    del active[index]
                    yield failed[index], error
            answers = self._answer(asked, failed)

    def _answer(self, asked: dict[int, list[Trial] | ModuleSearch], failed: list[Result]) -> dict[int, Any]:
        works, ids = {}, {}
        for index, question in asked.items():
            trials = question.meanwhile if isinstance(question, ModuleSearch) else question
            named = identified(replace(self._sweep, trials=trials), self._sweep.machine).trials
            self._training.add(named)
            if isinstance(question, ModuleSearch):
                title = wording.title(failed[index].trial)
                works[index] = Work(question.spec, question.request, title, urgent=True)
                say(f"Replaying step {question.request.step} of {title}")
            else:
                ids[index] = [trial.id for trial in named[: len(trials)]]
        outcomes = self._training.run(list(works.values()))
        return {index: outcomes[work].reply for index, work in works.items()} | {
            index: [(self._result(id_), self._result(self._training.trials[id_].twin)) for id_ in ids[index]]
            for index in ids
        }

    def _result(self, trial_id: str | None) -> Result | None:
        trials = self._training.trials
        return (
            result_of(self._store, trials[trial_id], trials.get(trials[trial_id].twin or ""))
            if trial_id
            else None
        )

    def _record(self, failed: Result, search: Search, cure: Cure | None) -> Fix | MachineryError:
        if cure is None and search.errors:
            return MachineryError(f"The search for {failed.trial.id} met an error: {search.errors[0]}")
        fix = _described(cure, failed, search) if cure else Fix(summary=_why_not(search), tried=search.tried)
        if cure and fix.plan:
            plan = {
                "format": PLAN_FORMAT,
                "recipe": failed.trial.recipe,
                "precision": fix.precision,
                "fp32_modules": fix.fp32_modules,
                "cast_modules": fix.cast_modules,
                **{key: getattr(fix, key) for key in PLAN_KEYS if getattr(fix, key)},
                "verified": fix.verified,
                "settings": {key: value for key, value in cure.changes.items() if "." in key},
            }
            self._store.save_text(fix.plan, json.dumps(redaction.hidden(plan), indent=2) + "\n")
        fix = replace(fix, measured_by=measuring_version())
        self._store.save_fix(failed.trial.id, fix)
        return fix


def _described(cure: Cure, failed: Result, search: Search) -> Fix:
    spec, measured = cure.result.trial.spec, cure.result.measured
    words = remedies.in_words(cure.changes, failed.trial.spec.precision)
    peak, before = cure.result.metrics["peak_bytes"], failed.metrics["peak_bytes"]
    return Fix(
        **{key: getattr(spec, key) for key in PLAN_KEYS},
        overrides=[wording.override(key, value) for key, value in cure.changes.items()],
        verified=cure.verified,
        precision=spec.precision,
        summary=f"{words[0].upper()}{words[1:]}.",
        fp32_share=measured.fp32_parameters
        / max(1, measured.trained_parameters + measured.frozen_parameters),
        peak_bytes=peak,
        # A trial that broke before its first update never held its optimizer's state.
        extra_bytes=peak - before if peak and before and any(failed.measured.applied) else None,
        seeds=cure.seeds,
        plan=f"plans/{failed.trial.id}.json",
        tried=search.tried,
    )


def _why_not(search: Search) -> str:
    baseline = search.baseline
    assert baseline
    fault = baseline.judgement.fault or baseline.outlook
    if not baseline.needs_fix:
        return f"With today's recipe, data and machine it is {baseline.verdict}. Run the sweep again."
    if fault and fault.kind in remedies.BEYOND_PRECISION:
        return remedies.BEYOND_PRECISION[fault.kind]
    return (
        f"Nothing helped, and nothing was changed. Tried: {'; '.join(search.tried) or 'no remedy applies'}."
    )
