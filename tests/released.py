"""The calls whose results release 0.1.0 stored in `samples/0.1.0`. Never edit them: add others.

The data is made by integer arithmetic, so it is the same on every machine.
"""

import numpy as np
import pandas as pd

from gpugbm import (
    EvalSet,
    GBMClassifier,
    GBMRanker,
    GBMRegressor,
    Huber,
    Metric,
    Quantile,
    Tweedie,
)

row = np.arange(240)
X = pd.DataFrame(
    {
        "size": np.where(row % 17 == 0, np.nan, row * 37 % 101 / 4),
        "town": np.array(["Oslo", "Lima", "Zürich", None])[row % 4],
        "shop": pd.Categorical(row * 7 % 12),
        "sold": pd.to_datetime(row * 13 % 97 * 86_400, unit="s", utc=True),
    }
)
y = X["size"].fillna(30).to_numpy() + 9 * (row % 4) + row * 13 % 97 // 8 + row * 5 % 7
labels = np.array(["low", "middle", "high"])[np.digitize(y, [25, 40])]
margin = (row % 5 - 2) / 4
numbers = np.column_stack([row * 37 % 101, row % 4, row * 13 % 97])
SMALL = {"n_estimators": 6, "max_depth": 3, "learning_rate": 0.5, "device": "cpu"}


def lopsided(y, raw):
    weight = 1.0 + 3.0 * (raw < y)
    return weight * (raw - y), weight


def worst_error(y, predicted):
    return abs(y - predicted).max()


def long_ids():
    import pyarrow as pa

    ids = pa.array((10**18 + 1001 * (row % 4) * 4097).tolist()).cast(pa.decimal128(19, 0))
    return pa.table({"id": ids, "size": numbers[:, 0]})


def calls():
    """By name: an estimator, and the arguments of its `fit`."""
    rows = {"X": X, "y": y}
    valid = [(X[:60], y[:60] + 4 * (row[:60] % 3))]
    return {
        "plain": (GBMRegressor(**SMALL), rows),
        "two-targets": (GBMRegressor(**SMALL), {"X": numbers, "y": np.column_stack([y, -y])}),
        "weights": (
            GBMRegressor(**SMALL, objective=Huber(4)),
            {"X": numbers, "y": y, "sample_weight": row % 4},
        ),
        "quantile": (
            GBMRegressor(**SMALL, objective=Quantile(0.9), monotone_constraints={"size": 1}),
            rows,
        ),
        "margin": (GBMRegressor(**SMALL, objective=Tweedie(1.3)), rows | {"base_margin": margin}),
        "stopped-early": (
            GBMRegressor(**SMALL | {"n_estimators": 40}, early_stopping_rounds=3),
            rows | {"eval_set": valid},
        ),
        "functions": (
            GBMRegressor(**SMALL, objective=lopsided, eval_metric=Metric(worst_error)),
            rows | {"eval_set": valid},
        ),
        "default-labels": (GBMRegressor(**SMALL), {"X": pd.DataFrame(numbers), "y": y}),
        "permuted-labels": (
            GBMRegressor(**SMALL),
            {"X": pd.DataFrame(numbers, columns=[1, 0, 2]), "y": y},
        ),
        "long-ids": (GBMRegressor(**SMALL, categorical_features=["id"]), {"X": long_ids(), "y": y}),
        "binary": (GBMClassifier(**SMALL, subsample=0.8), {"X": X, "y": y > 30}),
        "classes": (GBMClassifier(**SMALL), {"X": X, "y": labels}),
        "ranking": (
            GBMRanker(**SMALL),
            {
                "X": X,
                "y": y // 12,
                "qid": row // 20,
                "eval_set": [EvalSet(X[:60], y[:60] // 12, qid=row[:60] // 20)],
            },
        ),
    }


def predictions(booster, name, arguments):
    """Raw scores of a few rows. Integer labels come in the order that training did not have."""
    features, base_margin = arguments["X"], arguments.get("base_margin")
    if name.endswith("-labels"):
        features = features.set_axis([1, 0, 2] if name == "default-labels" else [0, 1, 2], axis=1)
    return booster.predict(features, raw=True, base_margin=base_margin)[:12].tolist()
