"""Says what a job is busy with, from its stack, so that a user's own code need not announce anything."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import CodeType
from typing import Any

from ...recipes.loader import Recipe
from ..attach import script_run
from ..diagnosis.replay import Replayer
from ..diagnosis.search import modules_that_cure
from ..runtime.storage import StorageCounter
from ..schema.messages import Doing, Event
from ..training import assembly, init_from
from ..training.batches import BatchStream
from ..training.checkpoints import Checkpoints
from ..training.validation import validate
from .export import export_weights

_LOOK_EVERY = 0.5  # seconds
# The hub's client waits for threads of its own, and so need not have an HTTP library on this stack.
_DOWNLOADERS = (
    "huggingface_hub.file_download",
    "huggingface_hub._snapshot_download",
    "http.client",
    "httpcore",
    "urllib3",
)
# The first that is under way counts: a search replays, and a replay builds.
_ACTIVITIES: dict[str, tuple[Callable[..., Any], ...]] = {
    "searching for the modules that cure the step": (modules_that_cure,),
    "replaying the step": (Replayer.run,),
    "running the script": (script_run.record,),
    "building the model": (Recipe.build, assembly.assemble),
    "loading weights": (init_from.read_start, Checkpoints.resume),
    "validating": (validate,),
    "reading data": (Recipe.warm_up, Recipe.batches, BatchStream.__next__, BatchStream.exhausted),
    "saving": (Checkpoints.save, Checkpoints.wait, export_weights),
}


@contextmanager
def reporting_activity(report: Callable[[Event], None]) -> Iterator[None]:
    """Reports, from another thread, each change in what this thread is doing."""
    watched, ended = threading.get_ident(), threading.Event()

    def follow() -> None:
        last = ""
        while not ended.wait(_LOOK_EVERY):
            if StorageCounter.active:  # a look could keep a frame's tensors alive, and so add to the peak
                continue
            activity = _activity_in(_stack_of(watched))
            if activity != last:
                report(Doing(activity))
                last = activity

    report(Doing(""))
    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    try:
        yield
    finally:
        ended.set()
        follower.join()


def _stack_of(thread: int) -> dict[CodeType, str]:
    """The code that is under way, with its module's name, from the innermost."""
    frames = walk_stack(sys._current_frames()[thread])
    return {frame.f_code: str(frame.f_globals.get("__name__")) for frame, _ in frames}


def _activity_in(stack: dict[CodeType, str]) -> str:
    """Empty for the job's plain work."""
    if any(module.startswith(_DOWNLOADERS) for module in stack.values()):
        return "downloading"
    imports = [
        module for code, module in stack.items() if code.co_name == "<module>" and module != "__main__"
    ]
    if imports:
        return f"importing {imports[-1].partition('.')[0]}"
    for activity, functions in _ACTIVITIES.items():
        if any(function.__code__ in stack for function in functions):
            return activity
    return ""
