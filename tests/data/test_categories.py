from collections import Counter

import numpy as np
import pandas as pd
import pytest

from gpugbm.data import categories
from gpugbm.limits import MAX_CATEGORIES
from tests.data.loading import load, load_on_ranks, load_partitions, partition_of, values
from tests.ranks import on_ranks


def most_frequent(column, n):
    counts = Counter(column)
    return tuple(sorted(sorted(counts, key=lambda value: (-counts[value], value))[:n]))


@pytest.mark.parametrize("seed", range(8))
def test_the_most_frequent_values_are_kept_on_any_layout(seed, monkeypatch):
    monkeypatch.setattr(categories, "MAX_CATEGORIES", 20)
    monkeypatch.setattr(categories, "VALUES_PER_EXCHANGE", 16)
    rng = np.random.default_rng(seed)
    numbers = np.sort(rng.integers(0, rng.choice([25, 200]), 300))
    frame = pd.DataFrame({"number": numbers, "text": rng.permutation(numbers).astype(str)})
    ends = np.sort(rng.integers(0, 300, 4))
    frames = [frame[start:stop] for start, stop in zip([0, *ends], [*ends, 300], strict=True)]
    frames[1] = frames[1].astype({"number": float, "text": "category"})
    partitions = [partition_of(one, index) for index, one in enumerate(frames)]
    expected = {position: most_frequent(frame[name], 20) for position, name in enumerate(frame)}
    by_rank = [partitions[:2], [], partitions[2:3], partitions[3:]]
    for shard in load_on_ranks(by_rank, categorical_features=["number"]):
        assert shard.schema.categories == expected
    assert load(frame, categorical_features=["number"]).schema.categories == expected


def test_rare_values_count_as_missing():
    column = np.r_[np.arange(20_000), 19_999]
    shard = load(column[:, None], categorical_features=[0])
    assert shard.schema.categories[0] == (*range(MAX_CATEGORIES - 1), 19_999)
    assert np.isnan(values(shard)).sum() == 20_000 - MAX_CATEGORIES


def test_no_exchange_grows_with_the_number_of_values(monkeypatch):
    monkeypatch.setattr(categories, "MAX_CATEGORIES", 50)
    monkeypatch.setattr(categories, "VALUES_PER_EXCHANGE", 1000)

    def sizes_sent(collective):
        sent, gather = [], collective.allgather
        collective.allgather = lambda value: (sent.append(value), gather(value))[1]
        ids = np.arange(collective.rank, 20_000, 2)[:, None] * 1024
        load_partitions([partition_of(ids, collective.rank)], collective, categorical_features=[0])
        return [len(value) for value in sent if isinstance(value, dict)]

    for sizes in on_ranks(2, sizes_sent):
        assert sum(sizes) == 10_000 and max(sizes) < 1000
