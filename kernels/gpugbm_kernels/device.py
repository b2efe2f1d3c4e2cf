"""What a device can do. `cpu` and `cuda` each implement this, with equal results."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import numpy as np

# A NumPy array on the CPU, a CuPy array on a GPU.
Array: TypeAlias = Any
Item = TypeVar("Item")
Result = TypeVar("Result")


class Device(Protocol):
    """Its methods take and give its own arrays. Work belongs inside `with device:`."""

    kind: str  # "cpu" or "cuda"
    name: str  # for people: "cpu (2 threads)"
    xp: ModuleType  # numpy or cupy

    def __enter__(self) -> Self: ...

    def __exit__(self, *error: object) -> None: ...

    def memory_if_short(self, n_bytes: int) -> int | None:
        """None if so many bytes can be allocated; otherwise how many are free."""

    def asarray(self, array: Array) -> Array:
        """An array of either device, on this one. Copies only if it has to."""

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply a function to each item, on several threads if that helps."""

    def exp(self, values: Array) -> Array:
        """`portable_math.exp` of each float64."""

    def log(self, values: Array) -> Array:
        """`portable_math.log` of each float64."""

    def add_leaf_values(self, forest: Any, rows: Array, scores: Array, first: int) -> None:
        """Add a `predict.Forest`, tree by tree, to `scores[:, first:]` of dense or sparse rows."""

    def find_leaves(self, forest: Any, rows: Array, leaves: Array) -> None:
        """Fill int32 `leaves[tree, row]` with the node that the row ends at."""

    def add_shap_values(
        self, nodes: Any, paths: Any, stack_shape: tuple[int, int], rows: Array, shap_values: Array
    ) -> None:
        """Add the Shapley values of dense rows to `shap_values[output, column, row]`."""

    def sort_queries(self, scores: Array, starts: Array, query: Array, order: Array) -> None:
        """Sort each query's stretch of `order` by falling score, and equal scores by index."""

    def compute_lambdas(self, rows: Any, query: Array, lambdas: Any) -> None:
        """Fill `ranking.Lambdas` with the LambdaMART gradients of `ranking.RankedRows` rows."""

    def write_sort_keys(self, block: Array, keys: Array) -> None:
        """Fill `keys[column, row]` with the `binary_search.sort_key` of `block[row, column]`."""

    def sort_runs(self, keys: Array, starts: np.ndarray, weights: Array | None) -> None:
        """Sort each run `keys[starts[i]:starts[i + 1]]`; its weights become running totals."""

    def search_runs(self, values: Array, starts: Array, runs: Array, wanted: Array) -> Array:
        """For each wanted int64, the first place in its sorted run that is not below it."""

    def list_distinct(self, keys: Array, starts: Array, found: Array) -> None:
        """Write each sorted run's first distinct keys to its row of `found`, as many as fit."""

    def bin_block(
        self,
        block: Array,
        features: Array,
        byte_features: Array,
        edges: Array,
        bins: Any,
        first: int,
    ) -> None:
        """Fill the zeroed byte columns of a `layout.BinnedMatrix` from row `first` on."""

    def bin_values(self, values: Array, indices: Array, features: Array, edges: Array) -> Array:
        """The int32 bin of each value, in the feature that `indices` names for it."""

    def mix_row_hashes(self, hashes: Array, words: Array) -> None:
        """Stir `words[row, :]`, which are uint32, into each row's int64 hash."""

    def add_byte_hashes(self, hashes: Array, by_column: Array, codes: Array) -> None:
        """Add the int64 `codes[column, byte]` of each row's bytes to its hash, which wraps."""

    def compute_gradients(
        self,
        loss: int,
        parameter: float,
        target: Array,
        weight: Array,
        scores: Array,
        gradients: Array,
    ) -> None:
        """Fill `layout.RowBuffers.gradients` for a `losses.Loss`. An empty `weight` is all ones."""

    def store_gradients(
        self, gradient: Array, hessian: Array, weight: Array, gradients: Array
    ) -> None:
        """As `compute_gradients`, from unweighted float64 arrays of [output, row]."""

    def sample_rows(self, gradients: Array, row_numbers: Array, seed: int, share: float) -> None:
        """Zero the gradients and hessians of the rows that are not drawn."""

    def count_slices_and_chunks(self, n_rows: int, n_features: int) -> tuple[int, int]:
        """Into how many shards of rows and chunks of features it likes a tree's work cut."""

    def make_engine(self, bins: Any, rows: Any, buffers: Any) -> "Engine":
        """An engine that works on these `layout` arrays."""


class Engine(Protocol):
    """A queue of the kernels that grow a tree. Nothing need have run before `wait` returns."""

    def begin(self, state: np.ndarray) -> None:
        """Set `TreeBuffers.state` for a new tree."""

    def run(self, stage: Any, width: int = 0) -> None:
        """Queue a `layout.Stage`, for a batch of at most `width` builds."""

    def replay(self, queue_work: Callable[[], None]) -> None:
        """Queue what a function does, which is recorded the first time. It must never wait."""

    def fetch(self, array: Array, length: int) -> np.ndarray:
        """The head of one of the books, on the host: good after `wait`, until more is queued."""

    def wait(self) -> None: ...

    def close(self) -> None:
        """Destroy the recordings. NCCL cannot let go of a communicator that one of them holds."""


def is_on_gpu(array: object) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def to_host(array: Array) -> np.ndarray:
    return array.get() if is_on_gpu(array) else np.asarray(array)
