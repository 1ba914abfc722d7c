"""`orchestrate watch`: runs a training script unchanged, and diagnoses its first fault."""

from argparse import Namespace

from ..errors import InputError
from ..recipes.catalog import SCRIPT_PREFIX
from ..watching.options import Options
from ..watching.script import watch_script


def run(arguments: Namespace) -> int:
    words = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not words:
        raise InputError("Name the script to run, as in `orchestrate watch train.py --lr 3e-4`.")
    script = words[0].removeprefix(SCRIPT_PREFIX)
    accept = [kind for kinds in arguments.accept for kind in kinds.split(",")]
    return watch_script(
        script, words[1:], arguments.out, Options(arguments.on_fault, arguments.wandb, accept)
    )
