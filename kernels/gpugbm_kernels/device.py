"""The interface between gpugbm and its kernels.

`cpu.CpuDevice` and `cuda.CudaDevice` implement `Device` and give the same bits, so the code above
them is written once. Growing a tree takes many kernels in a row, and has an interface of its own:
`Engine`.
"""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import numpy as np

# A NumPy array on the CPU, a CuPy array on a GPU.
Array: TypeAlias = Any
Item = TypeVar("Item")
Result = TypeVar("Result")
# From so many keys in the average run, a GPU sorts each run by itself, and not all of them at once.
LONG_RUN = 1 << 14


class Device(Protocol):
    """A CPU or one GPU, with the kernels that run on it.

    Use it inside `with device:`, which manages a CPU's threads or a GPU's stream. Unless a method
    says otherwise, its arrays are the device's own. On a GPU it may return before its work is done.
    """

    kind: str  # "cpu" or "cuda"
    name: str  # for display, such as "cpu (2 threads)"
    xp: ModuleType  # numpy or cupy

    def __enter__(self) -> Self: ...

    def __exit__(self, *error: object) -> None: ...

    def memory_if_short(self, n_bytes: int) -> int | None:
        """Return None if `n_bytes` can be allocated, and otherwise how many bytes are free."""

    def asarray(self, array: Array) -> Array:
        """Return an array of either device as one of this device, copying only if needed."""

    def fetch(self, array: Array) -> np.ndarray:
        """Queue a contiguous array's copy to the host, which is valid after the next wait.

        On a CPU it is the array itself.
        """

    def wait(self) -> None:
        """Return when the work of all earlier calls is done."""

    def make_recorder(self) -> "Recorder":
        """Return a recorder for work that consists of this device's methods and of `xp`'s."""

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply a function to each item: on all threads of a CPU, or one by one for a GPU."""

    def find_largest(self, values: Array, largest: Array) -> None:
        """Write to `largest`, int64 [line], the highest `sums.magnitude_bits` in each line.

        `values` is float64 [line, row].
        """

    def sum_in_units(self, values: Array, largest: Array, bits_per_row: int, totals: Array) -> None:
        """Write to `totals`, int64 [line, 2], each line's sums of `sums.in_units`.

        `largest` is from `find_largest`. A line gets zeros if that is not finite.
        """

    def exp(self, values: Array) -> Array:
        """Return `portable_math.exp` of each value, as a new float64 array."""

    def log(self, values: Array) -> Array:
        """Return `portable_math.log` of each value, as a new float64 array."""

    def add_leaf_values(self, forest: Any, rows: Array, scores: Array, first: int) -> None:
        """Add a forest's predictions for a block of rows to their raw scores, tree by tree.

        forest  `predict.Forest`, or a CPU's `ScanForest`; tree `t` is of output `t % n_outputs`
        rows    float32 or float64 [row, column], or `predict.SparseRows`
        scores  float64 [output, row], updated from row `first` on
        """

    def find_leaves(self, forest: Any, rows: Array, leaves: Array) -> None:
        """Write to `leaves`, int32 [tree, row], the leaf that each row reaches in each tree.

        Nodes are numbered within their tree. The other arguments are as in `add_leaf_values`.
        """

    def add_shap_values(
        self,
        nodes: Any,
        paths: Any,
        stack_shape: tuple[int, int],
        rows: Array,
        pair_slots: Array,
        shap_values: Array,
    ) -> None:
        """Add the Shapley values of a block of dense rows to `shap_values`.

        nodes, paths  `predict.Nodes` and `shap.Paths`
        stack_shape   the most levels, and the most quadrature points, of any tree
        rows          float32 or float64 [row, column]
        pair_slots    uint32 [column, column]: the slot for the interaction value of each two
                      columns that share a path, in either order. If empty, there are none
        shap_values   float64 [output, slot, row], updated. A column's slot is its position
        """

    def sort_queries(self, scores: Array, starts: Array, query: Array, order: Array) -> None:
        """Order the rows of each query by falling raw score, and ties by row number.

        scores  float64 [row], with each query's rows together
        starts  int64 [query + 1]: each query's first row
        query   int64 [row]: each row's query
        order   int64 [row], updated: `order[starts[q]:starts[q + 1]]` lists the rows of query q
        """

    def compute_lambdas(self, rows: Any, query: Array, lambdas: Any) -> None:
        """Write the LambdaMART gradients of `ranking.RankedRows` to a zeroed `ranking.Lambdas`.

        `query` is as in `sort_queries`.
        """

    def write_sort_keys(self, block: Array, keys: Array) -> None:
        """Write the `binary_search.sort_key` of `block[row, column]` to `keys[column, row]`.

        `keys` is int32 for values that are compared as float32, and int64 for float64.
        """

    def sort_runs(self, keys: Array, starts: np.ndarray, weights: Array | None) -> None:
        """Sort each run `keys[starts[i]:starts[i + 1]]` in place. `starts` is on the host.

        If there are int64 `weights`, one for each key, they are replaced with their running totals
        within each sorted run.
        """

    def search_runs(self, values: Array, starts: Array, runs: Array, wanted: Array) -> Array:
        """Return, for each `i`, the lower bound of `wanted[i]` in the sorted run `runs[i]`.

        Run `r` is `values[starts[r]:starts[r + 1]]`. The results are int64 indices into `values`.
        """

    def list_distinct(self, keys: Array, starts: Array, found: Array) -> None:
        """Write each sorted run's smallest distinct keys to `found`, int64 [run, key].

        It writes as many as fit, and leaves the rest of `found` as it was.
        """

    def sum_by_digit(
        self,
        keys: Array,
        groups: Array,
        weights: Array,
        intervals: Array,
        shift: int,
        counts: Array,
    ) -> int:
        """The first half of a pass of `selection`: overwrite `counts`, int64 [group, digit].

        keys, groups  int64 and int32 [key]
        weights       int64 [key], or empty if each key weighs 1
        intervals     as in `choose_digits`

        It returns how many keys later passes need, having moved those to the front of all three.
        """

    def choose_digits(self, counts: Array, level: int, shift: int, intervals: Array) -> None:
        """The second half: narrow the groups' `intervals`, given all ranks' `counts`.

        `intervals`, int64 [2, group], has each one's lowest key, and the weight that is wanted from
        there on. If that is 0, as at first, it follows from the `level`, which is in
        `selection.LEVEL_UNITS`. A group without keys gets the key of NaN.
        """

    def bin_block(
        self,
        block: Array,
        features: Array,
        byte_features: Array,
        edges: Array,
        bins: Any,
        first: int,
    ) -> None:
        """Bin a block of dense rows, for the features that are stored in byte columns.

        block          float32 or float64 [row, feature]
        features       `layout.FEATURE` [feature]
        byte_features  int32: the features of each byte column, one column after another
        edges          float64 [bin]: each bin's lowest value, laid out as a histogram is
        bins           `layout.BinnedMatrix`, written from row `first` on; it must start zeroed
        """

    def bin_values(self, values: Array, indices: Array, features: Array, edges: Array) -> Array:
        """Return the int32 bin of each `values[i]` within the feature `indices[i]`.

        This serves sparse input and sparse storage. The other arguments are as in `bin_block`.
        """

    def mix_row_hashes(self, hashes: Array, words: Array) -> None:
        """Mix each row's `words`, uint32 [row, word], into its hash in `hashes`, int64 [row]."""

    def add_byte_hashes(self, hashes: Array, by_column: Array, byte_hashes: Array) -> None:
        """Add the hash of each of a row's bytes to the row's hash, modulo 2 ** 64.

        hashes       int64 [row], updated
        by_column    uint8 [column, row], of a `layout.BinnedMatrix`
        byte_hashes  int64 [column, 256]: a hash for each value of each byte column
        """

    def compute_gradients(
        self,
        derivatives: Callable[[float, float, float], tuple[float, float]],
        setting: float,
        target: Array,
        weight: Array,
        scores: Array,
        gradients: Array,
    ) -> None:
        """Fill `gradients`, float32 [output, row, 2], with each row's gradient and hessian.

        They are `derivatives(setting, target, score)`, an `@inlined` function, times the weight.
        `target` and `scores` are float64 [output, row]. `weight` is float64 [row], or empty.
        """

    def compute_softmax_gradients(
        self, labels: Array, weight: Array, scores: Array, gradients: Array
    ) -> None:
        """As `compute_gradients`, for softmax. `labels` are the class codes, as float64 [row]."""

    def store_gradients(
        self, gradient: Array, hessian: Array, weight: Array, gradients: Array
    ) -> None:
        """As `compute_gradients`, from unweighted float64 arrays of [output, row]."""

    def compute_aft_terms(
        self, distribution: int, scale: float, bounds: Array, scores: Array
    ) -> Array:
        """Return each row's `survival.aft_terms`, as a new float64 array [3, row].

        `bounds` is float64 [2, row], and `scores` is float64 [row].
        """

    def sample_rows(self, gradients: Array, row_numbers: Array, seed: int, share: float) -> None:
        """Zero `layout.RowBuffers.gradients` for the rows that `subsample` leaves out.

        A row is kept with probability `share`, by a hash of `seed` and its number among the rows of
        all ranks. `row_numbers`, int64 [row], holds those numbers.
        """

    def pack_bins(self, histograms: Array, positions: Array, packed: Array) -> None:
        """Set `packed[share, build, i]` to `histograms[build, positions[share, i]]`.

        All three are int64. `positions` may be longer than `packed` is.
        """

    def unpack_bins(self, share: Array, positions: Array, histograms: Array) -> None:
        """The reverse of `pack_bins`, for one share and its positions."""

    def count_slices_and_chunks(self, n_rows: int, n_features: int) -> tuple[int, int]:
        """Return how many row slices and feature chunks suit this device; see `layout`."""

    def make_engine(self, bins: Any, rows: Any, buffers: Any) -> "Engine":
        """Return an engine for a `layout.BinnedMatrix`, `RowBuffers` and `TreeBuffers`."""

    # These methods work on the tree that an engine has just grown. `states`, `nodes`, `features`
    # and `category_sets` are its `layout.TreeBuffers`', and `leaves` is its `RowBuffers`'.

    def write_residuals(
        self,
        states: Array,
        nodes: Array,
        leaves: Array,
        target: Array,
        scores: Array,
        rows: Array,
        keys: Array,
        groups: Array,
    ) -> None:
        """Write the sort key of some rows' residuals, and `refit.group_of` their leaves.

        target, scores  float64 [output, row], of the tree's fold; or one target for all outputs
        rows            int32 [key], or empty for the first `len(keys)` rows
        keys, groups    int64 and int32 [key]
        """

    def refit_leaves(
        self,
        states: Array,
        nodes: Array,
        features: Array,
        quantiles: Array,
        max_step: float,
        leaves: Array,
        scores: Array,
    ) -> None:
        """Call `refit.set_values`, and add the leaves' new values to the fold's `scores`."""

    def list_branches(self, states: Array, nodes: Array, features: Array, edges: Array) -> Array:
        """Return the tree as `eval_rows.BRANCH` [node]. `edges` is as in `bin_block`."""

    def add_grown_tree(
        self, states: Array, branches: Array, category_sets: Array, rows: Any, scores: Array
    ) -> None:
        """Add the tree to the raw scores of `eval_rows.EvalRows`: float64 [fold, output, row]."""


class Recorder(Protocol):
    """Queues the same work again and again, at little cost: on a GPU, as a CUDA graph."""

    def replay(self, queue_work: Callable[[], None]) -> None:
        """Queue the work that `queue_work` queues, perhaps from a recording of an earlier call.

        The function must queue the same work each time, and must neither wait for the device nor
        copy to or from the host. An array that it makes and keeps is filled anew by each replay,
        and holds its values until this recorder is next used.
        """

    def close(self) -> None:
        """Destroy the recordings. NCCL cannot free a communicator while one of them uses it."""


class Engine(Recorder, Protocol):
    """A queue of the stages that grow a tree, which behaves as a CUDA stream does.

    Stages run in the order in which they were queued, but need not have run until `wait` returns.
    Only on a GPU are they in order with the device's other work, and with the next `begin`.
    """

    def begin(self, state: np.ndarray) -> None:
        """Start a new tree: copy a host array of one `layout.STATE` to `TreeBuffers.state`."""

    def run(self, stage: Any, width: int = 0) -> None:
        """Queue a `layout.Stage`, for a step that builds at most `width` histograms."""

    def wait(self) -> None:
        """Return when all queued work is done."""


def is_on_gpu(array: object) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def to_host(array: Array) -> np.ndarray:
    return array.get() if is_on_gpu(array) else np.asarray(array)
