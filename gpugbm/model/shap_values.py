"""Runs the TreeSHAP kernel on blocks of rows, and arranges its interaction values as matrices.

The kernel keeps a row's values in the slots that `shap_paths.Pairs` describes. So its work and its
memory follow the trees, and only the result grows with the square of the number of columns.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from itertools import pairwise
from threading import Event

import numpy as np

from gpugbm.data.arrays import module_of
from gpugbm.data.blocks import ALL
from gpugbm.data.tables.base import Table
from gpugbm.model import blocks
from gpugbm.model.model import Model
from gpugbm.model.shap_paths import Pairs
from gpugbm_kernels.device import Array, Device

_LEVELS_PER_WALK = 4  # Pairing an edge with this many above it costs about as much as its visit.


def count_walks(model: Model, trees: slice, *, with_pairs: bool) -> int:
    """A row's work. TreeSHAP visits each node at each quadrature point, for about a walk's time."""
    if not model.trees:
        return 0
    n_depths, n_points = model.shap_tables.stack_shape
    n_visits = n_points * sum(len(tree.feature) for tree in model.trees[trees])
    return n_visits * (1 + with_pairs * n_depths // _LEVELS_PER_WALK)


def count_slots(model: Model, pairs: Pairs | None) -> int:
    return model.schema.n_features + 1 + (len(pairs.columns) // 2 if pairs else 0)


@contextmanager
def block_explainer(
    model: Model,
    trees: slice,
    table: Table,
    initial_scores: Callable[[slice], Array],
    device: Device,
    pairs: Pairs | None = None,
) -> Iterator[Callable[[slice], Array]]:
    """Yield a function that gives some rows' values: float64 [output, slot, row] on the device."""
    bias, expected = model.schema.n_features, np.zeros((model.n_outputs, 1))

    def start_block(rows: slice) -> Array:
        shape = (model.n_outputs, count_slots(model, pairs), rows.stop - rows.start)
        values = device.xp.zeros(shape)
        values[:, bias] = device.asarray(initial_scores(rows)) + device.asarray(expected)
        return values

    if not model.trees:
        yield start_block
        return
    host_paths, stack_shape, means = model.shap_tables
    expected[:, 0] = list(map(math.fsum, means[trees].reshape(-1, model.n_outputs).T))
    pair_slots = device.asarray(pairs.slots) if pairs else device.xp.empty((0, 0), np.uint32)
    n_walks, abandoned = count_walks(model, trees, with_pairs=pairs is not None), Event()

    def explain_block(rows: slice) -> Array:
        values, block = start_block(rows), device.asarray(table.dense(rows, ALL))
        for some in blocks.divide_rounds(trees, model.n_outputs, n_walks * len(block), device):
            if some.start > trees.start:
                device.wait()  # Python notices Ctrl-C only between waits.
            if abandoned.is_set():
                raise CancelledError
            its_paths = paths._replace(trees=paths.trees[some])
            device.add_shap_values(packed.nodes, its_paths, stack_shape, block, pair_slots, values)
        return values

    with (
        model.gpu_copies.on(device, model.dense_forest) as packed,
        model.gpu_copies.on(device, host_paths) as paths,
    ):
        try:
            yield explain_block
        finally:
            abandoned.set()  # After Ctrl-C, the other threads need not finish their blocks.


def write_matrices(values: Array, pairs: Pairs | None, matrices: Array) -> None:
    """Write `values`, [output, slot, row], into the zeroed `matrices`, [row, output, side, side].

    On the diagonal goes each column's main effect: its Shapley value less its interactions. These
    are subtracted one by one, as the order of a `sum` would depend on the device and the shape.
    """
    xp, side = module_of(matrices), matrices.shape[-1]
    main_effects = values[:, :side].copy()
    if pairs:
        columns, partners = xp.asarray(pairs.columns), xp.asarray(pairs.partners)
        interactions = values[:, xp.asarray(pairs.slots[pairs.columns, pairs.partners], np.int64)]
        matrices[:, :, columns, partners] = interactions.transpose(2, 0, 1)
        starts = np.flatnonzero(np.diff(pairs.columns, prepend=-1, append=-1))
        for start, stop in pairwise(starts.tolist()):
            main_effects[:, partners[start:stop]] -= interactions[:, start:stop]
    diagonal = xp.arange(side)
    matrices[:, :, diagonal, diagonal] = main_effects.transpose(2, 0, 1)
