"""The system calls that Python has no function for."""

import ctypes
import os
import struct
from collections.abc import Mapping
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)
_SET_SECCOMP, _SET_NO_NEW_PRIVILEGES, _FILTER_MODE = 22, 38, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06  # of classic BPF
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000


def call(function: str, *arguments: Any) -> int:
    """Raises OSError as `os` does."""
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result = getattr(_libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def give_up_privileges() -> None:
    """No program that this process starts gains any, which the kernel demands before it restricts one."""
    call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)


def answer_unrun(errors: Mapping[int, int]) -> None:
    """From now on, each of these system calls does nothing but return its errno. 0 is success."""
    program = [(_LOAD, 0, 0, 0)]
    for number, error in errors.items():
        program += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _ERRNO | error)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    give_up_privileges()
    call("prctl", _SET_SECCOMP, _FILTER_MODE, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
