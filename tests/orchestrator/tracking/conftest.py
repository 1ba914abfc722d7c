import os

import pytest

from tests.orchestrator.tracking.stand_in import KEY, StandIn


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path_factory):
    """Every test points wandb at its own stand-in, and away from the user's home and key."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_", "NETRC"))]:
        monkeypatch.delenv(name)
    stand_in = StandIn()
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("WANDB_BASE_URL", stand_in.url)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield stand_in
    stand_in.stop()
