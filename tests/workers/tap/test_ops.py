import sys

import pytest
import torch

from orchestrator.workers.tap.ops import is_observing, keep_underneath, seeing_calls, seeing_ops

ONE = torch.ones(1)


def noting(seen, label=None):
    def handler(func, args, kwargs):
        seen.append(label or func.__name__)
        return func(*args, **kwargs)

    return handler


@pytest.mark.parametrize("seeing", [seeing_calls, seeing_ops])
def test_an_observer_gives_its_handlers_result_each_time_it_is_entered(seeing):
    observer = seeing(lambda func, args, kwargs: func(*args, **kwargs) * 10)
    for _ in range(2):
        with observer:
            inside = ONE + ONE
        assert (inside.item(), (ONE + ONE).item()) == (20, 2)


def test_ops_are_seen_in_the_backward_pass():
    seen, loss = [], torch.ones((), requires_grad=True).sin()
    with seeing_ops(noting(seen)):
        loss.backward()
    assert "cos.default" in seen


def test_an_observer_kept_underneath_outlasts_a_mode_that_was_open():
    seen = []
    ours = seeing_calls(noting(seen, "ours"))
    with seeing_calls(noting(seen, "theirs")):
        keep_underneath(ours, True)
        ONE.neg()
    ONE.neg()
    keep_underneath(ours, False)
    ONE.neg()
    assert seen == ["theirs", "ours", "ours"]


def test_a_walk_up_the_stack_passes_over_other_observers():
    callers = []

    def find_caller(func, args, kwargs):
        frame = sys._getframe()
        while is_observing(frame):
            frame = frame.f_back
        callers.append(frame)
        return func(*args, **kwargs)

    with seeing_calls(find_caller), seeing_calls(noting([])):
        ONE.neg()
    assert callers == [sys._getframe()]
