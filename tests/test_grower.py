import contextlib
import gc

import numpy as np
import pytest
import scipy.sparse

from gpugbm import GBMRegressor
from gpugbm.model.tree import LEAF
from gpugbm.training.tree_grower import TreeGrower
from gpugbm_kernels.collector import collector_pause
from gpugbm_kernels.cpu import CpuDevice
from tests.reference import ReferenceGrower
from tests.training import awkward_columns, deal, few_valued_columns, fit, fit_on_ranks, signal_of

SETTINGS = {
    "plain": {},
    "stump": {"max_depth": 1},
    "two bins": {"max_bin": 2},
    "no limit": {"max_depth": None, "min_child_weight": 40},
    "min_child_weight": {"min_child_weight": 90},
    "min_samples_leaf": {"min_samples_leaf": 37},
    "min_samples_leaf, best first": {
        "min_samples_leaf": 9,
        "max_leaves": 14,
        "grow_policy": "lossguide",
    },
    "fine bins": {"max_bin": 400, "max_depth": 2},
    "fine bins, few rows": {"max_bin": 16384, "max_depth": 2, "min_samples_leaf": 70},
    "min_split_loss": {"min_split_loss": 20_000},
    "no lambda": {"reg_lambda": 0},
    "alpha": {"reg_lambda": 30, "reg_alpha": 2000},
    "max_delta_step": {"max_delta_step": 150, "max_depth": 3},
    "max_leaves": {"max_leaves": 11, "max_depth": None},
    "best first": {"max_leaves": 23, "max_depth": None, "grow_policy": "lossguide"},
    "best first, long": {"max_leaves": 90, "max_depth": None, "grow_policy": "lossguide"},
    "best first, shallow": {"max_leaves": 12, "grow_policy": "lossguide"},
    "monotone": {"monotone_constraints": [1, 1, 0, -1, -1, 0, 0]},
    "interactions": {"interaction_constraints": [[0, 2], [1, 2, 4]]},
}


def whole_derivatives(rng, n_rows):
    X = awkward_columns(rng, n_rows)
    return X, np.rint(-200 * signal_of(X, rng)).astype(int), rng.integers(1, 4, n_rows)


def grow_one(X, gradient, hessian, kind, **settings):
    def objective(rows, raw):
        xp = (
            raw.__array_namespace__()
            if isinstance(raw, np.ndarray)
            else pytest.importorskip("cupy")
        )
        return xp.asarray(gradient)[rows.astype(int)], xp.asarray(hessian)[rows.astype(int)]

    data = {"X": X, "y": np.arange(X.shape[0])}
    return fit(
        data, kind, 2, objective=objective, n_estimators=1, learning_rate=1, **settings
    )._model.trees[0]


def assert_equals_reference(tree, reference):
    nodes = reference.grow()
    splits = [node.split if node.children else (0, LEAF, 0, False) for node in nodes]
    gain, feature, threshold, missing_left = zip(*splits, strict=True)
    np.testing.assert_array_equal(tree.feature, feature)
    np.testing.assert_array_equal(tree.threshold, threshold)
    np.testing.assert_array_equal(tree.missing_left, missing_left)
    np.testing.assert_array_equal(tree.count, [len(node.rows) for node in nodes])
    np.testing.assert_array_equal(
        tree.cover, [reference.hessian[node.rows].sum() for node in nodes]
    )
    # The reference works in exact fractions; a gain is the difference of three rounded scores.
    np.testing.assert_allclose(tree.value, [float(node.weight) for node in nodes], rtol=1e-14)
    np.testing.assert_allclose(tree.gain, np.array(gain, float), rtol=1e-9)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_tree_equals_the_reference(device, name):
    X, gradient, hessian = whole_derivatives(np.random.default_rng(len(name)), 500)
    settings = {"max_bin": 12, "max_depth": 4, **SETTINGS[name]}
    tree = grow_one(X, gradient, hessian, device.kind, **settings)
    assert len(tree.feature) >= 3
    assert_equals_reference(tree, ReferenceGrower(X, gradient, hessian, **settings))


@pytest.fixture(params=[1, 0], ids=["own bytes", "shared bytes"])
def either_storage(request, monkeypatch):
    monkeypatch.setattr("gpugbm.data.bin_layout._LEAST_SAVING", request.param)


def assert_sums_are_exact(X, rng, kind):
    """Large values of one sign overflow 32 bits many times over, and a few never fit them."""
    gradient = rng.integers(2**17, 2**18, len(X)) * np.where(X[:, -1], 1, -1)
    X[:4], gradient[:4] = X[0], np.array([3, -1, -1, -1]) * 2**38
    hessian = rng.integers(2**17, 2**18, len(X))
    tree = grow_one(X, gradient, hessian, kind, max_depth=1, reg_lambda=0)
    assert tree.feature[0] == X.shape[1] - 1
    for node, rows in ((1, X[:, -1] == 0), (2, X[:, -1] == 1)):
        assert tree.cover[node] == hessian[rows].sum()
        assert tree.value[node] == -gradient[rows].sum() / hessian[rows].sum()


@pytest.mark.parametrize("n_columns", [1, 4, 5, 13, 28, 33, 70])
def test_sums_are_exact_at_any_width_and_with_outliers(device, either_storage, n_columns):
    rng = np.random.default_rng(n_columns)
    X = rng.integers(0, 2, (3000, n_columns)).astype(np.float32)
    assert_sums_are_exact(X, rng, device.kind)


def test_sums_are_exact_when_one_cell_takes_most_rows(device, either_storage, monkeypatch):
    """On a GPU, one block takes all rows, and spreads each bin over eight cells."""
    rng, n_rows = np.random.default_rng(0), 200_000
    if device.kind == "cuda":
        monkeypatch.setattr("gpugbm_kernels.cuda.launch_shapes.SHAPES.histogram_min_rows", n_rows)
    X = (rng.random((n_rows, 4)) < [0.95, 0.05, 0.95, 0.1]).astype(np.float32)
    assert_sums_are_exact(X, rng, device.kind)


@pytest.mark.parametrize(("n_columns", "spread"), [(3, 8), (40, 16), (9, 34)])
def test_weights_of_any_spread_are_summed_exactly(device, either_storage, n_columns, spread):
    """A GPU sums these in two or three digits. The heaviest rows are outliers even so."""
    rng, n_rows = np.random.default_rng(spread), 1500
    X = few_valued_columns(rng, n_rows, n_columns)
    weight = 2.0 ** rng.uniform(-spread, 0, n_rows) * np.where(np.arange(n_rows) < 5, 2.0**19, 1)
    data = {"X": X, "y": X[:, 0] + rng.normal(size=n_rows), "sample_weight": weight}
    params = {"n_estimators": 1, "max_depth": 3, "min_child_weight": 0}
    assert fit(data, device.kind, 2, **params).fingerprint == fit(data, **params).fingerprint


@pytest.mark.parametrize("seed", range(4))
def test_best_first_growth_breaks_ties_alike_in_any_batches(device, monkeypatch, seed):
    """The target is a sum of bits with repeated weights, so many nodes have the same gain."""
    rng = np.random.default_rng(seed)
    X = np.arange(256)[:, None] >> np.arange(8) & 1
    y = X @ rng.integers(1, 4, 8) + 8 * X[:, 0] * (X[:, 1] ^ X[:, 2])
    params = {"max_depth": None, "max_leaves": int(rng.integers(40, 200)), "reg_lambda": 0}
    data, params = {"X": X, "y": y}, {"n_estimators": 1, "grow_policy": "lossguide", **params}
    expected = fit(data, **params).fingerprint
    monkeypatch.setattr("gpugbm.training.capacity._LONE_CPU_LEAVES_PER_BUILD", 1)
    for name in ("_BEST_FIRST_BUILDS", "_LONE_CPU_BEST_FIRST_BUILDS"):
        monkeypatch.setattr(f"gpugbm.training.capacity.{name}", 7 + 20 * seed)
    assert fit(data, device.kind, **params).fingerprint == expected


@pytest.mark.parametrize("policy", ["depthwise", "lossguide"])
@pytest.mark.parametrize("n_slots", [1, 3])
def test_a_small_histogram_pool_changes_nothing(device, monkeypatch, policy, n_slots):
    rng = np.random.default_rng(0)
    X = awkward_columns(rng, 2000)
    data = {"X": X, "y": signal_of(X, rng)}
    params = {
        "n_estimators": 3,
        "max_depth": 7,
        "max_leaves": 50,
        "grow_policy": policy,
        "max_bin": 8,
    }
    expected = fit(data, **params).fingerprint
    for name in ("_KEPT_BYTES", "_BATCH_BYTES", "_CACHED_BATCH_BYTES"):
        monkeypatch.setattr(f"gpugbm.training.capacity.{name}", n_slots * 50 * 16)
    assert fit(data, device.kind, **params).fingerprint == expected
    assert fit_on_ranks(deal(data, [700, 1300], 2), **params).fingerprint == expected


def test_a_large_best_first_tree_takes_few_steps(monkeypatch):
    """A step goes over the queue of all splits, so small batches would take quadratic time."""
    steps, more_steps = [], TreeGrower._more_steps
    monkeypatch.setattr("gpugbm.training.tree_grower._STEPS_PER_POLL", {"cpu": 1})
    monkeypatch.setattr(TreeGrower, "_replay", lambda self, queue_work: queue_work())
    monkeypatch.setattr(TreeGrower, "_more_steps", lambda self: steps.append(more_steps(self)))
    X = np.random.default_rng(0).normal(size=(20_000, 3))
    params = {"max_depth": None, "max_leaves": 4096, "grow_policy": "lossguide", "reg_lambda": 0}
    [tree] = fit({"X": X, "y": np.sin(3 * X).sum(axis=1)}, n_estimators=1, **params)._model.trees
    assert (tree.feature == LEAF).sum() == 4096
    assert 0 < len(steps) < 200


@pytest.mark.parametrize(("n_rows", "n_helpers"), [(2000, 3), (75_000, 5)])
def test_small_data_wakes_few_of_many_threads(monkeypatch, n_rows, n_helpers):
    started, start = [], CpuDevice.start
    monkeypatch.setattr(CpuDevice, "start", lambda *given: started.append(1) or start(*given))
    X, counts = np.random.default_rng(0).random((n_rows, 8)), []
    model = GBMRegressor(n_estimators=2, max_depth=2, device="cpu", n_jobs=64)
    model.set_params(callbacks=[lambda _: counts.append(len(started))]).fit(X, X[:, 0])
    assert counts[1] - counts[0] == n_helpers


def test_entries_give_the_trees_of_byte_columns(device, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 60)) * (rng.random((3000, 60)) < 0.02)
    X[rng.random(X.shape) < 0.003] = np.nan
    y = np.nan_to_num(X, nan=1) @ rng.normal(size=60)
    for features in (X, np.column_stack([y + rng.normal(size=3000), X])):
        with monkeypatch.context() as patch:
            patch.setattr("gpugbm.data.bin_layout._ENTRY_COST", 10**6)
            expected = fit({"X": features, "y": y}, n_estimators=2).fingerprint
        for held in (features, scipy.sparse.csr_array(features)):
            assert fit({"X": held, "y": y}, device.kind, 2, n_estimators=2).fingerprint == expected


@pytest.mark.parametrize("most_own_bins", [0, 1 << 16], ids=["by bins", "by rows"])
def test_threads_may_share_out_entries_either_way(monkeypatch, most_own_bins):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 40)) * (rng.random((20_000, 40)) < 0.02)
    X[:, 0] = rng.normal(size=20_000)
    data = {"X": X, "y": X @ rng.normal(size=40)}
    with monkeypatch.context() as patch:
        patch.setattr("gpugbm.data.bin_layout._ENTRY_COST", 10**6)
        expected = fit(data, n_estimators=2).fingerprint
    monkeypatch.setattr("gpugbm_kernels.cpu.entries._MAX_LOCAL_ENTRY_BINS", most_own_bins)
    assert fit(data, "cpu", 3, n_estimators=2).fingerprint == expected


@pytest.mark.parametrize("share", [0.02, 0.3, 0.9])
@pytest.mark.parametrize("n_columns", [3, 30, 70])
def test_columns_that_are_not_drawn_need_no_sums(monkeypatch, either_storage, n_columns, share):
    rng, n_rows = np.random.default_rng(n_columns), 20_000
    rare = rng.normal(size=(n_rows, 40)) * (rng.random((n_rows, 40)) < 0.005)
    X = np.column_stack(
        [rng.integers(0, 40, (n_rows, n_columns)), few_valued_columns(rng, n_rows, n_columns), rare]
    )
    y = np.nan_to_num(X) @ rng.normal(size=X.shape[1]) + 50 * rng.standard_cauchy(n_rows)
    params = {"n_estimators": 8, "colsample_bytree": share, "subsample": 0.8, "max_depth": 4}
    data, params["categorical_features"] = {"X": X, "y": y}, range(0, n_columns, 2)
    with monkeypatch.context() as patch:
        patch.setattr("gpugbm_kernels.cpu.column_sample.activate_tree_sample", lambda *given: None)
        expected = fit(data, **params).fingerprint
    assert fit(data, "cpu", 3, **params).fingerprint == expected
    assert fit_on_ranks(deal(data, [7000, 13_000], 2), **params).fingerprint == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("n_columns", "share"), [(8, 0.02), (8, 0.9), (70, 0.3)])
def test_a_gpu_leaves_out_idle_rows_and_columns_that_are_not_drawn(
    either_storage, n_columns, share
):
    rng, n_rows = np.random.default_rng(n_columns), 700
    wide = rng.integers(0, 300, n_rows)  # so many categories are stored as entries
    dense, few = (
        rng.integers(0, 30, (n_rows, n_columns)),
        few_valued_columns(rng, n_rows, n_columns),
    )
    X = np.column_stack([wide, dense, few])
    data = {"X": X, "y": np.nan_to_num(X[:, 1:]) @ rng.normal(size=2 * n_columns) + 20 * (wide % 2)}
    params = {"n_estimators": 2, "max_depth": 3, "colsample_bytree": share, "subsample": 0.6}
    params |= {"categorical_features": [0, 1, 4], "validation_fraction": 0.2}
    ranks = deal(data, [450, 250], 2)
    assert (
        fit_on_ranks(ranks, ["cuda", "cpu"], **params).fingerprint
        == fit(data, **params).fingerprint
    )


def test_categories_are_used_up_at_the_same_split_everywhere(device):
    rng, n_rows = np.random.default_rng(0), 4000
    codes = rng.zipf(1.3, n_rows) % 300
    X = np.column_stack([codes, rng.integers(0, 200, n_rows), rng.integers(0, 3, n_rows)])
    data = {"X": X.astype(float), "y": np.sin(codes) + rng.normal(size=n_rows)}
    params = {"n_estimators": 8, "max_depth": 3, "learning_rate": 0.8}
    params["categorical_features"] = [0, 1]
    expected = fit(data, **params)
    assert expected._model.trees[0].categories
    assert not expected._model.trees[-1].categories
    assert fit(data, device.kind, 3, **params).fingerprint == expected.fingerprint
    assert fit_on_ranks(deal(data, [700, 3300], 2), **params).fingerprint == expected.fingerprint


@pytest.mark.parametrize("seed", range(12))
def test_laws_of_a_tree(seed):
    rng = np.random.default_rng(seed)
    X = awkward_columns(rng, int(rng.integers(2, 6000)))
    params = {
        "max_depth": [1, 3, 9, None][rng.integers(4)],
        "max_leaves": [2, 30, None][rng.integers(3)],
        "grow_policy": str(rng.choice(["depthwise", "lossguide"])),
        "min_child_weight": rng.choice([0, 1, 20]),
        "max_bin": rng.integers(2, 257),
        "categorical_features": [2],
    }
    booster = fit({"X": X, "y": signal_of(X, rng)}, "cpu", 2, n_estimators=3, **params)
    for tree, leaves in zip(booster._model.trees, booster.apply(X).T, strict=True):
        is_leaf = tree.feature == LEAF
        left = tree.left[~is_leaf]
        assert tree.count[0] == len(X)
        assert is_leaf.sum() <= (params["max_leaves"] or len(X))
        np.testing.assert_array_equal(
            np.bincount(leaves, minlength=len(is_leaf)), tree.count * is_leaf
        )
        np.testing.assert_array_equal(tree.cover, tree.count)
        np.testing.assert_array_equal(tree.count[left] + tree.count[left + 1], tree.count[~is_leaf])
        assert (tree.cover[1:] >= max(params["min_child_weight"], 1)).all()
        assert (tree.gain[~is_leaf] > 0).all()


def exact_levels(weights):
    """One column decides the target, with a level near the mean. The others can only fit noise."""
    rng, n_rows = np.random.default_rng(0), 3000
    X = np.column_stack([np.arange(n_rows) % 3, rng.normal(size=(n_rows, 2))])
    X = np.column_stack([X, rng.integers(0, 12, n_rows)])
    weight = {
        "even": rng.uniform(1, 2, n_rows),
        "wide": rng.lognormal(size=n_rows),
        "by a column": np.where(X[:, 1] > 0, 0.3, 0.7),
    }[weights]
    return X, X[:, 0].astype(int), weight


@pytest.mark.parametrize("weights", ["wide", "by a column"])
@pytest.mark.parametrize(
    ("params", "levels"),
    [
        ({}, [0.1, 0.1, 7.3]),
        ({"categorical_features": [0, 3]}, [-1, 0, 1]),
        ({"reg_lambda": 1e-9, "grow_policy": "lossguide", "max_leaves": 20}, [-1, 0, 1]),
        ({"objective": "poisson"}, [0, 2, 5]),
        ({"objective": "gamma"}, [1, 2, 5]),
        ({"task": "classification", "objective": "log_loss", "class_weight": {1: 3.3}}, [0, 0, 1]),
    ],
)
def test_no_split_fits_the_rounding_of_weighted_rows(device, weights, params, levels):
    X, level, weight = exact_levels(weights)
    data = {"X": X, "y": np.array(levels)[level], "sample_weight": weight}
    params = {"reg_lambda": 0, "min_child_weight": 0, "n_estimators": 4, **params}
    for tree in fit(data, device.kind, **params)._model.trees:
        assert tree.feature[tree.feature != LEAF].tolist() == [0] * (len(set(levels)) - 1)


def test_no_split_fits_rounding_as_the_gradients_vanish():
    """Whole steps take the residuals of the zeros down through all of a float32's range."""
    X, level, weight = exact_levels("even")
    data = {"X": X, "y": 1.0 * (level == 2), "sample_weight": weight}
    booster = fit(data, reg_lambda=0, learning_rate=0.9, n_estimators=50)
    assert {feature for tree in booster._model.trees for feature in tree.feature} == {0, LEAF}


def test_no_split_fits_the_rounding_of_exposures():
    X, level, exposure = exact_levels("wide")
    data = {"X": X, "y": exposure * (1 + level), "base_margin": np.log(exposure)}
    for tree in fit(data, objective="poisson", reg_lambda=0, n_estimators=4)._model.trees:
        assert tree.feature[tree.feature != LEAF].tolist() == [0, 0]


def test_a_small_true_step_is_not_taken_for_rounding(device):
    X, level, weight = exact_levels("even")
    data = {"X": X, "y": (level == 2) + 1e-4 * (X[:, 3] > 5), "sample_weight": weight}
    [tree] = fit(data, device.kind, reg_lambda=0, n_estimators=1)._model.trees
    assert tree.feature[tree.feature != LEAF].tolist() == [0, 3, 3]


@pytest.mark.parametrize(
    "params",
    [
        {"max_depth": None, "min_child_weight": 25},
        {"max_depth": 5},
        {"max_depth": None, "max_leaves": 33},
        {"max_depth": None, "max_leaves": 32, "grow_policy": "lossguide"},
        {"max_depth": 9, "max_leaves": 300, "grow_policy": "lossguide", "min_child_weight": 25},
        {"max_depth": 5, "objective": "absolute_error"},
    ],
)
def test_tables_that_a_tree_outgrows_change_nothing(device, monkeypatch, params):
    rng = np.random.default_rng(0)
    X = awkward_columns(rng, 1500)
    data = {"X": X, "y": signal_of(X, rng)}
    params = {"n_estimators": 3, "max_bin": 16, "categorical_features": [2], **params}
    expected = fit(data, **params)
    assert min(len(tree.feature) for tree in expected._model.trees) > 32
    monkeypatch.setattr("gpugbm.training.capacity._FIRST_LEAVES", 8)
    monkeypatch.setattr("gpugbm.training.capacity._FIRST_BYTES", 0)
    assert fit(data, device.kind, **params).fingerprint == expected.fingerprint
    assert fit_on_ranks(deal(data, [500, 1000], 2), **params).fingerprint == expected.fingerprint


def test_a_positive_hessian_never_rounds_to_zero(device):
    X = np.repeat([[0.0], [1.0]], [999, 1], axis=0)
    hessian = np.where(X[:, 0], 1e-60, 1.0)
    tree = grow_one(X, 1 - 2 * X[:, 0], hessian, device.kind, min_child_weight=0)
    assert tree.count.tolist() == [1000, 999, 1]
    assert tree.cover[2] > 0


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e60])
def test_gradients_that_are_not_finite_are_an_error(device, bad):
    gradient = np.array([1.0, bad, -1.0])
    with pytest.raises(ValueError, match="1 gradients or hessians are NaN, or too large"):
        grow_one(np.eye(3), gradient, np.ones(3), device.kind)


@pytest.mark.gpu
def test_no_garbage_is_collected_while_a_graph_is_recorded():
    """It may hold device arrays, and RMM would free those on the stream that is being captured."""
    import cupy as cp

    recording, thresholds = [], gc.get_threshold()

    def watch(phase, info):
        stream = cp.cuda.get_current_stream()
        recording.append(bool(stream.ptr) and stream.is_capturing())

    data = {"X": np.eye(3), "y": np.arange(3)}
    fit(data, "cuda", n_estimators=1)
    gc.callbacks.append(watch)
    gc.set_threshold(10)
    try:
        fit(data, "cuda", n_estimators=2)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(watch)
    assert recording and not any(recording)
    assert gc.isenabled()


def test_the_collector_stays_off_until_the_last_of_two_overlapping_pauses_ends():
    first = contextlib.ExitStack()
    first.enter_context(collector_pause)
    with collector_pause:
        first.close()
        assert not gc.isenabled()
    assert gc.isenabled()
