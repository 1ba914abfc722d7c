"""Imports the slow libraries once, then forks a fresh process for each job. It never runs an op itself.

A client connects and sends one line of JSON. The job's events and reply come back as lines, and then its
exit code. Hanging up kills the job, and the server ends with its owner, when its standard input closes.
"""

import ctypes
import faulthandler
import gc
import importlib
import io
import json
import linecache
import os
import pickle
import selectors
import shutil
import signal
import socket
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from typing import Any, NoReturn

SERVE_NOW = "--"  # among the modules: jobs that are waiting need none of the later ones
PINNED_SOURCES = "sources.pickle"  # in the server's folder: the content of the user's modules, by path
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_MKDTEMP = tempfile.mkdtemp


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _preload(name: str) -> None:
    """Whatever fails here fails again in the job that needs it, where it can be reported."""
    with suppress(Exception):
        try:
            importlib.import_module(name)
        except ModuleNotFoundError:
            module, _, attribute = name.rpartition(".")
            getattr(importlib.import_module(module), attribute)


def _pin_sources(texts: dict[str, bytes]) -> None:
    """Makes `import` and `runpy` take these files as they were, so that no edit reaches a later trial."""
    get_code, open_code = SourceFileLoader.get_code, io.open_code
    names = {Path(path).name for path in texts}

    def pinned(path: str) -> bytes | None:
        if Path(path).name not in names and not Path(path).is_symlink():
            return None
        text = texts.get(os.path.realpath(path))
        if text is not None:
            with suppress(SyntaxError, ValueError):  # for tracebacks; with no time, it is never read again
                linecache.cache[path] = (len(text), None, decode_source(text).splitlines(True), path)
        return text

    def get_pinned_code(loader: SourceFileLoader, name: str) -> Any:
        text = pinned(loader.path)
        return get_code(loader, name) if text is None else loader.source_to_code(text, loader.path)

    def open_pinned_code(path: str) -> Any:
        text = pinned(path)
        return open_code(path) if text is None else io.BytesIO(text)

    SourceFileLoader.get_code = get_pinned_code  # type: ignore[method-assign, assignment]
    io.open_code = open_pinned_code


def _keep_temporary_folders_in(folder: Path) -> None:
    """A job is killed, and so never removes its own. TMPDIR stays, as a user may keep data there."""

    def mkdtemp(suffix: str | None = None, prefix: str | None = None, dir: Any = None) -> str:
        return _MKDTEMP(suffix, prefix, dir or folder)

    tempfile.mkdtemp = mkdtemp  # type: ignore[assignment]


def _has_started_cuda() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and cuda.is_initialized()


def _kill_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # the second, in case the child has no group of its own yet
        with suppress(OSError):
            kill(pid, signal.SIGKILL)


class _Server:
    def __init__(self, listener: socket.socket, texts: dict[str, bytes]) -> None:
        self._listener, self._texts = listener, texts
        self._children: dict[int, socket.socket] = {}
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector = selectors.DefaultSelector()
        for source in (listener, self._woken, sys.stdin):
            self._selector.register(source, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self.end)

    def end(self, *_: Any) -> NoReturn:
        """Not by an exception, which an import in progress could swallow."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self.kill_all()
        os._exit(0)

    def serve(self, wait: float | None) -> bool:
        """Deals with whatever is ready. Returns whether there was anything."""
        ready = self._selector.select(wait)
        for key, _ in ready:
            if key.fileobj is sys.stdin:
                raise EOFError
            elif key.fileobj is self._listener:
                self._accept()
            elif key.fileobj is self._woken:
                self._woken.recv(4096)
            else:
                self._selector.unregister(key.fileobj)
                _kill_group(key.data)
        self._reap()
        return bool(ready)

    def _accept(self) -> None:
        connection = self._listener.accept()[0]
        with suppress(OSError), connection.makefile("rb") as lines:
            request = lines.readline()
            if request.endswith(b"\n"):
                gc.freeze()  # or the child's collector touches, and so copies, every page
                pid = os.fork()
                if not pid:
                    self._leave()
                    _run(json.loads(request), connection, self._texts)
                self._children[pid] = connection
                self._selector.register(connection, selectors.EVENT_READ, pid)
                return
        connection.close()

    def _leave(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        self._selector.close()
        for held in (self._listener, self._woken, self._waker, *self._children.values()):
            held.close()

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if connection := self._children.pop(ended[0], None):
                    with suppress(OSError):
                        os.killpg(ended[0], signal.SIGKILL)  # such as a data loader's workers
                    with suppress(KeyError):
                        self._selector.unregister(connection)
                    with suppress(OSError), connection:
                        connection.settimeout(5)
                        connection.sendall(b'\n{"exit": %d}\n' % os.waitstatus_to_exitcode(ended[1]))

    def kill_all(self) -> None:
        """Also the orphans of jobs, which fall to this process, and then their orphans."""
        pids = list(self._children)
        while pids := pids or _own_children():
            for pid in pids:
                _kill_group(pid)
                with suppress(ChildProcessError):
                    os.waitpid(pid, 0)
            pids = []


def _own_children() -> list[int]:
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(status.parent.name))
    return found


def _kill_those_in(folder: Path) -> None:
    """A private Ray runs in the scratch folder. Its agents would outlive their driver by a minute."""
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if link.readlink().is_relative_to(folder) and int(link.parent.name) != os.getpid():
                os.kill(int(link.parent.name), signal.SIGKILL)


def _run(request: dict[str, Any], connection: socket.socket, texts: dict[str, bytes]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        with suppress(OSError):  # when memory runs out, the kernel should take a trial
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for descriptor in (1, 2):
            os.dup2(log, descriptor)
        faulthandler.enable()
        gc.enable()
        os.environ.update(request["environment"])
        os.chdir(request["directory"])
        sys.path += request["import_paths"]
        _pin_sources(texts)
        _keep_temporary_folders_in(Path(request["log"]).parent)

        from ..redaction import hidden, learn
        from .jobs.dispatch import run_as_this_process
        from .schema.messages import Stepped, decode, encode

        one_at_a_time = threading.Lock()

        def send(message: Any) -> None:
            content = encode(message) if isinstance(message, Stepped) else hidden(encode(message))
            with one_at_a_time:
                connection.sendall(json.dumps(content).encode() + b"\n")

        job = decode(request["job"])
        learn(job.spec)
        reply = run_as_this_process(job, Path(request["log"]).parent, send)
        sys.stdout.flush()
        send(reply)
        connection.recv(1)  # other ranks may still be reading from this one
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main(arguments: list[str]) -> NoReturn:
    """The listening socket's descriptor, a folder to remove at the end, and the modules to import."""
    descriptor, folder, *modules = arguments
    _prctl(_SET_CHILD_SUBREAPER, 1)
    gc.disable()  # imports make much that lasts and little garbage
    server = _Server(
        socket.socket(fileno=int(descriptor)), pickle.loads(Path(folder, PINNED_SOURCES).read_bytes())
    )
    _keep_temporary_folders_in(Path(folder))
    try:
        for index, name in enumerate(modules):
            while name == SERVE_NOW and server.serve(wait=0):
                pass
            _preload(name)
            if _has_started_cuda():  # no fork could use a GPU, so start again with the earlier modules only
                server.kill_all()
                os.execv(sys.executable, sys.orig_argv[: index - len(modules)])
        while True:
            server.serve(wait=None)
    except EOFError:  # the owner is gone, and can no longer tidy up
        server.kill_all()
        _kill_those_in(Path(folder).resolve())
        shutil.rmtree(folder, ignore_errors=True)
    except Exception:
        traceback.print_exc()
    finally:
        server.end()
