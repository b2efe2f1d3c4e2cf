"""Launches the kernels of a tree's stages on the current stream.

A CUDA graph fixes every launch's grid and arguments. So grids are sized for the most work that a
stage could have, and each kernel reads how much it really has from device memory: from
`TreeBuffers.state`, or from the `spans` that `cuda/growth.py` describes.
"""

from typing import Any

import cupy as cp
import numpy as np

from gpugbm_kernels.cuda import growth, partition, split
from gpugbm_kernels.cuda.histogram import HistogramBuilder
from gpugbm_kernels.cuda.jit import BLOCK_DIM, launch, view
from gpugbm_kernels.cuda.launch_shapes import MAX_ROWS_PER_LANE, SHAPES, grid_to_fill
from gpugbm_kernels.layout import BinnedMatrix, RowBuffers, Stage, TreeBuffers
from gpugbm_kernels.warp import WARP_SIZE


class StageLauncher:
    """Holds the kernels' arguments and grids, which are the same for every tree of a fit."""

    def __init__(self, bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers) -> None:
        self._spans = cp.zeros((len(buffers.nodes) + len(buffers.builds) + 1, 2), np.int64)
        self._views = view(bins), view(rows), view(buffers), view(self._spans)
        self._histograms = HistogramBuilder(bins, rows, buffers)
        self._n_chunks = count_slices_and_chunks(0, len(buffers.features))[1]
        self._n_categorical_chunks = buffers.candidates.shape[1] - self._n_chunks
        self._row_blocks = grid_to_fill(SHAPES.row_blocks_per_sm)
        # With few rows, tiles shrink so that every warp of the grid still gets one.
        per_lane = rows.scores.shape[1] // (self._row_blocks * BLOCK_DIM)
        self._tile_size = WARP_SIZE * min(max(per_lane, 1), SHAPES.rows_per_lane, MAX_ROWS_PER_LANE)

    def run(self, stage: Stage, width: int = 0) -> None:
        bins, rows, buffers, spans = self._views
        match stage:
            case Stage.COUNT_EXPONENTS:
                self._histograms.count_exponents()
            case Stage.START_TREE:
                launch(growth.start_tree, 1, WARP_SIZE, rows, buffers, spans)
            case Stage.BUILD_HISTOGRAMS:
                self._histograms.build(self._spans, width)
            case Stage.TOTAL_ROOT:
                launch(growth.total_root, 1, 1, buffers, bins.columns)
            case Stage.SEARCH_NUMBERS:
                self._launch_warps(split.search_numbers, width * self._n_chunks)
            case Stage.SEARCH_CATEGORIES:
                self._launch_warps(split.search_categories, 2 * width * self._n_categorical_chunks)
            case Stage.PICK_SPLITS:
                self._launch_warps(split.pick_splits, 2 * width)
            case Stage.CHOOSE_NODES:
                launch(
                    growth.choose_nodes, 1, WARP_SIZE, rows, buffers, spans, width, self._tile_size
                )
            case Stage.PARTITION:
                launch(
                    partition.partition, self._row_blocks, BLOCK_DIM, *self._views, self._tile_size
                )
            case Stage.PLAN_BUILDS:
                launch(growth.plan_builds, 1, WARP_SIZE, rows, buffers, spans, width)
            case Stage.REACH_LEAVES:
                launch(growth.plan_leaves, 1, WARP_SIZE, rows, buffers, spans, self._tile_size)
                launch(
                    partition.reach_leaves,
                    self._row_blocks,
                    BLOCK_DIM,
                    *self._views,
                    self._tile_size,
                )

    def _launch_warps(self, kernel: Any, n_warps: int) -> None:
        """Launch a kernel of `cuda/split.py` with at least `n_warps` warps."""
        per_block = split.WARPS_PER_BLOCK
        launch(kernel, -(-n_warps // per_block), per_block * WARP_SIZE, self._views[2])


def count_slices_and_chunks(n_rows: int, n_features: int) -> tuple[int, int]:
    """One row slice, and a warp for each feature up to `SHAPES.search_chunks`."""
    return 1, min(n_features, SHAPES.search_chunks)
