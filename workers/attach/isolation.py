"""Keeps a replay away from the live run, whose other threads go on meanwhile."""

import builtins
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ... import temporary
from ..runtime import free_memory
from ..runtime.ranks import Asked
from ..runtime.subject import Subject
from ..runtime.tensors import map_tensors
from ..tap.ops import seeing_calls
from ..tap.patches import Patches
from . import python_state


@contextmanager
def isolated(subject: Subject, twin: nn.Module, others: list[Any]) -> Iterator[Asked]:
    """Sends calls of the loop's modules to their copies, and lets nothing reach a file or another rank."""
    twins, asked, thread = _twins(subject, twin), Asked(), threading.get_ident()

    def is_the_replays() -> bool:  # a GPU's backward pass has threads of its own
        return threading.get_ident() == thread or torch._C._current_graph_task_id() >= 0

    def instead(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (replacement if is_the_replays() else original)(*args, **kwargs)

    def calling_the_twin(call: Any) -> Any:
        return instead(lambda module, /, *a, **k: call(twins.get(module, module), *a, **k), call)

    class Muted:
        def __init__(self, file: Any) -> None:
            self._file = file

        def __getattr__(self, name: str) -> Any:
            found = getattr(self._file, name)
            return instead(_nothing, found) if name in ("write", "writelines") else found

    def open_for_reading(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return real_open(file if set(mode) <= set("rbt") else os.devnull, mode, *args, **kwargs)

    real_open = builtins.open
    patches = {
        "torch.nn.Module.__call__": calling_the_twin,
        "torch.save": lambda save: instead(_nothing, save),
        "torch.distributed.is_initialized": lambda original: instead(asked, original),
        # Every collective asks this first, even of a group that a module holds.
        "torch.distributed.distributed_c10d._rank_not_in_group": lambda ask: instead(_refuse_collective, ask),
    }
    with ExitStack() as stack:
        stack.enter_context(python_state.preserved(twin, others, Muted))
        stack.enter_context(Patches(patches))
        stack.enter_context(redirect_stdout(Muted(sys.stdout)))
        for owner, name, replacement in (
            (builtins, "open", open_for_reading),
            (sys.modules["io"], "open", open_for_reading),
            (logging.Logger, "handle", _nothing),
        ):
            stack.enter_context(temporary.attribute(owner, name, instead(replacement, getattr(owner, name))))
        # The loop may have these open around its update.
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(subject.ranks.device.type, enabled=False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield asked


@contextmanager
def redirected(subject: Subject, twin: nn.Module) -> Iterator[None]:
    """Hands each op the copy's weights and buffers for the loop's own, and rewinds generators afterwards."""
    generators: dict[torch.Generator, Tensor] = {}
    copies = {
        id(tensor): other
        for module, copy in _twins(subject, twin).items()
        for key, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and (other := (copy._parameters | copy._buffers).get(key)) is not None
    }
    require_room = free_memory.HostGuard()

    def run(func: Any, args: Any, kwargs: Any) -> Any:
        if "c10d" in (getattr(func, "__module__", None) or ""):
            _refuse_collective()
        if (generator := kwargs.get("generator")) is not None and generator not in generators:
            generators[generator] = generator.get_state()
        args, kwargs = map_tensors(lambda tensor: copies.get(id(tensor), tensor), (args, kwargs))
        result = func(*args, **kwargs)
        require_room(result)
        return result

    observer: AbstractContextManager[Any] = seeing_calls(run)
    try:
        with observer:
            yield
    finally:
        for generator, state in generators.items():
            generator.set_state(state)


def _twins(subject: Subject, twin: nn.Module) -> dict[nn.Module, nn.Module]:
    return {module: twin.get_submodule(name) for module, name in subject.names.items()}


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _refuse_collective(*_: Any) -> NoReturn:
    raise RuntimeError("the step exchanges tensors with other ranks, which are not replaying it")
