"""What each stack cannot express, and the nearest that it can."""

from dataclasses import replace
from typing import Any

from ...workers.schema.modes import MODES
from ...workers.schema.spec import Spec

NAMES = {"torch": "plain PyTorch", "accelerate": "accelerate", "trainer": "Trainer", "lightning": "Lightning"}
_ON_ACCELERATE = ("accelerate", "trainer")


def nearest(spec: Spec, stack: str) -> tuple[Spec, list[str]]:
    """Returns the set-up that the stack can run, and a sentence for each change that this took."""
    name, changes = NAMES[stack], []

    def rewrap(why: str, **fields: Any) -> None:
        nonlocal spec
        spec = replace(spec, wrap=replace(spec.wrap, **fields))
        changes.append(why)

    if MODES[spec.precision].master_weights and stack != "torch":
        mixed = spec.precision.replace("-master", "-mixed")
        changes.append(f"{name} has {spec.precision} only through DeepSpeed, so this is {mixed}.")
        spec = replace(spec, precision=mixed)
    if spec.wrap.shard == "oss":
        rewrap("fairscale's OSS is not exported, so this is DDP, which needs more memory.", shard="ddp")
    if spec.wrap.backend != "torch":
        rewrap("fairscale's wrappers are not exported, so these are torch's.", backend="torch")
    if spec.wrap.order != "inside":
        rewrap("Checkpointing goes inside each FSDP unit, and not outside.", order="inside")
    if spec.wrap.offload_params and stack == "lightning":
        why = "Lightning moves FSDP2's shards to the GPU, so they are not offloaded, which needs more memory."
        rewrap(why, offload_params=False)
    mode = MODES[spec.precision]
    if spec.wrap.shard == "ddp" and spec.wrap.reduce_dtype not in (None, mode.weights) and stack != "torch":
        rewrap(f"DDP sums the gradients in their own dtype, {mode.weights}.", reduce_dtype=None)
    if spec.frozen_dtype and not mode.autocast and spec.frozen_dtype != mode.weights:
        changes.append(f"Without autocast, nothing casts frozen weights, so they are in {mode.weights}.")
        spec = replace(spec, frozen_dtype=None)
    train = spec.train
    if train.warmup_steps and stack == "trainer":
        changes.append("Trainer's warm-up starts from a rate of 0, and so one step behind the trial's.")
    scheduled = train.warmup_steps or train.schedule != "constant"
    if scheduled and mode.scale_loss and train.optimizer == "adamw-fused" and stack in _ON_ACCELERATE:
        changes.append(f"{name} does not see a fused optimizer skip a step, so the schedule moves on.")
    return spec, changes
