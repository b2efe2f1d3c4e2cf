"""What a trained model holds. `Booster` adds what can be done with it."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gpugbm.data.schema import Schema
from gpugbm.data.tables.base import Mismatch
from gpugbm.model import label_text
from gpugbm.model.tree import LEAF, Tree

_NO_MARGIN = (
    "This model was trained with a base_margin, but is given none, so its raw scores start from "
    "zero. Pass base_margin, or zeros if you mean that, as for the rate at unit exposure. In "
    "scikit-learn's searches, sklearn.set_config(enable_metadata_routing=True) passes it to score."
)
_UNEXPECTED_MARGIN = (
    "This model was trained without a base_margin, so the one given replaces its base score, and "
    "is not added to it. To add an offset, add it to the raw scores. Exposures "
    "belong in fit too."
)


class _Chain(NamedTuple):
    """Trees as a linked list, which the models of a fit's successive rounds share."""

    earlier: "_Chain | None"
    trees: tuple[Tree, ...]


class Model:
    """Immutable. `trees` is flat: round by round, one for each output."""

    def __init__(
        self,
        *,
        schema: Schema,
        objective: str,
        objective_setting: float | None = None,
        link: str,
        base_score: Any,
        classes: Any = None,
        trees: Iterable[Tree] = (),
        best_iteration: int | None = None,
    ) -> None:
        self._schema = schema
        self._objective = objective
        self._objective_setting = objective_setting
        self._link = link
        self._base_score = np.array(base_score, np.float64)
        self._classes = None if classes is None else np.array(classes)
        if self._classes is not None:
            self._classes.flags.writeable = False
        self._chain = _Chain(None, tuple(trees))
        self._n_trees = len(self._chain.trees)
        self._best_iteration = None if best_iteration is None else int(best_iteration)

    def __repr__(self) -> str:
        best = "" if self.best_iteration is None else f", best_iteration={self.best_iteration}"
        return (
            f"<{type(self).__name__} objective={self._objective_text}, n_rounds={self.n_rounds}"
            f"{best}, n_features={self._schema.n_features}, n_outputs={self.n_outputs}>"
        )

    @property
    def _objective_text(self) -> str:
        """As a user would pass it: 'poisson', or Quantile(0.9)."""
        if self._objective_setting is None:
            return repr(self._objective)
        return f"{self._objective.title()}({self._objective_setting!r})"

    @cached_property
    def _trees(self) -> tuple[Tree, ...]:
        links, link = [], self._chain
        while link.earlier is not None:
            links.append(link.trees)
            link = link.earlier
        return link.trees + tuple(tree for trees in reversed(links) for tree in trees)

    def _with(self, schema: Schema, trees: Iterable[Tree], best_iteration: int | None) -> Self:
        return type(self)(
            schema=schema,
            objective=self._objective,
            objective_setting=self._objective_setting,
            link=self._link,
            base_score=self._base_score,
            classes=self._classes,
            trees=trees,
            best_iteration=best_iteration,
        )

    def _extended(self, trees: Iterable[Tree], best_iteration: int | None) -> Self:
        """With more trees. The earlier ones are shared, so that a late round costs no more."""
        model = self._with(self._schema, trees, best_iteration)
        # Trees that have been listed already shorten the chain.
        earlier = _Chain(None, self._trees) if "_trees" in vars(self) else self._chain
        model._chain = _Chain(earlier, model._chain.trees)
        model._n_trees += self._n_trees
        return model

    def _recoded(self, schema: Schema, n_rounds: int, best_iteration: int | None) -> Self:
        """The first rounds, under a schema whose added categories go where missing values do."""
        new_codes = {
            column: np.array([schema.codes[column][value] for value in values], np.int32)
            for column, values in self._schema.categories.items()
        }
        added = {
            column: np.setdiff1d(np.arange(len(schema.categories[column]), dtype=np.int32), codes)
            for column, codes in new_codes.items()
        }

        def going_left(tree: Tree, node: int) -> np.ndarray:
            column = tree.feature[node]
            known = new_codes[column][tree.categories[node]]
            return np.union1d(known, added[column]) if tree.missing_left[node] else known

        trees = (
            replace(tree, categories={node: going_left(tree, node) for node in tree.categories})
            for tree in self._trees[: n_rounds * self.n_outputs]
        )
        return self._with(schema, trees, best_iteration)

    def _explain_margin(self, is_given: bool) -> str | None:
        """A warning, unless a margin is given exactly if training had one."""
        inputs = self._schema.inputs
        if inputs is None or inputs.has_margin == is_given:
            return None
        if not is_given:
            return _NO_MARGIN
        return _UNEXPECTED_MARGIN if self._base_score.any() else None

    def _explain_mismatches(self, mismatches: Iterable[Mismatch]) -> Iterator[str]:
        """Those that can change a prediction: a column that no tree splits on cannot."""
        for column, text in mismatches:
            if column is None or column in self._split_columns:
                yield text

    @cached_property
    def _split_columns(self) -> frozenset[int]:
        return frozenset(column for tree in self._trees for column in tree.feature.tolist())

    @property
    def classes(self) -> np.ndarray | None:
        """A classifier's labels, in the order of its probabilities; None for other models."""
        return self._classes

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The training data's column names, in order; None if it had none."""
        return self._schema.names

    @property
    def n_outputs(self) -> int:
        """Raw scores per row: one for each target, or for each class if there are over two."""
        return len(self._base_score)

    @property
    def n_rounds(self) -> int:
        """Boosting rounds, each of one tree per output."""
        return self._n_trees // self.n_outputs

    @property
    def best_iteration(self) -> int | None:
        """The last round that predictions use, counted from 0; None without early stopping."""
        return self._best_iteration

    @property
    def _used_trees(self) -> tuple[Tree, ...]:
        if self.best_iteration is None:
            return self._trees
        return self._trees[: (self.best_iteration + 1) * self.n_outputs]

    @cached_property
    def fingerprint(self) -> str:
        """A hex digest of everything that decides a prediction, column names aside."""
        header = [
            self._link,
            self._schema.n_features,
            self.n_outputs,
            len(self._used_trees),
            None if self._classes is None else list(map(label_text.by_value, self._classes)),
            [
                [column, list(map(label_text.by_value, values))]
                for column, values in sorted(self._schema.categories.items())
            ],
        ]
        digest = hashlib.sha256(json.dumps(header).encode() + _float_bytes(self._base_score))
        for tree in self._trees:
            # Breadth-first order makes `feature` give the tree's shape and size too.
            splits = tree.feature != LEAF
            digest.update(tree.feature.astype("<i4").tobytes())
            digest.update(tree.missing_left[splits].tobytes())
            digest.update(_float_bytes(np.where(splits, tree.threshold, tree.value)))
            for _, codes in sorted(tree.categories.items()):
                digest.update(np.append(len(codes), codes).astype("<i4").tobytes())
        return digest.hexdigest()


def _float_bytes(values: np.ndarray) -> bytes:
    return (values + 0.0).astype("<f8").tobytes()  # adding zero turns -0.0 into 0.0
