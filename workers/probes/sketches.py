"""A step's fingerprint in detail: the size and mean of each weight, buffer, activation and gradient."""

import math
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..diagnosis.moment import Moment
from ..diagnosis.replay import Observer
from ..runtime.digests import MODULUS, Totals, checksum_of_rows
from ..runtime.module_state import hookable
from ..runtime.storage import off_device
from ..runtime.tensors import floats_in
from ..schema.fingerprints import INPUT, OUTPUT, Marks, Sizes
from ..tap.ops import unseen_calls
from ..watch.probe import Unseen
from ..watch.watch import Watch

_MOST_CALLS = 8  # of one module in a pass
_FEWEST_VALUES = 8  # in an activation, below which its sums would come near to giving them away
_MOST_COLUMNS = 2**14
_LARGEST_REPLAYED = 2**27  # weights


class Activations(Observer):
    """What enters and leaves each module. Data that no weight has touched is left out."""

    def __init__(self) -> None:
        self.totals, self.replayed = Totals(), False
        self.buffers = Totals()  # as the passes found them
        self._last: tuple[weakref.ref[Tensor], int] | None = None
        self._passes_left = 0

    def replay(self, watch: Watch) -> None:
        """For a pass that is over, or compiled. Every rank must ask."""
        subject, replays = watch.subject, watch.replays
        if sum(weight.numel() for weight in subject.parallel.parameters.values()) > _LARGEST_REPLAYED:
            return

        def question(moment: Moment) -> None:
            replayer = replays.replayer
            self._passes_left = len(subject.rerun.parts(moment.batch, len(moment.ranks)))
            if replayer.pager.budget or replayer.run(moment, replayer.policy, self).error:
                self.totals = Totals()

        self.replayed = True
        with suppress(Unseen):
            replays.hold(watch.step, watch.batch)
            replays.ask(question)

    def forward(self, model: nn.Module) -> AbstractContextManager[Any]:
        return self.hooked(model.named_modules())

    def wants_backward(self, loss: Tensor) -> bool:
        self._passes_left -= 1
        return self._passes_left > 0

    @contextmanager
    def hooked(self, modules: Iterable[tuple[str, nn.Module]]) -> Iterator[None]:
        calls = Counter[str]()
        with ExitStack() as hooks:
            for name, module in hookable(modules):
                hooks.enter_context(module.register_forward_pre_hook(partial(self._see, calls, name + INPUT)))
                hooks.enter_context(module.register_forward_hook(partial(self._see, calls, name + OUTPUT)))
            yield

    def _see(self, calls: Counter[str], place: str, module: nn.Module, *values: Any) -> None:
        calls[place] += 1
        is_weighted = place.endswith(OUTPUT) and bool(module._parameters)
        # This runs inside the real pass. Where it cannot look, as under vmap, it sees nothing.
        with suppress(Exception), unseen_calls(), off_device():
            for tensor in floats_in(values[-1])[:1] if calls[place] <= _MOST_CALLS else ():
                if tensor.requires_grad or is_weighted:
                    self._add(f"{place}{calls[place]}", tensor)

    def _add(self, name: str, tensor: Tensor) -> None:
        """Most modules are handed the very tensor that the last one made."""
        if self._last and self._last[0]() is tensor and self._last[1] == tensor._version:
            self.totals.repeat_as(name)
        elif self.totals.add(name, tensor):
            self._last = weakref.ref(tensor), tensor._version


def add_sketch(watch: Watch, marks: Marks, activations: Activations, with_gradients: bool) -> None:
    """Before the update. Every rank must ask."""
    subject = watch.subject
    buffers = activations.buffers if subject.ranks.first else Totals()
    parts = {"weights": Totals(), "buffers": buffers, "forward": activations.totals, "backward": Totals()}
    for name, weight in subject.parallel.parameters.items():
        parts["weights"].add(name, weight)
    for name, gradient in subject.gradients().items() if with_gradients else ():
        if not subject.updated[name].grad.is_sparse:  # type: ignore[union-attr]
            parts["backward"].add(name, gradient)
    own_rows = subject.is_live or subject.ranks.first  # in a trial, each rank has the whole batch
    batch = sum(map(int, batch_checksums(watch, _MOST_COLUMNS))) if own_rows else 0
    batches, totals = zip(
        *subject.ranks.gather((batch, {part: each.read() for part, each in parts.items()})), strict=True
    )
    sizes = {
        part: _sizes([each for rank in totals for each in rank[part]], part == "forward") for part in parts
    }
    marks.add_sketch(watch.step, sum(batches) % MODULUS, activations.replayed, sizes)


def batch_checksums(watch: Watch, most_columns: int) -> list[Tensor]:
    pieces = watch.subject.rerun.pieces(watch.batch, watch.step)
    checksums = (checksum_of_rows(piece.tensors, piece.rows, most_columns) for piece in pieces)
    return [checksum for checksum in checksums if checksum is not None]


def _sizes(parts: list[tuple[str, int, float, float]], of_data: bool) -> Sizes:
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for name, *numbers in parts:
        totals[name] = [total + number for total, number in zip(totals[name], numbers, strict=True)]
    return {
        name: (float(f"{math.sqrt(squares / count):.9g}"), float(f"{total / count:.9g}"))
        for name, (count, total, squares) in totals.items()
        if count >= _FEWEST_VALUES or not of_data
    }


def module_checksums(modules: dict[str, nn.Module]) -> dict[str, list[int]]:
    """For each module that holds real numbers, such as an eps: of its class, and of those."""
    found = {}
    for name, module in modules.items():
        if numbers := sorted((key, value) for key, value in vars(module).items() if type(value) is float):
            found[name] = [zlib.crc32(text.encode()) for text in (type(module).__name__, repr(numbers))]
    return found
