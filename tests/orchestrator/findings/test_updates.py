"""Loops with one mistake each, and healthy ones that look like them."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import orchestrator
from orchestrator.errors import OrchestrateError


def net(*middle):
    return nn.Sequential(nn.Linear(6, 12), *middle, nn.Tanh(), nn.Linear(12, 3))


def loss_of(model, rows=8, **options):
    x = torch.randn(rows, 6)
    return F.cross_entropy(model(x), x[:, :3].argmax(1), **options)


def train(model, optimizer, steps=12, passes=None, after=lambda step: None):
    for step in range(steps):
        optimizer.zero_grad()
        passes() if passes else loss_of(model).backward()
        optimizer.step()
        after(step)


def masked(model, count):
    mask = (torch.arange(40) < count).float()
    return (loss_of(model, 40, reduction="none") * mask).sum(), mask.sum()


def divided_afterwards(model):
    for _ in range(4):
        loss_of(model).backward()
    for weight in model.parameters():
        weight.grad /= 4


def cleared_each_time(model):
    for _ in range(4):
        model.zero_grad(set_to_none=False)
        (loss_of(model) / 4).backward()


def two_losses(model):
    loss_of(model).backward()
    model(torch.randn(8, 6)).square().mean().backward()


def each(loss, sizes=(8, 8, 8, 8)):
    return lambda model: [loss(model, size).backward() for size in sizes]


UNEVEN = (4, 12, 40)
ACCUMULATIONS = {
    "added": (each(loss_of), "4.0 times"),
    "two_terms": (each(lambda m, n: loss_of(m) + 0.25 * loss_of(m)), "4.0 times"),
    "sum_over_rows": (each(lambda m, n: loss_of(m, reduction="sum") / n), "4.0 times"),
    "twice": (each(lambda m, n: loss_of(m) / 4 / 4), "0.25 times"),
    "too_few": (each(lambda m, n: loss_of(m) / 2), "2.0 times"),
    "uneven_rows": (each(lambda m, n: loss_of(m, n) / 3, UNEVEN), "counts 10 times"),
    "uneven_masks": (each(lambda m, n: torch.div(*masked(m, n)) / 3, UNEVEN), "from 4 to 40"),
    "cleared": (cleared_each_time, "75% of the data"),
    "averaged": (each(lambda m, n: loss_of(m) / 4), None),
    "weighted": (each(lambda m, n: (10 * loss_of(m) + loss_of(m)) * 0.25), None),
    "summed": (each(lambda m, n: loss_of(m, n, reduction="sum"), UNEVEN), None),
    "by_tokens": (each(lambda m, n: masked(m, n)[0] / 56, UNEVEN), None),
    "by_shares": (each(lambda m, n: loss_of(m, n, label_smoothing=0.1) * (n / 56), UNEVEN), None),
    "afterwards": (divided_afterwards, None),
    "two_losses": (two_losses, None),
}


@pytest.mark.parametrize("case", ACCUMULATIONS)
def test_micro_batches_must_add_up_to_the_whole_batch(case, audit):
    (passes, said), model = ACCUMULATIONS[case], net()
    trial = audit(model, lambda: train(model, SGD(model.parameters(), 0.01), 5, lambda: passes(model)))
    assert [(each.kind, each.severity) for each in trial.findings] == [("accumulation", "fault")] * bool(said)
    assert not said or (said in trial.findings[0].message and "test_updates.py" in trial.findings[0].source)


def test_passes_at_other_weights_are_no_micro_batches(audit):
    model = net()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=4)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, 200)).backward()
        return loss

    assert not audit(model, lambda: [optimizer.step(closure) for _ in range(6)]).findings


def test_hooks_may_divide_the_gradients(audit):
    model = net()
    for weight in model.parameters():
        weight.register_hook(lambda gradient: gradient / 4)
    trial = audit(model, lambda: train(model, SGD(model.parameters(), 0.01), 5, lambda: each(loss_of)(model)))
    assert not trial.faults and "hooks" in trial.findings[0].message


def test_the_factor_is_measured_through_a_loss_scale_and_compiled_code(audit):
    model, scaler = net(), torch.amp.GradScaler("cpu", init_scale=256)
    optimizer = Adam(model.parameters())

    def loop():
        step_loss = torch.compile(
            lambda x: F.cross_entropy(model(x), x[:, :3].argmax(1)), backend="aot_eager"
        )
        for _ in range(4):
            for _ in range(3):
                scaler.scale(step_loss(torch.randn(8, 6))).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    assert "3.0 times" in audit(model, loop).findings[0].message


CLEARINGS = {
    "never": (lambda model: None, ["stale_gradient"]),
    "only_a_part": (lambda model: model[0].zero_grad(), ["stale_gradient"]),
    "in_place": (lambda model: model.zero_grad(set_to_none=False), []),
    "through_data": (lambda model: [weight.grad.data.zero_() for weight in model.parameters()], []),
    "decayed": (lambda model: [weight.grad.mul_(0.9) for weight in model.parameters()], []),
}


@pytest.mark.parametrize("case", CLEARINGS)
def test_gradients_must_be_cleared(case, audit):
    (clear, faults), model = CLEARINGS[case], net()
    optimizer = SGD(model.parameters(), 0.01)

    def loop():
        for _ in range(6):
            loss_of(model).backward()
            optimizer.step()
            clear(model)

    assert audit(model, loop).faults == faults


@pytest.mark.parametrize("clears_before", [True, False])
def test_a_critic_must_not_keep_what_its_generators_loss_left(clears_before, audit):
    both = nn.ModuleDict({"maker": nn.Linear(4, 6), "critic": net()})
    of_maker, of_critic = (Adam(module.parameters()) for module in both.values())

    def loop():
        for _ in range(6):
            made = both["maker"](torch.randn(8, 4))
            if clears_before:
                of_critic.zero_grad()
            both["critic"](made.detach()).square().mean().backward()
            of_critic.step()
            of_critic.zero_grad()
            both["critic"].eval()
            (1 - both["critic"](made)).square().mean().backward()
            of_maker.step()
            of_maker.zero_grad()
            both["critic"].train()

    found = [(each.kind, each.module) for each in audit(both, loop).findings]
    assert found == ([] if clears_before else [("stale_gradient", "critic")])


def test_an_optimizer_may_wait_for_several_steps_of_another(audit):
    model = net()
    fast, slow = SGD(model[0].parameters(), 0.1), SGD(model[2].parameters(), 0.1)

    def loop():
        for step in range(12):
            loss_of(model).backward()
            for optimizer in (fast, slow)[: 1 + (step % 3 == 2)]:
                optimizer.step()
                optimizer.zero_grad()

    assert audit(model, loop).findings == []


def scaled(clip):
    def step(model, optimizer, scaler):
        scaler.scale(loss_of(model)).backward()
        clip(model, optimizer, scaler)
        scaler.step(optimizer)
        scaler.update()

    return step


def scaled_by_hand(model, optimizer, scaler):
    (loss_of(model) * 512).backward()
    clip_grad_norm_(model.parameters(), 1.0)
    for weight in model.parameters():
        weight.grad /= 512
    optimizer.step()


def in_order(*names, limit=1.0):
    def step(model, optimizer, scaler):
        used_up = model.parameters()
        list(used_up)
        calls = {
            "backward": lambda: loss_of(model).backward(),
            "clip": lambda: clip_grad_norm_(model.parameters(), limit),
            "clip_nothing": lambda: clip_grad_norm_(used_up, limit),
            "clip_another": lambda: clip_grad_norm_(net().parameters(), limit),
            "step": optimizer.step,
        }
        for name in names:
            calls[name]()

    return step


def clip_by_hand(model, optimizer, scaler):
    norm = torch.stack([weight.grad.norm() for weight in model.parameters()]).norm()
    for weight in model.parameters():
        weight.grad /= norm.clamp(min=1)


CLIPPINGS = {
    "own_clip": (scaled(clip_by_hand), True),
    "own_clip_unscaled": (scaled(lambda m, o, s: (s.unscale_(o), clip_by_hand(m, o, s))), False),
    "by_value": (scaled(lambda m, o, s: nn.utils.clip_grad_value_(m.parameters(), 1.0)), True),
    "by_hand": (scaled_by_hand, True),
    "too_early": (in_order("clip", "backward", "step"), True),
    "too_late": (in_order("backward", "step", "clip"), True),
    "nothing": (in_order("backward", "clip_nothing", "step"), True),
    "another": (in_order("backward", "clip_another", "step"), True),
    "unscaled": (scaled(lambda m, o, s: (s.unscale_(o), clip_grad_value_(m.parameters(), 1.0))), False),
    "scaled_limit": (scaled(lambda m, o, s: clip_grad_norm_(m.parameters(), 0.1 * s.get_scale())), False),
    "only_read": (in_order("backward", "step", "clip", limit=float("inf")), False),
    "tight": (in_order("backward", "clip", "step", limit=0.001), False),
}


@pytest.mark.parametrize("case", CLIPPINGS)
def test_clipping_must_meet_the_true_gradients(case, audit):
    (step, is_wrong), model = CLIPPINGS[case], net()
    optimizer, scaler = SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    trial = audit(model, lambda: [(optimizer.zero_grad(), step(model, optimizer, scaler)) for _ in range(5)])
    assert trial.faults == ["scaled_clip"] * is_wrong


def linear(total, warm=4):
    return partial(lr_scheduler.LambdaLR, lr_lambda=lambda n: min((n + 1) / warm, max(0, total - n) / total))


def cosine(total, least=0.0):
    return partial(lr_scheduler.CosineAnnealingLR, T_max=total, eta_min=least)


# Each with its steps for each of 40 updates.
SCHEDULES = {
    "by_ranks": (linear(40), 2, True),
    "to_a_floor": (partial(lr_scheduler.LinearLR, start_factor=1, end_factor=0.1, total_iters=40), 4, True),
    "epochs_by_batch": (cosine(4), 1, True),
    "decay_by_batch": (partial(lr_scheduler.StepLR, step_size=2, gamma=0.1), 1, True),
    "updates_by_epoch": (cosine(40), 0.1, True),
    "warm_up_by_epoch": (linear(40, warm=16), 0.1, True),
    "never_stepped": (linear(40, warm=16), 0, True),
    "to_zero": (linear(38), 1, False),
    "for_micro_batches": (linear(120), 3, False),
    "for_epochs": (cosine(4), 0.1, False),
    "steps_for_epochs": (partial(lr_scheduler.StepLR, step_size=1, gamma=0.1), 0.1, False),
    "restarts": (partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=10), 1, False),
    "one_cycle": (partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=40), 1, False),
    "cut_short": (linear(4000, warm=400), 1, False),
}


@pytest.mark.parametrize("case", SCHEDULES)
def test_a_schedule_must_be_stepped_at_its_own_pace(case, audit):
    (build, pace, is_wrong), model = SCHEDULES[case], net()
    optimizer = SGD(model.parameters(), 0.1, momentum=0.5)
    scheduler = build(optimizer)

    def after(step):
        while scheduler.last_epoch < int((step + 1) * pace + 1e-9):
            scheduler.step()

    assert audit(model, lambda: train(model, optimizer, 40, after=after)).faults == ["schedule"] * is_wrong
    assert scheduler.last_epoch == round(40 * pace)


class Noisy(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


@pytest.mark.parametrize(
    ("middle", "switched", "severities"),
    [
        (nn.BatchNorm1d(12), "", ["fault"]),
        (Noisy(), "", ["fault"]),
        (nn.Sequential(nn.Linear(12, 12), nn.Dropout()), "1", ["fault"]),
        (nn.BatchNorm1d(12), "1", ["note"]),
        (nn.Identity(), "", []),
    ],
)
def test_training_must_not_go_on_in_evaluation_mode(middle, switched, severities, audit):
    model = net(middle)
    optimizer = SGD(model.parameters(), 0.1)
    trial = audit(
        model,
        lambda: train(model, optimizer, after=lambda n: n == 5 and model.get_submodule(switched).eval()),
    )
    assert [(each.kind, each.severity) for each in trial.findings] == [
        ("eval_mode", each) for each in severities
    ]


class Checkpointed(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.stem, self.head = case, nn.Linear(6, 12), nn.Linear(12, 3)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(12, 12), nn.Dropout(), nn.Tanh()) for _ in range(2)
        )
        self.norm = nn.BatchNorm1d(12)

    def forward(self, x):
        x = self.norm(self.stem(x))
        for layer in self.layers:
            if self.case == "late_binding":
                x = checkpoint(lambda x: layer(x), x, use_reentrant=False)  # noqa: B023
            elif self.case == "python_random":
                x = checkpoint(lambda x, f=layer: f(x * random.random()), x, use_reentrant=False)
            elif self.case == "drawn_last":
                x = checkpoint(lambda x, f=layer: (f(x) * np.random.rand()).sin(), x, use_reentrant=False)
            elif self.case == "no_module":
                x = checkpoint(F.dropout, layer(x), use_reentrant=True, preserve_rng_state=False)
            elif self.case == "statistics":
                x = checkpoint(nn.Sequential(layer, self.norm), x, use_reentrant=True)
            else:
                x = checkpoint(layer, x, use_reentrant=self.case == "reentrant")
        return self.head(x)


@pytest.mark.parametrize(
    "case", ["late_binding", "python_random", "drawn_last", "no_module", "statistics", "reentrant", "plain"]
)
def test_checkpointing_must_compute_the_same_again(case, audit):
    model = Checkpointed(case)
    trial = audit(model, lambda: train(model, SGD(model.parameters(), 0.1), 5))
    assert ("recompute" in trial.faults) == (case not in ("reentrant", "plain"))


class Taught(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.student = case, net()
        self.teacher = copy.deepcopy(self.student)
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))

    def forward(self, x):
        with torch.no_grad():
            taught = self.teacher(x)
        hidden = self.student(x)
        if self.case == "detached":
            hidden = hidden.detach()
        elif self.case == "rounded":
            hidden = hidden.round()
        elif self.case == "straight_through":
            hidden = hidden + (hidden.round() - hidden).detach()
        return self.experts[0](hidden) + taught


@pytest.mark.parametrize("case", ["detached", "rounded", "straight_through"])
def test_weights_that_are_cut_off_are_found_and_a_teacher_is_not(case, audit):
    model = Taught(case)
    optimizer = SGD([*model.student.parameters(), *model.experts.parameters()], 0.1)
    found = [(each.kind, each.module) for each in audit(model, lambda: train(model, optimizer)).findings]
    assert found == ([] if case == "straight_through" else [("untrained", "student")])


@pytest.mark.parametrize(("loaded", "severity"), [(False, "fault"), (True, "note")])
def test_weights_in_no_optimizer_are_a_fault_unless_they_were_loaded(loaded, severity, audit):
    model = net()
    if loaded:
        model.load_state_dict(net().state_dict())
    (found,) = audit(model, lambda: train(model, SGD(model[2].parameters(), 0.1))).findings
    assert (found.kind, found.module, found.severity, found.step) == ("untrained", "0", severity, 8)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = [nn.Linear(6, 6), nn.Linear(6, 6)], nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.layers[1](self.layers[0](x)))


def test_layers_in_a_plain_list_are_in_no_optimizer(audit):
    model = Listed()
    (found,) = audit(model, lambda: train(model, SGD(model.parameters(), 0.1))).findings
    assert (found.kind, found.module, found.severity) == ("untrained", "layers", "fault")


def test_gradients_that_are_cleared_before_the_step_train_nothing(audit):
    model = net()
    passes = lambda: (loss_of(model).backward(), model.zero_grad())  # noqa: E731
    assert audit(model, lambda: train(model, SGD(model.parameters(), 0.1), passes=passes)).faults == [
        "untrained"
    ]


def test_a_model_that_never_was_in_training_mode_gets_a_note(audit):
    model = net(nn.Dropout()).eval()
    (found,) = audit(model, lambda: train(model, SGD(model.parameters(), 0.1))).findings
    assert (found.kind, found.severity) == ("eval_mode", "note")


class Stream(IterableDataset):
    def __init__(self, case):
        self.case, self.rows = case, torch.randn(96, 6)

    def __iter__(self):
        worker = get_worker_info()
        rows = self.rows[worker.id :: 2] if self.case == "sharded" else self.rows
        if self.case == "with_replacement":
            return iter(rows[torch.randint(24, (96,))])
        return iter(rows[torch.randperm(len(rows))] if self.case == "shuffled" else rows)


@pytest.mark.parametrize("case", ["whole", "shuffled", "sharded", "with_replacement"])
def test_a_loaders_workers_must_not_deliver_the_same_rows(case, audit):
    model = net()
    optimizer = SGD(model.parameters(), 0.1)

    def loop():
        for x in DataLoader(Stream(case), 8, num_workers=2):
            train(model, optimizer, 1, lambda x=x: model(x).square().mean().backward())

    trial = audit(model, loop)
    assert trial.states["same_data"] == ("failed" if case in ("whole", "shuffled") else "passed")


def test_a_fault_stops_the_run_unless_its_kind_is_accepted(tmp_path, capsys):
    def run(**options):
        model = net()
        with orchestrator.watch(model, out=tmp_path, on_fault="stop", **options) as watched:
            train(model, SGD(model.parameters(), 0.01), 5, lambda: each(loss_of)(model))
        return watched

    with pytest.raises(OrchestrateError, match=r"accumulation.*4\.0 times"):
        run()
    assert orchestrator.load(tmp_path).trials[0].ended == "stopped"
    assert [each.severity for each in run(accept=["accumulation"]).findings] == ["note"]
    assert "Note: accumulation" in capsys.readouterr().err
    with pytest.raises(OrchestrateError, match="accumulation"):
        run(accept="acumulation")
