"""Queues a tree's stages on the current stream."""

import cupyx
import numpy as np

from gpugbm_kernels.cuda.graphs import GraphRecorder
from gpugbm_kernels.cuda.stages import StageLauncher
from gpugbm_kernels.layout import BinnedMatrix, RowBuffers, Stage, TreeBuffers


class CudaEngine(GraphRecorder):
    """Implements `gpugbm_kernels.device.Engine`, which documents the methods."""

    def __init__(self, bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers) -> None:
        super().__init__()
        self._stages = StageLauncher(bins, rows, buffers)
        self._state = buffers.state
        # A copy reads its source only when the stream gets to it, so each tree of a round has one.
        n_trees, self._n_outputs = len(rows.scores), len(rows.gradients)
        self._host_states = cupyx.empty_pinned((n_trees, 1), buffers.state.dtype)

    def begin(self, state: np.ndarray) -> None:
        pinned = self._host_states[state[0]["fold"] * self._n_outputs + state[0]["output"]]
        pinned[:] = state
        self._state.set(pinned, self._stream)

    def run(self, stage: Stage, width: int = 0) -> None:
        self._stages.run(stage, width)

    def wait(self) -> None:
        self._stream.synchronize()
