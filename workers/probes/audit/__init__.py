"""The probes that ask whether a user's loop makes the update that she meant."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...runtime.conduct import Conduct
from ...schema.records import Finding
from ...schema.vocabulary import Mistake, Phase, Severity
from ...watch.probe import At, Found, Probe, Unseen
from ...watch.schedules import Pace
from ...watch.watch import Watch


class Audit(Probe):
    """Its check has the name of its kind of finding. What one rank finds, all have found."""

    pace, at, phase = Pace.CONDUCT, At.UPDATE, Phase.OPTIMIZER

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self.conduct = self.subject.conduct or Conduct()

    def applies(self) -> bool:
        return self.subject.conduct is not None

    def is_due(self) -> bool:
        return super().is_due() and not self.has_found(Severity.FAULT)

    def has_found(self, *severities: Severity) -> bool:
        return any(each.kind == self.check and each.severity in severities for each in self.measured.findings)

    def examine(self) -> Iterable[Finding]:
        raise NotImplementedError

    def look(self) -> Found:
        found, unseen = [], ""
        try:
            found = list(self.examine())
        except Unseen as reason:
            unseen = str(reason)
        if self.subject.ranks.any(bool(found or unseen)):
            answers = self.subject.ranks.gather((found, unseen))
            found = [finding for theirs, _ in answers for finding in theirs]
            unseen = max(reason for _, reason in answers)
        if unseen and not found:
            raise Unseen(unseen)
        return found

    def finding(self, message: str, cure: str, source: str, is_a_fault: bool = True, **place: str) -> Finding:
        severity = Severity.FAULT if is_a_fault else Severity.NOTE
        found = Finding(Mistake(self.check), message, cure, severity, source=source, phase=self.phase)
        return replace(found, step=self.watch.step, **place)  # type: ignore[arg-type]


def suppress_errors(hook: Callable[..., None]) -> Callable[..., None]:
    """For a hook that runs inside the user's own pass."""

    def quiet(*args: Any) -> None:
        with suppress(Exception):
            hook(*args)

    return quiet


def module_of(weights: Iterable[str]) -> str:
    """The innermost module that holds all the named weights."""
    paths = [name.split(".")[:-1] for name in weights]
    shared = (parts[0] if len(set(parts)) == 1 else None for parts in zip(*paths, strict=False))
    return ".".join(iter(lambda: next(shared, None), None))


def some_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
