"""One watched run: joins the follower to the folder, the terminal and W&B."""

import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import redaction
from ..errors import InputError, suggestion
from ..judging.results import Result
from ..judging.verdicts import FAILURES
from ..reports import wording
from ..reports.explanation import describe_fault, describe_fix
from ..reports.table import paragraph
from ..running.folders import new_folder
from ..tracking.beside import RunBeside, require_wandb
from ..workers.schema.records import Fault, Step
from . import fixes
from .folder import Folder

if TYPE_CHECKING:
    from ..workers.attach.follower import Follower
    from ..workers.attach.inquiry import Finding

ON_FAULT = ("continue", "stop", "heal")
_LEAST_PAUSE, _PAUSE_IN_SAVES = 1.0, 200  # between two saves: in seconds, and in the time that one takes
_FIGURES = re.compile(r"\d[\d.,e+-]*(?=[x% ]|\.$|$)")


def _is_first_rank() -> bool:
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    rank = next(filter(None, map(os.environ.get, ("RANK", "LOCAL_RANK", "SLURM_PROCID"))), "0")
    return rank == "0"


class Session:
    """Only the first rank writes the folder and speaks."""

    current: "Session | None" = None

    def __init__(
        self,
        name: str,
        recipe: str,
        arguments: list[str],
        out: Path | None,
        on_fault: str,
        wandb: bool = False,
        speaks: bool = True,
    ) -> None:
        """Raises InputError before anything is changed. It does not import torch."""
        if on_fault not in ON_FAULT:
            raise InputError(f'on_fault: "{on_fault}" is not known. {suggestion(str(on_fault), ON_FAULT)}')
        redaction.learn(arguments)  # they are not stored, but an error may quote them
        if wandb:
            require_wandb()
        self._shown = out or new_folder(f"watch-{Path(name).stem}")
        self.folder = self._shown.absolute()  # the script may change its directory
        self.result: Result | None = None
        self._on_fault, self._process = on_fault, os.getpid()
        self._files = Folder(self.folder, name, recipe) if speaks and _is_first_rank() else None
        self._wandb = RunBeside(name, self.folder) if wandb and self._files else None
        self._follower: Follower | None = None
        self._told: set[str] = set()
        self._due = 0.0

    def attach(
        self, stop: Callable[[Fault], BaseException], model: Any = None, optimizers: Sequence[Any] = ()
    ) -> None:
        from ..workers.attach.follower import Follower

        self._follower = Follower(self, self._on_fault, stop, model, optimizers)
        self._follower.interception.install()
        Session.current = self

    @property
    def fault(self) -> Fault | None:
        first = self._follower.run.outcome.first if self._follower else None
        return first.fault if first else None

    @property
    def stopped_it(self) -> bool:
        return self._follower is not None and self._follower.stop_with is not None

    def stepped(self, step: int, record: Step) -> None:
        if time.monotonic() >= self._due:
            self._save()
        if self._wandb and self.result:
            self._wandb.log(step, record, self.result.metrics)

    def found(self, finding: "Finding", healed: bool) -> None:
        assert finding.fault and self._follower
        outcome, lines = self._follower.run.outcome, [describe_fault(finding.fault)]
        if finding.fp32_same_step is not None and not finding.checks:
            lines.append("In fp32 the step is sound." if finding.fp32_same_step else "It fails in fp32 too.")
        if outcome.last_failed == finding.fault.step and self._on_fault == "heal":
            lines.append("Its update was held back.")
        if healed and outcome.cure:
            lines.append(f"Healed: from here on, the run has {fixes.in_words(outcome.cure)} in fp32.")
        elif finding.cure and outcome.cure:
            lines.append(f"A replay is sound with {fixes.in_words(outcome.cure)} in fp32.")
        if self._files is None and self._follower.run.peers.size > 1:
            return
        self._say(" ".join(lines))
        if self._wandb:
            self._wandb.alert(wording.place(finding.fault), " ".join(lines))
        self._save()

    def tell(self, line: str) -> None:
        self._told.add(_FIGURES.sub("", line))
        self._say(line)

    def close(self, error: BaseException | None = None) -> None:
        """`error` is what ended the run. Never raises."""
        if os.getpid() != self._process:  # a fork that the script made
            return
        try:
            if self._follower:
                self._follower.finish(error)
                self._save()
            self._conclude()
        except Exception as failure:
            self._say(f"The findings could not be completed. {type(failure).__name__}: {failure}")
        finally:
            Session.current = None
            if self._wandb:
                self._wandb.close(self.result)
            if self._files:
                self._files.close()

    def _save(self) -> None:
        files, follower, started = self._files, self._follower, time.monotonic()
        if files is None or follower is None:
            self._due = float("inf")
            return
        result = files.save(
            follower.run.outcome.spec, follower.run.snapshot(), sys.modules["torch"].__version__
        )
        if result.verdict in FAILURES or follower.run.outcome.cure:
            files.save_fix(fixes.fix_of(result, follower.run.outcome, files.plan))
            result = files.results().finished[0]
        self.result = result
        warnings = [*result.warnings, *([result.outlook.message] if result.outlook else [])]
        if result.verdict in FAILURES and follower.run.outcome.first is None:
            warnings.append(result.judgement.reason)
        warnings += [f"{path} could not be written: {why}." for path, why in files.store.unsaved.items()]
        for warning in warnings:
            if warning not in follower.run.outcome.later:  # which were told as they happened
                self._warn(warning, result.measured.step_count)
        self._due = time.monotonic() + max(_LEAST_PAUSE, _PAUSE_IN_SAVES * (time.monotonic() - started))

    def _warn(self, warning: str, steps: int) -> None:
        """Once, though its figures change."""
        if (kind := _FIGURES.sub("", warning)) not in self._told:
            self._told.add(kind)
            self._say(f"Warning after {wording.counted(steps, 'step')}: {warning}")
            if self._wandb:
                self._wandb.alert("warning", warning)

    def _conclude(self) -> None:
        result = self.result
        if self._files is None:
            return
        if result is None or not (result.measured.step_count or result.judgement.fault):
            self._say(
                "No training step was seen. If the script starts processes of its own, run it with torchrun, "
                "or call orchestrator.watch in each."
            )
            return
        self._say(f"{wording.title(result.trial)} is {result.verdict}. {result.judgement.reason}")
        assert self._follower
        if held := self._follower.run.outcome.held_back:
            self._say(f"{wording.counted(held, 'update')} held back.")
        lines = describe_fix(result.fix, self._files.results()) if result.fix else ()
        _print(*lines, f"  Next: {wording.command_line(['orchestrate', 'explain', str(self._shown)])}")

    def _say(self, text: str) -> None:
        _print(paragraph(redaction.hidden(text), "orchestrate: ", "  "))


def _print(*lines: str) -> None:
    with suppress(OSError, ValueError):  # a script may have closed stderr
        print(*redaction.hidden(list(lines)), sep="\n", file=sys.stderr, flush=True)
