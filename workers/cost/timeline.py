"""Records a traced step: the life of each storage, and the work of each op, by the block that it is in."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from ..runtime.storage import StorageCounter, operands
from ..runtime.tensors import local, tensors_in
from .counting import Tally

_FOREVER = 2**62


@dataclass
class Visit:
    """An unbroken run of ops in one block, or between blocks, and in one phase."""

    phase: str
    block: nn.Module | None
    start: int  # on the timeline's clock


@dataclass
class Life:
    size: int
    born: int
    visit: int
    died: int = _FOREVER
    shape: tuple[int, ...] = ()
    in_a_list: bool = False  # made by an op that runs over all parameters at once
    input_of: int | None = None  # the visit of the block that it was made for


class Marks:
    """Knows which block and which layer an op belongs to, in the backward pass too."""

    def __init__(self, blocks: list[nn.Module], names: dict[nn.Module, str]) -> None:
        self.block: nn.Module | None = None
        self.blocks_run: set[nn.Module] = set()
        self.layers: list[str] = []
        self._nodes: list[int] = []  # autograd numbers its nodes in the order in which they are made
        self._owners: list[nn.Module | None] = []
        self._layer_of_node: dict[int, str] = {}
        for block in blocks:
            block._call_impl = partial(self._run_block, block, block._call_impl)  # type: ignore[method-assign]
        for module, name in names.items():
            if module._parameters and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(partial(self._enter_layer, name))
                module.register_forward_hook(self._leave_layer, always_call=True)

    def _run_block(self, block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch._C._current_autograd_node() is not None:
            return call(*args, **kwargs)
        self.blocks_run.add(block)
        outer = self.block
        self._mark(block)
        if isinstance(timeline := StorageCounter.active, Timeline):
            timeline.entered((args, kwargs))
        try:
            return call(*args, **kwargs)
        finally:
            self._mark(outer)

    def _mark(self, block: nn.Module | None) -> None:
        self.block = block
        self._nodes.append(torch.autograd._get_sequence_nr())
        self._owners.append(block)

    def _enter_layer(self, name: str, *_: Any) -> None:
        self.layers.append(name)

    def _leave_layer(self, *_: Any) -> None:
        del self.layers[-1:]

    def in_backward(self, before: nn.Module | None) -> nn.Module | None:
        node = torch._C._current_autograd_node()
        if node is None:
            return None
        if node.name().endswith("AccumulateGrad"):  # it has no number, and follows the node that feeds it
            return before
        index = bisect_right(self._nodes, node._sequence_nr())
        return self._owners[index - 1] if index else None

    def layer(self) -> str:
        """Of the product that is running."""
        node = torch._C._current_autograd_node()
        if node is None and self.layers:
            self._layer_of_node[torch.autograd._get_sequence_nr() - 1] = self.layers[-1]
        if node is None or self.layers:
            return self.layers[-1] if self.layers else ""
        return self._layer_of_node.get(node._sequence_nr(), "")


class Timeline(StorageCounter):
    def __init__(
        self, marks: Marks, stands_for: dict[nn.Module, int], phase: Callable[[], str], update_ratio: float
    ) -> None:
        """`update_ratio` is how many times the traced parameters the whole model trains."""
        super().__init__()
        self.tally = Tally()
        self.lives: list[Life] = []
        self.visits = [Visit("forward", None, 0)]
        self.clock = 0
        self.begun = False  # until then, the trainer's phase is still the last step's
        self._alive: dict[int, Life] = {}
        self._marks, self._stands_for, self._phase, self._ratio = marks, stands_for, phase, update_ratio

    def _visit(self) -> Visit:
        last, phase = self.visits[-1], self._phase() if self.begun else "forward"
        block = self._marks.in_backward(last.block) if phase == "backward" else self._marks.block
        if phase != last.phase or block is not last.block:
            self.visits.append(Visit(phase, block, self.tick()))
        return self.visits[-1]

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def place(self) -> tuple[str, float]:
        """The phase of the op that is running, and how many such ops the whole model has."""
        visit = self._visit()
        return visit.phase, self._ratio if visit.phase == "optimizer" else self._copies(visit)

    def _copies(self, visit: Visit) -> int:
        return self._stands_for.get(visit.block, 1) if visit.block is not None else 1

    def add(self, storage: UntypedStorage) -> None:
        super().add(storage)
        self._visit()
        self._alive[id(storage)] = Life(storage.nbytes(), self.tick(), len(self.visits) - 1)
        self.lives.append(self._alive[id(storage)])

    def forget(self, key: int) -> None:
        super().forget(key)
        if life := self._alive.pop(key, None):
            life.died = self.tick()

    def saw(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if func.is_view:
            return
        self.tally.count(func, args, kwargs, result, *self.place(), self._marks.layer, self.paused)
        for tensor in operands(result):
            if (life := self.life_of(tensor)) and not life.shape:
                life.shape, life.in_a_list = tuple(tensor.shape), isinstance(result, list)

    def entered(self, inputs: Any) -> None:
        """A block's inputs count as its own, but for those that are older than the block before it."""
        self._visit()
        own = len(self.visits) - 1
        before = next((index for index in reversed(range(own)) if self.visits[index].block is not None), own)
        for tensor in tensors_in(inputs):
            if (life := self.life_of(tensor)) and life.visit >= before:
                life.input_of = own

    def life_of(self, tensor: Tensor) -> Life | None:
        return self._alive.get(id(local(tensor).untyped_storage()))

    def stop(self) -> None:
        """What is alive now counts as alive for good."""
        self._alive.clear()

    def spans(self, life: Life, goes_back_first: bool = False) -> Iterator[tuple[int, int, float]]:
        """From when to when the whole model holds how many bytes, for one storage of the folded one.

        The blocks that were left out follow their stand-in in the forward pass, and so precede it in the
        backward pass, unless it `goes_back_first`. Each would leave behind what the stand-in leaves for
        longer than its neighbour runs.
        """
        index = life.visit if life.input_of is None else life.input_of
        visit = self.visits[index]
        if visit.phase == "optimizer":
            for_all = life.in_a_list or life.died == _FOREVER
            yield life.born, life.died, life.size * (self._ratio if for_all else 1)
            return
        yield life.born, life.died, life.size
        others = self._copies(visit) - 1
        if not others or life.died < self._end_of_next_block(index):
            return
        if visit.phase == "backward":
            # FSDP holds one flat buffer of a kind at a time. It frees that late where a block's input needs
            # no gradient, as that block then reduces only at the end of the pass.
            if len(life.shape) > 1 or life.died == _FOREVER:
                yield (
                    self._gone_back(visit) if goes_back_first else visit.start,
                    life.died,
                    life.size * others,
                )
            return
        back = next((i for i, v in enumerate(self.visits) if i > index and _goes_back(v, visit)), _FOREVER)
        # The ops between blocks run for the skipped ones too, so what those ops keep is there already.
        if self.visits[life.visit].block is None and life.died > self._start(back + 1):
            return
        ends = life.died if life.died == _FOREVER else min(life.died, self._start(back))
        if goes_back_first and ends == self._start(back):
            ends = self._gone_back(visit)
        yield self._start(index + 1), ends, life.size * others

    def _gone_back(self, visit: Visit) -> int:
        """When the backward pass has left the visit's block."""
        last = max((i for i, other in enumerate(self.visits) if _goes_back(other, visit)), default=_FOREVER)
        return self._start(last + 1)

    def _start(self, index: int) -> int:
        return self.visits[index].start if index < len(self.visits) else _FOREVER

    def _end_of_next_block(self, index: int) -> int:
        own = self.visits[index]
        for later, visit in enumerate(self.visits[index + 1 :], index + 1):
            if visit.phase != own.phase:
                return visit.start
            if visit.block is not None and visit.block is not own.block:
                return self._start(later + 1)
        return _FOREVER


def _goes_back(visit: Visit, forward: Visit) -> bool:
    return visit.phase == "backward" and visit.block is forward.block


def levels(spans: list[tuple[int, int, float]], clock: int) -> list[float]:
    """The bytes held at each tick."""
    changes = [0.0] * (clock + 2)
    for born, died, size in spans:
        changes[min(born, clock + 1)] += size
        changes[min(died, clock + 1)] -= size
    return list(accumulate(changes))[: clock + 1]
