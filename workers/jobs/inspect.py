"""Looks at a recipe before any trial starts, so that bad input is refused at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...errors import CannotRun, InputError
from ...recipes import catalog
from ...recipes.config import keys_read
from ...recipes.loader import Recipe
from ..precision import inputs
from ..precision.islands import select, select_buffers
from ..precision.policy import Policy
from ..schema.messages import Event, Imported, Inspection, InspectRequest
from ..schema.spec import Spec
from ..training import batches, init_from
from ..wrapping.layout import draw, lay_out
from ..wrapping.skeleton import build_skeleton
from .recipes import load_recipe


def inspect_recipe(first: Spec, request: InspectRequest, report: Callable[[Event], None]) -> Inspection:
    specs, recipe = request.specs, load_recipe(first)
    report(Imported())
    if any(spec.train.validate_every for spec in specs) and not recipe.defines("validation"):
        raise InputError(f"train.validate_every is set, but {recipe.name} defines no validation().")
    try:
        trees = _exercise(recipe, request)
        notes = recipe.notes()
    except InputError:
        raise
    except Exception:  # the recipe's own fault, which its trials will report
        return Inspection()
    return Inspection(
        sorted(keys_read(recipe.config)), trees, notes, recipe.script.fingerprint() if recipe.script else ""
    )


def _exercise(recipe: Recipe, request: InspectRequest) -> list[list[str]]:
    specs = request.specs

    def unread() -> bool:
        return bool(set(request.keys) - keys_read(recipe.config))

    recipe.warm_up()
    batch = None
    splits = any(spec.world_size * spec.train.accumulate > 1 for spec in specs)
    if splits or catalog.is_ours(recipe.name) or recipe.takes("batches", "config"):
        batch = _first_batch(recipe)
        for spec in specs:
            batches.require_divisible(batch, spec)
    for spec in specs:
        if spec.fp32_inputs:
            inputs.require_known(_first_batch(recipe), spec.fp32_inputs)
    about_modules = any(
        spec.fp32_modules
        or spec.cast_modules
        or spec.bf16_modules
        or spec.fp32_buffers
        or spec.train.init_from
        for spec in specs
    )
    if not (about_modules or request.trees or unread() or specs[0].model):
        return []
    model = _skeleton(recipe)
    recipe.optimizers(model)
    recipe.blocks(model)
    for spec in specs:
        select(model, spec.fp32_modules)
        select(model, spec.cast_modules, "cast_modules")
        select(model, spec.bf16_modules, "bf16_modules")
        select_buffers(model, spec.fp32_buffers)
    for path in {spec.train.init_from for spec in specs if spec.train.init_from}:
        init_from.load_weights(model, init_from.read_start(path))
    if unread() and recipe.defines("validation"):
        next(iter(recipe.validation() or ()), None)
    if unread() and any(recipe.takes(function, "config") for function in ("loss", "weight", "evaluate")):
        whole, batch = recipe.build(), _first_batch(recipe)
        recipe.weight(batch)
        with torch.no_grad():
            recipe.loss(whole, batch)
            recipe.evaluate(whole.eval(), batch)
    return [_tree(recipe, spec) for spec in specs] if request.trees else []


def _first_batch(recipe: Recipe) -> Any:
    for batch in recipe.batches():
        return batch
    raise InputError(f"{recipe.name}: batches() gave nothing.")


def _skeleton(recipe: Recipe) -> nn.Module:
    try:
        return build_skeleton(recipe)
    except Exception:  # build() reads its own weights, or else fails again and says why
        return recipe.build()


def _tree(recipe: Recipe, spec: Spec) -> list[str]:
    model = _skeleton(recipe)
    Policy.of(spec, torch.device("cpu")).cast(model)
    try:
        return draw(model, lay_out(model, recipe.blocks(model), spec.wrap), spec.wrap)
    except CannotRun as limit:
        return [str(limit)]
