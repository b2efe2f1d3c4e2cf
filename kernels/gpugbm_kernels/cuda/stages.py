"""Launches the kernels of a tree's stages on the current stream.

A CUDA graph fixes every launch's grid and arguments. So grids are sized for the most work that a
stage could have, and each kernel reads how much it really has from device memory: from
`TreeBuffers.state`, or from the `spans` that `cuda/growth.py` describes.
"""

from typing import Any

import cupy as cp
import numpy as np

from gpugbm_kernels.cuda import growth, partition, split
from gpugbm_kernels.cuda.column_sample import ColumnSample
from gpugbm_kernels.cuda.exponents import count_exponents
from gpugbm_kernels.cuda.histogram import HistogramBuilder
from gpugbm_kernels.cuda.jit import BLOCK_DIM, launch, view
from gpugbm_kernels.cuda.launch_shapes import MAX_ROWS_PER_LANE, SHAPES, grid_to_fill
from gpugbm_kernels.layout import BinnedMatrix, RowBuffers, Stage, TreeBuffers
from gpugbm_kernels.warp import WARP_SIZE


class StageLauncher:
    """Holds the kernels' arguments and grids, which are the same for every tree of a fit."""

    def __init__(self, bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers) -> None:
        self._rows, self._buffers = rows, buffers
        self._has_idle_rows = bool(buffers.settings.get()[0]["has_idle_rows"])
        n_spans = (1 + self._has_idle_rows) * len(buffers.nodes) + len(buffers.builds)
        self._spans = cp.zeros((n_spans + 1, 2), np.int64)
        # With row counts, a row that counts is not idle, even if it has no gradient.
        pairs = rows.unit_pairs if len(rows.unit_pairs) else rows.gradients
        self._pair_words = view(pairs.view(np.int64)[:, :, 0])
        self._histogram_words = view(buffers.histograms.reshape(-1))
        self._views = view(bins), view(rows), view(buffers), view(self._spans)
        self._sample = ColumnSample(bins, buffers)
        self._histograms = HistogramBuilder(
            self._sample.bins, rows, buffers, self._spans, self._sample.is_needed
        )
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
                count_exponents(self._rows, self._buffers, self._row_blocks)
            case Stage.START_TREE:
                self._start_tree()
            case Stage.BUILD_HISTOGRAMS:
                self._histograms.build()
            case Stage.TOTAL_ROOT:
                launch(growth.total_root, 1, WARP_SIZE, buffers, bins.columns)
            case Stage.COMPLETE_COUNTS:
                arrays = bins.columns, self._sample.is_needed
                self._launch_warps(split.complete_counts, width * self._n_chunks, *arrays)
            case Stage.SEARCH_NUMBERS:
                arrays = self._histogram_words, self._sample.is_needed
                self._launch_warps(split.search_numbers, width * self._n_chunks, *arrays)
            case Stage.SEARCH_CATEGORIES:
                self._launch_warps(split.search_categories, 2 * width * self._n_categorical_chunks)
            case Stage.PICK_SPLITS:
                pick = (
                    split.pick_splits if self._n_categorical_chunks else split.pick_numeric_splits
                )
                self._launch_warps(pick, 2 * width)
            case Stage.ACCEPT_PROPOSALS:
                self._launch_warps(split.accept_proposals, -(-2 * width // WARP_SIZE))
            case Stage.CHOOSE_NODES:
                launch(
                    growth.choose_nodes, 1, WARP_SIZE, rows, buffers, spans, width, self._tile_size
                )
            case Stage.PARTITION:
                self._launch_tiles(partition.partition, *self._views)
            case Stage.PLAN_BUILDS:
                launch(growth.plan_builds, 1, WARP_SIZE, rows, buffers, spans)
            case Stage.REACH_LEAVES:
                launch(growth.plan_leaves, 1, WARP_SIZE, rows, buffers, spans, self._tile_size)
                self._launch_tiles(partition.reach_leaves, *self._views)

    def _start_tree(self) -> None:
        _, rows, buffers, spans = self._views
        launch(growth.start_tree, 1, WARP_SIZE, rows, buffers)
        if self._has_idle_rows:
            self._launch_tiles(partition.separate_idle_rows, rows, buffers, self._pair_words)
        launch(growth.plan_builds, 1, WARP_SIZE, rows, buffers, spans)
        self._sample.draw()
        if len(self._sample.sources):
            self._histograms.gather_columns(self._sample.sources)

    def _launch_tiles(self, kernel: Any, *arguments: Any) -> None:
        """Launch a kernel of `cuda/partition.py`."""
        launch(kernel, self._row_blocks, BLOCK_DIM, *arguments, self._tile_size)

    def _launch_warps(self, kernel: Any, n_warps: int, *more: Any) -> None:
        """Launch a kernel of `cuda/split.py` with at least `n_warps` warps."""
        per_block = split.WARPS_PER_BLOCK
        launch(kernel, -(-n_warps // per_block), per_block * WARP_SIZE, self._views[2], *more)


def count_slices_and_chunks(n_rows: int, n_features: int) -> tuple[int, int]:
    """A row slice for idle rows and one for the rest, and a warp for each feature, if few."""
    return 2, min(n_features, SHAPES.search_chunks)
