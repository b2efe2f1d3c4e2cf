"""From the engine's buffers to a `Tree`."""

import numpy as np

from gpugbm.data.bin_layout import BinLayout
from gpugbm.model.tree import LEAF, Tree
from gpugbm_kernels.cpu.tree_arrays import fill_tree_arrays, order_breadth_first

# A tree's arrays, in the order in which `fill_tree_arrays` takes them.
_DTYPES = {"feature": "i4", "threshold": "f8", "missing_left": "?", "left": "i4"}
_DTYPES |= {"value": "f8", "gain": "f8", "count": "i8", "cover": "f8"}


def assemble(
    states: np.ndarray, nodes: np.ndarray, counts: np.ndarray, sets: np.ndarray, layout: BinLayout
) -> tuple[Tree, np.ndarray]:
    """The tree, and the number that each of its nodes had in the buffers."""
    numbers = np.empty(len(nodes), np.int64)
    numbers = numbers[: order_breadth_first(states, nodes, numbers)]
    arrays = {name: np.empty(len(numbers), dtype) for name, dtype in _DTYPES.items()}
    fill_tree_arrays(
        states, nodes, counts, layout.features, layout.edges, numbers, (*arrays.values(),)
    )
    categories = {}
    if sets.size:
        features = layout.features[arrays["feature"]]
        for node in np.flatnonzero(
            (arrays["feature"] != LEAF) & (features["categorical"] != 0)
        ).tolist():
            words, n_bits = sets[numbers[node]].view(np.uint8), features["n_bins"][node]
            bits = np.unpackbits(words, count=n_bits, bitorder="little")
            categories[node] = np.flatnonzero(bits).astype(np.int32)
    return Tree(**arrays, categories=categories), numbers
