"""Says why a step fails in fp32 too: because of some rows of a batch, or because the run has diverged."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..schema.records import Fault
from .listener import Pass
from .subject import MicroBatch
from .tape import Tape

_MOST_REPLAYS, _ROWS_NAMED = 64, 12

Fails = Callable[[list[MicroBatch]], bool]  # in fp32


def explained(fault: Fault, passes: list[Pass], earlier: list[Pass], fails: Fails, exploded: bool) -> Fault:
    """`earlier` are the last healthy update's passes. `exploded` if the loss had blown up by then."""
    guilty = next((each for each in passes if len(passes) == 1 or fails([MicroBatch(each.tape)])), passes[0])
    tape, batch = guilty.tape, f"batch {guilty.number:,}"
    if len(passes) > 1:
        batch += f" (micro-batch {passes.index(guilty)} of its step)"
    for constant in tape.batch:
        if (spoiled := _spoiled(constant.value)) is not None:
            return _given_spoiled(fault, tape, constant.value, spoiled, batch)
    if exploded or (earlier and fails([MicroBatch(earlier[0].tape)])):
        evidence = (
            "the loss had blown up before" if exploded else "the batch before fails too on these weights"
        )
        message = f"Divergence, and not the data of {batch}: {evidence}. In the end {fault.message}"
        return replace(fault, kind="diverged", message=message)
    rows = _failing_rows(tape, fails)
    for value in (constant.value for constant in tape.batch):  # a -inf, which turns out to be no mask
        if tape.has_rows(value) and rows and _rows_with(~value.isfinite(), tape) == rows:
            return _given_spoiled(fault, tape, value, ~value.isfinite(), batch)
    if rows and len(rows) < tape.rows:
        message = f"Bad data in {_rows(rows)} of {batch}: without that, the step is sound. {fault.message}"
    elif earlier:
        message = f"Bad data in all of {batch}: the batch before is sound on these weights. {fault.message}"
    else:
        message = f"Bad data or a fault of the model, as all of {batch} fails. {fault.message}"
    return replace(fault, message=message)


def _spoiled(tensor: Tensor) -> Tensor | None:
    """Where it holds NaN or +inf. A mask holds -inf on purpose."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        return None
    spoiled = tensor.isnan() | tensor.isposinf()
    return spoiled if spoiled.any() else None


def _rows_with(marks: Tensor, tape: Tape) -> list[int]:
    return marks.reshape(tape.rows, -1).any(1).nonzero().flatten().tolist()


def _given_spoiled(fault: Fault, tape: Tape, tensor: Tensor, spoiled: Tensor, batch: str) -> Fault:
    if tape.has_rows(tensor):
        batch = f"{_rows(_rows_with(spoiled, tape))} of {batch}"
    what = "NaN" if tensor.isnan().any() else "inf"
    message = f"Bad data in {batch}: a tensor of shape {tuple(tensor.shape)} comes in with {what}."
    if what == "inf" and tensor.dtype is torch.float16:
        message += " The loop's cast to fp16 may have made it, as fp16 ends at 65,504."
    reader = next(c for c in tape.calls if any(getattr(s, "value", None) is tensor for s in c.sources))
    return Fault("nonfinite", "", "", "forward", fault.step, reader.line, message)


def _failing_rows(tape: Tape, fails: Fails) -> list[int]:
    """By bisection. Rows are repeated to fill the batch, so that every shape stays as it was."""
    values, replays = [constant.value for constant in tape.batch], 0

    def fail(rows: Sequence[int]) -> bool:
        filled = [rows[index % len(rows)] for index in range(tape.rows)]
        return fails([MicroBatch(tape, tape.take_rows(values, filled))])

    found, suspects = list[int](), [range(tape.rows)] if tape.rows > 1 else []
    while suspects and replays < _MOST_REPLAYS:
        rows = suspects.pop()
        if len(rows) == 1:
            found += rows
            continue
        suspects += filter(fail, (rows[len(rows) // 2 :], rows[: len(rows) // 2]))
        replays += 2
    found += [row for rows in suspects for row in rows]
    others = [row for row in range(tape.rows) if row not in found]
    return [] if not found or (others and fail(others)) else sorted(found)


def _rows(rows: list[int]) -> str:
    named = ", ".join(map(str, rows[:_ROWS_NAMED]))
    if len(rows) > _ROWS_NAMED:
        named += f" and {len(rows) - _ROWS_NAMED:,} more"
    return f"row {named}" if len(rows) == 1 else f"rows {named}"
