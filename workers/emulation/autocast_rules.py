"""CUDA's autocast rules, in place of the CPU's. Tests hold each one against torch's own CUDA rule."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .registration import overload, replace

_KEY = "AutocastCPU"
_BELOW_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)

# Where both devices have the same rule the CPU's own kernel stays, as it is faster.
HALF_OPS = """_convolution convolution addmv addr einsum mv chain_matmul linalg_multi_dot
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell""".split()  # noqa: SIM905
# CUDA has its rule on cuDNN's kernel for these, which a CPU never reaches. It casts to fp16 under bf16 too.
RECURRENT_OPS = [
    f"{op}.{form}" for op in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
]
FP32_OPS = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm
    frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity dist pdist renorm logsumexp
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa""".split()  # noqa: SIM905
FP32_UNLESS_ASKED_OPS = """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum sum sum.dim_IntList
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord""".split()  # noqa: SIM905
NORM_OPS = ["norm.Scalar", "norm.ScalarOpt_dim"]
WIDEST_OPS = """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot
    scatter_add""".split()  # noqa: SIM905


def _eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float16, torch.bfloat16)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _eligible(value) else value


def _casting(op: Any, choose: Callable[[tuple[Any, ...]], torch.dtype]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_BELOW_AUTOCAST):
            dtype = choose(args)
            return op(*[_cast(value, dtype) for value in args], **kwargs)

    return kernel


def _widest(args: tuple[Any, ...]) -> torch.dtype:
    # A scalar tensor is usually on the host beside a GPU, where the rule does not look at it.
    wide = any(_eligible(value) and value.dtype is torch.float32 and value.dim() for value in args)
    half = any(_eligible(value) and value.dtype is not torch.float32 for value in args)
    return torch.get_autocast_dtype("cpu") if half and not wide else torch.float32


def _fp32_unless_asked(op: Any) -> Callable[..., Any]:
    position = [argument.name for argument in op._schema.arguments].index("dtype")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_BELOW_AUTOCAST):
            if _eligible(args[0]) and len(args) <= position and kwargs.get("dtype") is None:
                kwargs["dtype"] = torch.float32
            return op(*args, **kwargs)

    return kernel


def _refuse_binary_cross_entropy(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, so CUDA refuses them. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )


@cache
def ops_with_a_rule(key: str) -> frozenset[str]:
    return frozenset(
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)
        if name.startswith("aten::")
    )


def register(library: torch.library.Library) -> None:
    on_cuda = ops_with_a_rule("AutocastCUDA")
    for name in ops_with_a_rule(_KEY) - on_cuda - {"trace"}:
        replace(library, name, torch.library.fallthrough_kernel, _KEY)
    rules: dict[str, Callable[..., Any]] = {"binary_cross_entropy": _refuse_binary_cross_entropy}
    for names, choose in (
        (HALF_OPS, lambda args: torch.get_autocast_dtype("cpu")),
        (RECURRENT_OPS, lambda args: torch.float16),
        (FP32_OPS + NORM_OPS, lambda args: torch.float32),
        (WIDEST_OPS, _widest),
    ):
        rules |= {name: _casting(overload(name), choose) for name in names}
    # CUDA computes a trace with sum, whose rule then applies.
    replace(library, "trace", _casting(overload("trace"), lambda args: torch.float32), _KEY)
    rules |= {name: _fp32_unless_asked(overload(name)) for name in FP32_UNLESS_ASKED_OPS}
    for name, kernel in rules.items():
        if name in on_cuda or name in RECURRENT_OPS:  # the lists differ between versions of torch
            replace(library, name, kernel, _KEY)
