"""A trained model, as the rest of gpugbm sees it. Users hold it inside a `Booster`."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpugbm.data.schema import Schema
from gpugbm.data.tables.base import Mismatch
from gpugbm.model import class_labels, forest, scan_tables, shap_paths
from gpugbm.model.fit_record import FitRecord
from gpugbm.model.gpu_copies import GpuCopies
from gpugbm.model.tree import LEAF, Tree, count_codes_below
from gpugbm.objectives.links import LOGIT, Link
from gpugbm.objectives.registry import find_objective_type
from gpugbm.objectives.settings import spell_setting
from gpugbm_kernels.cpu.scan import ScanForest
from gpugbm_kernels.predict import Forest


class _TreeList(NamedTuple):
    """A linked list, so that the models of a fit's successive rounds share their earlier trees."""

    earlier: "_TreeList | None"
    trees: tuple[Tree, ...]


class Model:
    """Trees, and what is needed to read rows for them. It never changes once it is made.

    Prediction, explanation, export and training all work from these attributes.

    Attributes
    ----------
    schema : Schema
        The columns and categories of the training data.
    objective : str
        The name of the objective that it was trained with.
    objective_setting : float, list, dict or None
        That objective's setting as plain JSON: a number, such as a quantile's level, a list of
        several, or a dict if the setting has several fields.
    link : Link
        Turns raw scores into predictions.
    base_score : float64 [output]
        The raw scores before the first tree. A base margin replaces them.
    classes : ndarray or None
        A classifier's labels, in the order of its probabilities.
    best_iteration : int or None
        The last round that predictions use, counted from 0; None without early stopping.
    record : FitRecord or None
        Of the last fit that it came from; None if it was stored in format 1.
    gpu_copies : GpuCopies
        The packed forms that have been uploaded.
    """

    def __init__(
        self,
        schema: Schema,
        objective: str,
        objective_setting: Any,
        link: Link,
        base_score: Any,
        classes: Any = None,
        trees: Iterable[Tree] = (),
        best_iteration: int | None = None,
        record: FitRecord | None = None,
    ) -> None:
        self.schema = schema
        self.objective = objective
        self.objective_setting = objective_setting
        self.link = link
        self.base_score = np.array(base_score, np.float64)
        self.classes = None if classes is None else np.array(classes)
        if self.classes is not None:
            self.classes.flags.writeable = False
        self.best_iteration = None if best_iteration is None else int(best_iteration)
        self.record = record
        self.gpu_copies = GpuCopies()
        self._tree_list = _TreeList(None, tuple(trees))
        self._n_trees = len(self._tree_list.trees)

    @cached_property
    def n_outputs(self) -> int:
        return len(self.base_score)

    @cached_property
    def is_multilabel(self) -> bool:
        """Whether each output says if a row has one label. `classes` then numbers the labels."""
        return self.classes is not None and self.link == LOGIT and self.n_outputs > 1

    @property
    def n_rounds(self) -> int:
        return self._n_trees // self.n_outputs

    @cached_property
    def n_used_rounds(self) -> int:
        """The rounds that predictions use. Early stopping leaves some after the best unused."""
        return self.n_rounds if self.best_iteration is None else self.best_iteration + 1

    @cached_property
    def trees(self) -> tuple[Tree, ...]:
        """All trees, round by round, with one for each output in a round."""
        later, item = [], self._tree_list
        while item.earlier is not None:
            later.append(item.trees)
            item = item.earlier
        return item.trees + tuple(tree for trees in reversed(later) for tree in trees)

    @property
    def used_trees(self) -> tuple[Tree, ...]:
        return self.trees[: self.n_used_rounds * self.n_outputs]

    @cached_property
    def _split_features(self) -> frozenset[int]:
        return frozenset(feature for tree in self.trees for feature in tree.feature.tolist())

    def mismatch_warnings(self, mismatches: Iterable[Mismatch]) -> Iterator[str]:
        """The texts of those that matter. One in a column that no tree splits on does not."""
        for column, text in mismatches:
            if column is None or column in self._split_features:
                yield text

    def feature_importances(self, kind: str) -> np.ndarray:
        """Each feature's share of the used trees' "gain", "cover" or number of "splits"."""
        totals = np.zeros(self.schema.n_features)
        for tree in self.used_trees:
            splits = tree.feature != LEAF
            amounts = 1.0 if kind == "splits" else getattr(tree, kind)[splits]
            np.add.at(totals, tree.feature[splits], amounts)
        return totals / (math.fsum(totals) or 1.0)

    @property
    def objective_text(self) -> str:
        """The objective as a user would pass it: 'poisson', or Quantile(0.9)."""
        setting = self.objective_setting
        setting_type = find_objective_type(self.objective, self.link).setting_type
        if setting is None or setting_type is None:
            return repr(self.objective)
        return spell_setting(setting_type, setting)

    # Packing takes longer than predicting a few rows, so each form is made once, on the host.

    @cached_property
    def dense_forest(self) -> Forest:
        return forest.pack(self.trees, sparse=False)

    @cached_property
    def sparse_forest(self) -> Forest:
        return forest.pack(self.trees, sparse=True)

    @cached_property
    def dense_scan_forest(self) -> ScanForest:
        return scan_tables.tabulate(self.dense_forest)

    @cached_property
    def sparse_scan_forest(self) -> ScanForest:
        return scan_tables.tabulate(self.sparse_forest)

    @cached_property
    def shap_tables(self) -> shap_paths.ShapTables:
        return shap_paths.tabulate(self.trees)

    def with_trees(
        self, trees: Iterable[Tree], best_iteration: int | None, schema: Schema | None = None
    ) -> "Model":
        """A model that has these trees in place of its own."""
        return Model(schema or self.schema, *self._fixed_fields, trees, best_iteration, self.record)

    def with_base_score(self, base_score: Any) -> "Model":
        """A model without trees that starts from these raw scores, however many they are."""
        settings = self.objective, self.objective_setting, self.link
        return Model(self.schema, *settings, base_score, self.classes, record=self.record)

    def with_more_trees(self, trees: Iterable[Tree], best_iteration: int | None) -> "Model":
        """A model with these trees after its own, made in a time that does not grow with those."""
        model = self.with_trees(trees, best_iteration)
        # If `trees` has been read, its tuple can stand in for the whole list so far.
        earlier = _TreeList(None, self.trees) if "trees" in vars(self) else self._tree_list
        model._tree_list = _TreeList(earlier, model._tree_list.trees)
        model._n_trees += self._n_trees
        return model

    def with_record(self, record: FitRecord | None) -> "Model":
        model = self.with_more_trees((), self.best_iteration)
        model.record = record
        return model

    def first_rounds(self, n_rounds: int) -> "Model":
        """The model of only these rounds, which predicts with all of them."""
        model = self.with_trees(self.trees[: n_rounds * self.n_outputs], None)
        record = self.record
        had_schedule = record is not None and record.last_rate != record.params["learning_rate"]
        if record and had_schedule and n_rounds < self.n_rounds:  # Only its end is known.
            model.record = replace(record, last_rate=None)
        return model

    def with_orders_as_sets(self) -> "Model":
        """A model that predicts the same, and splits ordered categories as sets too.

        Its categories keep their codes, so they need not be ascending, and it is not to be saved.
        """
        orders = self.schema.orders

        def as_sets(tree: Tree) -> Tree:
            is_ordered = np.isin(tree.feature, list(orders))
            sets = dict(tree.categories)
            for node in np.flatnonzero(is_ordered).tolist():
                n_left = count_codes_below(tree.threshold[node], len(orders[tree.feature[node]]))
                sets[node] = np.arange(n_left, dtype=np.int32)
            return replace(tree, threshold=np.where(is_ordered, 0, tree.threshold), categories=sets)

        if not orders:
            return self
        schema = replace(self.schema, categories=self.schema.categories | orders, orders={})
        return self.with_trees(map(as_sets, self.trees), self.best_iteration, schema)

    def recoded(self, schema: Schema, n_rounds: int, best_iteration: int | None) -> "Model":
        """The first `n_rounds` under a schema with more categories, predicting as they did before.

        A code is a category's position, so the splits' codes move. A new category counted as
        missing until now, so at each split of a set it goes where missing values go. A threshold
        cannot do that, so a new ordered category goes the way of the next lower one, if any.
        """
        new_codes = {
            column: np.array([schema.codes[column][value] for value in values], np.int32)
            for column, values in self.schema.codes.items()
        }
        added = {
            column: np.setdiff1d(np.arange(len(schema.codes[column]), dtype=np.int32), codes)
            for column, codes in new_codes.items()
        }

        def going_left(tree: Tree, node: int) -> np.ndarray:
            column = tree.feature[node]
            known = new_codes[column][tree.categories[node]]
            return np.union1d(known, added[column]) if tree.missing_left[node] else known

        def recode(tree: Tree) -> Tree:
            threshold = tree.threshold.copy()
            for column in self.schema.orders:
                codes = new_codes[column]
                for node in np.flatnonzero(tree.feature == column):
                    # It moves as far as the first category that goes right does.
                    first_right = count_codes_below(threshold[node], len(codes) - 1)
                    threshold[node] += codes[first_right] - first_right
            sets = {node: going_left(tree, node) for node in tree.categories}
            return replace(tree, threshold=threshold, categories=sets)

        trees = map(recode, self.trees[: n_rounds * self.n_outputs])
        return self.with_trees(trees, best_iteration, schema)

    @cached_property
    def fingerprint(self) -> str:
        """A hex digest of everything that decides a prediction, column names aside."""
        header = [
            self.link.name,
            self.schema.n_features,
            self.n_outputs,
            len(self.used_trees),
            None if self.classes is None else list(map(class_labels.by_value, self.classes)),
            _by_value(self.schema.categories),
            *([_by_value(self.schema.orders)] if self.schema.orders else []),
        ]
        digest = hashlib.sha256(json.dumps(header).encode() + _float_bytes(self.base_score))
        for tree in self.trees:
            # Nodes are in breadth-first order, so `feature` also fixes the tree's shape and size.
            splits = tree.feature != LEAF
            digest.update(tree.feature.astype("<i4").tobytes())
            digest.update(tree.missing_left[splits].tobytes())
            digest.update(_float_bytes(np.where(splits, tree.threshold, tree.value)))
            for _, codes in sorted(tree.categories.items()):
                digest.update(np.append(len(codes), codes).astype("<i4").tobytes())
        return digest.hexdigest()

    @property
    def _fixed_fields(self) -> tuple[str, Any, Link, np.ndarray, np.ndarray | None]:
        """The constructor's arguments that stay the same from the first round to the last."""
        return self.objective, self.objective_setting, self.link, self.base_score, self.classes

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the packed forms, and the linked list, which could exhaust pickle's stack.

        These pickles only pass between the processes of one build. A stored `Booster` holds the
        versioned document of `model_file` instead.
        """
        fields = self.schema, *self._fixed_fields, self.trees, self.best_iteration, self.record
        return Model, fields


def _by_value(categories: dict[int, tuple[Any, ...]]) -> list[Any]:
    return [
        [column, list(map(class_labels.by_value, values))]
        for column, values in sorted(categories.items())
    ]


def _float_bytes(values: np.ndarray) -> bytes:
    return (values + 0.0).astype("<f8").tobytes()  # Adding zero turns -0.0 into 0.0.
