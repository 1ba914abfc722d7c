"""The probes that ask whether a model sees what it must not, and whether its loss scores what was meant."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from ...diagnosis import exceptions
from ...diagnosis.leaks.study import Leak, Study, Unclear
from ...diagnosis.moment import Moment
from ...diagnosis.origins import Site
from ...schema import thresholds
from ...schema.records import Fault, Finding, Reach
from ...schema.vocabulary import Mistake, Severity, State
from ...watch.probe import Found, Probe, Unseen
from ...watch.schedules import Pace
from ...watch.watch import Watch

DRAWN = 10  # places on each side of a leak's picture. Each takes a forward pass
Verdicts = list[Finding | Fault] | None  # None where the run promises nothing of the kind
_BY_CHOICE = " It goes by a choice that the model makes, as in a router with a capacity."


class LeakProbe(Probe):
    """Looks once, at the first step that can be replayed."""

    pace = Pace.REPLAYS

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._is_promised = self.subject.promises.get(self.check) is not False
        self._has_looked = False

    def applies(self) -> bool:
        return self._is_promised

    def is_due(self) -> bool:
        return (
            super().is_due()
            and not self._has_looked
            and self.measured.check(self.check).state == State.SKIPPED
        )

    def examine(self, study: Study) -> Verdicts:
        raise NotImplementedError

    def look(self) -> Found:
        self._has_looked = True
        if not self.subject.seeks_leaks:
            raise Unseen("It was left to another seed of this set-up, whose result is missing.")
        self.watch.replays.hold(self.watch.step, self.watch.batch)
        answers = [answer for answer in self.watch.replays.ask(self._examined).values() if answer is not None]
        self._is_promised = bool(answers)
        return max(answers, key=len, default=[])

    def _examined(self, moment: Moment) -> Verdicts:
        replays = self.watch.replays
        try:
            study = replays.study = replays.study or Study(self.subject, replays.replayer, moment)
            if study.first.error:
                raise Unclear(f"Its replay raises {exceptions.summary(study.first.error)}")
            if isinstance(name := study.promises.get(self.check), str) and name not in study.tensors:
                raise Unclear(f"promises() names {name}, but the batch has {', '.join(study.tensors)}.")
            return self.examine(study)
        except Unclear as reason:
            raise Unseen(str(reason)) from None
        except Exception as error:  # a batch of a form that was not foreseen must not cost the trial
            if exceptions.lacks_room(error):
                raise
            raise Unseen(f"Its batch could not be read. {exceptions.summary(error)}") from None

    def finding(self, site: Site, message: str, cure: str, is_a_fault: bool = True) -> Finding:
        if reason := self.subject.accepted.get(self.check):
            message, is_a_fault = f"{message} {reason}", False
        severity = Severity.FAULT if is_a_fault else Severity.NOTE
        place = site.module, site.op, site.source
        return Finding(Mistake(self.check), message, cure, severity, *place, step=self.watch.step)

    def verdict_on(
        self, leak: Leak, message: str, cure: str, draw: Callable[[], Reach | None], is_a_fault: bool = True
    ) -> Finding | Fault:
        site = leak.crossing.site if leak.crossing else Site()
        if leak.policy is not self.watch.replays.replayer.fp32:
            only = f"{message} In fp32 it does not, so this set-up breaks a mask."
            return Fault(
                Mistake(self.check),
                site.module,
                site.op,
                step=self.watch.step,
                source=site.source,
                message=only,
            )
        if leak.crossing and leak.crossing.by_choice:
            message, is_a_fault = message + _BY_CHOICE, False
        found = self.finding(site, message, cure, is_a_fault)
        # A sweep shows each finding once, and from its fp32 trial.
        if self.subject.is_live or self.subject.spec.precision == "fp32":
            with suppress(
                IndexError, RuntimeError, TypeError
            ):  # a changed batch may fail; the finding stands
                return replace(found, reach=draw())
        return found


def share(size: float) -> str:
    return f"{size:.0%}" if size >= 0.095 else f"{100 * size:.2g}%"


def around(place: int, length: int) -> range:
    start = max(0, min(place - DRAWN // 2, length - DRAWN))
    return range(start, min(length, start + DRAWN))


def reach_of(
    unit: str, places: Sequence[int], effects: Iterable[Tensor], forbidden: Callable[[int, int], bool]
) -> Reach:
    """`effects` has, for each input in turn, the change of each output. `forbidden` takes an output first."""
    columns = [
        [
            ("x" if forbidden(output, given) else "o") if size > thresholds.LEAK else "."
            for output, size in zip(places, effect.tolist(), strict=True)
        ]
        for given, effect in zip(places, effects, strict=True)
    ]
    return Reach(unit, list(places), list(map("".join, zip(*columns, strict=True))))
