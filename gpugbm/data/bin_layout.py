"""Which bins each feature has, where they lie in a histogram, and how a row stores its own."""

from dataclasses import dataclass

import numpy as np

from gpugbm.data.cuts import Cuts
from gpugbm.data.schema import Schema
from gpugbm_kernels.layout import BYTE_BINS, BYTE_BITS, COLUMN, FEATURE, GROUP_WIDTH, NONE

_FIELD_BITS = np.array([1, 2, 4, BYTE_BITS])
# Taking shared bytes apart costs time for each node, so rows must get cheaper by this much.
_LEAST_SAVING = 0.25
_ENTRY_COST = 32  # the bytes of a row that take as long to add to a histogram as one entry
# Rare flags are added faster from shared bytes, but take up to 16 times the memory of entries.
_MOST_RARE_BYTES = 128


@dataclass(frozen=True)
class BinLayout:
    """The same on every rank. How bins are stored has no influence on the model."""

    features: np.ndarray  # FEATURE
    byte_columns: np.ndarray  # COLUMN [group, column in group]
    n_byte_columns: int  # without the padding
    byte_features: np.ndarray  # int32: the features of each column, end to end
    edges: np.ndarray  # float64, laid out as a histogram: the lowest value of each bin

    @property
    def n_bins(self) -> int:
        return len(self.edges)

    def edges_of(self, feature: int) -> np.ndarray:
        """The lowest value of each of a feature's bins, without the bin of missing values."""
        record = self.features[feature]
        return self.edges[record["offset"] :][: record["n_bins"]]

    def list_bins(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Feature by feature, each bin's feature, its number there, and its place in `edges`."""
        owners, numbers = _enumerate_runs(self.features["size"])
        return owners, numbers, self.features["offset"][owners] + numbers


def lay_out_bins(cuts: Cuts, schema: Schema, n_global_rows: int) -> BinLayout:
    features = np.zeros(schema.n_features, FEATURE)
    features["n_bins"] = cuts.counts + 1
    for index, categories in schema.categories.items():
        features["n_bins"][index], features["categorical"][index] = len(categories), True
    features["size"] = sizes = features["n_bins"] + cuts.has_missing

    bits = _choose_bits(sizes, cuts.n_nonzero / n_global_rows)
    byte_features = np.argsort(-bits, kind="stable")[: np.count_nonzero(bits)].astype(np.int32)
    features["column"], features["mask"] = NONE, -1
    columns = _fill_columns(features, byte_features, bits[byte_features])
    with_entries = np.flatnonzero(bits == 0)
    starts = np.cumsum([columns["size"].sum(), *sizes[with_entries]], dtype=np.int64)
    features["offset"][with_entries] = starts[:-1]

    edges = np.full(starts[-1], -np.inf)
    owners, numbers = _enumerate_runs(cuts.counts)
    numeric = features["categorical"][owners] == 0
    edges[(features["offset"][owners] + numbers + 1)[numeric]] = cuts.values[numeric]
    not_above_zero = owners[numeric & (cuts.values <= 0)]
    features["zero_bin"] = np.bincount(not_above_zero, minlength=schema.n_features)
    for index, categories in schema.categories.items():
        edges[features["offset"][index] :][: len(categories)] = np.arange(len(categories))
    return BinLayout(features, _in_groups(columns), len(columns), byte_features, edges)


def _choose_bits(sizes: np.ndarray, nonzero_shares: np.ndarray) -> np.ndarray:
    """How many bits of a row each feature takes: none if it has entries instead."""
    fields = _FIELD_BITS[np.searchsorted(1 << _FIELD_BITS[:-1], sizes)] * (sizes <= BYTE_BINS)
    own = _without_rare(BYTE_BITS * (fields > 0), nonzero_shares)
    shared = _without_rare(fields, nonzero_shares)
    if _count_bytes(shared[own == 0]) > _MOST_RARE_BYTES:
        shared[own == 0] = 0

    def cost(bits: np.ndarray) -> float:
        return _count_bytes(bits) + _ENTRY_COST * nonzero_shares[bits == 0].sum()

    return shared if cost(shared) <= (1 - _LEAST_SAVING) * cost(own) else own


def _without_rare(bits: np.ndarray, nonzero_shares: np.ndarray) -> np.ndarray:
    """Take away the bits that cost more time than entries would, if that saves a whole group."""
    is_rare = nonzero_shares * _ENTRY_COST < bits / BYTE_BITS
    return np.where(is_rare & (_count_bytes(bits[is_rare]) >= GROUP_WIDTH), 0, bits)


def _count_bytes(bits: np.ndarray) -> int:
    return sum(-(-bits[bits == width].sum() // BYTE_BITS) for width in _FIELD_BITS)


def _fill_columns(features: np.ndarray, byte_features: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Give each feature a field of a byte, and return the columns. `bits` falls from 8 to 1."""
    if not len(byte_features):  # the root's totals come from the first column, so there must be one
        spare = np.zeros(1, COLUMN)
        spare["size"], spare["bits"] = 1, BYTE_BITS
        return spare
    among_equals = np.arange(len(bits)) - np.searchsorted(-bits, -bits)
    shifts = among_equals * bits % BYTE_BITS
    spans = np.where(bits == BYTE_BITS, features["size"][byte_features], 1 << bits)
    offsets = np.cumsum(spans) - spans
    features["column"][byte_features] = np.cumsum(shifts == 0) - 1
    features["shift"][byte_features], features["mask"][byte_features] = (
        shifts,
        ((1 << bits) - 1) << shifts,
    )
    features["offset"][byte_features] = offsets

    firsts = np.flatnonzero(shifts == 0)
    columns = np.zeros(len(firsts), COLUMN)
    columns["offset"], columns["size"] = offsets[firsts], np.add.reduceat(spans, firsts)
    columns["bits"] = bits[firsts]
    columns["first"], columns["n_features"] = firsts, np.diff(firsts, append=len(bits))
    return columns


def _in_groups(columns: np.ndarray) -> np.ndarray:
    width = min(GROUP_WIDTH, max(4, 1 << (len(columns) - 1).bit_length()))
    padding = np.zeros(-len(columns) % width, COLUMN)
    padding["bits"] = BYTE_BITS
    return np.concatenate([columns, padding], dtype=COLUMN).reshape(-1, width)


def _enumerate_runs(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs laid end to end, each item's run and its number within it."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - (np.cumsum(lengths) - lengths)[runs]
