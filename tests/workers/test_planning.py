"""Memory as it is measured, against closed forms, and as it is predicted, against the measurement."""

import json
from dataclasses import replace

import pytest

from orchestrator.workers.schema.spec import Train, Wrap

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


def flops(phase):
    return sum(product.flops * product.count for product in phase.products)


@pytest.mark.parametrize(
    ("preset", "keys", "accumulate", "products_again"),
    [
        ("none", {}, 2, 0),
        ("selective", {}, 1, 0),
        ("none", {"checkpoint": 3}, 1, 3),
        ("fsdp-checkpoint", {}, 2, LAYERS),
    ],
)
def test_one_traced_block_stands_for_all_that_are_like_it(
    preset, keys, accumulate, products_again, make_spec, shape, run_on_ranks, plan_in_process
):
    model, train = (
        {"width": WIDTH, "layers": LAYERS},
        {"batch_size": 512, "steps": 2, "accumulate": accumulate},
    )
    spec = make_spec(shape("Wide"), "bf16-mixed", preset, model=model, train=train, wrap=keys)
    predicted, measured = plan_in_process(spec), run_on_ranks(spec)
    assert measured.status == "finished", measured.reason
    assert vars(predicted.memory) == pytest.approx(vars(measured.memory), rel=0.05)
    work, product = predicted.workload, 2 * 512 // (spec.world_size * accumulate) * WIDTH**2
    assert (work.micro_batches, flops(work.forward)) == (accumulate, 2 * LAYERS * product)
    # The batch needs no gradient, and recomputation stops before a block's last product.
    assert flops(work.backward) == (4 * LAYERS - 1 + products_again) * product


def test_fsdp_gathers_each_block_for_both_passes_and_scatters_its_gradient_once(wide, plan_in_process):
    work = plan_in_process(wide("fsdp", 4, world_size=4)).workload

    def moved(phase, kind):
        return sum(
            each.size * each.count for each in phase.collectives if (each.kind, each.ranks) == (kind, 4)
        )

    assert moved(work.forward, "all_gather") == moved(work.backward, "all_gather") == WEIGHT_BYTES
    assert moved(work.backward, "reduce_scatter") == WEIGHT_BYTES


def test_selective_checkpointing_changes_no_loss(wide, run_on_ranks, faithful):
    plain, selective = (run_on_ranks(wide(preset, 2048)) for preset in ("none", "selective"))
    assert faithful(selective).losses == plain.losses


def test_the_fused_optimizer_needs_no_copy_of_the_weights(make_spec, shape, plan_in_process):
    def peak(optimizer):
        model, train = {"width": WIDTH, "layers": LAYERS}, {"batch_size": 1, "optimizer": optimizer}
        return plan_in_process(make_spec(shape("Wide"), model=model, train=train)).memory.peak_bytes

    assert [peak("adamw") / WEIGHT_BYTES, peak("adamw-fused") / WEIGHT_BYTES] == pytest.approx(
        [5, 4], abs=0.05
    )


@pytest.fixture
def from_config(tmp_path, make_spec):
    def spec(precision, length, **config):
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 1000}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
        (tmp_path / "config.json").write_text(json.dumps(sizes | config))
        return make_spec(
            f"hf:{tmp_path}", precision, data={"length": length}, train={"batch_size": 2, "steps": 1}
        )

    return spec


def test_experts_multiply_each_token_as_often_as_it_is_routed(from_config, plan_in_process):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    kind = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    predicted = plan_in_process(from_config("bf16-mixed", 128, **kind, **experts))
    assert "routed evenly" in predicted.assumptions[0]
    of_experts = [p.flops * p.count for p in predicted.workload.forward.products if p.kind == "experts"]
    assert sum(of_experts) == 4 * 2 * (2 * 128 * 2) * 3 * 64 * 32
    assert predicted.logit_bytes == 3 * 4 * 2 * 128 * 1000  # log-probabilities, and two fp32 gradients


def test_eight_stacked_experts_are_shared_out_over_64_ranks_and_48_are_told_why_not(
    from_config, plan_in_process
):
    mixtral = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 8}
    mixtral |= {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 32000}
    mixtral |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    spec = from_config("bf16-mixed", 1024, **mixtral)
    wrap = Wrap(shard="fsdp", param_dtype="compute", checkpoint=1)
    on_64, on_48 = (
        plan_in_process(replace(spec, wrap=wrap, world_size=ranks, train=Train(steps=1, batch_size=ranks)))
        for ranks in (64, 48)
    )
    assert on_64.memory.parameter_bytes == pytest.approx(4 * 46.7e9 / 64, rel=0.001)
    assert on_64.memory.peak_bytes < 40e9
    assert "divide no dimension" not in str(on_64.assumptions)
    assert "48 ranks divide no dimension of model.layers.0.mlp.experts" in on_48.assumptions[-1]


@pytest.mark.parametrize(
    ("preset", "train"),
    [("fsdp", {}), ("fsdp", {"accumulate": 2, "optimizer": "adamw-fused"}), ("fsdp-offload", {})],
)
def test_the_plan_holds_under_fsdp_where_weights_outweigh_activations_and_the_input_has_no_gradient(
    preset, train, make_spec, shape, run_on_ranks, plan_in_process
):
    model, train = {"width": WIDTH, "layers": LAYERS}, {"batch_size": 32, "steps": 1} | train
    spec = make_spec(shape("Wide"), "fp32", preset, model=model, train=train)
    measured = run_on_ranks(spec).memory
    assert plan_in_process(spec).memory.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.01)


LOOP_OVER_EXPERTS = """
import torch
from torch import nn

class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 4), nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            token, place = torch.where(chosen == number)
            total.index_add_(0, token, expert(x[token]) * shares[token, place, None])
        return total

build = Mixture
def batches(): yield torch.randn(64, 16)
def loss(model, batch): return model(batch).square().mean()
"""


def test_experts_in_a_loop_are_planned_by_even_routing(make_spec, tmp_path, plan_in_process):
    (tmp_path / "mixture.py").write_text(LOOP_OVER_EXPERTS)
    predicted = plan_in_process(make_spec(str(tmp_path / "mixture.py")))
    assert predicted.reason == ""
    rows = {p.module: p.rows for p in predicted.workload.forward.products}
    assert (rows["router"], rows["experts.0"], rows["experts.3"]) == (64, 32, 32)
    assert "routed evenly" in predicted.assumptions[0], predicted.reason
    assert predicted.memory.gradient_bytes == predicted.memory.parameter_bytes


def test_grouped_heads_in_fp32_keep_their_scores_as_cuda_does_not_fuse_them(from_config, plan_in_process):
    predicted = plan_in_process(
        from_config("fp32", 2048, model_type="llama", architectures=["LlamaForCausalLM"])
    )
    assert "fuses no attention" in predicted.assumptions[0]
    assert predicted.memory.activation_bytes > 4 * 2 * 4 * 2048**2 * 4
