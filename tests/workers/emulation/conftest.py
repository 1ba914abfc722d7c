import pytest
import torch

from orchestrator.workers.emulation import emulate_cuda


@pytest.fixture(params=["emulated", *["cuda"] * torch.cuda.is_available()])
def gpu(request):
    """Makes new tensors on an emulated GPU, and on a real one if any, which checks the test itself."""
    torch.manual_seed(0)
    if request.param == "cuda":
        torch.set_default_device("cuda")
        yield
        torch.set_default_device(None)
    else:
        with emulate_cuda():
            yield


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def half(request):
    return request.param
