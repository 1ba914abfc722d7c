"""Everything that defines one trial. Imports no torch, so the driver shares it."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

DEFAULT_STEPS = 60
_SCRIPT_STEPS_WITHOUT_A_LIMIT = 1000
SCHEDULES = ("constant", "cosine", "inverse_sqrt")
ROUNDING_OPTIMIZERS = ("adamw-kahan", "adamw-stochastic")  # they keep what 16-bit weights would lose
SCALER_KEYS = ("train.loss_scale", "train.loss_scale_window", "train.min_loss_scale")
FP32_KEYS = ("fp32_modules", "cast_modules", "fp32_inputs", "fp32_buffers", "fp32_loss")
PLAN_KEYS = (*FP32_KEYS, "bf16_modules")
OPTIMIZERS = ("adamw", "adamw-fused", *ROUNDING_OPTIMIZERS)
SELECTIVE = "selective"  # every block is checkpointed, but keeps the results of its linear layers


@dataclass(frozen=True)
class Train:
    steps: int | None = None
    epochs: int | None = None
    max_seconds: float | None = None
    min_lr: float | None = None
    lr: float = 1e-3
    schedule: str = "constant"
    warmup_steps: int = 0
    eps: float | None = None
    weight_decay: float | None = None
    batch_size: int | None = None
    accumulate: int = 1
    clip_norm: float | None = None
    loss_scale: float = 65536.0
    loss_scale_window: int = 2000
    min_loss_scale: float = 1e-4
    compile: bool = False
    init_from: str | None = None
    validate_every: int | None = None
    validate_batches: int = 50
    checkpoint_every: int | None = None
    save_weights: bool = False
    optimizer: str | None = None  # one of OPTIMIZERS; None for the recipe's own, or else AdamW
    total_steps: int | None = None  # of the real run

    @property
    def step_limit(self) -> int | None:
        """None where only epochs, time or the learning rate end the run."""
        if self.steps is None and self.epochs is None and self.max_seconds is None and self.min_lr is None:
            return DEFAULT_STEPS
        return self.steps


@dataclass(frozen=True)
class Wrap:
    backend: str = "torch"
    checkpoint: int | str = 0  # every n-th block; 0 for none; or SELECTIVE
    offload_activations: bool = False
    offload_params: bool = False
    shard: str = "none"
    policy: str = "block"
    min_params: int = 100_000_000
    order: str = "inside"  # where checkpointing goes, relative to the FSDP unit
    reduce_dtype: str | None = None
    reshard_after_forward: bool = True
    shard_size: int | None = None
    param_dtype: str | None = None  # "compute": FSDP gathers weights, and casts inputs, in 16 bits

    @property
    def checkpoint_every(self) -> int:
        """Every how many-th block is checkpointed; 0 for none."""
        return 1 if self.checkpoint == SELECTIVE else int(self.checkpoint or self.offload_activations)


@dataclass(frozen=True)
class Spec:
    recipe: str
    precision: str = "fp32"
    wrap: Wrap = field(default_factory=Wrap)
    world_size: int = 1
    seed: int = 0
    device: str = "cpu"
    fp32_modules: list[str] = field(default_factory=list)
    cast_modules: list[str] = field(default_factory=list)
    fp32_inputs: list[str] = field(default_factory=list)  # tensors of the batch that are not cast
    fp32_buffers: list[str] = field(default_factory=list)
    fp32_loss: bool = False
    bf16_modules: list[str] = field(default_factory=list)  # that an 8-bit or 4-bit mode leaves unquantised
    frozen_dtype: str | None = None  # "bfloat16" or "float16", for weights that are not trained
    model: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    train: Train = field(default_factory=Train)
    train_extra: dict[str, Any] = field(default_factory=dict)  # train.* keys that only the recipe reads
    script_args: list[str] = field(default_factory=list)  # the command line of a `script:` recipe
    force_lr: bool = False  # train.lr replaces the rate of a recipe's own optimizer
    replica: int = 0  # above 0: the same run with another batch order and other random masks

    @property
    def script_steps(self) -> int:
        """How many of a script's own steps the trial needs."""
        limit = self.train.step_limit or _SCRIPT_STEPS_WITHOUT_A_LIMIT
        return max(2, limit + int(self.data.get("skip") or 0))

    @property
    def recording(self) -> str:
        """The name of the file that holds a script's run."""
        command = repr((self.recipe, self.script_args))
        return f"{hashlib.sha256(command.encode()).hexdigest()[:16]}.pt"

    @property
    def is_wrapped(self) -> bool:
        return self.wrap != Wrap(backend=self.wrap.backend)

    @property
    def is_reference(self) -> bool:
        """Whether all of it is in fp32, so that it needs no twin."""
        return self.precision == "fp32" and self.wrap.reduce_dtype in (None, "float32")
