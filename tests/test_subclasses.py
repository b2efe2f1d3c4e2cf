"""Users' subclasses, whose `__init__` names only some of an estimator's parameters."""

import numpy as np
import pytest
from sklearn.base import clone

from gpugbm import GBMClassifier, GBMRanker, GBMRegressor

row = np.arange(120)
X = np.column_stack([row * 37 % 101, row % 4])
y = (X[:, 0] + 20 * X[:, 1]) // 60


@pytest.mark.parametrize(
    ("base", "fixed", "arguments"),
    [
        (GBMRegressor, {"objective": "absolute_error"}, {}),
        (GBMClassifier, {"class_weight": "balanced"}, {}),
        (GBMRanker, {"learning_rate": 0.5}, {"qid": row // 20}),
    ],
)
def test_a_subclass_trains_with_what_it_passes_to_its_base(base, fixed, arguments):
    class Short(base):
        def __init__(self, depth=2):
            super().__init__(n_estimators=3, max_depth=depth, **fixed)
            self.depth = depth

    found = clone(Short(depth=1)).fit(X, y, **arguments).booster_
    expected = base(n_estimators=3, max_depth=1, **fixed).fit(X, y, **arguments).booster_
    assert (found.fingerprint, found.params) == (expected.fingerprint, expected.params)
