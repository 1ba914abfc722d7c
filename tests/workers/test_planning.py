"""Memory as it is measured, against closed forms, and as it is predicted, against the measurement."""

import pytest

WIDTH, LAYERS = 64, 8
WEIGHT_BYTES = 4 * 2 * WIDTH**2 * LAYERS


@pytest.fixture
def wide(make_spec, shape):
    def spec(preset, rows, precision="fp32", width=WIDTH, layers=LAYERS, **others):
        model, train = {"width": width, "layers": layers}, {"batch_size": rows, "steps": 2}
        return make_spec(shape("Wide"), precision, preset, model=model, train=train, **others)

    return spec


@pytest.mark.parametrize(
    ("precision", "preset", "copies"),
    [
        ("fp32", "none", (1, 1, 2)),
        ("bf16-master", "none", (0.5, 1.5, 3)),
        ("fp32", "ddp", (1, 2, 2)),
        ("fp32", "fsdp", (0.5, 0.5, 1)),
        ("fp32", "fsdp-offload", (0, 0, 0)),
        ("fp32", "fairscale-oss", (1, 0.5, 1)),
    ],
)
def test_weights_gradients_and_adams_state_take_what_arithmetic_says(
    precision, preset, copies, wide, run_on_ranks
):
    memory = run_on_ranks(wide(preset, 2, precision)).memory
    parts = (memory.parameter_bytes, memory.gradient_bytes, memory.optimizer_bytes)
    assert parts == tuple(count * WEIGHT_BYTES for count in copies)


def test_checkpointing_keeps_one_tensor_a_block_and_offloading_none(wide, run_on_ranks):
    rows = 2048
    presets = ("none", "checkpoint", "offload", "fairscale-offload")
    memory = {preset: run_on_ranks(wide(preset, rows)).memory for preset in presets}
    kept = [memory[preset].activation_bytes / (4 * rows * WIDTH) for preset in presets]
    assert kept == pytest.approx([3 * LAYERS, LAYERS, 1, 1], abs=0.01)
    assert memory["checkpoint"].peak_bytes < 0.6 * memory["none"].peak_bytes


def test_sharding_a_parameter_heavy_model_saves_what_its_settings_allow(wide, run_on_ranks):
    def peak(preset, **keys):
        return run_on_ranks(wide(preset, 2, wrap=keys)).memory.peak_bytes

    assert peak("fsdp") < 0.7 * peak("ddp")
    for preset in ("fsdp", "fairscale-fsdp"):
        gathered = run_on_ranks(wide(preset, 2, wrap={"reshard_after_forward": False})).memory
        assert gathered.activation_bytes > WEIGHT_BYTES
    assert run_on_ranks(wide("fairscale-fsdp", 2)).memory.activation_bytes < WEIGHT_BYTES / 10


@pytest.mark.parametrize(
    ("recipe", "precision", "preset"),
    [
        ("seq2seq", "fp16-master", "none"),
        ("wav2vec2", "bf16-mixed", "checkpoint"),
        ("clip", "fp32", "ddp"),
        ("Lopsided", "fp32", "fsdp"),
        ("Tied", "bf16-master", "fairscale-fsdp-checkpoint"),
        ("Groups", "fp16-mixed", "fairscale-oss"),
        ("Factored", "fp32", "offload"),
    ],
)
def test_the_plan_is_within_5_percent_of_the_measured_peak(
    recipe, precision, preset, make_spec, shape, run_on_ranks, plan_in_process
):
    train = {"steps": 2, "batch_size": 4, "loss_scale": 64.0}
    spec = make_spec(recipe if recipe.islower() else shape(recipe), precision, preset, train=train)
    predicted = plan_in_process(spec)
    assert predicted.reason == ""
    assert predicted.memory.peak_bytes == pytest.approx(run_on_ranks(spec).memory.peak_bytes, rel=0.05)


def test_the_plan_is_for_a_step_in_which_layerdrop_drops_nothing(make_spec, shape, plan_in_process):
    memory = plan_in_process(make_spec(shape("LayerDrop"))).memory
    assert memory.gradient_bytes == memory.parameter_bytes


def test_billions_of_parameters_are_planned_on_64_ranks(wide, plan_in_process):
    memory = plan_in_process(wide("fsdp", 64, width=2**16, layers=4, world_size=64)).memory
    assert memory.parameter_bytes == 4 * 8 * 2**32 / 64  # 137 GB in all


def test_the_largest_batch_fits_and_the_next_does_not(wide, run_on_ranks, plan_in_process):
    budget = 5 * WEIGHT_BYTES + 200_000
    largest = plan_in_process(wide("ddp", 2), usable_bytes=budget + WEIGHT_BYTES).largest_batch
    peaks = [run_on_ranks(wide("ddp", rows)).memory.peak_bytes for rows in (largest, largest + 4)]
    assert peaks[0] <= budget + WEIGHT_BYTES < peaks[1]
    assert plan_in_process(wide("ddp", 2), usable_bytes=WEIGHT_BYTES).largest_batch == 0


def test_a_batch_too_large_to_trace_is_extrapolated(wide, plan_in_process):
    largest = plan_in_process(wide("none", 2), usable_bytes=10**9).largest_batch
    assert largest > 100_000
    assert 0.99e9 < plan_in_process(wide("none", largest)).memory.peak_bytes <= 1e9


@pytest.mark.parametrize("name", ["Experts", "Branching"])
def test_a_model_that_branches_on_its_activations_gets_a_reason_and_no_figure(
    name, make_spec, shape, plan_in_process
):
    predicted = plan_in_process(make_spec(shape(name)))
    assert predicted.memory is None
    assert "shapes.py:" in predicted.reason
    assert "needs the values" in predicted.reason
