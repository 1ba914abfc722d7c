"""Finds the op with which an optimizer made a weight, or its own state, non-finite."""

import math
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..runtime import free_memory
from ..runtime.optimizer_copies import copy_of, step_unseen
from ..runtime.readout import read_numbers
from ..runtime.subject import Subject
from ..runtime.tensors import floats_in, local, parameters_of, size_in_bytes, tensors_in
from ..schema.modes import MODES, Precision
from ..schema.records import Fault
from ..schema.vocabulary import Kind, Phase
from ..tap.ops import is_observing
from .origins import OriginTracker, Site

_COPIES = 3  # of the weights and the state, with gradients and the update's own temporaries


def all_finite(tensors: list[Tensor]) -> bool:
    values = floats_in([local(tensor) for tensor in tensors])
    # Not the sum of squares, which overflows long before the values do.
    sums = torch._foreach_norm(values, 1, dtype=torch.float32) if values else ()
    return all(map(math.isfinite, read_numbers(sums)))


def _optimizer_site(kernel: str) -> Site:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    while frame.f_back and (is_observing(frame) or "torch/_" in frame.f_code.co_filename):
        frame = frame.f_back
    return Site(
        "", kernel.strip("_"), f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}", Phase.OPTIMIZER
    )


def replay_update(subject: Subject, step: int) -> Fault | None:
    """Takes the update again on copies, with the same gradients, from a cleaned state."""
    mode = MODES[subject.spec.precision]
    for optimizer in subject.optimizers:
        weights = parameters_of(optimizer)
        if not all_finite([*weights, *tensors_in(list(optimizer.state.values()))]):
            if not _has_room_for_copies(subject, [*weights, *subject.optimizer_state()]):
                return _untraced(optimizer, step)
            return _traced(optimizer, weights, mode, step)
    if mode.master_weights and not all_finite(list(subject.parallel.parameters.values())):
        return Fault(
            Kind.OVERFLOW, "", "copy", Phase.OPTIMIZER, step, "", "A master weight no longer fits 16 bits."
        )
    return None


def _has_room_for_copies(subject: Subject, tensors: list[Tensor]) -> bool:
    device = subject.ranks.device
    room = free_memory.on_the_card(device) if device.type == "cuda" else free_memory.on_the_host()
    return _COPIES * size_in_bytes(tensors) < room


def _untraced(optimizer: Optimizer, step: int) -> Fault:
    message = f"{type(optimizer).__name__} made a weight non-finite."
    return Fault(Kind.NONFINITE, "", "step", Phase.OPTIMIZER, step, "", message)


def _traced(optimizer: Optimizer, weights: list[Tensor], mode: Precision, step: int) -> Fault:
    copies = {weight: weight.detach().clone() for weight in weights}
    for weight, cleaned in copies.items():
        local(cleaned).nan_to_num_(0.0, 0.0, 0.0)
        cleaned.grad = None if weight.grad is None else weight.grad.clone()
    twin = copy_of(optimizer, copies, Tensor.clone)
    for state in floats_in(list(twin.state.values())):
        local(state).nan_to_num_()
    for group in twin.param_groups:
        group.update({key: False for key in ("foreach", "fused") if key in group})
    tracker = OriginTracker(_optimizer_site)
    with tracker.tracking():
        step_unseen(twin)
    name = type(optimizer).__name__
    if not tracker.origins:
        return _untraced(optimizer, step)
    origin = tracker.origins[0]
    message = f"{name}'s {origin.site.op} {origin.message}."
    eps = optimizer.param_groups[0].get("eps")
    if (
        origin.kind == Kind.NONFINITE
        and isinstance(eps, float)
        and not torch.tensor(eps, dtype=getattr(torch, mode.weights))
    ):
        message += f" Its eps of {eps:g} rounds to zero in {mode.format.label}."
    return Fault(origin.kind, "", origin.site.op, Phase.OPTIMIZER, step, origin.site.source, message)
