"""Predicts one row, or a few, on the calling thread: without a table, blocks or a device."""

from typing import Any

import numpy as np

from gpugbm.data.few_rows import read_few_rows
from gpugbm.model.model import Model
from gpugbm.objectives import links
from gpugbm_kernels.cpu import few_rows
from gpugbm_kernels.predict import Forest, SparseRows

_LINKS = {
    links.IDENTITY.name: few_rows.IDENTITY,
    links.LOG.name: few_rows.EXP,
    links.LOGIT.name: few_rows.SIGMOID,
    links.MULTINOMIAL_LOGIT.name: few_rows.SOFTMAX,
    links.SORTED.name: few_rows.IDENTITY,  # `predict` sorts its result.
}


def read(model: Model, X: Any) -> tuple[Forest, np.ndarray] | None:
    """The packed trees and the dense rows that they read, or None if X needs a table."""
    if not model.trees or model.link.name not in _LINKS:
        return None
    rows = read_few_rows(X, model.schema)
    if not isinstance(rows, SparseRows):
        return None if rows is None else (model.dense_forest, rows)
    forest = model.sparse_forest
    dense = np.zeros((len(rows.indptr) - 1, len(forest.columns)))
    if few_rows.check_and_scatter(rows, model.schema.n_features, forest.compact_index, dense):
        return forest, dense
    return None


def predict(
    model: Model, forest: Forest, rows: np.ndarray, trees: slice, link: links.Link
) -> np.ndarray:
    """The predictions for what `read` returned: float64 [row, output]."""
    out = np.empty((len(rows), model.n_outputs))
    few_rows.predict_rows(
        forest.nodes, forest.roots[trees], model.base_score, _LINKS[link.name], rows, out
    )
    if link == links.SORTED:
        out.sort(kind="stable")
    return out
