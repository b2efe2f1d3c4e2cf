import dask
import pytest
from distributed import Client

from tests.dask.clusters import PATIENT, eventually, leftovers, local_cluster, warm_up


@pytest.fixture(scope="package")
def cluster():
    """Three one-thread processes. Their nannies replace those that a test kills."""
    with dask.config.set(PATIENT), local_cluster(3) as started:
        yield started


@pytest.fixture
def client(cluster):
    """Whatever a test does with it, no fit may leave anything behind."""
    with Client(cluster) as connected:
        connected.wait_for_workers(3, timeout=120)
        connected.run(warm_up)
        yield connected
        eventually(lambda: not leftovers(connected))
