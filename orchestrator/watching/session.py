"""One watched run: joins the adapter to the folder, the terminal and W&B."""

import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import redaction
from ..errors import InputError
from ..judging.results import Result, Results
from ..judging.verdicts import FAILURES
from ..reports import wording
from ..reports.explanation import describe_fault, describe_fix, describe_spike, describe_unseen
from ..reports.table import paragraph
from ..running.folders import new_folder
from ..store import Store
from ..tracking.beside import RunBeside, require_wandb
from ..workers.schema.records import Fault, Finding, Measurements, Step
from ..workers.schema.spikes import Cause, Spike
from ..workers.schema.vocabulary import Ended, OnFault, Severity
from . import fixes
from .folder import Folder
from .options import Options
from .resuming import Resume

if TYPE_CHECKING:
    from ..workers.attach.adapter import Adapter
    from ..workers.attach.responder import Islands
    from ..workers.watch.probe import Diagnosis

_LEAST_PAUSE, _PAUSE_IN_SAVES = 1.0, 200  # between two saves: in seconds, and in the time that one takes
_EARLY_SAVES = 4
_SPIKE_PATIENCE = 32  # steps
_FIGURES = re.compile(r"(?<= )-?\d[\d.,e+-]*(?=[x% ]|$)")  # not a module's, which is first or follows a dot


class Stopped(SystemExit):
    """No Exception, so that a loop which passes over bad batches does not pass over this."""


def _is_first_rank() -> bool:
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    rank = next(filter(None, map(os.environ.get, ("RANK", "LOCAL_RANK", "SLURM_PROCID"))), "0")
    return rank == "0"


class Session:
    """Of ranks that are watched together, only the first writes the folder and speaks."""

    current: "Session | None" = None

    def __init__(
        self,
        name: str,
        recipe: str,
        arguments: list[str],
        out: Path | None,
        options: Options,
        is_a_child: bool = False,
    ) -> None:
        """Raises InputError before anything is changed. A child adds its run to its parent's folder."""
        redaction.learn(arguments)  # they are not stored, but an error may quote them
        if options.wandb:
            require_wandb()
        self._shown = out or new_folder(f"watch-{Path(name).stem}")
        self.folder = self._shown.absolute()  # the script may change its directory
        self.result: Result | None = None
        self.on_first_step: Callable[[], None] = lambda: None
        self._name, self._recipe, self._options, self._is_a_child = name, recipe, options, is_a_child
        self._process = os.getpid()
        self._files: Folder | None = None
        self._wandb: RunBeside | None = None
        self._resume = Resume(self.folder)
        self._adapter: Adapter | None = None
        self._told: set[str] = set()
        self._spikes_told: set[int] = set()
        self._due, self._pause, self._stopped_a_child = 0.0, 0.0, False
        if not is_a_child and _is_first_rank():
            self._open()

    def attach(
        self, stop: Callable[[str], BaseException], model: Any = None, optimizers: Sequence[Any] = ()
    ) -> None:
        """`stop` makes the exception that ends the loop, from the reason."""
        from ..workers.attach.adapter import Adapter
        from ..workers.attach.responder import Responder

        def stop_at(found: Fault | Finding) -> BaseException:
            return stop(describe_fault(found) if isinstance(found, Fault) else wording.account(found))

        responder = Responder(self, OnFault(self._options.on_fault), self._options.accept)
        self._adapter = Adapter(self, responder, stop_at, model, optimizers)
        self._adapter.interception.install()
        Session.current = self

    @property
    def fault(self) -> Fault | None:
        first = self._adapter.responder.first if self._adapter else None
        return first.fault if first else None

    @property
    def findings(self) -> list[Finding]:
        found = self._adapter.measured.findings if self._adapter else []
        return [finding.given(self._options.accept) for finding in found]

    @property
    def stopped_it(self) -> bool:
        return self._stopped_a_child or (self._adapter is not None and self._adapter.stop_with is not None)

    def take_place(self, rank: int, leads: bool, alone: bool) -> None:
        self.on_first_step()
        if self._files is None and (leads or (alone and self._is_a_child)):
            with suppress(InputError):  # a rank that came too late to meet the others has taken it
                self._open()
        if self._files is None and (leads or alone):
            self._shown = self.folder = self.folder.with_name(f"{self.folder.name}-rank-{rank}")
            self._open()

    def step_folder(self) -> Path:
        taken = (self.folder / "step").exists()  # by another process of the script
        return self.folder / (f"step-{os.getpid()}" if taken else "step")

    def stepped(self, step: int, record: Step) -> None:
        # A job may be killed soon after its checkpoint. Such a save comes early, and puts the next one off.
        marks = self._adapter.measured.marks if self._adapter else None
        early = _EARLY_SAVES * self._pause if marks and marks.saved_before == step else 0.0
        if self._untold_spikes() or time.monotonic() + early >= self._due:
            self._save()
        if self._wandb and self.result:
            self._wandb.log(step, record, self.result.metrics)

    def found(self, diagnosis: "Diagnosis", cure: "Islands | None", held_back: bool) -> None:
        assert diagnosis.fault and self._adapter
        if self._files is None and self._adapter.peers.size > 1:
            return
        lines = [describe_fault(diagnosis.fault)]
        if diagnosis.fp32_same_step is not None and diagnosis.ends_the_run:
            lines.append(
                "In fp32 the step is sound." if diagnosis.fp32_same_step else "It fails in fp32 too."
            )
        if held_back:
            lines.append("Its update was held back.")
        if cure and self._adapter.responder.healed:
            lines.append(f"Healed: from here on, the run has {fixes.in_words(cure)} in fp32.")
        elif cure:
            lines.append(f"A replay is sound with {fixes.in_words(cure)} in fp32.")
        self._say(" ".join(lines))
        if self._wandb:
            self._wandb.alert(wording.place(diagnosis.fault), " ".join(lines))
        self._save()
        if self._files:
            self._files.save_report()

    def noticed(self, finding: Finding) -> None:
        if self._files is None:
            return
        self._say(wording.account(finding))
        if self._wandb and finding.severity == Severity.FAULT:
            self._wandb.alert(wording.heading(finding), wording.account(finding))
        self._due = 0.0

    def tell(self, line: str) -> None:
        self._told.add(_FIGURES.sub("", line))
        self._say(line)

    def close(self, error: BaseException | None = None) -> None:
        """`error` is what ended the run. Never raises."""
        if os.getpid() != self._process:  # a fork that the script made, or it is closed already
            return
        self._process = 0
        try:
            if self._adapter:
                self._adapter.finish(error)
                self._save()
            elif self._files:
                self._files.save_unwatched(error)
            if self._files and not self._is_a_child:
                self._files.close()  # first, so that a child which was killed counts as lost
                self._conclude(self._files)
        except Exception as failure:
            self._say(f"The results could not be completed. {type(failure).__name__}: {failure}")
        finally:
            Session.current = None
            if self._wandb:
                self._wandb.close(self.result)
            if self._files:
                self._files.close()

    def _open(self) -> None:
        self._files = Folder(self.folder, self._name, self._recipe, self._is_a_child, self._options.accept)
        self._resume = Resume(self.folder)
        self._wandb = RunBeside(self._name, self.folder) if self._options.wandb else None

    def _save(self) -> None:
        files, adapter, started = self._files, self._adapter, time.monotonic()
        if files is None or adapter is None:
            return
        responder = adapter.responder
        adapter.watched.healed_at = responder.healed_at
        result = files.save(adapter.spec, adapter.snapshot(), sys.modules["torch"].__version__)
        if news := self._resume.news(result):
            self._keep(news, adapter.measured)
            result = files.save(adapter.spec, adapter.snapshot(), sys.modules["torch"].__version__)
        if result.verdict in FAILURES or responder.cure:
            files.save_fix(fixes.fix_of(result, responder, files.plan))
            result = files.result()
        self.result = result
        for spike in self._untold_spikes():
            self._spikes_told.add(spike.step)
            self._say(describe_spike(spike))
        warnings = [*result.warnings, *([result.outlook.message] if result.outlook else [])]
        if result.verdict in FAILURES and responder.first is None:
            warnings.append(result.judgement.reason)
        warnings += [f"{path} could not be written: {why}." for path, why in files.store.unsaved.items()]
        for warning in warnings:
            if warning not in responder.later:  # which were told as they happened
                self._warn(warning, result.measured.step_count)
        self._pause = max(_LEAST_PAUSE, _PAUSE_IN_SAVES * (time.monotonic() - started))
        self._due = max(time.monotonic(), min(self._due, started + _EARLY_SAVES * self._pause)) + self._pause

    def _untold_spikes(self) -> list[Spike]:
        """One with no cause waits, as it may get one while it grows."""
        if self._adapter is None or self._files is None:
            return []
        watched = self._adapter.watched
        return [
            spike
            for spike in self._adapter.measured.spikes
            if spike.step not in self._spikes_told
            if spike.cause != Cause.UNKNOWN or watched.ended or watched.steps > spike.step + _SPIKE_PATIENCE
        ]

    def _keep(self, news: list[str], measured: Measurements) -> None:
        """Says what is known of a resume, and stores what it lost among the run's warnings."""
        if measured.marks:
            measured.marks.first_step = self._resume.step or 0
        for line in news:
            self.tell(line)
        for warning in self._resume.lost:
            measured.warn(warning)

    def _warn(self, warning: str, steps: int) -> None:
        """Once, though its figures change."""
        if (kind := _FIGURES.sub("", warning)) not in self._told:
            self._told.add(kind)
            self._say(f"Warning after {wording.counted(steps, 'step')}: {warning}")
            if self._wandb:
                self._wandb.alert("warning", warning)

    def _conclude(self, files: Folder) -> None:
        results = Results(Store(self.folder))
        files.save_report()
        seen = [result for result in results.finished if result.measured.step_count or result.judgement.fault]
        if not seen:
            self._say("No training step was seen.")
            return
        for _, finding in results.findings:
            self._say(wording.account(finding))
        for result in seen:
            self._say(f"{wording.title(result.trial)} is {result.verdict}. {result.judgement.reason}")
            _print(*describe_unseen(result), *(describe_fix(result.fix, results) if result.fix else ()))
            self._stopped_a_child |= result.ended == Ended.STOPPED
        if self._adapter and (held := self._adapter.responder.held_back):
            self._say(f"{wording.counted(held, 'update')} held back.")
        _print(f"  Next: {wording.command_line(['orchestrate', 'explain', str(self._shown)])}")

    def _say(self, text: str) -> None:
        _print(paragraph(redaction.hidden(text), "orchestrate: ", "  "))


def _print(*lines: str) -> None:
    with suppress(OSError, ValueError):  # a script may have closed stderr
        if lines:
            print(*redaction.hidden(list(lines)), sep="\n", file=sys.stderr, flush=True)
