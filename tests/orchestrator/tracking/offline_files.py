"""Reads back the .wandb files that the client wrote: protobuf records in LevelDB's log format."""

import json
import struct
from dataclasses import dataclass, field

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST_PART = 1, 4


@dataclass
class OfflineRun:
    id: str = ""
    group: str = ""
    tags: list = field(default_factory=list)
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    artifacts: dict = field(default_factory=dict)  # the names of its files, by type
    exit_code: int | None = None


def records(data):
    position, parts = HEADER, b""
    while position + HEADER <= len(data):
        if (left := BLOCK - position % BLOCK) < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        parts += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (WHOLE, LAST_PART):
            yield Record.FromString(parts)
            parts = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def offline_runs(folder):
    """One for each file, so a duplicate shows."""
    runs = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        runs.append(run := OfflineRun())
        for record in records(path.read_bytes()):
            match record.WhichOneof("record_type"):
                case "run":
                    run.id, run.group, run.tags = (
                        record.run.run_id,
                        record.run.run_group,
                        list(record.run.tags),
                    )
                    run.config |= values(record.run.config.update)
                case "history":
                    run.history.append(values(record.history.item))
                case "summary":
                    run.summary |= values(record.summary.update)
                case "artifact":
                    run.artifacts[record.artifact.type] = {e.path for e in record.artifact.manifest.contents}
                case "exit":
                    run.exit_code = record.exit.exit_code
    return runs
