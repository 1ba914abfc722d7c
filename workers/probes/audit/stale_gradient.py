"""Whether an update uses gradients that should have been cleared after an earlier one."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from ...runtime.conduct import Backward
from ...runtime.readout import read_numbers
from ...runtime.tensors import local, size_of
from ...schema.records import Finding
from ...schema.vocabulary import Mistake
from ...watch.watch import Watch
from . import Audit, module_of, some_of

_TIMES = 2  # that it must be seen


@dataclass
class _Held:
    """What has gone into a weight's gradient since it was last cleared."""

    mark: tuple[int, int]
    routes: dict[Hashable, int] = field(default_factory=dict)  # each with the update that it was for
    used: bool = False  # by an update
    added_to: bool = False  # since then
    edited: bool = False  # by the loop since then, which may let it decay on purpose


class StaleGradient(Audit):
    check = Mistake.STALE_GRADIENT

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._held: dict[Tensor, _Held] = {}
        self._step = self._updates = self._seen = 0

    @contextmanager
    def backward(self, done: Backward) -> Iterator[None]:
        if self.watch.step > self._step + 1:  # steps have gone by unseen
            self._held = {}
        self._step = self.watch.step
        self._forget_the_cleared()
        weights = list(self.subject.parallel.parameters.values())
        before = list(map(_mark, weights))
        yield
        for weight, earlier in zip(weights, before, strict=True):
            if done.fills_gradients and (mark := _mark(weight)) and mark != earlier:
                held = self._held.setdefault(weight, _Held(mark))
                held.mark, held.added_to = mark, held.used
                held.routes.setdefault(done.route, self._updates)

    def _forget_the_cleared(self) -> None:
        marks = {weight: _mark(weight) for weight in self._held}
        # Zeroing through `.data` leaves no mark.
        old = [w for w, held in self._held.items() if marks[w] and min(held.routes.values()) < self._updates]
        sizes = read_numbers([size_of(weight.grad) for weight in old if weight.grad is not None])
        zeroed = {weight for weight, size in zip(old, sizes, strict=True) if size == 0}
        for weight in old:
            self._held[weight].edited |= marks[weight] != self._held[weight].mark
        self._held = {w: held for w, held in self._held.items() if marks[w] and w not in zeroed}

    def examine(self) -> Iterator[Finding]:
        conduct, now = self.conduct, self._updates
        own = {w: self._held[w] for w in conduct.parameters if w in self._held and w.grad is not None}
        reused = [weight for weight, held in own.items() if held.added_to]
        # Left by the loss of another optimizer, which has stepped since.
        foreign = [w for w, held in own.items() if not conduct.shared and _has_another_loss(held, now)]
        decays = all(own[weight].edited for weight in reused)
        for weight, held in own.items():
            held.used, held.added_to, held.edited, held.mark = True, False, False, _mark(weight) or held.mark
        self._updates += not conduct.shared
        stale = set(reused or foreign)
        self._seen += bool(stale)
        if not stale or self._seen < _TIMES or conduct.optimizer is None:
            return
        names = [name for name, weight in self.subject.parallel.parameters.items() if weight in stale]
        if reused:
            message = (
                f"The gradients of {some_of(names)} were not cleared after their last update, and the next "
                "backward pass added to them. Each update follows the sum of old and new ones, so it lags "
                "and overshoots."
            )
        else:
            message = (
                f"The gradients of {some_of(names)} still hold what the loss of another optimizer left in "
                "them before its update. They are trained on both losses, which may pull against each other."
            )
        cure = "Call this optimizer's zero_grad() before each update's first backward pass."
        yield self.finding(message, cure, conduct.line, not (reused and decays), module=module_of(names))


def _mark(weight: Tensor) -> tuple[int, int] | None:
    """Changes when its gradient does."""
    gradient = weight.grad
    return None if gradient is None else (id(gradient), gradient._version + local(gradient)._version)


def _has_another_loss(held: _Held, now: int) -> bool:
    return len(held.routes) > 1 and min(held.routes.values()) < now == max(held.routes.values())
