"""Checks that wrapping changed neither gradients nor buffers, and that ranks hold the same model."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..diagnosis.moment import Moment
from ..diagnosis.replay import Observer, Replayed, Replayer, gradient_error, norm, squared_differences
from ..runtime.module_state import Key, LocalState
from ..runtime.paging import Pager
from ..runtime.subject import Subject
from ..runtime.tensors import local, relative_error
from ..schema import thresholds
from ..schema.modes import FORMATS
from ..schema.records import Fault
from ..schema.vocabulary import Kind, Phase
from ..watch.probe import Unseen


def collect_gradients(subject: Subject, pager: Pager) -> dict[str, Tensor]:
    """The trial's own unscaled gradients, whole, on rank 0. Every rank must ask."""
    gradients = {}
    for name, parameter in subject.parallel.parameters.items():
        own = subject.updated.get(name, parameter).grad
        if own is not None and name not in subject.updated:  # no optimizer has it, so it is still scaled
            own = own.float() / subject.scaler.scale
        whole = subject.parallel.collect(name, own)
        if whole is not None and subject.ranks.first:
            gradients[name] = pager.adopt_copy(whole.to_dense().float())
    return gradients


def _checksum(parameter: Tensor) -> float:
    return float(local(parameter.detach()).abs().sum(dtype=torch.float64))


def drifted_ranks(subject: Subject, step: int) -> Fault | None:
    """Ranks that hold the same part of a parameter must hold the same values. Every rank must ask."""
    parallel = subject.parallel
    sums = [_checksum(parameter) for parameter in parallel.parameters.values()]
    everyone = subject.ranks.gather(sums)
    for index, name in enumerate(parallel.parameters):
        parts = subject.ranks.size // parallel.copies(name) if parallel.sharded else 1
        for rank, theirs in enumerate(everyone):
            first = everyone[rank % parts][index]
            if abs(theirs[index] - first) > thresholds.RANKS_APART * abs(first):
                message = f"Ranks {rank % parts} and {rank} no longer hold the same {name}."
                return Fault(
                    Kind.SHARD_MISMATCH, name.rpartition(".")[0], "", Phase.OPTIMIZER, step, "", message
                )
    return None


def recomputation_fault(subject: Subject, step: int) -> Fault | None:
    if subject.recomputation.mismatch is None:
        return None
    module, error = subject.recomputation.mismatch
    message = (
        f"Run again for backward, its output differed by {error:.0%}, so the gradients belong to another "
        "forward pass. Checkpointing rewinds torch's global random state, but no other generator or counter."
    )
    code = getattr(type(module).forward, "__code__", None)
    source = f"{code.co_filename.rpartition('/')[2]}:{code.co_firstlineno}" if code else ""
    return Fault(
        Kind.RECOMPUTE_MISMATCH, subject.names[module], Phase.FORWARD, Phase.BACKWARD, step, source, message
    )


def _fingerprint(buffer: Tensor) -> int:
    """Of its bytes. A sum would not do: the counts of equally many rows add up to the same."""
    return zlib.crc32(local(buffer.detach()).flatten().cpu().contiguous().view(torch.uint8).numpy().data)


def overwritten_buffer(subject: Subject) -> str | None:
    """A warning where ranks update a buffer differently, and only rank 0's is kept. Every rank must ask."""
    prints = {
        f"{name}.{key}".lstrip("."): _fingerprint(buffer)
        for module, name in subject.names.items()
        if not isinstance(module, nn.modules.batchnorm._NormBase)  # these have a warning of their own
        for key, buffer in module._buffers.items()
        if buffer is not None and key not in module._non_persistent_buffers_set and buffer.numel()
        if not buffer.is_meta
    }
    everyone = subject.ranks.gather(prints)
    for name, first in everyone[0].items():
        if any(theirs.get(name, first) != first for theirs in everyone):
            return (
                f"Each rank updates the buffer {name} from its own rows, and only rank 0's is kept, so it is "
                "not what one process would have. Sum its update over the ranks."
            )
    return None


class _Writes(Observer):
    """Sees whether a forward pass changes weights, as one that updates a moving average does."""

    seen = False

    @contextmanager
    def forward(self, model: nn.Module) -> Iterator[None]:
        before = [_checksum(parameter) for parameter in model.parameters()]
        yield
        self.seen |= before != [_checksum(parameter) for parameter in model.parameters()]


class Equivalence:
    """Runs on rank 0."""

    def __init__(self, subject: Subject, replayer: Replayer, collectives: list[tuple[str, str]]) -> None:
        self._collectives = collectives
        self.warnings: list[str] = []
        self._subject, self._replayer = subject, replayer
        formats = [replayer.policy.mode.format, FORMATS[subject.spec.wrap.reduce_dtype or "float32"]]
        self._tolerance = max(number_format.wrap_tolerance for number_format in formats)
        self._rounding = replayer.policy.mode.format.gradient_tolerance
        self._batch_norms = [
            name
            for module, name in subject.names.items()
            if isinstance(module, nn.modules.batchnorm._BatchNorm)
            and not isinstance(module, nn.SyncBatchNorm)
            if module.training
        ]

    def check(
        self, moment: Moment, gradients: dict[str, Tensor], unwrapped: Replayed, least_norm: float
    ) -> tuple[float | None, Fault | None]:
        subject, tolerance = self._subject, self._tolerance
        if not unwrapped.sound:
            why = f": {type(unwrapped.error).__name__}" if unwrapped.error else ""
            raise Unseen(f"The step does not run unwrapped{why}.")
        error = gradient_error(gradients, unwrapped.gradients, least_norm)
        if subject.ranks.size > 1:
            whole = self._replayer.run(moment, self._replayer.policy, split=False)
            whole_error = gradient_error(gradients, whole.gradients, least_norm) if whole.sound else error
            if error > tolerance and whole.looked_for_ranks:
                # Only the whole batch repeats such a loss, and it rounds other sums than the ranks do.
                if whole_error <= max(tolerance, self._rounding):
                    return whole_error, None
                if whole.drew_random_numbers or self._batch_norms:
                    raise Unseen(
                        "The loss talks to other ranks, and each rank has its own "
                        "random masks or BatchNorm statistics, so no single process can repeat it."
                    )
                if self._collectives and whole.sound:
                    return whole_error, self._cut_gradient(moment, gradients, whole, whole_error)
            elif error > tolerance >= whole_error:
                return whole_error, None
            self._warn_of_split(
                whole_error > max(tolerance, self._rounding)
                and error <= tolerance
                and not whole.drew_random_numbers,
                whole_error,
            )
        if error > tolerance:
            differences = squared_differences(gradients, unwrapped.gradients)
            name = max(differences, key=differences.__getitem__)
            message = f"Gradients differ from the unwrapped model's by {error:.1%}, most of all in {name}."
            fault: Fault | None = self._fault(name.rpartition(".")[0], Phase.BACKWARD, moment, message)
        else:
            fault = self._buffers(moment, unwrapped) or self._drifted_buffers(moment, unwrapped)
        if fault and not self._repeats(moment, unwrapped):
            raise Unseen(
                "The step cannot be repeated: the recipe changes its weights "
                "in forward, or keeps a generator or a counter outside the model's attributes."
            )
        return error, fault

    def _cut_gradient(
        self, moment: Moment, gradients: dict[str, Tensor], whole: Replayed, error: float
    ) -> Fault:
        op, source = self._collectives[0]
        message = (
            f"{op} passes no gradient between ranks. Gradients differ from one process's by {error:.0%}, and "
            f"are {norm(gradients) / (norm(whole.gradients) or 1):.2f} times as large. Use "
            "torch.distributed.nn.functional, whose collectives have a backward."
        )
        return Fault(Kind.SHARD_MISMATCH, "", op, Phase.BACKWARD, moment.step, source, message)

    def _repeats(self, moment: Moment, first: Replayed) -> bool:
        writes = _Writes()
        again = self._replayer.run(moment, self._replayer.policy, writes)
        if writes.seen:  # the saved weights are those after the step's forward pass
            return False
        # A GPU's kernels add in any order.
        on_gpu = self._subject.ranks.device.type == "cuda"
        noise = self._tolerance * thresholds.REPEAT_SHARE if on_gpu else thresholds.REPEAT_ERROR_ON_A_CPU
        return gradient_error(again.gradients, first.gradients) <= noise and all(
            relative_error(again.buffers.get(key, value), value, thresholds.NOISE_ON_ZEROS) <= noise
            for key, value in first.buffers.items()
            if not value.is_sparse
        )

    def _fault(self, module: str, phase: Phase, moment: Moment, message: str) -> Fault:
        kind = Kind.RECOMPUTE_MISMATCH if self._subject.spec.wrap.shard == "none" else Kind.SHARD_MISMATCH
        return Fault(kind, module, "", phase, moment.step, "", message)

    def _warn_of_split(self, differs: bool, error: float) -> None:
        if self._batch_norms:
            self.warnings.append(
                f"BatchNorm ({self._batch_norms[0]}) normalises over each rank's part of the batch, so the "
                "losses differ from a single process's."
            )
        elif differs:
            self.warnings.append(
                f"Splitting the batch over ranks changes the gradients by {error:.1%}: the loss is not a "
                "mean over rows. If it is a mean over tokens, define weight(batch)."
            )

    def _buffers(self, moment: Moment, unwrapped: Replayed) -> Fault | None:
        modules = self._subject.modules
        for (name, key), expected in unwrapped.buffers.items():
            actual = modules[name]._buffers.get(key)
            if actual is None or actual.is_sparse or (unwrapped.looked_for_ranks and len(moment.ranks) > 1):
                continue
            if relative_error(actual, expected, thresholds.NOISE_ON_ZEROS) > self._tolerance:
                return self._fault(
                    name, Phase.FORWARD, moment, f"Its buffer {key} differs from the unwrapped model's."
                )
        return None

    def _drifted_buffers(self, moment: Moment, unwrapped: Replayed) -> Fault | None:
        """Saved buffers that differ between ranks are a fault if training reads them."""
        first, model = moment.ranks[0].buffers, self._replayer.model
        apart: list[Key] = [
            (name, key)
            for (name, key), value in first.items()
            if key not in model.get_submodule(name)._non_persistent_buffers_set and not value.is_sparse
            if any(not torch.equal(value, state.buffers.get((name, key), value)) for state in moment.ranks)
        ]
        if not apart:
            return None
        shared = {key: first[key] for key in apart}
        states = [
            LocalState(state.random, state.buffers | shared, state.attributes) for state in moment.ranks
        ]
        together = self._replayer.run(replace(moment, ranks=states), self._replayer.policy)
        name, key = apart[0]
        if together.sound and gradient_error(unwrapped.gradients, together.gradients) > self._tolerance:
            message = f"Each rank updates its own buffer {key}, so they train different models."
            return Fault(Kind.SHARD_MISMATCH, name, "", Phase.FORWARD, moment.step, "", message)
        self.warnings.append(f"Each rank keeps its own {name}.{key}; only rank 0's would be saved.")
        return None
