import pytest

from tests.orchestrator.cluster.nodes import Cluster


@pytest.fixture(scope="module")
def cluster():
    """A head and a second node, with one CPU each, so that two ranks must span them."""
    with Cluster() as started:
        started.start_head()
        started.add_node()
        yield started
