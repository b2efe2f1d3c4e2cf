"""From the engine's books to a `Tree`."""

import numpy as np

from gpugbm.data.binned import Binning
from gpugbm.tree import LEAF, Tree
from gpugbm_kernels.cpu.ordering import order_nodes


def assemble(
    state: np.void, nodes: np.ndarray, counts: np.ndarray, sets: np.ndarray, binning: Binning
) -> tuple[Tree, np.ndarray]:
    """The kept nodes in breadth-first order, which no batching changes, and their old numbers."""
    numbers, totals = order_nodes(nodes, counts, state["n_nodes"], state["n_passes"])
    nodes = nodes[numbers]
    is_split = nodes["kept_in"] == state["n_passes"]
    features = binning.features[nodes["feature"]]
    is_categorical = is_split & (features["categorical"] != 0)
    is_numeric = is_split ^ is_categorical
    gradient_scale, hessian_scale = float(state["gradient_scale"]), float(state["hessian_scale"])
    tree = Tree(
        feature=np.where(is_split, nodes["feature"], np.int32(LEAF)),
        threshold=np.where(
            is_numeric, binning.edges[(features["offset"] + nodes["bin"]) * is_numeric], 0.0
        ),
        missing_left=is_split & (nodes["missing_left"] != 0),
        left=np.where(is_split, 2 * np.cumsum(is_split, dtype=np.int32) - 1, np.int32(LEAF)),
        value=nodes["value"].copy(),
        gain=np.where(is_split, nodes["gain"] * (hessian_scale / gradient_scale**2), 0.0),
        count=totals,
        cover=nodes["hessian"] / hessian_scale,
        categories={
            node: _list_bits(sets[numbers[node]], features["n_bins"][node])
            for node in np.flatnonzero(is_categorical).tolist()
        },
    )
    return tree, numbers


def _list_bits(words: np.ndarray, n_bits: int) -> np.ndarray:
    bits = np.unpackbits(words.view(np.uint8), count=n_bits, bitorder="little")
    return np.flatnonzero(bits).astype(np.int32)
