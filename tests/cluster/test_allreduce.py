"""The host transport, on ranks that are threads of one process."""

import numpy as np
import pytest

from gpugbm.cluster.allreduce import peers_of
from tests.cluster.threaded_ranks import count_sent, on_ranks

INT32 = np.iinfo(np.int32)


def values_of(rank, length, wide_share):
    """Small values, some at the limits of int32, and about `wide_share` of them far beyond."""
    rng = np.random.default_rng([rank, length])
    values = rng.integers(-1000, 1000, length)
    values[::97] = rng.choice(
        [INT32.min - 1, INT32.min, INT32.max, INT32.max + 1], len(values[::97])
    )
    return np.where(rng.random(length) < wide_share, rng.integers(-(2**55), 2**55, length), values)


def test_the_peers_of_six_ranks():
    assert [peers_of(rank, 6) for rank in (0, 3, 4)] == [[2, 1, 4], [1, 2], [0]]


@pytest.mark.parametrize("size", [2, 3, 4, 7, 13])
def test_allreduce_equals_numpy(size):
    calls = [
        (length, wide_share, reduction)
        for length in (0, 1, 1025, 9001, 140_001)
        for wide_share, reduction in [(0, "sum"), (0.03, "sum"), (0.9, "sum"), (0.03, "max")]
    ]

    def reduce_all(collective):
        rank = collective.rank
        return [collective.allreduce(values_of(rank, n, share), how) for n, share, how in calls]

    results = on_ranks(size, reduce_all)
    for call, (length, share, reduction) in enumerate(calls):
        expected = getattr(np, reduction)(
            [values_of(r, length, share) for r in range(size)], axis=0
        )
        assert all(np.array_equal(result[call], expected) for result in results)


@pytest.mark.parametrize("size", [2, 3, 4, 6, 7, 13])
@pytest.mark.parametrize("length", [1, 1025, 140_001])
def test_reduce_scatter_gives_each_rank_the_sums_of_its_share(size, length):
    def shares_of(rank):
        return values_of(rank, size * length, 0.03).reshape(size, length)

    def scatter(collective):
        collective.reduce_scatter(shares := shares_of(collective.rank))
        return shares[collective.rank]

    assert np.array_equal(on_ranks(size, scatter), sum(map(shares_of, range(size))))


@pytest.mark.parametrize("size", [1, 2, 3, 6, 64])
def test_allgather_is_in_rank_order(size):
    values = [{"rank": rank, "text": "é" * rank**2} for rank in range(size)]
    assert on_ranks(size, lambda ours: ours.allgather(values[ours.rank])) == [values] * size


def test_a_large_allreduce_sends_the_array_about_once_in_each_direction_as_int32():
    sent = count_sent(16, lambda ours: ours.allreduce(np.ones((100, 1000), np.int64)))
    assert max(sent) < 2 * 4 * 100_000


def test_a_device_array_is_reduced_in_place(device):
    def reduce(collective):
        values = device.asarray(values_of(collective.rank, 6000, 0.01).reshape(3, -1))
        collective.allreduce(values)
        return values.ravel().tolist()

    assert (
        on_ranks(2, reduce) == [(values_of(0, 6000, 0.01) + values_of(1, 6000, 0.01)).tolist()] * 2
    )


def test_ranks_that_disagree_on_a_call_raise():
    with pytest.raises(RuntimeError, match="disagree"):
        on_ranks(2, lambda ours: ours.allreduce(np.zeros(3 + ours.rank, np.int64)))
