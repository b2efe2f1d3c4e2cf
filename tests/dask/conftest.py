import dask
import pytest
from distributed import Client

from tests.dask.clusters import WAIT_FOR_RESTARTS, eventually, leftovers, local_cluster, warm_up


@pytest.fixture(scope="package")
def cluster():
    """Three processes with one thread each. Their nannies replace those that a test kills."""
    with dask.config.set(WAIT_FOR_RESTARTS), local_cluster(3) as started:
        yield started


@pytest.fixture
def client(cluster):
    """A client of that cluster. The test fails if a fit leaves anything behind on it."""
    with Client(cluster) as connected:
        connected.wait_for_workers(3, timeout=120)
        connected.run(warm_up)
        yield connected
        eventually(lambda: not leftovers(connected))
