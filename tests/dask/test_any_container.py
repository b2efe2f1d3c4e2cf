"""A law: whatever holds each argument, the results are those of plain arrays.

The one exception is an argument whose index has X's labels in another order, which must be refused.
`GPUGBM_CONTAINER_SEEDS=100:2000` tries other seeds.
"""

import os
from contextlib import nullcontext

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Client

import gpugbm
from gpugbm.data.per_row import check_same_order
from gpugbm_kernels.device import to_host
from tests.dask.clusters import fingerprint, local_cluster
from tests.dask.containers import Containers

TINY = {"n_estimators": 2, "max_depth": 3, "min_child_weight": 0.01, "reg_lambda": 0.01}
TASKS = ["Regressor", "Classifier", "Ranker"]


def seeds(default):
    return range(*map(int, os.environ.get("GPUGBM_CONTAINER_SEEDS", default).split(":")))


@pytest.fixture(scope="module")
def threads():
    with local_cluster(2, processes=False, protocol="tcp://") as cluster, Client(cluster) as client:
        yield client


def draw_sets(rng, task):
    """The arguments of the training set and of up to two eval sets, as plain arrays."""
    n_rows = 200
    X = rng.normal(size=(n_rows, 3))
    signal = X[:, 0] + X[:, 1] * X[:, 2]
    X[rng.random(X.shape) < 0.1] = np.nan
    if rng.random() < 0.4:
        X = X.astype(object)
        X[:, 1] = rng.choice(np.array(["ant", "bee", "élan", None]), n_rows)
        signal += X[:, 1] == "bee"
    n_outputs = 1 if task == "Ranker" else rng.choice([1, 1, 3])
    if task == "Regressor":
        y = signal if n_outputs == 1 else np.c_[signal, -signal, signal**2]
    else:
        y = np.digitize(signal, [0] if task == "Classifier" and n_outputs == 1 else [-0.5, 0.5])
    if task == "Classifier" and rng.random() < 0.5:
        y = np.array(["low", "middle", "high"], object)[y]
    rows = {"X": X, "y": y}
    if rng.random() < 0.7:
        rows["sample_weight"] = rng.integers(0, 4, n_rows) * rng.choice([1, 0.3])
    if rng.random() < 0.5:
        rows["base_margin"] = rng.normal(size=(n_rows, n_outputs)).squeeze()
    if task == "Ranker":
        queries = rng.integers(0, 8, n_rows)
        names = np.array([f"query {query}" for query in queries], object)
        rows["qid"] = [queries, queries + 2**60, names][rng.integers(3)]
    bounds = [(0, 120), (120, 160), (160, 200)][: rng.integers(1, 4)]
    return [{name: values[a:b] for name, values in rows.items()} for a, b in bounds]


def is_reordered(held, names):
    """Whether a local fit would refuse the gathered indexes."""
    indexed = {
        name: pd.Series(0, each.index) for name, each in held.items() if each.index is not None
    }
    try:
        for name in indexed.keys() & names:
            check_same_order(indexed.get("X"), name, indexed[name])
    except ValueError:
        return True
    return False


def refused_if(is_refused):
    reason = "has the labels of X's index in another order"
    return pytest.raises(ValueError, match=reason) if is_refused else nullcontext()


def fit(model, training, *evaluated):
    return model.fit(**training, eval_set=[gpugbm.EvalSet(**rows) for rows in evaluated])


def gathered(result):
    result = result.compute() if dask.is_dask_collection(result) else result
    return result.to_numpy() if hasattr(result, "to_numpy") else to_host(result)


def check_law(seed, with_gpu):
    rng = np.random.default_rng(seed)
    task = TASKS[seed % 3]
    plain = draw_sets(rng, task)
    lazy_share = rng.choice([0, 0.3, 0.6, 0.6, 1])
    containers = Containers(rng, lazy_share=lazy_share, with_gpu=with_gpu)
    held = [{name: containers.hold(values) for name, values in rows.items()} for rows in plain]
    if rng.random() < 0.3:  # the very same objects again
        plain, held = [*plain, plain[0]], [*held, held[0]]
    given = [{name: each.given for name, each in rows.items()} for rows in held]
    device = str(rng.choice(["cuda", "cuda", "cpu"])) if with_gpu else "cpu"
    print(device, *({name: each.description for name, each in rows.items()} for rows in held))

    expected = fit(getattr(gpugbm, f"GBM{task}")(**TINY, device="cpu"), *plain)
    assert expected.feature_importances_.any()
    model = getattr(gpugbm, f"DaskGBM{task}")(**TINY, device=device)
    model = model if lazy_share else model.to_local()
    with refused_if(any(is_reordered(rows, rows.keys()) for rows in held)):
        fit(model, *given)
        assert fingerprint(model) == fingerprint(expected)
        assert model.evals_result_ == expected.evals_result_

    model.booster_ = expected.booster_
    rows, arguments = plain[-1], given[-1]
    with refused_if(is_reordered(held[-1], {"base_margin"})):
        predicted = model.predict(arguments["X"], base_margin=arguments.get("base_margin"))
        wanted = expected.predict(rows["X"], base_margin=rows.get("base_margin"))
        assert np.array_equal(gathered(predicted), wanted)
    with refused_if(is_reordered(held[-1], rows.keys())):
        # Partitions are summed one by one, which rounds differently.
        assert model.score(**arguments) == pytest.approx(expected.score(**rows), abs=1e-12)


@pytest.mark.parametrize("seed", seeds("0:18"))
def test_containers_on_the_host(threads, seed):
    check_law(seed, with_gpu=False)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds("0:6"))
def test_containers_on_the_host_and_on_a_gpu(threads, seed):
    check_law(seed, with_gpu=True)
