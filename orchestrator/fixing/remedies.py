"""The remedies that may suit a failure, cheapest first, as changes to a trial's config."""

from collections.abc import Iterator
from dataclasses import replace
from glob import escape
from itertools import takewhile
from typing import Any

from ..config.specs import with_keys
from ..definitions import Trial
from ..judging import products, stalls
from ..judging.results import Result
from ..workers.schema import thresholds
from ..workers.schema.modes import MODES, twin_mode
from ..workers.schema.quantisations import FORWARD, IN_BF16
from ..workers.schema.records import BUFFER, INPUT, VALIDATION, Fault
from ..workers.schema.spec import ROUNDING_OPTIMIZERS, Train
from ..workers.schema.vocabulary import Kind, Mistake, Phase, Status
from ..workers.schema.wrap_rules import reduced_in

Changes = dict[str, Any]  # by config key

_IN_A_MODULE = (
    Kind.OVERFLOW,
    Kind.NONFINITE,
    Kind.DTYPE_MISMATCH,
    Kind.UNSUPPORTED_OP,
    Kind.UNDERFLOW,
    Kind.DRIFT,
)
_FORESEEN = "outlook"  # stands for the op of a fault that has not happened yet
_MOST_LISTED = 4
_LARGER_EPS = (1e-6, 1e-4, 1e-3)
_HIGHER_SCALES = (Train().loss_scale, 2.0**24, 2.0**32)
# By memory, and within that the nearest first.
_OTHER_MODES = {
    "fp16-true": ("bf16-true", "bf16-master", "fp16-mixed", "bf16-mixed"),
    "bf16-true": ("fp16-master", "bf16-mixed", "fp16-mixed"),
    "fp16-master": ("bf16-master", "fp16-mixed", "bf16-mixed"),
    "bf16-master": ("fp16-master", "bf16-mixed", "fp16-mixed"),
    "fp16-mixed": ("bf16-mixed",),
    "bf16-mixed": ("fp16-mixed",),
}
_FINER_SCALINGS = {
    "fp8-tensorwise": ("fp8-rowwise", "mxfp8"),
    "fp8-rowwise": ("mxfp8",),
    "nvfp4": ("mxfp8",),
}
_PHRASES = {
    "fp32_modules": "run {} in fp32",
    "bf16_modules": "leave {} in bf16",
    "cast_modules": "cast the inputs of {}",
    "fp32_inputs": "leave the batch's {} in fp32",
    "fp32_buffers": "keep {} in fp32",
    "fp32_loss": "compute the loss in fp32",
    "precision": "train in {}",
    "wrap.reduce_dtype": "sum gradients over ranks in fp32",
    "train.eps": "raise Adam's eps to {:g}",
    "train.loss_scale": "start the loss scale at {:g}",
    "train.optimizer": "use {}, which keeps the updates that rounding would lose",
}
BEYOND_PRECISION: dict[str, str] = {
    Kind.RECOMPUTE_MISMATCH: "No change of precision helps, as the block computes something else when it is "
    "run again. Make it draw from torch's global generator and keep no state, or leave it out of blocks().",
    Kind.SHARD_MISMATCH: "No change of precision helps, as the ranks compute different models. Make that "
    "module act alike on every rank, or choose another wrap.",
    Kind.OUT_OF_MEMORY: "It needs less memory, not more precision. `orchestrate plan` shows what would fit.",
}


def beyond_precision(result: Result) -> str | None:
    """Why no remedy is worth trying, if none is."""
    fault = trouble_of(result)
    if fault and (fault.kind, fault.op) == (Kind.DIVERGED, _FORESEEN):
        return "The logits grow in any precision. Normalise queries and keys, or lower train.lr."
    return BEYOND_PRECISION.get(fault.kind) if fault else None


def changed(trial: Trial, changes: Changes, seed: int) -> Trial:
    if (
        MODES[trial.spec.precision].quantised
        and not MODES[changes.get("precision", trial.spec.precision)].quantised
    ):
        kept = {key: value for key, value in trial.settings.items() if key != "bf16_modules"}
        trial = replace(trial, spec=replace(trial.spec, bf16_modules=[]), settings=kept)
    settings = trial.settings | {key: value for key, value in changes.items() if key != "precision"}
    return Trial(with_keys(trial.spec, changes | {"seed": seed}), trial.recipe, trial.wrap, settings)


def module_keys(fault: Fault | None) -> tuple[str, ...]:
    """The keys whose modules are worth searching for."""
    if fault is None or fault.kind not in _IN_A_MODULE or fault.phase == Phase.OPTIMIZER:
        return ()
    if fault.op in (*products.OPS.values(), products.EVERY_PRODUCT):  # fp32 is no cure for quantising
        return ()
    if fault.op in ("reduce", INPUT, VALIDATION, _FORESEEN):  # no replay of a step shows these
        return ()
    return ("fp32_modules", "cast_modules") if fault.kind == Kind.DTYPE_MISMATCH else ("fp32_modules",)


def trouble_of(result: Result) -> Fault | None:
    """Its fault, or else the one that it is heading for."""
    if result.judgement.fault or not result.outlook:
        return result.judgement.fault
    outlook = result.outlook
    return Fault(
        outlook.kind, outlook.module, _FORESEEN, outlook.phase, outlook.step or 0, "", outlook.message
    )


def small_parts(failed: Result, twin: Result | None) -> Iterator[Changes]:
    """What needs no search: quantised layers in bf16, or an input, some buffers or the loss in fp32."""
    spec, fault = failed.trial.spec, failed.judgement.fault
    if fault is None:
        return
    if fault.op in products.OPS.values():
        names = [*spec.bf16_modules, *_culprits(failed)]
        if not _is_most_of_the_model(failed, names[len(spec.bf16_modules) :]):
            yield {"bf16_modules": names}
    elif fault.kind in list(Mistake):  # a mask is made in the module that leaks, or in one around it
        path = fault.module.split(".") if fault.module else []
        for depth in range(len(path), max(0, len(path) - _MOST_LISTED), -1):
            yield {"fp32_modules": [*spec.fp32_modules, escape(".".join(path[:depth]))]}
    elif fault.op == INPUT:
        yield {"fp32_inputs": [*spec.fp32_inputs, fault.tensor]}
    elif fault.op == BUFFER and twin:
        stuck = list(stalls.stuck_tensors(spec, failed.measured, twin.measured, thresholds.SLOWED_SHARE))
        yield {"fp32_buffers": [*spec.fp32_buffers, *_shortened(stuck)]}
        yield {"fp32_modules": [*spec.fp32_modules, *_shortened([name.rpartition(".")[0] for name in stuck])]}
    elif module_keys(fault) and not fault.module and not spec.fp32_loss:
        yield {"fp32_loss": True}


def _culprits(failed: Result) -> list[str]:
    """The next layers to leave in bf16. A few go one by one, as the first may be what spoils the others."""
    wrong = products.wrong(failed.trial.spec.precision, failed.measured)
    wrong = [check for check in wrong if check.product == FORWARD] or wrong
    names = list(dict.fromkeys(check.module for check in wrong))
    if len(names) <= _MOST_LISTED and failed.judgement.fault:
        names = [failed.judgement.fault.module]
    return [escape(name) for name in names]


def _is_most_of_the_model(failed: Result, more: list[str]) -> bool:
    """Whether most layers would be in bf16, and few weights still quantised."""
    quantised = failed.measured.quantised
    if quantised is None:
        return False
    earlier = list(quantised.left_out.values()).count(IN_BF16)
    sizes = [size for name, size in quantised.layers.items() if escape(name) in more]
    share = (earlier + len(sizes)) / (earlier + len(quantised.layers))
    weight_share = sum(sizes) / sum(quantised.layers.values())
    return share > thresholds.MOST_OF_THE_MODEL and (
        earlier > 0 or weight_share > thresholds.MOST_OF_THE_MODEL
    )


def _shortened(names: list[str]) -> list[str]:
    """Many names that start and end alike, as one glob."""
    names = list(dict.fromkeys(names))
    paths = [name.split(".") for name in names]
    start, end = _shared(paths), _shared([path[::-1] for path in paths])[::-1]
    if len(names) <= _MOST_LISTED or not (start or end):
        return names
    return [".".join([*start, "*", *end])]


def _shared(paths: list[list[str]]) -> list[str]:
    """The parts that all start with, leaving each at least one."""
    columns = zip(*(path[:-1] for path in paths), strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def never_settled(failed: Result) -> bool:
    """The scaler skipped every step, though a lower scale would have done."""
    measured = failed.measured
    return (
        failed.verdict == "inconclusive" and measured.status == Status.FINISHED and not any(measured.applied)
    )


def larger_eps(failed: Result) -> list[Changes]:
    present = failed.measured.adam_eps
    return [{"train.eps": eps} for eps in _LARGER_EPS if present is not None and eps > present]


def settings_for(failed: Result) -> Iterator[Changes]:
    """Those that keep the precision mode."""
    spec, measured, fault = failed.trial.spec, failed.measured, trouble_of(failed)
    mode = MODES[spec.precision]
    if fault and mode.weights != "float32" and not mode.master_weights:
        if fault.phase == Phase.OPTIMIZER and mode.weights == "float16" and fault.op != _FORESEEN:
            yield from larger_eps(failed)
        loses_updates = fault.kind == Kind.STALLED and fault.op != BUFFER
        if loses_updates and spec.train.optimizer not in ROUNDING_OPTIMIZERS:
            yield from ({"train.optimizer": name} for name in ROUNDING_OPTIMIZERS)
    if not mode.scale_loss:
        return
    if never_settled(failed):
        working = measured.working_loss_scale or measured.loss_scales[-1]
        yield {"train.loss_scale": working / 4}  # room for other batches
    elif fault and fault.kind == Kind.UNDERFLOW and fault.phase == Phase.BACKWARD:
        yield from ({"train.loss_scale": scale} for scale in _HIGHER_SCALES if scale > spec.train.loss_scale)
    elif measured.status == Status.FINISHED and any(measured.applied) and not all(measured.applied):
        yield {"train.loss_scale": min(measured.loss_scales)}


def fresh_starts(failed: Result) -> Iterator[Changes]:
    """Those that stand for all earlier changes, and may need some of their own."""
    spec = failed.trial.spec
    mode = MODES[spec.precision]
    if mode.quantised:
        yield from _beyond_a_few_layers(failed)
    if mode.weights != "float32" and not mode.master_weights:
        yield {"precision": spec.precision.replace("-true", "-master")}
    if spec.world_size > 1 and reduced_in(spec) != "float32":
        yield {"wrap.reduce_dtype": "float32"}
    yield from ({"precision": other} for other in _OTHER_MODES.get(spec.precision, ()))
    if spec.precision != "fp32":
        yield {"precision": "fp32"}


def _beyond_a_few_layers(failed: Result) -> Iterator[Changes]:
    spec, measured = failed.trial.spec, failed.measured
    yield from ({"precision": finer} for finer in _FINER_SCALINGS.get(spec.precision, ()))
    wrong = list(dict.fromkeys(escape(check.module) for check in products.wrong(spec.precision, measured)))
    if measured.quantised and 0 < len(wrong) < len(measured.quantised.layers):
        yield {"bf16_modules": [*spec.bf16_modules, *wrong]}
    yield {"precision": twin_mode(spec.precision)}


def in_words(changes: Changes, original: str) -> str:
    return ", and ".join(_phrase(key, value, original) for key, value in changes.items())


def _phrase(key: str, value: Any, original: str) -> str:
    if key == "precision" and value == original.replace("-true", "-master"):
        return f"keep fp32 master weights ({value})"
    if isinstance(value, list):
        value = " and ".join(value) if len(value) < 3 else f"{len(value)} {key.partition('_')[2]}"
    return _PHRASES[key].format(value)
