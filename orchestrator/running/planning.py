"""Has the workers trace set-ups, a few processes for all, and shares a trace where it would be the same."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..errors import InputError
from ..scheduling.executor import Executor
from ..scheduling.work import Ended, Progressed, Work
from ..workers.schema import serial
from ..workers.schema.messages import Failure, PlanRequest, Predicted, Prediction
from ..workers.schema.modes import MODES
from ..workers.schema.spec import SCALER_KEYS, Spec, Train
from .progress import Progress

# A process pays for its imports and its model once, so it takes at least so many set-ups.
_SET_UPS_A_PROCESS = 4
_PROCESSES = min(os.cpu_count() or 1, 4)  # for each recipe; each takes some hundred MB
_SIZED_ALIKE = {"float16": "bfloat16"}


def traced(request: PlanRequest, executor: Executor) -> Iterator[Predicted]:
    """At least one for each of the request's specs, as soon as it is ready."""
    sharing: dict[str, list[int]] = defaultdict(list)
    for index, spec in enumerate(request.specs):
        sharing[_sizes_key(spec)].append(index)
    groups = list(sharing.values())
    on_their_own: list[int] = []
    for found in _run(request, [group[0] for group in groups], executor):
        first, *others = sharing[_sizes_key(request.specs[found.index])]
        if found.prediction.memory is None:  # a model may take one 16-bit format and not the other
            on_their_own += [i for i in others if request.specs[i].precision != found.spec.precision]
            others = [index for index in others if index not in on_their_own]
        for index in (first, *others):
            yield Predicted(index, _with_choices(request.specs[index], found.spec), found.prediction)
    for found in _run(request, on_their_own, executor):
        yield replace(found, spec=_with_choices(request.specs[found.index], found.spec))


def _with_choices(spec: Spec, chosen: Spec) -> Spec:
    return replace(spec, wrap=chosen.wrap, train=replace(spec.train, accumulate=chosen.train.accumulate))


def _sizes_key(spec: Spec) -> str:
    """Equal for specs whose tensors have the same sizes. Seeds share the longest batch of the first."""
    unused = [key.removeprefix("train.") for key in (*SCALER_KEYS, "train.lr")]
    train = replace(spec.train, **{key: getattr(Train(), key) for key in unused}, compile=False)
    mode: object = spec.precision
    if not (spec.frozen_dtype or spec.wrap.reduce_dtype):
        fields = vars(replace(MODES[spec.precision], scale_loss=False, tf32=False))
        mode = {
            key: _SIZED_ALIKE.get(value, value) if isinstance(value, str) else value
            for key, value in fields.items()
        }
    return serial.dumps([mode, replace(spec, precision="", seed=0, device="cpu", train=train)])


def _run(request: PlanRequest, indices: list[int], executor: Executor) -> Iterator[Predicted]:
    waiting: dict[Work, list[int]] = {}
    answered: set[int] = set()

    def add(chunk: list[int]) -> None:
        specs = [replace(request.specs[index], device="cpu") for index in chunk]
        work = Work(specs[0], replace(request, specs=specs), f"Predictions for {Path(specs[0].recipe).name}")
        waiting[work] = chunk
        executor.add(work)

    by_recipe: dict[str, list[int]] = defaultdict(list)
    for index in indices:
        by_recipe[request.specs[index].recipe].append(index)
    for members in by_recipe.values():
        processes = max(1, min(_PROCESSES, len(members) // _SET_UPS_A_PROCESS))
        for start in range(processes):
            add(members[start::processes])
    for update in Progress().follow(executor.run()):
        if isinstance(update, Progressed):
            for event in update.events:
                if isinstance(event, Predicted):
                    answered.add(index := waiting[update.work][event.index])
                    yield replace(event, index=index)
        elif isinstance(update, Ended):
            left = [index for index in waiting.pop(update.work) if index not in answered]
            reply = update.outcome.reply
            if isinstance(reply, Failure) and reply.bad_input:
                raise InputError(reply.reason)
            if left:  # its process died, which costs only the set-up that it was at
                reason = reply.reason if isinstance(reply, Failure) else "Its worker gave no answer."
                yield Predicted(left[0], request.specs[left[0]], Prediction(reason=reason))
            if left[1:]:
                add(left[1:])
