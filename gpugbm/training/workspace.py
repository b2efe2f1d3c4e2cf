"""How much a rank allocates to grow trees, and the allocation itself."""

from dataclasses import dataclass

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.bin_layout import BinLayout
from gpugbm.data.exact_sums import bits_per_row
from gpugbm.limits import MAX_LEAVES
from gpugbm.params import Params
from gpugbm.training.constraints import interaction_groups, monotone_directions
from gpugbm.training.count_weights import Repeats
from gpugbm.training.dataset import BinnedDataset
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.layout import (
    BUILD,
    CANDIDATE,
    N_EXPONENTS,
    NODE,
    PREFETCH_ROWS,
    SETTINGS,
    STATE,
    RowBuffers,
    TreeBuffers,
)

_BIN_BYTES = 16
_SEGMENT_BYTES = 8  # where a node's rows start and stop, in one row slice of `RowBuffers.segments`
_NODE_EXTRA_BYTES = 32  # its count, and its places in the lists of splits and of work
# A fit's first tables hold a full tree of depth 8, and more leaves if they stay this small.
_FIRST_LEAVES, _FIRST_BYTES = 1 << 8, 1 << 26
# Histograms never take more than these two, whatever the depth, unless three of them already do.
_BATCH_BYTES, _POOL_BYTES = 1 << 28, 1 << 29
_MOST_BUILDS = 1024
# A step costs a lone CPU next to nothing, so it takes batches that stay in its cache.
_CACHED_BATCH_BYTES = 1 << 22
_BEST_FIRST_BUILDS, _LONE_CPU_BEST_FIRST_BUILDS = 32, 4
# Each best-first step replays the tree so far, so a large tree takes larger batches, not more.
_BEST_FIRST_STEPS = 64
_MOST_NOISE_FEATURES, _LEAST_NOISE_BINS = 4, 24  # coarser bins differ by more than noise
_MOST_CATEGORICAL_CHUNKS = 64
# Weights within this many binades of each other fit the gradients' usual precision.
_FREE_WEIGHT_BITS = 6


@dataclass(frozen=True)
class Capacity:
    """The sizes of a tree's tables: the same on all ranks, and of no influence on the tree."""

    max_depth: int
    max_leaves: int
    # Whether the parameters allow more leaves, so that a tree that fills the tables needs larger.
    is_provisional: bool
    best_first: bool
    n_nodes: int
    n_builds: int  # histograms that one step builds
    n_slots: int  # histograms that are kept, for subtraction
    # Whether every level takes exactly one step, so that the host need never ask if a tree is done.
    is_fixed: bool


def plan_capacity(
    params: Params,
    n_global_rows: int,
    layout: BinLayout,
    device: Device,
    collective: Collective,
    outgrown: Capacity | None = None,
) -> Capacity:
    """The first tables of a fit, or those that follow `outgrown`.

    Most trees end far below what their parameters allow. So tables start small, and double in
    their leaves or their bytes, whichever gives more, each time that a tree fills them.
    """
    lone_cpu = collective.size == 1 and device.kind == "cpu"
    n_leaves, budget = _FIRST_LEAVES, _FIRST_BYTES
    if outgrown is not None:
        n_leaves, budget = 2 * outgrown.max_leaves, 2 * sum(buffer_bytes(outgrown, layout).values())
    capacity = _capacity_for(n_leaves, params, n_global_rows, layout, lone_cpu)
    while capacity.is_provisional:
        larger = _capacity_for(2 * capacity.max_leaves, params, n_global_rows, layout, lone_cpu)
        if sum(buffer_bytes(larger, layout).values()) > budget:
            break
        capacity = larger
    return capacity


def _capacity_for(
    room: int, params: Params, n_global_rows: int, layout: BinLayout, lone_cpu: bool
) -> Capacity:
    """For trees of at most `room` leaves."""
    max_leaves = min(params.max_leaves or MAX_LEAVES, MAX_LEAVES)
    max_depth = min(params.max_depth or max_leaves, max_leaves)
    full = min(1 << min(max_depth, 62), n_global_rows)  # leaves, were it not for `max_leaves`
    best_first = params.grow_policy == "lossguide" and max_leaves < min(full, MAX_LEAVES)
    is_provisional = room < min(full, max_leaves)
    max_leaves = room if is_provisional else max_leaves
    # Best-first growth may split twice as many nodes as it keeps, on speculation.
    n_leaves = 3 * max_leaves if best_first else min(full, max_leaves)
    widest = max(1, min(1 << min(max(max_depth - 2, 0), 62), n_leaves))

    histogram_bytes = layout.n_bins * _BIN_BYTES
    most = min(_MOST_BUILDS, _BATCH_BYTES // histogram_bytes)
    wanted = _CACHED_BATCH_BYTES // histogram_bytes if lone_cpu else most
    if best_first:
        wanted = min(wanted, _LONE_CPU_BEST_FIRST_BUILDS if lone_cpu else _BEST_FIRST_BUILDS)
        wanted = max(wanted, max_leaves // _BEST_FIRST_STEPS)
    n_builds = max(2, min(widest, wanted, most))
    n_slots = max(1, min(widest, _POOL_BYTES // histogram_bytes))
    fits_a_step = max_depth <= 16 and widest <= min(n_builds, n_slots)
    is_fixed = fits_a_step and not best_first and not is_provisional
    return Capacity(
        max_depth, max_leaves, is_provisional, best_first, 2 * n_leaves, n_builds, n_slots, is_fixed
    )


def buffer_bytes(capacity: Capacity, layout: BinLayout, n_slices: int = 1) -> dict[str, int]:
    per_node = NODE.itemsize + _NODE_EXTRA_BYTES + n_slices * _SEGMENT_BYTES
    return {
        "histograms": (capacity.n_builds + capacity.n_slots) * layout.n_bins * _BIN_BYTES,
        "nodes": capacity.n_nodes * (per_node + 4 * _count_set_words(layout.features)),
    }


def _count_set_words(features: np.ndarray) -> int:
    return -(-int((features["size"] * features["categorical"]).max()) // 32)


class Workspace:
    """A rank's arrays for growing trees. `allocate` adds those whose size follows the tree."""

    def __init__(
        self,
        params: Params,
        dataset: BinnedDataset,
        scores: Array,
        repeats: Repeats | None,
        refit: bool,
        device: Device,
        collective: Collective,
    ) -> None:
        self._params, self._dataset, self._layout = params, dataset, dataset.layout
        self._device, self._collective = device, collective
        self._n_slices, self._n_chunks = device.count_slices_and_chunks(
            dataset.info.n_rows, dataset.schema.n_features
        )
        self._extra_bits = max(
            0, _weight_spread(dataset.info.weight, collective) - _FREE_WEIGHT_BITS
        )
        self._repeats = repeats
        xp, (n_outputs, n_rows) = device.xp, scores.shape
        order = xp.zeros((3, n_rows + PREFETCH_ROWS), np.uint32)
        order[0, :n_rows] = xp.arange(n_rows, dtype=np.uint32)
        self.rows = RowBuffers(
            gradients=xp.empty((n_outputs, n_rows, 2), np.float32),
            scores=scores,
            order=order,
            segments=None,
            leaves=xp.empty(n_rows if refit else 0, np.int32),
            repeats=xp.empty(0, np.int64) if repeats is None else repeats.counts,
        )

    def plan(self, outgrown: Capacity | None = None) -> Capacity:
        n_rows = self._dataset.info.n_global_rows
        return plan_capacity(
            self._params, n_rows, self._layout, self._device, self._collective, outgrown
        )

    def count_bytes(self, capacity: Capacity) -> dict[str, int]:
        return buffer_bytes(capacity, self._layout, self._n_slices)

    def allocate(self, capacity: Capacity) -> tuple[RowBuffers, TreeBuffers]:
        params, schema, device = self._params, self._dataset.schema, self._device
        xp, features, n_bins = device.xp, self._layout.features.copy(), self._layout.n_bins
        features["monotone"] = monotone_directions(params.monotone_constraints, schema)
        categorical = np.flatnonzero(features["categorical"]).astype(np.int32)
        all_chunks = self._n_chunks + min(len(categorical), _MOST_CATEGORICAL_CHUNKS)
        buffers = TreeBuffers(
            settings=device.asarray(self._make_settings(capacity)),
            state=xp.zeros(1, STATE),
            features=device.asarray(features),
            categorical=device.asarray(categorical),
            noise_features=device.asarray(_choose_noise_features(features)),
            interactions=device.asarray(interaction_groups(params.interaction_constraints, schema)),
            exponents=xp.zeros((4 if self._repeats else 2, N_EXPONENTS), np.int64),
            nodes=xp.zeros(capacity.n_nodes, NODE),
            counts=xp.zeros(capacity.n_nodes, np.int64),
            category_sets=xp.zeros((capacity.n_nodes, _count_set_words(features)), np.uint32),
            splits=xp.zeros(capacity.n_nodes // 2, np.int32),
            builds=xp.zeros(capacity.n_builds, BUILD),
            heap=xp.zeros(capacity.max_leaves + 1 if capacity.best_first else 0, np.int32),
            histograms=xp.zeros((capacity.n_builds + capacity.n_slots, n_bins, 2), np.int64),
            candidates=xp.zeros((2 * capacity.n_builds, all_chunks), CANDIDATE),
        )
        segments = xp.zeros((self._n_slices, capacity.n_nodes, 2), np.int32)
        return self.rows._replace(segments=segments), buffers

    def _make_settings(self, capacity: Capacity) -> np.ndarray:
        params, dataset = self._params, self._dataset
        features_per_tree = max(1, int(params.colsample_bytree * dataset.schema.n_features))
        features_per_level = max(1, int(params.colsample_bylevel * features_per_tree))
        values = {
            "reg_lambda": params.reg_lambda,
            "reg_alpha": params.reg_alpha,
            "min_child_weight": params.min_child_weight,
            "min_split_loss": params.min_split_loss,
            "max_delta_step": params.max_delta_step or np.inf,
            "max_depth": capacity.max_depth,
            "max_leaves": capacity.max_leaves,
            "best_first": capacity.best_first,
            "smaller_by_rows": self._collective.size == 1,
            "extra_bits": self._extra_bits,
            "max_row_bits": bits_per_row(dataset.info.n_global_rows),
            "repeats_per_observation": self._repeats.per_observation if self._repeats else 1.0,
            "features_per_tree": features_per_tree,
            "features_per_level": features_per_level,
            "features_per_node": max(1, int(params.colsample_bynode * features_per_level)),
            "n_chunks": self._n_chunks,
        }
        return np.array([tuple(values[name] for name in SETTINGS.names or ())], SETTINGS)


def _choose_noise_features(features: np.ndarray) -> np.ndarray:
    n_bins = features["n_bins"] * (features["categorical"] == 0)
    finest = np.argsort(-n_bins, kind="stable")[:_MOST_NOISE_FEATURES]
    return finest[n_bins[finest] >= _LEAST_NOISE_BINS].astype(np.int32)


def _weight_spread(weight: Array | None, collective: Collective) -> int:
    """The binades between the 1st and the 99th percentile of the weights."""
    if weight is None:
        return 0
    exponents = to_host((weight.view(np.int64) >> 52).astype(np.int16))
    totals = np.cumsum(collective.allreduce(np.bincount(exponents, minlength=2048)))
    low, high = np.searchsorted(totals, [totals[-1] // 100 + 1, totals[-1] - totals[-1] // 100])
    return int(high - low)
