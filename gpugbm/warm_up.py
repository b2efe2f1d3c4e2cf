"""Fills the compilers' caches, by running a tiny fit of each kind that has kernels of its own."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from gpugbm.backend import select_device
from gpugbm.estimators import GBMClassifier, GBMRanker, GBMRegressor

_N_ROWS = 1000
_LOSSES = ("absolute_error", "huber", "poisson", "gamma", "tweedie")


def warm_up(request: str) -> Iterator[str]:
    """Yield a description of each step once it is done. A GPU's users also predict on the CPU."""
    for kind in dict.fromkeys([select_device(request, None).kind, "cpu"]):
        for step in _fit_and_predict({"n_estimators": 2, "device": kind}):
            yield f"{kind}: {step}"


def _fit_and_predict(options: dict[str, Any]) -> Iterator[str]:
    rng = np.random.default_rng(0)
    # One column for each kind of storage, and enough that are mostly zero to be stored as entries.
    rare = rng.random((_N_ROWS, 32)) * (rng.random((_N_ROWS, 32)) < 0.02)
    X = np.column_stack([rng.random(_N_ROWS), rng.integers(0, 300, _N_ROWS), rare])
    y, counts = 1 + X[:, 0], rng.integers(1, 4, _N_ROWS)
    labels = (3 * X[:, 0]).astype(int)

    for dtype in (np.float32, np.float64):
        dense = X.astype(dtype)
        for form, rows, categorical in (
            ("numbers", dense, "auto"),
            ("categories", dense, [1]),
            ("sparse numbers", sparse.csr_array(dense), "auto"),
        ):
            model = GBMRegressor(categorical_features=categorical, **options)
            for weight in (None, counts):
                model.fit(rows, y, sample_weight=weight, eval_set=[(rows, y)])
            for some in (rows, rows[:1]):
                model.predict(some)
                model.apply(some)
                model.predict_contributions(some)
            yield f"{form} as {dtype.__name__}"

    for target in (labels, labels > 0):
        classifier = GBMClassifier(
            subsample=0.5, colsample_bytree=0.5, min_samples_leaf=5, **options
        )
        classifier.set_params(validation_fraction=0.2).fit(X, target).predict_proba(X)
    yield "classes, sampling, leaf sizes and held-out rows"
    # Each category has one row for each class, so the weights are found to be counts.
    category, label = np.divmod(np.arange(_N_ROWS), 2)
    grouped = GBMClassifier(categorical_features=[0], **options)
    grouped.fit(category[:, None], label, sample_weight=counts)
    yield "counts as weights"
    for objective in (*_LOSSES, lambda y, raw: (raw - y, np.ones_like(y))):
        GBMRegressor(objective=objective, **options).fit(X, y).predict(X)
    GBMRegressor(objective="aft", **options).fit(X, np.column_stack([y, y]))
    GBMRanker(**options).fit(X, labels, qid=np.arange(_N_ROWS) // 10)
    yield "the other objectives"
