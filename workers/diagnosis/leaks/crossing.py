"""Finds the op at which a change crosses into values that it must not reach.

A tensor may hold such values and be harmless, as attention's scores do before their mask. So the search goes
back from the outputs, stops at each tensor that is clean, and names the earliest that it reaches.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...runtime.tensors import tensors_in
from ..origins import Site
from .passes import Pass

# Of a tensor in the two passes: whether it differs where it must not, or None if its layout does not tell.
Spoils = Callable[[Tensor, Tensor], bool | None]

_MOST_KEPT = 2**28  # values
_STATISTICS = ("mean", "std", "var", "var_mean", "std_mean", "amax", "amin", "max", "min", "sum", "median")
_CUTS = ("getitem", "narrow", "transpose", "view", "reshape", "contiguous", "to")
_SELECTIONS = ("index_", "scatter", "setitem", "segment", "sparse", "spmm")


@dataclass(frozen=True)
class Crossing:
    site: Site
    by_choice: bool = False  # of the model's own, as where a router drops the tokens beyond its capacity
    by_statistic: bool = False
    by_constant: bool = False  # a product with a fixed matrix, such as a graph's


@dataclass
class _Call:
    site: Site
    parents: list[int]
    from_weights: bool
    is_chosen: bool  # it comes from the model's activations only by way of integers
    changed: bool = False
    spoiled: bool | None = False


class Traced(Pass):
    """Keeps each call's result, or with `earlier` sets it beside that of the same call there."""

    def __init__(
        self, evaluating: bool, earlier: "Traced | None" = None, spoils: Spoils | None = None
    ) -> None:
        super().__init__(evaluating)
        self.values: dict[tuple[Any, ...], Tensor] = {}
        self._earlier, self._spoils, self._kept = earlier, spoils, 0
        self._calls: list[_Call] = []
        self._ends: list[int] = []
        self._made_by = WeakIdKeyDictionary()
        self._count: Counter[Site] = Counter()

    def note_results(self, results: list[Tensor]) -> None:
        self._ends += [self._made_by[each] for each in results if each in self._made_by]

    def call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        given = list(tensors_in((args, kwargs)))
        parents = [self._made_by[each] for each in given if each in self._made_by]
        result = func(*args, **kwargs)
        made = given[:1] if name == "__setitem__" else list(tensors_in(result))
        if not made or made[0].layout != torch.strided or made[0].is_nested or "empty" in name:
            return result
        place = self.site
        site = Site(
            place.module,
            getattr(func.__self__, "__name__", "") if name == "__get__" else name.strip("_"),
            place.source,
        )
        self._count[site] += 1
        learnt = [self._calls[parent] for parent in parents if self._calls[parent].from_weights]
        has_weights = any(isinstance(each, nn.Parameter) for each in given)
        is_discrete = not (made[0].is_floating_point() or made[0].is_complex())
        is_chosen = bool(learnt) and (is_discrete or all(c.is_chosen for c in learnt))
        call = _Call(site, parents, has_weights or bool(learnt), is_chosen and not has_weights)
        self._compare(call, (site, self._count[site]), made[0].detach())
        written = [each._base for each in made[:1] if each._base is not None and given and each is given[0]]
        for tensor in (*made, *written):
            self._made_by[tensor] = len(self._calls)
        self._calls.append(call)
        return result

    def _compare(self, call: _Call, key: tuple[Any, ...], now: Tensor) -> None:
        now = (now.real if now.is_complex() else now).float().nan_to_num(0.0, 1e30, -1e30).cpu()
        if self._earlier is None or self._spoils is None:
            self._kept += now.numel()
            if self._kept <= _MOST_KEPT:
                self.values[key] = now.clone()
        elif (then := self._earlier.values.pop(key, None)) is None:
            call.changed, call.spoiled = True, None
        elif then.shape != now.shape or not torch.equal(then, now):
            call.changed, call.spoiled = True, self._spoils(then, now)

    def crossing(self) -> Crossing | None:
        if (first := self._first_spoiled()) is None:
            return None
        picks = self._calls[first].site.op == "getitem" and any(c.is_chosen for c in self._sources(first))
        first = first if picks else self._before_it_was_cut(first)
        call, sources = self._calls[first], self._sources(first)
        by_choice = picks or call.is_chosen or call.site.op.startswith(_SELECTIONS)
        by_choice |= any(each.is_chosen and each.spoiled is None for each in sources)
        statistic = self._statistic_behind(first)
        by_constant = call.site.op in ("matmul", "mm") and len(sources) < 2
        return Crossing((statistic or call).site, by_choice, statistic is not None, by_constant)

    def _sources(self, index: int) -> list[_Call]:
        return [self._calls[parent] for parent in self._calls[index].parents if self._calls[parent].changed]

    def _first_spoiled(self) -> int | None:
        calls, reached, waiting = self._calls, set[int](), list(self._ends)
        while waiting:
            if (index := waiting.pop()) not in reached and calls[index].spoiled is not False:
                reached.add(index)
                waiting += calls[index].parents
        spoiled = [index for index in reached if calls[index].spoiled and calls[index].site.op != "pad"]
        # Tables of positions change with the length, and rightly so.
        return min(spoiled, key=lambda index: (not calls[index].from_weights, index), default=None)

    def _before_it_was_cut(self, index: int) -> int:
        """A padded convolution's result shows its positions only once it is cut to their number."""
        uncut = [parent for parent in self._calls[index].parents if self._calls[parent].spoiled is None]
        return self._before_it_was_cut(uncut[0]) if uncut and self._calls[index].site.op in _CUTS else index

    def _statistic_behind(self, index: int, depth: int = 4) -> _Call | None:
        """Its result has lost the axis, so the op that shows the leak is the one that uses it."""
        call = self._calls[index]
        if call.site.op in _STATISTICS:
            return call
        unknown = [parent for parent in call.parents if self._calls[parent].spoiled is None] if depth else []
        return next(filter(None, (self._statistic_behind(parent, depth - 1) for parent in unknown)), None)
