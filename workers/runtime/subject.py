"""What a watcher may know of a training run, whoever's loop it is, and the moments at which it may look."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..schema.spec import Spec
from ..schema.vocabulary import Phase
from .batch_rows import RowReader, rows
from .conduct import Conduct, Recorded
from .ranks import Asked, Ranks, alone
from .tensors import local, map_tensors, named_tensors, tensors_in


class Spread:
    """How a model's parameters lie on the ranks. Here each rank holds all of them."""

    shares_buffers = False  # whether each forward pass starts from rank 0's buffers
    sharded = False

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self.ranks = ranks
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.warnings: list[str] = []  # of what the wrapper had to repair
        self.narrow_units: list[str] = []  # the FSDP units that wrap.param_dtype applies to

    @property
    def shards(self) -> int:
        return self.ranks.size if self.sharded else 1

    def copies(self, name: str) -> int:
        """How many ranks hold the same gradient values."""
        return self.ranks.size

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        """A parameter, or a tensor laid out like it, in one piece. Every rank must ask."""
        return tensor

    def collect(self, name: str, tensor: Tensor | None) -> Tensor | None:
        """The same for a gradient or a master weight, which only the ranks that update it have."""
        return None if tensor is None else self.whole(name, tensor)

    def bucket_bytes(self) -> int:
        """Device memory that the wrapper holds where no op shows it."""
        return 0


@dataclass
class LossScale:
    enabled: bool = False
    scale: float = 1.0


@dataclass
class Recomputation:
    """What checkpointed blocks found when they ran again. They look only while it is `active`."""

    active: bool = False
    mismatch: tuple[nn.Module, float] | None = None  # the innermost module whose output changed, and how far
    updated: list[str] = field(default_factory=list)  # modules whose buffers change in a checkpointed block


@dataclass(frozen=True)
class Part:
    """One micro-batch of one rank."""

    batch: Any
    share: float = 1.0  # of the whole step's loss


@dataclass(frozen=True)
class Piece:
    """Some of a step's data, which can be replayed as a step of its own."""

    name: str  # such as "batch 7"
    batch: Any
    tensors: list[Tensor]
    rows: int
    with_rows: Callable[[list[int]], Any]  # makes a batch of those


def _in_one_piece(batch: Any, step: int) -> list[Piece]:
    def with_rows(chosen: list[int]) -> Any:
        return RowReader().take(batch, [chosen])[0]

    return [Piece(f"batch {step:,}", batch, list(tensors_in(batch)), rows(batch), with_rows)]


def _with_tensors(part: Any, changes: dict[str, Tensor]) -> Any:
    changed = iter([changes.get(name, tensor) for name, tensor in named_tensors(part)])
    return map_tensors(lambda _: next(changed), part)


@dataclass(frozen=True)
class Rerun:
    """How to run a step again, on another model."""

    build: Callable[[], nn.Module]  # the same model, unwrapped and in fp32
    loss: Callable[[nn.Module, Any], Tensor]
    # A step's batch, divided for so many ranks: rank 0's micro-batches first, and equally many for each.
    parts: Callable[[Any, int], list[Part]] = lambda batch, ranks: [Part(batch)]
    pieces: Callable[[Any, int], list[Piece]] = _in_one_piece  # of that step's batch
    # A part's tensors by name, and the part with some of them replaced.
    tensors: Callable[[Any], dict[str, Tensor]] = lambda part: dict(named_tensors(part))
    with_tensors: Callable[[Any, dict[str, Tensor]], Any] = _with_tensors
    isolated: Callable[[nn.Module], AbstractContextManager[Asked]] = lambda model: alone()
    # The same batch, with a sum of the model's outputs in place of a loss that cannot be replayed.
    without_loss: Callable[[Any], Any] | None = None


@dataclass(kw_only=True)
class Subject:
    """A run as probes and diagnosis see it. Whoever owns the loop keeps `scaler`, `updates` and `phase`."""

    spec: Spec  # its precision mode, fp32 modules and wrap
    ranks: Ranks
    model: nn.Module
    names: dict[nn.Module, str]  # as before wrapping
    parallel: Spread
    optimizers: list[Optimizer]
    updated: dict[str, Tensor]  # what this rank's optimizers change: parameters, or their master copies
    rerun: Rerun
    scaler: LossScale = field(default_factory=LossScale)
    recomputation: Recomputation = field(default_factory=Recomputation)
    blocks: list[nn.Module] = field(default_factory=list)
    updates: int = 0  # applied so far
    phase: Phase = Phase.FORWARD
    is_live: bool = False  # a user's own run: nothing of it may change, and each rank has only its own batch
    conduct: Conduct | None = None  # of such a run's loop
    recorded: Recorded | None = None  # for a trial of a script
    seeks_leaks: bool = True  # which one trial does for all seeds
    promises: dict[str, str | bool] = field(default_factory=dict)  # by a recipe: a tensor, or False for none
    accepted: dict[str, str] = field(default_factory=dict)  # kinds of finding that it means, and why
    activation_bytes: int = 0  # that a forward pass keeps, where that is known

    def why_not_replayed(self, batch: Any, healthy: bool) -> str:
        """Empty if the step can be. A `healthy` one is only if that is exact, and changes nothing."""
        return ""

    @property
    def modules(self) -> dict[str, nn.Module]:
        return {name: module for module, name in self.names.items()}

    @property
    def lr(self) -> float:
        """The highest rate of the next update."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return max((float(group.get("lr") or 0.0) for group in groups), default=0.0)

    def gradients(self) -> dict[str, Tensor]:
        """This rank's part of what the optimizers will read."""
        return {name: local(tensor.grad) for name, tensor in self.updated.items() if tensor.grad is not None}

    def optimizer_state(self) -> list[Tensor]:
        """Such as Adam's moments, without its step counts."""
        states = [list(optimizer.state.values()) for optimizer in self.optimizers]
        return [tensor for tensor in tensors_in(states) if tensor.dim()]


class StepHooks:
    """The moments of a step, in their order. These do nothing."""

    def computing(self) -> AbstractContextManager[Any]:
        """Around all forward and backward passes, and unscaling."""
        return nullcontext()

    def forward(self) -> AbstractContextManager[Any]:
        """Around each micro-batch's forward pass and loss."""
        return nullcontext()

    def after_backward(self, loss: float, grad_norm: float) -> None:
        """Gradients are unscaled and not yet clipped. The step is skipped unless both values are finite."""

    def updating(self) -> AbstractContextManager[Any]:
        """Around clipping and the update, unless the step is skipped."""
        return nullcontext()

    def after_step(self) -> None:
        """Before the gradients are dropped."""
