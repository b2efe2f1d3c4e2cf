"""The trained model."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gpugbm import forest, model_file
from gpugbm.backend import select_device
from gpugbm.data.tables import Table, read_table
from gpugbm.links import to_target_scale
from gpugbm.model import Model
from gpugbm.tree import LEAF
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.predict import Forest

# Under "auto", host rows go to a GPU only for this many walks down a tree: about a second of one
# core, which is also what starting CUDA costs.
_LEAST_GPU_WALKS = 1 << 27
_IMPORTANCES = ("gain", "cover", "splits")


class Booster(Model):
    """A trained model. It never changes, and needs neither a GPU nor a cluster.

    Take one from a fitted estimator's `booster_`, or from `Booster.load`.
    """

    def __repr__(self) -> str:
        best = "" if self.best_iteration is None else f" (best {self.best_iteration})"
        return (
            f"<Booster {self._objective}: {self.n_rounds} rounds{best}, "
            f"{self._schema.n_features} features, {self.n_outputs} output{'s' * (self.n_outputs > 1)}>"
        )

    def predict(
        self,
        X: Any,
        *,
        raw: bool = False,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> Array:
        """Predict on the target's scale, so probabilities for a classifier."""
        table = read_table(X, self._schema)
        trees = self._tree_range(iteration_range)
        margin = self._read_margin(base_margin, table)
        with _choose_device(device, n_jobs, table, trees.stop - trees.start) as chosen:
            packed = self._forest(trees, table, chosen)
            base_score = chosen.asarray(self._base_score)[:, None]

            def predict_block(rows: slice) -> Array:
                scores = chosen.xp.empty((self.n_outputs, rows.stop - rows.start))
                scores[...] = base_score if margin is None else chosen.asarray(margin[rows]).T
                if packed is not None:
                    chosen.add_leaf_values(packed, forest.read_rows(table, rows, chosen), scores, 0)
                return (scores if raw else to_target_scale(self._link, scores, chosen)).T

            result = _collect(predict_block, table, (self.n_outputs,), np.float64, chosen)
        return result[:, 0] if self.n_outputs == 1 else result

    def apply(
        self,
        X: Any,
        *,
        iteration_range: tuple[int, int] | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> Array:
        """The leaf that each row reaches in each tree."""
        table = read_table(X, self._schema)
        trees = self._tree_range(iteration_range)
        n_trees = trees.stop - trees.start
        with _choose_device(device, n_jobs, table, n_trees) as chosen:
            packed = self._forest(trees, table, chosen)

            def apply_block(rows: slice) -> Array:
                leaves = chosen.xp.empty((rows.stop - rows.start, n_trees), np.int32)
                if packed is not None:
                    chosen.find_leaves(packed, forest.read_rows(table, rows, chosen), leaves)
                return leaves

            return _collect(apply_block, table, (n_trees,), np.int32, chosen)

    def feature_importances(self, kind: str = "gain") -> np.ndarray:
        """Each feature's share of the splits that predictions use."""
        if kind not in _IMPORTANCES:
            raise ValueError(f"kind must be one of {_IMPORTANCES}, not {kind!r}.")
        totals = np.zeros(self._schema.n_features)
        for tree in self._used_trees:
            splits = tree.feature != LEAF
            np.add.at(
                totals, tree.feature[splits], 1 if kind == "splits" else getattr(tree, kind)[splits]
            )
        return totals / (totals.sum() or 1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, atomically and exact to the bit."""
        model_file.write(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Booster:
        """Read a model that `save` wrote."""
        return model_file.read(cls, path)

    def _to_document(self) -> dict[str, Any]:
        return model_file.to_document(self)

    @classmethod
    def _from_document(cls, document: Any) -> Booster:
        return model_file.from_document(cls, document)

    def __getstate__(self) -> dict[str, Any]:
        return self._to_document()

    def __setstate__(self, document: dict[str, Any]) -> None:
        vars(self).update(vars(self._from_document(document)))

    def _tree_range(self, iteration_range: Any) -> slice:
        if iteration_range is None:
            return slice(0, len(self._used_trees))
        try:
            start, stop = map(operator.index, iteration_range)
        except (TypeError, ValueError):
            raise TypeError(
                f"iteration_range must be two integers (start, stop), not {iteration_range!r}."
            ) from None
        if not 0 <= start < stop <= self.n_rounds:
            raise ValueError(
                f"iteration_range needs 0 <= start < stop <= {self.n_rounds}, the number of "
                f"rounds, but is {iteration_range!r}."
            )
        return slice(start * self.n_outputs, stop * self.n_outputs)

    @cached_property
    def _packed(self) -> dict[bool, Forest]:
        """By whether it is for sparse rows."""
        return {}

    def _forest(self, trees: slice, table: Table, device: Device) -> Forest | None:
        if not self._trees:
            return None
        if table.is_sparse not in self._packed:
            self._packed[table.is_sparse] = forest.pack(self._trees, sparse=table.is_sparse)
        return forest.moved(forest.select_trees(self._packed[table.is_sparse], trees), device)

    def _read_margin(self, base_margin: Any, table: Table) -> Array | None:
        if base_margin is None:
            return None
        margin = np.asarray(to_host(base_margin), np.float64)
        if margin.ndim == 1:
            margin = margin[:, None]
        if margin.shape != (table.n_rows, self.n_outputs):
            raise ValueError(f"base_margin has shape {margin.shape}")
        return margin


def _choose_device(request: str, n_jobs: int | None, table: Table, walks_per_row: int) -> Device:
    if request == "auto" and not table.on_gpu and table.n_rows * walks_per_row < _LEAST_GPU_WALKS:
        request = "cpu"
    return select_device(request, n_jobs)


def _collect(
    compute: Callable[[slice], Array],
    table: Table,
    shape: tuple[int, ...],
    dtype: type,
    device: Device,
) -> Array:
    """The results of all blocks of rows, in one array that lies where the table does."""
    if table.on_gpu:
        import cupy

        result, move = cupy.empty((table.n_rows, *shape), dtype), cupy.asarray
    else:
        result, move = np.empty((table.n_rows, *shape), dtype), to_host

    def fill(rows: slice) -> None:
        result[rows] = move(compute(rows))

    forest.map_blocks(fill, table, int(np.prod(shape)), device)
    return result
