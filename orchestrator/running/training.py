"""Trains trials until each has its verdict: with its twin, and with noise runs where a gap needs them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.identity import Namer, measuring_version
from ..definitions import Fix, Sweep, Trial
from ..judging.results import judge_stored
from ..redaction import hidden
from ..reports import wording
from ..scheduling.executor import Executor
from ..scheduling.work import Ended, News, Outcome, Printed, Progressed, Started, Work
from ..store import Store
from ..workers.schema.messages import Doing, Event, Failure, Stepped, TrainRequest
from ..workers.schema.records import Fault, Measurements
from ..workers.schema.vocabulary import Kind, Status
from .lineage import Lineages
from .progress import Progress

if TYPE_CHECKING:
    from ..tracking.live import LiveTracker


def is_stale(stored: Measurements | Fix | None) -> bool:
    return stored is not None and stored.measured_by != measuring_version()


def is_settled(measured: Measurements | None) -> bool:
    """Whether resuming can keep the result. An error says nothing about the set-up, so it is tried again."""
    return measured is not None and measured.status != Status.ERROR and not is_stale(measured)


class Training:
    def __init__(self, sweep: Sweep, store: Store, executor: Executor, progress: Progress) -> None:
        self.trials: dict[str, Trial] = {}
        self.tracker: LiveTracker | None = None
        self._sweep, self._store, self._executor, self._progress = sweep, store, executor, progress
        self._namer, self._lineages = Namer(sweep), Lineages(sweep, store)
        self._former_ids: dict[str, list[str]] = {}
        self._dependants: dict[str, dict[str, None]] = defaultdict(dict)
        self._first_seeds: dict[tuple[str, str], str] = {}
        self._waiting: list[Work] = []
        self._trial_of: dict[Work, Trial] = {}
        self._steps: dict[Work, list[Event]] = {}
        self._pending: set[tuple[str, int]] = set()
        self._tried: set[tuple[str, int]] = set()
        self._unjudged: set[str] = set()

    def add(self, trials: Iterable[Trial]) -> bool:
        """Each one's twin must be among them. Returns whether anything has to run."""
        new = {trial.id: self._sharing_a_look(trial) for trial in trials if trial.id not in self.trials}
        self.trials |= new
        self._former_ids |= self._lineages.note(list(new.values()))
        self._unjudged |= set(new)
        self._progress.total += len(new)
        for trial in new.values():
            if trial.twin and not trial.over_budget:
                self._dependants[trial.twin][trial.id] = None
        for trial in new.values():
            if not trial.over_budget:
                for needed in filter(None, (self.trials.get(trial.twin or ""), trial)):
                    self._need(needed)
        for trial in new.values():
            self._follow_up(trial.id, quietly=True)
        return bool(self._waiting)

    def _sharing_a_look(self, trial: Trial) -> Trial:
        first = self._first_seeds.setdefault((trial.recipe, repr(replace(trial.spec, seed=0))), trial.id)
        return replace(trial, leaks_from=None if first == trial.id else first)

    def run(self, others: Sequence[Work] = ()) -> dict[Work, Outcome]:
        """Runs other work beside the trials, and returns its outcomes."""
        outcomes: dict[Work, Outcome] = {}
        self._waiting += others
        if not self._waiting:
            return outcomes
        self._release()
        with closing(self._progress.follow(self._executor.run())) as updates:
            for update in updates:
                if update and update.work in others:
                    if isinstance(update, Ended):
                        outcomes[update.work] = update.outcome
                elif isinstance(update, Started):
                    self._started(update.work)
                elif isinstance(update, Progressed):
                    self._progressed(update.work, update.events)
                elif isinstance(update, Ended):
                    self._ended(update.work, update.outcome)
                    self._release()
        return outcomes

    def _release(self) -> None:
        for work in self._waiting:
            self._executor.add(work)
        self._waiting.clear()

    def _need(self, trial: Trial) -> None:
        key = (trial.id, trial.spec.replica)
        if key in self._tried or is_settled(self._store.measurements(*key)):
            return
        self._tried.add(key)
        self._pending.add(key)
        train, folder = trial.spec.train, None
        if train.checkpoint_every or train.save_weights:
            base = self._sweep.resources.checkpoint_dir or self._store.folder / "checkpoints"
            folder = str(Path(base, trial.id).absolute())
        title = wording.title(trial) + (" (noise run)" if trial.spec.replica else "")
        work = Work(
            trial.spec,
            TrainRequest(folder, seeks_leaks=trial.leaks_from is None),
            title,
            urgent=bool(trial.spec.replica),
        )
        work.former_ids = self._former_ids.get(trial.id, [])
        self._trial_of[work] = trial
        self._waiting.append(work)

    def _started(self, work: Work) -> None:
        trial, self._steps[work] = self._trial_of[work], []
        if self.tracker and not trial.spec.replica:
            self.tracker.started(hidden(trial))

    def _progressed(self, work: Work, news: list[News]) -> None:
        trial = self._trial_of[work]
        for event in news:
            if isinstance(event, Printed):
                self._save_log(trial, event.log)
            elif not isinstance(event, Doing):
                self._steps[work].append(event)
                if self.tracker and not trial.spec.replica:
                    self.tracker.event(trial, event)

    def _save_log(self, trial: Trial, log: str) -> None:
        if log and not trial.spec.replica:
            self._store.save_text(f"logs/{trial.id}.log", hidden(log))

    def _ended(self, work: Work, outcome: Outcome) -> None:
        trial, events = self._trial_of.pop(work), self._steps.pop(work, [])
        reply = outcome.reply
        measured = _cut_short(work, reply, events) if isinstance(reply, Failure) else reply
        assert isinstance(measured, Measurements)
        measured.measured_by = measuring_version()
        earlier = self._store.measurements(trial.id, trial.spec.replica)
        if measured.status == Status.ERROR and earlier and earlier.status != Status.ERROR:
            self._store.hold(trial, measured)  # a stale result says more than an error
        else:
            self._store.save(trial, measured)
        self._save_log(trial, outcome.log + measured.traceback)
        self._pending.discard((trial.id, trial.spec.replica))
        if self.tracker and not trial.spec.replica:
            self.tracker.finished(hidden(trial))
        for trial_id in (trial.id, *self._dependants[trial.id]):
            self._follow_up(trial_id)

    def _follow_up(self, trial_id: str, quietly: bool = False) -> None:
        """Starts whatever the verdict still waits for, or else announces it."""
        if trial_id not in self._unjudged or (trial_id, 0) in self._pending:
            return
        trial = self._with_twin_that_fits(self.trials[trial_id])
        twin = self.trials.get(trial.twin or "")
        judgement = judge_stored(self._store, trial, twin)
        if judgement is None:
            return
        if twin and twin.twin and twin.id in self._unjudged and not trial.over_budget:
            return  # it shares the faults of a twin that is not fp32
        if twin and not trial.over_budget:
            noise_runs = judgement.needs_replicas
            if judgement.gap is not None:  # the verdict rests on those that are stored, too
                noise_runs = max(noise_runs, len(self._store.replicas(twin.id)))
            for number in range(1, noise_runs + 1):
                self._need(self._replica(twin, number))
            if any((twin.id, number) in self._pending for number in range(noise_runs + 1)):  # 0 is the twin
                return
        self._unjudged.remove(trial_id)
        if quietly:
            self._progress.done += 1
        else:
            self._progress.judged(trial, judgement)
        if trial.twin:
            for dependant in list(self._dependants[trial_id]):
                self._follow_up(dependant, quietly)

    def _replica(self, twin: Trial, number: int) -> Trial:
        measured, train = self._store.measurements(twin.id), twin.spec.train
        steps = train.step_limit or len(measured.losses if measured else ()) or None
        train = replace(
            train,
            steps=steps,
            max_seconds=None,
            validate_every=steps if train.validate_every else None,  # only the final held-out loss counts
            checkpoint_every=None,
            save_weights=False,
        )
        return replace(twin, spec=replace(twin.spec, replica=number, train=train))

    def _with_twin_that_fits(self, trial: Trial) -> Trial:
        """A twin that ran out of memory gives way to one with micro-batches of half the size."""
        while (twin := self.trials.get(trial.twin or "")) and (run := self._store.measurements(twin.id)):
            own, micro_batches = self._store.measurements(trial.id), 2 * twin.spec.train.accumulate
            if _had_room(run) or not own or not _had_room(own) or (twin.id, 0) in self._pending:
                break
            if not own.batch_size or own.batch_size % (micro_batches * twin.spec.world_size):
                break
            spec = replace(twin.spec, train=replace(twin.spec.train, accumulate=micro_batches))
            settings = twin.settings | {"train.accumulate": micro_batches}
            smaller = self._namer.named(Trial(spec, twin.recipe, twin.wrap, settings, added=True))
            trial = self.trials[trial.id] = replace(trial, twin=smaller.id)
            self._dependants[smaller.id][trial.id] = None
            self.add([smaller])
        return trial


def _had_room(measured: Measurements) -> bool:
    return measured.fault is None or measured.fault.kind != Kind.OUT_OF_MEMORY


def _cut_short(work: Work, failure: Failure, events: list[Event]) -> Measurements:
    """A trial that left no result still reported its steps."""
    tries = f" It was tried {work.attempts} times." if work.attempts > 1 else ""
    measured = Measurements(status=Status.ERROR, reason=failure.reason + tries)
    steps = [event for event in events if isinstance(event, Stepped)]
    if steps and steps[0].step == 0:  # a resumed trial's are not its whole history
        for event in steps:
            measured.add(event.record)
    if failure.out_of_memory:
        measured.status = Status.FAILED
        measured.fault = Fault(Kind.OUT_OF_MEMORY, step=len(measured.losses), message=measured.reason)
    return measured
