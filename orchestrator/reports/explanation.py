"""A trial's fate in a few plain sentences, from the stored results alone."""

from collections.abc import Iterator

from ..definitions import Fix
from ..judging import metrics, products
from ..judging.outlooks import horizon
from ..judging.results import Result, Results
from ..judging.stalls import carries
from ..workers.schema.quantisations import QUANTISATIONS
from ..workers.schema.records import Fault
from ..workers.schema.spikes import Cause, Shape, Spike
from ..workers.schema.vocabulary import Phase, Status, Verdict
from . import wording
from .table import paragraph

_PHASES = {
    Phase.FORWARD: "the forward pass",
    Phase.BACKWARD: "the backward pass",
    Phase.OPTIMIZER: "the optimizer",
}
_SHAPES = {Shape.SPIKE: "spiked", Shape.RISE: "had risen", Shape.COLLAPSE: "had collapsed"}
_TIGHTEST = 3


def explain(results: Results, chosen: list[Result], alone: bool = False) -> str:
    """With `alone`, the findings are those of the one chosen trial, and not the whole sweep's."""
    folder = str(results.store.folder)
    found = [(chosen[0], each) for each in chosen[0].findings] if alone else results.findings
    several = len({result.trial.recipe for result in results.finished}) > 1
    blocks = [
        paragraph((f"{result.trial.recipe}: " if several else "") + wording.account(finding), rest="  ")
        for result, finding in found
    ]
    blocks += ["\n".join(_about(result, results)) for result in chosen]
    if any(result.needs_fix and result.fix is None for result in chosen):
        one = [chosen[0].trial.id] if len(chosen) == 1 else []
        blocks.append(f"Next: {wording.command_line(['orchestrate', 'fix', folder, *one])}")
    return "\n\n".join(blocks)


def _about(result: Result, results: Results) -> Iterator[str]:
    trial, fault = result.trial, result.judgement.fault
    emulated = ", emulated on a CPU" if result.emulated and result.measured.hardware else ""
    yield paragraph(f"{wording.title(trial)} is {result.verdict} (trial {trial.id}{emulated}).", rest="    ")
    yield paragraph(result.judgement.reason, "  ")
    if fault:
        yield paragraph(describe_fault(fault), "  ")
    yield from (paragraph(describe_spike(spike), "  ") for spike in result.measured.spikes)
    yield from describe_unseen(result)
    if result.measured.status == Status.FINISHED and result.measured.losses:
        yield paragraph(" ".join(_margins(result)), "  ")
    if result.measured.quantised:
        yield paragraph(" ".join(_quantised(result)), "  ")
    if outlook := result.outlook:
        within = f"within {horizon(trial.spec.train):,} steps"
        yield paragraph(f"Outlook, {within}: {wording.place(outlook)}. {outlook.message}", "  ")
    for warning in result.other_warnings:
        yield paragraph(f"Warning: {warning}", "  ")
    log = results.store.folder / "logs" / f"{trial.id}.log"
    if result.verdict == Verdict.ERROR and log.exists():
        yield f"  Its output is in {log}"
    if result.fix:
        yield from describe_fix(result.fix, results)


def describe_unseen(result: Result) -> list[str]:
    return [paragraph(f"Skipped check {line}", "  ") for line in wording.skipped_checks(result.unseen)]


def describe_fault(fault: Fault) -> str:
    place = f"{fault.kind} in {fault.module}" if fault.module else fault.kind
    details = ", ".join(filter(None, (fault.op and f"op {fault.op}", fault.source)))
    when = f"{_PHASES[fault.phase]} of step {fault.step:,}"
    if details:
        place += f" ({details})"
    return f"Fault: {place}, in {when}. {fault.message}"


def heading_of(spike: Spike) -> str:
    verb = _SHAPES[spike.shape]
    return f"At step {spike.step:,} the loss {verb} from {spike.before:.4g} to {spike.loss:.4g}"


def account_of(spike: Spike) -> str:
    return f"The cause is not known. {spike.message}" if spike.cause == Cause.UNKNOWN else spike.message


def describe_spike(spike: Spike) -> str:
    return f"{heading_of(spike)}. {account_of(spike)}" + (f" Cure: {spike.cure}" if spike.cure else "")


def _margins(result: Result) -> Iterator[str]:
    figures = result.metrics
    yield f"The loss went from {figures['first_loss']:.4g} to {figures['final_loss']:.4g}."
    if figures["gradient_error"] is not None:
        yield f"Gradients differed from fp32's by up to {figures['gradient_error']:.2%}."
    if carries(result.measured):
        yield "Its optimizer carries its rounding error, so no update is lost."
    if figures["gradient_sensitivity"]:
        yield f"fp32's own move by {figures['gradient_sensitivity']:.0%} when the weights move by a rounding."
    # Only fp16 has a limit that a run can come near.
    layers = [layer for layer in result.measured.layers if layer.activation_max and layer.dtype == "float16"]
    if layers:
        rooms = [
            f"{x.name or 'the output'} {metrics.headroom(x):,.1f}x"
            for x in sorted(layers, key=metrics.headroom)
        ]
        yield f"Least headroom in fp16: {', '.join(rooms[:_TIGHTEST])}."
    if figures["attention_logit"] is not None:
        yield f"Attention logits reached {figures['attention_logit']:,.1f}."
    if figures["output_log_z"] is not None:
        yield f"The output's log Z is {figures['output_log_z']:.3g}."
    if figures["gradient_rms_over_eps"]:
        yield f"The typical gradient is {figures['gradient_rms_over_eps']:.2g} times Adam's eps."
    if "lr_sensitivity" in figures:
        yield f"LR sensitivity over the train.lr axis is {figures['lr_sensitivity']:.3g}."


def _quantised(result: Result) -> Iterator[str]:
    worst = sorted(products.worst_by_layer(result.measured).values(), key=lambda check: -check.error)
    if worst:
        limit = QUANTISATIONS[result.trial.spec.precision].limit
        errors = [f"{one.module} {one.error:.1%} ({products.in_words(one)})" for one in worst[:_TIGHTEST]]
        yield f"Largest errors, against a limit of {limit:.0%}: {', '.join(errors)}."
    for reason, names in products.left_out_by_reason(result.measured).items():
        more = f" and {len(names) - _TIGHTEST} more" if len(names) > _TIGHTEST else ""
        yield f"Not quantised: {', '.join(names[:_TIGHTEST])}{more} ({reason})."


def describe_fix(fix: Fix, results: Results) -> Iterator[str]:
    if not fix.overrides:
        yield paragraph(f"No fix: {fix.summary}", "  ")
        return
    seeds = " and ".join(map(str, fix.seeds))
    proof = f"Verified: it trains stably on seeds {seeds}." if fix.verified else "Not verified on a new seed."
    proof = fix.proof or proof
    cost = f" {fix.fp32_share:.1%} of the parameters run in fp32." if fix.fp32_modules else ""
    if fix.peak_bytes:
        more = ""
        if fix.extra_bytes is not None:
            more = f" ({'+' if fix.extra_bytes >= 0 else ''}{wording.size(fix.extra_bytes)})"
        cost += f" Peak memory is {wording.size(fix.peak_bytes)}{more}."
    yield paragraph(f"Fix: {fix.summary} {proof}{cost}", "  ")
    yield f"    {wording.command_line(fix.overrides)}"
    if fix.plan:
        yield f"  Plan for your own loop: {results.store.folder / fix.plan}"
