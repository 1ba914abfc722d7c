"""Finds the input of a batch that the cast to 16 bits ruins, before any module has run."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..precision import inputs
from ..precision.policy import Policy
from ..runtime.tensors import HALF, floats_in, map_tensors, named_tensors, tensors_in
from ..schema.records import INPUT, Fault
from ..schema.vocabulary import Kind, Phase
from ..tap.ops import seeing_calls
from .moment import Moment
from .origins import amount, peak
from .replay import Observer, Replayed, Replayer
from .source_lines import model_line

_MOST_TRIED = 8


def ruined_input(
    replayer: Replayer, moment: Moment, policy: Policy, shows_the_fault: Callable[[Replayed], bool]
) -> Fault | None:
    """Runs the step in fp32 with one input rounded at a time, until that alone brings the fault about."""
    if policy.weights not in HALF:
        return None
    kept = inputs.matching(moment.batch, policy.fp32_inputs)
    changed = [
        (name, tensor)
        for name, tensor in named_tensors(moment.batch)
        if floats_in(tensor) and tensor not in kept and not (tensor.to(policy.weights) == tensor).all()
    ]
    # Large values lose most.
    for name, tensor in sorted(changed, key=lambda pair: -peak(pair[1]))[:_MOST_TRIED]:
        rounded = tensor.to(policy.weights).to(tensor.dtype)
        batch = map_tensors(lambda each: rounded if each is tensor else each, moment.batch)  # noqa: B023
        use = _FirstUse()
        if shows_the_fault(
            replayer.run(replace(moment, batch=batch), replace(replayer.fp32, fp32_inputs=[name]), use)
        ):
            return _fault(name, tensor, rounded, policy, moment.step, use.source)
    return None


def _fault(name: str, exact: Tensor, rounded: Tensor, policy: Policy, step: int, source: str) -> Fault:
    limit = policy.mode.format
    start = f'The batch\'s "{name}" reaches {amount(peak(exact))}, and is cast with the weights'
    if peak(exact) > limit.largest:
        kind, message = Kind.OVERFLOW, f"{start}; {limit.label} ends at {amount(limit.largest)}."
    else:
        kind, message = (
            Kind.DRIFT,
            f"{start}. In {limit.label} it is off by up to {amount(peak(rounded - exact))}.",
        )
    return Fault(kind, "", INPUT, Phase.FORWARD, step, source, message, name)


class _FirstUse(Observer):
    source = ""

    @contextmanager
    def forward(self, model: nn.Module) -> Iterator[None]:
        with seeing_calls(self._see):
            yield

    def _see(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if not self.source and floats_in(result) and any(map(inputs.is_marked, tensors_in((args, kwargs)))):
            self.source = model_line(sys._getframe())
        return result
