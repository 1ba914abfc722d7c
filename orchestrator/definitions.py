"""What a sweep is made of, once its config has been read and its grid expanded."""

from dataclasses import dataclass, field
from typing import Any

from .workers.schema.spec import Spec


@dataclass(frozen=True)
class Gpu:
    """The figures of a GPU to predict for. config/gpus.yaml says what each is."""

    name: str
    memory: int
    tflops: dict[str, float]
    bandwidth: float
    link: float = 32.0
    network: float = 1.6
    host: float = 32.0
    per_node: int = 8
    capability: float = 8.0
    like: str = ""
    source: str = ""


@dataclass(frozen=True)
class Forecast:
    """What a trial's traced step says of it, before it runs."""

    peak_bytes: int | None = None
    gpu_step_seconds: float | None = None
    batch_size: int | None = None  # that the time is for
    rests_on_assumptions: bool = False  # so that its memory may not be what a trial measures
    reason: str = ""  # why a figure is missing
    waits_for_launches: bool = False  # for most of that time, as the GPU does with a small model


@dataclass(frozen=True)
class Trial:
    spec: Spec
    recipe: str  # as the user wrote it; the spec holds an absolute path
    wrap: str  # the preset's name
    settings: dict[str, Any] = field(default_factory=dict)  # its place on the other axes
    id: str = ""
    twin: str | None = None
    added: bool = False  # not in the grid, but another trial's twin
    over_budget: str = ""  # why the memory budget rules it out
    watched: bool = False  # a user's own run, which `watch` followed
    forecast: Forecast | None = None  # with `gpu` or search=cheapest
    leaks_from: str | None = None  # the trial on another seed that looks for this one's leaks
    passed_over: str = ""  # why search=cheapest had no need to run it


@dataclass(frozen=True)
class Resources:
    cpus: int = 1  # for each rank
    timeout: float | None = None  # seconds for one trial
    stall_timeout: float | None = None  # seconds without a finished step; None adapts to the trial
    retries: int = 2  # after a lost worker or node
    accelerator: str | None = None
    wait: float | None = None  # seconds for a cluster to grow; None waits only for one known to autoscale
    checkpoint_dir: str | None = None


@dataclass(frozen=True)
class Tracking:
    mode: str = "disabled"
    project: str = "orchestrate"
    entity: str | None = None
    group: str | None = None
    upload: list[str] = field(default_factory=list)  # folders of the sweep that are no measurements


@dataclass(frozen=True)
class Machine:
    """What the trials run on. Results from another kind are never mixed in."""

    device: str = "cpu"
    accelerator: str = ""
    torch_version: str = ""


@dataclass(frozen=True)
class Sweep:
    name: str
    trials: list[Trial]
    directory: str  # where the command was given, and so where recipes run
    resources: Resources = field(default_factory=Resources)
    wandb: Tracking = field(default_factory=Tracking)
    memory: int | None = None  # the budget of one device, in bytes
    pip: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)  # of each recipe's source and each input file
    machine: Machine = field(default_factory=Machine)
    id: str = ""  # stays the same when the folder is resumed
    created: str = ""
    twins: bool = True
    sources: dict[str, str] = field(default_factory=dict)  # digests of the user's own code alone, by recipe
    gpu: Gpu | None = None
    gpu_hour_price: float | None = None
    search: str = "grid"
    accept: list[str] = field(default_factory=list)  # kinds of finding that are meant


@dataclass(frozen=True)
class Fix:
    """What `orchestrate fix` found for one trial. With no overrides, nothing helped."""

    fp32_modules: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    verified: bool = False
    cast_modules: list[str] = field(default_factory=list)
    precision: str = ""
    summary: str = ""
    fp32_share: float = 0.0  # of the parameters
    peak_bytes: int | None = None
    extra_bytes: int | None = None  # over the trial as it was
    seeds: list[int] = field(default_factory=list)  # on which it trained stably
    plan: str | None = None  # relative to the sweep folder
    tried: list[str] = field(default_factory=list)  # remedies that did not help
    fp32_inputs: list[str] = field(default_factory=list)
    fp32_buffers: list[str] = field(default_factory=list)
    fp32_loss: bool = False
    bf16_modules: list[str] = field(default_factory=list)
    measured_by: str = ""  # the version of the code that proved it
    proof: str = ""  # for a watched run, which has no seeds: what the fix was and was not verified on
