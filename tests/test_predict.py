import numpy as np
import pytest

from gpugbm.data.schema import Schema
from tests.forests import (
    AWKWARD,
    coded_schema,
    random_booster,
    random_rows,
    walked_leaves,
    walked_scores,
)


def assert_walks_as_the_twin(booster, X, dense, device):
    trees = booster._trees
    scores = booster.predict(X, raw=True, device=device.kind).reshape(len(dense), -1)
    np.testing.assert_array_equal(scores, walked_scores(trees, dense, booster._base_score))
    leaves = booster.apply(X, device=device.kind).reshape(len(dense), -1)
    np.testing.assert_array_equal(leaves, walked_leaves(trees, dense))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("schema", [Schema.numeric(5), coded_schema()], ids=["numbers", "mixed"])
def test_rows_take_the_obvious_walk(device, dtype, outputs, schema):
    booster = random_booster(schema=schema, outputs=outputs, depth=6, values=AWKWARD)
    with np.errstate(over="ignore"):
        X = random_rows(schema, 301, AWKWARD).astype(dtype)
    assert_walks_as_the_twin(booster, X, X, device)
