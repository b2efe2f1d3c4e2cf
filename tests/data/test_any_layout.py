from dataclasses import replace

import numpy as np
import pytest

from tests.data.generated import EvalData
from tests.data.loading import load_on_ranks, load_parts, values


def rows_by_target(shards):
    rows = np.vstack([np.c_[s.target[0], s.weight, values(s)] for s in shards if s.n_rows])
    return rows[np.argsort(rows[:, 0])]


@pytest.mark.parametrize("seed", range(40))
def test_one_schema_and_the_same_rows(seed):
    rng = np.random.default_rng(seed)
    sample = EvalData(rng)
    expected = load_parts([sample.whole()], categorical_features=sample.categorical)
    shards = load_on_ranks(sample.scattered(rng), categorical_features=sample.categorical)
    for shard in shards:
        assert repr(replace(shard.schema, names=expected.schema.names)) == repr(expected.schema)
    np.testing.assert_array_equal(rows_by_target(shards), rows_by_target([expected]))
