"""A Dataset on a cluster: where its bins lie, when they are freed, and how they come back."""

import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client

from gpugbm import (
    DaskGBMClassifier,
    DaskGBMRanker,
    DaskGBMRegressor,
    Dataset,
    EvalSet,
    GBMClassifier,
    GBMRegressor,
    WorkerLostError,
)
from gpugbm.cluster.allreduce import HostCollective
from gpugbm.dask import held_shards
from gpugbm.data.partition import Partition
from gpugbm.estimators.dataset import handle_of, make_dataset
from gpugbm.params import Params
from tests.dask.clusters import (
    OVERFITS,
    SMALL,
    chunked,
    eventually,
    fingerprint,
    first_time,
    leftovers,
    local_twin,
    make_rows,
    with_noise,
)
from tests.dask.test_failures import SignalWorker

X, y = make_rows()
LABELS = np.array(["low", "middle", "high"], object)[np.digitize(y, [0, 1])]


@pytest.fixture(scope="module")
def expected():
    return fingerprint(GBMRegressor(**SMALL).fit(X, y))


def n_held(client):
    return sum(client.run(lambda: len(held_shards._shards)).values())


def test_fits_run_on_the_bins_and_between_them_the_cluster_has_nothing_else(client, tmp_path):
    def on_scheduler(dask_scheduler):
        prefixes = {task.prefix.name for task in dask_scheduler.tasks.values()}
        return prefixes, "gpugbm" in dask_scheduler.plugins

    noisy = with_noise(y)
    lazy_X, lazy_y = chunked(400, X[:2000], noisy[:2000])
    valid, options = (X[2000:], noisy[2000:]), OVERFITS | {"checkpoint_dir": tmp_path}
    with Dataset(lazy_X + 0, lazy_y) as data:
        assert repr(data) == "<Dataset: 2,000 rows of 6 columns, max_bin=256, on Dask workers>"
        lazy = DaskGBMRegressor(**options).fit(data, eval_set=[chunked(300, *valid)])
        eventually(lambda: client.run_on_scheduler(on_scheduler) == ({"gpugbm-bins"}, False))
        local = GBMRegressor(**OVERFITS).fit(data, eval_set=[valid])
    raw = GBMRegressor(**options).fit(X[:2000], noisy[:2000], eval_set=[valid])
    assert raw.report_.notes[0].startswith("resumed")
    for model in (lazy, local):
        assert (fingerprint(model), model.evals_result_) == (fingerprint(raw), raw.evals_result_)
        assert len(model.report_.workers) == 3


def test_a_frame_with_text_weights_and_an_empty_partition(client):
    frame = pd.DataFrame(X.round()).add_prefix("x").assign(town=LABELS[::-1], label=LABELS)
    frame["weight"] = np.arange(len(y)) % 3 * (frame.index >= 500)
    frame["row"] = frame.index
    lazy, frame = (one[one["row"] < 2500] for one in (dd.from_pandas(frame, 6), frame))
    given, raw = ((one.iloc[:, :7], one["label"], one["weight"]) for one in (lazy, frame))
    with Dataset(*given) as data:
        model = DaskGBMClassifier(**SMALL, class_weight="balanced").fit(data)
        assert fingerprint(model) == fingerprint(local_twin(model, *raw))
        model.set_params(warm_start=True, n_estimators=8).fit(data)
    longer = GBMClassifier(**SMALL | {"n_estimators": 8}, class_weight="balanced")
    assert fingerprint(model) == fingerprint(longer.fit(*raw))


def test_a_ranker_with_margins(client):
    rows = [X, np.digitize(y, [0, 1]), None, np.nan_to_num(X[:, 0]), np.arange(len(y)) % 97]
    lazy = [one if one is None else chunked(500 + at, one)[0] for at, one in enumerate(rows)]
    keywords = {"base_margin": rows[3], "qid": rows[4]}
    with Dataset(*lazy) as data:
        model = DaskGBMRanker(**SMALL).fit(data, eval_set=EvalSet(*rows[:2], **keywords))
    local = local_twin(model, *rows[:2], **keywords, eval_set=EvalSet(*rows[:2], **keywords))
    assert (fingerprint(model), model.evals_result_) == (fingerprint(local), local.evals_result_)


def test_a_dask_estimator_fits_a_local_dataset_in_this_process(client, expected):
    data = Dataset(X, y)
    model = DaskGBMRegressor(**SMALL).fit(data)
    assert (fingerprint(model), model.report_.workers[0].address) == (expected, "local")
    with pytest.raises(TypeError, match="lies in this process"):
        model.fit(data, eval_set=[chunked(500, X, y)])
    with pytest.raises(TypeError, match="holds only bins"):
        model.predict(data)


def test_a_failed_fit_and_fits_from_two_threads_leave_it_usable(client, expected):
    with Dataset(*chunked(500, X, y)) as data, ThreadPoolExecutor(2) as pool:
        with pytest.raises(ValueError, match=r"In partition \d: Unknown label type"):
            DaskGBMClassifier(**SMALL).fit(data)
        with pytest.raises(ValueError, match="on_worker_loss cannot be 'drop'"):
            DaskGBMRegressor(on_worker_loss="drop").fit(data)
        models = pool.map(lambda _: DaskGBMRegressor(**SMALL).fit(data), range(2))
        assert [fingerprint(model) for model in models] == [expected] * 2


def test_bad_data_is_refused_and_leaves_nothing_behind(client):
    with pytest.raises(ValueError, match="In partition 5: sample_weight is negative"):
        Dataset(*chunked(500, X, y, 2990.0 - np.arange(len(y))))


@pytest.mark.parametrize("free", [lambda held: held[0].close(), list.clear], ids=["close", "del"])
def test_the_workers_free_the_bins(client, free):
    held = [Dataset(*chunked(500, X, y))]
    model = DaskGBMRegressor(**SMALL).fit(held[0])
    assert n_held(client) == 3
    gc.disable()
    try:
        free(held)
        eventually(lambda: not n_held(client))
    finally:
        gc.enable()
    assert model.predict(X).shape == y.shape


def test_it_ends_with_its_client(client):
    with Client(client.scheduler.address):
        data = Dataset(*chunked(500, X, y))
    eventually(lambda: not n_held(client))
    with pytest.raises(ValueError, match="client that made it was closed"):
        DaskGBMRegressor().fit(data)
    data.close()


def test_the_workers_free_the_bins_of_a_client_that_dies(client):
    script = (
        "import dask.array as da, distributed, gpugbm\n"
        f"client = distributed.Client({client.scheduler.address!r})\n"
        "data = gpugbm.Dataset(da.ones((30, 2), chunks=10), da.ones(30, chunks=10))\n"
        "input('binned\\n')"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as process:
        assert process.stdout.readline().strip() == b"binned"
        assert n_held(client) == 3
        process.kill()
    eventually(lambda: not n_held(client) and not leftovers(client))


def test_it_survives_deaths_while_binning_between_fits_and_during_one(client, expected, tmp_path):
    def arm(marker):
        def allreduce(self, array, reduction):
            HostCollective._allreduce = original
            if first_time(marker):
                os.kill(os.getpid(), signal.SIGKILL)
            original(self, array, reduction)

        original, HostCollective._allreduce = HostCollective._allreduce, allreduce

    client.run(arm, tmp_path / "killed", workers=[max(client.nthreads())])
    with pytest.warns(UserWarning, match="The Dataset is binned again: it lost tcp://"):
        data = Dataset(*chunked(500, X, y))
    with data:
        absent = DaskGBMRegressor(**SMALL).fit(data).report_.workers[-1].address
        os.kill(client.run(os.getpid)[absent], signal.SIGKILL)
        eventually(lambda: absent not in client.nthreads())
        killer = SignalWorker(client, {2: 0})
        with pytest.warns(UserWarning, match="The fit goes on"):
            model = DaskGBMRegressor(**SMALL, callbacks=[killer], eval_metric="mae").fit(
                data, eval_set=[chunked(500, X, y)]
            )
        assert fingerprint(model) == expected
        losses = [(one.worker, one.round) for one in model.report_.recoveries]
        assert losses == [(absent, 0), (*killer.victims, 3)]
        assert not DaskGBMRegressor(**SMALL).fit(data).report_.recoveries


def forget_bins(client):
    """A worker is left as if it had been restarted at its old address."""

    def forget():
        for key in held_shards._shards:
            held_shards._shards[key] = None

    client.run(forget, workers=[max(client.nthreads())])


@pytest.mark.parametrize("changing", ["X", "y", "groups"])
def test_data_that_comes_back_changed_is_an_error(client, changing, tmp_path):
    def read(block):
        return block[::-1] if (tmp_path / "changed").exists() else block

    lazy = dict(zip(["X", "y", "groups"], chunked(500, X, LABELS, LABELS[::-1]), strict=True))
    lazy[changing] = lazy[changing].map_blocks(read, meta=lazy[changing]._meta)
    model = DaskGBMClassifier(**SMALL)
    with make_dataset(Partition(**lazy), Params(), model._execution) as data:
        (tmp_path / "changed").touch()
        forget_bins(client)
        with pytest.raises(WorkerLostError, match=r"probably restarted.* came back different"):
            model.fit(data)
        with pytest.raises(RuntimeError, match="came back different"):
            model.fit(data)
        (tmp_path / "changed").unlink()
        assert fingerprint(model.fit(data)) == fingerprint(local_twin(model, X, LABELS))


@pytest.mark.parametrize(("answer", "reason"), [("raise", "said"), ("drop", "cannot be 'drop'")])
def test_a_policy_can_end_the_fit_but_cannot_drop_rows(client, expected, answer, reason):
    losses = []
    model = DaskGBMRegressor(**SMALL, on_worker_loss=lambda loss: losses.append(loss) or answer)
    with Dataset(*chunked(500, X, y)) as data:
        forget_bins(client)
        with pytest.raises(WorkerLostError, match=f"on_worker_loss {reason}"):
            model.fit(data)
        assert [loss.rows for loss in losses] == [1000]
        assert fingerprint(model.fit(data)) == expected


def test_y_and_groups_are_fetched_in_row_order_even_after_a_loss(client):
    weight, groups = np.arange(len(y)) // 700 % 2, np.arange(len(y)) // 7
    [lazy_X], [lazy_groups] = chunked(500, X), chunked(333, groups)
    given = Partition(lazy_X, pd.Series(LABELS), weight, groups=lazy_groups, folds=groups % 3)
    with make_dataset(given, Params(), DaskGBMClassifier(device="cpu")._execution) as data:
        handle = handle_of(data)
        assert handle.n_rows == len(y)
        np.testing.assert_array_equal(handle.fetch("y"), LABELS)
        forget_bins(client)
        with pytest.warns(UserWarning, match="binned again"):
            np.testing.assert_array_equal(handle.fetch("groups"), groups)
