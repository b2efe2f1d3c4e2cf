"""Random data, parameters and layouts. GPUGBM_FUZZ_SEEDS=5000 runs more seeds than usual."""

import os

import numpy as np
import pytest
import scipy.sparse

from gpugbm import Huber, Quantile, Tweedie
from gpugbm.data.partition import Partition
from gpugbm.model.tree import LEAF
from tests.matrix import OBJECTIVES, TARGETS, TASKS
from tests.reference import ReferenceGrower
from tests.test_grower import assert_equals_reference, grow_one
from tests.training import fit, fit_on_ranks

N_SEEDS = int(os.environ.get("GPUGBM_FUZZ_SEEDS", 60))

COLUMNS = [
    lambda rng, n: rng.normal(size=n),
    lambda rng, n: rng.normal(size=n).astype(np.float32),
    lambda rng, n: rng.lognormal(sigma=20, size=n),
    lambda rng, n: rng.integers(-2, 3, n),
    lambda rng, n: rng.integers(0, rng.choice([255, 256, 257]), n),
    lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.1),
    lambda rng, n: np.sort(rng.zipf(1.5, n)),
    lambda rng, n: rng.choice([-np.inf, -0.0, 0.0, 5e-324, 1e-40, 1.5, np.inf], n),
    lambda rng, n: np.full(n, rng.choice([0.0, 7.0, np.nan])),
]
HOLDERS = [
    np.array,
    np.asfortranarray,
    scipy.sparse.csr_array,
    scipy.sparse.csc_array,
    lambda X: X.astype(np.float32) if np.array_equal(X.astype(np.float32), X, True) else X,
]


def concave_in_places(y, raw):
    """Its hessians are positive, zero and negative."""
    return raw - y, 1.0 * (y > -1) + 1.0 * (y > 1) - 0.5 * (y < -2)


LOSSES = [
    ("number", "squared_error"),
    ("number", "absolute_error"),
    ("number", Quantile(0.03)),
    ("number", Huber(0.3)),
    ("number", concave_in_places),
    ("two numbers", "squared_error"),
    ("two numbers", Quantile(0.9)),
    ("amount", "poisson"),
    ("amount", Tweedie(1.2)),
    ("positive", "gamma"),
    *((target, OBJECTIVES[task]) for target, task in TASKS.items()),
]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def with_gaps(rng, column):
    return np.where(rng.random(len(column)) < pick(rng, 0, 0, 0.02, 0.6), np.nan, column)


def draw_numbers(rng, n_rows, n_columns):
    columns = [with_gaps(rng, pick(rng, *COLUMNS)(rng, n_rows)) for _ in range(n_columns)]
    return np.column_stack(columns).astype(np.float64)


def draw_signal(rng, X):
    effects = np.cos(np.nan_to_num(X).clip(-300, 300))
    return effects @ rng.normal(size=X.shape[1]) + rng.normal(size=len(X))


def draw_tree_params(rng, n_columns, categorical=()):
    directions = [0 if at in categorical else pick(rng, -1, 0, 1) for at in range(n_columns)]
    groups = [rng.integers(n_columns, size=3).tolist() for _ in range(pick(rng, 2, 70))]
    return {
        "max_depth": pick(rng, 1, 2, 3, 5, 8, 17, None),
        "max_leaves": pick(rng, None, None, 2, 3, 9, 70),
        "grow_policy": pick(rng, "depthwise", "lossguide"),
        "max_bin": pick(rng, 2, 3, 5, 17, 255, 256, 257, 5000),
        "min_child_weight": pick(rng, 0, 0, 1, 6),
        "min_samples_leaf": pick(rng, None, None, 2, 7),
        "min_split_loss": pick(rng, 0, 0, 0.5),
        "reg_lambda": pick(rng, 0, 1, 40),
        "reg_alpha": pick(rng, 0, 0, 0.75),
        "max_delta_step": pick(rng, None, None, 0.5, 1e4),
        "monotone_constraints": pick(rng, None, None, directions),
        "interaction_constraints": pick(rng, None, None, groups),
    }


def draw_fit(rng, n_rows):
    """The fields of a `Partition`, and parameters."""
    X, categorical = draw_numbers(rng, n_rows, pick(rng, 1, 2, 4, 9, 35)), []
    for _ in range(pick(rng, 0, 0, 1, 2)):
        codes = rng.permutation(n_rows) % pick(rng, 1, 2, 12, 255, 256, 257)
        categorical.append(X.shape[1])
        X = np.column_stack([X, with_gaps(rng, codes)])
    if rng.random() < 0.25:
        X = np.column_stack([X, draw_numbers(rng, n_rows, 40) * (rng.random((n_rows, 40)) < 0.02)])
    signal = draw_signal(rng, X) * pick(rng, 1, 1, 1, 1, 1, 1, 0)
    target, objective = pick(rng, *LOSSES)
    data = {"X": X, "y": TARGETS[target](signal)}
    if TASKS.get(target) == "classification":
        if n_rows < 2:
            return draw_fit(rng, n_rows)
        data["y"][:2] = 0, 1
    elif rng.random() < 0.2:
        data["base_margin"] = rng.normal(size=data["y"].shape)
    if target == "relevance":
        data["qid"] = np.arange(n_rows) // pick(rng, 1, 5, 60)
    elif rng.random() < 0.5:
        present = (rng.random(n_rows) < 0.9) | (np.arange(n_rows) < 2)
        data["sample_weight"] = rng.lognormal(sigma=pick(rng, 0, 1, 8), size=n_rows) * present
    sampling = ("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode")
    return data, {
        "task": TASKS.get(target, "regression"),
        "objective": objective,
        "n_estimators": 3,
        "learning_rate": pick(rng, 0.1, 1),
        "random_state": int(rng.integers(2**63)),
        "categorical_features": categorical,
        **{name: pick(rng, 1, 1, 1, 0.7, 0.05) for name in sampling},
        **draw_tree_params(rng, X.shape[1], categorical),
    }


def draw_layout(rng, data, holders):
    """Partitions of any size and container, on any of a few ranks."""
    n_rows, parts_by_rank = len(data["y"]), [[] for _ in range(rng.integers(1, 5))]
    ends = [*np.sort(rng.integers(0, n_rows + 1, rng.integers(5))), n_rows]
    for index, rows in enumerate(map(slice, [0, *ends], ends)):
        fields = {name: values[rows] for name, values in data.items()}
        fields["X"] = pick(rng, *holders)(fields["X"])
        pick(rng, *parts_by_rank).append(Partition(**fields, index=index))
    return parts_by_rank


def check_a_layout(rng, monkeypatch, n_rows, kinds, holders=HOLDERS):
    with np.errstate(over="ignore", invalid="ignore"):
        data, params = draw_fit(rng, n_rows)
        layout = draw_layout(rng, data, holders)
    expected = fit(data, **params)
    X = data["X"][data.get("sample_weight", np.ones(n_rows)) > 0]
    for tree, leaves in zip(
        expected._model.trees, expected.apply(X, device="cpu").reshape(len(X), -1).T, strict=True
    ):
        assert np.isfinite(tree.value).all()
        counts = np.bincount(leaves, minlength=len(tree.count))
        np.testing.assert_array_equal(counts, tree.count * (tree.feature == LEAF))
        assert tree.count[1:].min(initial=10) >= (params["min_samples_leaf"] or 1)

    for name in (
        "training.capacity._KEPT_BYTES",
        "training.capacity._BATCH_BYTES",
        "data.cuts._MOST_BATCH_BYTES",
    ):
        if rng.random() < 0.3:
            monkeypatch.setattr(f"gpugbm.{name}", pick(rng, 1 << 12, 1 << 17))
    devices = [kinds[0], *(pick(rng, *kinds) for _ in layout[1:])]
    booster = fit_on_ranks(layout, devices, pick(rng, 1, 2, 3), **params)
    assert booster.fingerprint == expected.fingerprint
    for tree, twin in zip(booster._model.trees, expected._model.trees, strict=True):
        for field in ("gain", "count", "cover"):
            np.testing.assert_array_equal(getattr(tree, field), getattr(twin, field))


@pytest.mark.parametrize("seed", range(N_SEEDS))
def test_any_layout_gives_the_same_model(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    check_a_layout(rng, monkeypatch, pick(rng, 1, 2, 5, 40, 40, 600, 600, 2100, 9000), ["cpu"])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(N_SEEDS // 10))
def test_gpus_give_the_same_model(monkeypatch, seed):
    import cupy as cp

    rng = np.random.default_rng([seed, 1])
    holders = [*HOLDERS, cp.asarray, lambda X: cp.asarray(X[::-1])[::-1]]
    check_a_layout(rng, monkeypatch, pick(rng, 1, 5, 40, 300, 300), ["cuda", "cpu"], holders)


@pytest.mark.parametrize("seed", range(N_SEEDS // 3))
def test_any_tree_equals_the_reference(seed):
    rng = np.random.default_rng([seed, 2])
    X = draw_numbers(rng, pick(rng, 1, 2, 12, 90), pick(rng, 1, 3, 5))
    # Large and irregular, so that different splits do not tie in exact fractions only.
    gradient, hessian = np.rint(2000 * draw_signal(rng, X)).astype(int), rng.integers(1, 4, len(X))
    params = draw_tree_params(rng, X.shape[1]) | {
        "max_bin": pick(rng, 2, 5, 11),
        "max_delta_step": pick(rng, None, 1500),
    }
    tree = grow_one(X, gradient, hessian, "cpu", **params)
    assert_equals_reference(tree, ReferenceGrower(X, gradient, hessian, **params))
