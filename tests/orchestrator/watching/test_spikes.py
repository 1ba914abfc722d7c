"""Small models that really spike, each for one reason. The cure is tried in plain PyTorch."""

import itertools
import random
from contextlib import nullcontext
from dataclasses import dataclass, field
from statistics import median
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import orchestrator
from orchestrator.workers.jobs.dispatch import run_job
from orchestrator.workers.schema.messages import Job
from orchestrator.workers.schema.spec import Spec, Train
from orchestrator.workers.watch.course import Course
from tests.orchestrator.watching.conftest import command


def mlp(outputs=1):
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, outputs))


def line(step, rows=32):
    x = torch.randn(rows, 4)
    return x, x[:, :1] / 2 + 0.1 * torch.randn(rows, 1)


@dataclass
class Case:
    steps: int
    build: object = mlp
    batch: object = line
    optimizer: object = lambda weights: torch.optim.Adam(weights, 0.02)
    loss: object = F.mse_loss
    factor: object = lambda step: 1.0
    before_step: object = field(default=lambda step, model: None)

    def set_up(self):
        torch.manual_seed(0)
        return self.build(), [self.batch(step) for step in range(self.steps)]

    def in_a_loop(self, out=None):
        model, batches = self.set_up()
        optimizer, losses = self.optimizer(model.parameters()), []
        rate = optimizer.param_groups[0]["lr"]
        with orchestrator.watch(model, optimizer, out=out) if out else nullcontext():
            for step, (x, y) in enumerate(batches):
                self.before_step(step, model)
                optimizer.param_groups[0]["lr"] = rate * self.factor(step)
                loss = self.loss(model(x), y)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.item())
        return losses

    def as_a_trial(self, monkeypatch):
        model, batches = self.set_up()
        recipe = SimpleNamespace(
            build=lambda: model,
            batches=lambda: batches,
            loss=lambda model, batch: self.loss(model(batch[0]), batch[1]),
            optimizer=lambda params: self.optimizer(params),
            scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, self.factor),
        )
        monkeypatch.setattr("orchestrator.recipes.loader.import_recipe", lambda name: recipe)
        return run_job(Job(Spec("by_hand", train=Train(steps=self.steps))))


def bad_rows(cured):
    def batch(step):
        x, y = line(step)
        y[[3, 4, 21]] += 12 * (step == 26 and not cured)
        return x, y

    return Case(28, batch=batch)


def rate_jump(cured):
    def sgd(weights):
        return torch.optim.SGD(weights, 0.03, momentum=0.5)

    return Case(30, optimizer=sgd, factor=lambda step: 30 if step >= 22 and not cured else 1)


def decayed_moment(cured):
    x = torch.randn(32, 4, generator=torch.Generator().manual_seed(1))

    def adam(weights):
        return torch.optim.Adam(weights, 0.2, betas=(0.5, 0.9), amsgrad=cured)

    return Case(45, lambda: nn.Sequential(nn.Linear(4, 1)), lambda step: (x, x[:, :1] / 2), adam)


class Attention(nn.Module):
    def __init__(self, normed):
        super().__init__()
        self.query, self.key = (nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 16)) for _ in range(2))
        self.norm = nn.LayerNorm(16, elementwise_affine=False) if normed else nn.Identity()

    def forward(self, x):
        return F.scaled_dot_product_attention(self.norm(self.query(x)), self.norm(self.key(x)), x)


def growing_logits(cured):
    def batch(step):
        x = torch.randn(64, 6, 4)
        return x, x[torch.arange(64), x[..., 0].argmax(1)][:, None].expand_as(x)

    return Case(
        64,
        lambda: nn.Sequential(Attention(cured)),
        batch,
        lambda weights: torch.optim.Adam(weights, 0.02),
        factor=lambda step: 1.2 ** min(max(0, step - 24), 22),
    )


def saturated_softmax(cured):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(1))
    return Case(
        44,
        lambda: mlp(3),
        lambda step: (x, torch.arange(8) % 3),
        lambda weights: torch.optim.Adam(weights, 0.2, betas=(0.9, 0.8), eps=1e-16),
        lambda logits, y: F.cross_entropy(logits, y, label_smoothing=0.1 * cured),
    )


@pytest.mark.parametrize(
    ("case", "cause", "module", "rows"),
    [
        (bad_rows, "rows", "", [3, 4, 21]),
        (rate_jump, "rate", "", []),
        (decayed_moment, "second_moment", "0", []),
        (growing_logits, "attention_logits", "0", []),
        (saturated_softmax, "softmax", "", []),
    ],
)
def test_each_cause_is_named_alike_in_a_loop_and_a_trial_and_its_cure_works(
    tmp_path, monkeypatch, capsys, case, cause, module, rows
):
    losses = case(False).in_a_loop(tmp_path)
    assert losses == case(False).in_a_loop()
    spike = orchestrator.load(tmp_path).trials[0].spikes[0]
    assert (spike.cause, spike.module, spike.rows, spike.loss) == (cause, module, rows, losses[spike.step])
    for said in (capsys.readouterr().err, command(["explain", str(tmp_path)], None).out):
        assert f"{spike.message} Cure: {spike.cure}" in " ".join(said.split())

    same = case(False).as_a_trial(monkeypatch).spikes[0]
    assert (same.step, same.cause, same.module, same.rows) == (spike.step, cause, module, rows)

    cured = case(True).in_a_loop()[spike.step - 10 :]
    if spike.shape == "collapse":
        assert min(cured) > 0.01
    else:
        assert max(cured[10:]) - median(cured[:10]) < (max(losses[spike.step :]) - spike.before) / 4


def test_a_spike_with_none_of_these_causes_is_said_to_be_unknown(tmp_path):
    @torch.no_grad()
    def spoil(step, model):
        model[2].bias += 3 * (step == 26)

    Case(28, before_step=spoil).in_a_loop(tmp_path)
    (spike,) = orchestrator.load(tmp_path).trials[0].spikes
    assert (spike.step, spike.cause, spike.cure) == (26, "unknown", "")
    assert "The cause is not known" in " ".join(command(["explain", str(tmp_path)], None).out.split())


def test_a_healthy_noisy_run_with_a_harmless_jump_in_its_rate_gets_no_account(tmp_path):
    Case(100, batch=lambda step: line(step, rows=2), factor=lambda step: 0.1 if step < 40 else 0.5).in_a_loop(
        tmp_path
    )
    assert orchestrator.load(tmp_path).trials[0].spikes == []


def test_noise_on_a_falling_loss_is_no_spike():
    for seed, rows in itertools.product(range(5), (4, 16, 256)):
        draw, course = random.Random(seed), Course()
        for step in range(200):
            loss = draw.gammavariate(rows / 2, 2 / rows) * (1 + 5 * 0.97**step)
            spike = course.break_at(step, loss)
            assert spike is None or not course.stands_out(spike)
            course.add(step, loss, 1.0)
