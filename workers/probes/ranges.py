"""How close a run comes to its format's limits: activations, gradients, attention logits and log Z."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..diagnosis.replay import Observer
from ..precision.modes import FORMATS
from ..records import Layer, Measurements, Series
from ..tensors import dtype_name, floats_in
from ..training.core import Trainer
from .memory import off_device

FOLLOWED = 8  # modules whose peaks are kept step by step
_QUERIES = 64  # attention logits are sampled on this many queries, to keep the score matrix small


class _Logits(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.attention: list[Tensor] = []
        self.log_z: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:  # a mode does not see the calls inside a function
            with ExitStack() as patches:
                for inner in (F.scaled_dot_product_attention, F.softmax):
                    watched = lambda *a, inner=inner, **k: self.__torch_function__(inner, (), a, k)  # noqa: E731
                    patches.enter_context(patch.object(F, inner.__name__, watched))
                return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("scaled_dot_product_attention", "softmax", "cross_entropy", "log_softmax") and floats_in(
            args[:1]
        ):
            with torch.no_grad(), off_device(), torch.autocast(args[0].device.type, enabled=False):
                self._look(name, args, kwargs)
        return func(*args, **kwargs)

    def _look(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        values = args[0]
        if name == "softmax" and values.dim() >= 3:
            self.attention.append(values.max().float())
        elif name == "scaled_dot_product_attention" and len(args) > 1:
            query, key = values[..., :: 1 + values.shape[-2] // _QUERIES, :].float(), args[1].float()
            if query.dim() > 2 and query.shape[-3] > key.shape[-3]:
                key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
            self.attention.append((query @ key.mT).max() * (kwargs.get("scale") or query.shape[-1] ** -0.5))
        elif name in ("cross_entropy", "log_softmax") and values.dim() > 1:
            dim = 1 if name == "cross_entropy" else args[1] if len(args) > 1 else kwargs.get("dim")
            rows = values.movedim(-1 if dim is None else dim, -1).flatten(0, -2)
            self.log_z.append(rows[:: 1 + len(rows) // 64].float().logsumexp(-1).mean())


class Ranges(Observer):
    """Its hooks are in place only on the steps that it samples, and wait for the device once."""

    def __init__(self, trainer: Trainer, measured: Measurements) -> None:
        self._trainer, self._measured = trainer, measured
        self._layers = {layer.name: layer for layer in measured.layers}
        self._pending: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        self._logits = _Logits()
        self.compute_dtypes: set[str] = set(measured.dtypes.get("compute", ()))

    @contextmanager
    def forward(self, model: nn.Module | None = None) -> Iterator[None]:
        names = self._trainer.names if model is None else {m: name for name, m in model.named_modules()}
        with ExitStack() as hooks:
            for module, name in names.items():
                hooks.enter_context(
                    module.register_forward_hook(lambda m, _, out, name=name: self._see(name, m, out))
                )
            with self._logits:
                yield

    def _see(self, name: str, module: nn.Module, output: Any) -> None:
        with torch._C.DisableTorchFunction(), off_device():
            for tensor in floats_in(output):
                dtype = dtype_name(tensor.dtype)
                if isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
                    self.compute_dtypes.add(dtype)
                if dtype in FORMATS:
                    self._pending[name, dtype] += torch.aminmax(tensor.detach())

    def record_activations(self, step: int) -> None:
        measured, peaks = self._measured, {}
        flat = [value.float() for values in self._pending.values() for value in values]
        numbers = iter(torch.stack([value.to(flat[0].device) for value in flat]).tolist() if flat else ())
        for (name, dtype), values in self._pending.items():
            limit = FORMATS[dtype].largest
            # A mask is -inf, or the lowest number of the format, on purpose.
            extremes = [x for x in (next(numbers) for _ in values) if -0.99 * limit < x <= limit]
            peaks[name, dtype] = max(map(abs, extremes), default=0.0)
        logits = [
            torch.stack(values).max().item() if values else None
            for values in (self._logits.attention, self._logits.log_z[-1:])
        ]
        self._pending.clear()
        self._logits = _Logits()
        for theirs, their_logits in self._trainer.ranks.gather((peaks, logits)):
            peaks = {key: max(value, peaks.get(key, 0.0)) for key, value in (peaks | theirs).items()}
            logits[0] = max(filter(None, (logits[0], their_logits[0])), default=None)
        for series, value in zip((measured.attention_logits, measured.output_log_z), logits, strict=True):
            if value is not None:
                series.add(step, value)
        # Of a module's outputs, the one nearest its own format's limit.
        nearest = {
            name: (dtype, peaks[name, dtype])
            for name, dtype in sorted(peaks, key=lambda k: _filled(k, peaks))
        }
        for name in dict.fromkeys(name for name, _ in peaks):
            dtype, value = nearest[name]
            known = self._layers.get(name, Layer(name, dtype))
            highest = max(value, known.activation_max or 0.0)
            self._layers[name] = Layer(name, dtype, highest, known.gradient_max, known.gradient_rms)
            measured.activation_peaks.setdefault(name, Series()).add(step, value)
        measured.layers = list(self._layers.values())
        measured.dtypes["compute"] = sorted(self.compute_dtypes or {layer.dtype for layer in measured.layers})

    def record_gradients(self) -> None:
        gradients = {name: g for name, g in self._trainer.gradients().items() if g.numel()}
        mine = {}
        if gradients:
            values = list(gradients.values())
            norms = torch.stack(
                [n.cpu() for n in torch._foreach_norm(values, 2, dtype=torch.float32)]
            ).tolist()
            largest = torch.stack([n.float().cpu() for n in torch._foreach_norm(values, torch.inf)]).tolist()
            mine = {name: (norms[i], largest[i], values[i].numel()) for i, name in enumerate(gradients)}
        totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        for theirs in self._trainer.ranks.gather(mine):
            for name, (norm, most, count) in theirs.items():
                total = totals[name.rpartition(".")[0]]
                total[:] = total[0] + norm**2, max(total[1], most), total[2] + count
        for name, (squares, most, count) in totals.items():
            known = self._layers.get(name, Layer(name, self._trainer.policy.mode.compute))
            self._layers[name] = Layer(
                name, known.dtype, known.activation_max, most, (squares / count) ** 0.5
            )
        self._measured.layers = list(self._layers.values())

    def keep_least_headroom(self) -> None:
        """Ranked by the last peak, since growth is what the series are for."""
        series = self._measured.activation_peaks

        def filled(name: str) -> float:
            return series[name].values[-1] / FORMATS[self._layers[name].dtype].largest

        self._measured.activation_peaks = {
            n: series[n] for n in sorted(series, key=filled, reverse=True)[:FOLLOWED]
        }


def _filled(key: tuple[str, str], peaks: dict[tuple[str, str], float]) -> float:
    return peaks[key] / FORMATS[key[1]].largest
