"""Whatever the wrap, a model trains as it does in one plain process."""

from dataclasses import replace

import pytest

from orchestrator.workers.schema.spec import Wrap

NO_DROPOUT = {"dropout": 0}
MIXED_BAG = {"steps": 4, "accumulate": 2, "clip_norm": 0.3, "validate_every": 2}
_plain_runs = {}


@pytest.fixture
def trains_alike(run_on_ranks, faithful):
    def check(spec, tolerance=1e-5):
        plain = replace(spec, wrap=Wrap(), world_size=1, train=replace(spec.train, compile=False))
        expected = _plain_runs[repr(plain)] = _plain_runs.get(repr(plain)) or run_on_ranks(plain)
        measured = faithful(run_on_ranks(spec))
        assert measured.applied == expected.applied
        assert measured.losses == pytest.approx(expected.losses, abs=tolerance)
        assert measured.grad_norms == pytest.approx(expected.grad_norms, rel=10 * tolerance, nan_ok=True)
        for name, series in expected.validation.items():
            assert measured.validation[name].values == pytest.approx(series.values, abs=tolerance)
        return measured

    return check


@pytest.mark.parametrize(
    "preset",
    [
        *("checkpoint", "offload", "ddp", "fsdp", "fsdp-checkpoint", "fsdp-offload", "fairscale-checkpoint"),
        *("fairscale-offload", "fairscale-oss", "fairscale-fsdp", "fairscale-fsdp-checkpoint"),
    ],
)
def test_tied_frozen_and_unused_weights_train_alike_with_clipping_and_accumulation(
    preset, make_spec, shape, trains_alike
):
    measured = trains_alike(make_spec(shape("Tied"), "fp32", preset, train=MIXED_BAG))
    assert max(measured.grad_norms) > MIXED_BAG["clip_norm"]
    assert all("unused.weight" in warning for warning in measured.warnings)
    assert any("find_unused_parameters" in warning for warning in measured.warnings) == (preset == "ddp")


@pytest.mark.parametrize(
    ("recipe", "preset"),
    [("seq2seq", "fsdp-checkpoint"), ("wav2vec2", "fairscale-oss"), ("clip", "fsdp"), ("xlnet", "ddp")],
)
@pytest.mark.slow
def test_built_in_recipes_train_alike(recipe, preset, make_spec, trains_alike):
    trains_alike(make_spec(recipe, "fp32", preset, model=NO_DROPOUT, train={"batch_size": 4}))


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("Sequential", "ddp"),
        ("Transformer", "offload"),
        ("SharedArguments", "checkpoint"),
        ("Cached", "checkpoint"),
        ("FirstCallCache", "fairscale-checkpoint"),
        ("Lstm", "fsdp"),
        ("Scripted", "checkpoint"),
        ("Sparse", "ddp"),
        ("Groups", "fsdp"),
        ("Accumulated", "fsdp"),
        ("Factored", "fairscale-oss"),
        ("Scalars", "fsdp"),
        ("Penalised", "ddp"),
        ("Penalised", "fsdp"),
        ("Experts", "fsdp"),
        ("Weighted", "ddp"),
        ("Decoding", "fsdp"),
        ("Decoding", "fairscale-fsdp"),
    ],
)
def test_models_of_other_shapes_train_alike(name, preset, make_spec, shape, trains_alike):
    trains_alike(make_spec(shape(name), "fp32", preset, train=MIXED_BAG | {"steps": 3}))


@pytest.mark.parametrize("preset", ["ddp", "fsdp", "fairscale-oss"])
def test_layerdrop_skips_the_same_blocks_on_every_rank_and_leaves_them_unchanged(
    preset, make_spec, shape, trains_alike
):
    trains_alike(make_spec(shape("LayerDrop"), "fp32", preset, train={"steps": 6}))


@pytest.mark.parametrize(
    ("preset", "keys", "ranks"),
    [
        ("fsdp", {"shard_size": 2}, 4),
        ("fsdp", {"policy": "root"}, 1),
        ("fsdp", {"checkpoint": "selective"}, 2),
        ("fsdp", {"reshard_after_forward": False, "checkpoint": 2, "order": "outside"}, 2),
        ("fairscale-fsdp-checkpoint", {"order": "outside"}, 2),
        ("fairscale-fsdp-checkpoint", {"policy": "root"}, 1),
        ("fairscale-checkpoint", {"shard": "ddp"}, 2),
        ("fairscale-oss", {"offload_activations": True}, 2),
    ],
)
@pytest.mark.slow
def test_wrap_keys_leave_the_losses_alone(preset, keys, ranks, make_spec, shape, trains_alike):
    trains_alike(make_spec(shape("Tied"), "fp32", preset, wrap=keys, world_size=ranks, train=MIXED_BAG))


@pytest.mark.parametrize("preset", ["ddp", "fsdp", "fairscale-oss", "fairscale-fsdp"])
def test_all_ranks_skip_a_step_that_overflows_on_one(preset, make_spec, shape, run_on_ranks, faithful):
    spec = make_spec(shape("OverflowsOnOneRank"), "fp16-mixed", preset, train={"steps": 6})
    measured = faithful(run_on_ranks(spec))  # which also holds the ranks' weights against each other
    assert not measured.applied[0]
    assert measured.applied[-1]
    halvings = [measured.applied[:step].count(False) for step in range(6)]
    assert measured.loss_scales == [65536 / 2**count for count in halvings]


@pytest.mark.parametrize(
    ("precision", "preset", "islands"),
    [
        ("bf16-master", "fsdp-offload", ["layers.1.up"]),
        ("fp16-master", "fairscale-oss", ["head"]),
        ("fp16-true", "fairscale-fsdp-checkpoint", ["layers.0"]),
        ("bf16-true", "ddp", []),
    ],
)
def test_16_bit_weights_and_fp32_modules_train_alike(
    precision, preset, islands, make_spec, shape, trains_alike
):
    spec = make_spec(shape("Momentum"), precision, preset, fp32_modules=islands, train={"loss_scale": 256.0})
    measured = trains_alike(spec, tolerance=0.01)
    assert ("float32" in measured.dtypes["weights"]) == bool(islands)


@pytest.mark.parametrize(
    ("preset", "dtype"), [("ddp", "bfloat16"), ("fsdp", "bfloat16"), ("fairscale-oss", "float16")]
)
def test_gradients_are_rounded_to_the_reduce_dtype(preset, dtype, make_spec, shape, trains_alike):
    spec = make_spec(shape("Momentum"), "fp32", preset, wrap={"reduce_dtype": dtype})
    rounding = {"bfloat16": 2**-8, "float16": 2**-11}[dtype]
    assert rounding / 20 < trains_alike(spec, tolerance=2e-3).gradient_checks[0].wrap_error < 2 * rounding


@pytest.mark.parametrize("preset", ["fsdp", "fairscale-fsdp"])
def test_a_block_called_twice_under_autocast_keeps_its_gradients(preset, make_spec, shape, trains_alike):
    measured = trains_alike(make_spec(shape("TwoPasses"), "bf16-mixed", preset), tolerance=0.01)
    assert measured.gradient_checks[0].wrap_error < 2**-8


def test_compiled_blocks_train_alike_under_fsdp_and_checkpointing(make_spec, shape, trains_alike):
    trains_alike(
        make_spec(shape("Momentum"), "fp32", "fsdp-checkpoint", world_size=1, train={"compile": True})
    )


@pytest.mark.parametrize(
    ("recipe", "precision", "preset", "model"),
    [
        ("wav2vec2", "fp16-mixed", "fsdp", {"layerdrop": 0.5}),
        ("conformer", "bf16-mixed", "fairscale-offload", {}),
        ("clip", "bf16-mixed", "ddp", {}),
    ],
)
def test_random_masks_and_rounding_raise_no_alarm(
    recipe, precision, preset, model, make_spec, run_on_ranks, faithful
):
    train = {"steps": 2, "batch_size": 4, "loss_scale": 64.0}
    faithful(run_on_ranks(make_spec(recipe, precision, preset, model=model, train=train)))


def test_only_rank_0_builds_real_weights_under_fsdp(make_spec, shape, run_on_ranks, faithful, tmp_path):
    faithful(run_on_ranks(make_spec(shape("Witnessed"), "fp32", "fsdp", data={"path": str(tmp_path)})))
    assert len(list(tmp_path.iterdir())) == 1
