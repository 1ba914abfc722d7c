"""Says why a step fails in fp32 too: for some rows of its batch, or divergence. Finds a spike's rows too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..runtime.subject import Piece
from ..schema.records import Fault
from ..schema.spikes import GONE
from ..schema.vocabulary import Kind, Phase

_MOST_REPLAYS, _ROWS_NAMED = 64, 12
_LEAST_SHARE = 1 / 32  # of a spike, for some rows to be looked into

Fails = Callable[[Any], bool]  # whether a batch does, in fp32


def explained(fault: Fault, pieces: list[Piece], earlier: Any, fails: Fails, exploded: bool) -> Fault:
    """`earlier` is the last sound step's batch, if any. `exploded` if the loss had blown up by then."""
    piece = next((each for each in pieces if len(pieces) == 1 or fails(each.batch)), pieces[0])
    floats = [each for each in piece.tensors if each.is_floating_point() and each.layout == torch.strided]
    for tensor in floats:  # a mask holds -inf on purpose
        if (spoiled := tensor.isnan() | tensor.isposinf()).any():
            return _given_spoiled(fault, piece, tensor, spoiled)
    if exploded or (earlier is not None and fails(earlier)):
        evidence = (
            "the loss had blown up before" if exploded else "the batch before fails too on these weights"
        )
        message = f"Divergence, and not the data of {piece.name}: {evidence}. In the end {fault.message}"
        return replace(fault, kind=Kind.DIVERGED, message=message)
    rows = _failing_rows(piece, fails)
    for tensor in floats:  # a -inf, which turns out to be no mask
        if rows and _rows_with(~tensor.isfinite(), piece) == rows:
            return _given_spoiled(fault, piece, tensor, ~tensor.isfinite())
    if rows and len(rows) < piece.rows:
        cause = f"Bad data in {in_words(rows)} of {piece.name}: without that, the step is sound."
    elif earlier is not None:
        cause = f"Bad data in all of {piece.name}: the batch before is sound on these weights."
    else:
        cause = f"Bad data or a fault of the model, as all of {piece.name} fails."
    return replace(fault, message=f"{cause} {fault.message}")


def _rows_with(marks: Tensor, piece: Piece) -> list[int]:
    """Targets are often flattened, so that each row of the batch has several of theirs."""
    if not (marks.dim() and piece.rows and len(marks) % piece.rows == 0):
        return []
    return marks.reshape(piece.rows, -1).any(1).nonzero().flatten().tolist()


def _given_spoiled(fault: Fault, piece: Piece, tensor: Tensor, spoiled: Tensor) -> Fault:
    rows = _rows_with(spoiled, piece)
    place = f"{in_words(rows)} of {piece.name}" if rows else piece.name
    what = "NaN" if tensor.isnan().any() else "inf"
    message = f"Bad data in {place}: a tensor of shape {tuple(tensor.shape)} comes in with {what}."
    if what == "inf" and tensor.dtype is torch.float16:
        message += " The loop's cast to fp16 may have made it, as fp16 ends at 65,504."
    return Fault(Kind.NONFINITE, "", "", Phase.FORWARD, fault.step, fault.source, message)


def _filled(piece: Piece, rows: Sequence[int]) -> Any:
    """Rows are repeated to fill the batch, so that every shape stays as it was."""
    return piece.with_rows([rows[index % len(rows)] for index in range(piece.rows)])


def costly_rows(
    piece: Piece, loss_of: Callable[[Any], float], usual: float, loss: float
) -> tuple[list[int], float] | None:
    """The few rows that lift a piece's loss from the usual one, and its loss without them. By bisection."""
    found, suspects, replays = list[int](), [range(piece.rows)] if piece.rows > 1 else [], 0
    while suspects and replays < 2 * _MOST_REPLAYS:
        rows, replays = suspects.pop(), replays + 2
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            rise = (loss_of(_filled(piece, half)) - usual) / (loss - usual)
            if len(half) == 1:
                found += half if rise > 1 else ()
            elif rise * len(half) / piece.rows > _LEAST_SHARE:
                suspects.append(half)
    if not found or len(found) > piece.rows / 2:
        return None
    rest = loss_of(_filled(piece, [row for row in range(piece.rows) if row not in found]))
    return (sorted(found), rest) if rest - usual < GONE * (loss - usual) else None


def _failing_rows(piece: Piece, fails: Fails) -> list[int]:
    """By bisection."""

    def fail(rows: Sequence[int]) -> bool:
        return fails(_filled(piece, rows))

    if piece.rows > _ROWS_NAMED and all(fail([row]) for row in (0, piece.rows // 2, piece.rows - 1)):
        return []  # any row will do, and a large model's replays are slow
    found, suspects, replays = list[int](), [range(piece.rows)] if piece.rows > 1 else [], 0
    while suspects and replays < _MOST_REPLAYS:
        rows = suspects.pop()
        if len(rows) == 1:
            found += rows
            continue
        suspects += filter(fail, (rows[len(rows) // 2 :], rows[: len(rows) // 2]))
        replays += 2
    found += [row for rows in suspects for row in rows]
    others = [row for row in range(piece.rows) if row not in found]
    return [] if not found or (others and fail(others)) else sorted(found)


def in_words(rows: list[int]) -> str:
    named = ", ".join(map(str, rows[:_ROWS_NAMED]))
    if len(rows) > _ROWS_NAMED:
        named += f" and {len(rows) - _ROWS_NAMED:,} more"
    return f"row {named}" if len(rows) == 1 else f"rows {named}"
