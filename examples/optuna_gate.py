"""An Optuna study that trains only the candidates which `check` finds sound in the study's precision.

pip install optuna
python examples/optuna_gate.py
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import optuna
import torch
from torch import Tensor, nn

import orchestrator

PRECISION, STEPS = "fp16-mixed", 300
Batch = tuple[Tensor, Tensor]


class Classifier(nn.Module):
    """Its softmax is written by hand, so a low temperature overflows fp16 where fp32 is fine."""

    def __init__(self, width: int, temperature: float) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Linear(width, 4))
        self.temperature = temperature

    def forward(self, x: Tensor) -> Tensor:
        weights = (self.encoder(x).tanh() / self.temperature).exp_()
        return weights / weights.sum(-1, keepdim=True)


def batches() -> Iterator[Batch]:
    while True:
        x = torch.randn(64, 16)
        yield x, x[:, :4].argmax(-1)


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return nn.functional.nll_loss(model(batch[0]).log(), batch[1])


def objective(trial: optuna.Trial) -> float:
    torch.manual_seed(trial.number)
    width = trial.suggest_int("width", 16, 128, step=16)
    model = Classifier(width, trial.suggest_float("temperature", 0.03, 1, log=True))
    optimizer = partial(torch.optim.AdamW, lr=trial.suggest_float("lr", 1e-3, 1e-2, log=True))

    # The gate. It trains copies, so the model and the random state stay as they are.
    report = orchestrator.check(model, batches, loss, optimizer=optimizer, precision=PRECISION)
    for checked in report.trials:
        faults = [finding.message for finding in checked.findings if finding.severity == "fault"]
        if checked.verdict != "stable" or faults:
            why = " ".join([f"{checked.precision} is {checked.verdict}.", checked.reason, *faults])
            trial.set_user_attr("gate", why)
            raise optuna.TrialPruned(why)
    return train(model, optimizer(model.parameters()))


def train(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    """Stands for your own long run, and returns its loss on new data."""
    for batch in islice(batches(), STEPS):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    with torch.no_grad():
        return sum(loss(model, batch).item() for batch in islice(batches(), 20)) / 20


if __name__ == "__main__":
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=6)
    print(f"Best: {study.best_params}, with a loss of {study.best_value:.3f}")
