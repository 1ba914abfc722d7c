"""Every config key, and what it accepts. docs/config.md describes them."""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from ..errors import InputError, suggestion
from ..recipes import catalog
from ..workers.schema import serial
from ..workers.schema.modes import mode_name
from ..workers.schema.spec import OPTIMIZERS, SCHEDULES, SELECTIVE
from ..workers.schema.vocabulary import Mistake
from .dotted import flatten

Check = Callable[[Any], Any]

OPEN_SECTIONS = ("model", "data", "train")  # a recipe may read keys of its own there
SECTIONS = (*OPEN_SECTIONS, "wrap", "resources", "wandb", "script")
LIST_KEYS = (
    "accept",
    "fp32_modules",
    "bf16_modules",
    "cast_modules",
    "fp32_inputs",
    "fp32_buffers",
    "pip",
    "script.args",
    "wandb.upload",
)
_WHOLE_SWEEP = (
    "accept",
    "device",
    "memory",
    "pip",
    "twins",
    "gpu",
    "gpu_hour_price",
    "search",
    "resources",
    "wandb",
)
_BYTES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
# The sizes by which A100, H100, H200 and B200 cards go, each with the MiB that the least such card has.
_CARDS = {"40GB": 40960, "80GB": 81559, "141GB": 143771, "180GB": 183359}
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def _unquoted(value: Any) -> Any:
    """A number may come as text: in quotes, or from the environment."""
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def whole(least: int, most: float = 2**53) -> Check:
    def check(value: Any) -> int:
        value = _unquoted(value)
        if not _is_number(value) or value != int(value) or value < least:
            raise InputError(f"{value!r} is not a whole number of at least {least}.")
        if value > most:
            raise InputError(f"{value!r} is above the limit of {most:,}.")
        return int(value)

    return check


def _amount(value: Any) -> float:
    value = _unquoted(value)
    if not _is_number(value) or value < 0:
        raise InputError(f"{value!r} is not a number of at least 0.")
    return float(value)


def positive(value: Any) -> float:
    value = _unquoted(value)
    if not _is_number(value) or value <= 0:
        raise InputError(f"{value!r} is not a number above 0.")
    return float(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{value!r} is neither true nor false.")
    return value


def _text(value: Any) -> str:
    if isinstance(value, bool | list | dict | bytes | None) or not str(value).strip() or "\0" in str(value):
        raise InputError(f"{value!r} is not a name or a path.")
    return str(value)


def _texts(value: Any) -> list[str]:
    return [] if value is None else [_text(item) for item in (value if isinstance(value, list) else [value])]


def choice(*choices: str, off: str = "", aliases: dict[str, str] | None = None) -> Check:
    """`off` is what null stands for, and `off` or `no`, which YAML reads as false."""

    def check(value: Any) -> str:
        name = str(value).lower()
        name = off if off and name in ("none", "false", "off", "no") else (aliases or {}).get(name, name)
        if name not in choices:
            raise InputError(f'"{value}" is unknown. {suggestion(name, choices)}')
        return name

    return check


def mistakes(value: Any) -> list[str]:
    return list(map(choice(*map(str, Mistake)), _texts(value)))


def _optional(check: Check) -> Check:
    return lambda value: None if value is None else check(value)


def _recipe(value: Any) -> str:
    name = _text(value)
    return name.lower() if name.lower() in catalog.BUILT_IN else name


def _plain(value: Any) -> Any:
    """A recipe's own key may hold whatever can be stored."""
    try:
        serial.dumps(value, sort_keys=True)
    except TypeError:
        raise InputError(f"{value!r} is not made of numbers, texts, lists and named keys.") from None
    return value


def _optimizer(value: Any) -> Any:
    """Any other value is left to a recipe that reads this key itself."""
    name = str(value).lower().replace("_", "-")
    return name if name in OPTIMIZERS else _plain(value)


def _words(value: Any) -> list[str]:
    if value is None:
        return []
    if isinstance(value, dict):
        raise InputError(f"{value!r} is not a list of words, as [--epochs, 3].")
    return [str(item) for item in (value if isinstance(value, list) else [value])]


def _wrap(value: Any) -> str:
    return "none" if value is None or value is False else _text(value)


def _clip_norm(value: Any) -> float | None:
    return None if value is None or value is False else _amount(value) or None  # as in fairseq, 0 is none


def _checkpoint(value: Any) -> int | str:
    if isinstance(value, str) and isinstance(_unquoted(value), str):
        if value.lower() != SELECTIVE:
            raise InputError(
                f'"{value}" is not true, false, {SELECTIVE}, or a whole number n for every n-th.'
            )
        return SELECTIVE
    return int(value or 0) if isinstance(value, bool | None) else whole(0)(value)


def byte_count(value: Any) -> int:
    if mebibytes := _CARDS.get(str(value).replace(" ", "").upper()):
        return mebibytes * 2**20
    found = re.fullmatch(r"([\d.]+(?:e\+?\d+)?)\s*([kmgt]i?|)(b?)", str(value).strip().lower())
    try:
        count = int(float(found[1]) * _BYTES[found[2]]) if found else 0
    except (ValueError, OverflowError):
        count = 0
    if (
        not found or count <= 0 or (count < 10_000 and not found[2] and not found[3])
    ):  # a bare 80 is ambiguous
        raise InputError(f'"{value}" is not an amount of memory. Write it as 80GB, 24GiB or 500MB.')
    return count


KEYS: dict[str, Check] = {
    "recipe": _recipe,
    "precision": mode_name,
    "wrap": _wrap,
    "world_size": _optional(whole(1, 2**20)),
    "seed": whole(0),
    "device": choice("auto", "cpu", "cuda"),
    "fp32_modules": _texts,
    "cast_modules": _texts,
    "bf16_modules": _texts,
    "fp32_inputs": _texts,
    "fp32_buffers": _texts,
    "fp32_loss": _flag,
    "frozen_dtype": _optional(choice("bfloat16", "float16", aliases=_DTYPES)),
    "script.args": _words,
    "memory": _optional(byte_count),
    "gpu": _optional(_text),
    "gpu_hour_price": _optional(_amount),
    "search": choice("grid", "cheapest"),
    "pip": _texts,
    "twins": _flag,
    "accept": mistakes,
    "train.steps": _optional(whole(1)),
    "train.epochs": _optional(whole(1)),
    "train.max_seconds": _optional(positive),
    "train.min_lr": _optional(positive),
    "train.lr": _amount,
    "train.schedule": choice(*SCHEDULES),
    "train.warmup_steps": whole(0),
    "train.eps": _optional(_amount),
    "train.weight_decay": _optional(_amount),
    "train.batch_size": _optional(whole(1)),
    "train.accumulate": whole(1),
    "train.clip_norm": _clip_norm,
    "train.loss_scale": positive,
    "train.loss_scale_window": whole(1),
    "train.min_loss_scale": positive,
    "train.compile": _flag,
    "train.init_from": _optional(_text),
    "train.validate_every": _optional(whole(1)),
    "train.validate_batches": whole(1),
    "train.checkpoint_every": _optional(whole(1)),
    "train.save_weights": _flag,
    "train.optimizer": _optional(_optimizer),
    "train.total_steps": _optional(whole(1)),
    "data.skip": _optional(whole(0)),
    "data.path": _optional(_text),
    "wrap.backend": choice("torch", "fairscale"),
    "wrap.checkpoint": _checkpoint,
    "wrap.offload_activations": _flag,
    "wrap.offload_params": _flag,
    "wrap.shard": choice("none", "ddp", "oss", "fsdp", off="none"),
    "wrap.policy": choice("block", "size", "root"),
    "wrap.min_params": whole(0),
    "wrap.order": choice("inside", "outside"),
    "wrap.reduce_dtype": _optional(choice(*_DTYPES.values(), aliases=_DTYPES)),
    "wrap.reshard_after_forward": _flag,
    "wrap.shard_size": _optional(whole(1)),
    "wrap.param_dtype": _optional(choice("compute")),
    "resources.cpus": whole(1),
    "resources.timeout": _optional(positive),
    "resources.stall_timeout": _optional(positive),
    "resources.retries": whole(0),
    "resources.accelerator": _optional(_text),
    "resources.wait": _optional(_amount),
    "resources.checkpoint_dir": _optional(_text),
    "wandb.mode": choice("online", "offline", "disabled", off="disabled"),
    "wandb.project": _text,
    "wandb.entity": _optional(_text),
    "wandb.group": _optional(_text),
    "wandb.upload": lambda value: list(map(choice("logs", "step", "recipe", "checkpoints"), _texts(value))),
}


def entries(mapping: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """By dotted key. A mapping in the place of a value stays whole, for that key's check to refuse."""

    def is_a_value(key: str, inside: Mapping[Any, Any]) -> bool:
        is_for_a_recipe = bool(inside) and key.partition(".")[0] in OPEN_SECTIONS
        return key in KEYS and key not in SECTIONS and not is_for_a_recipe

    return flatten(mapping, is_whole=is_a_value)


def check_of(key: str) -> Check:
    """Refuses a key that nothing could read. A recipe's own keys are checked when it has been run."""
    if key in KEYS:
        return KEYS[key]
    section, _, rest = key.partition(".")
    if section in OPEN_SECTIONS and rest:
        return _plain
    raise unknown(key)


def unknown(key: str, also: Collection[str] = ()) -> InputError:
    known = [*KEYS, *also, "sweep"]
    if key in SECTIONS:
        return InputError(f"it is a section. Set a key inside it, as {key}.KEY.")
    same_ending = [other for other in known if other.endswith(f".{key.rpartition('.')[2].lower()}")]
    nearest = get_close_matches(key.lower(), known, n=1, cutoff=0.8) or same_ending
    nearest = nearest or get_close_matches(key.lower(), known, n=1)
    hint = f'Did you mean "{nearest[0]}"?' if nearest else "docs/config.md lists the keys."
    return InputError(f"nothing reads this key. {hint}")


def holds_a_list(key: str) -> bool:
    """Whether a plain list may be one value of this key, and so is not an axis."""
    return key in LIST_KEYS or key not in KEYS


def is_sweep_wide(key: str) -> bool:
    return key.partition(".")[0] in _WHOLE_SWEEP
