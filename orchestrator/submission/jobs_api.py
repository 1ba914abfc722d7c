"""Ray's Jobs API, with time limits, at the address given and no other, and with errors in plain words."""

import asyncio
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlsplit

import requests

from ..errors import InputError, MachineryError
from ..scheduling.on_ray.connection import TOKEN_ADVICE
from ..scheduling.on_ray.jobs_client import client_at

_CONNECT, _ANSWER, _TRANSFER = 4.0, 8.0, 300.0  # seconds
_SILENCE = 20.0  # in a log, before the cluster is asked whether it is still there
_OLDEST_RAY = (2, 52)  # the first with tokens
_USUAL = "Give the address of Ray's dashboard, such as http://head:8265."


class Unreachable(MachineryError):
    """May pass."""


@dataclass(frozen=True)
class RayJob:
    id: str
    status: str  # pending, running, stopped, succeeded or failed
    message: str
    metadata: dict[str, str]
    has_started: bool

    @property
    def is_live(self) -> bool:
        return self.status in ("pending", "running")


class JobsApi:
    def __init__(self, address: str) -> None:
        self.url = _url(address)
        headers = _proxy_headers()
        with self._explained():
            # Ray's client wants a token before it has tried the address, even if the cluster has none.
            answer = requests.get(f"{self.url}/api/version", headers=headers, timeout=(_CONNECT, _ANSWER))
        if answer.status_code not in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            if "ray_version" not in answer.text:
                raise Unreachable(f"{self.url} is not Ray's Jobs API (HTTP {answer.status_code}). {_USUAL}")
            os.environ["RAY_AUTH_MODE"] = "disabled"
        elif "authentication token" not in answer.text:  # as Ray's own refusal says
            raise MachineryError(
                f"A proxy in front of {self.url} refused us (HTTP {answer.status_code}). Put the headers "
                "that it needs in RAY_JOB_HEADERS, as JSON."
            )
        os.environ.setdefault("RAY_AUTH_MODE", "token")  # which Ray 2.52 must be told
        with self._explained():
            self._client = client_at(self.url, headers, _time_limit)
            self._require_recent_ray(self._client.ray_version())

    def _require_recent_ray(self, version: str) -> None:
        numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
        if numbers < _OLDEST_RAY:
            oldest = ".".join(map(str, _OLDEST_RAY))
            raise MachineryError(
                f"The cluster at {self.url} has Ray {version}, and Orchestrate needs {oldest} or later."
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except requests.Timeout:
            raise Unreachable(f"No Ray cluster answers at {self.url}: timed out.") from None
        except (requests.RequestException, ConnectionError) as error:
            self._explain_a_token(error)
            causes = re.findall(r"\[(?:Errno -?\d+|SSL: \w+)\] ([^'\"()]+)", str(error))
            why = causes[-1].strip() if causes else "the connection failed"
            raise Unreachable(f"No Ray cluster answers at {self.url}: {why}. {_USUAL}") from None
        except RuntimeError as error:  # as Ray's client reports any HTTP error
            raise Unreachable(f"The Ray cluster at {self.url} failed: {error}") from None
        except Exception as error:
            self._explain_a_token(error)
            raise

    def _explain_a_token(self, error: Exception) -> None:
        """By its name, as Ray may not be imported yet, and its base class differs between releases."""
        if type(error).__name__ == "AuthenticationError":
            refused = "Authentication failed" in str(error)
            what = "refused the authentication token" if refused else "needs an authentication token"
            raise MachineryError(f"The Ray cluster at {self.url} {what}. {TOKEN_ADVICE}") from None

    def find(self, job_id: str) -> RayJob | None:
        with self._explained():
            try:
                found = self._client.get_job_info(quote(job_id, safe=""))
            except RuntimeError as error:
                if "status code 404" in str(error):
                    return None
                raise
        return RayJob(
            found.submission_id or job_id,
            found.status.value.lower(),
            found.message or "",
            found.metadata or {},
            bool(found.driver_agent_http_address),
        )

    def job(self, job_id: str) -> RayJob:
        if found := self.find(job_id):
            return found
        raise MachineryError(f"The Ray cluster at {self.url} no longer knows the job {job_id}.")

    def submit(self, job_id: str, command: str, runtime: dict[str, Any], metadata: dict[str, str]) -> None:
        with self._explained():
            self._client.submit_job(
                submission_id=job_id, entrypoint=command, runtime_env=runtime, metadata=metadata
            )

    def log_so_far(self, job_id: str) -> str:
        with self._explained():
            return self._client.get_job_logs(job_id)

    def follow(self, job_id: str, read: Callable[[str], bool]) -> None:
        """Hands the log to `read` in chunks, from its start, until that returns True or the stream ends."""
        asyncio.run(self._follow(job_id, read))

    async def _follow(self, job_id: str, read: Callable[[str], bool]) -> None:
        chunks = self._client.tail_job_logs(job_id)
        while True:
            coming = asyncio.ensure_future(anext(chunks, None))
            while not (await asyncio.wait([coming], timeout=_SILENCE))[0]:
                if not self.job(job_id).is_live and not (await asyncio.wait([coming], timeout=_SILENCE))[0]:
                    return
            if coming.exception():
                raise Unreachable(f"The log of {job_id} at {self.url} broke off: {coming.exception()}")
            if (chunk := coming.result()) is None or read(chunk):
                return


def _proxy_headers() -> dict[str, str]:
    """From the variable that Ray's own command reads."""
    with suppress(ValueError):
        headers = json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}")
        if isinstance(headers, dict) and all(isinstance(value, str) for value in headers.values()):
            return headers
    raise InputError('RAY_JOB_HEADERS must be JSON, such as {"Cookie": "session=..."}.')


def _url(address: str) -> str:
    url = address.rstrip("/") if "://" in address else f"http://{address.rstrip('/')}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and address != "auto":
            return url
    except ValueError:
        pass
    raise InputError(f"--address {address}: not an HTTP address. {_USUAL}")


def _time_limit(method: str, endpoint: str) -> float | tuple[float, float]:
    if method != "GET" or endpoint.endswith("/logs"):
        return _TRANSFER
    return _CONNECT, _ANSWER if endpoint == "/api/version" else _SILENCE
