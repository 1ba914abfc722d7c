"""What the driver asks of a worker, what the worker says meanwhile, and what it replies."""

from dataclasses import dataclass, field
from typing import Any, get_args

from . import serial
from .records import Measurements, Memory, Step
from .spec import Spec
from .workload import Workload


@dataclass(frozen=True)
class TrainRequest:
    """Train the trial. The reply is its Measurements."""

    folder: str | None = None  # for checkpoints and final weights
    seeks_leaks: bool = True  # which one seed of a set-up does for all


@dataclass(frozen=True)
class InspectRequest:
    """Look at a recipe before any of its trials starts. The reply is an Inspection."""

    specs: list[Spec]  # the trials of this model and data
    keys: list[str]  # those that the user set, and that only the recipe can read
    trees: bool = False  # also draw each spec's wrap tree
    script_steps: int = 0  # that the longest trial of its script needs


@dataclass(frozen=True)
class PlanRequest:
    """Predict several set-ups in one process. Each is reported as Predicted, and the reply is Planned."""

    specs: list[Spec]
    usable_bytes: int | None = None
    finds_largest_batch: bool = False
    chooses_accumulation: bool = False  # the least that fits
    chooses_checkpointing: bool = False  # if a set-up does not fit as it is, also predict it checkpointed


@dataclass(frozen=True)
class SearchRequest:
    """Train up to a step, and find the modules that cure it. The reply is a Remedy."""

    step: int
    key: str = "fp32_modules"  # the config key that the modules are for
    collapsed: bool = False  # the loss scale had collapsed by then


Request = TrainRequest | InspectRequest | PlanRequest | SearchRequest


@dataclass(frozen=True)
class Job:
    """One process's share of a request."""

    spec: Spec
    request: Request = field(default_factory=TrainRequest)
    rank: int = 0
    rendezvous: str | None = None  # host:port of rank 0, or the path of a file that all ranks can reach
    threads: int = 1
    gpu: int = 0  # its place among the visible ones
    recordings: str | None = None  # the folder in which this node keeps the runs of scripts


@dataclass(frozen=True)
class Imported:
    """The recipe was imported, so whatever goes wrong later is for its trials to report."""


@dataclass(frozen=True)
class Doing:
    activity: str  # such as "building the model"; empty for the job's plain work


@dataclass(frozen=True)
class Stepped:
    step: int
    record: Step


@dataclass(frozen=True)
class Validated:
    steps_done: int
    values: dict[str, float]


@dataclass(frozen=True)
class Prediction:
    memory: Memory | None = None
    batch_size: int | None = None
    largest_batch: int | None = None  # that fits the budget, where one was given
    reason: str = ""  # why there is no prediction
    logit_bytes: int | None = None  # the output layer's result with its copies and gradients, at their peak
    workload: Workload | None = None
    assumptions: list[str] = field(default_factory=list)  # for the user


@dataclass(frozen=True)
class Predicted:
    index: int  # among the request's specs
    spec: Spec  # with what the worker chose
    prediction: Prediction


Event = Imported | Doing | Stepped | Validated | Predicted


@dataclass(frozen=True)
class Inspection:
    keys_read: list[str] | None = None  # None where the recipe could not be run far enough to tell
    wrap_trees: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the recipe chose and read, for the user
    script_run: str = ""  # as in Measurements


@dataclass(frozen=True)
class Planned:
    """Every set-up has been reported."""


@dataclass(frozen=True)
class Remedy:
    modules: list[str] | None = None  # None where the search ran to its end, and no module helps


@dataclass(frozen=True)
class Failure:
    """A request got no answer. A trial that raises is not one: its Measurements say what happened."""

    reason: str
    traceback: str = ""
    bad_input: bool = False  # the cause is in the config or the data
    out_of_memory: bool = False
    died: bool = False  # its process ended, or was ended, without replying
    lost: bool = False  # to the machinery and not to the job, so it is worth another try


Reply = Measurements | Inspection | Planned | Remedy | Failure

_BY_NAME = {kind.__name__: kind for kind in get_args(Request | Event | Reply)}


def encode(message: Job | Request | Event | Reply) -> dict[str, Any]:
    """The message as JSON data that names its type."""
    content = serial.plain(message)
    if isinstance(message, Job):
        content["request"] = encode(message.request)
    return {"type": type(message).__name__, "content": content}


def decode(data: dict[str, Any]) -> Any:
    content = data["content"]
    if data["type"] == "Job":
        return Job(
            **content | {"spec": serial.parse(Spec, content["spec"]), "request": decode(content["request"])}
        )
    return serial.parse(_BY_NAME[data["type"]], content)
