"""Applies the plan that `orchestrate fix` wrote to a model in the user's own loop. Needs torch alone."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from glob import escape
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from ..errors import InputError, suggestion
from ..store import PLAN_FORMAT
from ..workers.precision import inputs, islands, under_fsdp
from ..workers.precision.policy import Policy
from ..workers.runtime.module_state import WRAPPER_NAMES
from ..workers.runtime.tensors import HALF, dtype_name, widen
from ..workers.schema.modes import MODES, mode_name
from ..workers.schema.spec import Train, Wrap

Model = TypeVar("Model", bound=nn.Module)

_OPTIMIZERS = {"adamw-kahan": "AdamWKahan", "adamw-stochastic": "AdamWStochastic"}
_LISTS = ("fp32_modules", "cast_modules", "bf16_modules", "fp32_inputs", "fp32_buffers")
_TYPES: dict[str, type] = {
    "format": int,
    "recipe": str,
    "precision": str,
    "verified": bool,
    "fp32_loss": bool,
    "settings": Mapping,
}
_TYPES |= dict.fromkeys(_LISTS, list)
_SETTINGS = [*(f"train.{key}" for key in vars(Train())), *(f"wrap.{key}" for key in vars(Wrap()))]


def apply_plan(model: Model, plan: str | os.PathLike[str] | Mapping[str, Any]) -> Model:
    """Makes the plan's modules, buffers, inputs and loss run in fp32, in place, and returns `model`.

    `plan` is the path of a plan file, or its content. `model` may be wrapped in DDP or compiled already.
    Parameter names and ties do not change. Autocast, loss scaling and the optimizer stay the caller's, and a
    warning says what the plan needs changed there. If the plan's precision has 16-bit weights, an fp32 model
    is cast to them here, but for what stays in fp32. Under FSDP2, set up before or after this call, a plan
    with fp32 modules stops the inner units from casting their inputs. A plan in an 8-bit or 4-bit mode
    has the linear layers emulate that mode, but for its `bf16_modules`.

    Raises ValueError, before anything is changed, if the plan cannot be read or does not fit the model.
    """
    inner, in_ddp = _unwrapped(model)
    try:
        content = _read(plan)
        policy = _policy(inner, content)
        kept = islands.select_buffers(inner, policy.fp32_buffers)
    except InputError as error:
        raise ValueError(str(error)) from None
    if policy.mode.quantised and any(type(m).__module__.startswith("torchao.") for m in inner.modules()):
        raise ValueError("torchao has converted this model already. `orchestrate export` gives its filter.")
    held = _narrow_dtype(inner)
    if in_ddp and held is None and policy.weights in HALF:
        raise ValueError(f"For {content['precision']}, cast the model or apply the plan before DDP wraps it.")
    if held is None:
        wide = policy.cast(inner)
    else:  # weights that are 16-bit already stay so, and are widened for each call
        policy = replace(policy, mode=replace(policy.mode, weights=dtype_name(held)))
        wide = islands.islands_of(inner, policy.fp32_modules, held)
        for tensor in kept:
            tensor.data = widen(tensor.data)
    named = set(policy.fp32_inputs) <= set(inputs.argument_names(inner))
    policy.add_hooks(inner, wide, casts_inputs=named)
    if wide or policy.fp32_inputs:
        adapter = under_fsdp.Adapter(wide, bool(policy.fp32_inputs))
        adapter(inner)
        inner.register_forward_pre_hook(adapter)
    if content.get("verified") is False:
        warnings.warn("This plan was not verified.", stacklevel=2)
    for advice in _left_to_the_loop(policy, content.get("settings") or {}, named):
        warnings.warn(f"This plan needs a change in your loop: {advice}", stacklevel=2)
    return model


def _policy(model: nn.Module, content: Mapping[str, Any]) -> Policy:
    lists: dict[str, Any] = {key: list(content.get(key) or []) for key in _LISTS}
    for key in ("fp32_modules", "cast_modules", "bf16_modules"):
        lists[key] = _as_in(dict(model.named_modules()), lists[key])
        islands.select(model, lists[key], key)
    lists["fp32_buffers"] = _as_in(
        dict(model.named_buffers()) | dict(model.named_parameters()), lists["fp32_buffers"]
    )
    device = torch.device("cpu")  # casts and hooks go by where the model is, so this plays no part
    return Policy(
        MODES[mode_name(content["precision"])], device, fp32_loss=bool(content.get("fp32_loss")), **lists
    )


def _narrow_dtype(model: nn.Module) -> torch.dtype | None:
    sizes: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        sizes[parameter.dtype] += parameter.numel()
    return next((dtype for dtype, _ in sizes.most_common() if dtype in HALF), None)


def _left_to_the_loop(policy: Policy, settings: Mapping[str, Any], inputs_are_named: bool) -> Iterator[str]:
    if policy.fp32_inputs and not inputs_are_named:
        names = ", ".join(policy.fp32_inputs)
        yield f"cast the batch to {policy.mode.format.label} yourself, but leave its {names} in fp32."
    if policy.fp32_loss and policy.mode.autocast:
        yield "move the lines that compute the loss out of the `with torch.autocast(...)` block."
    if name := _OPTIMIZERS.get(settings.get("train.optimizer", "")):
        yield f"make the optimizer with orchestrator.{name} in place of torch.optim.AdamW."


def _unwrapped(model: nn.Module) -> tuple[nn.Module, bool]:
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)[0], True
    compiled = model._modules.get("_orig_mod")
    return (model, False) if compiled is None else _unwrapped(compiled)


def _read(plan: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        content = plan if isinstance(plan, Mapping) else json.loads(Path(plan).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the plan {plan}: {error}") from None
    if not isinstance(content, Mapping) or "precision" not in content:
        raise InputError(
            "This is not a plan: it names no precision. `orchestrate fix` writes plans to DIR/plans."
        )
    if isinstance(content.get("format"), int) and content["format"] > PLAN_FORMAT:
        raise InputError(
            f"The plan has format {content['format']}, from a newer orchestrate. Upgrade to apply it."
        )
    for key, value in content.items():
        _require_valid(key, value)
    return content


def _require_valid(key: str, value: Any) -> None:
    if key not in _TYPES:
        raise InputError(f'A plan has no key "{key}". {suggestion(str(key), _TYPES)}')
    if key in _LISTS and value is not None:
        if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
            raise InputError(f"The plan's {key} must be a list of names, not {value!r}.")
    elif value is not None and not isinstance(value, _TYPES[key]):
        raise InputError(f"The plan's {key} must be a {_TYPES[key].__name__}, not {value!r}.")
    if key == "settings" and (unknown := [name for name in value or () if name not in _SETTINGS]):
        raise InputError(f'A plan has no setting "{unknown[0]}". {suggestion(str(unknown[0]), _SETTINGS)}')


def _as_in(names: Iterable[str], globs: list[str]) -> list[str]:
    """The plan's names as this model has them, where wrappers inside it have lengthened some."""
    real: dict[str, str] = {}
    for name in names:
        real.setdefault(".".join(part for part in name.split(".") if part not in WRAPPER_NAMES), name)
    return [escape(real[glob]) if glob in real else glob for glob in globs]
