"""What a trial measured. Workers fill these in; the driver stores and judges them."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from .fingerprints import Marks
from .spikes import Spike
from .vocabulary import Ended, Kind, Mistake, Phase, Severity, State, Status

# What stands for the op of a fault that is in no op.
INPUT, BUFFER, VALIDATION = "input", "buffer", "validation"
# The checks that are no probe's.
FINITE, LOCATION, LOSS = "finite", "location", "loss"
SCRIPT_LOSSES = "script_losses"
NO_TURN = "The run ended before its turn came."


@dataclass(frozen=True)
class Fault:
    kind: Kind | Mistake  # the second for a leak that only this set-up has
    module: str = ""
    op: str = ""
    phase: Phase = Phase.FORWARD
    step: int = 0
    source: str = ""
    message: str = ""
    tensor: str = ""  # the input or buffer at fault, where it is no op


@dataclass(frozen=True)
class Reach:
    """Which inputs change which outputs, for a few positions or rows of one batch."""

    unit: str  # "position" or "row"
    places: list[int]  # of the inputs, and of the outputs
    # A line for each output, and a letter for each input: "." none, "o" reaches it, "x" does and must not.
    cells: list[str]


@dataclass(frozen=True)
class Finding:
    """What is wrong whatever the precision."""

    kind: Mistake
    message: str  # what was measured, and what it does to the run
    cure: str
    severity: Severity = Severity.FAULT
    module: str = ""
    op: str = ""
    source: str = ""
    phase: Phase = Phase.FORWARD
    step: int = 0
    reach: Reach | None = None  # of a leak

    def given(self, accepted: Collection[str]) -> "Finding":
        return replace(self, severity=Severity.NOTE) if self.kind in accepted else self


@dataclass(frozen=True)
class Check:
    name: str
    state: State
    reason: str = ""  # why it was skipped, or what it found if that is no fault
    fault: Fault | None = None  # that it found, where the run went on


@dataclass(frozen=True)
class Outlook:
    """A fault that a longer run is expected to meet."""

    kind: Kind
    module: str
    message: str
    phase: Phase = Phase.OPTIMIZER
    step: int | None = None  # where one can be predicted


@dataclass(frozen=True)
class GradientCheck:
    """One step's gradients beside those of unwrapped passes over the same weights and batch."""

    step: int
    error: float | None = None  # against fp32
    output_error: float | None = None  # of the module whose output is furthest from fp32
    underflow: float | None = None  # share of the non-zero fp32 gradient elements that are zero
    flushed_module: str | None = None  # a module that lost most of a gradient large enough to matter
    precision_fault: Fault | None = None  # where the difference from fp32 starts, if it was worth tracing
    wrap_error: float | None = None  # against the unwrapped model in the same precision
    wrap_fault: Fault | None = None
    sensitivity: float | None = None  # the error that weights moved by rounding cause in fp32 itself
    diffuse: bool = False  # no one op explains the error


@dataclass(frozen=True)
class UpdateCheck:
    step: int
    lost: float  # share of the weights with a gradient that the update left unchanged
    moved: bool
    worst_module: str
    worst_lost: float


@dataclass(frozen=True)
class Rehearsal:
    """What a copy of the optimizer did to a sample of the 16-bit weights, once it had settled."""

    carries: bool  # it keeps its rounding error, so updates too small for a weight still add up
    lost: list[float]  # the share of updates lost at the peak rate, at half of it, at a quarter, ...
    module: str  # that loses most
    lost_decay: float = 0.0  # weight decay that is due in each step at the peak rate, and does not happen
    stuck_state: str = ""  # a moving average of the optimizer's that does not decay
    stuck_decay: float = 0.0  # by how much it should in each step


@dataclass(frozen=True)
class Layer:
    """A module's largest activation over the run, and the size of its own gradients at the last look."""

    name: str
    dtype: str
    activation_max: float | None = None
    gradient_max: float | None = None
    gradient_rms: float | None = None


@dataclass(frozen=True)
class ProductCheck:
    """One of a quantised layer's three products, beside the exact product of the same operands."""

    module: str
    product: str
    step: int
    error: float  # of the median row
    flushed: float  # share of the non-zero values that became zero, in the operand that lost most
    saturated: float  # share that was cut off at the format's largest value
    outlier: str = ""  # in words


@dataclass(frozen=True)
class Quantised:
    """Which linear layers multiplied in 8 or 4 bits, and how well."""

    layers: dict[str, int]  # each with the size of its weight
    left_out: dict[str, str]  # each with the reason
    # For each product, the first look that was above the limit, or else the worst. In the order of running.
    checks: list[ProductCheck] = field(default_factory=list)


@dataclass(frozen=True)
class Series:
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    def add(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)


@dataclass(frozen=True)
class Movement:
    """How far a buffer, or a weight that no gradient trains, has moved from its start, over its size."""

    is_buffer: bool
    distances: Series  # by the number of steps done


@dataclass(frozen=True)
class Memory:
    peak_bytes: int
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int


@dataclass(frozen=True)
class Step:
    loss: float
    grad_norm: float
    loss_scale: float
    lr: float
    applied: bool
    seconds: float


@dataclass
class Watched:
    """What is known of a user's own run, beside what a trial measures."""

    steps: int = 0
    skipped: int = 0  # by the loss scaler, or held back
    stride: int = 1  # the per-step lists hold steps 0, stride, 2 * stride and so on
    optimizers: int = 1
    ended: bool = False  # False while it runs, and if it was killed
    how: Ended | None = None  # once it has ended. Release 0.1 did not store it
    error: str = ""  # that it raised
    shared_loss: bool = False  # its optimizers follow one loss, and not one each as in a GAN
    last_applied: int | None = None  # the step
    healed_at: int | None = None  # the step after which its cure was applied
    unseen: str = ""  # why some of its steps could not be followed


@dataclass
class Measurements:
    status: Status = Status.FINISHED
    reason: str = ""  # why it was skipped, or is an error
    traceback: str = ""
    bad_input: bool = False  # the error is in the config or the data
    fault: Fault | None = None
    fp32_same_step: bool | None = None  # whether the failing step is sound when replayed in fp32
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    loss_scales: list[float] = field(default_factory=list)
    learning_rates: list[float] = field(default_factory=list)
    applied: list[bool] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    gradient_checks: list[GradientCheck] = field(default_factory=list)
    update_checks: list[UpdateCheck] = field(default_factory=list)
    rehearsal: Rehearsal | None = None
    movements: dict[str, Movement] | None = None  # of those that moved; None where that was not measured
    lags: Series = field(default_factory=Series)  # the loss that is due to rounding the weights for use
    skip_fault: Fault | None = None  # why a step was skipped that no loss scale would have saved
    working_loss_scale: float | None = None  # where every step was skipped, the highest that would do
    first_batch_again: float | None = None  # the first batch's loss at the end, where the loss rose
    layers: list[Layer] = field(default_factory=list)
    activation_peaks: dict[str, Series] = field(default_factory=dict)  # of the modules with least headroom
    attention_logits: Series = field(default_factory=Series)
    output_log_z: Series = field(default_factory=Series)
    validation: dict[str, Series] = field(default_factory=dict)
    memory: Memory | None = None
    dtypes: dict[str, list[str]] = field(default_factory=dict)
    trained_parameters: int = 0
    frozen_parameters: int = 0
    fp32_parameters: int = 0  # in fp32_modules
    adam_eps: float | None = None
    batch_size: int | None = None
    data_source: str | None = None
    script_run: str = ""  # a fingerprint of the weights and batches that a script began with
    files_read: dict[str, str] = field(default_factory=dict)  # by a user's recipe, each with its mark
    clip_norm: float | None = None  # the limit, which may be a script's own
    hardware: str = ""
    marks: Marks | None = None
    spikes: list[Spike] = field(default_factory=list)
    measured_by: str = ""  # the version of the code that ran the trial
    resumed_at: int | None = None
    warnings: list[str] = field(default_factory=list)
    watched: Watched | None = None
    quantised: Quantised | None = None
    checks: list[Check] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def step_count(self) -> int:
        return self.watched.steps if self.watched else len(self.losses)

    def add(self, step: Step) -> None:
        self.losses.append(step.loss)
        self.grad_norms.append(step.grad_norm)
        self.loss_scales.append(step.loss_scale)
        self.learning_rates.append(step.lr)
        self.applied.append(step.applied)
        self.step_seconds.append(step.seconds)

    def per_step(self) -> tuple[list, ...]:
        return (
            self.losses,
            self.grad_norms,
            self.loss_scales,
            self.learning_rates,
            self.applied,
            self.step_seconds,
        )

    def check(self, name: str) -> Check:
        return next((each for each in self.checks if each.name == name), None) or Check(
            name, State.SKIPPED, NO_TURN
        )

    def mark(self, check: Check) -> None:
        """The latest look counts, but a check that has failed stays so."""
        known = self.check(check.name)
        if check.name and known != check and known.state != State.FAILED:
            self.checks = list(({each.name: each for each in self.checks} | {check.name: check}).values())

    def find(self, finding: Finding) -> None:
        """The first of a kind and place counts, unless it was only a note. Its check has the kind's name."""
        known = {(each.kind, each.module): each for each in self.findings}
        earlier = known.get((finding.kind, finding.module))
        if earlier is None or (earlier.severity, finding.severity) == (Severity.NOTE, Severity.FAULT):
            self.findings = list((known | {(finding.kind, finding.module): finding}).values())
        if finding.severity == Severity.FAULT:
            self.mark(Check(finding.kind, State.FAILED))

    def withdraw(self, kind: Mistake) -> None:
        """For what a run's later steps disprove."""
        self.findings = [each for each in self.findings if each.kind != kind]
        self.checks = [Check(kind, State.PASSED) if each.name == kind else each for each in self.checks]

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
