"""Compares what checkpointed blocks compute the second time with what they computed the first."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.module_state import hookable
from ..runtime.subject import Recomputation
from ..runtime.tensors import floats_in, relative_error, sample
from ..tap.ops import unseen_ops

Outputs = list[tuple[nn.Module, Tensor]]


class RecomputationCheck(Recomputation):
    """Does nothing unless `active`. Finds the innermost module whose output changed.

    Its own ops must not reach the memory counter, nor selective checkpointing, which expects both runs of a
    block to have the same ones.
    """

    def __init__(self, names: dict[nn.Module, str], tolerance: float, look_inside: bool) -> None:
        super().__init__()
        self._names, self._tolerance, self._look_inside = names, tolerance, look_inside

    @contextmanager
    def recording(self, block: nn.Module, outputs: Outputs) -> Iterator[None]:
        with ExitStack() as hooks:
            if self.active and self._look_inside:
                for module in self._members(block):
                    hook = module.register_forward_hook(lambda m, _, out: self.saw(m, out, outputs))
                    hooks.enter_context(hook)
            yield

    def _members(self, block: nn.Module) -> list[nn.Module]:
        """The modules inside that take hooks."""
        return [module for name, module in hookable(block.named_modules()) if name and module in self._names]

    def saw(self, module: nn.Module, output: Any, outputs: Outputs) -> Any:
        if self.active:
            with unseen_ops():
                outputs += [(module, sample(tensor)) for tensor in floats_in(output)]
        return output

    def compare(self, first: Outputs, second: Outputs) -> None:
        if self.mismatch is not None:
            return
        repeated: dict[nn.Module, deque[Tensor]] = defaultdict(deque)
        for module, values in second:
            repeated[module].append(values)
        with unseen_ops():
            for module, expected in first:
                # It may have run only to fill a cache. If that matters, the block's output shows it.
                if not repeated[module]:
                    continue
                actual = repeated[module].popleft()
                error = relative_error(actual, expected)
                if error > self._tolerance:
                    self.mismatch = (module, error)
                    return

    def note_updated(self, block: nn.Module, earlier: list[tuple[dict[str, Any], str, Tensor]]) -> None:
        if not self.active:
            return
        with unseen_ops():
            changed = {
                id(table)
                for table, name, value in earlier
                if table[name] is None or not torch.equal(table[name].nan_to_num(), value.nan_to_num())
            }
        names = (self._names.get(module) for module in block.modules() if id(module._buffers) in changed)
        self.updated += [name for name in names if name and name not in self.updated]
