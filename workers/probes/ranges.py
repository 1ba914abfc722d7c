"""How close a run comes to its format's limits: activations, gradients, attention logits and log Z."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..diagnosis.replay import Observer
from ..runtime.module_state import hookable
from ..runtime.readout import read_numbers
from ..runtime.storage import off_device
from ..runtime.tensors import dtype_name, floats_in
from ..schema.modes import FORMATS
from ..schema.records import Layer, Measurements, Series
from ..tap.ops import seeing_calls, unseen_calls
from ..tap.patches import Patches
from ..watch.probe import At, Found, Probe
from ..watch.schedules import Pace
from ..watch.watch import Watch

FOLLOWED = 8  # modules whose peaks are kept step by step
_SAMPLED_ROWS = 64  # queries for attention logits and rows for log Z, to keep the probes' tensors small
_PRODUCTS = (nn.Linear, nn.modules.conv._ConvNd)
_INSIDE_ATTENTION = ("torch.nn.functional.scaled_dot_product_attention", "torch.nn.functional.softmax")
_ARGUMENTS = {
    "scaled_dot_product_attention": ("query", "key"),
    "softmax": ("input",),
    "log_softmax": ("input", "dim"),
    "cross_entropy": ("input",),
}


def _harmlessly() -> AbstractContextManager[None]:
    """These probes run inside the real forward pass. One that cannot look, as under vmap, sees nothing."""
    return suppress(Exception)


class Logits:
    def __init__(self) -> None:
        self.attention: list[Tensor] = []
        self.log_z: Tensor | None = None  # of the last softmax over classes, which is the loss's
        self.saturated: Tensor | float = 0.0  # the share of its rows in which one class has all of it

    def see(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if name == "multi_head_attention_forward":  # an observer does not see the calls inside a function
            with Patches(
                dict.fromkeys(_INSIDE_ATTENTION, lambda inner: lambda *a, **k: self.see(inner, a, k))
            ):
                return func(*args, **kwargs)
        if name in _ARGUMENTS:
            given = dict(zip(_ARGUMENTS[name], args, strict=False)) | kwargs
            for values in floats_in(given.get(_ARGUMENTS[name][0])):
                with (
                    _harmlessly(),
                    torch.no_grad(),
                    torch.autocast(values.device.type, enabled=False),
                    off_device(),
                ):
                    self._look(name, values, given)
        return func(*args, **kwargs)

    def _look(self, name: str, values: Tensor, given: dict[str, Any]) -> None:
        if name == "softmax":
            if values.dim() >= 3:
                self.attention.append(values.max())
        elif name == "scaled_dot_product_attention":
            query, key = (
                values[..., :: 1 + values.shape[-2] // _SAMPLED_ROWS, :].float(),
                given["key"].float(),
            )
            if given.get("enable_gqa"):
                key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
            if key.numel():
                self.attention.append((query @ key.mT).max() * (given.get("scale") or key.shape[-1] ** -0.5))
        elif values.dim() > 1:
            dim = 1 if name == "cross_entropy" else given.get("dim")
            rows = values.movedim(-1 if dim is None else dim, -1).flatten(0, -2)
            rows = rows[:: 1 + len(rows) // _SAMPLED_ROWS].float()
            self.log_z, self.saturated = (
                rows.logsumexp(-1).mean(),
                (rows.softmax(-1).amax(-1) == 1).float().mean(),
            )


class Ranges(Probe):
    """Its hooks are in place only on the steps that it samples, and wait for the device once."""

    check, at = "ranges", At.PASSES

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._by_replay = self.subject.spec.train.compile
        self.pace = Pace.RANGES_BY_REPLAY if self._by_replay else Pace.RANGES
        self._peaks = _Peaks()

    def forward(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._by_replay else self._peaks.hooked(self.subject.modules.items())

    def look(self) -> Found:
        watch, measured, replays = self.watch, self.measured, self.watch.replays
        if self._by_replay:
            replays.hold(watch.step, watch.batch)
            replays.ask(
                lambda moment: replays.replayer.run(moment, replays.replayer.policy, self._peaks).loss
            )
        seen, self._peaks = self._peaks, _Peaks()
        peaks, attention = seen.read(), read_numbers(seen.logits.attention)
        for their_peaks, their_attention in self.subject.ranks.gather((peaks, attention)):
            peaks = {key: max(value, peaks.get(key, 0.0)) for key, value in (peaks | their_peaks).items()}
            attention = attention + their_attention
        self._note(peaks)
        if attention:
            measured.attention_logits.add(watch.step, max(attention))
        if seen.logits.log_z is not None:
            measured.output_log_z.add(watch.step, seen.logits.log_z.item())
        products = seen.compute_dtypes.union(measured.dtypes.get("compute", ()))
        measured.dtypes["compute"] = sorted(products or {layer.dtype for layer in measured.layers})
        return ()

    def _note(self, peaks: dict[tuple[str, str], float]) -> None:
        """Of each module's outputs, the one nearest its own format's limit."""
        by_filling = sorted(peaks, key=lambda key: peaks[key] / FORMATS[key[1]].largest)
        nearest, layers = dict(by_filling), {layer.name: layer for layer in self.measured.layers}
        for name in dict.fromkeys(name for name, _ in peaks):
            dtype = nearest[name]
            value, known = peaks[name, dtype], layers.get(name, Layer(name, dtype))
            highest = max(value, known.activation_max or 0.0)
            layers[name] = Layer(name, dtype, highest, known.gradient_max, known.gradient_rms)
            self.measured.activation_peaks.setdefault(name, Series()).add(self.watch.step, value)
        self.measured.layers = list(layers.values())

    def complete(self, measured: Measurements) -> None:
        """Keeps the series with least headroom at their last peak, since growth is what they are for."""
        series, dtypes = measured.activation_peaks, {layer.name: layer.dtype for layer in measured.layers}
        ranked = sorted(series, key=lambda name: -series[name].values[-1] / FORMATS[dtypes[name]].largest)
        measured.activation_peaks = {name: series[name] for name in ranked[:FOLLOWED]}


class _Peaks(Observer):
    """What the forward passes of one step reached."""

    def __init__(self) -> None:
        self.logits, self.compute_dtypes = Logits(), set[str]()
        self._pending: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        self._last: tuple[weakref.ref[Tensor], int, Sequence[Tensor]] | None = None

    def forward(self, model: nn.Module) -> AbstractContextManager[Any]:
        return self.hooked(model.named_modules())

    @contextmanager
    def hooked(self, modules: Iterable[tuple[str, nn.Module]]) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in hookable(modules):
                hooks.enter_context(
                    module.register_forward_hook(lambda m, _, out, name=name: self._see(name, m, out))
                )
            with seeing_calls(self.logits.see):
                yield

    def _see(self, name: str, module: nn.Module, output: Any) -> None:
        with _harmlessly(), unseen_calls():
            for tensor in floats_in(output):
                dtype = dtype_name(tensor.dtype)
                if isinstance(module, _PRODUCTS):
                    self.compute_dtypes.add(dtype)
                if dtype in FORMATS:
                    self._pending[name, dtype] += self._extremes(tensor)

    def _extremes(self, tensor: Tensor) -> Sequence[Tensor]:
        """A module often hands on the very tensor that its last child made."""
        version = -1 if tensor.is_inference() else tensor._version
        if self._last is None or self._last[0]() is not tensor or self._last[1] != version:
            with off_device():
                self._last = (weakref.ref(tensor), version, torch.aminmax(tensor.detach()))
        return self._last[2]

    def read(self) -> dict[tuple[str, str], float]:
        """By module and dtype."""
        peaks = {}
        numbers = iter(read_numbers([value for values in self._pending.values() for value in values]))
        for (name, dtype), values in self._pending.items():
            limit = FORMATS[dtype].largest
            # A mask is -inf, or the lowest number of the format, on purpose.
            extremes = [x for x in (next(numbers) for _ in values) if -0.99 * limit < x <= limit]
            peaks[name, dtype] = max(map(abs, extremes), default=0.0)
        return peaks
