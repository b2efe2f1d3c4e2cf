"""Sums histograms over the ranks, sending only what each rank will read.

Narrow data takes one allreduce, after which every rank searches all features. For wide data, the
features are dealt into a *share* for each rank. A reduce-scatter gives each rank the sums of its
share only, which halves the traffic and divides the search. The ranks then exchange their best
splits; see `TreeBuffers.proposals`. Either way, features that the tree did not draw are not sent.

The bins of a share are not consecutive in a histogram, so they are packed by a list of positions.
Each list starts with the *common* features, which all ranks need: the one that gives the root's
sums, and those on which the categorical search measures noise. With features of three bins:

    feature   0 (common)   1   2 (not drawn)   3   4
    rank 0    0 1 2    3 4 5    9 10 11
    rank 1    0 1 2   12 13 14  0  0  0        the padding repeats a common bin

If histograms have row counts, a list goes on with the same bins of their second half.
"""

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.bin_layout import BinLayout
from gpugbm.params import Params
from gpugbm.training.leaf_size import count_halves
from gpugbm_kernels.cpu.column_sample import draw_features
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import PROPOSAL_WORDS

# Dealing costs two copies and a second collective in each step, and a message for each share. So it
# is left to data of at least 64 columns of 256 bins, with four such columns in each share.
_LEAST_BINS, _LEAST_SHARE_BINS = 1 << 14, 1 << 10
_BINS_PER_PROPOSAL_WORD = 32  # With fewer, the proposals would add over a tenth to the traffic.


def count_drawn(params: Params, n_features: int) -> int:
    """How many features `colsample_bytree` leaves a tree."""
    return max(1, int(params.colsample_bytree * n_features))


class SharePlan:
    """How a fit's features are dealt. It is the same on all ranks, whatever their devices."""

    def __init__(self, params: Params, layout: BinLayout, n_ranks: int) -> None:
        features = layout.features
        self._offsets, self._sizes = features["offset"], features["size"].astype(np.int64)
        self._half_starts = layout.n_bins * np.arange(count_halves(params))[:, None]
        self._n_drawn = count_drawn(params, len(features))
        self.is_sampled = self._n_drawn < len(features)
        self._is_common = np.zeros(len(features), bool)
        self._is_common[layout.noise_features] = features["categorical"].any()
        self._is_common[layout.byte_features[:1]] = True

        usual_bins = self._sizes.mean() * self._n_drawn
        proposal_words = PROPOSAL_WORDS + layout.category_set_words
        per_rank = max(_LEAST_SHARE_BINS, _BINS_PER_PROPOSAL_WORD * proposal_words)
        self.n_shares = n_ranks if usual_bins >= max(_LEAST_BINS, n_ranks * per_rank) else 1
        # Whether the histograms are packed at all, and if so the most bins that a share can have.
        self.is_packed = n_ranks > 1 and (self.n_shares > 1 or self.is_sampled)
        self.max_length = self._bound_length() if self.is_packed else 0
        self.n_packed_bins = self.n_shares * self.max_length  # for each build

    def deal(self, seed: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """For the tree with this seed: each feature's share, and each share's positions.

        The share is -1 for a common feature, and `n_shares` for one that is not sent.
        """
        is_dealt = draw_features(len(self._sizes), self._n_drawn, seed) & ~self._is_common
        sizes = self._sizes * is_dealt
        before = np.cumsum(sizes) - sizes
        shares = np.where(is_dealt, before * self.n_shares // max(sizes.sum(), 1), self.n_shares)
        shares[self._is_common] = -1
        # Bin 0 is listed first in any case, as without byte columns a dummy holds the root's sums.
        common = np.union1d([0], self._positions_of(self._is_common))
        own = (self._positions_of(shares == share) for share in range(self.n_shares))
        return shares, [(self._half_starts + np.append(common, one)).ravel() for one in own]

    def _positions_of(self, is_listed: np.ndarray) -> np.ndarray:
        sizes = self._sizes[is_listed]
        starts = self._offsets[is_listed] - (np.cumsum(sizes) - sizes)
        return np.repeat(starts, sizes) + np.arange(sizes.sum())

    def _bound_length(self) -> int:
        if not self.is_sampled:
            return max(map(len, self.deal(0)[1]))
        # At worst a tree draws the largest features, and the very largest begins at a share's end.
        largest = np.sort(self._sizes[~self._is_common])[-self._n_drawn :]
        dealt = largest.sum() // self.n_shares + largest[-1:].sum()
        in_half = 1 + self._sizes[self._is_common].sum() + min(dealt, largest.sum())
        return int(in_half) * len(self._half_starts)


class HistogramExchange:
    """One rank's part in summing a step's histograms. All ranks use theirs in step."""

    def __init__(
        self, plan: SharePlan, n_builds: int, is_held: Array, device: Device, collective: Collective
    ) -> None:
        """`is_held` is `TreeBuffers.is_held`, which is kept up to date."""
        self._plan, self._is_held = plan, is_held
        self._device, self._collective = device, collective
        self._share = collective.rank if plan.n_shares > 1 else 0
        self._positions = device.xp.zeros((plan.n_shares, plan.max_length), np.int64)
        self._packed = device.xp.empty(n_builds * plan.n_packed_bins * 2, np.int64)
        self._length = 0

    def begin_tree(self, seed: int) -> None:
        plan = self._plan
        if not plan.is_packed or (self._length and not plan.is_sampled):
            return
        shares, listed = plan.deal(seed)
        positions = np.zeros(self._positions.shape, np.int64)
        for row, own in zip(positions, listed, strict=True):
            row[: len(own)] = own
        self._positions[...] = self._device.asarray(positions)
        self._is_held[...] = self._device.asarray((shares == self._share) | (shares < 0))
        # A recording fixes the length for all trees.
        self._length = max(map(len, listed)) if self._collective.sums_on_host else plan.max_length

    def sum(self, histograms: Array) -> None:
        """Sum the bins of the features that this rank holds, in int64 [build, bin, 2]."""
        if not self._plan.is_packed:
            self._collective.allreduce(histograms)
            return
        shape = self._plan.n_shares, len(histograms), self._length, 2
        packed = self._packed[: np.prod(shape)].reshape(shape)
        self._device.pack_bins(histograms, self._positions, packed)
        if self._plan.n_shares > 1:
            self._collective.reduce_scatter(packed)
        else:
            self._collective.allreduce(packed)
        self._device.unpack_bins(packed[self._share], self._positions[self._share], histograms)
