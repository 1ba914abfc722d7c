"""How much of an update is lost because the weights' format cannot hold so small a change."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..runtime.readout import read_numbers
from ..runtime.subject import Subject
from ..runtime.tensors import local
from ..schema.modes import MODES
from ..schema.records import Layer, Measurements, UpdateCheck
from ..watch.probe import At, Found, Probe
from ..watch.schedules import Pace

_SAMPLED = 4096  # of each parameter, so that the copy is small beside the model


def _sampled(tensor: Tensor) -> tuple[Tensor, int]:
    """A view of evenly spread values, and how many each stands for."""
    values = local(tensor.detach().to_dense() if tensor.is_sparse else tensor.detach())
    flat = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).reshape(-1)
    stride = (len(flat) // _SAMPLED) | 1
    return flat[::stride], stride


class Updates(Probe):
    check, pace, at = "updates", Pace.UPDATES, At.UPDATE

    @contextmanager
    def updating(self) -> Iterator[None]:
        _note_gradient_sizes(self.subject, self.measured)
        weights = self.subject.updated.items()
        self._before = {name: _sampled(p)[0].clone() for name, p in weights if p.grad is not None}
        self.watch.own_tensors += self._before.values()
        yield

    def look(self) -> Found:
        before, self._before = self._before, {}
        if check := _check_update(self.subject, before, self.watch.step):
            self.measured.update_checks.append(check)
        return ()


def _count(subject: Subject, before: dict[str, Tensor]) -> dict[str, tuple[float, float]]:
    """For each parameter, about how many of its weights with a gradient moved, and how many had one."""
    weights = [subject.updated[name] for name in before]
    now, strides = zip(*map(_sampled, weights), strict=True)
    pushed = torch._foreach_sign([_sampled(p.grad)[0] for p in weights if p.grad is not None])
    moved = list(before.values())
    torch._foreach_sub_(moved, now)
    torch._foreach_sign_(moved)
    torch._foreach_mul_(moved, pushed)
    counts = read_numbers(torch._foreach_norm([*moved, *pushed], 1, dtype=torch.float32))
    return {
        name: (counts[index] * strides[index], counts[len(before) + index] * strides[index])
        for index, name in enumerate(before)
    }


def _check_update(subject: Subject, before: dict[str, Tensor], step: int) -> UpdateCheck | None:
    """Uses up `before`.

    None where the few weights that had a gradient, such as an embedding's rows, are not in the sample.
    """
    names, mine = list(subject.parallel.parameters), _count(subject, before) if before else {}
    counts = torch.tensor([mine.get(name, (0, 0)) for name in names], dtype=torch.float64)
    by_module: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for name, (moved, pushed) in zip(names, subject.ranks.total(counts).tolist(), strict=True):
        totals = by_module[name.rpartition(".")[0]]
        totals[0] += pushed - moved
        totals[1] += pushed
    lost, total = (sum(totals[index] for totals in by_module.values()) for index in (0, 1))
    if not total and subject.ranks.any(any(gradient.any() for gradient in subject.gradients().values())):
        return None
    worst = max(by_module, key=lambda module: by_module[module][0] ** 2 / max(by_module[module][1], 1))
    worst_lost = by_module[worst][0] / max(by_module[worst][1], 1)
    return UpdateCheck(step, lost / total if total else 1.0, total > lost, worst, worst_lost)


def _note_gradient_sizes(subject: Subject, measured: Measurements) -> None:
    gradients = {name: g for name, g in subject.gradients().items() if g.numel()}
    mine: dict[str, tuple[float, float, float]] = {}
    if gradients:
        values = list(gradients.values())
        norms = read_numbers(torch._foreach_norm(values, 2, dtype=torch.float32))
        largest = read_numbers(torch._foreach_norm(values, torch.inf))
        mine = {name: (norms[i], largest[i], values[i].numel()) for i, name in enumerate(gradients)}
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for theirs in subject.ranks.gather(mine):
        for name, (norm, most, count) in theirs.items():
            total = totals[name.rpartition(".")[0]]
            total[:] = total[0] + norm**2, max(total[1], most), total[2] + count
    layers = {layer.name: layer for layer in measured.layers}
    for name, (squares, most, count) in totals.items():
        known = layers.get(name, Layer(name, MODES[subject.spec.precision].compute))
        layers[name] = Layer(name, known.dtype, known.activation_max, most, (squares / count) ** 0.5)
    measured.layers = list(layers.values())
