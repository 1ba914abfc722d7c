"""Ray's client for its Jobs API, with the time limits that it lacks."""

import logging
from collections.abc import Callable
from typing import Any

from ... import temporary
from .connection import import_ray

_REDIRECTS = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")  # Ray's client prefers either to its argument
_TALKATIVE = (
    "ray.dashboard.modules.dashboard_sdk",
    "ray._private.runtime_env.packaging",
    "ray._private.authentication.http_token_authentication",
)


def client_at(
    url: str, headers: dict[str, str], time_limit: Callable[[str, str], float | tuple[float, float]]
) -> Any:
    """`time_limit` takes a request's method and endpoint."""
    import_ray(url)
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            return super()._do_request(method, endpoint, timeout=time_limit(method, endpoint), **options)

        def ray_version(self) -> str:
            return self._do_request("GET", "/api/version").json()["ray_version"]

    for name in _TALKATIVE:
        logging.getLogger(name).setLevel(logging.ERROR)
    with temporary.environment(**dict.fromkeys(_REDIRECTS, url)):
        return Client(url, headers=headers)
