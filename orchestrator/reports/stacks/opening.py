"""The comment that opens exported code: what to define, how to start it, and where it leaves the trial."""

from collections.abc import Iterator

from ...judging.results import Result
from ...workers.schema.spec import Spec
from .filters import Filter


def node_count(ranks: int, per_node: int) -> int:
    """The fewest nodes that hold the ranks, with as many on each."""
    return next(nodes for nodes in range(1, ranks + 1) if ranks % nodes == 0 and ranks <= nodes * per_node)


def launcher(stack: str, ranks: int, nodes: int) -> str | None:
    """None where the stack starts by itself."""
    if ranks == 1:  # Trainer would take every GPU that it sees, through DataParallel
        return "CUDA_VISIBLE_DEVICES=0 python" if stack == "trainer" else None
    if nodes == 1:
        if stack == "accelerate":
            return f"accelerate launch --num_processes {ranks}"
        return None if stack == "lightning" else f"torchrun --nproc-per-node {ranks}"
    if stack == "accelerate":
        return (
            f"accelerate launch --multi_gpu --num_machines {nodes} --num_processes {ranks} "
            "--machine_rank $NODE_RANK --main_process_ip $FIRST_NODE --main_process_port 29500"
        )
    return (
        f"torchrun --nnodes {nodes} --nproc-per-node {ranks // nodes} "
        "--node-rank $NODE_RANK --master-addr $FIRST_NODE --master-port 29500"
    )


def to_define(spec: Spec, stack: str) -> str:
    names = ["model" if spec.world_size == 1 else "model, built from the same seed on every rank"]
    names.append("train_dataset" if stack == "trainer" else "loss_of(model, batch)")
    if spec.wrap.checkpoint_every or spec.train.compile or spec.wrap.shard == "fsdp":
        names.append("and blocks, the model's repeated layers, such as list(model.layers)")
    return f"Define first: {'; '.join(names)}."


def caveats(result: Result, spec: Spec, stack: str, quantised: Filter | None) -> Iterator[str]:
    """What differs from the trial for some recipes or models."""
    train = spec.train
    yield "If your recipe has an optimizer() of its own, keep its kind, groups, betas and decay."
    if (
        len(set(result.measured.learning_rates)) > 1
        and train.schedule == "constant"
        and not train.warmup_steps
    ):
        yield "The rate followed a schedule of your own. Keep that: below is only its peak."
    if spec.world_size * train.accumulate > 1 and stack == "trainer":
        yield (
            "Trainer weighs micro-batches by its own count of tokens, which differs from the trial for some "
            "models. If `orchestrate watch` finds a wrong sum, set trainer.model_accepts_loss_kwargs = False."
        )
    elif spec.world_size * train.accumulate > 1:
        yield (
            "Below, all micro-batches and ranks count equally. That differs from the trial if your recipe "
            "has a weight(batch), such as a count of tokens: then scale each loss by its weight over the "
            "mean weight."
        )
    if spec.wrap.shard == "fsdp" and stack != "trainer":
        yield (
            "Under FSDP, weights are whole only inside model(...). A loss_of that calls parts of the model "
            "needs that code moved into its forward; the trial allowed for it."
        )
    if quantised:
        yield (
            f"The trial emulated {quantised.mode}. torchao's kernels differ in rounding, and take fewer "
            "kinds of layer: see is_quantised."
        )
    if quantised and not quantised.float8_recipe:
        yield f"They need torchao 0.18, and micro-batches whose tokens divide by {quantised.multiple}."
