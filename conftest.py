"""Skips the slow tests, and chooses the quick ones: of the fast layers, with no command, rank or browser."""

import os

import pytest

QUICK_PATHS = (
    "tests/test_layers.py",
    "tests/test_links.py",
    "tests/test_packaging.py",
    "tests/orchestrator/test_store.py",
    "tests/orchestrator/config/",
    "tests/orchestrator/judging/",
    "tests/orchestrator/reports/",
    "tests/recipes/test_table_readers.py",
    "tests/workers/diagnosis/test_faulty_models.py",
    "tests/workers/emulation/",
    "tests/workers/probes/",
    "tests/workers/tap/",
    "tests/workers/wrapping/test_layout.py",
)
SLOW_FIXTURES = {
    "browser",
    "call_on_ranks",
    "from_hub",
    "module_orchestrate",
    "orchestrate",
    "plan_in_process",
    "run_on_ranks",
}


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow") and not os.environ.get("ORCHESTRATE_SLOW_TESTS"):
            item.add_marker(pytest.mark.skip(reason="set ORCHESTRATE_SLOW_TESTS=1"))
        if item.nodeid.startswith(QUICK_PATHS) and SLOW_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.quick)
