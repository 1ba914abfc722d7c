"""Finds the user's own line among the callers."""

import contextlib
import re
from functools import cache
from pathlib import Path
from types import FrameType

import torch

from ..runtime.libraries import is_a_librarys

_NOT_THE_MODEL = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent.parent}/", contextlib.__file__)
_LAUNCHERS = re.compile("/triton/(runtime|backends)/|/deepspeed/(runtime|utils)/")


def is_model_code(frame: FrameType) -> bool:
    return _is_the_models(frame.f_code.co_filename)


@cache
def _is_the_models(file: str) -> bool:
    return not file.startswith(_NOT_THE_MODEL) and not _LAUNCHERS.search(file)


def calling_line(frame: FrameType | None, passing_on: str) -> str:
    """The same as `model_line`, but past a library's functions whose names say that they pass the call on."""
    while frame is not None and frame.f_back is not None:
        is_installed = is_a_librarys(frame.f_code.co_filename)
        if is_model_code(frame) and not (is_installed and re.search(passing_on, frame.f_code.co_name)):
            break
        frame = frame.f_back
    return model_line(frame)


def model_line(frame: FrameType | None) -> str:
    """The innermost line that is neither torch's nor ours."""
    while frame is not None and not is_model_code(frame):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""
