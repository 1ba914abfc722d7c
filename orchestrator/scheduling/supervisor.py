"""Runs a job's ranks on this node through its fork server, and watches them. Knows nothing of Ray."""

import json
import selectors
import shutil
import signal
import socket
import time
import uuid
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from ..definitions import Resources
from ..redaction import hidden
from ..workers.schema import checkpoint_files, serial
from ..workers.schema.messages import Doing, Event, Imported, Job, Reply, decode, encode
from .forking import recordings_beside
from .job_log import JobLog
from .work import News, Outcome, Printed, Work, most_telling, no_reply

_REPORT_EVERY, _REPORT_RARELY = 0.5, 2.0  # seconds. Through Ray, each report takes 5 ms of a core
_LONGEST_NAP, _NAP_SHARE = 0.1, 0.01  # seconds, and of the job's time so far
_GRACE = 2.0  # for rank 0 to say its piece, once another rank has failed
_START_LIMIT, _LEAST_STALL = 900.0, 120.0
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM)


@dataclass(frozen=True)
class Share:
    """The part of a job that one node runs."""

    work: Work
    ranks: range
    resources: Resources
    directory: str
    server: str = ""
    import_paths: list[str] = field(default_factory=list)  # such as the root of the recipe's project
    rendezvous: str | None = None  # where the ranks are on several nodes
    environment: dict[str, str] = field(default_factory=dict)
    cards: list[str] = field(default_factory=list)  # the GPUs of its ranks
    cards_on_node: list[str] = field(default_factory=list)  # with those of the job's other shares here


class _Clock:
    """A job may take as long as it likes while it keeps stepping, unless `resources.timeout` is set."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._started = self._last_step = time.monotonic()
        self._stall_limit: float | None = None

    def stepped(self) -> None:
        waited = time.monotonic() - self._last_step
        self._stall_limit = max(
            self._stall_limit or _LEAST_STALL, waited * (100 if self._stall_limit else 20)
        )
        self._last_step += waited

    def overrun(self, activity: str) -> str | None:
        now, limit = time.monotonic(), self._resources.timeout
        aside = f" It was {activity}." if activity else ""
        if limit and now - self._started > limit:
            return f"Timed out after {limit:g} s (resources.timeout).{aside}"
        stall = self._resources.stall_timeout or self._stall_limit or max(_START_LIMIT, limit or 0)
        if now - self._last_step > stall:
            return f"Timed out: no step finished in {stall:.0f} s (resources.stall_timeout).{aside}"
        return None


def supervise(share: Share) -> Iterator[list[News] | Outcome]:
    """Yields rank 0's events and the log now and then, and last the outcome. Closing it kills the ranks."""
    _take_over_checkpoints(share)
    scratch = Path(share.server).with_name(uuid.uuid4().hex[:12])  # short, as sockets may go below it
    log = JobLog(scratch / "log")
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        selector = cleanup.enter_context(selectors.DefaultSelector())
        connections = [cleanup.enter_context(socket.socket(socket.AF_UNIX)) for _ in share.ranks]
        try:
            scratch.mkdir()
            log.path.touch(0o600)  # by which the node knows of a job that is still waiting for its server
            for rank, connection in zip(share.ranks, connections, strict=True):
                connection.connect(share.server)
                connection.sendall(_request(share, rank, log.path))
                selector.register(connection, selectors.EVENT_READ, (rank, bytearray()))
            outcome = yield from _watch(share, selector, log)
        except OSError as error:
            outcome = no_reply(f"The node's fork server is gone: {error}", lost=True)
        if share.work.spec.device == "cuda":
            _await_exit(connections)
        outcome = replace(outcome, log=hidden(log.tail()))
    yield outcome


def _take_over_checkpoints(share: Share) -> None:
    """Moves these ranks' files to the trial's folder from those that it had before an upgrade."""
    for former, rank in product(share.work.former_folders(), share.ranks):
        folder = Path(share.work.folder or "")
        for file in checkpoint_files.files_of(former, rank):
            with suppress(OSError):  # the trial itself reports a folder that cannot be written
                folder.mkdir(exist_ok=True)
                file.replace(folder / file.name)


def _request(share: Share, rank: int, log: Path) -> bytes:
    work = share.work
    rendezvous = share.rendezvous or (str(log.with_name("ranks")) if work.ranks > 1 else None)
    job, environment = Job(work.spec, work.request, rank, rendezvous, share.resources.cpus), share.environment
    job = replace(job, recordings=str(recordings_beside(share.server)))
    if share.cards:  # NCCL links only GPUs that a process can see, so it sees all of the job's on this node
        visible = sorted({*share.cards, *share.cards_on_node})
        job = replace(job, gpu=visible.index(share.cards[share.ranks.index(rank)]))
        environment = environment | {"CUDA_VISIBLE_DEVICES": ",".join(visible)}
    places = {"log": str(log), "directory": share.directory, "import_paths": share.import_paths}
    return serial.dumps({"job": encode(job), "environment": environment} | places).encode() + b"\n"


def _watch(
    share: Share, selector: selectors.BaseSelector, log: JobLog
) -> Generator[list[News], None, Outcome]:
    clock, kills_before = _Clock(share.resources), _kills_for_memory()
    outcomes: dict[int, Outcome] = {}
    activity = "importing libraries"  # the fork server is, until the job says otherwise
    events: list[News] = [Doing(activity)] if 0 in share.ranks else []
    imported = False
    started = reported = time.monotonic()
    deadline = float("inf")
    while time.monotonic() < deadline:
        for key, _ in selector.select(min(_REPORT_EVERY, max(0.0, deadline - time.monotonic()))):
            rank, unread = key.data
            for message in _messages(key.fileobj, unread):  # type: ignore[arg-type]
                if isinstance(message, Imported):
                    imported = True
                    continue
                if isinstance(message, Event):
                    if rank == 0:
                        events.append(message)
                    if not isinstance(message, Doing):
                        clock.stepped()
                    elif rank == share.ranks[0]:
                        activity = message.activity
                    continue
                outcomes[rank] = (
                    _died(message, kills_before) if isinstance(message, int) else Outcome(message)
                )
                selector.unregister(key.fileobj)
                if rank == 0 and (not outcomes[rank].trouble or len(share.ranks) == 1):
                    deadline = 0.0
                elif outcomes[rank].trouble:
                    deadline = min(deadline, time.monotonic() + _GRACE)
                break
        if len(outcomes) == len(share.ranks):
            time.sleep(0 if 0 in share.ranks else _GRACE / 4)  # rank 0 may still be reading from these
            break
        if overrun := clock.overrun(activity):
            outcomes[-1] = no_reply(overrun)
            break
        log.keep_small()
        if printed := log.news():
            events.append(Printed(hidden(printed)))
        pause = min(max(_REPORT_EVERY, (reported - started) / 2), _REPORT_RARELY)
        if events and time.monotonic() - reported >= pause:
            yield events
            events, reported = [], time.monotonic()
        if len(share.ranks) == 1 and not outcomes:  # to be woken at every step would cost the job's core
            time.sleep(min(_LONGEST_NAP, _NAP_SHARE * (time.monotonic() - started)))
    if events:
        yield events
    return replace(most_telling(outcomes), imported=imported)


def _messages(connection: socket.socket, unread: bytearray) -> Iterator[Event | Reply | int]:
    """An int is the exit code of the job's process."""
    received = connection.recv(1 << 20)
    if not received:
        raise ConnectionError("it hung up")
    unread += received
    if b"\n" in received:
        *lines, unread[:] = unread.split(b"\n")
        for line in lines:
            with suppress(ValueError):  # a job that is killed may leave half a line
                data = json.loads(line)
                if (
                    b"\\ud" in line
                ):  # perhaps a lone surrogate, as in a file's name, which nothing could print
                    data = json.loads(json.dumps(data, ensure_ascii=False).encode(errors="replace"))
                yield data["exit"] if "exit" in data else decode(data)


def _died(code: int, kills_before: int) -> Outcome:
    if code >= 0:
        return no_reply(f"The trial's process exited with code {code}.")
    name = signal.strsignal(-code)
    if -code == signal.SIGKILL and _kills_for_memory() > kills_before:
        # The kernel may have picked on it for another process's appetite, so it gets its retries.
        return no_reply("The system killed it for lack of host memory.", lost=True, out_of_memory=True)
    if -code in _FROM_OUTSIDE:
        return no_reply(f"The trial's process was killed by signal {-code}.", lost=True)
    return no_reply(f"The trial's process crashed: {name} (signal {-code}).")


def _kills_for_memory() -> int:
    for counters in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with suppress(OSError, ValueError):
            words = Path(counters).read_text().split()
            return int(words[words.index("oom_kill") + 1])
    return 0


def _await_exit(connections: list[socket.socket]) -> None:
    """A GPU's memory is free for the next trial only once the process is gone."""
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
    for connection in connections:
        with suppress(OSError):
            connection.settimeout(60)
            while connection.recv(1 << 20):
                pass
