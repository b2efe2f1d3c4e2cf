"""scikit-learn's inspection tools, on frames with categories."""

import numpy as np
import pytest
from sklearn.inspection import PartialDependenceDisplay, partial_dependence, permutation_importance

from gpugbm import GBMRegressor

pd = pytest.importorskip("pandas")

LABELS = ["Bern", "Oslo", "Rome"]
DTYPES = {
    "category": "category",
    "str": "str",
    "object": object,
    "ordered": pd.CategoricalDtype(LABELS[::-1], ordered=True),
}


@pytest.fixture(scope="module")
def fitted():
    """Rome adds 1 to the target in each column of labels, as does the month 7. `noise` adds 0."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({name: rng.choice([*LABELS, None], 600) for name in DTYPES}).astype(DTYPES)
    X = X.assign(month=rng.choice([1, 7, 12], len(X)), noise=rng.random(len(X)))
    y = X[list(DTYPES)].eq("Rome").sum(axis=1) + (X["month"] == 7)
    model = GBMRegressor(learning_rate=0.3, categorical_features=[*DTYPES, "month"], device="cpu")
    return model.fit(X, y), X, y


@pytest.mark.parametrize("name", [*DTYPES, "month"])
def test_partial_dependence_finds_each_categorys_effect(fitted, name):
    model, X, _ = fitted
    rows = X.dropna(subset=[name]).astype({"month": float})
    found = partial_dependence(model, rows, [name], categorical_features=[name])
    [grid], [average] = found["grid_values"], found["average"]
    effects = [value in ("Rome", 7) for value in grid]
    assert sorted(effects) == [False, False, True]
    np.testing.assert_allclose(average - average.min(), effects, atol=0.05)


def test_the_display_has_the_labels(fitted):
    pytest.importorskip("matplotlib").use("agg")
    model, X, _ = fitted
    display = PartialDependenceDisplay.from_estimator(
        model, X.dropna(), ["str", ("category", "ordered")], categorical_features=list(DTYPES)
    )
    assert [label.get_text() for label in display.axes_[0, 0].get_xticklabels()] == LABELS
    pytest.importorskip("matplotlib.pyplot").close(display.figure_)


def test_permutation_importance_is_the_same_for_pandas_and_polars(fitted):
    model, X, y = fitted
    found, of_polars = (
        permutation_importance(model, rows, y, n_repeats=2, random_state=0).importances_mean
        for rows in (X, pytest.importorskip("polars").from_pandas(X))
    )
    # A shuffle costs twice the column's share of the variance, which is about a fifth.
    np.testing.assert_allclose(found, [0.4] * 5 + [0], atol=0.12)
    np.testing.assert_array_equal(of_polars, found)
