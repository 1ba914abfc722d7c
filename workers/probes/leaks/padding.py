"""Whether padding changes the outputs, or the loss, at real positions."""

import math
from contextlib import suppress
from functools import partial

import torch

from ...diagnosis.leaks.padded_row import PaddedRow
from ...diagnosis.leaks.paddings import paddings_of
from ...diagnosis.leaks.study import Experiment, Leak, Study, Unclear
from ...diagnosis.origins import Site
from ...schema import thresholds
from ...schema.records import Fault, Finding, Reach
from ...schema.vocabulary import Mistake
from . import DRAWN, LeakProbe, Verdicts, reach_of, share

_SO = "A row's result then depends on the lengths of the others, and differs when it is served alone."
_CURE = "Give this op the mask, or zero the padded positions just before it."


class Paddings(LeakProbe):
    """A row is set beside itself without its padding, which also shows a leak of its mere amount."""

    check = Mistake.PADDING

    def examine(self, study: Study) -> Verdicts:
        paddings, looked = study.once(paddings_of), False
        for layout in dict.fromkeys(each.layout for each in paddings):
            row = PaddedRow(study, [each for each in paddings if each.layout == layout])
            if row.length < layout.length:
                looked = True
                if found := self._judged(study, row):
                    return [found]
        return [] if looked else None

    def _judged(self, study: Study, row: PaddedRow) -> Finding | Fault | None:
        padding, refilled = row.padding, [row.refilled()] if row.padding.is_given else []
        try:
            shortened = row.shortened()
            if (leak := study.leak_in([shortened])) and row.loses_an_input:
                raise Unclear("Another of its inputs is as long, and would be cut too.")
        except Unclear as reason:
            if not refilled:
                raise Unclear(f"{padding.name} may be padded, but that cannot be cut off. {reason}") from None
            shortened, leak = None, study.leak_in(refilled)
        if shortened and not leak and study.policy is not study.replayer.fp32:
            with suppress(Unclear):  # what fp32 shows by this is only that the padding's value is relied on
                leak = study.leak_in(refilled)
            leak = leak if leak and leak.policy is study.policy else None
        if leak is None:
            return self._of_the_loss(study, row, shortened) if shortened and not row.loses else None
        message = f"Padding changes the outputs at real positions by up to {share(leak.size)}. {_SO}"
        if not padding.told_by:
            message += f" Nothing in the run masks the end of {padding.name}, so it may be no padding."
        # Padding on the left moves the positions, which some accept.
        is_a_fault = bool(padding.told_by) and not (padding.on_the_left and not study.leak_in(refilled))
        return self.verdict_on(leak, message, _CURE, partial(_drawn, study, row, leak), is_a_fault)

    def _of_the_loss(self, study: Study, row: PaddedRow, shortened: Experiment) -> Finding | None:
        short, padded = study.pair(shortened, study.replayer.fp32)
        if short.loss is None or padded.loss is None or not math.isfinite(short.loss + padded.loss):
            return None
        size = abs(padded.loss - short.loss) / max(abs(short.loss), 1e-12)
        if size <= thresholds.LEAK_WHEN_RESIZED or not row.padding.told_by:
            return None
        counts = zip(short.scored, padded.scored, strict=False)
        site = next((b.site for a, b in counts if a.targets.numel() != b.targets.numel()), Site())
        return self.finding(
            site,
            f"A row's loss is {padded.loss:.4g} with its padding and {short.loss:.4g} without, though its "
            "outputs are the same. So padding is scored, or counted in the mean.",
            "Leave the padded positions out of the loss, as by ignore_index, and divide by the real ones.",
            size > thresholds.PADDED_LOSS or row.is_scored_in_its_padding(),
        )


def _drawn(study: Study, row: PaddedRow, leak: Leak) -> Reach | None:
    """Stretches of the row, of which a real one is changed, and one of padding is added."""
    start, real, whole = leak.experiment.start, row.length, row.padding.layout.length
    if start is None or row.padding.on_the_left:
        return None
    short = before = study.see(start, leak.policy, True)
    outputs = row.effects(short, short)[0].numel()
    if not 2 <= outputs <= real:
        return None
    width, effects = round(real / outputs), []
    places = [place for place in range(real - DRAWN // 2 * width, whole, width) if place >= 0][:DRAWN]
    at = torch.tensor([outputs - (real - place) // width for place in places])
    for place in places:
        if place < real:
            where = (torch.arange(real) - place).div(width, rounding_mode="floor") == 0
            then, now = short, study.see(start | row.refill(start, where[None]), leak.policy, True)
        else:
            then, now = before, study.see(row.alone(min(whole, place + width)), leak.policy, True)
            before = now
        effects.append(row.effects(then, now)[0].flatten()[at.clamp(0, outputs - 1)] * (at < outputs))
    return reach_of("position", places, effects, lambda output, given: given >= real)
