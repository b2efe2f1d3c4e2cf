from dataclasses import replace

import numpy as np
import pytest

from tests.data.generated import RandomData
from tests.data.loading import load_on_ranks, load_partitions, values


def rows_by_target(shards):
    rows = np.vstack(
        [np.c_[s.info.target[0], s.info.weight, values(s)] for s in shards if s.info.n_rows]
    )
    return rows[np.argsort(rows[:, 0])]


@pytest.mark.parametrize("seed", range(40))
def test_one_schema_and_the_same_rows(seed):
    rng = np.random.default_rng(seed)
    data = RandomData(rng)
    expected = load_partitions([data.whole()], categorical_features=data.categorical)
    shards = load_on_ranks(data.scattered(rng), categorical_features=data.categorical)
    for shard in shards:
        assert repr(replace(shard.schema, names=expected.schema.names)) == repr(expected.schema)
    np.testing.assert_array_equal(rows_by_target(shards), rows_by_target([expected]))
