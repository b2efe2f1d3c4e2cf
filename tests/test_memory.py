import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.sparse

from gpugbm import GBMClassifier, GBMRegressor
from gpugbm.collective import SingleRank
from gpugbm.data.partition import Partition
from gpugbm.job import Job
from gpugbm.params import Params
from gpugbm.training import prepare
from gpugbm.training.capacity import plan_capacity
from gpugbm.training.train import train
from gpugbm_kernels.cpu import CpuDevice


def peak_of(fit):
    fit()  # compiles
    tracemalloc.start()
    try:
        fit()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_a_fit_stays_within_its_bytes_for_each_cell_and_row(dtype):
    rng = np.random.default_rng(0)
    X, y = (100 * rng.normal(size=(400_000, 40))).astype(dtype), rng.normal(size=400_000)
    model = GBMRegressor(n_estimators=2, max_depth=4, device="cpu", n_jobs=1)
    assert peak_of(lambda: model.fit(X, y)) < 2.5 * X.size + 64 * len(X)


def test_the_estimate_is_close(monkeypatch):
    rng, estimates = np.random.default_rng(0), []
    X, y = rng.normal(size=(300_000, 30)).astype(np.float32), rng.integers(0, 3, 300_000)
    monkeypatch.setattr(prepare, "check_memory", lambda needs, _: estimates.append(needs))
    peak = peak_of(lambda: GBMClassifier(n_estimators=1, device="cpu", n_jobs=1).fit(X, y))
    assert 0.85 * peak < sum(estimates[-1].values()) < 1.05 * peak


def test_the_estimate_counts_each_shards_segments(monkeypatch):
    X, estimates = np.random.default_rng(0).normal(size=(100_000, 1)), []
    monkeypatch.setattr(prepare, "check_memory", lambda needs, _: estimates.append(needs))
    monkeypatch.setattr(CpuDevice, "count_slices_and_chunks", lambda *_: (64, 1))
    model = GBMRegressor(n_estimators=1, max_depth=16, min_child_weight=1000, max_bin=4)
    peak = peak_of(lambda: model.set_params(device="cpu", n_jobs=1).fit(X, X[:, 0]))
    assert 0.85 * peak < sum(estimates[-1].values()) < 1.05 * peak


def many_categories(n_rows):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.arange(n_rows) % 16_000, rng.random(n_rows)]).astype(np.float32)
    return X, X[:, 1] + rng.normal(size=n_rows) / 100


@pytest.mark.parametrize(
    "limits",
    [
        {"max_depth": None},
        {"max_depth": 16},
        {"max_depth": None, "max_leaves": 50_000, "grow_policy": "lossguide"},
    ],
)
def test_memory_follows_the_tree_and_not_its_limits(monkeypatch, limits):
    (X, y), estimates = many_categories(100_000), []
    monkeypatch.setattr(prepare, "check_memory", lambda needs, _: estimates.append(needs))
    model = GBMRegressor(n_estimators=1, min_child_weight=2000, categorical_features=[0], **limits)
    peak = peak_of(lambda: model.set_params(device="cpu", n_jobs=1).fit(X, y))
    assert 30 < len(model.booster_._model.trees[0].feature) < 100
    assert 0.85 * peak < sum(estimates[-1].values()) < 1.05 * peak < 250e6


def test_larger_tables_are_checked_before_they_are_allocated(monkeypatch):
    X, y = many_categories(32_000)
    monkeypatch.setattr(CpuDevice, "memory_if_short", lambda _, need: 1e8 if need > 1e8 else None)
    model = GBMRegressor(n_estimators=1, max_depth=None, categorical_features=[0], device="cpu")
    model.set_params(reg_lambda=0, min_child_weight=500).fit(X, y)
    with pytest.raises(MemoryError, match=r"100 MB are free.*histograms \(lower max_bin"):
        model.set_params(min_child_weight=20).fit(X, y)


def test_sparse_memory_follows_the_entries():
    X = scipy.sparse.random_array((20_000, 20_000), density=0.001, format="csr", rng=0)
    y = X[:, :2000].sum(axis=1)
    model = GBMRegressor(n_estimators=1, max_depth=3, device="cpu")
    assert peak_of(lambda: model.fit(X, y)) < 0.15 * 20_000**2
    assert model.booster_._model.trees[0].count[0] == 20_000


def test_histograms_are_bounded_at_any_depth_and_width():
    binning = type("Binning", (), {"n_bins": 4719 * 256, "category_set_words": 0})
    for lone_cpu in (True, False):
        device = type("Device", (), {"kind": "cpu" if lone_cpu else "cuda"})
        plan = partial(plan_capacity, Params(max_depth=12), 517_806, binning, device)
        capacity = plan(SingleRank())
        while capacity.can_grow:
            capacity = plan(SingleRank(), capacity)
        assert (capacity.n_builds + capacity.n_kept) * binning.n_bins * 16 < 0.81e9


def test_a_fit_that_cannot_fit_is_refused_with_need_supply_and_remedy():
    X = np.random.default_rng(0).normal(size=(100_000, 2))
    device = CpuDevice(1)
    device.memory_limit = 1
    with pytest.raises(MemoryError, match=r"needs at least 4 MB .* 0 MB are free.*add workers"):
        train(Job(Params()), [Partition(X, X[:, 0])], [], device, SingleRank(), None)


def test_far_too_many_classes_for_the_rows_are_refused_at_once(device):
    X, y = np.zeros((6_000_000, 1), np.float32), np.arange(6_000_000) % 60_000
    with pytest.raises(MemoryError, match="fewer rows or classes"):
        GBMClassifier(device=device.kind).fit(X, y)


@pytest.mark.gpu
def test_a_gpu_trains_on_more_floats_than_it_could_hold(monkeypatch):
    import cupy

    # The fixed buffers shrink with the test: the pool may have 4.5 MB, and the floats take 5.1.
    monkeypatch.setattr("gpugbm.data.tables.base._STREAMED_CELLS", 1 << 15)
    monkeypatch.setattr("gpugbm.data.cuts._LEAST_BATCH_BYTES", 1)
    X = np.random.default_rng(0).normal(size=(20_000, 64)).astype(np.float32)
    y, params = X[:, -1], {"n_estimators": 2, "max_depth": 2, "max_bin": 16}
    pool = cupy.cuda.MemoryPool()
    pool.set_limit(4_500_000)
    with cupy.cuda.using_allocator(pool.malloc):
        predicted = GBMRegressor(device="cuda", **params).fit(X, y).predict(X)
    assert pool.total_bytes() > 0
    np.testing.assert_array_equal(
        predicted, GBMRegressor(device="cpu", **params).fit(X, y).predict(X)
    )
