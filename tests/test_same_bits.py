"""Every feature, on every layout that needs no cluster, gives one model."""

import functools

import numpy as np
import pytest
import scipy.sparse

from gpugbm_kernels.device import to_host
from tests.matrix import FEATURES, N_ROWS
from tests.training import deal, fit, fit_on_ranks

pytestmark = pytest.mark.parametrize("name", FEATURES)
UNEVEN = [1, 700, 0, 1200, 499]


def arguments(name):
    return FEATURES[name].data(), {"task": FEATURES[name].task, **FEATURES[name].all_params()}


@functools.cache
def expected(name):
    data, params = arguments(name)
    booster = fit(data, **params)
    assert all(len(tree.feature) > 3 for tree in booster._model.trees)
    return booster


def assert_same(booster, name):
    assert booster.fingerprint == expected(name).fingerprint
    assert booster.trees_to_dataframe().equals(expected(name).trees_to_dataframe())


@pytest.mark.parametrize("n_threads", [2, 5])
def test_threads(name, n_threads):
    data, params = arguments(name)
    assert_same(fit(data, "cpu", n_threads, **params), name)


@pytest.mark.parametrize(("n_ranks", "sizes"), [(2, UNEVEN), (16, [N_ROWS // 15] * 15)])
def test_ranks(name, n_ranks, sizes):
    data, params = arguments(name)
    assert_same(fit_on_ranks(deal(data, sizes, n_ranks), **params), name)


def test_row_order(name):
    """Rows are shuffled where their order may not matter, and their partitions where it may."""
    data, params = arguments(name)
    if not FEATURES[name].depends_on_row_order:
        order = np.random.default_rng(1).permutation(N_ROWS)
        data = {field: rows[order] for field, rows in data.items()}
    [parts] = deal(data, UNEVEN, 1)
    assert_same(fit_on_ranks([parts[::-1]], **params), name)


@pytest.mark.parametrize(
    "hold", [lambda X: np.asfortranarray(X, np.float64), scipy.sparse.csr_array], ids=["F", "CSR"]
)
def test_containers(name, hold):
    data, params = arguments(name)
    assert_same(fit({**data, "X": hold(data["X"])}, **params), name)


@pytest.mark.gpu
def test_cuda(name):
    import cupy

    data, params = arguments(name)
    booster = fit({field: cupy.asarray(rows) for field, rows in data.items()}, "cuda", **params)
    assert_same(booster, name)
    predicted = booster.predict(cupy.asarray(data["X"]))
    assert isinstance(predicted, cupy.ndarray)
    np.testing.assert_array_equal(
        to_host(predicted), expected(name).predict(data["X"], device="cpu")
    )


@pytest.mark.gpu
def test_a_gpu_beside_a_cpu_and_an_idle_gpu(name):
    data, params = arguments(name)
    parts = [*deal(data, UNEVEN, 2), []]
    assert_same(fit_on_ranks(parts, ["cuda", "cpu", "cuda"], **params), name)
