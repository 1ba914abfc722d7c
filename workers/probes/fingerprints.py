"""Marks each step, so that `compare` can say where two runs part, and what a checkpoint lost."""

import math
import random
import weakref
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from operator import mul
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler

from ..runtime import randomness
from ..runtime.digests import MODULUS, Samples, first_values
from ..runtime.live_objects import scheduler_of
from ..runtime.module_state import Key
from ..runtime.storage import off_device
from ..runtime.tensors import parameters_of
from ..schema.fingerprints import SAMPLED_BUFFERS, Mark, Marks
from ..schema.records import Measurements
from ..watch.probe import At, Found, Probe
from ..watch.schedules import TINY_MODEL, Pace
from ..watch.watch import Watch
from .sketches import Activations, add_sketch, batch_checksums, module_checksums

T = TypeVar("T")

_WEIGHTS, _COLUMNS = 4, 128  # sampled at each step
_READ_EVERY = 32  # steps. `Ranges` waits for the device at the same ones
_FIRST_SKETCHED, _MORE_SKETCHED, _FEW_MODULES = 2, 32, 24  # steps; steps, of a tiny model with so few modules
_OF_TORCH = ("torch", "cuda")  # streams
_COUNTS = (Tensor, int, float)
_FACTORS = [random.Random(place).uniform(0.5, 1.5) * (-1) ** place for place in range(16)]
_SETTINGS = (
    *("betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "amsgrad", "alpha", "rho"),
    *("centered", "maximize"),
)


@dataclass
class _Unread:
    """A Mark whose samples are still on their device."""

    known: dict[str, float]
    weights: Samples
    buffers: Samples
    batch: Samples = field(default_factory=lambda: Samples([]))
    optimizers: list[tuple[dict[str, Any], Samples]] = field(default_factory=list)

    def read(self) -> Mark:
        weights, buffers = self.weights.read(), self.buffers.read()
        projections = [*map(_projected, weights), *[0.0] * _WEIGHTS][:_WEIGHTS]
        states = [samples.read() for _, samples in self.optimizers]
        counts = [count for vectors in states for count in vectors[0]]
        sizes = [size for vectors in states for size in map(_size, vectors[1:]) if size]
        rates = [float(rate) for figures, _ in self.optimizers for rate in figures["rates"]] or [0.0]
        settings = sorted({text for figures, _ in self.optimizers for text in figures["settings"]})
        found = {
            "batch": sum(vector[0] for vector in self.batch.read()) % MODULUS,
            "rate": max(rates),
            "least_rate": min(rates),
            "settings": zlib.crc32(repr(settings).encode()),
            "optimizers": len(self.optimizers),
            "updates": max(counts, default=0),
            "states": len(sizes),
            "moments": fmean(map(math.log, sizes)) if sizes else 0,
            "buffer_count": len(buffers),
            "buffers": sum(_projected(vector) * (1 + place / 7) for place, vector in enumerate(buffers)),
            "weight_size": float(f"{_size([value for vector in weights for value in vector]):.3g}"),
            **{f"weights_{place}": value for place, value in enumerate(projections)},
        }
        return Mark(**dict.fromkeys(Mark._fields, 0) | found | self.known)


class Fingerprints(Probe):
    """A step's Mark costs a few small ops and no wait. A few get a Sketch too."""

    at = At.PASSES

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        subject = self.subject
        self._modules = subject.modules
        weights = sum(weight.numel() for weight in subject.parallel.parameters.values())
        is_tiny = weights < TINY_MODEL and len(self._modules) <= _FEW_MODULES
        self._first_sketched = _MORE_SKETCHED if is_tiny else _FIRST_SKETCHED
        self._is_late = subject.is_live  # its Watch is made when the first passes are over
        self._unread: list[_Unread] = []
        self._step = -1
        self._draws_on_the_host = False  # from Python's stream or NumPy's, which are slow to read
        self._activations = Activations()
        self._buffer_keys: list[Key] | None = None
        self._sampled: dict[Optimizer | None, list[Tensor]] = {}
        self._scheduler: weakref.ref[LRScheduler] | None = None

    def applies(self) -> bool:
        return Pace.MARKS in self.watch.schedule.rhythms

    @property
    def _marks(self) -> Marks:
        self.measured.marks = self.measured.marks or Marks()
        return self.measured.marks

    def _is_sketched(self) -> bool:
        """The first steps, and then those after 64, 256, 1024 and so on."""
        done = self.watch.step + 1
        is_a_power = done >= 64 and done.bit_count() == 1 and done.bit_length() % 2 == 1
        return done <= self._first_sketched or is_a_power

    def _sketches_passes(self) -> bool:
        """A larger model's second step is wanted only for what the first update left."""
        return self._is_sketched() and (self.watch.step != 1 or self._first_sketched == _MORE_SKETCHED)

    def is_due(self) -> bool:
        if not (self._is_sketched() or self.watch.is_due(Pace.MARKS)):
            return False
        self.pace = Pace.LONG_RUN if self._is_sketched() else Pace.EVERY_STEP  # for the ranks to speak
        if not self._is_late and self.watch.step != self._step:
            self._note_the_start(self._buffers(), self._random_now())
        return True

    def _buffers(self) -> dict[Key, Tensor]:
        if self._buffer_keys is None or self._is_sketched():
            keys = [
                (name, key) for name, module in self._modules.items() for key, _ in module._buffers.items()
            ]
        else:
            keys = self._buffer_keys
        found = {(name, key): getattr(self._modules[name], key, None) for name, key in keys}
        return {key: buffer for key, buffer in found.items() if buffer is not None}

    def _note_the_start(self, buffers: dict[Key, Tensor], streams: dict[str, int]) -> None:
        """What the passes may change."""
        if self._buffer_keys is None:
            self._buffer_keys = _spread(list(buffers), SAMPLED_BUFFERS)
        self._buffer_samples, self._streams = self._sample_of(buffers), streams
        self._activations = Activations()
        for (module, key), buffer in buffers.items() if self._is_sketched() else ():
            self._activations.buffers.add(f"{module}.{key}".lstrip("."), buffer)

    def _random_now(self) -> dict[str, int]:
        device = self.subject.ranks.device
        if self._draws_on_the_host or self._is_sketched() or self._step < 0:
            return _checksums(randomness.capture(device))
        of_the_card = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
        return _checksums({"torch": torch.get_rng_state(), **of_the_card})

    def _sample_of(self, buffers: dict[Key, Tensor]) -> Samples:
        return Samples([first_values(buffers[key]) for key in self._buffer_keys or () if key in buffers])

    def forward(self) -> AbstractContextManager[Any]:
        if not self._sketches_passes() or self.subject.spec.train.compile:
            return nullcontext()
        return self._activations.hooked(self._modules.items())

    def look(self) -> Found:
        watch, subject = self.watch, self.subject
        if watch.step == self._step:  # another optimizer's part of the same step
            return ()
        is_first, now = not self._marks.columns and not self._unread, self._random_now()
        self._step = watch.step
        was_late, self._is_late = self._is_late, False
        if was_late:
            before = watch.replays.states.local_state()
            self._note_the_start(before.buffers, _checksums(before.random))
        if is_first:
            self._describe()
        self._marks.saved_before = watch.saved_before
        drawn = [name for name, checksum in now.items() if checksum != self._streams.get(name, checksum)]
        self._draws_on_the_host |= not {"python", "numpy"}.isdisjoint(drawn)
        unread = self._state(watch.step, self._buffer_samples)
        unread.batch = Samples(batch_checksums(watch, _COLUMNS))
        unread.known |= {
            "saved": int(watch.saved_before == watch.step),
            "random": sum(self._streams[name] for name in drawn),
            "random_after": sum(now[name] for name in drawn),
            "scale": subject.scaler.scale if subject.scaler.enabled else 0,
            "loss": watch.loss,
            "grad_norm": watch.grad_norm,
        }
        if watch.step % _READ_EVERY == 1 or len(self._unread) >= _READ_EVERY:
            self._read()
        self._unread.append(unread)
        if self._is_sketched():
            if is_first and (was_late or subject.spec.train.compile) and math.isfinite(watch.loss):
                self._activations.replay(watch)
            add_sketch(watch, self._marks, self._activations, self._sketches_passes())
            self._activations = Activations()
        return ()

    def updating(self) -> AbstractContextManager[Any]:
        """A user's second optimizer is known only from its first update."""
        if self._unread and self._unread[-1].known["step"] == self.watch.step:
            known = self._unread[-1].optimizers
            with off_device():
                known += map(self._of_an_optimizer, self.subject.optimizers[len(known) :])
        return nullcontext()

    def complete(self, measured: Measurements) -> None:
        if self._step > 0 or not measured.watched or measured.watched.ended:  # or an optimizer may yet come
            self._read()
        if self.subject.is_live and self._step == self.watch.history.step >= 0:
            self._marks.end = self._state(self._step + 1, self._sample_of(self._buffers())).read()._asdict()
        measured.marks = self.measured.marks

    def state(self) -> dict[str, Any]:
        self._read()
        return {}

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        for each in unread:
            self._marks.add(each.read())

    def _state(self, step: int, buffers: Samples) -> _Unread:
        optimizers, scheduler = self.subject.optimizers, self._scheduler and self._scheduler()
        weights = Samples(list(map(first_values, self._weights_of(optimizers[0] if optimizers else None))))
        known: dict[str, float] = {"step": step, "schedule": scheduler.last_epoch if scheduler else -1}
        return _Unread(known, weights, buffers, optimizers=list(map(self._of_an_optimizer, optimizers)))

    def _weights_of(self, optimizer: Optimizer | None) -> list[Tensor]:
        """In the model's order, whatever the optimizer's groups."""
        if optimizer not in self._sampled:
            subject = self.subject
            weights = [subject.updated.get(name, each) for name, each in subject.parallel.parameters.items()]
            held = set(parameters_of(optimizer)) if optimizer else set()
            trained = [weight for weight in weights if weight.requires_grad]
            self._sampled[optimizer] = _spread([w for w in trained if w in held] or trained, _WEIGHTS)
        return self._sampled[optimizer]

    def _of_an_optimizer(self, optimizer: Optimizer) -> tuple[dict[str, Any], Samples]:
        groups = optimizer.param_groups
        states = [optimizer.state.get(weight, {}) for weight in self._weights_of(optimizer)]
        count = next((state["step"] for state in states if isinstance(state.get("step"), _COUNTS)), 0)
        moments = [value for state in states for key, value in state.items() if key != "step"]
        vectors = [torch.as_tensor(count, device=getattr(count, "device", "cpu")), *moments]
        rates = [group.get("lr") or 0.0 for group in groups]
        figures = {
            # A trial sets its rates only at the update. A scheduler writes a tensor's in place.
            "rates": [r.clone() if isinstance(r, Tensor) else r for r in rates]
            if self.subject.is_live
            else [self.subject.lr],
            "settings": list(map(_settings, groups)),
        }
        return figures, Samples([first_values(each) for each in vectors if isinstance(each, Tensor)])

    def _describe(self) -> None:
        subject, marks = self.subject, self._marks
        marks.modules = module_checksums(self._modules)
        names = {weight: name for name, weight in (subject.parallel.parameters | subject.updated).items()}
        groups = [group for optimizer in subject.optimizers for group in optimizer.param_groups]
        marks.settings = list(dict.fromkeys(map(_settings, groups)))
        for group in groups:
            if index := marks.settings.index(_settings(group)):
                marks.group_of |= {names[weight]: index for weight in group["params"] if weight in names}
        scheduler = scheduler_of(subject.optimizers[0]) if subject.is_live and groups else None
        self._scheduler = weakref.ref(scheduler) if scheduler and _counts(scheduler) else None


def _counts(scheduler: LRScheduler) -> bool:
    """Whether its count tells: a user's function may add an offset, and a steady decay needs none."""
    members = [scheduler, *getattr(scheduler, "_schedulers", ())]
    return not any(hasattr(each, "lr_lambdas") or isinstance(each, ExponentialLR) for each in members)


def _settings(group: dict[str, Any]) -> str:
    """Those that decide an update. One that is off is left out, as releases of torch add such."""
    found = {key: group[key] for key in _SETTINGS if group.get(key) is not None}
    if group.get("decoupled_weight_decay") and "weight_decay" in found:
        found["decoupled_weight_decay"] = found.pop("weight_decay")
    written = {}
    for key, value in found.items():
        numbers = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(number, int | float) for number in numbers) and any(numbers):
            written[key] = ",".join(f"{number:.6g}" for number in numbers)
    return " ".join(f"{key}={text}" for key, text in written.items())


def _checksums(state: randomness.State) -> dict[str, int]:
    found = {name: zlib.crc32(value.numpy().tobytes()) for name, value in state.items() if name in _OF_TORCH}
    if "python" in state:
        _, keys, position, *_ = state["numpy"]
        found |= {"python": hash(state["python"][1]) % MODULUS, "numpy": zlib.crc32(keys, position)}
    return found


def _spread(items: list[T], most: int) -> list[T]:
    """The first, the last, and others evenly between."""
    if len(items) <= most:
        return items
    return [items[place * (len(items) - 1) // (most - 1)] for place in range(most)]


def _projected(values: Sequence[float]) -> float:
    return sum(map(mul, values, _FACTORS)) / math.sqrt(len(values) or 1)


def _size(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values) or 1)
