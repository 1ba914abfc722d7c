"""Sets a trial up, always in this order: seed, build in fp32, cast, move, checkpoint, shard, optimizer."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...recipes.config import Config
from ...recipes.loader import Recipe
from ..precision.islands import islands_of
from ..precision.policy import Policy
from ..precision.scaling import LossScaler
from ..runtime import randomness
from ..runtime.ranks import Ranks, alone
from ..runtime.subject import Rerun
from ..runtime.tensors import dtype_name, parameters_of
from ..schema import thresholds, wrap_rules
from ..schema.modes import MODES
from ..schema.records import Measurements
from ..schema.spec import Spec, Wrap
from ..wrapping import limits
from ..wrapping.checkpointing import add_checkpointing
from ..wrapping.layout import lay_out
from ..wrapping.parallel import DataParallel, Unsharded
from ..wrapping.recomputation import RecomputationCheck
from ..wrapping.skeleton import build_skeleton
from . import init_from, optimizers, turns
from .batches import BatchStream, parts_of
from .core import Trainer
from .schedule import Schedule, replaces_the_recipes

_REPLICA_SEED_STRIDE = 7919


def load_recipe(spec: Spec, source: Any = None) -> Recipe:
    """`source` has the functions of a recipe that cannot be imported, such as a script's."""
    values = {"model": spec.model, "data": {"path": None} | spec.data, "train": asdict(spec.train)}
    values["train"] |= spec.train_extra | {"steps": spec.train.step_limit}
    # Seeded first, as a recipe may draw its data or weights while it is imported.
    randomness.seed_host(spec.seed)
    config = Config(values | {"seed": spec.seed, "world_size": spec.world_size})
    return Recipe(spec.recipe, config, source)


def build(recipe: Recipe, spec: Spec, start: init_from.Start | None = None) -> nn.Module:
    randomness.seed_host(spec.seed)
    model = recipe.build()
    # A lazy module makes its weights at its first call.
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with torch.no_grad(), alone():
            recipe.loss(model.eval(), next(BatchStream(recipe, spec)))
    if start is not None:
        init_from.load_weights(model, start)
    return model.train()


def set_up(spec: Spec, recipe: Recipe, ranks: Ranks, measured: Measurements) -> Trainer:
    Policy.of(spec, ranks.device).require_hardware()
    wrap_rules.require_known(spec)
    randomness.seed_all(spec.seed, ranks.device, ranks.rank)
    start = init_from.read_start(spec.train.init_from) if spec.train.init_from else None
    model = None
    if spec.wrap.shard == "fsdp" and not ranks.first:
        model = _try_skeleton(recipe)
    whole = model is None
    if model is None:
        model = build(recipe, spec, start)
    if spec.wrap.shard == "fsdp":
        if sum(ranks.gather(whole)) > 1:
            measured.warn("build() reads its own weights, so every rank had to build the whole model.")
        _share_buffers(model, ranks)
        randomness.restore(ranks.from_first(randomness.capture()))
    count_parameters(model, spec, measured)
    trainer = assemble(spec, recipe, model, ranks, _parallelism(spec.wrap), start)
    for warning in (*trainer.parallel.layout.warnings, *_departures(spec, recipe, model)):
        measured.warn(warning)
    if spec.replica:
        randomness.seed_all(spec.seed + spec.replica * _REPLICA_SEED_STRIDE, ranks.device, ranks.rank)
    return trainer


def _departures(spec: Spec, recipe: Recipe, model: nn.Module) -> Iterator[str]:
    """Warnings where the trial is not what the user's own loop would run."""
    if recipe.has_scheduler and replaces_the_recipes(spec.train):
        yield "scheduler() is not used for the rate, as train.schedule or train.warmup_steps is set."
    if recipe.unused_scheduler:
        yield (
            "The recipe's scheduler() is taken to be no schedule of the learning rate, which stays constant. "
            f"Given the optimizer, it {recipe.unused_scheduler:.200}"
        )
    if MODES[spec.precision].autocast is None:
        return
    outcome = f"Your own loop would train 16-bit weights and moments, while {spec.precision} has fp32 ones."
    if recipe.built_narrow:
        name, dtype = next(iter(recipe.built_narrow.items()))
        yield (
            f"build() returns trainable weights in {dtype_name(dtype)}, such as {name}. {outcome} Call "
            "model.float(), or pass dtype=torch.float32 to from_pretrained."
        )
    elif not hasattr(model, "peft_config") and (saved := recipe.saved_dtype()):  # peft's adapters are fp32
        yield f"from_pretrained loads this model in {saved}. {outcome} Pass it dtype=torch.float32."


def count_parameters(model: nn.Module, spec: Spec, measured: Measurements) -> None:
    weights_dtype = getattr(torch, MODES[spec.precision].weights)
    wide = {p for island in islands_of(model, spec.fp32_modules, weights_dtype) for p in island.parameters()}
    measured.trained_parameters = sum(p.numel() for p in model.parameters() if p.requires_grad)
    measured.frozen_parameters = sum(p.numel() for p in model.parameters() if not p.requires_grad)
    measured.fp32_parameters = sum(p.numel() for p in wide)


def _try_skeleton(recipe: Recipe) -> nn.Module | None:
    try:
        model = build_skeleton(recipe).train()
    except Exception:
        return None
    others = [
        value for module in model.modules() for value in (*module._buffers.values(), *vars(module).values())
    ]
    return None if any(isinstance(value, Tensor) and value.is_meta for value in others) else model


def _share_buffers(model: nn.Module, ranks: Ranks) -> None:
    """Without weights to draw, the other ranks drew other numbers for any random buffer or constant."""
    tables = [table for module in model.modules() for table in (module._buffers, vars(module))]
    mine = [{k: v for k, v in table.items() if type(v) is Tensor and not v.requires_grad} for table in tables]
    for table, values in zip(tables, ranks.from_first(mine), strict=True):
        for key, value in values.items():
            table[key] = value


def _parallelism(wrap: Wrap) -> type[Unsharded]:
    if wrap.shard in ("none", "ddp"):
        return Unsharded if wrap.shard == "none" else DataParallel
    return sharding(wrap)


def sharding(wrap: Wrap) -> type[Unsharded]:
    if wrap.backend == "torch":
        from ..wrapping.fully_sharded import FullySharded

        return FullySharded
    from ..wrapping.fairscale_backend import FairscaleFullySharded, OptimizerSharded

    return OptimizerSharded if wrap.shard == "oss" else FairscaleFullySharded


def assemble(
    spec: Spec,
    recipe: Recipe,
    model: nn.Module,
    ranks: Ranks,
    parallelism: type[Unsharded],
    start: init_from.Start | None = None,
) -> Trainer:
    policy = Policy.of(spec, ranks.device)
    names = {module: name for name, module in model.named_modules()}
    policy.apply(model)
    layout = lay_out(model, recipe.blocks(model), spec.wrap)
    _move(model, ranks.device, parameters=not parallelism.sharded)

    if spec.train.compile:
        _compile([model.get_submodule(name) for name in layout.blocks] or [model], ranks.device)
    check = RecomputationCheck(
        names, policy.mode.format.wrap_tolerance * thresholds.REPEAT_SHARE, not spec.train.compile
    )

    made = optimizers.create(recipe, model, spec)
    name_of: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    if any(p not in name_of for optimizer in made for p in parameters_of(optimizer)):
        raise ValueError("optimizer() holds a tensor that is not a parameter of the model")
    orders = [[name_of[p] for p in parameters_of(optimizer)] for optimizer in made]
    owners = turns.owners(recipe, made, name_of)
    shapes = {name: parameter.shape for parameter, name in name_of.items()}
    limits.require_possible(spec, model, made)
    parallel = parallelism(model, layout, spec.wrap, ranks, policy)
    parallel.takes_turns = bool(owners)
    held_apart = [name for parameter, name in name_of.items() if parameter.dtype is policy.frozen]
    if held_apart and policy.casts_frozen_for_each_call:
        parallel.repairs.note("frozen dtype", held_apart[0])

    def checkpoint_blocks() -> None:
        for name in layout.checkpointed:
            add_checkpointing(model.get_submodule(name), spec.wrap, ranks.device, check, parallel.repairs)

    stages = (checkpoint_blocks, parallel.spread)
    for stage in stages if spec.wrap.order == "inside" else reversed(stages):
        stage()

    updated = _to_update([name for order in orders for name in order], parallel, policy)
    replacements = {parameter: updated[name] for parameter, name in name_of.items() if name in updated}
    rebound = [optimizers.rebind(optimizer, replacements) for optimizer in made]
    trainer = Trainer(
        spec=spec,
        ranks=ranks,
        model=model,
        names=names,
        parallel=parallel,
        optimizers=rebound,
        updated=updated,
        rerun=Rerun(
            partial(build, recipe, spec),
            partial(turns.unwrapped_loss, recipe, owners),
            partial(parts_of, recipe, spec),
        ),
        scaler=LossScaler(policy.mode.scale_loss, spec.train.loss_scale, spec.train.loss_scale_window),
        recomputation=check,
        blocks=[model.get_submodule(name) for name in layout.blocks],
        recorded=recipe.script.recorded if recipe.script else None,
        promises=recipe.promises(),
        accepted=recipe.accepted(),
        recipe=recipe,
        policy=policy,
        schedule=Schedule(recipe, spec.train, rebound),
        owners=owners,
    )
    if start is not None:
        init_from.continue_from(start, trainer, orders, shapes)
    return trainer


def _to_update(names: list[str], parallel: Unsharded, policy: Policy) -> dict[str, Tensor]:
    """What this rank's optimizers change: the parameters that it updates, or their master copies."""
    updated = {}
    for name in names:
        parameter = parallel.parameters[name]
        if parameter.requires_grad and parallel.updates(name):
            needs_master = policy.mode.master_weights and parameter.dtype is policy.weights
            updated[name] = parameter.detach().float().requires_grad_() if needs_master else parameter
    return updated


def _move(model: nn.Module, device: torch.device, parameters: bool) -> None:
    """Under FSDP the parameters move one unit at a time, as they are sharded."""
    if device.type == "cpu":
        return
    if parameters:
        model.to(device)
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[name] = buffer.to(device)


def _compile(modules: list[nn.Module], device: torch.device) -> None:
    # Inductor's CPU code would bypass the emulated kernels, so there the graphs are captured but not fused.
    options: dict[str, Any] = {"backend": "aot_eager"}
    if device.type == "cuda":
        options = {"options": {"fallback_random": True}}  # the same dropout masks as the twin
    for module in modules:
        module.forward = torch.compile(module.forward, **options)
