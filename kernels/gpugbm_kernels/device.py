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

    def asarray(self, array: Array) -> Array:
        """An array of either device, on this one. Copies only if it has to."""

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply a function to each item, on several threads if that helps."""

    def exp(self, values: Array) -> Array:
        """`formulas.exp` of each float64."""

    def log(self, values: Array) -> Array:
        """`formulas.log` of each float64."""

    def add_leaf_values(self, forest: Any, rows: Array, scores: Array, first: int) -> None:
        """Add a `predict.Forest`, tree by tree, to `scores[:, first:]` of dense or sparse rows."""

    def find_leaves(self, forest: Any, rows: Array, leaves: Array) -> None:
        """Fill int32 `leaves[tree, row]` with the node that the row ends at."""

    def add_shap_values(
        self, nodes: Any, paths: Any, stack_shape: tuple[int, int], rows: Array, credits: Array
    ) -> None:
        """Add the Shapley values of dense rows to `credits[output, column, row]`; see `shap`."""

    def sort_queries(self, scores: Array, starts: Array, query: Array, order: Array) -> None:
        """Sort each query's stretch of `order` by falling score, and equal scores by index."""

    def pull_pairs(self, rows: Any, query: Array, pulls: Any) -> None:
        """Fill `ranking.Pulls` with the LambdaMART gradients of `ranking.Ranked` rows."""


def is_on_gpu(array: object) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def to_host(array: Array) -> np.ndarray:
    return array.get() if is_on_gpu(array) else np.asarray(array)
