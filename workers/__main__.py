"""`python -m orchestrator.workers SPEC.json` runs one trial with torch alone and prints what it measured.

SPEC.json is a spec, or a trial's file from a sweep folder. For several ranks, start it with torchrun.
"""

import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from .. import redaction
from .jobs.dispatch import run_as_this_process
from .schema import serial
from .schema.messages import Job
from .schema.records import Measurements
from .schema.spec import Spec
from .schema.vocabulary import Status


def main(arguments: list[str]) -> int:
    if len(arguments) != 1 or arguments[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        return 2
    try:
        stored = json.loads(Path(arguments[0]).read_bytes())
        spec = redaction.revealed(serial.parse(Spec, stored.get("spec", stored), strict=True))
        redaction.learn(spec)
    except redaction.NotRevealed as error:
        print(error, file=sys.stderr)
        return 2
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        print(f"{arguments[0]} is not a trial's spec: {error!r}", file=sys.stderr)
        return 2
    if spec.world_size != int(os.environ.get("WORLD_SIZE", 1)):
        print(
            f"Start it with torchrun --nproc-per-node {spec.world_size} -m orchestrator.workers",
            file=sys.stderr,
        )
        return 2
    # torchrun's own store has MASTER_PORT.
    port = int(os.environ.get("MASTER_PORT", 0)) + 1
    rendezvous = f"{os.environ['MASTER_ADDR']}:{port}" if spec.world_size > 1 else None
    rank, gpu = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
    job = Job(spec, rank=rank, rendezvous=rendezvous, gpu=gpu)
    with redirect_stdout(sys.stderr), TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        result = run_as_this_process(replace(job, recordings=scratch), Path(scratch), lambda event: None)
    if job.rank == 0:
        print(serial.dumps(redaction.hidden(result)))
    return int(not isinstance(result, Measurements) or result.status == Status.ERROR)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
