"""A cheap mark of a file's content, which is the same for a copy on another machine."""

import zlib
from contextlib import suppress
from pathlib import Path

_SAMPLES, _SAMPLE_BYTES = 16, 2**16


def mark_of(name: str) -> str:
    """Its size, and a checksum of up to a megabyte from all over it. Empty if it cannot be read."""
    with suppress(OSError):
        if Path(name).is_file():
            size, checksum = Path(name).stat().st_size, 0
            with Path(name).open("rb") as file:
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(start)
                    checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
            return f"{size}-{checksum:08x}"
    return ""
