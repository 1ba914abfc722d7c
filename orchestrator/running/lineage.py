"""Finds a trial's checkpoints after an upgrade has changed its id, which names their folder.

A trial's lineage is its id less what upgrades change: our recipes' code, and the versions of torch and
transformers. The sweep folder lists the ids that each lineage has had.
"""

from dataclasses import replace
from pathlib import Path

from ..config import revisions
from ..config.identity import Namer, installed_version, with_library
from ..config.sources import sources_of
from ..definitions import Sweep, Trial
from ..recipes import catalog
from ..store import INDEX, Store
from .console import say


class Lineages:
    def __init__(self, sweep: Sweep, store: Store) -> None:
        self._store = store
        machine = replace(sweep.machine, torch_version="")
        digests = sweep.digests | sweep.sources
        self._namer = Namer(replace(sweep, digests=digests, machine=machine))
        # Up to release 0.2, no id held the commit of a model on the hub.
        digests = {key: digest for key, digest in digests.items() if not key.startswith(revisions.PREFIX)}
        self._earlier_namer = Namer(replace(sweep, digests=digests, machine=machine))

    def note(self, trials: list[Trial]) -> dict[str, list[str]]:
        """Lists those that keep checkpoints. Returns for each one's id the others that it has had."""
        keys = {t.id: self._namer.named(t).id for t in trials if t.spec.train.checkpoint_every}
        if not keys:
            return {}
        stored = self._store.lineages()
        known = dict(stored)
        for trial_id, key in keys.items():
            known[key] = sorted({*known.get(key, ()), trial_id})
        if known != stored:
            self._store.save_lineages(known)
        earlier = {t.id: known.get(self._earlier_namer.named(t).id, []) for t in trials if t.id in keys}
        return {
            trial_id: sorted({*known[key], *earlier[trial_id]} - {trial_id}) for trial_id, key in keys.items()
        }


def say_changes_on_the_hub(earlier: Sweep, sweep: Sweep) -> None:
    for key, commit in earlier.digests.items():
        if key.startswith(revisions.PREFIX) and sweep.digests.get(key, commit) != commit:
            say(
                f"{key.removeprefix(revisions.PREFIX)} has changed since this folder's last run, so its "
                f"trials start afresh. To go on with the earlier model, set model.revision={commit}."
            )


def note_unlisted(earlier: Sweep, sweep: Sweep, store: Store) -> None:
    """Lists the trials of a folder from release 0.1.0, which kept no list, before its index is replaced."""
    if earlier.sources or not any(trial.spec.train.checkpoint_every for trial in earlier.trials):
        return
    sources = {}
    for recipe in {trial.spec.recipe for trial in earlier.trials}:
        if catalog.is_ours(recipe):
            sources[recipe] = ""
            continue
        stored = earlier.digests.get(recipe, "").partition("+")[0]
        for name, source in sweep.sources.items():
            if Path(name).name == Path(recipe).name and _is_unedited(name, stored, sweep, store):
                sources[recipe] = source
    Lineages(replace(earlier, sources=sources), store).note(earlier.trials)


def _is_unedited(recipe: str, stored: str, sweep: Sweep, store: Store) -> bool:
    """That release stored a recipe's digest only mixed with the version of transformers, if it used that."""
    if stored in (with_library(sweep.sources[recipe], v) for v in ("", installed_version("transformers"))):
        return True
    code = sources_of(recipe, sweep.directory)
    if not code.uses_transformers:
        return False
    last_run = (store.folder / INDEX).stat().st_mtime
    untouched = all(file.exists() and file.stat().st_mtime <= last_run for file in code.files)
    doubt = f"Either {Path(recipe).name} or transformers has changed since its checkpoints were written."
    if untouched:
        say(f"{doubt} Its files are older than that run, so it continues from them.")
    else:
        say(f"{doubt} Its files are newer than that run, so it starts afresh. The checkpoints are kept.")
    return untouched
