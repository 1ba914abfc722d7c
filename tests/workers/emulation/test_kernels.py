import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("ignore:ComplexHalf")]

PRODUCTS = {
    "mm": (torch.mm, (16, 300), (300, 16)),
    "addmm": (torch.addmm, (16,), (16, 300), (300, 16)),
    "large linear": (F.linear, (256, 300), (256, 300), (256,)),
    "bmm": (torch.bmm, (2, 16, 300), (2, 300, 16)),
    "baddbmm": (torch.baddbmm, (2, 16, 16), (2, 16, 300), (2, 300, 16)),
    "mv": (torch.mv, (200, 300), (300,)),
    "conv1d": (F.conv1d, (2, 32, 24), (8, 32, 9)),
    "conv2d": (F.conv2d, (2, 32, 8, 8), (8, 32, 3, 3)),
    "conv_transpose1d": (F.conv_transpose1d, (2, 32, 24), (32, 8, 9)),
}
NORMS = {
    "layer": lambda: nn.LayerNorm(64),
    "group": lambda: nn.GroupNorm(2, 8),
    "batch": lambda: nn.BatchNorm1d(8),
}


def distance(actual, exact):
    return float((actual.detach().double() - exact.detach()).norm() / exact.detach().norm())


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_and_its_gradients_are_the_exact_ones_rounded_once(name, half):
    op, *shapes = PRODUCTS[name]
    inputs = [torch.randn(shape).to(half).requires_grad_() for shape in shapes]
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    output, exact = op(*inputs), op(*wide)
    upstream = torch.randn_like(output)
    actual = [output, *torch.autograd.grad(output, inputs, upstream)]
    expected = [exact, *torch.autograd.grad(exact, wide, upstream.double())]
    for found, wanted in zip(actual, expected, strict=True):
        assert found.dtype is half
        assert distance(found, wanted) < torch.finfo(half).eps
        if found.is_cpu:  # for some shapes cuBLAS splits a sum, and rounds each part
            assert (found == wanted.to(half)).float().mean() > 0.98


def test_a_sum_may_pass_the_limit_of_fp16_on_its_way_but_not_at_its_end():
    row = torch.tensor([[200.0, 200.0, -200.0]], dtype=torch.float16)
    assert (row @ torch.full((3, 1), 200.0, dtype=torch.float16)).item() == 40000
    assert (row @ row.T).item() == torch.inf


def test_a_product_of_two_dtypes_raises(half):
    with pytest.raises(RuntimeError, match="same dtype"):
        torch.ones(2, 2, dtype=half) @ torch.ones(2, 2)


def test_cross_entropy_sums_its_tokens_in_fp32(half):
    loss = F.cross_entropy(torch.zeros(30000, 100, dtype=half), torch.zeros(30000, dtype=torch.long))
    assert loss == torch.tensor(100.0).log().to(half)


def test_log_softmax_takes_more_classes_than_fp16_can_count():
    found = torch.zeros(1, 100000, dtype=torch.float16).log_softmax(-1)
    assert found[0, 0] == -torch.tensor(1e5).log().half()


def test_clamp_takes_a_bound_that_does_not_fit_fp16():
    values = torch.tensor([-60000.0, 1.0], dtype=torch.float16)
    assert values.clamp(-1e9, 1e9).tolist() == values.clone().clamp_min_(-1e9).tolist() == [-60000, 1]
    assert values.clamp(max=0).tolist() == [-60000, 0]


@pytest.mark.parametrize(
    "mask",
    [
        lambda x: x.masked_fill(x > 0, -1e9),
        lambda x: torch.where(x > 0, x, -1e9),
        lambda x: torch.full((), -1e9, dtype=x.dtype),
    ],
    ids=["masked_fill", "where", "full"],
)
def test_a_mask_constant_must_fit_the_format(mask):
    assert mask(torch.tensor([-1.0, 1.0], dtype=torch.bfloat16)).min() < -9e8
    with pytest.raises(RuntimeError, match="without overflow"):
        mask(torch.tensor([-1.0, 1.0], dtype=torch.float16))


def test_minus_infinity_is_a_constant_that_fits():
    values = torch.tensor([-1.0, 1.0], dtype=torch.float16)
    assert torch.where(values > 0, values, -torch.inf).tolist() == [-torch.inf, 1]


def test_running_sums_stop_where_one_more_is_lost_to_rounding(half):
    ones, last_counted = torch.ones(3000, 2, dtype=half), 2 / torch.finfo(half).eps
    assert ones.cumsum(0)[-1].tolist() == [last_counted] * 2
    scattered = ones.new_zeros(1, 2).scatter_add(0, torch.zeros(3000, 2, dtype=torch.long), ones)
    assert scattered.tolist() == [[last_counted] * 2]
    assert ones.T.contiguous().cumsum(1)[0, -1] > 2900


def test_short_running_sums_are_exact(half):
    values, index = torch.randint(5, (3, 4, 5)).float(), torch.randint(3, (2, 4, 3))
    for op in (lambda x: x.cumsum(1), lambda x: x.cumsum(-3), lambda x: x.scatter_add(-1, index, x)):
        assert torch.equal(op(values.to(half)).float(), op(values))


@pytest.mark.parametrize("op", [torch.angle, torch.histc, lambda x: torch.igamma(x, x)])
def test_an_op_with_no_16_bit_kernel_on_cuda_raises(op, half):
    assert op(torch.ones(4)).isfinite().all()
    with pytest.raises(RuntimeError, match=r"not implemented|not supported"):
        op(torch.ones(4, dtype=half))


@pytest.mark.parametrize("name", ["layer", "batch"])
def test_a_norm_keeps_its_statistics_in_fp32(name, half):
    norm, exact = NORMS[name]().to(half), NORMS[name]().double()
    values = (torch.randn(4, 8, 64) + 50).to(half).requires_grad_()
    wide, upstream = values.detach().double().requires_grad_(), torch.randn_like(values)
    norm(values).backward(upstream)
    exact(wide).backward(upstream.double())
    pairs = [(values.grad, wide.grad), (norm.weight.grad, exact.weight.grad)]
    if name == "batch":
        pairs.append((norm.running_mean, exact.running_mean))
    for found, wanted in pairs:
        assert found.dtype is half
        assert distance(found, wanted) < torch.finfo(half).eps


@pytest.mark.parametrize("name", NORMS)
def test_only_batch_norm_takes_fp32_weights_with_16_bit_values(name, half):
    norm, values = NORMS[name](), torch.randn(4, 8, 64, dtype=half)
    if name == "batch":
        assert norm(values).dtype is half
    else:
        with pytest.raises(RuntimeError, match="expected scalar type"):
            norm(values)


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_one_seed_draws_the_same_numbers_in_every_dtype(draw, half):
    torch.manual_seed(1)
    wide = draw(64)
    torch.manual_seed(1)
    assert torch.equal(draw(64, dtype=half), wide.to(half))


def test_uniform_numbers_never_round_up_to_one():
    assert torch.rand(10000, dtype=torch.bfloat16).max() < 1


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_runs_in_fp16_under_any_autocast(layer, half):
    model, values = layer(8, 8), torch.randn(5, 2, 8)
    with torch.autocast("cuda", half):
        output = model(values)[0]
    output.sum().backward()
    assert output.dtype is torch.float16
    assert distance(output, model(values)[0].double()) < 0.005
    assert model.weight_ih_l0.grad.any()


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_an_lstm_with_16_bit_weights_stays_in_their_dtype(half):
    model, values = nn.LSTM(8, 8), torch.randn(5, 2, 8)
    exact = model(values)[0].double()
    output = model.to(half)(values.to(half))[0]
    assert output.dtype is half
    assert distance(output, exact) < 3 * torch.finfo(half).eps


def test_an_fp16_fft_exists_for_powers_of_two_alone():
    signal = torch.randn(2, 64).half()
    spectrum = torch.fft.rfft(signal)
    assert spectrum.dtype is torch.complex32
    exact = torch.view_as_real(torch.fft.rfft(signal.double()))
    assert distance(torch.view_as_real(spectrum), exact) < 0.003
    assert distance(torch.fft.irfft(spectrum), signal.double()) < 0.003
    with pytest.raises(RuntimeError, match="powers of two"):
        torch.fft.rfft(signal[:, :48])


def test_there_is_no_bf16_fft_even_under_autocast():
    with torch.autocast("cuda", torch.bfloat16), pytest.raises(RuntimeError, match="BFloat16"):
        torch.fft.rfft(torch.randn(64, dtype=torch.bfloat16))


def test_an_fp32_window_makes_an_stft_of_any_size_fp32(half):
    spectrum = torch.stft(torch.randn(1000).to(half), 400, window=torch.hann_window(400), return_complex=True)
    assert spectrum.dtype is torch.complex64
