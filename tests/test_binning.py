"""However a row's bins are stored, the trees and the digest of the data are the same."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

from gpugbm.data.bin_layout import lay_out_bins
from gpugbm.data.cuts import Cuts
from gpugbm.data.partition import Partition
from gpugbm.data.schema import Schema
from gpugbm.training import boost, prepare
from gpugbm.training.train import train
from gpugbm_kernels.layout import NONE
from tests.training import deal, few_valued_columns, fit_on_ranks

# What an entry costs, and what sharing bytes must save.
STORAGES = {"bytes": (1e9, 1.0), "shared bytes": (1e9, 0.0), "entries": (0.0, 1.0), "mixed": (1, 0)}


@pytest.fixture
def fit_stored(monkeypatch):
    """A fit with the storage named: its fingerprint and digest, and the layout that it had."""
    seen = {}

    def train_with_digest(job, *arguments):
        return train(replace(job, wants_digest=True), *arguments)

    def spy(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: seen.setdefault(name, real(*given)))

    monkeypatch.setattr("gpugbm.estimators.execution.train", train_with_digest)
    monkeypatch.setattr("tests.training.train", train_with_digest)
    spy(prepare, "lay_out_bins")
    spy(boost, "digest_data")

    def fit(storage, parts_by_rank, kind="cpu", **params):
        seen.clear()
        for name, value in zip(("_ENTRY_COST", "_LEAST_SAVING"), STORAGES[storage], strict=True):
            monkeypatch.setattr(f"gpugbm.data.bin_layout.{name}", value)
        booster = fit_on_ranks(parts_by_rank, kind, 2, n_estimators=2, **params)
        return (booster.fingerprint, seen["digest_data"]), seen["lay_out_bins"]

    return fit


def draw(n_rows, n_columns, seed=0):
    rng = np.random.default_rng(seed)
    X = few_valued_columns(rng, n_rows, n_columns)
    return {"X": X, "y": np.nan_to_num(X, nan=3) @ rng.normal(size=n_columns)}


@pytest.mark.parametrize("n_columns", [2, 7, 30, 150])
@pytest.mark.parametrize("hold", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
def test_features_may_share_bytes(device, fit_stored, n_columns, hold):
    data = draw(1500, n_columns)
    params = {"categorical_features": range(1, n_columns, 5)} if hold is np.asarray else {}
    expected, plain = fit_stored("bytes", [[Partition(**data)]], **params)
    held = [[Partition(hold(data["X"]), data["y"])]]
    result, shared = fit_stored("shared bytes", held, device.kind, **params)
    assert shared.n_byte_columns < plain.n_byte_columns == n_columns
    assert result == expected


@pytest.mark.parametrize("storage", ["entries", "mixed"])
def test_features_may_have_entries_on_several_ranks(device, fit_stored, monkeypatch, storage):
    monkeypatch.setattr("gpugbm.data.row_hashes._BLOCK_ENTRIES", 5000)
    data = draw(1000, 400)
    data["X"][:, :300] *= np.random.default_rng(1).random((1000, 300)) < 0.1
    expected, _ = fit_stored("bytes", [[Partition(**data)]])
    result, binning = fit_stored(storage, deal(data, [300, 700], 2), [device.kind, "cpu"])
    assert (binning.features["byte_column"] == NONE).sum() >= 100
    assert binning.features["shift"].any() == (storage == "mixed")
    assert result == expected


@pytest.mark.parametrize("storage", STORAGES)
def test_the_digest_sees_which_cell_holds_what(fit_stored, storage):
    data = draw(50, 400)
    moves = [[[0, 1], [1, 0]], [[1, 0], [0, 1]], [[1, 1], [0, 0]], [[0, 0], [1, 0]]]
    digests = set()
    for cells in moves:
        data["X"][:2, [0, 8]] = cells
        (_, digest), _ = fit_stored(storage, [[Partition(**data)]])
        digests.add(digest)
    assert len(digests) == len(moves)


def lay_out_features(sizes, nonzero_shares):
    counts = np.array(sizes) - 1
    values = np.concatenate([np.arange(count) + 0.5 for count in counts])
    n_nonzero = np.broadcast_to(np.multiply(nonzero_shares, 10_000), len(sizes))
    flags = np.zeros(len(sizes), bool)
    cuts = Cuts(values, counts, flags, n_nonzero, flags)
    return lay_out_bins(cuts, Schema(len(sizes)), 10_000)


@pytest.mark.parametrize(
    ("sizes", "n_columns"),
    [([2] * 17, 3), ([3, 4, 2, 16, 5, 17], 4), ([2, 2, 99, 99, 99], 5), ([2, 2, 99, 99], 3)],
)
def test_bytes_are_shared_where_that_saves_a_quarter(sizes, n_columns):
    assert lay_out_features(sizes, 0.5).n_byte_columns == n_columns


@pytest.mark.parametrize(
    ("n_numbers", "n_flags", "share", "n_columns"),
    [
        pytest.param(4, 400, 0.02, 54, id="shared bytes are faster"),
        pytest.param(4, 400, 0.001, 4, id="entries are faster"),
        pytest.param(4, 5000, 0.005, 4, id="entries are far smaller"),
        pytest.param(300, 100, 0.01, 300, id="too few to share"),
        pytest.param(700, 250, 0.001, 700, id="too few to fill a group if shared"),
    ],
)
def test_rare_flags_never_take_a_byte_each(n_numbers, n_flags, share, n_columns):
    sizes, shares = [99] * n_numbers + [2] * n_flags, [1] * n_numbers + [share] * n_flags
    assert lay_out_features(sizes, shares).n_byte_columns == n_columns
