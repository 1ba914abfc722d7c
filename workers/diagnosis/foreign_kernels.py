"""Notices what a kernel outside torch, such as Triton's or an extension's, writes in a forward pass.

Such a kernel is no op. It fills a tensor that `empty` made, or one whose address it was given.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from torch import Tensor

from ..runtime.tensors import is_finite

if TYPE_CHECKING:
    from .origins import Site

_MOST_WATCHED = 16  # a kernel has few arguments, and each is read again before every op of its module


class Handed:
    """The tensors that the running module may have handed to such a kernel."""

    def __init__(self, locate: Callable[[], "Site"]) -> None:
        self._locate, self._module = locate, ""
        self._finite: list[tuple[Tensor, Site]] = []
        self._spoiled: list[Tensor] = []

    def add(self, tensor: Tensor) -> None:
        site = self._locate()
        self._enter(site.module)
        if not is_finite(tensor):
            self._spoiled.append(tensor)
        elif not any(tensor is known for known, _ in self._finite):
            self._finite = [*self._finite, (tensor, site)][-_MOST_WATCHED:]

    def written_by_an_op(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._finite = [pair for pair in self._finite if pair[0].untyped_storage() is not storage]

    def newly_spoiled(self) -> Iterator[tuple[Tensor, "Site", list[Tensor]]]:
        """Each that is no longer finite, where it was handed over, and the inputs that were not finite."""
        for tensor, site in [pair for pair in self._finite if not is_finite(pair[0])]:
            yield tensor, site, list(self._spoiled)
            self.written_by_an_op(tensor)
            self._spoiled.append(tensor)
        if self._finite or self._spoiled:
            self._enter(self._locate().module)

    def _enter(self, module: str) -> None:
        if module != self._module:
            self._module, self._finite, self._spoiled = module, [], []
