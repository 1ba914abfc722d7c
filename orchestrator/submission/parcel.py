"""What a job is given, as its working directory: the sweep, the user's files and the results so far."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

from ..definitions import Sweep
from ..store import Store
from ..workers.schema import serial
from . import contents

_SWEEP, _FILES, _RESULTS = "sweep.json", "files.zip", "results.zip"
_LARGEST = 95 * 2**20  # the Jobs API takes 100 MiB


def write(folder: Path, sweep: Sweep, archive: bytes, store: Store) -> int:
    """Returns how many of the store's files there was no room for."""
    (folder / _SWEEP).write_text(serial.dumps(sweep))
    (folder / _FILES).write_bytes(archive)
    room, left_out = _LARGEST - len(archive), 0
    with zipfile.ZipFile(folder / _RESULTS, "w", zipfile.ZIP_DEFLATED) as results:
        for name, text in contents.files_of(store, with_logs=False):
            if len(text) > room:
                left_out += 1
                continue
            results.writestr(name, text)
            room -= results.getinfo(name).compress_size + 256
    return left_out


def sweep_in(folder: Path) -> Sweep:
    return serial.parse(Sweep, json.loads((folder / _SWEEP).read_bytes()))


def archive_in(folder: Path) -> bytes:
    return (folder / _FILES).read_bytes()


def results_in(folder: Path) -> Iterator[tuple[str, str]]:
    with zipfile.ZipFile(folder / _RESULTS) as results:
        for name in results.namelist():
            yield name, results.read(name).decode()
