"""Finds the user's own line among the callers."""

from pathlib import Path
from types import FrameType

import torch

_NOT_THE_MODEL = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent.parent}/")


def is_model_code(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_NOT_THE_MODEL)


def model_line(frame: FrameType | None) -> str:
    """The innermost line that is neither torch's nor ours."""
    while frame is not None and not is_model_code(frame):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""
