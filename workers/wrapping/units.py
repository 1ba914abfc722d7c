"""What both FSDPs need around their units: ranks that stay in step, and weights that are there when read."""

import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from ...errors import CannotRun
from ..runtime.tensors import local, map_tensors, tensors_in
from ..tap.ops import seeing_calls
from .parallel import ModelWithLoss, Unsharded

T = TypeVar("T")
_END = "the end of the pass"
_METADATA = {"__get__", "__hash__", "__len__", "detach", "size", "dim", "numel", "is_floating_point"}
_IN_PLACE = re.compile(r".*[^_]_|__(set|setitem|iadd|isub|imul|itruediv)__")
_LIBRARIES = ("torch.distributed.", "fairscale.")


class ShardedInUnits(Unsharded):
    sharded = True
    root: nn.Module

    def spread(self) -> None:
        self.running: list[str] = []
        self._all_gathered = False
        self._watch, self._watching = _WeightWatch(self), True
        self.shared = {self.parameters[name] for name in self.layout.shared}
        root = ModelWithLoss(self.model)
        # FSDP2 does not look inside another unit, so the root also holds the modules with shared weights.
        root.sharing = nn.ModuleList(
            module for module in self.model.modules() if self.shared.intersection(module.parameters(False))
        )
        done: set[Tensor] = set()
        # Inner units first, or the root's unit takes all their parameters.
        for name in [*self.layout.units, ""]:
            module = self.model.get_submodule(name) if name else root
            left = self.shared if name else set()
            own = [p for p in module.parameters() if p not in done and p not in left]
            self._receive(own)
            call = self.shard(name, module, own)
            done.update(set(module.parameters()) - left)
            module._call_impl = partial(self._enter, name, call)  # type: ignore[method-assign]
        self.root = root
        self.parameters = dict(self.model.named_parameters())

    def shard(self, name: str, module: nn.Module, own: list[nn.Parameter]) -> Callable[..., Any]:
        """Makes one unit. Returns what a call of the module must go through."""
        raise NotImplementedError

    def gather_all(self) -> None:
        """Gathers every unit's weights, and keeps them until `release_all`."""
        raise NotImplementedError

    def release_all(self) -> None:
        raise NotImplementedError

    def gathers(self, parameter: Tensor) -> bool:
        """Whether a pass works on a copy of this parameter."""
        return True

    def is_shard(self, tensor: Tensor) -> bool:
        raise NotImplementedError

    def read(self, shard: Tensor) -> Tensor:
        """The whole of a weight that is used outside its unit, as a penalty over all weights does."""
        raise NotImplementedError

    def _receive(self, parameters: list[nn.Parameter]) -> None:
        """Fills a unit's parameters from rank 0, just before they are sharded."""
        device = self.ranks.device
        for parameter in parameters:
            if parameter.is_meta:  # swap_tensors refuses an LSTM's weights, which it holds weakly too
                empty = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
                torch._C._swap_tensor_impl(parameter, empty)
            parameter.data = parameter.data.to(device).contiguous()
            if self.ranks.size > 1:
                dist.broadcast(parameter.data, src=0)

    def call(self, function: Callable[[], T]) -> T:
        self._training = torch.is_grad_enabled()
        # The watch slows every op, so after the first pass it stays only where it was needed.
        with seeing_calls(self._watch.see) if self._watching or not self._training else nullcontext():
            result = self.root(function)
        self._meet(_END)
        if self._training:
            self._watching = self._watch.needed
        else:  # with no backward to follow, weights stay gathered, and the next update would miss them
            self.release_all()
            self._all_gathered = False
        return result

    def _enter(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name and self.running:
            self._meet(name)
        self.running.append(name)
        try:
            return call(*args, **kwargs)
        finally:
            self.running.pop()
            # A second call would reuse this call's 16-bit weights, whose gradient then arrives after the
            # unit has reduced. And the cache would hold the whole model.
            torch.clear_autocast_cache()

    def _meet(self, place: str) -> None:
        if self._all_gathered or (self._training and not self.checks_order):
            return
        if apart := self.ranks.apart(place):
            if self._training:
                raise CannotRun(
                    f"FSDP needs all ranks to run the same units, but one reached {apart[0]} and another "
                    f"{apart[1]}. Use wrap.policy=root, or name blocks() that every rank runs."
                )
            self.repairs.note("ranks part")
            self.gather_all()  # such as decoding, which ends earlier on one rank
            self._all_gathered = True


class _WeightWatch:
    """Sees a weight that is read outside its unit, or written to."""

    def __init__(self, units: ShardedInUnits) -> None:
        self._units = units
        self.needed = False

    def see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        units, name = self._units, getattr(func, "__name__", "")
        if torch.compiler.is_compiling() or name in _METADATA:
            return func(*args, **kwargs)
        written = self._weight_behind(args[0]) if args and _IN_PLACE.fullmatch(name) else None
        if not (written or any(map(units.is_shard, tensors_in((args, kwargs))))) or called_by_wrapper():
            return func(*args, **kwargs)
        self.needed = True
        args, kwargs = map_tensors(lambda t: units.read(t) if units.is_shard(t) else t, (args, kwargs))
        targets = [t for t in tensors_in(args[0]) if not isinstance(t, FakeTensor)] if written else []
        before = [target.detach().clone() for target in targets]
        result = func(*args, **kwargs)
        if not all(map(torch.equal, targets, before)):
            raise CannotRun(
                f"The recipe changes {written} during its forward pass. FSDP holds a gathered copy then, so "
                "the change would be lost. Use ddp, or change the weights in the optimizer."
            )
        return result

    def _weight_behind(self, target: Any) -> str | None:
        dense = [local(t) for t in tensors_in(target) if t.grad_fn is None and t.layout is torch.strided]
        storages = [tensor.untyped_storage() for tensor in dense]
        if not storages:
            return None
        for name, parameter in self._units.model.named_parameters():
            shared = any(local(parameter).untyped_storage() is storage for storage in storages)
            if shared and self._units.gathers(parameter):
                return name
        return None


def called_by_wrapper() -> bool:
    """Whether this op comes from a wrapper's own code, and not from a module or a loss that it called."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name not in ("_call_impl", "forward"):
        if frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
            return True
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith(_LIBRARIES)
