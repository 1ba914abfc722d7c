"""Has torchao run without its GPU kernels. What stands for them refuses what they refuse."""

import os
import sys
from collections import Counter
from dataclasses import replace

import torch

PRODUCTS = Counter()


def require_bf16(*tensors):
    assert {tensor.dtype for tensor in tensors} == {torch.bfloat16}, "only bfloat16 inputs are supported"


def install():
    sys.path.append(os.environ["ORCHESTRATE_ORACLES"])
    from torchao.float8.float8_linear import Float8Linear, Float8LinearConfig
    from torchao.prototype.moe_training import mxfp8_linear as mx
    from torchao.prototype.moe_training.nvfp4_training.nvfp4_linear import nvfp4_mm_triton

    from_name, float8_forward, mx_product = (
        Float8LinearConfig.from_recipe_name,
        Float8Linear.forward,
        mx.mx_mm.apply,
    )

    def in_float8(layer, inputs):
        PRODUCTS["torchao"] += 1
        assert torch.is_autocast_enabled("cpu")  # it follows only a GPU's
        with torch.autocast("cpu", enabled=False):
            return float8_forward(layer, inputs.bfloat16())

    def in_mxfp8(inputs, weight, *options):
        PRODUCTS["torchao"] += 1
        require_bf16(inputs, weight)
        casts = mx.MXFP8Dim0CastKernelChoice.TORCH, mx.MXFP8Dim1CastKernelChoice.TORCH
        return mx_product(inputs, weight, *options[:4], mx.KernelPreference.EMULATED, *casts, *options[7:])

    def in_nvfp4(inputs, weight, bias, seed, signs):
        """It has no emulation, so this only keeps to its dtypes."""
        PRODUCTS["torchao"] += 1
        output = inputs.bfloat16() @ weight.bfloat16().t()
        output = output if bias is None else output + bias
        output.register_hook(require_bf16)
        return output

    Float8LinearConfig.from_recipe_name = lambda name: replace(from_name(name), emulate=True)
    Float8Linear.forward, mx.mx_mm.apply, nvfp4_mm_triton.apply = in_float8, in_mxfp8, in_nvfp4
