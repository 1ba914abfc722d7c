import os
import random
from dataclasses import replace
from pathlib import Path

from orchestrator.judging.verdicts import judge
from orchestrator.workers.schema.spec import Spec, Train, Wrap

RECIPE = str(Path(__file__).with_name("random_model.py"))
# The modes in which each planted fault shows, and the kinds and phase that describe it.
FAULTS = {
    "large_activation": (["fp16-mixed", "fp16-master"], {"overflow"}, "forward"),
    "large_constant": (["fp16-mixed", "fp16-master"], {"overflow"}, "forward"),
    "hidden_overflow": (["fp16-mixed", "fp16-master"], {"overflow"}, "forward"),
    "large_gradient": (["fp16-mixed", "fp16-master"], {"overflow"}, "backward"),
    "vanishing_eps": (["fp16-mixed", "fp16-master"], {"nonfinite"}, "forward"),
    "fp32_mask": (["bf16-true", "bf16-master", "fp16-master"], {"dtype_mismatch"}, "forward"),
    "spectrum": (["bf16-mixed", "bf16-true"], {"unsupported_op"}, "forward"),
    "tiny_activation": (["fp16-mixed", "fp16-master"], {"underflow"}, "forward"),
    "late_positions": (["bf16-mixed", "bf16-master", "bf16-true"], {"drift"}, "forward"),
    "private_mask": (["fp32", "bf16-mixed"], {"recompute_mismatch"}, "backward"),
    "vast_buffer": (["bf16-mixed", "fp16-mixed"], {"out_of_memory"}, "forward"),
    "heavy_weights": (["bf16-true"], {"stalled"}, "optimizer"),
    "slow_buffer": (["bf16-master", "bf16-true"], {"stalled"}, "forward"),
    "late_times": (["bf16-master", "bf16-true"], {"drift"}, "forward"),
    "loud_loss": (["fp16-mixed", "fp16-master"], {"overflow"}, "forward"),
    "own_mean": (["fp32"], {"shard_mismatch"}, "forward"),
}
IN_NO_MODULE = ("late_times", "loud_loss")
NEEDS_SHARDS = "own_mean"
# Faults that are not found, each with its draw. Nothing else may be missed.
ROUNDS = 5 if os.environ.get("ORCHESTRATE_SLOW_TESTS") else 1
KNOWN_MISSES = set()


def test_a_random_fault_at_a_random_place_is_found_and_a_healthy_model_raises_no_alarm(
    train_and_judge, run_on_ranks
):
    def judged(spec):
        if spec.world_size == 1:
            return train_and_judge(spec)
        measured = run_on_ranks(spec)
        return judge(spec, measured), measured

    draw, missed, alarms = random.Random(0), {}, []
    for number, fault in enumerate(list(FAULTS) * ROUNDS):
        modes, kinds, phase = FAULTS[fault]
        depth = draw.randint(1, 3)
        model, slot = {"draw": number, "depth": depth}, draw.randrange(depth)
        healthy = Spec(RECIPE, draw.choice(modes), seed=number, model=model, train=Train(steps=4))
        if fault == NEEDS_SHARDS:
            healthy = replace(healthy, wrap=Wrap(shard="fsdp"), world_size=2)
        elif fault == "private_mask" or (draw.random() < 0.2 and fault != "slow_buffer"):
            healthy = replace(healthy, wrap=Wrap(checkpoint=1))

        judgement, _ = judged(replace(healthy, model=model | {"fault": fault, "slot": slot}))
        found, place = judgement.fault, "." if fault in IN_NO_MODULE else f"blocks.{slot}.slot."
        if not (
            judgement.verdict in ("broken", "degraded")
            and (found.kind in kinds and found.phase == phase)
            and f"{found.module}.".startswith(place)
        ):
            missed[f"{fault} {number}"] = judgement
        judgement, measured = judged(healthy)
        if judgement.verdict != "stable" or measured.warnings or measured.findings:
            alarms.append((number, healthy.precision, measured.findings, judgement, measured.warnings))
    assert not alarms
    assert set(missed) <= KNOWN_MISSES, missed
