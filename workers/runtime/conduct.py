"""What a user's loop did around its latest update, as plain facts for the probes to judge."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from ..schema.records import Check, Finding


@dataclass(frozen=True)
class Backward:
    """A backward pass that is about to run."""

    number: int  # in the whole run
    losses: list[Tensor]  # still multiplied by the loss scale, if there is one
    loss_scale: Tensor | None
    line: str
    route: Hashable  # equal for passes that made the same calls from the same lines, as micro-batches do
    rows: int
    fills_gradients: bool  # `torch.autograd.grad` only returns them


@dataclass(frozen=True)
class Clipping:
    limit: float
    norm: Tensor | None  # before it; None where each value is clamped by itself
    parameters: list[Tensor]
    gradients: int  # how many of them had one
    after_passes: int  # of the whole run
    line: str
    unscaled: bool  # a loss scaler had given the true gradients back


@dataclass(frozen=True)
class Clip:
    """A clipping that a trial repeats."""

    limit: float
    weights: frozenset[str] | None = None  # None for all
    by_value: bool = False


@dataclass(frozen=True)
class Recorded:
    """What a script did in the run from which its trials were made."""

    losses: list[float]
    in_fp32: bool
    device: str
    findings: list[Finding]
    checks: list[Check]
    is_followed: bool = False  # by this trial, in every setting


@dataclass(frozen=True)
class Loaded:
    """A batch that one of a DataLoader's workers made."""

    worker: int
    rows: list[int]  # their hashes
    after_passes: int


@dataclass
class Loader:
    """The first batches of one pass over a DataLoader."""

    workers: int
    is_a_stream: bool  # each worker iterates over the data set, and is not handed indices
    line: str
    batches: list[Loaded] = field(default_factory=list)


@dataclass
class Conduct:
    optimizer: Optimizer | None = None
    parameters: list[Tensor] = field(default_factory=list)
    line: str = ""  # that steps it
    forward_line: str = ""
    calls_ddp: bool = False
    passes: int = 0  # of the whole run
    shared: bool = False  # another optimizer has used the same passes
    clippings: list[Clipping] = field(default_factory=list)  # since the update before
    loss_scale: float | None = None
    gradient_scale: float = 1.0  # by which the gradients are still multiplied, as for a fused optimizer
    eval_lines: WeakKeyDictionary[nn.Module, str] = field(default_factory=WeakKeyDictionary)
    schedule_line: str = ""
    loaders: list[Loader] = field(default_factory=list)
    finished: bool = False  # the loop has come to its own end
