"""A watched run's folder: a sweep with a trial for each process that trains, rewritten as it goes on."""

import json
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from ..definitions import Fix, Machine, Sweep, Trial
from ..errors import InputError
from ..judging.results import Result, Results
from ..reports.saving import save_report
from ..store import PLAN_FORMAT, Store
from ..workers.schema.records import Measurements, Watched
from ..workers.schema.spec import Spec
from ..workers.schema.vocabulary import Ended

EARLIER = "earlier"


class Folder:
    def __init__(self, path: Path, name: str, recipe: str, joins: bool, accept: Sequence[str] = ()) -> None:
        """Raises InputError if it cannot be used. With `joins`, it adds a run to its parent process's."""
        self.store, self._joins = Store(path), joins
        with ExitStack() as lock:
            if not joins:
                lock.enter_context(self.store.locked())
                self._set_aside_an_earlier_run()
            self._lock = lock.pop_all()
        trial = Trial(Spec(recipe), name, "none", id=uuid.uuid4().hex[:12], watched=True)
        created = datetime.now(UTC).isoformat(timespec="seconds")
        self.sweep = Sweep(
            f"watch-{Path(name).stem}",
            [trial],
            str(Path.cwd()),
            id=trial.id,
            created=created,
            twins=False,
            accept=list(accept),
        )
        self.store.save(trial, Measurements(watched=Watched(how=Ended.RUNNING)))
        if not joins:
            self.store.save_sweep(self.sweep)

    def _set_aside_an_earlier_run(self) -> None:
        """A job that is started again comes with the same --out, and must not lose why it ended."""
        path, earlier = self.store.folder, self.store.earlier_sweep()
        if earlier is None:
            return
        if not all(trial.watched for trial in earlier.trials):
            raise InputError(f"--out {path} holds a sweep. Name a new folder.")
        aside = next(free for number in count(1) if not (free := path / EARLIER / str(number)).exists())
        aside.mkdir(parents=True)
        steps = [step.name for step in path.glob("step*")]
        for name in ("trials", "fixes", "plans", *steps, "report.html", "wandb", "sweep.json"):
            if (path / name).exists():
                (path / name).rename(aside / name)

    @property
    def trial(self) -> Trial:
        return self.sweep.trials[0]

    @property
    def plan(self) -> str:
        return f"plans/{self.trial.id}.json"

    def save(self, spec: Spec, measured: Measurements, torch_version: str) -> Result:
        spec = replace(spec, recipe=self.trial.spec.recipe)
        trial = replace(self.trial, spec=spec, wrap=spec.wrap.shard)
        machine = Machine(spec.device, "" if spec.device == "cpu" else measured.hardware, torch_version)
        sweep = replace(self.sweep, trials=[trial], machine=machine)
        self.store.save(trial, measured)
        if not self._joins and (sweep != self.sweep or self.store.unsaved):
            self.store.save_sweep(sweep)
        self.sweep = sweep
        return self.result()

    def save_unwatched(self, error: BaseException | None) -> None:
        """For a script that never imported torch, as one that only launches others."""
        watched = Watched(ended=True, how=Ended.RAISED if error else Ended.FINISHED, error=repr(error or ""))
        self.store.save(self.trial, Measurements(watched=watched))

    def save_report(self) -> None:
        save_report(Results(Store(self.store.folder)))

    def save_fix(self, fix: Fix) -> None:
        if fix.plan:
            plan = {
                "format": PLAN_FORMAT,
                "recipe": self.trial.recipe,
                "precision": fix.precision,
                "fp32_modules": fix.fp32_modules,
                "cast_modules": [],
                "verified": fix.verified,
                "settings": {},
            }
            self.store.save_text(fix.plan, json.dumps(plan, indent=2) + "\n")
        self.store.save_fix(self.trial.id, fix)

    def result(self) -> Result:
        return Results(self.store, self.sweep).finished[0]

    def close(self) -> None:
        self._lock.close()
