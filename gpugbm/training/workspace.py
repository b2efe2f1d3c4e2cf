"""Allocates the arrays that trees are grown in, as `gpugbm_kernels/layout.py` defines them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.exact_sums import bits_per_row
from gpugbm.data.meta_info import MetaInfo
from gpugbm.params import Params
from gpugbm.training.capacity import Capacity, buffer_bytes, plan_capacity
from gpugbm.training.column_shares import SharePlan, count_drawn
from gpugbm.training.constraints import interaction_groups, monotone_directions
from gpugbm.training.count_weights import Repeats
from gpugbm.training.dataset import BinnedDataset
from gpugbm.training.leaf_size import count_halves, simplify_leaf_size
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.layout import (
    BUILD,
    CANDIDATE,
    N_EXPONENTS,
    NODE,
    PREFETCH_ROWS,
    PROPOSAL_WORDS,
    SETTINGS,
    STATE,
    RowBuffers,
    TreeBuffers,
)

_MOST_CATEGORICAL_CHUNKS = 64
# The usual precision of the gradients covers weights that differ by up to 2 to this power. Each
# further doubling takes one more bit, or the light rows would round to zero.
_FREE_WEIGHT_BITS = 6


class RowStatistics(NamedTuple):
    """What the fixed point and the categorical search must know of one fold's training rows."""

    max_row_bits: int
    extra_bits: int
    repeats: Repeats | None


def describe_rows(info: MetaInfo, repeats: Repeats | None, collective: Collective) -> RowStatistics:
    """All ranks must call this together."""
    extra_bits = max(0, _weight_spread_bits(info.weight, collective) - _FREE_WEIGHT_BITS)
    return RowStatistics(bits_per_row(info.n_global_rows), extra_bits, repeats)


class Workspace:
    """One rank's arrays. Those with an item for each row are made once, and are in `rows`.

    Those whose size depends on the tree are made by `allocate`, and again if a tree fills them.
    With `refit`, a tree records each row's leaf in place of changing `scores`.

    The folds grow their trees in turn, so they share all arrays but `scores`.
    """

    def __init__(
        self,
        params: Params,
        dataset: BinnedDataset,
        scores: Array,
        is_training: Array,
        statistics: Sequence[RowStatistics],
        refit: bool,
        device: Device,
        collective: Collective,
    ) -> None:
        params = simplify_leaf_size(params, dataset.info)
        self._params, self._dataset, self._layout = params, dataset, dataset.layout
        self._device, self._collective = device, collective
        self._n_slices, self._n_chunks = device.count_slices_and_chunks(
            dataset.info.n_rows, dataset.schema.n_features
        )
        self.shares = SharePlan(params, dataset.layout, collective.size)
        self._statistics = statistics
        self._has_repeats = any(one.repeats for one in statistics)
        self._fold: int | None = None  # the one that the settings and the repeats are of
        xp, n_outputs, n_rows = device.xp, dataset.info.n_outputs, dataset.info.n_rows
        order = xp.zeros((3, n_rows + PREFETCH_ROWS), np.uint32)
        order[0, :n_rows] = xp.arange(n_rows, dtype=np.uint32)
        self.rows = RowBuffers(
            gradients=xp.empty((n_outputs, n_rows, 2), np.float32),
            unit_pairs=xp.zeros((count_halves(params) - 1, n_rows, 2), np.float32),
            scores=scores,
            order=order,
            segments=None,  # Its size depends on the number of nodes.
            leaves=xp.empty(n_rows if refit else 0, np.int32),
            repeats=xp.empty(n_rows if self._has_repeats else 0, np.int64),
            is_training=is_training,
        )

    def switch_to(self, fold: int) -> None:
        """Make the settings, repeats and unit pairs those of a fold, before it grows a tree."""
        if fold == self._fold:
            return
        if self._params.subsample == 1:
            self._mark_training_rows(fold)
        if self._has_repeats:
            repeats = self._statistics[fold].repeats
            self.rows.repeats[...] = 1 if repeats is None else repeats.counts
        settings = self._settings_by_fold[fold].view(np.uint8)  # CuPy cannot assign records.
        self._settings.view(np.uint8)[...] = settings
        self._fold = fold

    def sample_rows(self, fold: int, row_numbers: Array, seed: int) -> None:
        """Zero the gradients and the unit pairs of the rows that `subsample` does not draw."""
        self._mark_training_rows(fold)
        for pairs in (self.rows.gradients, self.rows.unit_pairs):
            if len(pairs):
                self._device.sample_rows(pairs, row_numbers, seed, self._params.subsample)

    def _mark_training_rows(self, fold: int) -> None:
        if len(self.rows.unit_pairs):
            is_training = self.rows.is_training[fold]
            self.rows.unit_pairs[0, :, 1] = is_training if len(is_training) else 1

    def plan(self, outgrown: Capacity | None = None) -> Capacity:
        n_rows = self._dataset.info.n_global_rows
        return plan_capacity(
            self._params, n_rows, self._layout, self._device, self._collective, outgrown
        )

    def count_bytes(self, capacity: Capacity) -> dict[str, int]:
        return buffer_bytes(capacity, self._layout, self._n_slices, self.shares.n_packed_bins)

    def allocate(self, capacity: Capacity) -> tuple[RowBuffers, TreeBuffers]:
        params, schema, device = self._params, self._dataset.schema, self._device
        xp, features, n_bins = device.xp, self._layout.features.copy(), capacity.n_bins
        features["monotone"] = monotone_directions(params.monotone_constraints, schema)
        categorical = np.flatnonzero(features["categorical"]).astype(np.int32)
        all_chunks = self._n_chunks + min(len(categorical), _MOST_CATEGORICAL_CHUNKS)
        n_words, n_shares = self._layout.category_set_words, self.shares.n_shares
        n_proposals = 2 * capacity.n_builds if n_shares > 1 else 0
        settings = [self._make_settings(capacity, one) for one in self._statistics]
        self._settings_by_fold = [device.asarray(one) for one in settings]
        self._settings, self._fold = device.asarray(settings[0].copy()), None
        buffers = TreeBuffers(
            settings=self._settings,
            state=xp.zeros(1, STATE),
            features=device.asarray(features),
            is_held=xp.ones(len(features), bool),
            categorical=device.asarray(categorical),
            noise_features=device.asarray(self._layout.noise_features),
            interactions=device.asarray(interaction_groups(params.interaction_constraints, schema)),
            exponents=xp.zeros((4 if self._has_repeats else 2, N_EXPONENTS), np.int64),
            nodes=xp.zeros(capacity.n_nodes, NODE),
            counts=xp.zeros(capacity.n_nodes, np.int64),
            category_sets=xp.zeros((capacity.n_nodes, n_words), np.uint32),
            splits=xp.zeros(capacity.n_nodes // 2, np.int32),
            builds=xp.zeros(capacity.n_builds, BUILD),
            queues=xp.zeros((2, capacity.max_leaves - 1 if capacity.best_first else 0), np.int32),
            histograms=xp.zeros((capacity.n_builds + capacity.n_kept, n_bins, 2), np.int64),
            candidates=xp.zeros((2 * capacity.n_builds, all_chunks), CANDIDATE),
            proposals=xp.zeros((n_proposals, n_shares, PROPOSAL_WORDS + n_words), np.int64),
        )
        segments = xp.zeros((self._n_slices, capacity.n_nodes, 2), np.int32)
        return self.rows._replace(segments=segments), buffers

    def _make_settings(self, capacity: Capacity, statistics: RowStatistics) -> np.ndarray:
        """A `SETTINGS` record, as an array of one."""
        params, dataset, repeats = self._params, self._dataset, statistics.repeats
        features_per_tree = count_drawn(params, dataset.schema.n_features)
        features_per_level = max(1, int(params.colsample_bylevel * features_per_tree))
        values = {
            "reg_lambda": params.reg_lambda,
            "reg_alpha": params.reg_alpha,
            "min_child_weight": params.min_child_weight,
            "min_split_loss": params.min_split_loss,
            "max_delta_step": params.max_delta_step or np.inf,
            "min_rows": params.min_samples_leaf or 0,
            "max_depth": capacity.max_depth,
            "max_leaves": capacity.max_leaves,
            "best_first": capacity.best_first,
            "smaller_by_rows": self._collective.size == 1,
            "has_idle_rows": params.subsample < 1 or dataset.folds is not None,
            "extra_bits": statistics.extra_bits,
            "max_row_bits": statistics.max_row_bits,
            "repeats_per_observation": repeats.per_observation if repeats else 1.0,
            "features_per_tree": features_per_tree,
            "features_per_level": features_per_level,
            "features_per_node": max(1, int(params.colsample_bynode * features_per_level)),
            "rank": self._collective.rank,
            "n_bins": self._layout.n_bins,
            "n_chunks": self._n_chunks,
        }
        return np.array([tuple(values[name] for name in SETTINGS.names or ())], SETTINGS)


def _weight_spread_bits(weight: Array | None, collective: Collective) -> int:
    """How many doublings lie between the 1st and the 99th percentile of all ranks' weights."""
    if weight is None:
        return 0
    # The weights are positive, so the 12 bits above a float64's fraction are just its exponent.
    exponents = to_host((weight.view(np.int64) >> 52).astype(np.int16))
    totals = np.cumsum(collective.allreduce(np.bincount(exponents, minlength=2048)))
    low, high = np.searchsorted(totals, [totals[-1] // 100 + 1, totals[-1] - totals[-1] // 100])
    return int(high - low)
