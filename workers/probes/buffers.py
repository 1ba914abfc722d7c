"""How far the tensors that no gradient trains move: running statistics, offsets and averaged weights."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..diagnosis.moment import Moment
from ..runtime.module_state import Key
from ..runtime.readout import read_numbers
from ..runtime.tensors import HALF, floats_in, local, sample
from ..schema import thresholds
from ..schema.records import BUFFER, Fault, Movement, Series
from ..schema.vocabulary import Kind, Phase
from ..watch.probe import At, Found, Probe
from ..watch.schedules import Pace
from ..watch.watch import Watch

_SAMPLED = 256


class StuckBuffers(Probe):
    """A user's run has no twin to show how far a buffer should have come, so replays show its next move."""

    check, pace, looks_back = "buffers", Pace.REPLAYS, True

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._held_back: dict[Key, tuple[Tensor, Tensor]] = {}  # each one's value, and the move that was due

    def applies(self) -> bool:
        return self.subject.is_live

    def look(self) -> Found:
        subject, watch = self.subject, self.watch
        narrow = any(
            each.dtype in HALF
            for module in subject.names
            for each in floats_in(list(module._buffers.values()))
        )
        if subject.spec.precision == "fp32" or not subject.ranks.any(narrow) or watch.replays.is_resting():
            return ()
        watch.replays.hold(watch.step, watch.batch)
        return filter(None, watch.replays.ask(self._stuck).values())

    def _stuck(self, moment: Moment) -> Fault | None:
        """One that rounding holds where it was at the last look, while fp32 still pushes it the same way."""
        replayer, earlier, self._held_back = self.watch.replays.replayer, self._held_back, {}
        own, exact = (replayer.run(moment, policy).buffers for policy in (replayer.policy, replayer.fp32))
        widened = replayer.widened(moment.ranks[0], replayer.fp32).buffers
        for key, before in moment.ranks[0].buffers.items():
            if before.dtype not in HALF or not all(
                key in each and each[key].shape == before.shape for each in (own, exact)
            ):
                continue
            start, made, due = (
                sample(each.cpu(), _SAMPLED).double() for each in (before, own[key], exact[key])
            )
            made, due = made - start, due - sample(widened[key].cpu(), _SAMPLED)
            if not made @ due < thresholds.MOVED_SHARE * (due @ due):
                continue
            self._held_back[key] = start, due
            then, was_due = earlier.get(key, (start, -due))
            if then.shape != start.shape or torch.dist(start, then) > thresholds.FAR_MOVEMENT * start.norm():
                continue
            if torch.cosine_similarity(due, was_due, 0, eps=0) * len(due) ** 0.5 > thresholds.SAME_PUSH:
                name, share = ".".join(filter(None, key)), float(made @ due / (due @ due))
                message = (
                    f"{name} moves {share:.0%} as far as in fp32: its updates are too small for 16 bits."
                )
                return Fault(Kind.STALLED, key[0], BUFFER, Phase.FORWARD, moment.step, "", message, name)
        return None


class Movements(Probe):
    """A trial's are judged beside its twin's. They start before a checkpoint is loaded."""

    check, pace, at = "buffers", Pace.LONG_RUN, At.END_OF_STEP

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        subject = self.subject
        # Tensors that were never registered count too, but not what a forward pass leaves, such as a loss.
        self._plain = [
            (module, key)
            for module in subject.names
            for key, value in vars(module).items()
            if type(value) is Tensor and not value.requires_grad
            if not value._is_view()  # FSDP's stand-ins for weights are views, of memory that it frees
        ]
        self._start = {label: values for label, values, _ in self._samples()} if self.applies() else {}
        self._before_start: dict[str, float] = {}  # how far one had moved when its start was taken anew

    def applies(self) -> bool:
        return not self.subject.is_live

    def _samples(self) -> Iterator[tuple[tuple[str, bool], Tensor, torch.dtype]]:
        subject = self.subject
        tensors = {(name, False): p for name, p in subject.parallel.parameters.items() if not p.requires_grad}
        registered = [(module, key) for module in subject.names for key, _ in module._buffers.items()]
        for module, key in registered + self._plain:
            if isinstance(buffer := getattr(module, key, None), Tensor):
                tensors[f"{subject.names[module]}.{key}".lstrip("."), True] = buffer
        for label, tensor in tensors.items():
            if floats_in(local(tensor)) and not tensor.is_sparse and not tensor.is_meta:
                yield label, sample(local(tensor), _SAMPLED).nan_to_num(0.0, 0.0, 0.0), tensor.dtype

    def look(self) -> Found:
        """Adds a point for each tensor that has moved."""
        earlier, steps_done = self.measured.movements or {}, self.watch.step + 1
        labels, norms = [], []
        for label, now, dtype in self._samples():
            start = self._start.get(label)
            if start is None or start.shape != now.shape:  # a forward pass has made it
                self._start[label] = now
                if movement := earlier.get(label[0]):
                    self._before_start[label[0]] = movement.distances.values[-1]
                continue
            # A rebound buffer may have changed its device and dtype. The cast is no movement.
            start = start.to(now.device, dtype).float()
            labels.append(label)
            norms += [torch.dist(now, start), torch.maximum(now.norm(), start.norm())]
        numbers, found = read_numbers(norms), dict(earlier)
        for (name, is_buffer), distance, size in zip(labels, numbers[::2], numbers[1::2], strict=True):
            if distance:
                series = found.setdefault(name, Movement(is_buffer, Series())).distances
                series.add(steps_done, distance / size + self._before_start.get(name, 0.0))
        self.measured.movements = found
        return ()
