"""Turns a point of the grid into a trial, with fairseq's rules for wraps applied."""

from dataclasses import fields, replace
from operator import attrgetter

from ..definitions import Trial
from ..errors import InputError, suggestion
from ..recipes import catalog
from ..workers.schema import wrap_rules
from ..workers.schema.modes import MODES, twin_mode
from ..workers.schema.spec import (
    FP32_KEYS,
    OPTIMIZERS,
    PLAN_KEYS,
    ROUNDING_OPTIMIZERS,
    SCALER_KEYS,
    Spec,
    Train,
)
from .dotted import Point, nest, section

_TRAIN_FIELDS = {field.name for field in fields(Train)}
_LABELS = ("recipe", "precision", "wrap", "world_size", "seed")
_FINE_TUNING_LR = 2e-5  # the usual default would wreck trained weights, in fp32 too


def trial_at(
    point: Point, preset: Point, located: Point, shown: set[str], force_lr: bool
) -> tuple[Trial, set[str]]:
    """Also returns the keys that have no effect on this trial. `located` holds the absolute paths."""
    given = preset | {key: value for key, value in point.items() if value is not None}
    wrap, world_size, idle = wrap_rules.resolve(section(given, "wrap"), given.get("world_size"))
    idle |= _idle_in(point["precision"])
    used = {key: value for key, value in (point | located).items() if key not in idle and value is not None}
    train = _train_keys(used)
    ours = _TRAIN_FIELDS - _left_to_the_recipe(used["recipe"], train)
    spec = Spec(
        recipe=used["recipe"],
        precision=used["precision"],
        wrap=wrap,
        world_size=world_size,
        seed=used["seed"],
        device=used.get("device", "auto"),
        **{key: used[key] for key in PLAN_KEYS if key in used},
        frozen_dtype=used.get("frozen_dtype"),
        script_args=used.get("script.args", []),
        model=nest(section(point | located, "model")),
        data=nest(section(used, "data")),
        train=Train(**{key: value for key, value in train.items() if key in ours}),
        train_extra=nest({key: value for key, value in train.items() if key not in ours}),
        force_lr=force_lr and not catalog.is_ours(used["recipe"]),
    )
    _require_consistent(spec)
    settings = {
        key: value
        for key, value in point.items()
        if key not in (*_LABELS, *idle) and (value if key in PLAN_KEYS else key in shown)
    }
    return Trial(spec, point["recipe"], point["wrap"], settings), idle


def in_effect(point: Point, preset: Point) -> Point:
    """The value of each key that the trial has a use for: set, implied or by default. Refuses nothing."""
    given = preset | {key: value for key, value in point.items() if value is not None}
    wrap, world_size, idle = wrap_rules.implied(section(given, "wrap"), given.get("world_size"))
    train = Train(**{key: value for key, value in _train_keys(given).items() if key in _TRAIN_FIELDS})
    plain = Spec(point["recipe"])
    values = {key: getattr(plain, key) for key in PLAN_KEYS}
    values |= {f"train.{key}": value for key, value in vars(train).items()} | given
    values |= {f"wrap.{key}": value for key, value in vars(wrap).items()}
    values |= {"world_size": world_size, "train.steps": train.step_limit}
    idle |= _idle_in(point["precision"])
    return {key: value for key, value in values.items() if key not in idle and value is not None}


def _idle_in(precision: str) -> set[str]:
    mode, idle = MODES[precision], set[str]()
    if not mode.scale_loss:
        idle |= set(SCALER_KEYS)
    if mode.compute == "float32":
        idle |= set(FP32_KEYS)
    if not mode.quantised:
        idle.add("bf16_modules")
    if precision == "fp32":
        idle.add("frozen_dtype")
    return idle


def _train_keys(given: Point) -> Point:
    pretrained = given["recipe"].startswith(catalog.HUB_PREFIX) or "model.pretrained" in given
    fine_tunes = pretrained and given.get("model.weights") != "random"
    return ({"lr": _FINE_TUNING_LR} if fine_tunes else {}) | section(given, "train")


def _left_to_the_recipe(recipe: str, train: Point) -> set[str]:
    """A user's recipe may read train.optimizer itself, and give it values of its own."""
    name = train.get("optimizer", OPTIMIZERS[0])
    if name in OPTIMIZERS:
        return set()
    if catalog.is_ours(recipe):
        raise InputError(f'train.optimizer: "{name}" is unknown. {suggestion(str(name), OPTIMIZERS)}')
    return {"optimizer"}


def _require_consistent(spec: Spec) -> None:
    train, parts = spec.train, spec.world_size * spec.train.accumulate
    if train.batch_size and train.batch_size % parts:
        among = f"world_size={spec.world_size}"
        if train.accumulate > 1:
            among += f" x train.accumulate={train.accumulate}"
        raise InputError(
            f"train.batch_size={train.batch_size} does not divide by {among}. Use a multiple of {parts}."
        )
    if train.schedule == "cosine" and train.step_limit is None:
        raise InputError("train.schedule=cosine needs train.steps, to know where the schedule ends.")
    endless = train.step_limit is None and train.epochs is None and train.max_seconds is None
    if endless and train.schedule == "constant":
        raise InputError(
            "train.min_lr is never reached with train.schedule=constant. Set a schedule or train.steps."
        )


def twin_of(trial: Trial) -> Trial | None:
    """The same run in strict fp32, or for a quantised one in bf16-mixed. None for a trial in strict fp32."""
    spec = trial.spec
    if spec.is_reference:
        return None
    if MODES[spec.precision].quantised:
        unquantised = replace(spec, precision=twin_mode(spec.precision), bf16_modules=[])
        kept = {key: value for key, value in trial.settings.items() if key != "bf16_modules"}
        return Trial(unquantised, trial.recipe, trial.wrap, kept, added=True)
    dropped = [*SCALER_KEYS, *FP32_KEYS, "frozen_dtype"]
    if spec.wrap.reduce_dtype not in (None, "float32"):
        dropped.append("wrap.reduce_dtype")
    if spec.train.optimizer in ROUNDING_OPTIMIZERS:  # on fp32 weights they are plain AdamW
        dropped.append("train.optimizer")
    plain = Spec(spec.recipe)
    twin = with_keys(spec, {key: attrgetter(key)(plain) for key in (*dropped, "precision")})
    settings = {key: value for key, value in trial.settings.items() if key not in dropped}
    return Trial(twin, trial.recipe, trial.wrap, settings, added=True)


def with_keys(spec: Spec, values: Point) -> Spec:
    """The same spec with other values, by config key."""
    train, wrap = (
        replace(spec.train, **section(values, "train")),
        replace(spec.wrap, **section(values, "wrap")),
    )
    return replace(spec, train=train, wrap=wrap, **{key: v for key, v in values.items() if "." not in key})
