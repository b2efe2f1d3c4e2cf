"""Gives the nodes of a grown tree new values, from a quantile of each leaf's residuals.

`selection` finds the quantiles, with a group for each leaf.
"""

import numpy as np

from gpugbm_kernels import warp
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.selection import value_of_key

SCRATCH_PER_NODE = 4  # float64 values, in `set_values`


@inlined
def group_of(nodes: Array, node_id: int) -> int:
    """A number below half that of the nodes, which no two leaves share.

    Right children have the even indices, so each has a number of its own. A left child takes over
    its parent's, and the root has 0.
    """
    ancestor = int64(node_id)
    while ancestor & 1:
        ancestor = int64(nodes[ancestor].parent)
    return ancestor >> 1


@inlined
def _clip(value: float, lower: float, upper: float) -> float:
    return lower if value < lower else upper if value > upper else value


@inlined
def set_values(
    state: np.record,
    nodes: Array,
    features: Array,
    quantiles: Array,
    max_step: float,
    scratch: Array,
) -> None:
    """Write each node's `value`, from the keys of the groups' `quantiles`. Warp-wide.

    No row ends at a split, so its value is the mean of its children's, weighted by their covers.
    Values are then clipped to `max_step`, and to what the monotone constraints allow: a monotone
    split divides its node's range midway between its children's values.
    """
    # The products pass through memory, so a GPU cannot fuse them into the sum.
    values, products, lowers, uppers = scratch[0], scratch[1], scratch[2], scratch[3]
    deepest = 0.0
    for node_id in warp.strided(state.n_nodes):
        deepest = max(deepest, np.float64(nodes[node_id].depth))
        lowers[node_id], uppers[node_id] = -max_step, max_step
    n_levels = int64(warp.reduce_max(deepest)) + 1

    for depth in range(n_levels - 1, -1, -1):
        for node_id in warp.strided(state.n_nodes):
            node = nodes[node_id]
            if node.depth != depth:
                continue
            cover = node.hessian / np.float64(state.hessian_scale)
            if node.kept_in_pass == state.n_passes:
                values[node_id] = (products[node.left] + products[node.left + 1]) / cover
            else:
                values[node_id] = value_of_key(quantiles[group_of(nodes, node_id)])
            products[node_id] = values[node_id] * cover
        warp.sync()

    for depth in range(n_levels):
        for node_id in warp.strided(state.n_nodes):
            node = nodes[node_id]
            if node.depth != depth:
                continue
            lower, upper, left = lowers[node_id], uppers[node_id], int64(node.left)
            node.value = _clip(values[node_id], lower, upper) * state.learning_rate
            if node.kept_in_pass != state.n_passes:
                continue
            lowers[left] = lowers[left + 1] = lower
            uppers[left] = uppers[left + 1] = upper
            middle = (_clip(values[left], lower, upper) + _clip(values[left + 1], lower, upper)) / 2
            if features[node.feature].monotone > 0:
                uppers[left] = lowers[left + 1] = middle
            elif features[node.feature].monotone < 0:
                lowers[left] = uppers[left + 1] = middle
        warp.sync()
