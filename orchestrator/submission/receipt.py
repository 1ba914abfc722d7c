"""A note in the sweep folder of the job that last worked on it."""

import json
from contextlib import suppress
from dataclasses import dataclass

from ..redaction import hidden
from ..store import Store
from ..workers.schema import serial

NAME = "submission.json"


@dataclass(frozen=True)
class Receipt:
    job: str
    address: str
    sweep: str  # its id, which names its folder on the cluster

    def save(self, store: Store) -> None:
        store.save_text(NAME, serial.dumps(hidden(self)))


def receipt_in(store: Store) -> Receipt | None:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        return serial.parse(Receipt, json.loads((store.folder / NAME).read_bytes()))
    return None


def sweep_id_of(store: Store) -> str | None:
    receipt, sweep = receipt_in(store), store.earlier_sweep()
    if sweep and sweep.id:
        return sweep.id
    return receipt.sweep if receipt else None
