"""Starts a private Ray on loopback, or joins a cluster, and leaves no process behind."""

import json
import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from ... import temporary
from ...errors import InputError, MachineryError
from .. import bundle
from ..forking import SECRETS
from ..hardware import usable_cores
from .patches import keeping_signal_handlers, shut_down, with_a_lean_raylet, without_unused_services

_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
_PRIVATE = _NO_REPORTS | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback
    "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback too
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # one for the process, as Ray reads it once
    "RAY_memory_monitor_refresh_ms": "0",  # it cannot see the trials' memory; the kernel takes the right one
    "RAY_enable_worker_prestart": "1",  # or they start only once the driver has connected
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, its workers take this very Python
    "RAY_enable_metrics_collection": "false",
    "RAY_task_events_report_interval_ms": "0",
}
_STORE_BYTES = 256 * 2**20  # only results pass through it
_CONNECT_SECONDS = 5
_STARTS = 3
_GRPC_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
TOKEN_ADVICE = (
    "`ray get-auth-token` on its head prints the right one: put that in RAY_AUTH_TOKEN or ~/.ray/auth_token, "
    "with RAY_AUTH_MODE=token."
)


def is_in_a_job() -> bool:
    return _JOB_CONFIG in os.environ


def import_ray(address: str | None) -> None:
    """Imports Ray with the settings that it reads only then. No address means a private Ray."""
    imported = sys.modules.get("ray")
    if not address and imported and imported._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise InputError(
            'This process has imported Ray, so a private one could not keep to loopback. Use address="none".'
        )
    os.environ.update(_NO_REPORTS if address else _PRIVATE)
    import ray  # noqa: F401


def _require_unconnected() -> None:
    import ray

    if ray.is_initialized():
        raise InputError(
            'This process is connected to Ray. Call ray.shutdown() first, or use address="none".'
        )


@contextmanager
def private_ray(folder: Path, cards: list[str]) -> Iterator[None]:
    """Tries several times, as on a very busy machine a raylet may give up on its agent after 15 s."""
    with ExitStack() as stack:
        for tries_left in reversed(range(_STARTS)):
            try:
                stack.enter_context(_started_ray(folder, cards))
                break
            except MachineryError:
                if not tries_left:
                    raise
        yield


@contextmanager
def _started_ray(folder: Path, cards: list[str]) -> Iterator[None]:
    import_ray(None)
    _require_unconnected()
    import psutil
    import ray

    # Unless this file is in its home, Ray asks three cloud metadata addresses which cloud it is on.
    home = folder / "home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    user_site = {"PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE") or str(Path.home() / ".local")}
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(cards)} if cards else {}
    others, started = set(psutil.Process().children()), []
    try:
        # Ray puts the current directory first on its workers' path, where a user's file could hide a module.
        with (
            temporary.environment(**user_site, **visible, HOME=str(home)),
            chdir(home),
            without_unused_services(),
            with_a_lean_raylet(),
            keeping_signal_handlers(),
        ):
            for name in (*SECRETS, _JOB_CONFIG, "RAY_RUNTIME_ENV_HOOK"):  # it has no runtime environments
                os.environ.pop(name, None)
            try:
                ray.init(
                    address="local",
                    num_cpus=usable_cores(),
                    num_gpus=len(cards),
                    object_store_memory=_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=str(folder / "r"),
                )
            except Exception as error:
                raise MachineryError(f"Ray did not start: {error}") from error
            finally:
                started = [child for child in psutil.Process().children() if child not in others]
        yield
    finally:
        shut_down(lambda: _kill_with_children(started))


def _kill_with_children(processes: list[Any]) -> None:
    import psutil

    family = list(processes)
    for process in processes:
        with suppress(psutil.Error):
            family += process.children(recursive=True)
    for process in family:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    _require_reachable(address)
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # of shares that were cancelled with their trial
    import_ray(address)
    _require_unconnected()
    import ray

    # A job that has py_modules, as one from `orchestrate submit` does, cannot be given more.
    job = json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env", {})
    with tempfile.TemporaryDirectory() as folder, temporary.environment():
        os.environ.pop("RAY_ADDRESS", None)  # it would take the place of "auto"
        try:
            # Ray puts the current directory on its workers' path, unless the job has a working directory.
            # That one must not be left, as it may be missing at the moment of return: see JoinedRay.
            with nullcontext() if job.get("working_dir") else chdir(folder), keeping_signal_handlers():
                runtime = (
                    None if job.get("py_modules") else {"py_modules": bundle.copy_packages(Path(folder))}
                )
                ray.init(address, runtime_env=runtime, log_to_driver=False, logging_level=logging.ERROR)
        except ray.exceptions.AuthenticationError:
            raise MachineryError(
                f"The Ray cluster at {address} needs an authentication token, and ours is missing or wrong. "
                f"{TOKEN_ADVICE} For a cluster without tokens, set RAY_AUTH_MODE=disabled."
            ) from None
        except Exception as error:
            raise MachineryError(
                f"Cannot join the Ray cluster at {address}: {error}\n"
                "Only one of its own nodes can. From anywhere else, use `orchestrate submit`."
            ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _require_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if address == "auto":
        return
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"--address {address}: give the head's HOST:PORT, such as head:6379, or auto.")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS) as head:
            if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
                return
            head.sendall(_GRPC_GREETING)
            head.settimeout(_CONNECT_SECONDS * (12 if is_in_a_job() else 1))  # there it can only be busy
            answer = head.recv(9, socket.MSG_WAITALL)
    except OSError as error:
        raise MachineryError(f"No Ray cluster answers at {address}: {error.strerror or error}.") from None
    if answer[3:4] != b"\x04":  # gRPC opens with HTTP/2's SETTINGS frame
        raise MachineryError(
            f"What answers at {address} is not a Ray head. If it is the dashboard, use `orchestrate submit`."
        )
