"""From the engine's books to a `Tree`."""

import numpy as np

from gpugbm.data.binned import Binning
from gpugbm.tree import LEAF, Tree
from gpugbm_kernels.cpu.assembly import describe_nodes, order_nodes

_DTYPES = ("i4", "f8", "?", "i4", "f8", "f8", "i8", "f8")  # of a tree's arrays, in order


def assemble(
    states: np.ndarray, nodes: np.ndarray, counts: np.ndarray, sets: np.ndarray, binning: Binning
) -> tuple[Tree, np.ndarray]:
    """The tree, and the number that each of its nodes had in the books."""
    numbers = np.empty(len(nodes), np.int64)
    numbers = numbers[: order_nodes(states, nodes, numbers)]
    arrays = tuple(np.empty(len(numbers), dtype) for dtype in _DTYPES)
    describe_nodes(states, nodes, counts, binning.features, binning.edges, numbers, arrays)
    categories = {}
    if sets.size:
        features = binning.features[arrays[0]]
        for node in np.flatnonzero((arrays[0] != LEAF) & (features["categorical"] != 0)).tolist():
            words, n_bits = sets[numbers[node]].view(np.uint8), features["n_bins"][node]
            bits = np.unpackbits(words, count=n_bits, bitorder="little")
            categories[node] = np.flatnonzero(bits).astype(np.int32)
    return Tree(*arrays, categories=categories), numbers  # type: ignore[misc]
