"""A stand-in for a Triton kernel: it gets tensors' addresses, and writes there with no op of torch's."""

import ctypes

import numpy as np
import pytest
import torch
from torch import nn

from orchestrator.workers.jobs.dispatch import run_job
from orchestrator.workers.schema.messages import Job
from orchestrator.workers.schema.spec import Spec, Train


def launch(formula, source, target):
    def memory(tensor):
        raw = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
        return np.frombuffer(raw, np.float16 if tensor.dtype is torch.float16 else np.float32)

    with np.errstate(all="ignore"):
        values, out = memory(source), memory(target)
        out[:] = formula(values)
    return target


def ruin(values):
    return values * 6e4 * 6e4 * 0


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, x, forward, backward, in_place):
        context.backward_formula, x = backward, x.clone() if in_place else x
        return launch(forward, x, x if in_place else torch.empty(x.shape, dtype=x.dtype))

    @staticmethod
    def backward(context, gradient):
        return launch(context.backward_formula, gradient.contiguous(), torch.empty_like(gradient)), *[
            None
        ] * 3


class Fused(nn.Module):
    def __init__(self, forward=np.copy, backward=np.copy, in_place=False):
        super().__init__()
        self.how = forward, backward, in_place

    def forward(self, x):
        return Kernel.apply(x, *self.how)


class Loud(nn.Module):
    def forward(self, x):
        return x * 6e4 * 6e4 / 6e4 / 6e4


class Masked(nn.Module):
    """Fills a buffer from `empty` with a mask's -inf, which is meant."""

    def forward(self, x):
        mask = torch.empty_like(x)
        mask[:, :2], mask[:, 2:] = -torch.inf, 0
        return (x + mask).softmax(-1).to(x.dtype)


class OnlyHalf(nn.Module):
    def forward(self, x):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")


MIDDLES = {
    "only_half": lambda: [OnlyHalf()],
    "forward": lambda: [Fused(ruin)],
    "in_place": lambda: [Fused(ruin, in_place=True)],
    "backward": lambda: [Fused(backward=ruin)],
    "then_another": lambda: [Fused(ruin), Fused()],
    "passed_on": lambda: [Loud(), nn.Identity(), Fused()],
    "passed_back": lambda: [Fused(), Fused(backward=ruin)],
    "after_a_mask": lambda: [Masked(), Fused(), Loud()],
}


def build(config):
    return nn.Sequential(nn.Linear(8, 8), *MIDDLES[config.model.case](), nn.Linear(8, 1))


def batches():
    while True:
        yield torch.randn(16, 8)


def loss(model, x):
    return model(x).float().square().mean()


@pytest.mark.parametrize(
    ("case", "module", "op", "phase"),
    [
        ("forward", "1", "a custom kernel", "forward"),
        ("in_place", "1", "a custom kernel", "forward"),
        ("backward", "1", "a custom kernel", "backward"),
        ("then_another", "1", "a custom kernel", "forward"),
        ("passed_on", "1", "mul", "forward"),
        ("passed_back", "2", "a custom kernel", "backward"),
        ("after_a_mask", "3", "mul", "forward"),
    ],
)
def test_a_kernel_is_blamed_for_what_it_made_and_not_for_what_it_passed_on(case, module, op, phase):
    measured = run_job(Job(Spec(__file__, "fp16-true", model={"case": case}, train=Train(steps=1))))
    fault = measured.fault
    assert (fault.module, fault.op, fault.phase) == (module, op, phase), fault
    assert fault.source.startswith("test_foreign_kernels.py:") and measured.fp32_same_step


def test_an_fp32_twin_that_a_kernel_refuses_says_the_way_out():
    measured = run_job(Job(Spec(__file__, "fp32", model={"case": "only_half"}, train=Train(steps=1))))
    assert measured.status == "error" and "a kernel that takes fp32" in measured.reason
