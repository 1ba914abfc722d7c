"""Which of a sweep folder's files travel between the user's machine and the cluster."""

import re
from collections.abc import Iterator

from ..running.training import is_settled
from ..store import INDEX, Store

_NAME = re.compile(
    r"sweep\.json|logs/\w+\.log|trials/(?P<trial>\w+)\.json|noise/(?P<twin>\w+)-(?P<replica>\d+)\.json",
    re.ASCII,
)


def travels(name: str) -> bool:
    """No name that leads out of the folder does."""
    return bool(_NAME.fullmatch(name))


def holds_result(store: Store, name: str) -> bool:
    """Whether the file is a whole result, of a trial that need not run again."""
    match = _NAME.fullmatch(name)
    trial_id = match and (match["trial"] or match["twin"])
    # A Store remembers what it has read, which here would be stale, and the whole sweep.
    return bool(match and is_settled(Store(store.folder).measurements(trial_id, int(match["replica"] or 0))))


def files_of(store: Store, with_logs: bool = True) -> Iterator[tuple[str, str]]:
    """Each one's name and text: the index, then results, then logs."""
    for pattern in (INDEX, "trials/*", "noise/*", *(["logs/*"] if with_logs else [])):
        for path in sorted(store.folder.glob(pattern)):
            name = path.relative_to(store.folder).as_posix()
            if travels(name) and path.is_file():
                yield name, path.read_bytes().decode(errors="replace")


def take(store: Store, name: str, text: str) -> None:
    """Saves a file from the other side, unless that would replace a result."""
    if travels(name) and not holds_result(store, name):
        store.save_text(name, text)
