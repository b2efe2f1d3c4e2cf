"""Walks rows down packed trees (see `predict`) on a GPU. `Device` documents the arguments."""

from typing import Any

from numba import uint64

from gpugbm_kernels.binary_search import lower_bound
from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
from gpugbm_kernels.cuda.warp import FULL_MASK
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import inlined
from gpugbm_kernels.predict import Forest, SparseRows, branching_step, column_of, descend, is_leaf
from gpugbm_kernels.warp import WARP_SIZE

_FULL_GRID = 1 << 17  # 32 warps for each multiprocessor of a large GPU, which hide a walk's waits


@inlined
def _lanes_per_score(n_rows: int, n_trees: int, n_outputs: int) -> int:
    """How many lanes share a score's trees: a power of two, up to a warp.

    With a thread for each score, a small batch would leave most multiprocessors idle. So would wide
    data from the host, of which a block has few rows.
    """
    n_lanes = 1
    while (
        n_lanes < WARP_SIZE
        and 2 * n_lanes * n_outputs <= n_trees
        and n_lanes * n_rows * n_outputs < _FULL_GRID
    ):
        n_lanes *= 2
    return n_lanes


@inlined
def _dense_leaf(forest: Forest, tree: int, rows: Array, row: int) -> int:
    return descend(forest.nodes, forest.roots[tree], rows, uint64(row))


@inlined
def _sparse_leaf(forest: Forest, tree: int, rows: SparseRows, row: int) -> int:
    node = forest.roots[tree]
    while not is_leaf(forest.nodes, node):
        value = _entry(rows, row, forest.columns[column_of(forest.nodes, node)])
        node = branching_step(forest.nodes, node, value)
    return node


@inlined
def _entry(rows: SparseRows, row: int, column: int) -> float:
    """A sparse row's value in a column, by binary search."""
    end = rows.indptr[row + 1]
    i = lower_bound(rows.indices, rows.indptr[row], end, column)
    return rows.values[i] if i < end and rows.indices[i] == column else 0.0


def _kernels(name: str, leaf_of: Any) -> tuple[Any, Any]:
    """Make the kernels for dense or for sparse rows, whose leaves `leaf_of` finds."""

    def add(forest: Forest, rows: Any, n_rows: int, scores: Array, first: int) -> None:
        """Some neighbouring lanes update one score: see `_lanes_per_score`.

        Each lane walks another tree. Then all add the values in the order of the trees, so that the
        sum rounds as a CPU's does. A lane with nothing to walk must still take part in the
        shuffles, and gives -0.0, the one number whose addition changes no bits.
        """
        n_trees, n_outputs = len(forest.roots), len(scores)
        n_lanes = _lanes_per_score(n_rows, n_trees, n_outputs)
        score_id, lane = divmod(cuda.grid(1), n_lanes)
        output, row = divmod(score_id, n_rows)
        has_score = output < n_outputs
        score = scores[output, first + row] if has_score else 0.0
        for first_tree in range(0, n_trees, n_lanes * n_outputs):
            tree, value = first_tree + lane * n_outputs + output, -0.0
            if has_score and tree < n_trees:
                value = forest.nodes.values[leaf_of(forest, tree, rows, row)]
            if n_lanes == 1:
                score += value
            else:
                source = cuda.laneid - lane
                while source < cuda.laneid - lane + n_lanes:  # A `range` takes twice the work.
                    score += cuda.shfl_sync(FULL_MASK, value, source)
                    source += 1
        if has_score and lane == 0:
            scores[output, first + row] = score

    def find(forest: Forest, rows: Any, leaves: Array) -> None:
        """A thread writes the leaf of one row in one tree."""
        tree, row = divmod(cuda.grid(1), leaves.shape[1])
        if tree < len(leaves):
            leaves[tree, row] = leaf_of(forest, tree, rows, row) - forest.roots[tree]

    # Numba's cache goes by name, so the dense and the sparse kernels must not share one.
    add.__qualname__, find.__qualname__ = f"_add_{name}", f"_find_{name}"
    return kernel(add), kernel(find)


_add_dense, _find_dense = _kernels("dense", _dense_leaf)
_add_sparse, _find_sparse = _kernels("sparse", _sparse_leaf)


def add_leaf_values(forest: Forest, rows: Array | SparseRows, scores: Array, first: int) -> None:
    sparse = isinstance(rows, SparseRows)
    add, n_rows = (_add_sparse, len(rows.indptr) - 1) if sparse else (_add_dense, len(rows))
    n_threads = n_rows * len(scores) * _lanes_per_score(n_rows, len(forest.roots), len(scores))
    launch(add, grid_for(n_threads), BLOCK_DIM, forest, rows, n_rows, scores, first)


def find_leaves(forest: Forest, rows: Array | SparseRows, leaves: Array) -> None:
    find = _find_sparse if isinstance(rows, SparseRows) else _find_dense
    launch(find, grid_for(leaves.size), BLOCK_DIM, forest, rows, leaves)
