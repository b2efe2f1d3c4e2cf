"""Decides where each feature's bins lie in a histogram, and how a row stores its bin.

A feature is stored in one of four ways, chosen for the speed of building histograms:

    a byte column of its own  the usual case
    a bit field               for up to 16 bins; fields of one width share byte columns
    a fine column             two bytes, if it has too many bins for one
    entries                   if it is nearly always zero

A histogram has the features of the byte columns first, from the widest field to the narrowest, then
the fine columns, and then those with entries. A bit field takes 2 ** bits bins there, used or not:

    feature   bins   bits   byte column   shift   offset in a histogram
    0          200      8             0       0     0
    1            3      2             1       0   200
    2            2      1             2       0   208
    3            4      2             1       2   204
    4          300     16          NONE       0   210

`gpugbm_kernels/layout.py` defines the records `FEATURE`, `COLUMN` and `FINE_COLUMN`.
"""

from dataclasses import dataclass

import numpy as np

from gpugbm.data.cuts import Cuts
from gpugbm.data.schema import Schema
from gpugbm_kernels.layout import (
    BYTE_BINS,
    BYTE_BITS,
    COLUMN,
    FEATURE,
    FINE_COLUMN,
    GROUP_WIDTH,
    NONE,
    with_entries,
)

_FIELD_BITS = np.array([1, 2, 4, BYTE_BITS])  # the widths of bit fields, and of a whole byte
# Sharing bytes costs extra time for each node, to take their histograms apart. So it is done only
# if it makes a row cheaper by at least this share.
_LEAST_SAVING = 0.25
_ENTRY_COST = 32  # adding one entry to a histogram takes as long as adding this many bytes
# With a smaller share of nonzero values, a feature of many bins is summed faster from entries.
_LEAST_FINE_SHARE = 1 / 8
# Flags that are rarely set are summed faster from shared bytes, but take up to 16 times the memory
# of entries there. So they get at most this many bytes of a row.
_MOST_RARE_BYTES = 128
# The noise in a node is estimated from the differences between neighbouring bins of a few numeric
# features. With fewer bins than this, neighbours differ by more than noise.
_MOST_NOISE_FEATURES, _LEAST_NOISE_BINS = 4, 24


@dataclass(frozen=True)
class BinLayout:
    """All features' bins, alike on every rank. How they are stored does not affect the model."""

    features: np.ndarray  # FEATURE [feature]
    byte_columns: np.ndarray  # COLUMN [group, byte column in group], padded to whole groups
    n_byte_columns: int  # without the padding
    byte_features: np.ndarray  # int32: the features in byte columns, in the order of their fields
    fine_columns: np.ndarray  # FINE_COLUMN [fine column]
    edges: np.ndarray  # float64 [bin], laid out as a histogram: each bin's lower edge, or code

    @property
    def n_bins(self) -> int:
        """The length of a histogram."""
        return len(self.edges)

    @property
    def has_entries(self) -> np.ndarray:
        """Whether each feature is stored as entries: bool [feature]."""
        return with_entries(self.features)

    @property
    def category_set_words(self) -> int:
        """How many uint32 it takes to have a bit for each bin of any categorical feature."""
        return -(-int((self.features["size"] * self.features["categorical"]).max()) // 32)

    @property
    def noise_features(self) -> np.ndarray:
        """The numeric features that have the most bins, as int32."""
        n_bins = self.features["n_bins"] * (self.features["categorical"] == 0)
        finest = np.argsort(-n_bins, kind="stable")[:_MOST_NOISE_FEATURES]
        return finest[n_bins[finest] >= _LEAST_NOISE_BINS].astype(np.int32)

    def find_split_bin(self, thresholds: dict[int, set[float]]) -> int | None:
        """The first feature that has a threshold inside one of its bins, and not at an edge."""
        inside = (at for at, own in thresholds.items() if own - set(self.edges_of(at).tolist()))
        return next(inside, None)

    def edges_of(self, feature: int) -> np.ndarray:
        """The lower edge of each of a feature's bins: -inf, and then its cuts. Or its codes."""
        record = self.features[feature]
        return self.edges[record["offset"] :][: record["n_bins"]]

    def list_bins(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """List all bins, feature by feature, in an order that does not depend on their storage.

        Returns each bin's feature, its number within the feature, and its position in a histogram.
        The bins of missing values are included, and those that only fill up a bit field are not.
        """
        feature_of, numbers = _enumerate_by_feature(self.features["size"])
        return feature_of, numbers, self.features["offset"][feature_of] + numbers


def lay_out_bins(cuts: Cuts, schema: Schema, n_global_rows: int) -> BinLayout:
    """The layout for these cuts. All ranks get the same one without communicating."""
    features = np.zeros(schema.n_features, FEATURE)
    features["n_bins"] = cuts.counts + 1
    for index, categories in schema.categories.items():
        features["n_bins"][index], features["categorical"][index] = len(categories), True
    features["size"] = sizes = features["n_bins"] + cuts.has_missing

    nonzero_shares = cuts.n_nonzero / n_global_rows
    is_fine = (sizes > BYTE_BINS) & (nonzero_shares >= _LEAST_FINE_SHARE)
    bits = _choose_bits(sizes, nonzero_shares)
    byte_features = np.argsort(-bits, kind="stable")[: np.count_nonzero(bits)].astype(np.int32)
    features["byte_column"], features["fine_column"], features["mask"] = NONE, NONE, -1
    byte_columns = _pack_byte_columns(features, byte_features, bits[byte_features])
    fine = np.flatnonzero(is_fine)
    others = np.append(fine, np.flatnonzero((bits == 0) & ~is_fine))
    starts = np.cumsum([byte_columns["size"].sum(), *sizes[others]], dtype=np.int64)
    features["offset"][others], features["fine_column"][fine] = starts[:-1], np.arange(len(fine))
    fine_columns = np.zeros(len(fine), FINE_COLUMN)
    fine_columns["offset"], fine_columns["size"] = features["offset"][fine], sizes[fine]
    fine_columns["feature"] = fine

    # A feature's first bin starts at -inf, and its cut k is the lower edge of its bin k + 1.
    edges = np.full(starts[-1], -np.inf)
    feature_of, numbers = _enumerate_by_feature(cuts.counts)
    numeric = features["categorical"][feature_of] == 0
    edges[(features["offset"][feature_of] + numbers + 1)[numeric]] = cuts.values[numeric]
    not_above_zero = feature_of[numeric & (cuts.values <= 0)]
    features["zero_bin"] = np.bincount(not_above_zero, minlength=schema.n_features)
    for index, categories in schema.categories.items():
        edges[features["offset"][index] :][: len(categories)] = np.arange(len(categories))
    return BinLayout(
        features, _in_groups(byte_columns), len(byte_columns), byte_features, fine_columns, edges
    )


def _choose_bits(sizes: np.ndarray, nonzero_shares: np.ndarray) -> np.ndarray:
    """The width of each feature's field, int64 [feature], or 0 if it gets no byte column.

    `sizes` are the features' numbers of bins, and `nonzero_shares` the shares of rows in which they
    would have an entry. Two plans are compared by their cost for a row, in bytes: one gives
    features whole bytes, and the other gives them the narrowest fields that hold their bins.
    """
    fields = _FIELD_BITS[np.searchsorted(1 << _FIELD_BITS[:-1], sizes)] * (sizes <= BYTE_BINS)
    unshared = _without_rare(BYTE_BITS * (fields > 0), nonzero_shares)
    shared = _without_rare(fields, nonzero_shares)
    if _count_bytes(shared[unshared == 0]) > _MOST_RARE_BYTES:
        shared[unshared == 0] = 0

    def cost(bits: np.ndarray) -> float:
        return _count_bytes(bits) + _ENTRY_COST * nonzero_shares[bits == 0].sum()

    return shared if cost(shared) <= (1 - _LEAST_SAVING) * cost(unshared) else unshared


def _without_rare(bits: np.ndarray, nonzero_shares: np.ndarray) -> np.ndarray:
    """Set `bits` to 0 for features that are so rarely nonzero that entries would be faster.

    Histograms are built a group of byte columns at a time, so this is done only if it saves a
    group.
    """
    is_rare = nonzero_shares * _ENTRY_COST < bits / BYTE_BITS
    return np.where(is_rare & (_count_bytes(bits[is_rare]) >= GROUP_WIDTH), 0, bits)


def _count_bytes(bits: np.ndarray) -> int:
    """How many byte columns these fields take. Fields of different widths never share one."""
    return sum(-(-bits[bits == width].sum() // BYTE_BITS) for width in _FIELD_BITS)


def _pack_byte_columns(
    features: np.ndarray, byte_features: np.ndarray, bits: np.ndarray
) -> np.ndarray:
    """Give each of `byte_features` its field, and return the byte columns: COLUMN [byte column].

    `bits` holds these features' widths, in falling order. Their `byte_column`, `shift`, `mask`
    and `offset` are written to `features`.
    """
    if not len(byte_features):
        # The root's totals are read from the first byte column, so there must be one.
        spare = np.zeros(1, COLUMN)
        spare["size"], spare["bits"] = 1, BYTE_BITS
        return spare
    # Each feature's number among those of its width: the bits 8 2 2 1 give 0 0 1 0.
    within_width = np.arange(len(bits)) - np.searchsorted(-bits, -bits)
    shifts = within_width * bits % BYTE_BITS
    histogram_bins = np.where(bits == BYTE_BITS, features["size"][byte_features], 1 << bits)
    offsets = np.cumsum(histogram_bins) - histogram_bins
    features["byte_column"][byte_features] = np.cumsum(shifts == 0) - 1
    features["shift"][byte_features] = shifts
    features["mask"][byte_features] = ((1 << bits) - 1) << shifts
    features["offset"][byte_features] = offsets

    firsts = np.flatnonzero(shifts == 0)
    byte_columns = np.zeros(len(firsts), COLUMN)
    byte_columns["offset"] = offsets[firsts]
    byte_columns["size"] = np.add.reduceat(histogram_bins, firsts)
    byte_columns["bits"] = bits[firsts]
    byte_columns["first"], byte_columns["n_features"] = firsts, np.diff(firsts, append=len(bits))
    return byte_columns


def _in_groups(byte_columns: np.ndarray) -> np.ndarray:
    """Pad the byte columns, and shape them as [group, byte column in group].

    A group has `GROUP_WIDTH` of them, or the least power of two from 4 up that holds them all. So 5
    byte columns have the shape [1, 8], and 40 have [2, 32].
    """
    width = min(GROUP_WIDTH, max(4, 1 << (len(byte_columns) - 1).bit_length()))
    padding = np.zeros(-len(byte_columns) % width, COLUMN)
    padding["bits"] = BYTE_BITS
    return np.concatenate([byte_columns, padding], dtype=COLUMN).reshape(-1, width)


def _enumerate_by_feature(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each item's feature and its number there: the counts 2 0 3 give 0 0 2 2 2 and 0 1 0 1 2."""
    feature_of = np.repeat(np.arange(len(counts)), counts)
    return feature_of, np.arange(len(feature_of)) - (np.cumsum(counts) - counts)[feature_of]
