import random
from pathlib import Path

import pytest
import torch

from orchestrator.judging import products
from orchestrator.judging.verdicts import judge
from orchestrator.workers.jobs.dispatch import run_job
from orchestrator.workers.precision.quantised.products import linear, observed
from orchestrator.workers.probes.quantised import check
from orchestrator.workers.schema.messages import Job
from orchestrator.workers.schema.quantisations import QUANTISATIONS

RECIPE = Path(__file__).with_name("planted.py")
EVERY_MODE = ("fp8-tensorwise", "fp8-rowwise", "mxfp8", "nvfp4")
# The modes whose scaling each kind of outlier defeats.
KINDS = {"token": EVERY_MODE, "channel": EVERY_MODE, "output channel": EVERY_MODE}


@pytest.mark.slow
def test_planted_outliers_are_found_and_named_and_the_same_models_without_them_pass(make_spec):
    missed = []
    for seed in range(100):
        draw = random.Random(seed)
        kind, depth = draw.choice(list(KINDS)), draw.randint(2, 3)
        mode, at, index = draw.choice(KINDS[kind]), draw.randrange(depth), draw.randrange(8)
        model = {"width": draw.choice([32, 64, 96]), "depth": depth, "at": at, "kind": kind, "index": index}
        planted, healthy = (
            make_spec(RECIPE, mode, model=model | {"size": size}, seed=seed, train={"steps": 1})
            for size in (10 ** draw.uniform(6, 8), 1.0)
        )
        fault = judge(planted, run_job(Job(planted))).fault
        place = f"{kind.removeprefix('output ')} {index}"
        if not (fault and fault.module == f"blocks.{at}.up" and place in fault.message):
            missed.append((mode, model, fault))
        unplanted = run_job(Job(healthy))
        assert unplanted.quantised.checks and not products.wrong(mode, unplanted), (mode, model)
    print(f"Found {100 - len(missed)} of 100", *missed, sep="\n")
    assert len(missed) <= 5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", EVERY_MODE[:3])
def test_an_outlier_of_a_thousand_does_no_harm_in_8_bits(mode, kind, make_spec):
    spec = make_spec(RECIPE, mode, model={"kind": kind, "size": 1000.0}, train={"steps": 1})
    assert 0.02 < products.figures(run_job(Job(spec)))["product_error"] < 0.15


def test_a_gradient_whose_terms_cancel_raises_no_alarm():
    torch.manual_seed(0)
    alike, noise, seen = 20 + torch.randn(64, 32), torch.randn(64, 32), []
    gradient, weight = noise - noise.mean(0), torch.randn(32, 32, requires_grad=True)
    with observed(seen.append):
        linear(alike, weight, None, "fp8-tensorwise", "layer", [64]).backward(gradient)
    exact = gradient.t() @ alike
    assert (weight.grad - exact).norm() > 0.5 * exact.norm()
    assert check(seen[-1], QUANTISATIONS["fp8-tensorwise"], 0).error < 0.1
