"""The phrases and units that every report shares."""

import json
import re
import shlex
from typing import Any

from ..definitions import Trial
from ..workers.schema.records import Check, Fault, Finding, Outlook
from ..workers.schema.vocabulary import Kind, Phase, Severity

_BARE = re.compile(r"[A-Za-z_/.][\w/.:*@+-]*", re.ASCII)


def size(count: float | None) -> str:
    if count is None:
        return "-"
    unit, name = next(
        pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (0, "B")) if abs(count) >= pair[0]
    )
    value = count / (unit or 1)
    return f"{value:,.0f} {name}" if abs(value) >= 100 else f"{value:.3g} {name}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def override(key: str, value: Any) -> str:
    """In Hydra's grammar. A shell still needs `command_line`."""
    return f"{key}={_written(value)}"


def _written(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    if _BARE.fullmatch(value) and value.lower() not in ("true", "false", "null", "inf", "nan"):
        return value
    # Hydra takes a backslash as an escape only before a quote.
    escaped = re.sub(r'(\\*)"', r'\1\1\\"', value)
    return '"' + re.sub(r"(\\+)\Z", r"\1\1", escaped) + '"'


def command_line(words: list[str]) -> str:
    return shlex.join(words)


def overrides_of(trial: Trial) -> list[str]:
    """What picks this set-up out of its sweep, the recipe and the seed apart."""
    chosen: dict[str, Any] = {"precision": trial.spec.precision, "wrap": trial.wrap}
    if trial.spec.world_size > 1:
        chosen["world_size"] = trial.spec.world_size
    return [override(key, value) for key, value in (chosen | trial.settings).items()]


def rivals(chosen: Trial, others: list[Trial]) -> list[str]:
    """Each of the others, by what sets it apart from the chosen one."""
    own = overrides_of(chosen)
    differences = (" ".join(word for word in overrides_of(other) if word not in own) for other in others)
    return list(dict.fromkeys(text.removeprefix("precision=") or "the defaults" for text in differences))


def variant(trial: Trial) -> str:
    """The trial's place on every axis but recipe, precision and seed; empty for a plain one."""
    words = [] if trial.wrap == "none" else [trial.wrap]
    if trial.spec.world_size > 1:
        words.append(f"x{trial.spec.world_size}")
    return " ".join(words + [override(key, value) for key, value in trial.settings.items()])


def title(trial: Trial) -> str:
    seed = f"seed={trial.spec.seed}" if trial.spec.seed else ""
    return " ".join(filter(None, (trial.recipe, trial.spec.precision, variant(trial), seed)))


def skipped_checks(checks: list[Check]) -> list[str]:
    """A line for each reason."""
    reasons = dict.fromkeys(check.reason for check in checks)
    return [f"{', '.join(c.name for c in checks if c.reason == reason)}: {reason}" for reason in reasons]


def heading(finding: Finding) -> str:
    """Such as "padding in blocks.0.conv (op conv1d, model.py:21)"."""
    place = f"{finding.kind} in {finding.module}" if finding.module else finding.kind
    details = ", ".join(filter(None, (finding.op and f"op {finding.op}", finding.source)))
    return f"{place} ({details})" if details else place


def account(finding: Finding) -> str:
    label = "Finding" if finding.severity == Severity.FAULT else "Note"
    return f"{label}: {heading(finding)}. {finding.message} Cure: {finding.cure}"


def place(fault: Fault | Outlook) -> str:
    """Such as "overflow in layers.1.down"."""
    where = fault.module or (
        "the optimizer" if fault.phase == Phase.OPTIMIZER and fault.kind != Kind.DIVERGED else ""
    )
    return f"{fault.kind} in {where}" if where else fault.kind
