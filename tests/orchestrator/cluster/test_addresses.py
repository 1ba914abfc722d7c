import socket

import pytest

from tests.orchestrator.cluster.nodes import free_port


@pytest.mark.slow
def test_an_address_that_is_closed_or_silent_is_named(orchestrate):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        commands = {
            orchestrate.start(*words, "--address", address): address
            for port in (free_port(), silent.getsockname()[1])
            for *words, address in (
                ("submit", "conf/amp.yaml", f"http://127.0.0.1:{port}"),
                ("fetch", "job", "--out", "out", f"http://127.0.0.1:{port}"),
                ("sweep", "conf/amp.yaml", f"127.0.0.1:{port}"),
            )
        }
        for command, address in commands.items():
            _, errors = command.communicate(timeout=120)
            assert command.returncode == 1
            assert errors.startswith(f"No Ray cluster answers at {address}: ") and errors.count("\n") == 1
    assert not list(orchestrate.folder.iterdir())


@pytest.mark.parametrize("address", ["ray://127.0.0.1:9", "auto", "http://127.0.0.1:port", ""])
def test_submit_takes_only_an_http_address(orchestrate, address):
    assert (
        "not an HTTP address" in orchestrate("submit", "conf/amp.yaml", "--address", address, expect=2).stderr
    )
