"""A watched run's fix in words, with what it was and was not verified on."""

from typing import TYPE_CHECKING

from ..definitions import Fix
from ..judging.results import Result
from ..reports import wording
from ..workers.schema.modes import MODES
from ..workers.schema.vocabulary import Kind, Phase

if TYPE_CHECKING:
    from ..workers.attach.responder import Islands, Responder


def in_words(cure: "Islands") -> str:
    if cure.whole:
        return "the whole model"
    return " and ".join(cure.modules) if len(cure.modules) < 3 else f"{len(cure.modules)} modules"


def fix_of(result: Result, responder: "Responder", plan: str) -> Fix:
    """For a run that is broken or degraded, or was healed."""
    cure, spec = responder.cure, result.trial.spec
    if cure is None:
        return Fix(summary=_advice(result))
    summary = f"Run {in_words(cure)} in fp32."
    if responder.roots:
        members = ", ".join(f"{name}={name}" for name in responder.roots)
        summary += f" Apply the plan to nn.ModuleDict(dict({members}))."
    change = wording.override("fp32_modules", cure.modules)
    if cure.whole:
        change = wording.override("precision", "fp32")
        summary += " No smaller set of modules cures the step."
    return Fix(
        fp32_modules=cure.modules,
        overrides=[change],
        verified=True,
        # FSDP's 16-bit copies are made from fp32 weights, which a plan must leave as they are.
        precision=spec.precision.replace("-master", "-mixed"),
        summary=summary,
        fp32_share=cure.share,
        plan=plan,
        proof=_proof(result, responder),
    )


def _proof(result: Result, responder: "Responder") -> str:
    assert responder.first and responder.first.fault
    step = responder.first.fault.step if responder.healed_at is None else responder.healed_at
    replay = f"Verified on a replay of step {step:,}, whose gradients are then finite and agree with fp32's"
    if responder.healed_at is None:
        return f"{replay}. Not verified on any other step, or by training on."
    since = result.measured.step_count - 1 - max(responder.healed_at, responder.last_failed or 0)
    return (
        f"{replay}, and on the run itself, whose last {wording.counted(since, 'step')} had no fault. "
        "Not verified against a run in fp32, or on another seed."
    )


def _advice(result: Result) -> str:
    fault, spec = result.judgement.fault, result.trial.spec
    sweep = (
        f"`orchestrate check {spec.recipe}`" if spec.recipe.startswith("script:") else "`orchestrator.check`"
    )
    if fault and fault.kind == Kind.OUT_OF_MEMORY:
        return "It needs less memory, not more precision. `orchestrate plan` shows what would fit."
    if fault and fault.phase == Phase.OPTIMIZER and MODES[spec.precision].weights != "float32":
        mixed = spec.precision.replace("-true", "-mixed")
        return f"No module is the cause. Keep the weights in fp32, as {mixed} does. {sweep} can verify that."
    return f"No modules were found that cure the step in fp32. {sweep} tries other precisions."
