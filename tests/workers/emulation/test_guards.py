"""A model that already protects itself on a GPU must be protected here too, and nothing may stay behind."""

import pytest
import torch
from torch import nn

from orchestrator.workers.emulation import emulate_cuda

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@torch.autocast("cuda", enabled=False)
def decorated_before_any_emulation(values):
    return values @ values


def square():
    return torch.ones(4, 4) @ torch.ones(4, 4)


@pytest.mark.parametrize(
    "guard",
    [
        lambda: torch.autocast("cuda", enabled=False),
        lambda: torch.amp.autocast(device_type="cuda", enabled=False),
        lambda: torch.autocast(torch.ones(1).device.type, enabled=False),
        lambda: torch.cuda.amp.autocast(enabled=False),
    ],
)
def test_a_guard_switches_autocast_off_for_its_block_alone(gpu, half, guard):
    with torch.autocast("cuda", half):
        with guard():
            assert square().dtype is torch.float32
        assert square().dtype is half


def test_a_guard_made_at_import_works(gpu, half):
    with torch.autocast("cuda", half):
        assert decorated_before_any_emulation(torch.ones(4, 4)).dtype is torch.float32


def test_autocast_to_fp32_widens_16_bit_inputs(gpu, half):
    with torch.autocast("cuda", half), torch.autocast("cuda", torch.float32):
        assert nn.Linear(4, 4)(torch.ones(4, dtype=half)).dtype is torch.float32


def test_autocast_means_fp16_unless_told(gpu):
    with torch.autocast("cuda"):
        assert square().dtype is torch.float16


def test_a_model_that_asks_is_told_about_autocast(gpu, half):
    def answers():
        return {torch.is_autocast_enabled(), torch.is_autocast_enabled("cuda")}

    assert answers() == {False}
    with torch.autocast("cuda", half):
        assert answers() == {True}
        assert torch.get_autocast_dtype("cuda") is torch.get_autocast_gpu_dtype() is half


@pytest.mark.parametrize("cast_inputs", [torch.float32, None])
def test_custom_fwd_and_bwd_choose_the_dtype_of_both_passes(gpu, half, cast_inputs):
    seen = []

    class Watched(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=cast_inputs)
        def forward(ctx, values):
            seen.extend([values.dtype, (values @ values).dtype])
            return values.float() * 2

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, gradient):
            seen.append((gradient @ gradient).dtype)
            return gradient * 2

    with torch.autocast("cuda", half):
        output = Watched.apply(torch.ones(4, 4, dtype=half, requires_grad=True))
    output.sum().backward()
    assert seen == [cast_inputs or half] * 3


def test_the_kernels_are_not_compiled_as_part_of_a_model():
    graphs = []
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).bfloat16()
    compiled = torch.compile(model.forward, backend=lambda graph, _: graphs.append(graph) or graph)
    with emulate_cuda():
        assert compiled(torch.ones(2, 4).bfloat16()).dtype is torch.bfloat16
    assert not any("float" in graph.code for graph in graphs)


def test_everything_is_undone_on_exit_even_after_an_error():
    def state():
        keys = ("AutocastCPU", "AutogradCPU", "CPU")
        tables = [torch._C._dispatch_dump(f"aten::{op}") for op in ("mm", "softmax.int", "dropout", "cat")]
        with torch.autocast("cpu"):
            softmax = torch.ones(2, dtype=torch.bfloat16).softmax(0).dtype
        return (
            [sorted(torch._C._dispatch_get_registrations_for_dispatch_key(key)) for key in keys],
            (tables, softmax, torch.get_autocast_dtype("cpu"), torch.backends.mkldnn.enabled),
            (torch.autocast.__init__, torch.is_autocast_enabled, torch.amp.autocast_mode._cast),
        )

    before = state()
    with pytest.raises(KeyError), emulate_cuda():
        assert state() != before
        raise KeyError
    assert state() == before
