"""Follows each NaN and inf, kernel by kernel, back to the op that made it from finite values."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..runtime.tensors import HALF, dtype_name, floats_in, is_finite, local, map_tensors
from ..schema import thresholds
from ..schema.modes import FORMATS
from ..schema.vocabulary import Kind, Phase
from ..tap.ops import seeing_ops
from .foreign_kernels import Handed

_OVERWRITING = ("copy_", "fill_", "zero_")
FOREIGN = "a custom kernel"  # stands for the op where a kernel outside torch made the value


@dataclass(frozen=True)
class Site:
    module: str = ""
    op: str = ""
    source: str = ""
    phase: Phase = Phase.FORWARD
    call: int = -1  # which call of the forward pass this is, or is the backward of
    in_loss: bool = False  # outside every module


@dataclass(frozen=True)
class Origin:
    site: Site
    kind: Kind
    message: str
    order: int


def amount(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e10 else f"{value:.3g}"


def _bad(tensor: Tensor) -> int:
    return int(tensor.numel() - tensor.isfinite().sum())


def peak(tensor: Tensor) -> float:
    return float(tensor.detach().nan_to_num(0.0, 0.0, 0.0).abs().max())


class OriginTracker:
    """A non-finite value that was put there on purpose, such as a mask's -inf, has no origin."""

    def __init__(self, locate: Callable[[str], Site], finds_underflows: bool = True) -> None:
        self._finds_underflows = finds_underflows
        self.origins: list[Origin] = []
        self.underflows: list[Origin] = []
        self.last_site: Site | None = None  # of the kernel that raised, if one did
        self._locate = locate
        self._looks = True
        self._carried = WeakIdKeyDictionary()  # storage -> the origin of its non-finite values
        self._handed = Handed(lambda: replace(locate(FOREIGN), op=FOREIGN))
        self._latest: list[Tensor] = []  # what the last op made, if that is not finite

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        self._looks = False
        try:
            yield
        finally:
            self._looks = True

    def origin_of(self, tensor: Tensor) -> Origin | None:
        tensor = local(tensor)
        origin = self._carried.get(tensor.untyped_storage())
        return origin if origin and not is_finite(tensor) else None

    def hand_over(self, tensors: Any) -> None:
        """A kernel outside torch may be about to read or write these."""
        self.settle()
        with self.looking_away():
            for tensor in map(local, floats_in(tensors)):
                self._handed.add(tensor)

    def settle(self) -> None:
        """Gives an origin to what such a kernel has written since the last op."""
        with self.looking_away():
            for tensor, site, inputs in self._handed.newly_spoiled():
                self.written_unseen(tensor, site, [*inputs, *self._latest])

    def written_unseen(self, output: Tensor, site: Site, inputs: list[Tensor]) -> None:
        origin = next(filter(None, map(self.origin_of, inputs)), None)
        if origin is None and not any(tensor.isnan().any() for tensor in inputs):
            made = "NaN" if output.isnan().any() else "inf"
            kind = Kind.OVERFLOW if made == "inf" and output.dtype is torch.float16 else Kind.NONFINITE
            origin = Origin(site, kind, f"wrote {made}", len(self.origins))
            self.origins.append(origin)
        if origin:
            self._carried[local(output).untyped_storage()] = origin

    def tracking(self) -> AbstractContextManager[Any]:
        return seeing_ops(self._see, on_shards=True)

    def _see(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        if not self._looks or func.is_view or name in ("resize_", "set_"):
            return func(*args, **kwargs)
        if "empty" in name:
            return self._allocated(func(*args, **kwargs), args[0] if "like" in name else None)
        self.settle()
        read = floats_in((args[1:] if name in _OVERWRITING else args, {**kwargs, "out": None}))
        tainted = [(origin, tensor) for tensor in read if (origin := self.origin_of(tensor))]
        # Something masked, as by log(0), is a likelier bystander than a NaN or +inf.
        tainted.sort(key=lambda pair: (float(pair[1].detach().amax()) < math.inf, pair[0].order))
        before = map_tensors(Tensor.clone, (args, kwargs)) if func._schema.is_mutable else (args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.last_site = self._locate(name)
            raise
        self._latest = []
        for index, output in enumerate(floats_in(result)):
            self._handed.written_by_an_op(output)
            if is_finite(output):
                self._check_underflow(func, before, index, output, read)
                continue
            self._latest.append(output)
            if origin := tainted[0][0] if tainted else self._new_origin(func, before, index, output):
                self._carried[output.untyped_storage()] = origin
        return result

    def _allocated(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        """In a backward pass, `Trace` looks at what each custom function returns instead."""
        if floats_in(tensor) and not tensor.is_meta and torch._C._current_graph_task_id() < 0:
            # Or what its memory happens to hold would pass for a kernel's work.
            self.hand_over([like, tensor.nan_to_num_(0.0, 0.0, 0.0)])
        return tensor

    def _exact(self, func: Any, inputs: Any, index: int) -> Tensor | None:
        """The same output in fp64, where range is no concern."""
        if torch.Tag.nondeterministic_seeded in func.tags:
            return None
        args, kwargs = map_tensors(
            lambda t: t.to(torch.float64, copy=True) if t.is_floating_point() else t, inputs
        )
        if kwargs.get("dtype") in (*HALF, torch.float32):
            kwargs["dtype"] = torch.float64
        try:
            return floats_in(func(*args, **kwargs))[index]
        except (RuntimeError, IndexError):  # some fused kernels exist for a few dtypes only
            return None

    def _new_origin(self, func: Any, inputs: Any, index: int, output: Tensor) -> Origin | None:
        name = func.overloadpacket.__name__
        operands = inputs[0][1:] if name in _OVERWRITING else inputs[0]
        given = floats_in(operands)
        constants = [value for value in operands if isinstance(value, float)]
        exact = self._exact(func, inputs, index)
        if exact is not None and exact.shape == output.shape and _bad(exact) < _bad(output):
            limit = FORMATS.get(dtype_name(output.dtype), FORMATS["float32"])
            reached = peak(exact)
            how = "reached" if reached > limit.largest else "overflowed on the way to"
            message = f"{how} {amount(reached)}; {limit.label} ends at {amount(limit.largest)}"
            return self._note(self.origins, name, Kind.OVERFLOW, message)
        given_nan = any(t.isnan().any() for t in given) or any(map(math.isnan, constants))
        given_inf = any(t.isinf().any() for t in given) or any(map(math.isinf, constants))
        made_nan = bool(output.isnan().any())
        if given_nan or (given_inf and not made_nan):
            return None
        message = f"made {'NaN' if made_nan else 'inf'} from {'infinite' if given_inf else 'finite'} values"
        if any((t == 0).any() for t in given) and (
            "div" in name or name in ("rsqrt", "reciprocal", "log", "pow")
        ):
            message += ", some of them exactly zero"
        return self._note(self.origins, name, Kind.NONFINITE, message)

    def _check_underflow(
        self, func: Any, inputs: Any, index: int, output: Tensor, read: list[Tensor]
    ) -> None:
        if output.dtype is not torch.float16 or not read or not self._finds_underflows:
            return
        if 1 - int(output.count_nonzero()) / output.numel() < thresholds.FLUSHED_BY_AN_OP:
            return
        exact = self._exact(func, inputs, index)
        if exact is None or exact.shape != output.shape or not exact.any():
            return
        squares = exact.nan_to_num(0.0, 0.0, 0.0).square()
        if squares[output == 0].sum() > thresholds.FLUSHED_BY_AN_OP * squares.sum():
            share = float(((output == 0) & (exact != 0)).sum() / (exact != 0).sum())
            typical = float(exact[exact != 0].abs().median())
            message = (
                f"flushed {share:.0%} of its values to zero: they are about {typical:.1e}, "
                f"and fp16 starts at {FORMATS['float16'].smallest:.0e}"
            )
            self._note(self.underflows, func.overloadpacket.__name__, Kind.UNDERFLOW, message)

    def _note(self, found: list[Origin], op: str, kind: Kind, message: str) -> Origin:
        found.append(Origin(self._locate(op), kind, message, len(found)))
        return found[-1]
