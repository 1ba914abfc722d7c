"""Whether an update's micro-batches add up to the gradient of their whole batch."""

import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...diagnosis.moment import Moment
from ...diagnosis.replay import Observer
from ...runtime.conduct import Backward
from ...runtime.tensors import size_of
from ...schema import thresholds
from ...schema.records import Finding
from ...schema.vocabulary import Mistake, Phase
from ...watch.probe import Unseen
from ...watch.watch import Watch
from . import Audit
from .loss_terms import LossTerms, Term

_LOOKS = 6  # at updates that accumulate
_WITNESSES = 8  # weights whose gradients tell what became of all
_OPAQUE = "Its loss is made by a custom function, so it is not known whether that is a mean or a sum."


@dataclass
class _MicroBatch:
    done: Backward  # without its losses, which hold the graph
    loss: LossTerms
    began_afresh: bool  # the gradients of those before it had been cleared
    versions: list[int]  # of the weights


class Accumulation(Audit):
    check, phase = Mistake.ACCUMULATION, Phase.BACKWARD

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._passes: list[_MicroBatch] = []
        self._step = self._looks = 0
        self._left: dict[Tensor, Tensor] = {}  # the witnesses' norms, as the last backward pass left them
        self._edited = 1.0  # by which the loop has multiplied them since, apart from unscaling and clipping
        self._lost_before = self._count = 0
        self._accumulates = True  # as far as is known

    def is_due(self) -> bool:
        return super().is_due() and self._looks < _LOOKS

    @contextmanager
    def backward(self, done: Backward) -> Iterator[None]:
        if self._step != self.watch.step:  # the last was not looked at, as when it is skipped
            self._step, self._passes, self._left, self._count = self.watch.step, [], {}, 0
        self._count += 1
        if not self._accumulates:
            yield
            return
        afresh = bool(self._left) and not any(w.grad is not None and size_of(w.grad) for w in self._left)
        loss = LossTerms(done.losses, done.loss_scale)
        with loss.listening():
            yield
        if done.fills_gradients:
            versions = [weight._version for weight in self.subject.parallel.parameters.values()]
            self._passes.append(_MicroBatch(replace(done, losses=[]), loss, afresh, versions))
            graded = [w for w in self.subject.parallel.parameters.values() if w.grad is not None]
            chosen = graded[:: len(graded) // _WITNESSES + 1]
            self._left = {weight: size_of(weight.grad) for weight in chosen if weight.grad is not None}

    def updating(self) -> AbstractContextManager[Any]:
        conduct, self._edited = self.conduct, 1.0
        kept = [(weight.grad, size) for weight, size in self._left.items() if weight.grad is not None]
        if len(self._passes) > 1 and (then := math.hypot(*(float(size) for _, size in kept))):
            now = math.hypot(*(float(size_of(gradient)) for gradient, _ in kept))
            self._edited = now / conduct.gradient_scale / then * (conduct.loss_scale or 1.0)
            for clipping in conduct.clippings[-1:]:
                if clipping.norm is not None and (norm := float(size_of(clipping.norm))) > clipping.limit > 0:
                    self._edited *= norm / clipping.limit
        return nullcontext()

    def examine(self) -> Iterator[Finding]:
        passes, self._passes, self._left = self._passes, [], {}
        if self._count:
            self._accumulates, self._count = self._count > 1 or self.watch.step < _LOOKS, 0
        self._looks += self.subject.ranks.any(len(passes) > 1)
        alike: dict[Hashable, list[_MicroBatch]] = defaultdict(list)
        for each in passes:
            alike[each.done.route].append(each)
        groups = [group for group in alike.values() if len(group) > 1 and not _moves_between(group)]
        if self.subject.ranks.any(any(each.loss.is_opaque for group in groups for each in group)):
            self._replay(passes)
        for group in groups:
            if any(each.began_afresh for each in group[1:]):
                yield from self._cleared_between(group, len(passes))
            elif any(each.loss.is_opaque and not each.loss.terms for each in group):
                raise Unseen(_OPAQUE)
            elif means := _means(group):
                yield from self._weighed(means, group[-1].done.line)

    def _replay(self, passes: list[_MicroBatch]) -> None:
        """Uncompiled, the loss shows its parts."""
        replays = self.watch.replays

        def question(moment: Moment) -> None:
            listener = _Listener()
            replays.replayer.run(moment, replays.replayer.fp32, listener)
            for each, loss in zip(reversed(passes), reversed(listener.losses), strict=False):
                each.loss = loss

        self._looks += _LOOKS // 2
        replays.hold(self.watch.step, self.watch.batch)
        replays.ask(question)

    def _cleared_between(self, group: list[_MicroBatch], passes: int) -> Iterator[Finding]:
        """A loop may drop a bad batch now and then, but not as many in each update."""
        lost, earlier = max(index for index, each in enumerate(group) if each.began_afresh), self._lost_before
        self._lost_before = lost
        if lost == earlier and passes == len(group):
            yield self.finding(
                f"Of {len(group)} micro-batches, the gradients of the first {lost} are cleared before the "
                f"update, so {lost / len(group):.0%} of the data is never learnt from.",
                "Call zero_grad() only after the optimizer's step, and not for each micro-batch.",
                group[-1].done.line,
            )

    def _weighed(self, means: list[list[Term]], line: str) -> Iterator[Finding]:
        """`means` has each mean of the loss, micro-batch by micro-batch."""
        main = max(means, key=_total)
        parts, total, ranks = len(main), _total(main), self.subject.spec.world_size
        of_all = sum(map(_total, means))
        divisions = _divisions(main)
        is_right = any(_close(value, 1) for value in (of_all, total * ranks, total * self._edited))
        is_right |= 1 / thresholds.WRONG_FACTOR < total < thresholds.WRONG_FACTOR
        is_right |= _close(self._edited * parts, 1) and not divisions
        if not is_right and (not divisions or (divisions > 1 and _close(total * parts, 1))):
            factor = parts if _close(of_all, parts) else total
            yield self._wrong_factor(main, factor, divisions, line)
        elif (misplaced := _misplaced(main)) >= thresholds.UNEVEN_NOTE:
            each = [term.weight / term.count for term in main if term.count]
            counts = sorted(term.count for term in main)
            yield self.finding(
                f"The micro-batches score from {counts[0]:,.0f} to {counts[-1]:,.0f} tokens or values, but "
                "their losses are not weighted by that. One of the smallest counts "
                f"{max(each) / min(each):.2g} times as much as one of the largest, so the run does not train "
                "as the whole batch would.",
                "Sum each micro-batch's losses, and divide by the count of the whole batch.",
                line,
                misplaced >= thresholds.UNEVEN_FAULT,
            )

    def _wrong_factor(self, main: list[Term], factor: float, divisions: int, line: str) -> Finding:
        parts, optimizer = len(main), self.conduct.optimizer
        how = "divided by their number twice" if divisions else "added up, and not averaged"
        effect = f"That is the same as {factor:.3g} times the learning rate."
        if optimizer is not None and "eps" in optimizer.defaults:
            effect = (
                f"{type(optimizer).__name__} hides most of that, but the loss, clipping, eps and any weight "
                "decay in the gradient all change with the number of micro-batches."
            )
        cure = f"Divide each micro-batch's loss by {parts}, and only once."
        if "transformers.trainer" in sys.modules and not divisions:
            cure += (
                " Trainer leaves that to the model, unless you set trainer.model_accepts_loss_kwargs=False."
            )
        is_plain = all(_is_whole(max(f, 1 / f)) for f in main[0].factors if f) and _close(self._edited, 1)
        is_certain = parts > 2 if divisions else factor > 1 and is_plain
        if any(weight._backward_hooks for weight in self.subject.parallel.parameters.values()):
            effect, is_certain = f"{effect} The hooks on the weights' gradients may make up for it.", False
        return self.finding(
            f"The gradient is {factor:.{1 if factor > 1 else 2}f} times the whole batch's: the mean losses "
            f"of {parts} micro-batches are {how}. {effect}",
            cure,
            line,
            is_certain,
        )


class _Listener(Observer):
    def __init__(self) -> None:
        self.losses: list[LossTerms] = []

    def wants_backward(self, loss: Tensor) -> bool:
        self.losses.append(LossTerms([loss]))
        return True

    def backward(self) -> AbstractContextManager[Any]:
        return self.losses[-1].listening()


def _moves_between(group: list[_MicroBatch]) -> bool:
    """Passes at other weights, as in L-BFGS or an inner loop, are no parts of one batch."""
    moved = [one != other for one, other in zip(group[0].versions, group[-1].versions, strict=False)]
    return sum(moved) > 0.9 * len(moved)


def _means(group: list[_MicroBatch]) -> list[list[Term]]:
    shapes = {tuple((term.op, len(term.factors)) for term in each.loss.terms) for each in group}
    columns = zip(*(each.loss.terms for each in group), strict=True) if len(shapes) == 1 else ()
    rows = [each.done.rows for each in group]
    means = (terms if terms[0].is_a_mean else _as_means(terms, rows) for terms in map(list, columns))
    return [
        terms for terms in means if terms and 0 < _total(terms) < math.inf and any(t.count for t in terms)
    ]


def _as_means(sums: list[Term], rows: list[int]) -> list[Term]:
    """Sums that are divided by their own count, or by that of all. Any others add up rightly."""
    divisors = [
        [1 / term.factors[i] if term.factors[i] else 0.0 for term in sums]
        for i in range(len(sums[0].factors))
    ]
    by_number = sum(_close(each[0], len(sums)) for each in divisors)
    for index, each in enumerate(divisors):
        rest = [term.factors[:index] + term.factors[index + 1 :] for term in sums]
        counts = [(term.count, term.rows, own) for term, own in zip(sums, rows, strict=True)]
        is_own = all(
            any(_close(value, count) for count in own) for value, own in zip(each, counts, strict=True)
        )
        is_own &= each[0] > 1 and (by_number > 1 or not _close(each[0], len(sums)))
        if is_own or (len(set(each)) > 1 and all(value > 1 and _is_whole(value) for value in each)):
            return [replace(t, count=n, factors=f) for t, n, f in zip(sums, each, rest, strict=True)]
        if _close(each[0], sum(term.count for term in sums)):
            return [replace(t, factors=(t.count / each[0], *f)) for t, f in zip(sums, rest, strict=True)]
    return []


def _total(terms: list[Term]) -> float:
    return sum(term.weight for term in terms)


def _divisions(terms: list[Term]) -> int:
    """How many runs of factors give the micro-batches shares that add up to 1."""
    found = start = 0
    for end in range(1, len(terms[0].factors) + 1):
        shares = (sum(math.prod(term.factors[first:end]) for term in terms) for first in range(start, end))
        if any(_close(share, 1) for share in shares):
            found, start = found + 1, end
    return found


def _misplaced(terms: list[Term]) -> float:
    """The share of the weight that would have to move, for each scored value to count the same."""
    total, count = _total(terms), sum(term.count for term in terms)
    return sum(abs(term.weight / total - term.count / count) for term in terms) / 2


def _close(value: float, other: float) -> bool:
    return math.isclose(value, other, rel_tol=thresholds.SAME_FACTOR)


def _is_whole(value: float) -> bool:
    return math.isfinite(value) and math.isclose(value, round(value), rel_tol=thresholds.SAME_FACTOR / 2)
