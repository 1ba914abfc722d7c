import math
import random

import pytest

from orchestrator.judging.curves import divergence
from orchestrator.workers.schema.records import Measurements

LENGTHS = (2, 4, 8, 12, 30, 100, 1000)
# The loss at a step, given a random generator and the share of the run that is done.
HEALTHY = {
    "noisy": lambda draw, step, done: abs(draw.gauss(1, 0.3)),
    "skewed": lambda draw, step, done: draw.lognormvariate(0, 0.7),
    "noisy and falling": lambda draw, step, done: draw.lognormvariate(-0.3 * done, 0.5),
    "around zero": lambda draw, step, done: draw.gauss(0, 0.02) if step else 0.0,
}
DIVERGING = {
    "steadily": lambda draw, step, done: (2 + 8 * done) * draw.gauss(1, 0.05),
    "ever faster": lambda draw, step, done: 1e6**done * draw.lognormvariate(0, 0.5),
    "at once": lambda draw, step, done: draw.lognormvariate(5, 0.5) if step else 2.3,
    "late": lambda draw, step, done: draw.gauss(2 - done, 0.05) if done < 0.7 else draw.gauss(9, 0.5),
    "back to chance": lambda draw, step, done: draw.gauss(4 if not step else 1 if done < 0.7 else 4.3, 0.02),
    "from zero": lambda draw, step, done: 5 * done + draw.gauss(0, 0.05) if step else 0.0,
}


def share_diverged(curve, length, runs=200):
    draw = random.Random(length)
    curves = ([curve(draw, step, step / (length - 1)) for step in range(length)] for _ in range(runs))
    return sum(divergence(Measurements(losses=losses)) is not None for losses in curves) / runs


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("name", HEALTHY)
def test_scatter_is_hardly_ever_taken_for_divergence(name, length):
    assert share_diverged(HEALTHY[name], length) <= 0.02


@pytest.mark.parametrize("length", LENGTHS[3:])
@pytest.mark.parametrize("name", DIVERGING)
def test_a_rise_beyond_the_scatter_is_divergence(name, length):
    assert share_diverged(DIVERGING[name], length, runs=50) >= 0.9


@pytest.mark.parametrize("sign", [1, -1])
def test_a_loss_that_wanders_around_zero_has_not_diverged(sign):
    short = [0.0, 0.02, -0.03, 0.01, -0.02, 0.03, -0.01, -0.02, 0.01, 0.002]
    slow = [math.sin(step / 20) for step in range(290)]
    for losses in (short, slow):
        assert divergence(Measurements(losses=[sign * loss for loss in losses])) is None


def test_a_short_noisy_rise_counts_only_if_the_first_batch_has_risen_too():
    losses = [2.3, 5.0, 4.5, 9.0, 7.0, 12.0]
    assert divergence(Measurements(losses=losses)) is None
    assert divergence(Measurements(losses=losses, first_batch_again=10.0))


def test_only_a_blow_up_counts_where_losses_work_against_each_other():
    wandering = Measurements(losses=[1.4 + step / 10 for step in range(100)])
    assert divergence(wandering) and not divergence(wandering, contested=True)
    assert divergence(Measurements(losses=[0.5 * 4.0**step for step in range(12)]), contested=True)
    assert divergence(Measurements(losses=[0.5, 1e6]), contested=True)
