"""dask-cuda workers: NCCL, dask-cudf, a shared GPU, a mix with CPUs, and RMM."""

import os
import signal
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Client, Nanny, get_worker
from scipy import sparse

from gpugbm import (
    DaskGBMClassifier,
    DaskGBMRanker,
    DaskGBMRegressor,
    Dataset,
    EvalSet,
    GBMSearchCV,
    check_cluster,
    cv,
)
from gpugbm.dask.attempt import run_ranks
from gpugbm.dask.connections import open_collective
from gpugbm.dask.supervisor import Supervisor
from gpugbm.dask.worker import choose_device
from gpugbm.training.evaluation import Evaluation
from gpugbm.training.round_grower import RoundGrower
from tests import real_data, standins
from tests.dask import scripts
from tests.dask.clusters import (
    LOCAL_ONLY,
    WAIT_FOR_RESTARTS,
    chunked,
    eventually,
    fingerprint,
    leftovers,
    local_cluster,
    local_twin,
    make_rows,
)
from tests.dask.test_same_bits import assert_matches_a_local_fit
from tests.gpu_frames import every_kind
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
    with dask.config.set(WAIT_FOR_RESTARTS), LocalCUDACluster(n_workers=2, **LOCAL_ONLY) as cluster:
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


def test_a_dataset_stays_on_the_gpus_until_it_is_closed(client):
    def n_bytes():
        return sum(
            client.run(lambda: sys.modules["cupy"].get_default_memory_pool().used_bytes()).values()
        )

    model = DaskGBMClassifier(**TINY | {"n_estimators": 2}, device="cuda")
    with Dataset(*map(on_gpu, chunked(300, X, y > 0)), max_bin=32) as data:
        assert model.fit(data).report_.transport == "nccl"
        held = n_bytes()
    eventually(lambda: n_bytes() <= held - 2 * X.size)
    assert fingerprint(model) == fingerprint(local_twin(model, X, y > 0))


def test_long_ids_in_sparse_blocks_give_the_model_of_the_dense_array(client):
    ids = 2**62 + np.digitize(y, [-0.5, 0.5])[:, None]
    features, target = chunked(500, ids, y)
    features = features.map_blocks(sparse.csr_array)
    model = DaskGBMRegressor(**TINY, device="cuda", categorical_features=[0]).fit(features, target)
    local = local_twin(model, ids, y)
    assert fingerprint(model) == fingerprint(local)
    predictions = model.predict(features).compute()
    assert np.array_equal(predictions, local.predict(ids)) and len(set(predictions)) == 3


@pytest.fixture
def lazy(client):
    """Makes a dask-cudf collection of a pandas one, with its rows in their order."""
    cudf, dask_cudf = standins.import_rapids()
    client.run(standins.install)
    return lambda data, n_partitions=4: dask_cudf.from_cudf(
        cudf.from_pandas(data), n_partitions, sort=False
    )


def gathered(collection):
    """Compute it into pandas, and check that it is dask-cudf's and has its declared type."""
    assert type(collection).__module__.partition(".")[0] == "dask_cudf"
    found, declared = collection.compute().to_pandas(), collection._meta.to_pandas()
    assert type(found) is type(declared) and np.all(found.dtypes == declared.dtypes)
    return found


def test_flights_in_dask_cudf_give_the_local_cpus_model(lazy):
    (features, delay), (later, later_delay) = real_data.flights(3000)
    features = features.astype({"origin": "str", "dest": "str"})
    training, test = lazy(features.assign(delay=delay)), lazy(later.assign(delay=later_delay), 3)
    columns = list(features)
    model = DaskGBMRegressor(**TINY, device="cuda")
    model.fit(training[columns], training["delay"], eval_set=[(test[columns], test["delay"])])
    local = local_twin(model, features, delay, eval_set=[(later, later_delay)])
    assert (fingerprint(model), model.evals_result_) == (fingerprint(local), local.evals_result_)
    assert (model.report_.transport, len(model.report_.workers)) == ("nccl", 2)
    expected = pd.Series(local.predict(later), later.index, name="prediction")
    pd.testing.assert_series_equal(gathered(model.predict(test)), expected, check_exact=True)
    assert model.score(test, test["delay"]) == pytest.approx(local.score(later, later_delay))


def test_dask_cudf_gives_results_of_its_own_kind(lazy):
    import cupy

    frame, target = every_kind()
    frame.index = frame.index[::-1] // 2
    labels = pd.Series(np.array(["low", "mid", "top"])[pd.qcut(target, 3, False)], frame.index)
    features = lazy(frame)
    model = DaskGBMClassifier(**TINY).fit(features, lazy(labels, 3))
    local = local_twin(model, frame, labels)
    assert fingerprint(model) == fingerprint(local)
    for name in "predict", "predict_proba", "decision_function", "apply":
        found = gathered(getattr(model, name)(features))
        assert found.index.equals(frame.index)
        np.testing.assert_array_equal(found, getattr(local, name)(frame))
    contributions = model.predict_contributions(features)
    assert isinstance(contributions._meta, cupy.ndarray)
    np.testing.assert_array_equal(contributions.compute().get(), local.predict_contributions(frame))


def test_dask_cudf_predicts_times_with_a_zone_as_labels(lazy):
    frame = pd.DataFrame({"a": np.arange(40) % 2})
    labels = pd.to_datetime(frame["a"], unit="D").dt.tz_localize("Asia/Kolkata")
    model = DaskGBMClassifier(**TINY)
    model.booster_ = local_twin(model, frame, labels).booster_
    assert (gathered(model.predict(lazy(frame))) == labels).all()


@pytest.mark.parametrize("holder", ["column", "dask-cudf", "cudf", "pandas", "numpy"])
def test_dask_cudf_beside_per_row_values_in_any_container(lazy, holder):
    frame = pd.DataFrame(X[:240]).add_prefix("x")
    frame = frame.assign(y=frame.index % 3, weight=frame.index % 4, margin=y[:240])
    frame = frame.assign(query=(frame.index // 7).astype(str))
    rows, columns = lazy(frame), ["x0", "x1", "x2"]
    hold = {
        "column": lambda name: rows[name],
        "dask-cudf": lambda name: lazy(frame[name], 3),
        "cudf": lambda name: lazy(frame[name]).compute(),
        "pandas": lambda name: frame[name],
        "numpy": lambda name: frame[name].to_numpy(),
    }[holder]

    def arguments(get):
        return {"sample_weight": get("weight"), "base_margin": get("margin"), "qid": get("query")}

    data, given = (rows[columns], hold("y")), arguments(hold)
    model = DaskGBMRanker(**TINY).fit(*data, **given, eval_set=[EvalSet(*data, **given)])
    local = local_twin(model, frame[columns], frame["y"], **arguments(frame.get))
    assert fingerprint(model) == fingerprint(local)
    found = gathered(model.predict(data[0], base_margin=given["base_margin"]))
    np.testing.assert_array_equal(found, local.predict(frame, base_margin=frame["margin"]))


def test_an_nccl_allreduce_replays_in_a_graph(client):
    def replay(channel, blocks):
        import cupy

        device, _ = choose_device(channel.worker, "cuda", None)
        opening = open_collective(channel, device, may_fall_back=False)
        with cupy.cuda.Stream(non_blocking=True) as stream, opening as (collective, _):
            values = collective.allreduce(cupy.array([collective.rank + 1]), "max")
            stream.begin_capture()
            collective.allreduce(values)
            graph = stream.end_capture()
            for _ in range(3):
                graph.launch(stream)
                collective.wait()
            del graph
            return collective.on_stream, values.tolist()

    with Supervisor(client, 120) as supervisor:
        results = run_ranks(supervisor, dict.fromkeys(client.nthreads(), replay))
    assert list(results.values()) == [(True, [16])] * 2


def test_an_error_on_one_gpu_ends_the_other(client):
    culprit = max(client.nthreads())

    def objective(y, raw):
        if get_worker().address == culprit:
            raise KeyError("mine")
        return raw - y, raw * 0 + 1

    with pytest.raises(KeyError, match="mine"):
        DaskGBMRegressor(**TINY, objective=objective).fit(*chunked(300, X, y))


def test_nccl_that_would_block_is_not_used(client):
    client.run(lambda: os.environ.update(NCCL_COMM_BLOCKING="1"))
    try:
        with pytest.raises(RuntimeError, match="NCCL_COMM_BLOCKING=1"):
            DaskGBMRegressor(**TINY, device="cuda").fit(*chunked(300, X, y))
    finally:
        client.run(lambda: os.environ.pop("NCCL_COMM_BLOCKING"))


def test_nccl_that_cannot_start(client):
    def set_missing(is_missing):
        from gpugbm.cluster import nccl

        nccl.real = getattr(nccl, "real", nccl.new_unique_id)
        nccl.new_unique_id = (lambda: __import__("no_such_nccl")) if is_missing else nccl.real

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
        from gpugbm.cluster.nccl import NcclCollective
        from gpugbm.cluster.sockets import PeerUnreachable

        def broken(self):
            NcclCollective._is_idle = is_idle
            raise PeerUnreachable("NCCL reported: a remote error")

        is_idle, NcclCollective._is_idle = NcclCollective._is_idle, broken

    def disturb(event):
        if event.round == 1:
            client.run(fail_once, workers=[max(client.nthreads())])

    # The next fit's timeout is short, as a rank waits it out. So this one compiles the kernels.
    calm = DaskGBMRegressor(**TINY).fit(*chunked(300, X, y))
    model = DaskGBMRegressor(**TINY | {"timeout": 15}, callbacks=[disturb])
    # The other rank may get through one more round before this one checks its communicator.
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


@pytest.mark.parametrize("drawn", [1.0, 0.6])
def test_wide_data_is_scattered_over_nccl(client, drawn):
    rng = np.random.default_rng(0)
    wide = np.column_stack([rng.random((600, 120)), rng.integers(0, 40, 600)])
    target = wide[:, ::7].sum(axis=1) + wide[:, -1] % 2
    params = {"n_estimators": 3, "max_depth": 2, "categorical_features": [120]}
    model = DaskGBMRegressor(colsample_bytree=drawn, device="cuda", **params)
    model.fit(*chunked(300, wide, target))
    assert model.report_.transport == "nccl"
    assert fingerprint(model) == fingerprint(local_twin(model, wide, target))


def test_with_nccl_the_host_still_waits_once_a_round(client):
    """Each rank counts on its own thread, as no callback holds the ranks at the same point."""
    pytest.importorskip("softgpu")

    def count_the_last_round(dask_worker):
        import softgpu

        from gpugbm.cluster.nccl import NcclCollective

        queue, read, wait = RoundGrower.queue_round, Evaluation.read_metrics, NcclCollective.wait
        stack = ExitStack()

        def start(self, index, learning_rate):
            if index == TINY["n_estimators"] - 1:
                RoundGrower.queue_round, Evaluation.read_metrics = queue, stop
                spy = mock.patch.object(NcclCollective, "wait", autospec=True, side_effect=wait)
                dask_worker.counted = [*map(stack.enter_context, (spy, softgpu.profile()))]
            queue(self, index, learning_rate)

        def stop(self):
            Evaluation.read_metrics = read
            with stack:
                return read(self)

        RoundGrower.queue_round = start

    def read_counts(dask_worker):
        polled, counts = dask_worker.counted
        return counts.host | {"polls": polled.call_count}

    client.run(count_the_last_round)
    data = chunked(300, X, y)
    DaskGBMRegressor(**TINY, device="cuda").fit(*data, eval_set=[data])
    first, second = client.run(read_counts).values()
    for host in first, second:
        # The emulator's count includes the poll, unless the peer arrives in the middle of a query.
        assert host["polls"] == 1 and host["syncs"] <= 1
        assert host["launches"] + host["graph_launches"] == 3
        assert host["collectives"] == TINY["max_depth"] + 2 + 2  # the tree's, and the metric's


def test_a_fit_grows_from_one_gpu_to_four_loses_one_and_is_drained_to_two():
    from dask_cuda import LocalCUDACluster, utils

    if utils.get_n_gpus() < 4:
        pytest.skip("needs four GPUs")
    with LocalCUDACluster(n_workers=1, **LOCAL_ONLY) as cluster, Client(cluster) as client:
        script = scripts.Script(scripts.grow_lose_and_drain(client), pause=1)
        model = DaskGBMRegressor(**scripts.ENDLESS | TINY, callbacks=[script])
        with pytest.warns(UserWarning, match="lost tcp://"):
            model.set_params(n_estimators=10**6, device="cuda").fit(*chunked(100, X, y))
    scripts.assert_is_the_local_model(model, X, y)
    scripts.assert_has_grown_lost_and_drained(model)
    assert model.report_.transport == "nccl"


def test_a_dataset_cv_and_a_search_follow_their_gpus():
    from dask_cuda import LocalCUDACluster, utils

    if utils.get_n_gpus() < 3:
        pytest.skip("needs three GPUs")

    def grow_and_drain():
        joined = scripts.after(client, "join", 2)
        client.cluster.scale(3)
        yield joined
        drained = scripts.after(client, "drain")
        client.retire_workers([min(client.nthreads())])
        yield drained

    grid, endless = {"max_depth": [1, 2]}, TINY | {"n_estimators": 10**6, "device": "cuda"}
    cluster = LocalCUDACluster(n_workers=1, **LOCAL_ONLY)
    with cluster, Client(cluster) as client, Dataset(*chunked(100, X, y), max_bin=32) as data:
        script = scripts.Script(grow_and_drain(), pause=1)
        result = cv(DaskGBMRegressor(**endless, callbacks=[script]), data, folds=2)
        search = GBMSearchCV(DaskGBMRegressor(**TINY, device="cuda"), grid, folds=2).fit(data)
        chosen = max(client.nthreads())
        confined = DaskGBMRegressor(**TINY, device="cuda", workers=[chosen])
        confined.fit(*chunked(100, X, y))
    local = confined.to_local().set_params(device="cpu")
    assert scripts.trained_on(confined) == {chosen}
    assert fingerprint(confined) == fingerprint(local.fit(X, y))
    local_search = GBMSearchCV(local, grid, folds=2).fit(X, y)
    assert fingerprint(search.best_estimator_) == fingerprint(local_search.best_estimator_)
    local.set_params(n_estimators=len(next(iter(result.scores.values()))))
    assert fingerprint(result.estimator) == fingerprint(cv(local, X, y, folds=2).estimator)
    report = result.estimator.report_
    assert (report.transport, len(report.workers)) == ("nccl", 2)
