"""Has the workers look at each recipe and its data, so that bad input is refused before any trial starts."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ..config import keys
from ..config.dotted import flatten
from ..definitions import Trial
from ..errors import InputError
from ..recipes import catalog
from ..scheduling.executor import Executor
from ..scheduling.work import Work
from ..store import Store
from ..workers.schema.file_marks import mark_of
from ..workers.schema.messages import Failure, Inspection, InspectRequest
from ..workers.schema.spec import PLAN_KEYS, Spec
from .console import say
from .progress import Progress

Found = list[tuple[InspectRequest, Inspection]]

_MOST_LOOKS = 64  # in a larger grid, a bad value shows in its own trial


def own_keys(spec: Spec) -> dict[str, Any]:
    """The keys that only the recipe can read."""
    train = spec.train_extra | {"batch_size": spec.train.batch_size}
    found = flatten({"model": spec.model, "data": spec.data, "train": train})
    return {key: value for key, value in found if value is not None and key != "data.skip"}


def nothing_to_doubt(trials: Iterable[Trial]) -> bool:
    """Our own recipes, as they come: the look only fills their caches."""
    return all(
        spec.recipe in catalog.BUILT_IN and not (own_keys(spec) or any(_named_parts(spec)))
        for spec in (trial.spec for trial in trials)
    )


def _named_parts(spec: Spec) -> list[Any]:
    """What names modules, inputs, buffers or weights that the model may turn out to lack."""
    return [*(getattr(spec, key) for key in PLAN_KEYS), spec.train.init_from]


def _inspections(trials: Iterable[Trial], trees: bool, check_keys: bool) -> list[Work]:
    """One for each model and data, as long as it has a value that no earlier one had."""
    groups: dict[str, dict[str, Spec]] = defaultdict(dict)
    script_steps: dict[str, int] = defaultdict(int)
    for spec in (replace(trial.spec, device="cpu") for trial in trials):
        train = spec.train
        script_steps[spec.recording] = max(script_steps[spec.recording], spec.script_steps)
        variant = (spec.world_size, train.accumulate, _named_parts(spec))
        key = repr((variant, bool(train.validate_every), spec.wrap if trees else None))
        groups[repr((spec.recipe, spec.script_args, own_keys(spec)))].setdefault(key, spec)
    works: list[Work] = []
    seen: set[str] = set()
    for first, *others in (list(specs.values()) for specs in groups.values()):
        values = {repr((first.recording, item)) for item in (*own_keys(first).items(), ())}
        if values - seen and (len(works) < _MOST_LOOKS or repr((first.recording, ())) not in seen):
            seen |= values
            given = list(own_keys(first)) if check_keys else []
            request = InspectRequest([first, *others], given, trees, script_steps[first.recording])
            works.append(Work(first, request, f"A look at {Path(first.recipe).name}", urgent=True))
    return works


def look(trials: list[Trial], executor: Executor, trees: bool = False, check_keys: bool = True) -> Found:
    """Raises for bad input. A recipe that raises or crashes later than its import is left to its trials."""
    found = []
    works = _inspections(trials, trees, check_keys)
    for work, outcome in executor.inspect(works, Progress().follow):
        reply = outcome.reply
        if isinstance(reply, Failure) and reply.bad_input:
            raise InputError(reply.reason)
        if isinstance(reply, Failure) and reply.died and not outcome.imported and not reply.lost:
            raise InputError(f"{work.spec.recipe} failed to import. {reply.reason}")
        assert isinstance(work.request, InspectRequest)
        found.append((work.request, reply if isinstance(reply, Inspection) else Inspection()))
    _require_read(found)
    return found


def say_notes(found: Found) -> None:
    for note in dict.fromkeys(note for _, inspection in found for note in inspection.notes):
        say(note)


def set_aside_other_runs(found: Found, trials: list[Trial], store: Store) -> None:
    """Makes a stored result stale if its script now gives other weights or batches, or a file has changed."""
    runs = {request.specs[0].recording: inspection.script_run for request, inspection in found}
    marks = cache(mark_of)
    for trial in trials:
        if stored := store.measurements(trial.id):
            pairs = [(marks(path), mark) for path, mark in stored.files_read.items()]
            pairs.append((runs.get(trial.spec.recording, "") if stored.script_run else "", stored.script_run))
            if any(now not in ("", then) for now, then in pairs):
                for earlier in (stored, *store.replicas(trial.id)):
                    earlier.measured_by = "other data"


def _require_read(found: Found) -> None:
    given = {key for request, _ in found for key in request.keys}
    read: set[str] = set()
    for request, inspection in found:
        read.update(request.keys if inspection.keys_read is None else inspection.keys_read)
    for key in sorted(given - read):
        if key in keys.KEYS:
            raise InputError(f"{key}: no recipe reads this key. A recipe's functions get it as config.{key}.")
        raise InputError(f"{key}: {keys.unknown(key, {name for name in read if '.' in name})}")
