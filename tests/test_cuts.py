import numpy as np
import pytest
import scipy.sparse

from gpugbm.backend import select_device
from gpugbm.data.cuts import find_cuts
from gpugbm.data.shard import read_training_shard
from gpugbm.params import Params
from tests.ranks import on_ranks
from tests.reference import reference_cuts
from tests.training import awkward_columns, deal


def cuts_on_ranks(data, sizes, n_ranks, max_bin, kind="cpu"):
    parts = deal({**data, "y": np.zeros(data["X"].shape[0])}, sizes, n_ranks)

    def run(collective):
        with select_device(kind, 2) as device:
            shard = read_training_shard(parts[collective.rank], Params(), collective, [])
            cuts = find_cuts(
                shard.tables, shard.info, shard.schema.n_features, max_bin, device, collective
            )
        return np.split(cuts.values, np.cumsum(cuts.counts)[:-1])

    return on_ranks(n_ranks, run)


def columns(rng, n_rows):
    zipf = rng.zipf(1.3, n_rows)
    capped = np.minimum(rng.normal(size=n_rows), 0.3)
    neighbours = 1 + rng.integers(0, 400, n_rows) * 2.0**-23
    more = np.column_stack([zipf, capped, neighbours, np.full(n_rows, np.nan)])
    return np.hstack([awkward_columns(rng, n_rows), more.astype(np.float32)])


@pytest.mark.parametrize(
    ("max_bin", "n_ranks", "dtype", "weighted", "container"),
    [
        (256, 1, np.float32, False, np.asarray),
        (256, 1, np.float64, True, np.asarray),
        (2, 1, np.float32, False, np.asarray),
        (5, 2, np.float32, True, np.asarray),
        (16, 3, np.float64, False, np.asarray),
        (32, 1, np.float64, True, scipy.sparse.csr_array),
        (16, 2, np.float32, False, scipy.sparse.csr_array),
    ],
)
def test_cuts_equal_those_of_a_plain_sort(device, max_bin, n_ranks, dtype, weighted, container):
    rng = np.random.default_rng(max_bin)
    X = columns(rng, 3000).astype(dtype)
    weights = rng.integers(1, 50, len(X)) if weighted else None
    data = {"X": container(X), **({"sample_weight": weights} if weighted else {})}
    for found in cuts_on_ranks(data, [1, 0, 1999, 1000], n_ranks, max_bin, device.kind):
        for column, cuts in zip(X.T, found, strict=True):
            np.testing.assert_array_equal(cuts, reference_cuts(column, max_bin, weights))
            assert len(cuts) < max_bin


def test_columns_are_cut_alike_in_small_batches(monkeypatch):
    X = columns(np.random.default_rng(0), 2000)
    monkeypatch.setattr("gpugbm.data.cuts._MOST_BATCH_BINS", 3 * 256)
    for column, cuts in zip(X.T, cuts_on_ranks({"X": X}, [500, 1500], 2, 64)[1], strict=True):
        np.testing.assert_array_equal(cuts, reference_cuts(column, 64))


def test_long_columns_are_sorted_one_by_one(device):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(70_000, 2)).astype(np.float32), rng.integers(1, 9, 70_000)
    [found] = cuts_on_ranks({"X": X, "sample_weight": weights}, [len(X)], 1, 16, device.kind)
    for column, cuts in zip(X.T, found, strict=True):
        np.testing.assert_array_equal(cuts, reference_cuts(column, 16, weights))


def test_a_heavy_value_takes_one_bin():
    rng = np.random.default_rng(0)
    column = np.where(rng.random(50_000) < 0.9, 0.0, rng.normal(size=50_000))
    [[cuts]] = cuts_on_ranks({"X": column[:, None]}, [len(column)], 1, 256)
    bins = np.searchsorted(cuts, column, "right")
    assert len(cuts) >= 253
    assert set(column[bins == np.searchsorted(cuts, 0.0, "right")]) == {0.0}


def test_a_weight_of_two_is_a_repeated_row():
    rng = np.random.default_rng(0)
    X, weights = columns(rng, 1000), rng.integers(0, 4, 1000)
    [weighted] = cuts_on_ranks({"X": X, "sample_weight": weights}, [1000], 1, 20)
    [repeated] = cuts_on_ranks({"X": X.repeat(weights, axis=0)}, [weights.sum()], 1, 20)
    np.testing.assert_array_equal(np.concatenate(weighted), np.concatenate(repeated))
