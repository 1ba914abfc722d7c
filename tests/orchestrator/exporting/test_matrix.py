"""The printed text runs in its real stack, and must train as our trial did, or say that it cannot."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from orchestrator.config.overrides import parse_override
from orchestrator.workers.schema.modes import MODES

HERE = Path(__file__).parent
STACKS = ("torch", "accelerate", "trainer", "lightning")
PRESETS = {
    file.stem: {f"wrap.{key}": value for key, value in yaml.safe_load(file.read_text()).items()}
    for file in sorted((HERE.parents[2] / "conf" / "wrap").glob("*.yaml"))
}
ON_A_CPU = [name for name, mode in MODES.items() if not (mode.tf32 or mode.quantised)]


def modes_for(preset):
    """The whole matrix takes two minutes. Otherwise two presets have every mode, and the rest take turns."""
    if os.environ.get("ORCHESTRATE_SLOW_TESTS") or preset in ("none", "fsdp-half-checkpoint"):
        return ON_A_CPU
    everywhere = [name for name in ON_A_CPU if not MODES[name].master_weights]
    return [everywhere[list(PRESETS).index(preset) % len(everywhere)]]


BASE = {"wrap": "none", "train.steps": 4, "train.lr": 0.02, "train.loss_scale": 256, "train.eps": 1e-3}
OVERFLOWING = "precision=fp16-mixed train.loss_scale=65536 train.schedule=cosine"
CASES = [f"precision={mode} wrap={preset}" for preset in PRESETS for mode in modes_for(preset)] + [
    "precision=fp32 train.schedule=cosine train.clip_norm=0.5 train.accumulate=2",
    "precision=fp32 train.schedule=inverse_sqrt train.weight_decay=0.5",
    "precision=bf16-mixed wrap.checkpoint=2 train.warmup_steps=3",
    "precision=bf16-true train.optimizer=adamw-kahan",
    "precision=bf16-true train.optimizer=adamw-stochastic fp32_modules=[gate]",
    "precision=bf16-mixed train.optimizer=adamw-fused train.clip_norm=0.5",
    "precision=fp16-mixed train.optimizer=adamw-fused train.clip_norm=0.5",
    OVERFLOWING,
    f"{OVERFLOWING} train.optimizer=adamw-fused",
    "precision=fp16-mixed model.gain=1e6 fp32_modules=[gate]",
    "precision=fp16-master train.clip_norm=0.5",
    "precision=bf16-true fp32_inputs=[labels]",
    "precision=bf16-true fp32_loss=true",
    "precision=bf16-mixed model.frozen=true frozen_dtype=bfloat16 fp32_modules=[gate]",
    "precision=bf16-true model.frozen=true frozen_dtype=float16",
    "precision=bf16-mixed wrap=ddp fp32_loss=true train.accumulate=2",
    "precision=fp32 wrap=ddp wrap.reduce_dtype=bfloat16 train.accumulate=2",
    "precision=bf16-mixed wrap=fsdp fp32_loss=true train.accumulate=2",
    "precision=bf16-mixed wrap=fsdp-half-checkpoint fp32_modules=[gate,layers.0]",
    "precision=fp16-mixed wrap=fsdp-half train.clip_norm=0.5 train.accumulate=2 wrap.reduce_dtype=float32",
    "precision=bf16-mixed wrap=fsdp-half wrap.checkpoint=selective fp32_modules=[layers.0]",
    "precision=bf16-true wrap=fsdp fp32_modules=[gate]",
    "precision=fp32 wrap=fsdp model.tied=true wrap.reshard_after_forward=false",
    "precision=fp32 wrap=fsdp wrap.policy=root",
    "precision=fp32 wrap=fsdp wrap.min_params=1000000 wrap.checkpoint=2",
    "precision=fp32 wrap=fsdp wrap.shard_size=1",
]


# Each with the tolerance of its losses.
WITH_TORCHAO = {
    "precision=fp8-tensorwise bf16_modules=[layers.1.up]": 1e-5,
    "precision=fp8-rowwise wrap=fsdp-checkpoint": 1e-5,
    "precision=mxfp8 wrap=fsdp-half": 1e-5,
    "precision=mxfp8 wrap=selective fp32_modules=[gate] train.lr=1e-3": 5e-3,  # weights are rounded twice
    "precision=nvfp4 model.inner=128 train.lr=1e-3": 5e-2,  # its stand-in does not quantise
}
HAS_TORCHAO = Path(os.environ.get("ORCHESTRATE_ORACLES", ""), "torchao").is_dir()


def point_of(case):
    return BASE | {parsed.key: parsed.values[0] for parsed in map(parse_override, case.split())}


def beyond(stack, point):
    """A word of each reason for which docs/export.md says that the stack cannot follow."""
    on_accelerate, mode = stack in ("accelerate", "trainer"), MODES[point["precision"]]
    reasons = {
        "DeepSpeed": mode.master_weights and stack != "torch",
        "fairscale": "fairscale" in point["wrap"],
        "not offloaded": point["wrap"] == "fsdp-offload" and stack == "lightning",
        "their own dtype": point["wrap"] == "ddp" and "wrap.reduce_dtype" in point and stack != "torch",
        "frozen": "frozen_dtype" in point and not mode.autocast,
        "warm-up": "train.warmup_steps" in point and stack == "trainer",
        "fused": on_accelerate and "train.optimizer" in point and "train.schedule" in point,
    }
    return [word for word, applies in reasons.items() if applies]


@pytest.fixture(scope="module")
def found(module_orchestrate):
    folder, cases = module_orchestrate.folder, {1: {}, 2: {}}
    for name in ("small_model.py", "run_exported.py", "torchao_on_a_cpu.py"):
        shutil.copy(HERE / name, folder)
    for case in [*CASES, *WITH_TORCHAO] if HAS_TORCHAO else CASES:
        point = point_of(case)
        preset = PRESETS[point["wrap"]]
        ranks = 1 if preset.get("wrap.shard", "none") == "none" else 2
        cases[ranks][case] = {"point": point, "preset": preset, "stacks": STACKS}
    module_orchestrate.write("cases.json", json.dumps(cases))
    on_this_cpu = {"GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "run_exported.py", "cases.json", "with-torchao" if HAS_TORCHAO else "without"],
        cwd=folder,
        env=module_orchestrate.environment | on_this_cpu,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return {
        case: runs for file in folder.glob("found-*") for case, runs in json.loads(file.read_text()).items()
    }


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("case", CASES)
def test_an_export_trains_as_the_trial_did_or_says_what_differs(found, case, stack):
    assert "error" not in found[case]["trial"], found[case]["trial"]["error"]
    trial, export, point = dict(found[case]["trial"]), dict(found[case][stack]), point_of(case)
    assert "error" not in export, export["error"]
    text, reasons = export.pop("text"), beyond(stack, point)
    opening = " ".join(text[: text.index("# Define first")].replace("#", "").split())
    assert ("cannot express" in opening) == bool(reasons)
    assert all(word in opening for word in reasons)
    if not reasons:
        # On a CPU, AdamW's default path rounds fp16 otherwise than the GPU's, which the trial takes.
        tolerance = 5e-4 if "fp16" in case else 1e-5
        assert export.pop("losses") == pytest.approx(trial.pop("losses"), rel=tolerance)
        assert 0 < trial.pop("updates") <= (3 if OVERFLOWING in case else 4)
        trial.pop("casts cached", None)
        assert not export.pop("casts cached", 0)
        assert export == trial


@pytest.mark.skipif(not HAS_TORCHAO, reason="ORCHESTRATE_ORACLES names no folder with torchao")
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("case", WITH_TORCHAO)
def test_torchao_multiplies_in_the_trials_dtypes_and_trains_every_weight(found, case, stack):
    trial, export = found[case]["trial"], found[case][stack]
    assert "error" not in export, export["error"]
    assert export["torchao"] and "differ in rounding" in " ".join(export["text"].replace("#", "").split())
    assert export["losses"] == pytest.approx(trial["losses"], rel=WITH_TORCHAO[case])
    for fact in ("weights", "computed", "weights with a gradient", "statistics updated"):
        assert export[fact] == trial[fact]
