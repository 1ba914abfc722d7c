import textwrap

import pytest

from orchestrator.judging.margins import warnings_for
from orchestrator.judging.metrics import summarise
from orchestrator.workers.diagnosis import exceptions
from orchestrator.workers.schema.spec import Spec, Train

RECIPE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(8, 16), Middle(), nn.Linear(16, 1)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))

def build():
    return Net()

def batches():
    while True:
        yield torch.randn(64, 8)

def validation():
    return [torch.ones(2, 8)]

def loss(model, x):
    return (model(x).float() - x[:, :1].float()).square().mean()
"""


@pytest.fixture
def recipe(tmp_path):
    def written(text):
        path = tmp_path / "model.py"
        path.write_text(RECIPE + textwrap.dedent(text))
        return str(path)

    return written


@pytest.mark.parametrize("growth", ["200 * step", "1.09**step", "2 * step**2"])
def test_the_step_of_overflow_is_predicted_from_the_first_half_of_the_run(recipe, train_and_judge, growth):
    path = recipe(f"""
        class Grower(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("step", torch.zeros(()))

            def forward(self, x):
                self.step += 1
                step = self.step.item()
                return x * (1 + {growth})

        def Middle():
            return nn.Sequential(Grower(), nn.LayerNorm(16))
        """)
    whole, _ = train_and_judge(Spec(path, "fp16-mixed", train=Train(steps=250, lr=1e-4)))
    assert (whole.fault.kind, whole.fault.module) == ("overflow", "middle.0")
    spec = Spec(path, "fp16-mixed", train=Train(steps=whole.fault.step // 2, lr=1e-4))
    judgement, measured = train_and_judge(spec)
    metrics = summarise(spec, measured, judgement.gap)
    print(growth, whole.fault.step, metrics["overflow_step"])
    assert judgement.verdict == "stable" and metrics["overflow_module"] == "middle.0"
    assert metrics["overflow_step"] == pytest.approx(whole.fault.step, rel=0.25)
    assert any(
        f"step {metrics['overflow_step']}" in text for text in warnings_for(measured, judgement, metrics)
    )


@pytest.mark.parametrize("when", ["True", "not self.training"])
def test_a_dtype_mismatch_in_validation_is_a_finding(recipe, train_and_judge, when):
    path = recipe(f"""
        class Middle(nn.Linear):
            def __init__(self):
                super().__init__(16, 16)

            def forward(self, x):
                return super().forward(x.float() if {when} else x)
        """)
    judgement, _ = train_and_judge(Spec(path, "bf16-true", train=Train(steps=4, validate_every=2)))
    assert (judgement.verdict, judgement.fault.kind, judgement.fault.module) == (
        "broken",
        "dtype_mismatch",
        "middle",
    )


def test_gradients_that_fp16_flushes_to_zero_are_found_though_nothing_is_nan(recipe, train_and_judge):
    path = recipe("""
        Middle = nn.Tanh

        def loss(model, x):
            return (model(x).float() - x[:, :1].float()).square().mean() * 1e-7

        def optimizer(params):
            return torch.optim.Adam(params, 1e-2, eps=1e-15)
        """)
    judgement, _ = train_and_judge(Spec(path, "fp16-mixed", train=Train(steps=10, loss_scale=1.0)))
    assert judgement.verdict in ("broken", "degraded")
    assert (judgement.fault.kind, judgement.fault.phase) == ("underflow", "backward")
    assert (
        train_and_judge(Spec(path, "fp16-mixed", train=Train(steps=10, loss_scale=2.0**30)))[0].verdict
        == "stable"
    )


def test_a_sum_that_bf16_rounds_together_is_drift(recipe, train_and_judge):
    path = recipe("""
        class Middle(nn.Module):
            def forward(self, x):
                return (x + 1000) - 1000
        """)
    judgement, _ = train_and_judge(Spec(path, "bf16-mixed", train=Train(steps=4)))
    assert judgement.verdict in ("broken", "degraded")
    assert (judgement.fault.kind, judgement.fault.module) == ("drift", "middle")


def test_a_rate_at_which_fp32_diverges_is_not_blamed_on_precision(recipe, train_and_judge):
    path = recipe("""
        Middle = nn.Identity

        def optimizer(params):
            return torch.optim.SGD(params, 3.0)
        """)
    assert train_and_judge(Spec(path, "fp16-mixed"))[0].verdict == "inconclusive"


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "CUDA error: out of memory",
    ],
)
def test_a_cuda_librarys_failure_to_allocate_is_a_lack_of_memory(message):
    assert exceptions.kind_of(RuntimeError(message)) == "out_of_memory"
