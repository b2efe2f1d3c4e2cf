"""Lazy data is computed a partition at a time, and waits in scratch files if it is large."""

import errno
import os
import threading
import time
from collections import Counter

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, get_worker, wait
from scipy import sparse

from gpugbm import DaskGBMRegressor, Dataset, GBMRegressor
from gpugbm.dask import rank_inputs, reading, stored_block, worker_memory
from gpugbm.data.scratch import ScratchFile
from gpugbm.data.stored import StoredAdapter
from gpugbm.training import upload
from gpugbm.training.eval_scores import EvalScores
from tests import standins
from tests.dask.clusters import (
    SMALL,
    chunked,
    eventually,
    fingerprint,
    leftovers,
    local_cluster,
    local_twin,
    make_rows,
)
from tests.gpu_frames import every_kind

X, y = make_rows()
computed = Counter()  # by partition; the workers are threads of this process


@pytest.fixture(scope="module")
def expected():
    return fingerprint(GBMRegressor(**SMALL).fit(X, y))


@pytest.fixture
def files(monkeypatch):
    """Every scratch file. The test fails unless all end up closed, although it refers to them."""
    opened, original = [], ScratchFile.__init__

    def record(self, *arguments):
        original(self, *arguments)
        opened.append(self)

    monkeypatch.setattr(ScratchFile, "__init__", record)
    computed.clear()
    yield opened
    eventually(lambda: are_closed(opened))


def are_closed(files):
    return all(file._file.closed for file in files)


@pytest.fixture
def threads():
    options = {"processes": False, "protocol": "tcp://", "threads_per_worker": 2}
    with local_cluster(3, memory_limit="100GB", **options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def roomy(threads, files):
    yield threads
    eventually(lambda: not leftovers(threads))


@pytest.fixture
def tight(roomy, monkeypatch):
    """A cluster that treats all data as too large for its memory."""
    monkeypatch.setattr(stored_block, "_KEPT_SHARE", 0)
    monkeypatch.setattr(rank_inputs, "_has_room", lambda *_: False)
    return roomy


def read(number):
    computed[number] += 1
    return np.c_[X, y][500 * number : 500 * number + 500]


def lazy_rows(read=read):
    blocks = [da.from_delayed(dask.delayed(read)(at), (500, 7), float) for at in range(6)]
    both = da.concatenate(blocks)
    return both[:, :6], both[:, 6]


def watching(files, sizes):
    return [lambda event: sizes.append(sum(file.n_bytes for file in files))]


def small_integers(number, n_rows):
    return np.random.default_rng(number).integers(0, 2, (n_rows, 192), np.int8)


def small_model(n_blocks, n_rows):
    """A model for `small_workers`, and its fingerprint on that many blocks of small integers."""
    model = DaskGBMRegressor(n_estimators=2, max_depth=3, device="cpu", on_worker_loss="raise")
    # This comes first, so that the workers need no memory to compile the kernels.
    whole = np.vstack([small_integers(number, n_rows) for number in range(n_blocks)])
    local = local_twin(model, whole, whole[:, 0] * whole[:, 1])
    return model.set_params(n_jobs=1), fingerprint(local)


def wide_blocks(n_blocks, n_rows):
    blocks = [dask.delayed(small_integers)(number, n_rows) for number in range(n_blocks)]
    narrow = da.concatenate([da.from_delayed(one, (n_rows, 192), np.int8) for one in blocks])
    return narrow.astype(float)


async def spill_all(dask_worker):
    while dask_worker.data.fast:
        dask_worker.data.evict()


class TestSmallWorkers:
    @pytest.fixture(scope="class")
    @staticmethod
    def small_cluster():
        with local_cluster(2, memory_limit="660MB", threads_per_worker=3) as cluster:
            yield cluster

    @pytest.fixture
    def small_workers(self, small_cluster):
        """Two processes of 660 MB, of which Python and its libraries take over half.

        The test fails if a nanny kills one.
        """
        with Client(small_cluster) as client:
            processes = client.run(os.getpid)
            yield client
            assert client.run(os.getpid) == processes
            eventually(lambda: not leftovers(client))

    def test_they_train_on_more_than_their_memory(self, small_workers):
        model, expected = small_model(24, 36_000)
        features = wide_blocks(24, 36_000)
        assert features.nbytes > 2 * 660e6
        model.fit(features, features[:, 0] * features[:, 1])
        assert (fingerprint(model), len(model.report_.workers)) == (expected, 2)

    def test_data_that_one_of_them_has_spilled_is_shared_out(self, small_workers):
        model, expected = small_model(60, 7_200)
        features = small_workers.persist(
            wide_blocks(60, 7_200), workers=[min(small_workers.nthreads())]
        )
        wait(features, timeout=120)
        small_workers.run(spill_all)
        model.fit(features, features[:, 0] * features[:, 1])
        assert (fingerprint(model), len(model.report_.workers)) == (expected, 2)

    def test_what_cannot_fit_is_refused(self, small_workers):
        rows = da.zeros((40_000_000, 1), np.int8, chunks=2_000_000)
        in_client = np.zeros((40_000_000, 1))
        for data, cause in [
            ((rows, rows[:, 0]), "targets of .* rows.*add workers"),
            ((in_client, rows[:, 0]), "the client's memory.*from files"),
            ((rows, in_client[:, 0]), "the client's memory.*from files"),
        ]:
            with pytest.raises(MemoryError, match=rf"MB on tcp.* limit is 660 MB.*{cause}"):
                DaskGBMRegressor(**SMALL).fit(*data)


def test_other_results_are_spilled_before_a_fit_is_refused(roomy, expected, monkeypatch):
    def used():
        is_full = any(key in worker.data.fast for worker, key in keys.items())
        return workers[0].memory_manager.memory_limit if is_full else 0

    workers = list(roomy.cluster.workers.values())
    # One for each worker, since Dask would drop the replicas of a shared one.
    others = [roomy.scatter(np.ones(1000), workers=[one.address], hash=False) for one in workers]
    keys = {worker: other.key for worker, other in zip(workers, others, strict=True)}
    with Dataset(*lazy_rows()) as data:
        monkeypatch.setattr(worker_memory, "process_bytes", used)
        assert fingerprint(DaskGBMRegressor(**SMALL).fit(data)) == expected
        assert all(key in worker.data.slow for worker, key in keys.items())

        monkeypatch.setattr(worker_memory, "usable_bytes", lambda limit: 0)
        with pytest.raises(MemoryError) as raised:
            DaskGBMRegressor(**SMALL).fit(data)
    assert str(raised.value).startswith("On tcp://") and "add workers" in str(raised.value)


def test_partitions_too_large_to_read_back_at_once_are_refused(roomy):
    features = da.random.random((3_000_000, 1), chunks=-1).persist()
    wait(features)
    for worker in roomy.cluster.scheduler.workers.values():
        worker.memory_limit = 200_000_000
    for worker in roomy.cluster.workers.values():
        worker.periodic_callbacks["memory_monitor"].stop()
        worker.memory_manager.memory_limit = 200_000_000
    with pytest.raises(MemoryError, match=r"threads read at once.*make partitions smaller"):
        DaskGBMRegressor(**SMALL).fit(features, features[:, 0])


def test_each_partition_is_computed_and_written_once(tight, files, expected):
    sizes = []
    model = DaskGBMRegressor(**SMALL, callbacks=watching(files, sizes)).fit(*lazy_rows())
    assert fingerprint(model) == expected
    assert computed == dict.fromkeys(range(6), 1)
    assert X.nbytes <= sizes[0] < 2 * X.nbytes  # those that were moved are there twice


def test_a_dataset_keeps_no_scratch_file_and_its_fits_read_nothing(tight, files, expected):
    with Dataset(*lazy_rows()) as data:
        eventually(lambda: files and are_closed(files))
        for _ in range(2):
            assert fingerprint(DaskGBMRegressor(**SMALL).fit(data)) == expected
    assert computed == dict.fromkeys(range(6), 1)


@pytest.mark.parametrize("holder", ["lazy", "persisted", "columns of a persisted frame"])
def test_data_that_fits_or_is_persisted_is_not_written(roomy, files, expected, monkeypatch, holder):
    data, sizes = lazy_rows(), []
    if holder != "lazy":
        monkeypatch.setattr(stored_block, "_KEPT_SHARE", 0)
        frame = dd.from_pandas(pd.DataFrame(np.c_[X, y]), 6).persist()
        data = roomy.persist(data) if holder == "persisted" else (frame[[*range(6)]], frame[6])
    model = DaskGBMRegressor(**SMALL, callbacks=watching(files, sizes)).fit(*data)
    assert np.array_equal(model.predict(X), local_twin(model, X, y).predict(X))
    assert not any(sizes)


def test_persisted_data_that_is_too_large_is_written_too(tight, files, expected):
    data, sizes = tight.persist(lazy_rows()), []
    model = DaskGBMRegressor(**SMALL, callbacks=watching(files, sizes)).fit(*data)
    assert (fingerprint(model), sizes[0]) == (expected, X.nbytes)


def test_blocks_leave_memory_if_the_bins_need_it(roomy, files, expected, monkeypatch):
    monkeypatch.setattr(stored_block, "_FIT_SHARE", 0)
    sizes = []
    model = DaskGBMRegressor(**SMALL, callbacks=watching(files, sizes)).fit(*lazy_rows())
    assert fingerprint(model) == expected and sizes[0] >= X.nbytes


@pytest.mark.parametrize(("busy_share", "at_once"), [(0, False), (0.7, True)])
def test_partitions_are_read_at_once_only_if_there_is_room(roomy, monkeypatch, busy_share, at_once):
    monkeypatch.setattr(reading, "_BUSY_SHARE", busy_share)
    meetings.clear()
    DaskGBMRegressor(**SMALL).fit(*lazy_rows(read_in_company if at_once else read_alone))
    assert meetings == [at_once] * 6


meetings, pairs, alone = [], threading.Barrier(2), threading.Lock()


def read_in_company(number):
    meetings.append(pairs.wait(30) >= 0)
    return read(number)


def read_alone(number):
    meetings.append(alone.locked())
    with alone:
        time.sleep(0.05)
    return read(number)


def test_parquet_with_every_kind_of_column_an_eval_set_and_a_warm_start(tight, tmp_path):
    frame, target = every_kind(900)
    frame = frame.drop(columns=["interval", "ids", "decimal"])
    frame = frame.assign(y=target, w=np.arange(900) % 4)
    dd.from_pandas(frame, 6).to_parquet(tmp_path)

    def fit(model, rows):
        fitted, held_out = (
            (part.drop(columns=["y", "w"]), part["y"], part["w"])
            for part in (rows[rows["int"] < 40], rows[rows["int"] >= 40])
        )
        model.fit(*fitted, eval_set=[held_out[:2]])
        return model.set_params(warm_start=True, n_estimators=9).fit(
            *held_out, eval_set=[fitted[:2]]
        )

    model = fit(DaskGBMRegressor(**SMALL), dd.read_parquet(tmp_path))
    local = fit(GBMRegressor(**SMALL), dd.read_parquet(tmp_path).compute())
    assert (fingerprint(model), model.evals_result_) == (fingerprint(local), local.evals_result_)


def draw(number):
    computed[number] += 1
    values = np.random.default_rng().integers(0, 2, 300).astype(float)
    return pd.DataFrame({"x": values, "y": values})


GRAPHS = {
    "columns": lambda rows: (rows[["x"]], rows["y"]),
    "shuffled and joined": lambda rows: GRAPHS["joined"](
        rows.shuffle(on_index=True, shuffle_method="p2p").map_partitions(pd.DataFrame.copy)
    ),
    "joined": lambda rows: GRAPHS["columns"](rows.repartition(npartitions=2)),
    "divided": lambda rows: GRAPHS["columns"](rows.repartition(npartitions=9)),
    "y needs all rows": lambda rows: (rows[["x"]], rows["y"] * rows["y"].max()),
    "X needs all rows": lambda rows: (rows[["x"]] * rows["y"].max(), rows["y"]),
    "y in other blocks": lambda rows: (rows[["x"]], rows["y"].repartition(npartitions=1)),
}


def test_a_random_source_is_computed_once_whatever_follows_it(tight):
    model = DaskGBMRegressor(n_estimators=1, learning_rate=1, reg_lambda=0, device="cpu")
    for name, graph in GRAPHS.items():
        computed.clear()
        rows = dd.from_map(draw, range(4), meta={"x": float, "y": float})
        model.fit(*graph(rows), eval_set=[graph(rows)])
        assert computed == dict.fromkeys(range(4), 1), name
        assert model.predict(pd.DataFrame({"x": [0, 1]})) == pytest.approx([0, 1], abs=1e-4), name


def read_in_own_task(number):
    computed[get_worker().get_current_task()] += 1
    return read(number)


def test_the_many_sources_of_one_partition_are_left_to_dask(tight, expected):
    joined = [collection.rechunk(-1, method="tasks") for collection in lazy_rows(read_in_own_task)]
    assert fingerprint(DaskGBMRegressor(**SMALL).fit(*joined)) == expected
    assert list(computed.values()) == [1] * 12  # six partitions, and six tasks


def test_y_does_not_keep_its_partition_alive(tight):
    def check(event):
        results = [value for w in tight.cluster.workers.values() for value in w.data.values()]
        bases.extend(value.base for value in results if isinstance(value, np.ndarray))

    features, bases = da.nan_to_num(lazy_rows()[0]), []
    target = features.map_blocks(lambda block: block[:, 0], drop_axis=1, dtype=float)
    DaskGBMRegressor(**SMALL, callbacks=[check]).fit(features, target)
    assert bases and all(base is None or base.nbytes < 2 * 500 * 8 for base in bases)


def test_sparse_blocks(tight):
    dense = np.where(X > 0.5, X, 0)
    features, target = chunked(700, dense, y)
    features = features.map_blocks(sparse.csr_array, meta=sparse.csr_array(dense[:0]))
    model = DaskGBMRegressor(**SMALL).fit(features, target, eval_set=[(features, target)])
    local = local_twin(model, dense, y, eval_set=[(dense, y)])
    assert (fingerprint(model), model.evals_result_) == (fingerprint(local), local.evals_result_)


def where_read(number):
    computed[get_worker().address] += 1
    return read(number)


def test_restricted_tasks_run_where_they_must_and_their_blocks_are_moved(tight, expected):
    first = min(tight.nthreads())
    with dask.config.set({"optimization.fuse.active": False}):
        with dask.annotate(workers=[first]):
            data = lazy_rows(where_read)
        model = DaskGBMRegressor(**SMALL).fit(*data)
    assert (fingerprint(model), computed[first], len(model.report_.workers)) == (expected, 6, 3)


def test_spilling_copies_nothing_and_a_retired_worker_hands_its_blocks_over(tight, expected):
    def spill_and_retire(event):
        if event.round == 2:
            for worker in tight.cluster.workers.values():
                tight.sync(spill_all, worker)
                assert 0 < worker.data.spilled_total.disk < X.nbytes / 3
            tight.retire_workers([min(tight.nthreads())])

    model = DaskGBMRegressor(**SMALL, callbacks=[spill_and_retire]).fit(*lazy_rows())
    assert (fingerprint(model), computed) == (expected, dict.fromkeys(range(6), 1))


@pytest.mark.parametrize("phase", ["reading", "binning", "boosting"])
def test_a_lost_worker_costs_no_fit(tight, expected, monkeypatch, phase):
    victim, once = [], threading.Lock()

    def lose_this_worker():
        if once.acquire(blocking=False):
            victim.append(get_worker().address if phase != "boosting" else min(tight.nthreads()))
            tight.sync(tight.scheduler.unregister, address=victim[0], stimulus_id="test")

    def after(original):
        return lambda *arguments: (original(*arguments), lose_this_worker())[0]

    callbacks = [lambda event: lose_this_worker()] if phase == "boosting" else None
    if phase == "reading":
        monkeypatch.setattr(stored_block, "store", after(stored_block.store))
    elif phase == "binning":
        monkeypatch.setattr(upload, "bin_rows", after(upload.bin_rows))
    model = DaskGBMRegressor(**SMALL, callbacks=callbacks).fit(*lazy_rows())
    assert fingerprint(model) == expected
    assert victim[0] not in {worker.address for worker in model.report_.workers}
    if phase == "boosting":
        assert sum(computed.values()) < 12  # the other workers' partitions are not computed again


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError, "closed client", "data"])
def test_files_go_away_however_the_fit_ends(tight, files, monkeypatch, error):
    def stop(event):
        assert not are_closed(files)
        if error == "closed client":
            own.close()
        else:
            raise error

    def fail(*_):
        raise ZeroDivisionError

    monkeypatch.setattr("gpugbm.dask.scheduler_plugin._RECONNECTION_SECONDS", 0.1)
    if error == "data":
        monkeypatch.setattr(StoredAdapter, "read_block", fail)
    with Client(tight.cluster, set_as_default=False) as own:
        model = DaskGBMRegressor(**SMALL, callbacks=[stop], client=own)
        with pytest.raises((KeyboardInterrupt, ZeroDivisionError, ConnectionError)) as raised:
            model.fit(*lazy_rows())
        eventually(lambda: are_closed(files))
        assert raised.tb  # which, as in a notebook, still refers to the fit's frames


def test_a_full_disk_says_how_much_is_needed(tight, files):
    for worker in tight.cluster.workers.values():
        worker.memory_manager.max_spill = 3_000_000
    features = da.ones((100_000, 20), chunks=(10_000, 20))
    with pytest.raises(OSError, match=r"needs about 16 MB of disk.*ran out after 3 MB") as raised:
        DaskGBMRegressor(**SMALL).fit(features, features[:, 0])
    assert raised.value.errno == errno.ENOSPC


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "cudf"])
def test_blocks_on_a_gpu(tight, files, library):
    import cupy

    frame, target = every_kind()
    if library == "cupy":
        frame = frame[["float", "int"]].to_numpy()
        features = chunked(100, frame)[0].map_blocks(cupy.asarray, meta=cupy.empty((0, 2)))
        lazy_target = target.to_numpy()
    else:
        cudf, dask_cudf = standins.import_rapids()
        frame = frame[["float", "text", "category", "time"]]
        rows = dask_cudf.from_cudf(cudf.from_pandas(frame.assign(y=target)), npartitions=3)
        features, lazy_target = rows[list(frame)], rows["y"]
    sizes = []
    tight.retire_workers(sorted(tight.nthreads())[1:])  # threads would share the GPU
    model = DaskGBMRegressor(n_estimators=2, max_depth=2, max_bin=16, device="cuda")
    model.set_params(callbacks=watching(files, sizes))
    model.fit(features, lazy_target, eval_set=[(features, lazy_target)])
    local = local_twin(model, frame, target, eval_set=[(frame, target)])
    assert (fingerprint(model), model.evals_result_) == (fingerprint(local), local.evals_result_)
    assert sizes[0]


def test_a_stored_eval_set_is_read_once_for_all_trees_of_a_round(tight, monkeypatch):
    reads, read_blocks = [], EvalScores._read_blocks
    monkeypatch.setattr(EvalScores, "_read_blocks", lambda own: reads.append(1) or read_blocks(own))
    targets = np.column_stack([y, -y, y**2])
    data = lazy_rows()[0], *chunked(500, targets)
    model = DaskGBMRegressor(**SMALL).fit(*data, eval_set=[data])
    assert len(reads) == SMALL["n_estimators"] * len(model.report_.workers)
    local = local_twin(model, X, targets, eval_set=[(X, targets)])
    assert model.evals_result_ == local.evals_result_


def test_a_fit_stays_below_the_share_at_which_the_nanny_is_set_to_kill():
    for share, expected in ((0.85, 0.8), (False, 0.9)):
        with dask.config.set({"distributed.worker.memory.terminate": share}):
            assert worker_memory.usable_bytes(10**10) == pytest.approx(expected * 10**10)
