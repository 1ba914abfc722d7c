"""What a short trial says of the long run, beside what the long run does."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.judging.metrics import summarise
from orchestrator.judging.outlooks import outlook_of
from orchestrator.workers.schema.spec import Spec, Train

MODELS = Path(__file__).with_name("quiet_models.py")


@pytest.fixture
def foresee(train_and_judge):
    def run(name, precision="bf16-true", **train):
        spec = Spec(f"{MODELS}:{name}", precision, train=Train(**{"steps": 10} | train))
        judgement, measured = train_and_judge(spec)
        assert judgement.verdict == "stable", judgement
        return spec, outlook_of(spec, measured, summarise(spec, measured, judgement.gap))

    return run


def at_length(spec):
    return replace(spec, train=replace(spec.train, steps=600, schedule="cosine"))


def test_updates_that_will_round_away_are_foreseen_and_the_long_run_says_when_and_why(
    foresee, train_and_judge
):
    spec, outlook = foresee("Recipe", lr=7e-4)
    assert outlook.kind == "stalled" and "too small" in outlook.message
    judgement, measured = train_and_judge(at_length(spec))
    fault = judgement.fault
    assert (judgement.verdict, fault.kind, fault.step) == ("degraded", "stalled", judgement.parted_at)
    assert 10 < fault.step < 300 and f"at step {fault.step}" in judgement.reason
    assert summarise(spec, measured, None)["lost_update_share"] > 3 * measured.update_checks[0].lost


@pytest.mark.parametrize(
    ("name", "precision", "train"),
    [
        pytest.param("Recipe", "bf16-master", {"lr": 7e-4}, marks=pytest.mark.slow),
        ("Recipe", "bf16-true", {"lr": 7e-4, "optimizer": "adamw-kahan"}),
        pytest.param(
            "Recipe", "bf16-true", {"lr": 7e-4, "optimizer": "adamw-stochastic"}, marks=pytest.mark.slow
        ),
        ("OwnKahan", "bf16-true", {}),
        ("SmallWeights", "bf16-true", {}),
    ],
)
def test_a_set_up_with_no_outlook_holds(foresee, train_and_judge, name, precision, train):
    spec, outlook = foresee(name, precision, **train)
    assert outlook is None
    assert train_and_judge(at_length(spec))[0].verdict == "stable"


@pytest.mark.parametrize(("name", "words"), [("SlowMoment", "exp_avg_sq"), ("SmallDecay", "Weight decay")])
def test_a_moment_or_a_decay_that_16_bits_cannot_move_matters_only_in_a_long_run(foresee, name, words):
    assert words in foresee(name)[1].message
    assert foresee(name, total_steps=200)[1] is None


def test_the_lost_decay_is_that_of_adamws_formula(foresee):
    rate, decay, steps = 5e-4, 0.5, 10_000
    shrunk = 1 - (1 - rate * decay / 2) ** steps  # a cosine's mean is a half
    told = re.search(r"by (\d+)%", foresee("SmallDecay")[1].message)[1]
    assert int(told) / 100 == pytest.approx(shrunk, abs=0.05)


def test_a_trial_as_long_as_the_real_run_has_no_outlook(foresee):
    assert foresee("Recipe", lr=7e-4, total_steps=10)[1] is None
