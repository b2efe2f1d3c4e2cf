"""dask-cuda workers: NCCL, a shared GPU, a mix with CPUs, and RMM."""

import os
import signal
import sys
from types import SimpleNamespace
from unittest import mock

import dask
import numpy as np
import pytest
from distributed import Client, Nanny, get_worker

from gpugbm import DaskGBMClassifier, DaskGBMRegressor, check_cluster
from gpugbm.dask.rank import choose_device
from gpugbm.dask.session import Session
from gpugbm.dask.transport import connect
from gpugbm.training.rounds import Rounds
from tests.dask.clusters import (
    LOCAL_ONLY,
    PATIENT,
    chunked,
    eventually,
    fingerprint,
    leftovers,
    local_cluster,
    local_twin,
    make_rows,
)
from tests.dask.test_same_bits import assert_matches_a_local_fit
from tests.matrix import FEATURES

pytestmark = pytest.mark.gpu

X, y = make_rows(1200, 4)
TINY = {"n_estimators": 4, "max_depth": 3, "max_bin": 32, "timeout": 120}


def on_gpu(array):
    import cupy

    return array.map_blocks(cupy.asarray, meta=cupy.asarray(array._meta))


@pytest.fixture(scope="module")
def two_gpus():
    from dask_cuda import LocalCUDACluster, utils

    if utils.get_n_gpus() < 2:
        pytest.skip("needs two GPUs")
    with dask.config.set(PATIENT), LocalCUDACluster(n_workers=2, **LOCAL_ONLY) as cluster:
        yield cluster


@pytest.fixture
def client(two_gpus):
    with Client(two_gpus) as connected:
        connected.wait_for_workers(2, timeout=120)
        yield connected
        eventually(lambda: not leftovers(connected))


def test_two_gpus_train_over_nccl_and_predict_on_the_device(client):
    labels = np.digitize(y, [-0.5, 0.5])
    features, target = on_gpu(*chunked((500, 0, 300, 400), X)), on_gpu(*chunked(350, labels))
    model = DaskGBMClassifier(**TINY, device="cuda").fit(features, target)
    local = local_twin(model, X, labels)
    assert fingerprint(model) == fingerprint(local)
    assert model.report_.transport == "nccl"
    assert [worker.device[:4] for worker in model.report_.workers] == ["cuda"] * 2
    lazy = model.predict_proba(features)
    assert type(lazy._meta) is type(features._meta)
    assert np.array_equal(lazy.compute().get(), local.predict_proba(X))
    assert model.score(features, target) == pytest.approx(local.score(X, labels))


def test_an_nccl_allreduce_replays_in_a_graph(client):
    def replay(courier, blocks):
        import cupy

        device, _ = choose_device(courier.worker, "cuda", None)
        joining = connect(courier, device, may_fall_back=False)
        with cupy.cuda.Stream(non_blocking=True) as stream, joining as (collective, _):
            cells = collective.allreduce(cupy.array([collective.rank + 1]), "max")
            stream.begin_capture()
            collective.allreduce(cells)
            graph = stream.end_capture()
            for _ in range(3):
                graph.launch(stream)
                collective.wait()
            del graph
            return collective.on_stream, cells.tolist()

    with Session(client, 120) as session:
        results = session.run(dict.fromkeys(client.nthreads(), replay))
    assert list(results.values()) == [(True, [16])] * 2


def test_an_error_on_one_gpu_ends_the_other(client):
    culprit = max(client.nthreads())

    def objective(y, raw):
        if get_worker().address == culprit:
            raise KeyError("mine")
        return raw - y, raw * 0 + 1

    with pytest.raises(KeyError, match="mine"):
        DaskGBMRegressor(**TINY, objective=objective).fit(*chunked(300, X, y))


def test_nccl_that_cannot_start(client):
    def set_missing(is_missing):
        from gpugbm.dask import nccl

        nccl.real = getattr(nccl, "real", nccl.new_group)
        nccl.new_group = (lambda: __import__("no_such_nccl")) if is_missing else nccl.real

    client.run(set_missing, True)
    try:
        with pytest.raises(RuntimeError, match=r"no_such_nccl.*NCCL_SOCKET_IFNAME"):
            DaskGBMRegressor(**TINY, device="cuda").fit(*chunked(300, X, y))
        with pytest.warns(UserWarning, match="travel by the host.*NCCL_SOCKET_IFNAME"):
            model = DaskGBMRegressor(**TINY).fit(*chunked(300, X, y))
    finally:
        client.run(set_missing, False)
    assert model.report_.transport == "host"
    assert fingerprint(model) == fingerprint(local_twin(model, X, y))


def test_a_fit_allocates_from_the_workers_rmm_pool_and_frees_it_all(client):
    def install():
        import cupy

        pool, usual = cupy.cuda.MemoryPool(), cupy.cuda.get_allocator()
        rmm = SimpleNamespace(pool=pool, usual=usual, ours=[], others=[])
        rmm.mr = SimpleNamespace(CudaMemoryResource=int, get_current_device_resource=lambda: pool)
        allocators = SimpleNamespace(
            rmm_cupy_allocator=lambda size: rmm.ours.append(size) or pool.malloc(size)
        )
        cupy.cuda.set_allocator(lambda size: rmm.others.append(size) or usual(size))
        sys.modules.update({"rmm": rmm, "rmm.allocators.cupy": allocators})

    def uninstall():
        rmm, _ = sys.modules.pop("rmm"), sys.modules.pop("rmm.allocators.cupy")
        sys.modules["cupy"].cuda.set_allocator(rmm.usual)
        return bool(rmm.ours), rmm.others, rmm.pool.used_bytes()

    client.run(install)
    try:
        DaskGBMRegressor(**TINY).fit(*chunked(300, X, y))
    finally:
        counted = client.run(uninstall)
    assert list(counted.values()) == [(True, [], 0)] * 2


def test_check_cluster_uses_nccl(client):
    found = check_cluster(client, timeout=120)
    assert "by nccl" in found.trial and not found.problems


def test_a_fit_connects_anew_when_nccl_reports_an_error(client):
    def fail_once():
        from gpugbm.dask.nccl import NcclCollective
        from gpugbm.dask.vigil import LinkBroken

        def broken(self):
            NcclCollective._is_idle = is_idle
            raise LinkBroken("NCCL reported: a remote error")

        is_idle, NcclCollective._is_idle = NcclCollective._is_idle, broken

    def disturb(event):
        if event.round == 1:
            client.run(fail_once, workers=[max(client.nthreads())])

    # It compiles now, as the other rank waits out the shorter timeout.
    calm = DaskGBMRegressor(**TINY).fit(*chunked(300, X, y))
    model = DaskGBMRegressor(**TINY | {"timeout": 15}, callbacks=[disturb])
    # The other rank may get through one more round before this one asks after its link.
    with pytest.warns(UserWarning, match="connected anew at round [23].*NCCL reported"):
        model.fit(*chunked(300, X, y))
    assert (model.report_.transport, len(model.report_.workers)) == ("nccl", 2)
    assert fingerprint(model) == fingerprint(local_twin(calm, X, y))


def test_a_killed_worker_does_not_hang_nccl(client):
    victim, process = max(client.run(os.getpid).items())

    def kill(event):
        if event.round == 1:
            os.kill(process, signal.SIGKILL)

    with pytest.warns(UserWarning, match=victim):
        model = DaskGBMRegressor(**TINY, callbacks=[kill]).fit(*chunked(300, X, y))
    client.wait_for_workers(2, timeout=120)
    assert fingerprint(model) == fingerprint(local_twin(model, X, y))


def test_a_shared_gpu_and_then_a_cpu_beside_it():
    async def start_cpu_worker():
        options = {"nthreads": 2, "host": "127.0.0.1", "env": {"CUDA_VISIBLE_DEVICES": ""}}
        return await Nanny(cluster.scheduler_address, **options)

    with local_cluster(2) as cluster, Client(cluster) as client:
        model = DaskGBMRegressor(**TINY).fit(*chunked(200, X, y))
        expected = fingerprint(local_twin(model, X, y))
        assert (fingerprint(model), model.report_.transport) == (expected, "host")
        assert [worker.device[:4] for worker in model.report_.workers] == ["cuda"] * 2

        nanny = client.sync(start_cpu_worker)
        try:
            cpu = nanny.worker_address
            model.fit(*client.persist(chunked(200, X, y), workers=cpu))
            problems = "\n".join(check_cluster(client, timeout=120).problems)
        finally:
            client.sync(nanny.close)
    assert (fingerprint(model), model.report_.transport) == (expected, "host")
    assert sorted(worker.device[:4] for worker in model.report_.workers) == ["cpu ", "cuda", "cuda"]
    assert "share a GPU" in problems and f"no GPU is usable on {cpu}" in problems


@pytest.mark.hardware
def test_a_real_rmm_pool():
    from dask_cuda import LocalCUDACluster

    pytest.importorskip("rmm", exc_type=ImportError)

    def n_allocations():
        import rmm

        return rmm.statistics.get_statistics().total_count

    with (
        LocalCUDACluster(n_workers=1, rmm_pool_size="256MB", **LOCAL_ONLY) as cluster,
        Client(cluster) as client,
    ):
        client.run(lambda: __import__("rmm.statistics").statistics.enable_statistics())
        model = DaskGBMRegressor(**TINY, device="cuda").fit(*chunked(300, X, y))
        assert all(client.run(n_allocations).values())
    assert fingerprint(model) == fingerprint(local_twin(model, X, y))


@pytest.mark.parametrize("name", FEATURES)
def test_every_feature_over_nccl(client, name):
    assert assert_matches_a_local_fit(name, device="cuda", timeout=120).report_.transport == "nccl"


def test_with_nccl_the_host_still_waits_once_a_tree(client):
    """Each rank counts on its own thread, as no callback holds the ranks at the same point."""
    pytest.importorskip("softgpu")

    def count_the_last_round(dask_worker):
        import softgpu

        from gpugbm.dask.nccl import NcclCollective

        def counted(self, index, learning_rate):
            if index < TINY["n_estimators"] - 1:
                return grow(self, index, learning_rate)
            Rounds.grow, wait = grow, NcclCollective.wait
            spy = mock.patch.object(NcclCollective, "wait", autospec=True, side_effect=wait)
            with spy as polled, softgpu.profile() as counts:
                trees = grow(self, index, learning_rate)
            dask_worker.counted = counts.host | {"polls": polled.call_count}
            return trees

        grow, Rounds.grow = Rounds.grow, counted

    client.run(count_the_last_round)
    DaskGBMRegressor(**TINY, device="cuda").fit(*chunked(300, X, y))
    first, second = client.run(lambda dask_worker: dask_worker.counted).values()
    for host in first, second:
        # The emulator's count includes the poll, unless the peer arrives in the middle of a query.
        assert host["polls"] == 1 and host["syncs"] <= 1
        assert host["launches"] + host["graph_launches"] == 2
        assert host["collectives"] == TINY["max_depth"] + 2
