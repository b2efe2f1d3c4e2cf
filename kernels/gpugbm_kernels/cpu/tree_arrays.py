"""Turns the `layout.NODE` table of a finished tree into the arrays of a model's tree.

This runs on the host, whichever device grew the tree.
"""

import numpy as np

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.intrinsics import int64
from gpugbm_kernels.layout import NONE


@kernel
def order_breadth_first(states: np.ndarray, nodes: np.ndarray, node_ids: np.ndarray) -> int:
    """List the tree's nodes in `node_ids`, breadth first, and return how many there are.

    Unlike the order of the table, this one does not depend on batching. It leaves out the children
    of speculative splits that were dropped.
    """
    node_ids[0], size, i = 0, 1, 0
    while i < size:
        node = nodes[node_ids[i]]
        if node.kept_in_pass == states[0].n_passes:
            node_ids[size], node_ids[size + 1] = node.left, node.left + 1
            size += 2
        i += 1
    return size


@kernel
def fill_tree_arrays(
    states: np.ndarray,
    nodes: np.ndarray,
    leaf_counts: np.ndarray,
    features: np.ndarray,
    edges: np.ndarray,
    node_ids: np.ndarray,
    out: tuple[np.ndarray, ...],
) -> None:
    """Write one element of each array in `out` for each of `node_ids`, undoing the fixed point.

    It goes backwards, so that children's counts are known before their parent's. In breadth-first
    order, the last split has the last two nodes as its children, and so on.
    """
    feature, threshold, missing_left, left, value, gain, count, cover = out
    state, child = states[0], len(node_ids)
    gradient_scale = np.float64(state.gradient_scale)
    hessian_scale = np.float64(state.hessian_scale)
    for i in range(len(node_ids) - 1, -1, -1):
        node = nodes[node_ids[i]]
        value[i], cover[i] = node.value, node.hessian / hessian_scale
        if node.kept_in_pass != state.n_passes:
            feature[i] = left[i] = NONE
            threshold[i], missing_left[i], gain[i] = 0.0, False, 0.0
            count[i] = leaf_counts[node_ids[i]]
            continue
        child -= 2
        split_feature = features[node.feature]
        feature[i], left[i], missing_left[i] = node.feature, child, node.missing_left != 0
        threshold[i] = 0.0 if split_feature.categorical else edges[split_feature.offset + node.bin]
        gain[i] = node.gain * (hessian_scale / (gradient_scale * gradient_scale))
        count[i] = count[child] + count[child + 1]


@kernel
def list_categories(
    split_features: np.ndarray,
    node_ids: np.ndarray,
    category_sets: np.ndarray,
    features: np.ndarray,
    splits: np.ndarray,
    codes: np.ndarray,
) -> int:
    """List the codes that go left at each categorical split, and return the number of splits.

    The bit set 0b1101 gives 0, 2 and 3. `splits`, int64 [split, 3], gets each one's index in
    `node_ids`, and where its codes start and stop in `codes`,
    which needs room for one more.
    """
    n_splits = n_codes = 0
    for i in range(len(node_ids)):
        if split_features[i] == NONE or not features[split_features[i]].categorical:
            continue
        words, start = category_sets[node_ids[i]], n_codes
        # A later bit is for missing values.
        for code in range(np.uint32(features[split_features[i]].n_bins)):
            codes[np.uint64(n_codes)] = code
            n_codes += int64(words[code >> 5]) >> (int64(code) & 31) & 1
        splits[n_splits, 0], splits[n_splits, 1], splits[n_splits, 2] = i, start, n_codes
        n_splits += 1
    return n_splits
