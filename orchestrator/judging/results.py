"""A sweep folder, judged: what every report is drawn from."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

from ..definitions import Sweep, Trial
from ..errors import InputError
from ..store import Store, without_secrets
from ..workers.schema.records import Finding, Measurements
from ..workers.schema.vocabulary import Status, Verdict
from . import findings, margins, metrics, outlooks, recommendations
from .cost.forecasts import cost_metrics
from .recommendations import Recommendation
from .result import Result, set_up_of
from .result import worst as worst
from .verdicts import VERDICTS, Judgement, judge


def judge_stored(store: Store, trial: Trial, twin: Trial | None) -> Judgement | None:
    """None until the trial has finished."""
    if reason := trial.over_budget or trial.passed_over:
        return Judgement(Verdict.SKIPPED, reason)
    measured = findings.measurements_of(store, trial)
    if measured is None:
        return None
    exact = twin is None or twin.spec.train.accumulate == trial.spec.train.accumulate
    # A quantised trial's twin is not fp32, and has a verdict of its own.
    of_twin = judge_stored(store, twin, None) if twin and twin.twin else None
    twins_run, replicas = store.measurements(trial.twin), store.replicas(trial.twin)
    return judge(trial.spec, measured, twins_run, replicas, exact, of_twin)


def result_of(store: Store, trial: Trial, twin: Trial | None) -> Result | None:
    judgement = judge_stored(store, trial, twin)
    if judgement is None:
        return None
    measured = findings.measurements_of(store, trial) or Measurements(status=Status.SKIPPED)
    figures = metrics.summarise(trial.spec, measured, judgement.gap) | {"parted_at": judgement.parted_at}
    warnings = margins.warnings_for(measured, judgement, figures)
    # A run that has failed already needs no forecast.
    outlook = None if judgement.fault else outlooks.outlook_of(trial.spec, measured, figures)
    return Result(trial, measured, judgement, figures, warnings, store.fix(trial.id), outlook)


class Results:
    def __init__(self, store: Store, sweep: Sweep | None = None) -> None:
        self.store, self.sweep = store, without_secrets(sweep) if sweep else store.sweep()
        trials = {trial.id: trial for trial in self.sweep.trials}
        judged = [result_of(store, trial, trials.get(trial.twin or "")) for trial in trials.values()]
        priced = [replace(r, metrics=r.metrics | cost_metrics(r.trial, self.sweep)) for r in judged if r]
        self.finished = findings.with_findings(_with_lr_sensitivity(priced), self.sweep.accept)
        self.by_id = {result.trial.id: result for result in self.finished}
        self.unfinished = [trial for trial in trials.values() if trial.id not in self.by_id]

    def twin_of(self, result: Result) -> Result | None:
        return self.by_id.get(result.trial.twin or "")

    def find(self, prefix: str) -> Result:
        found = [result for result in self.finished if result.trial.id.startswith(prefix.lower())]
        if len(found) != 1:
            how_many = f"{len(found)} finished trials" if found else "no finished trial"
            raise InputError(
                f'"{prefix}" names {how_many} in {self.store.folder}. `orchestrate report` lists them.'
            )
        return found[0]

    @cached_property
    def ranks_by_prediction(self) -> bool:
        """Whether the trials ran on a CPU, and have predicted GPU times."""
        return any(result.emulated and result.metrics.get("gpu_step_seconds") for result in self.finished)

    @cached_property
    def findings(self) -> list[tuple[Result, Finding]]:
        """Each once for its recipe, with the first trial that has it."""
        return findings.once_for_each_recipe(self.finished)

    @cached_property
    def counts(self) -> dict[str, int]:
        verdicts = [result.verdict for result in self.finished]
        return {verdict: verdicts.count(verdict) for verdict in VERDICTS if verdict in verdicts}

    @cached_property
    def recommendations(self) -> list[Recommendation]:
        """One for each variant of each recipe, in the grid's order."""
        return recommendations.recommend(self.sweep, self.by_id)

    @cached_property
    def recommended(self) -> dict[str, Result]:
        """For each recipe, the winner of its first variant that has one."""
        found: dict[str, Result] = {}
        for recommendation in self.recommendations:
            if recommendation.result:
                found.setdefault(recommendation.recipe, recommendation.result)
        return found


def _with_lr_sensitivity(results: list[Result]) -> list[Result]:
    """Wortsman et al. 2023: the mean over learning rates of min(final loss, first loss), less the best."""
    groups: dict[tuple[Any, ...], list[Result]] = defaultdict(list)
    for result in results:
        first = result.metrics["first_loss"]
        if "train.lr" in result.trial.settings and first is not None and math.isfinite(first):
            groups[*set_up_of(result.trial, "train.lr"), result.trial.spec.seed].append(result)
    sensitivity: dict[str, float] = {}
    for group in groups.values():
        reached = [
            min(
                r.metrics["first_loss"],
                r.metrics["final_loss"] if r.measured.status == Status.FINISHED else math.inf,
            )
            for r in group
        ]
        if len(group) > 1:
            sensitivity |= {result.trial.id: fmean(reached) - min(reached) for result in group}
    return [
        replace(result, metrics=result.metrics | {"lr_sensitivity": sensitivity[result.trial.id]})
        if result.trial.id in sensitivity
        else result
        for result in results
    ]
