"""Builds a model's config from a size preset or a pretrained model, and the user's `model.*` keys."""

from collections.abc import Mapping
from typing import Any, TypeVar

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from ...errors import InputError
from .. import options
from ..config import Config
from .pretrained import TOKENIZER_FIELD, Pretrained, tokenizer_origin

C = TypeVar("C", bound=PreTrainedConfig)
Sizes = Mapping[str, Mapping[str, Any]]

OTHER_RANDOMNESS = ("layerdrop", "mask_time_prob", "mask_feature_prob", "drop_path", "scheduled_sampling")
# The trial decides these, so a user's value would have no effect.
NOT_OPTIONS = ("dtype", "use_cache", "return_dict", "architectures", "model_type", "transformers_version")


def size_preset(config: Config, sizes: Sizes) -> dict[str, Any]:
    return dict(sizes[options.choice(config, "model.size", sizes, "tiny")])


def configured(config: Config, config_class: type[C], defaults: Mapping[str, Any], scope: str = "model") -> C:
    """Derived fields are left to the constructor, so that they follow the user's values."""
    try:
        fields = _merged(defaults, _overrides(config, config_class(**_merged(defaults, {})), scope))
        return _finished(config, config_class(**fields))
    except (StrictDataclassError, ValueError, TypeError, ZeroDivisionError) as error:
        raise _refusal(scope, error) from None


def adjusted(config: Config, model_config: C, scope: str = "model") -> C:
    """A pretrained model's config, with the user's values."""
    try:
        _assign(model_config, _overrides(config, model_config, scope))
    except (StrictDataclassError, ValueError, TypeError) as error:
        raise _refusal(scope, error) from None
    return _finished(config, model_config)


def instantiate(
    model_class: Any, model_config: PreTrainedConfig, pretrained: Pretrained | None = None
) -> Any:
    if pretrained:
        return pretrained.model(model_class, model_config)
    try:
        return model_class(model_config)
    except KeyError as error:
        raise InputError(f"model: {error} is not a value that this model knows.") from None
    except ValueError as error:
        raise _refusal("model", error) from None


def _overrides(config: Config, model_config: PreTrainedConfig, scope: str) -> dict[str, Any]:
    current = vars(model_config)
    fields = _dropouts(config, current)
    given = options.lookup(config, scope, {})
    if not isinstance(given, Mapping):
        raise InputError(
            f"{scope} is a group of fields, as in {scope}.hidden_size=128. Weights go in model.pretrained."
        )
    for key in given:
        field = model_config.attribute_map.get(key) or key
        is_nested = isinstance(current.get(field), PreTrainedConfig)
        if field in current and field not in NOT_OPTIONS and not is_nested:
            fields[field] = _like(current[field], _plain(given[key]), f"{scope}.{key}")
    for field, value in current.items():
        if isinstance(value, PreTrainedConfig):
            fields[field] = _overrides(config, value, f"{scope}.{field}")
    return fields


def _like(default: Any, value: Any, key: str) -> Any:
    """The value, if it is of the default's kind. transformers refuses 0 where it expects 0.0."""
    if isinstance(default, bool):
        fits = isinstance(value, bool)
    elif isinstance(default, int | float):
        fits = type(value) in (int, float) and (value >= 0 or default <= 0)
    else:
        fits = isinstance(value, list | tuple) or not isinstance(default, list | tuple)
    # A token's id may be a list or a number, and most fields may be null.
    if not (fits or value is None or "token_id" in key):
        raise InputError(f"{key} must be a value like {default!r}, not {value!r}.")
    if key.endswith(("dropout", "pdrop")) and type(value) in (int, float) and value > 1:
        raise InputError(f"{key} must be a number from 0 to 1, not {value!r}.")
    return float(value) if type(default) is float and type(value) is int else value


def _dropouts(config: Config, current: Mapping[str, Any]) -> dict[str, Any]:
    """What `model.dropout` sets: every dropout, and at 0 everything else that is random."""
    if options.lookup(config, "model.dropout") is None:
        return {}
    rate = options.share(config, "model.dropout", 0)
    if rate and "dropout" in current:
        return {"dropout": rate}
    marks = ("dropout", "pdrop", *(() if rate else OTHER_RANDOMNESS))
    return {
        field: rate
        for field, value in current.items()
        if type(value) in (int, float) and any(mark in field for mark in marks)
    }


def _finished(config: Config, model_config: C) -> C:
    if options.lookup(config, "model.attention") is not None:
        model_config._attn_implementation = options.choice(
            config, "model.attention", ("eager", "sdpa"), "sdpa"
        )
    if hasattr(model_config, "use_cache"):
        model_config.use_cache = False
    if hasattr(model_config.get_text_config(), "vocab_size"):
        setattr(model_config, TOKENIZER_FIELD, tokenizer_origin(config))
    return model_config


def _merged(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**defaults, **overrides}
    for field, value in defaults.items():
        if isinstance(value, Mapping):
            merged[field] = _merged(value, overrides.get(field, {}))
    return merged


def _assign(model_config: PreTrainedConfig, fields: Mapping[str, Any]) -> None:
    for field, value in fields.items():
        if isinstance(nested := getattr(model_config, field), PreTrainedConfig):
            _assign(nested, value)
        else:
            setattr(model_config, field, value)


def _plain(value: Any) -> Any:
    return {key: _plain(value[key]) for key in value} if isinstance(value, Mapping) else value


def _refusal(scope: str, error: Exception) -> InputError:
    return InputError(f"{scope}: {' '.join(str(error).split())}")
