"""`wrap.param_dtype=compute` against the FSDP2 that accelerate sets up."""

from functools import partial
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from orchestrator import apply_plan
from orchestrator.workers.emulation import emulate_cuda
from orchestrator.workers.runtime.ranks import join
from orchestrator.workers.schema.messages import Job
from orchestrator.workers.schema.modes import MODES
from orchestrator.workers.training import assembly, batches

TRAIN = {"steps": 4, "loss_scale": 1.0}


def accelerates_losses(plan, plan_first, job):
    """A plain loop over a model sharded by accelerate's own function, as `Accelerator` refuses CPUs."""
    from accelerate import FullyShardedDataParallelPlugin, PartialState
    from accelerate.utils import fsdp2_prepare_model

    spec, rank, losses = job.spec, join(job).rank, []
    recipe = assembly.load_recipe(spec)
    model, mode = assembly.build(recipe, spec), MODES[spec.precision]
    if model.config.is_encoder_decoder:  # accelerate fails on one weight in several embedding modules
        model.encoder.embed_tokens = model.decoder.embed_tokens = model.shared
    PartialState(cpu=True)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    plugin.set_mixed_precision(mode.format.label)
    accelerator = SimpleNamespace(
        state=SimpleNamespace(fsdp_plugin=plugin),
        mixed_precision=mode.format.label,
        is_main_process=rank == 0,
        device=torch.device("cpu"),
    )
    stages = [partial(fsdp2_prepare_model, accelerator, model), partial(apply_plan, model, plan)]
    for stage in reversed(stages) if plan_first else stages:
        stage()
    optimizer = torch.optim.AdamW(model.parameters(), lr=spec.train.lr)
    with emulate_cuda():
        for batch in islice(batches.BatchStream(recipe, spec), spec.train.steps):
            part = batches.parts_of(recipe, spec, batch, 2)[rank]
            with torch.autocast("cpu", getattr(torch, mode.compute)):
                loss = recipe.loss(model, part.batch).float() * part.share
            (loss * 2).backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss := loss.detach())
            losses.append(loss.item())
    return losses


@pytest.fixture
def in_accelerate(call_on_ranks):
    def run(spec, plan_first=True):
        plan = {"precision": spec.precision, "fp32_modules": spec.fp32_modules}
        return call_on_ranks(partial(accelerates_losses, plan, plan_first), Job(spec))

    return run


def test_the_losses_are_accelerates_and_the_memory_is_planned(
    make_spec, shape, run_on_ranks, faithful, in_accelerate, plan_in_process
):
    spec = make_spec(shape("Llama"), "bf16-mixed", "fsdp-half", train=TRAIN)
    measured, expected = faithful(run_on_ranks(spec)), in_accelerate(spec)
    assert measured.losses == pytest.approx(expected, abs=1e-6)
    assert measured.dtypes["weights"] == ["float32"]
    assert plan_in_process(spec).memory.peak_bytes == pytest.approx(measured.memory.peak_bytes, rel=0.05)
    gathered_in_fp32 = run_on_ranks(make_spec(shape("Llama"), "bf16-mixed", "fsdp", train=TRAIN))
    assert gathered_in_fp32.losses != pytest.approx(expected, abs=1e-6)


def test_an_overflow_is_found_in_its_module(make_spec, shape, run_on_ranks):
    fault = run_on_ranks(make_spec(shape("LoudLlama"), "fp16-mixed", "fsdp-half", train=TRAIN)).fault
    assert (fault.kind, fault.module) == ("overflow", "model.layers.0.mlp.down_proj")


@pytest.mark.parametrize(
    ("island", "plan_first"),
    [("model.layers.0.mlp.down_proj", True), ("model.layers.0", False), ("model", True)],
)
@pytest.mark.slow
def test_a_plan_holds_here_and_in_accelerate(
    island, plan_first, make_spec, shape, run_on_ranks, faithful, in_accelerate
):
    spec = make_spec(
        shape("LoudLlama"), "fp16-mixed", "fsdp-half-checkpoint", fp32_modules=[island], train=TRAIN
    )
    assert faithful(run_on_ranks(spec)).losses == pytest.approx(in_accelerate(spec, plan_first), abs=1e-4)


@pytest.mark.slow
def test_flan_t5s_plan_gives_our_losses_in_accelerate(make_spec, run_on_ranks, faithful, in_accelerate):
    from transformers import AutoModelForSeq2SeqLM

    try:
        AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small", use_kernels=False)
    except OSError:
        pytest.skip("flan-t5-small cannot be downloaded")
    # As `orchestrate fix` writes it for this model under fsdp-half.
    plan = [f"encoder.block.{block}.layer.1.DenseReluDense.wo" for block in (6, 7)]
    train = TRAIN | {"steps": 1, "batch_size": 2, "lr": 2e-5}
    spec = make_spec("hf:google/flan-t5-small", "fp16-mixed", "fsdp-half", fp32_modules=plan, train=train)
    assert faithful(run_on_ranks(spec)).losses == pytest.approx(in_accelerate(spec), abs=1e-4)
