"""What the `wrap.*` keys imply, when each has an effect, and which no library can do together."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...errors import CannotRun, InputError
from .modes import MODES
from .spec import SELECTIVE, Spec, Wrap

_SHARDED_RANKS = 2


def resolve(given: Mapping[str, Any], world_size: int | None) -> tuple[Wrap, int, set[str]]:
    """The wrap that the keys stand for by fairseq's rules, its ranks, and the keys that it has no use for."""
    if given.get("shard") == "oss" and given.get("backend") == "torch":
        raise InputError("wrap.shard=oss is fairscale's, so it needs wrap.backend=fairscale.")
    wrap, world_size, idle = implied(given, world_size)
    if problem := _uneven_shards(wrap, world_size):
        raise InputError(problem)
    return wrap, world_size, idle


def implied(given: Mapping[str, Any], world_size: int | None) -> tuple[Wrap, int, set[str]]:
    """As `resolve`, but it refuses nothing."""
    wrap = Wrap(**given)
    world_size = world_size or (1 if wrap.shard == "none" else _SHARDED_RANKS)
    if wrap.offload_activations:
        wrap = replace(wrap, checkpoint=wrap.checkpoint or 1)
    if wrap.shard == "none" and world_size > 1:  # several ranks, but nobody asked for sharding
        wrap = replace(wrap, shard="ddp")
    if wrap.shard == "oss":
        wrap = replace(wrap, backend="fairscale")
    if "min_params" in given and "policy" not in given:
        wrap = replace(wrap, policy="size")
    idle = _lacking(wrap)
    wrap = replace(wrap, **{key: getattr(Wrap(), key) for key in idle})
    return wrap, world_size, {f"wrap.{key}" for key in idle}


def idle_keys(wrap: Wrap) -> list[str]:
    """A warning for each key that is set and changes nothing. Every wrap names a backend, used or not."""
    return [
        f"wrap.{key} has no effect without {needed}."
        for key, needed in _lacking(wrap).items()
        if key != "backend" and getattr(wrap, key) != getattr(Wrap(), key)
    ]


def _lacking(wrap: Wrap) -> dict[str, str]:
    """The keys that have no effect on this wrap, each with what it would need."""
    fsdp, checkpoints = wrap.shard == "fsdp", bool(wrap.checkpoint or wrap.offload_activations)
    of_fsdp = ("offload_params", "policy", "reshard_after_forward", "shard_size", "param_dtype")
    needs = dict.fromkeys(of_fsdp, (fsdp, "wrap.shard=fsdp")) | {
        "min_params": (fsdp and wrap.policy == "size", "wrap.shard=fsdp and wrap.policy=size"),
        "order": (fsdp and checkpoints, "both FSDP and checkpointing"),
        "reduce_dtype": (wrap.shard != "none", "a wrap.shard"),
        "backend": (checkpoints or wrap.shard in ("fsdp", "oss"), "checkpointing, FSDP or OSS"),
    }
    return {key: needed for key, (has_it, needed) in needs.items() if not has_it}


def _uneven_shards(wrap: Wrap, world_size: int) -> str | None:
    if wrap.shard == "fsdp" and wrap.shard_size and world_size % wrap.shard_size:
        return f"wrap.shard_size={wrap.shard_size} does not divide world_size={world_size}."
    return None


def reduced_in(spec: Spec) -> str:
    """The dtype in which gradients are summed over ranks."""
    mode = MODES[spec.precision]
    return spec.wrap.reduce_dtype or (mode.compute if spec.wrap.param_dtype else mode.weights)


def require_known(spec: Spec) -> None:
    """Raises CannotRun for what can be told from the keys alone."""
    wrap = spec.wrap
    fsdp, fairscale = wrap.shard == "fsdp", wrap.backend == "fairscale"
    converts = wrap.reduce_dtype not in (None, MODES[spec.precision].weights)
    hybrid = fsdp and wrap.shard_size not in (None, spec.world_size)
    uneven = _uneven_shards(wrap, spec.world_size)
    for applies, limit in (
        (wrap.shard == "none" and spec.world_size > 1, "Several ranks need a wrap.shard, such as ddp."),
        (wrap.shard == "oss" and not fairscale, "wrap.shard=oss needs wrap.backend=fairscale."),
        (wrap.offload_params and not fsdp, "Only FSDP offloads parameters: set wrap.shard=fsdp."),
        (uneven, uneven),
        (
            str(wrap.checkpoint) == SELECTIVE and (fairscale or wrap.offload_activations),
            "Selective checkpointing needs wrap.backend=torch, and does not offload activations.",
        ),
        (hybrid and fairscale, "fairscale's FSDP has no hybrid sharding. Use wrap.backend=torch."),
        (
            wrap.offload_params and fairscale,
            "Offloading parameters, fairscale's FSDP hands a skipped block its last gradient again, and "
            "needs CUDA's pinned memory. Use wrap.backend=torch.",
        ),
        (
            fsdp and fairscale and converts,
            "fairscale's FSDP reduces gradients in the dtype of the weights. Use wrap.backend=torch.",
        ),
        (
            fsdp and fairscale and wrap.param_dtype,
            "wrap.param_dtype stands for the mixed precision of torch's FSDP2. Use wrap.backend=torch.",
        ),
        (
            wrap.shard == "oss" and converts and wrap.reduce_dtype != "float16",
            "fairscale's ShardedDataParallel reduces gradients in float16 or in the dtype of the weights.",
        ),
    ):
        if applies:
            raise CannotRun(limit)
