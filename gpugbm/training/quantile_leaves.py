"""Sets each leaf of a grown tree to an exact quantile of its rows' residuals, over all ranks."""

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.exact_sums import integer_weights
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.selection import select_quantiles
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import TreeBuffers


class QuantileLeaves:
    """For losses whose gradients say which way a prediction should move, but not how far.

    It serves one fold. `info` and the fold's raw `scores`, float64 [output, row], cover all rows,
    but only `rows` train, unless that is None. `levels` is one for all outputs, or one for each.
    """

    def __init__(
        self,
        levels: float | tuple[float, ...],
        max_delta_step: float | None,
        info: MetaInfo,
        scores: Array,
        rows: Array | None,
        device: Device,
        collective: Collective,
    ) -> None:
        self._max_step = float(max_delta_step or np.inf)
        self._info, self._scores = info, scores
        self._device, self._collective = device, collective
        self._rows = device.xp.empty(0, np.int32) if rows is None else rows
        self._n_keys = info.n_rows if rows is None else len(rows)
        weight = info.weight if info.weight is None or rows is None else info.weight[rows]
        self._weights = integer_weights(weight, collective)
        self.levels = levels if isinstance(levels, tuple) else (levels,) * len(scores)

    def refit(self, level: float, buffers: TreeBuffers, n_nodes: int, leaves: Array) -> None:
        """Give a tree of at most `n_nodes` its new values, and add those to the raw scores.

        `leaves` is each row's node, as int32 [row]. All ranks must call this together. It never
        waits for the device, so it can be recorded.
        """
        device, info, scores = self._device, self._info, self._scores
        state, nodes = buffers.state, buffers.nodes[:n_nodes]
        keys = device.xp.empty(self._n_keys, np.int64)
        groups = device.xp.empty(self._n_keys, np.int32)
        device.write_residuals(state, nodes, leaves, info.target, scores, self._rows, keys, groups)
        quantiles = select_quantiles(
            keys,
            groups,
            (n_nodes + 1) // 2,
            self._weights,
            level,
            info.n_global_rows,
            device,
            self._collective,
        )
        device.refit_leaves(
            state, nodes, buffers.features, quantiles, self._max_step, leaves, scores
        )
