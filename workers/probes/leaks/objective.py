"""Whether the loss scores something else than was meant."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...diagnosis.leaks.cuts import Tried, cuts_of
from ...diagnosis.leaks.passes import BY_CLASS, BY_VALUE, Pass
from ...diagnosis.leaks.study import Study, Unclear
from ...diagnosis.origins import Site
from ...schema.records import Finding
from ...schema.vocabulary import Mistake
from . import LeakProbe, Verdicts

_TAKE_LOGITS = (
    "cross_entropy",
    "log_softmax",
    "binary_cross_entropy_with_logits",
    "logsigmoid",
    "log_sigmoid",
)
_TAKE_LOGARITHMS = ("nll_loss", "kl_div", "ctc_loss")
_RESHAPING = (
    "View",
    "Reshape",
    "Transpose",
    "Permute",
    "Squeeze",
    "Unsqueeze",
    "Slice",
    "Select",
    "Index",
    "Clone",
    "ToCopy",
    "Alias",
    "UnsafeView",
    "TBackward",
)


class Objective(LeakProbe):
    check = Mistake.OBJECTIVE

    def examine(self, study: Study) -> Verdicts:
        look = _LossLook()
        study.run({}, study.replayer.fp32, look)
        found = [self.finding(*each) for each in look.mistakes[:1]]
        try:
            return [*found, *self._shifted_twice(study, study.once(cuts_of))]
        except Unclear:
            if not found:
                raise
            return [*found]

    def _shifted_twice(self, study: Study, tried: list[Tried]) -> Iterator[Finding]:
        """A second head may look further ahead, beside one that predicts the next."""
        by_ids = [
            each for each in tried if (t := each.cuts.track.targets) is not None and not t.is_floating_point()
        ]
        gaps = [_gap(study, each) for each in by_ids]
        if gaps and None not in gaps and min(gaps) == 1:  # type: ignore[type-var]
            yield self.finding(
                by_ids[gaps.index(1)].cuts.track.site,
                "Each prediction is scored on the token after the next: it never sees the one just before "
                "its target. The targets are shifted twice, so the model will skip a token when it "
                "generates.",
                "Shift the targets once. If the model or its loss shifts them, pass them as the inputs are.",
            )


def _gap(study: Study, tried: Tried) -> int | None:
    """How many inputs before its target a prediction does not see."""
    gaps = []
    for at, experiment in tried.experiments.items():
        then, now = study.pair(experiment, study.policy)
        policy = study.policy if then.shapes == now.shapes else study.replayer.fp32
        effects, counts = tried.cuts.effects(*study.pair(experiment, policy)), tried.cuts.track.counted.any(0)
        reached = (effects > 1e-2 * effects.max()).nonzero().flatten()
        if len(reached) and counts[at + 1 : at + 2].any():
            gaps.append(max(0, int(reached[0]) - at - 1))
    return min(gaps, default=None)


class _LossLook(Pass):
    def __init__(self) -> None:
        super().__init__()
        self.mistakes: list[tuple[Site, str, str]] = []
        self._squashed: dict[Any, Site] = {}  # by autograd's node

    def call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        given = [each for each in args[:2] if isinstance(each, Tensor)]
        normalises = name == "logsumexp" and kwargs == {"dim": -1, "keepdim": True}  # as Categorical does
        if (normalises or name in (*_TAKE_LOGITS, *_TAKE_LOGARITHMS)) and given:
            self._look_at_logits(name, given[0])
        result = func(*args, **kwargs)
        if name in ("softmax", "sigmoid") and result.grad_fn is not None:
            self._squashed[result.grad_fn] = replace(self.site, op=name)
        by_hand = (
            name.strip("_") in ("sub", "rsub", "mul") and not self.site.module if len(given) == 2 else False
        )
        if len(given) == 2 and (name in BY_VALUE or by_hand):
            self._look_at_shapes(name.strip("_"), *given)
        return result

    def _look_at_logits(self, op: str, given: Tensor) -> None:
        node, steps = given.grad_fn, 0
        while node is not None and node.name().startswith(_RESHAPING) and steps < 16:
            node, steps = node.next_functions[0][0], steps + 1
        site, here = self._squashed.get(node), self.site.source
        if site is None and op in BY_CLASS and given.requires_grad and given.dim() > 1 and given.shape[1] > 1:
            adds_up = given.min() >= 0 and torch.allclose(
                given.sum(1).float(), given.new_ones(()).float(), atol=1e-4
            )
            site = replace(self.site, op=op) if adds_up else None
        if site is not None:
            takes = "log-probabilities" if op in _TAKE_LOGARITHMS else "logits"
            message = (
                f"{op} ({here}) takes {takes}, and is given probabilities, from "
                f"{float(given.detach().min()):.2g} to {float(given.detach().max()):.2g}. The loss can then "
                "never come near zero, and wrong answers that are sure get almost no gradient."
            )
            self.mistakes.append(
                (site, message, f"Give it {takes}: take the {site.op} out, or its logarithm.")
            )
        elif op == "nll_loss" and node is not None and node.name().startswith(("Addmm", "Mm")):
            message = "nll_loss takes log-probabilities, and is given logits. It then falls without end."
            self.mistakes.append(
                (replace(self.site, op=op), message, "Use cross_entropy, or log_softmax first.")
            )

    def _look_at_shapes(self, op: str, one: Tensor, other: Tensor) -> None:
        """A loss over pairs has outputs on both sides, or says so by an axis of its own."""
        outputs, targets = (one, other) if one.requires_grad else (other, one)
        if not outputs.requires_grad or one.numel() != other.numel() or one.numel() < 2:
            return
        is_said = (
            targets.requires_grad or one.dim() == other.dim() or "Unsqueeze" in type(outputs.grad_fn).__name__
        )
        shape = torch.broadcast_shapes(one.shape, other.shape)
        if shape.numel() > one.numel() and (op in BY_VALUE or not is_said):
            message = (
                f"Outputs of shape {list(outputs.shape)} are broadcast against targets of shape "
                f"{list(targets.shape)}, to {list(shape)}. Each is scored on every row's target, so the "
                "model learns only their mean."
            )
            self.mistakes.append(
                (replace(self.site, op=op), message, "Give both one shape, as by squeeze(-1).")
            )
