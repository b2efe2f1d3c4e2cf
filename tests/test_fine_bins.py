"""Columns of over 256 bins. `test_grower.py` compares their trees with the twin's."""

import numpy as np
import pytest
import scipy.sparse

from gpugbm import Dataset, GBMRegressor
from gpugbm_kernels.bands import plan_bands
from gpugbm_kernels.device import to_host
from gpugbm_kernels.layout import FINE_COLUMN, NONE
from tests.reference import reference_cuts
from tests.test_grower import grow_one
from tests.test_stages import prepared
from tests.training import deal, fit, fit_on_ranks

MOST = 16_384


def amounts(rng, n_rows):
    """Long-tailed, partly missing, with many round values, few-valued, and mostly zero."""
    tail = rng.lognormal(3, 2, (4, n_rows))
    return np.column_stack(
        [
            tail[0],
            np.where(rng.random(n_rows) < 0.2, np.nan, tail[1] - 30),
            np.where(rng.random(n_rows) < 0.5, np.round(tail[2]), tail[2]),
            rng.integers(0, 200, n_rows),
            tail[3] * (rng.random(n_rows) < 0.1),
        ]
    )


def target_of(X, rng):
    return np.sin(np.log1p(abs(np.nan_to_num(X)))).sum(axis=1) + rng.normal(size=len(X)) / 9


@pytest.mark.parametrize("max_bin", [257, 3000])
def test_only_the_columns_that_need_them_take_two_bytes(device, max_bin):
    X = amounts(np.random.default_rng(0), 5000)
    dataset = prepared({"X": X, "y": X[:, 0]}, device, max_bin=max_bin)
    layout, fine = dataset.layout, to_host(dataset.bins.fine)
    for column, values in enumerate(X.T):
        cuts = reference_cuts(values, max_bin)
        np.testing.assert_array_equal(layout.edges_of(column)[1:], cuts)
        if (at := layout.features["fine_column"][column]) != NONE:
            bins = np.where(np.isnan(values), len(cuts) + 1, np.searchsorted(cuts, values, "right"))
            np.testing.assert_array_equal(fine[:, at], bins)
    assert fine.dtype == np.uint16
    assert layout.fine_columns["feature"].tolist() == ([0, 1] if max_bin == 257 else [0, 1, 2])
    assert layout.has_entries.tolist() == [False] * 4 + [max_bin > 257]


def test_bands_hold_whole_columns_where_they_can():
    sizes = np.array([300, 400, 500, 1200, 300])
    columns = np.zeros(5, FINE_COLUMN)
    columns["offset"], columns["size"] = 7 + np.cumsum(sizes) - sizes, sizes
    expected = [(7, 700, 0, 2), (707, 500, 2, 3), (1207, 1000, 3, 4), (2207, 500, 3, 5)]
    assert plan_bands(columns, 1000).tolist() == expected


@pytest.mark.parametrize("more", [{}, {"colsample_bytree": 0.6, "min_samples_leaf": 11}])
def test_fine_columns_give_the_trees_of_entries(device, monkeypatch, more):
    """At this size, a column has more bins than a GPU's band, and two fill a CPU's."""
    rng = np.random.default_rng(1)
    X = amounts(rng, 22_000)
    data = {"X": X, "y": target_of(X, rng), "sample_weight": rng.lognormal(0, 4, len(X))}
    params = {"max_bin": MOST, "n_estimators": 2, "max_depth": 2 if device.kind == "cuda" else 5}
    params |= more
    with monkeypatch.context() as patch:
        patch.setattr("gpugbm.data.bin_layout._LEAST_FINE_SHARE", 2)
        expected = fit(data, **params).fingerprint
    assert fit(data, device.kind, 2, **params).fingerprint == expected
    data["X"] = scipy.sparse.csr_array(X)
    by_rank = deal(data, [500, 0, 21_500], 3)
    assert fit_on_ranks(by_rank, [device.kind, "cpu", "cpu"], **params).fingerprint == expected


def test_sums_are_exact_where_they_overflow_32_bits(device):
    """One bin has most rows, so that its cell wraps around, and a few values never fit a cell."""
    rng, n_rows = np.random.default_rng(2), 30_000
    X = np.where(rng.random((n_rows, 1)) < 0.8, 1, rng.integers(2, 600, (n_rows, 1)))
    gradient = rng.integers(2**17, 2**18, n_rows) * np.where(X[:, 0] == 1, -1, 1)
    X[:4], gradient[:4] = 5, np.array([3, -1, -1, -1]) * 2**38
    hessian = rng.integers(2**17, 2**18, n_rows)
    tree = grow_one(X, gradient, hessian, device.kind, max_bin=1000, max_depth=1, reg_lambda=0)
    for node, rows in ((1, X[:, 0] == 1), (2, X[:, 0] > 1)):
        assert tree.cover[node] == hessian[rows].sum()
        assert tree.value[node] == -gradient[rows].sum() / hessian[rows].sum()


def test_fine_bins_resolve_a_long_tail_as_xgboosts_do():
    xgboost, rng = pytest.importorskip("xgboost"), np.random.default_rng(3)
    X = rng.lognormal(0, 1.5, (60_000, 2))
    y = np.minimum(X[:, 0], 300)
    (X, X_test), (y, y_test) = np.split(X, [40_000]), np.split(y, [40_000])

    def error(model):
        return np.sqrt(np.mean((model.fit(X, y).predict(X_test) - y_test) ** 2))

    shared = {"n_estimators": 25, "learning_rate": 0.4, "max_depth": 5}
    coarse, fine = (error(GBMRegressor(max_bin=n, **shared)) for n in (256, MOST))
    assert fine < coarse / 4
    # Both cut at quantiles, but a few rows of the tail decide the error.
    assert fine < 1.5 * error(xgboost.XGBRegressor(max_bin=MOST, n_jobs=1, **shared))


def test_a_dataset_resumes_a_checkpoint_of_the_raw_rows(tmp_path):
    rng = np.random.default_rng(4)
    X = amounts(rng, 2000)
    y, rounds = target_of(X, rng), []
    model = GBMRegressor(n_estimators=6, max_bin=1000)
    expected = model.fit(X, y).booster_.fingerprint

    def interrupt(event):
        rounds.append(event.round)
        if len(rounds) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.set_params(checkpoint_dir=tmp_path, callbacks=[interrupt]).fit(X, y)
    with Dataset(X, y, max_bin=1000) as data:
        assert model.fit(data).booster_.fingerprint == expected
    assert rounds.count(0) == 1
