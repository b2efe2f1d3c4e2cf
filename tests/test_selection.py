"""Radix selection against a sort, in exact integers."""

from itertools import accumulate

import numpy as np
import pytest

from gpugbm.backend import select_device
from gpugbm.data.selection import select_quantiles
from gpugbm_kernels.device import to_host
from tests.ranks import on_ranks

NAN_KEY = 2**63 - 1


def by_sorting(keys, weights, level):
    pairs = sorted(zip(keys.tolist(), weights.tolist(), strict=True))
    wanted = sum(weights.tolist()) * round(level * 10**12)
    totals = accumulate(weight for _, weight in pairs)
    reached = (
        key for (key, _), total in zip(pairs, totals, strict=True) if total * 10**12 >= wanted
    )
    return next(reached, NAN_KEY)


@pytest.mark.parametrize(
    ("n_groups", "most_weight", "level", "n_ranks"),
    [(1, 1, 0.5, 1), (7, 2**51, 0.123456789012, 3), (200, 9, 0.999999, 1), (7, 1, 1e-13, 1)],
)
def test_each_group_gets_the_key_that_a_sort_finds(
    device, monkeypatch, n_groups, most_weight, level, n_ranks
):
    monkeypatch.setattr("gpugbm_kernels.cpu.selection._LEAST_KEYS", 1)
    monkeypatch.setattr("gpugbm.data.selection._LEAST_CELLS", 64 if device.kind == "cpu" else 2048)
    rng, n = np.random.default_rng(0), 2001
    # Keys of every size and both signs, many ties among the small ones, and the two extremes.
    keys = rng.integers(-NAN_KEY, NAN_KEY, n) >> rng.integers(0, 64, n)
    keys[:2] = -NAN_KEY, NAN_KEY - 1
    groups = rng.integers(0, max(n_groups - 1, 1), n, np.int32)  # The last group is empty.
    weights = rng.integers(1, most_weight + 1, n)

    def run(collective):
        rows = slice(0) if collective.rank == 2 else slice(collective.rank, None, min(n_ranks, 2))
        with select_device(device.kind, 3) as mine:
            k, g, w = (mine.asarray(array[rows].copy()) for array in (keys, groups, weights))
            w = w if most_weight > 1 else None
            return to_host(select_quantiles(k, g, n_groups, w, level, n, mine, collective)).tolist()

    expected = [by_sorting(keys[groups == g], weights[groups == g], level) for g in range(n_groups)]
    assert on_ranks(n_ranks, run) == [expected] * n_ranks
