"""The equivalence check finds what a wrap changed, and tells it from what may differ."""

import pytest
import safetensors.torch


def first_fault(measured):
    return next(check.wrap_fault for check in measured.gradient_checks if check.wrap_fault)


@pytest.mark.parametrize("preset", ["checkpoint", "fairscale-checkpoint", "fsdp-checkpoint"])
def test_a_generator_that_is_not_rewound_is_found_in_its_module(preset, make_spec, shape, run_on_ranks):
    fault = first_fault(run_on_ranks(make_spec(shape("PrivateNoise"), "bf16-mixed", preset)))
    assert (fault.kind, fault.module) == ("recompute_mismatch", "layers.1.middle")


def test_ranks_whose_weights_drift_apart_are_a_shard_mismatch(make_spec, shape, run_on_ranks):
    fault = first_fault(run_on_ranks(make_spec(shape("Drifting"), "fp32", "ddp")))
    assert (fault.kind, fault.module) == ("shard_mismatch", "embed")


def test_a_buffer_that_training_reads_parts_the_ranks_unless_it_is_broadcast(
    make_spec, shape, run_on_ranks, faithful
):
    fault = first_fault(run_on_ranks(make_spec(shape("RunningCentre"), "fp32", "fsdp")))
    assert (fault.kind, fault.module) == ("shard_mismatch", "layers.0.middle")
    for preset in ("ddp", "fairscale-oss"):
        faithful(run_on_ranks(make_spec(shape("RunningCentre"), "fp32", preset, train={"accumulate": 2})))


def test_checkpointing_updates_running_statistics_once_and_warns(
    make_spec, shape, run_on_ranks, faithful, tmp_path
):
    spec = make_spec(shape("Normalised"), "fp32", "checkpoint", train={"save_weights": True})
    measured = faithful(run_on_ranks(spec, tmp_path))
    weights = safetensors.torch.load_file(tmp_path / "weights" / "model.safetensors")
    assert weights["layers.0.middle.num_batches_tracked"] == spec.train.steps
    assert "layers.0.middle updates running statistics" in measured.warnings[0]


@pytest.mark.parametrize(("name", "words"), [("Normalised", "BatchNorm"), ("Padded", "weight(batch)")])
def test_a_split_batch_that_changes_the_loss_is_a_warning(
    name, words, make_spec, shape, run_on_ranks, faithful
):
    assert words in faithful(run_on_ranks(make_spec(shape(name), "fp32", "ddp"))).warnings[0]


@pytest.mark.parametrize("name", ["OutsideGenerator", "MovingAverage"])
def test_a_step_that_cannot_be_repeated_is_not_blamed_on_the_wrap(name, make_spec, shape, run_on_ranks):
    measured = run_on_ranks(make_spec(shape(name), "fp32", "checkpoint"))
    assert [check.wrap_fault for check in measured.gradient_checks] == [None]
    assert measured.check("wrap").state == "skipped"


@pytest.mark.parametrize(
    ("name", "preset", "keys", "words"),
    [
        ("Plain", "fairscale-fsdp", {"offload_params": True}, "pinned memory"),
        ("Plain", "fairscale-fsdp", {"shard_size": 1}, "no hybrid sharding"),
        ("Plain", "fairscale-fsdp", {"reduce_dtype": "bfloat16"}, "dtype of the weights"),
        ("Plain", "fairscale-oss", {"reduce_dtype": "bfloat16"}, "float16"),
        ("Plain", "fairscale-oss", {"backend": "torch"}, "wrap.backend=fairscale"),
        ("Plain", "ddp", {"offload_params": True}, "Only FSDP"),
        ("Sequential", "checkpoint", {}, "no block"),
        ("Scripted", "fsdp", {}, "TorchScript"),
        ("Plain", "fairscale-fsdp", {"param_dtype": "compute"}, "wrap.backend=torch"),
        ("Sparse", "fsdp", {}, "sparse gradients"),
        ("Factored", "fairscale-fsdp", {}, "whole matrices"),
        ("Penalised", "fairscale-fsdp", {}, "layers.0.up.weight is read outside"),
        ("Experts", "fairscale-oss", {}, "same parameters"),
        ("Experts", "fairscale-fsdp", {}, "same parameters"),
        ("MovingAverage", "fsdp", {}, "changes teacher during its forward pass"),
        ("ExpertsAsBlocks", "fsdp", {}, "same units"),
    ],
)
def test_what_a_library_cannot_do_is_skipped_with_the_limit(
    name, preset, keys, words, make_spec, shape, run_on_ranks
):
    measured = run_on_ranks(make_spec(shape(name), "fp32", preset, wrap=keys))
    assert measured.status == "skipped"
    assert words in measured.reason


@pytest.mark.parametrize(
    ("name", "precision", "kind", "warns"),
    [
        ("painter", "fp32", "recompute_mismatch", False),
        ("detector", "fp32", None, True),
        ("recommender", "bf16-mixed", None, False),
    ],
)
def test_the_known_wrapping_cases_get_their_answers(
    name, precision, kind, warns, case, make_spec, run_on_ranks
):
    measured = run_on_ranks(make_spec(case(name), precision, "checkpoint"))
    fault = measured.gradient_checks[0].wrap_fault
    assert (fault and fault.kind, bool(measured.warnings)) == (kind, warns)
