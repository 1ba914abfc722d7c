"""What can be trained can be diagnosed: no rank needs much more memory than training gives it."""

import errno
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.workers.jobs.dispatch import run_job
from orchestrator.workers.runtime.paging import Pager
from orchestrator.workers.runtime.tensors import local, tensors_in
from orchestrator.workers.schema.messages import Job, SearchRequest
from orchestrator.workers.schema.spec import Spec, Train, Wrap

RECIPE = str(Path(__file__).with_name("large_model.py"))


class Tally(TorchDispatchMode):
    """The most bytes that all live storages held at once, whoever made them."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakValueDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            storage = local(tensor).untyped_storage()
            if storage.nbytes() > 4096 and storage.device.type == "cpu" and id(storage) not in self.storages:
                self.storages[id(storage)] = storage
                self.peak = max(self.peak, sum(each.nbytes() for each in self.storages.values()))
        return result


def tallied(job):
    if job.rank:  # the others hold less, as only rank 0 replays
        return run_job(job), None
    with Tally() as tally:
        return run_job(job), tally.peak


def spec_of(fault, **others):
    train = Train(steps=1, loss_scale=16.0)
    return Spec(RECIPE, "fp16-mixed", Wrap(shard="fsdp"), 4, model={"fault": fault}, train=train, **others)


@pytest.mark.slow
def test_an_overflow_and_a_silent_fault_are_located_and_cured_on_four_ranks_in_little_memory(call_on_ranks):
    loud, locating_loud = call_on_ranks(tallied, Job(spec_of("loud")))
    silent, locating_silent = call_on_ranks(tallied, Job(spec_of("silent")))
    for fault in (loud.fault, silent.gradient_checks[0].precision_fault):
        assert (fault.kind, fault.module, fault.op) == ("overflow", "layers.9", "mul")
    assert silent.gradient_checks[0].wrap_error < 1e-3
    remedy, searching = call_on_ranks(tallied, Job(spec_of("silent"), SearchRequest(0)))
    assert remedy.modules == ["layers.9"]
    assert max(locating_loud, locating_silent, searching) < 1.5 * silent.memory.peak_bytes


def with_a_full_disk(after, job):
    page_out, count = Pager._page_out, iter(range(10**9))

    def failing(pager, page):
        if next(count) >= after:
            raise OSError(errno.ENOSPC, "No space left on device")
        page_out(pager, page)

    Pager._page_out = failing
    return run_job(job)


@pytest.mark.parametrize("after", [0, 100])
def test_a_comparison_that_finds_no_room_is_skipped_with_the_reason(after, call_on_ranks):
    measured = call_on_ranks(partial(with_a_full_disk, after), Job(replace(spec_of(None), world_size=2)))
    assert (measured.status, len(measured.losses)) == ("finished", 1), measured.traceback
    assert "No space left" in measured.check("gradients").reason


def test_paged_gradients_are_those_of_plain_pytorch_and_survivors_are_whole():
    def gradients():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 2, 256, batch_first=True) for _ in range(3)))
        output = model(torch.randn(4, 32, 64))
        output.square().mean().backward()
        return [parameter.grad for parameter in model.parameters()], output.tolist()

    pager = Pager(100_000)
    with pager.paging():
        paged, values = gradients()
        assert sum(gradient.untyped_storage().nbytes() == 0 for gradient in paged) > 5
    plain, expected = gradients()
    assert all(map(torch.equal, paged, plain)) and values == expected
