"""How much a rank allocates to grow trees, and the allocation itself."""

from dataclasses import dataclass

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.binning import Binning
from gpugbm.data.shard import Shard
from gpugbm.data.sums import bits_per_row
from gpugbm.limits import MAX_LEAVES
from gpugbm.params import Params
from gpugbm.training.constraints import interaction_groups, monotone_directions
from gpugbm_kernels import layout
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.layout import Books, Rows

BIN_BYTES = 16
# Histograms never take more than these two, whatever the depth, unless three of them already do.
_BATCH_BYTES, _POOL_BYTES = 1 << 28, 1 << 29
_MOST_BUILDS = 1024
# A step costs a lone CPU next to nothing, so it takes batches that stay in its cache.
_CACHED_BATCH_BYTES = 1 << 22
_BEST_FIRST_BUILDS, _LONE_CPU_BEST_FIRST_BUILDS = 32, 4
# Each best-first step replays the tree so far, so a large tree takes larger batches, not more.
_BEST_FIRST_STEPS = 64
_MOST_GAUGES, _LEAST_GAUGE_BINS = 4, 24  # coarser bins differ by more than noise
_MOST_CATEGORICAL_CHUNKS = 64
# Weights within this many binades of each other fit the gradients' usual precision.
_FREE_WEIGHT_BITS = 6


@dataclass(frozen=True)
class Capacity:
    """The sizes of a tree's tables: the same on all ranks, and of no influence on the tree."""

    max_depth: int
    max_leaves: int
    best_first: bool
    n_nodes: int
    n_builds: int  # histograms that one step builds
    n_slots: int  # histograms that are kept, for subtraction
    # Whether every level takes exactly one step, so that the host need never ask if a tree is done.
    is_fixed: bool


def plan_capacity(
    params: Params, n_global_rows: int, binning: Binning, device: Device, collective: Collective
) -> Capacity:
    lone_cpu = collective.size == 1 and device.kind == "cpu"
    max_leaves = min(params.max_leaves or MAX_LEAVES, MAX_LEAVES)
    max_depth = min(params.max_depth or max_leaves, max_leaves)
    full = min(1 << min(max_depth, 62), n_global_rows)  # leaves, were it not for `max_leaves`
    best_first = params.grow_policy == "lossguide" and max_leaves < min(full, MAX_LEAVES)
    # Best-first growth may split twice as many nodes as it keeps, on speculation.
    n_leaves = 3 * max_leaves if best_first else min(full, max_leaves)
    widest = max(1, min(1 << min(max(max_depth - 2, 0), 62), n_leaves))

    histogram_bytes = binning.n_bins * BIN_BYTES
    most = min(_MOST_BUILDS, _BATCH_BYTES // histogram_bytes)
    wanted = _CACHED_BATCH_BYTES // histogram_bytes if lone_cpu else most
    if best_first:
        wanted = min(wanted, _LONE_CPU_BEST_FIRST_BUILDS if lone_cpu else _BEST_FIRST_BUILDS)
        wanted = max(wanted, max_leaves // _BEST_FIRST_STEPS)
    n_builds = max(2, min(widest, wanted, most))
    n_slots = max(1, min(widest, _POOL_BYTES // histogram_bytes))
    is_fixed = not best_first and max_depth <= 16 and widest <= min(n_builds, n_slots)
    return Capacity(max_depth, max_leaves, best_first, 2 * n_leaves, n_builds, n_slots, is_fixed)


def make_rows(
    scores: Array, capacity: Capacity, n_shards: int, refit: bool, device: Device
) -> Rows:
    xp, (n_outputs, n_rows) = device.xp, scores.shape
    order = xp.zeros((3, n_rows + layout.LOOKAHEAD), np.uint32)
    order[0, :n_rows] = xp.arange(n_rows, dtype=np.uint32)
    return Rows(
        gradients=xp.empty((n_outputs, n_rows, 2), np.float32),
        scores=scores,
        order=order,
        segments=xp.zeros((n_shards, capacity.n_nodes, 2), np.int32),
        leaves=xp.empty(n_rows if refit else 0, np.int32),
    )


def make_books(
    params: Params,
    shard: Shard,
    binning: Binning,
    capacity: Capacity,
    n_chunks: int,
    device: Device,
    collective: Collective,
) -> Books:
    xp, features = device.xp, binning.features.copy()
    features["monotone"] = monotone_directions(params.monotone_constraints, shard.schema)
    categorical = np.flatnonzero(features["categorical"]).astype(np.int32)
    n_words = -(-int(features["size"][categorical].max(initial=0)) // 32)
    all_chunks = n_chunks + min(len(categorical), _MOST_CATEGORICAL_CHUNKS)
    return Books(
        settings=device.asarray(_make_settings(params, shard, capacity, n_chunks, collective)),
        state=xp.zeros(1, layout.STATE),
        features=device.asarray(features),
        categorical=device.asarray(categorical),
        gauges=device.asarray(_choose_gauges(features)),
        interactions=device.asarray(
            interaction_groups(params.interaction_constraints, shard.schema)
        ),
        exponents=xp.zeros((2, layout.N_EXPONENTS), np.int64),
        nodes=xp.zeros(capacity.n_nodes, layout.NODE),
        counts=xp.zeros(capacity.n_nodes, np.int64),
        category_sets=xp.zeros((capacity.n_nodes, n_words), np.uint32),
        splits=xp.zeros(capacity.n_nodes // 2, np.int32),
        builds=xp.zeros(capacity.n_builds, layout.BUILD),
        heap=xp.zeros(capacity.max_leaves + 1 if capacity.best_first else 0, np.int32),
        histograms=xp.zeros((capacity.n_builds + capacity.n_slots, binning.n_bins, 2), np.int64),
        candidates=xp.zeros((2 * capacity.n_builds, all_chunks), layout.CANDIDATE),
    )


def _make_settings(
    params: Params,
    shard: Shard,
    capacity: Capacity,
    n_chunks: int,
    collective: Collective,
) -> np.ndarray:
    n_in_tree = max(1, int(params.colsample_bytree * shard.schema.n_features))
    n_in_level = max(1, int(params.colsample_bylevel * n_in_tree))
    values = {
        "reg_lambda": params.reg_lambda,
        "reg_alpha": params.reg_alpha,
        "min_child_weight": params.min_child_weight,
        "min_split_loss": params.min_split_loss,
        "max_delta_step": params.max_delta_step or np.inf,
        "max_depth": capacity.max_depth,
        "max_leaves": capacity.max_leaves,
        "best_first": capacity.best_first,
        "by_rows": collective.size == 1,
        "extra_bits": max(0, _weight_spread(shard.weight, collective) - _FREE_WEIGHT_BITS),
        "most_bits": bits_per_row(shard.n_global_rows),
        "n_in_tree": n_in_tree,
        "n_in_level": n_in_level,
        "n_in_node": max(1, int(params.colsample_bynode * n_in_level)),
        "n_chunks": n_chunks,
    }
    return np.array([tuple(values[name] for name in layout.SETTINGS.names or ())], layout.SETTINGS)


def _choose_gauges(features: np.ndarray) -> np.ndarray:
    n_bins = features["n_bins"] * (features["categorical"] == 0)
    finest = np.argsort(-n_bins, kind="stable")[:_MOST_GAUGES]
    return finest[n_bins[finest] >= _LEAST_GAUGE_BINS].astype(np.int32)


def _weight_spread(weight: Array | None, collective: Collective) -> int:
    """The binades between the 1st and the 99th percentile of the weights."""
    if weight is None:
        return 0
    exponents = to_host((weight.view(np.int64) >> 52).astype(np.int16))
    totals = np.cumsum(collective.allreduce(np.bincount(exponents, minlength=2048)))
    low, high = np.searchsorted(totals, [totals[-1] // 100 + 1, totals[-1] - totals[-1] // 100])
    return int(high - low)
