"""Findings on several ranks, in a framework, and in a checked script."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import transformers

import orchestrator
from orchestrator.cli import main
from orchestrator.workers.jobs.dispatch import run_job
from orchestrator.workers.schema.messages import Job
from orchestrator.workers.schema.spec import Spec, Train

SILENT = Path(__file__).parents[4] / "shared/silent"
ON_TWO_RANKS = {
    "healthy": [],
    "now_and_then": [],
    "own_start": [("unsynced", "")],
    "own_rate": [("unsynced", "")],
    "head_outside": [("unsynced", "head")],
    "overlapping": [("same_data", "")],
    "same_rows": [("same_data", "")],
}


def test_ranks_must_share_their_weights_and_not_their_rows(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    script = ["--nproc-per-node", "2", Path(__file__).with_name("two_ranks.py"), *ON_TWO_RANKS]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, *script], cwd=tmp_path, env=environment, check=True, timeout=300)
    found = {case: orchestrator.load(tmp_path / case).trials[0].findings for case in ON_TWO_RANKS}
    assert {case: [(each.kind, each.module) for each in own] for case, own in found.items()} == ON_TWO_RANKS


def tiny(family):
    if family == "t5":
        sizes = {
            "d_model": 16,
            "d_ff": 16,
            "d_kv": 8,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        }
        return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=40, **sizes))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, **sizes))


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_trainers_accumulation_has_the_factor_that_plain_pytorch_measures(family, tmp_path):
    def first_norm(parts, *callbacks):
        torch.manual_seed(0)
        model = tiny(family)
        for module in model.modules():
            vars(module).update(
                {key: 0.0 for key in ("p", "dropout") if isinstance(vars(module).get(key), float)}
            )
        rows = [
            {"input_ids": ids, "labels": ids.flip(0) if family == "t5" else ids}
            for ids in torch.randint(2, 40, (8, 9))
        ]
        options = {
            "max_steps": 4,
            "logging_steps": 1,
            "save_strategy": "no",
            "use_cpu": True,
            "disable_tqdm": True,
        }
        options |= {"per_device_train_batch_size": 8 // parts, "gradient_accumulation_steps": parts}
        arguments = transformers.TrainingArguments(str(tmp_path / "own"), **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=list(callbacks))
        trainer.train()
        return trainer.state.log_history[0]["grad_norm"]

    callback = orchestrator.TrainerCallback(tmp_path / "watched")
    factor = first_norm(4, callback) / first_norm(1)
    said = [each.message.partition(" times")[0] for each in callback.run.findings]
    assert said == ([] if round(factor, 1) == 1 else [f"The gradient is {factor:.1f}"])
    assert family == "t5" or not said


LOOP = """
    import sys, torch
    from torch import nn
    from torch.nn.utils import clip_grad_norm_
    from torch.optim import SGD, Adam, lr_scheduler
    case = sys.argv[1]
    torch.manual_seed(0)
    maker = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 4))
    critic = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    of_maker, of_critic = SGD(maker.parameters(), 0.1, momentum=0.9), Adam(critic.parameters(), 0.02)
    cycle = lr_scheduler.OneCycleLR(of_maker, 0.5, total_steps=12)
    def update(loss, *optimizers):
        maker.zero_grad(), critic.zero_grad()
        loss.backward()
        print(loss.item())
        clip_grad_norm_(maker[0].parameters(), 0.05)
        nn.utils.clip_grad_value_(critic.parameters(), 0.02)
        for optimizer in optimizers:
            optimizer.step()
    for step in range(10):
        x = torch.randn(8, 4)
        if case == "in_turns":
            for _ in range(2):
                with torch.no_grad():
                    made = maker(x)
                update((critic(made) - critic(x + 1)).square().mean(), of_critic)
            update((1 - critic(maker(x))).square().mean(), of_maker)
        else:
            update((critic(maker(x)) - x[:, :1]).square().mean(), of_maker, of_critic)
        cycle.step()
        if case == "by_hand":
            critic[3].weight.data.clamp_(-0.1, 0.1)
    """


@pytest.mark.parametrize("case", ["together", "in_turns", "by_hand"])
def test_a_scripts_fp32_trial_has_its_own_losses_or_says_that_it_has_not(case, tmp_path, monkeypatch, capsys):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(LOOP))
    measured = run_job(Job(Spec(f"script:{script}", train=Train(steps=10), script_args=[case])))
    monkeypatch.setattr(sys, "argv", ["train.py", case])
    capsys.readouterr()
    exec(script.read_text(), {})
    own = [float(line) for line in capsys.readouterr().out.split()][:10]
    assert (measured.losses == pytest.approx(own, rel=1e-4), measured.findings) == (case != "by_hand", [])
    assert measured.check("script_losses").state == ("failed" if case == "by_hand" else "passed")


def silent_cases():
    expected = json.loads((SILENT / "expected.json").read_text()) if SILENT.exists() else {}
    return [
        (name, case) for name, case in expected.items() if case["kind"] != "resume" and "ranks" not in case
    ]


@pytest.mark.parametrize(("name", "case"), silent_cases(), ids=[name for name, _ in silent_cases()])
def test_each_known_script_gets_its_finding_and_none_once_fixed(name, case, tmp_path, monkeypatch):

    def faults(*arguments):
        main(["watch", "--out", str(tmp_path), str(SILENT / f"{name}.py"), *arguments])
        return [each for each in orchestrator.load(tmp_path).trials[0].findings if each.severity == "fault"]

    monkeypatch.setattr(sys, "path", list(sys.path))
    found = faults()
    assert [each.kind for each in found] == [case["kind"]] * bool(case["kind"])
    if found:
        assert found[0].module == case.get("module", found[0].module)
        assert "lines" not in case or int(found[0].source.partition(":")[2]) in case["lines"]
        assert faults("--fixed") == []
