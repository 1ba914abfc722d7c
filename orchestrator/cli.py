"""The `orchestrate` command: its arguments, and how errors become exit codes."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from . import __version__, redaction
from .errors import INTERRUPTED, OrchestrateError
from .reports.wording import override
from .running.console import progress_on_stderr


def _folder(name: str) -> Path:
    return Path(name).expanduser()


_ARGUMENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "config": ("config", {"metavar": "CONFIG", "help": "a YAML file, or one of ours such as conf/amp.yaml"}),
    "config or recipe": ("config", {"metavar": "CONFIG|RECIPE", "help": "as sweep takes, or as check does"}),
    "recipe": (
        "recipe",
        {"metavar": "RECIPE", "help": "a .py file, a module, a built-in recipe, hf:NAME or script:FILE"},
    ),
    "overrides": ("overrides", {"nargs": "*", "metavar": "KEY=VALUE", "help": "a comma makes an axis"}),
    "folder": ("folder", {"metavar": "DIR", "type": _folder, "help": "a sweep's folder"}),
    "new folder": ("folder", {"metavar": "DIR", "type": _folder, "nargs": "?", "default": Path()}),
    "trial": ("trial", {"metavar": "TRIAL", "nargs": "?", "help": "an id, or its first few characters"}),
    "job": ("job", {"metavar": "JOB", "help": "the id that submit printed"}),
    "out": (
        "--out",
        {"metavar": "DIR", "type": _folder, "help": "where results go; the same one again resumes"},
    ),
    "required out": (
        "--out",
        {"metavar": "DIR", "type": _folder, "required": True, "help": "where results go"},
    ),
    "address": (
        "--address",
        {"metavar": "A", "help": "none (no Ray), local (a private Ray), or a cluster's HOST:PORT, or auto"},
    ),
    "url": ("--address", {"metavar": "URL", "required": True, "help": "the Jobs API, as http://head:8265"}),
    "memory": ("--memory", {"metavar": "80GB", "help": "the memory of one GPU, to hold trials against"}),
    "dry run": ("--dry-run", {"action": "store_true", "help": "list the trials and draw their wrap trees"}),
    "no wait": ("--no-wait", {"action": "store_true", "help": "print the job's id and return"}),
    "format": ("--format", {"choices": ("table", "json", "csv", "html"), "default": "table"}),
    "old": ("old", {"metavar": "OLD", "type": _folder, "help": "the folder of the sweep before a change"}),
    "new": ("new", {"metavar": "NEW", "type": _folder, "help": "the folder of the sweep after it"}),
    "stack": ("--to", {"choices": ("torch", "accelerate", "trainer", "lightning"), "required": True}),
    "tracker": ("--to", {"choices": ("wandb", "tensorboard", "mlflow"), "default": "wandb"}),
    "script": (
        "script",
        {
            "metavar": "SCRIPT [ARG...]",
            "nargs": argparse.REMAINDER,
            "help": "a training script, and its own arguments",
        },
    ),
    "on fault": (
        "--on-fault",
        {
            "choices": ("continue", "stop", "heal"),
            "default": "continue",
            "help": "what follows the first fault",
        },
    ),
    "accept": (
        "--accept",
        {"metavar": "KIND", "action": "append", "default": [], "help": "a kind of finding that is meant"},
    ),
    "watch out": ("--out", {"metavar": "DIR", "type": _folder, "help": "where results go"}),
    "wandb": (
        "--wandb",
        {"action": "store_true", "help": "also log to the script's W&B run, or to a new one"},
    ),
    "pair format": ("--format", {"choices": ("table", "json", "html"), "default": "table"}),
    "data format": ("--format", {"choices": ("table", "json"), "default": "table"}),
}
_RUNNING = ("overrides", "out", "address", "memory", "dry run")
_COMMANDS = {
    "sweep": ("run a config's grid of trials on Ray", ("config", *_RUNNING)),
    "check": ("try one model in fp32, bf16-mixed and fp16-mixed; a gate for CI", ("recipe", *_RUNNING)),
    "watch": (
        "run a training script unchanged, and diagnose its first fault",
        ("watch out", "on fault", "accept", "wandb", "script"),
    ),
    "report": ("print a sweep's results", ("folder", "format")),
    "explain": ("say what broke, where, and why", ("folder", "trial")),
    "fix": ("find the smallest fix for each failed trial, and prove it", ("folder", "trial", "address")),
    "export": ("print a set-up and its fix as the settings of your own stack", ("folder", "trial", "stack")),
    "compare": ("say where two runs part, and what changed; a gate for CI", ("old", "new", "pair format")),
    "plan": (
        "predict memory and GPU cost without the hardware, and rank a model's set-ups",
        ("config or recipe", "overrides", "memory", "data format"),
    ),
    "publish": ("send stored results to W&B, TensorBoard or MLflow", ("folder", "overrides", "tracker")),
    "submit": ("run a sweep as a Ray job", ("config", "overrides", "url", "out", "memory", "no wait")),
    "fetch": ("bring back a submitted sweep", ("job", "url", "required out")),
    "init": ("write a config and a recipe to start from", ("new folder",)),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redaction.hidden(message))


def _parse(words: list[str]) -> argparse.Namespace:
    redaction.learn(words)
    description = "Find the precision and memory set-up that trains your model stably and cheapest."
    parser = _Parser(prog="orchestrate", description=description)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (summary, arguments) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(command=name)
        command.add_argument("--verbose", action="store_true", help="also log what the machinery does")
        for argument in arguments:
            flag, options = _ARGUMENTS[argument]
            command.add_argument(flag, **options)
    if not words or words[0] not in _COMMANDS or words[0] == "watch":
        return parser.parse_args(words)
    command, words = commands.choices[words[0]], words[1:]
    if "--" not in words or "overrides" not in _COMMANDS[command.get_default("command")][1]:
        return command.parse_intermixed_args(words)  # overrides may stand before and after flags
    parsed = command.parse_intermixed_args(words[: words.index("--")])
    if script_arguments := words[words.index("--") + 1 :]:
        parsed.overrides = [*parsed.overrides, override("script.args", script_arguments)]
    return parsed


def _interrupt(*_: Any) -> None:
    """Once only, so that a second Ctrl-C cannot cut the clean-up short."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main(words: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if words is None else words))
    try:
        with progress_on_stderr(arguments.verbose):
            if arguments.command == "watch":  # signals and stdout are the script's
                return _run(arguments)
            return _run_in_terminal(arguments)
    except OrchestrateError as error:
        print(error, file=sys.stderr)
        return error.exit_code


def _run(arguments: argparse.Namespace) -> int:
    return import_module(f"{__package__}.commands.{arguments.command}").run(arguments)


def _run_in_terminal(arguments: argparse.Namespace) -> int:
    handlers = {number: signal.signal(number, _interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack the characters of a user's names
    try:
        code = _run(arguments)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
