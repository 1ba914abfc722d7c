"""search=cheapest: which trials must run next, for the recommendation to be the whole grid's."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..definitions import Sweep, Trial
from ..workers.schema import thresholds
from ..workers.schema.vocabulary import Kind, Verdict
from .cost import step_time
from .cost.forecasts import gpu_seconds_a_row
from .recommendations import candidates, variants_of
from .result import Result, set_up_of

# A plan's peak is within 0.1% of a trial's on the built-in recipes, and tests hold it to 5% on odd ones.
_MEMORY_MARGIN = 0.1
_OF_NUMBERS = (
    Kind.OVERFLOW,
    Kind.NONFINITE,
    Kind.DTYPE_MISMATCH,
    Kind.UNSUPPORTED_OP,
)  # faults that no way of recomputing prevents


@dataclass
class Standing:
    due: list[Trial] = field(default_factory=list)
    needless: dict[str, str] = field(default_factory=dict)  # by id, why; final once nothing is due


def standing_of(sweep: Sweep, results: dict[str, Result]) -> Standing:
    standing = Standing()
    for trials in variants_of(sweep.trials):
        if all(trial.added for trial in trials):
            unrun = [trial.id for trial in trials if trial.id not in results]
            standing.needless |= dict.fromkeys(unrun, "No trial that ran needed it as a twin.")
        else:
            _advance(standing, _Ranking(sweep, trials, results), trials, results)
    return standing


def _advance(
    standing: Standing, ranking: "_Ranking", trials: list[Trial], results: dict[str, Result]
) -> None:
    set_ups: dict[tuple[Any, ...], list[Trial]] = defaultdict(list)
    for trial in trials:
        set_ups[set_up_of(trial)].append(trial)
    ran = [results[trial.id] for trial in trials if trial.id in results]
    open_set_ups = []
    for seeds in set_ups.values():
        if not (unrun := [trial for trial in seeds if trial.id not in results]):
            continue
        if reason := next(_ruled_out(seeds, results, ran), "") or ranking.why_too_dear(unrun[0]):
            standing.needless |= {trial.id: reason for trial in unrun}
        else:  # one seed first, as its failure spares the others
            open_set_ups.append(unrun if len(unrun) < len(seeds) else unrun[:1])
    # Whichever wins costs at least as much as the cheapest that is open, so all that tie with that must run.
    least = min((ranking.cost(seeds[0]) for seeds in open_set_ups), default=0.0)
    standing.due += [t for seeds in open_set_ups for t in seeds if ranking.cost(t) <= least * ranking.slack]


def _ruled_out(seeds: list[Trial], results: dict[str, Result], ran: list[Result]) -> Iterator[str]:
    for trial in seeds:
        if (result := results.get(trial.id)) and not result.holds:
            yield f"Its set-up did not hold with seed={trial.spec.seed} ({trial.id})."
        wrap = trial.spec.wrap
        if not wrap.checkpoint or wrap.backend != "torch":
            continue
        plain = replace(
            trial.spec, wrap=replace(wrap, checkpoint=0, offload_activations=False, order="inside")
        )
        for other in ran:
            fault = other.measured.fault
            at_once = fault and fault.step == 0 and fault.kind in _OF_NUMBERS
            if at_once and other.verdict == Verdict.BROKEN and other.trial.spec == plain:
                yield f"It broke at once without checkpointing ({other.trial.id}), which changes no number."


class _Ranking:
    """The measure by which the grid would choose, as it is predicted, and how far that can be trusted."""

    def __init__(self, sweep: Sweep, trials: list[Trial], results: dict[str, Result]) -> None:
        holding = candidates(trials, results, sweep.memory)
        self._by_time = any(gpu_seconds_a_row(trial) for trial in trials)
        on_a_cpu = sweep.machine.device == "cpu"
        if self._by_time and sweep.gpu:
            # A GPU's sweep goes by measured times, and both predictions may be off.
            error = 0.0 if on_a_cpu else step_time.expected_error(sweep.gpu)
            self.slack = thresholds.SAME_SPEED * (1 + error) / (1 - error)
            costs = {result.trial.id: self.cost(result.trial) for result in holding}
            self._trusted = on_a_cpu or all(gpu_seconds_a_row(trial) for trial in trials)
        else:
            self.slack = thresholds.SAME_MEMORY / (1 - _MEMORY_MARGIN)
            costs = {result.trial.id: result.metrics["peak_bytes"] or math.inf for result in holding}
            self._trusted = on_a_cpu and all(self._as_predicted(result) for result in holding)
        self._best = min(costs.items(), key=lambda item: item[1], default=("", math.inf))

    def cost(self, trial: Trial) -> float:
        """By time, a set-up with no prediction comes last, as in the grid. By memory, it must be tried."""
        if self._by_time:
            return gpu_seconds_a_row(trial) or math.inf
        forecast = trial.forecast
        return 0.0 if forecast is None or forecast.rests_on_assumptions else forecast.peak_bytes or 0.0

    def _as_predicted(self, result: Result) -> bool:
        return (result.metrics["peak_bytes"] or 0) >= self.cost(result.trial) * (1 - _MEMORY_MARGIN / 2)

    def why_too_dear(self, trial: Trial) -> str:
        """Empty while it could still win, or tie."""
        proven, least = self._best
        if not self._trusted or self.cost(trial) <= least * self.slack:
            return ""
        measure = "GPU time" if self._by_time else "memory"
        return f"A set-up that is predicted to need less {measure} was proven ({proven})."
