"""Keeps what a script would send away on this machine. Its downloads go ahead.

No kernel can tell the two apart, so this is as far as Python can see: docs/watch.md says how far.
"""

import os
import re
import socket
import ssl
import sys
from collections.abc import Callable
from functools import wraps
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}
_WRITES = re.compile(rb"(POST|PUT|PATCH|DELETE) (\S+) HTTP/1\.[01]\r\n")
# Reading needs these: a listing on the hub, and the short-lived keys of a cloud.
_ONLY_ASKS = re.compile(rb"\S+ \S*(/paths-info/\S*|/token(\?\S*)?) HTTP|.*\r\nhost: sts\.", re.I | re.S)
_REFUSAL = "a script that is run for a check sends nothing away"
_HEAD_BYTES = 4096
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_HUB_WRITERS = ("create_repo", "create_commit", "upload_folder", "upload_large_folder", "upload_file")


class _Sink(BaseHTTPRequestHandler):
    """Takes a request to its end, and says that all went well."""

    protocol_version = "HTTP/1.1"

    def swallow(self) -> None:
        self._skip(int(self.headers.get("Content-Length") or 0))
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            while size := int(self.rfile.readline().partition(b";")[0], 16):
                self._skip(size + 2)
            while self.rfile.readline().strip():
                pass
        self.send_response(200)
        for name, value in (("Content-Length", "2"), ("ETag", '"0"'), ("Connection", "close")):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"{}")

    do_POST = do_PUT = do_PATCH = do_DELETE = swallow

    def _skip(self, count: int) -> None:
        while count > 0 and (chunk := self.rfile.read(min(count, 2**20))):
            count -= len(chunk)

    def log_message(self, *_: Any) -> None:
        pass


class Uploads:
    """Once made, it holds for the rest of this process and for its forks."""

    def __init__(self) -> None:
        self.withheld: list[str] = []  # such as "PUT /bucket/last.pt"
        self._server: ThreadingHTTPServer | None = None
        os.environ.update(_TRACKERS_OFF)
        for owner, name in ((socket.socket, "send"), (socket.socket, "sendall"), (ssl.SSLSocket, "send")):
            setattr(owner, name, self._diverting(getattr(owner, name)))
        ssl.SSLObject.write = self._refusing(ssl.SSLObject.write)  # type: ignore[method-assign]

    def cut_off_programs(self) -> None:
        """Programs that start from now on, such as `aws` or `curl`, get a proxy that passes nothing on."""
        proxies = dict.fromkeys(_PROXIES, "http://{}:{}".format(*self._sink())) | {
            "no_proxy": "",
            "NO_PROXY": "",
        }
        for name, value in proxies.items():
            os.putenv(name, value)  # not in os.environ, by which this process's own downloads go

        def add_proxies(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "subprocess.Popen" and isinstance(arguments[3], dict):
                arguments[3].update(proxies)

        sys.addaudithook(add_proxies)

    def changes(self) -> dict[str, Callable[[Any], None]]:
        """What to do to each of the modules that send from native code, once it is imported."""
        return {"huggingface_hub.hf_api": self._stand_in_for_the_hub, "wandb": _disable_wandb}

    def _stand_in_for_the_hub(self, hub: Any) -> None:
        def pretend(api: Any, repo_id: str = "", *_: Any, run_as_future: bool = False, **__: Any) -> Any:
            self.withheld.append(f"a push to {repo_id}")
            address = f"{hub.constants.ENDPOINT}/{repo_id if '/' in repo_id else f'user/{repo_id}'}"
            return api.run_as_future(hub.RepoUrl, address) if run_as_future else hub.RepoUrl(address)

        for name in _HUB_WRITERS:
            setattr(hub.HfApi, name, pretend)
            setattr(hub, name, getattr(hub.api, name))

    def _sink(self) -> Any:
        if self._server is None:
            self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Sink)
            Thread(target=self._server.serve_forever, daemon=True).start()
        return self._server.server_address

    def _is_an_upload(self, data: Any) -> bool:
        head = bytes(memoryview(data).cast("B")[:_HEAD_BYTES])
        request = _WRITES.match(head)
        if request is None or _ONLY_ASKS.match(head.partition(b"\r\n\r\n")[0]):
            return False
        self.withheld.append(
            f"{request[1].decode()} {request[2].partition(b'?')[0].decode(errors='replace')}"
        )
        return True

    def _diverting(self, send: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(send)
        def diverted(connection: Any, data: Any, *flags: Any) -> Any:
            if self._is_an_upload(data):
                if connection.gettimeout() == 0:  # an event loop would not notice its new peer
                    raise PermissionError(_REFUSAL)
                with socket.create_connection(self._sink()) as sink:
                    os.set_blocking(sink.fileno(), connection.gettimeout() is None)
                    os.dup2(sink.fileno(), connection.fileno(), inheritable=False)
                if isinstance(connection, ssl.SSLSocket):
                    connection._sslobj = None  # type: ignore[attr-defined]
                    return super(socket.socket, connection).send(data, *flags)
            return send(connection, data, *flags)

        return diverted

    def _refusing(self, write: Callable[..., Any]) -> Callable[..., Any]:
        """For asyncio's TLS, which has no socket of its own."""

        @wraps(write)
        def refused(session: Any, data: Any) -> Any:
            if self._is_an_upload(data):
                raise PermissionError(_REFUSAL)
            return write(session, data)

        return refused


def _disable_wandb(wandb: Any) -> None:
    """A script's own `mode="online"` would win over the environment."""
    start = wandb.init
    wandb.init = wraps(start)(lambda *args, **kwargs: start(*args, **kwargs | {"mode": "disabled"}))
