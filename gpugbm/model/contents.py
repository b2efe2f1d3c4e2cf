"""What a trained model holds. `Booster` adds what can be done with it."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpugbm.data.schema import Schema
from gpugbm.model import label_text
from gpugbm.model.tree import LEAF, Tree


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
        self._trees = tuple(trees)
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

    def _extended(self, trees: Iterable[Tree], best_iteration: int | None) -> Self:
        return type(self)(
            schema=self._schema,
            objective=self._objective,
            objective_setting=self._objective_setting,
            link=self._link,
            base_score=self._base_score,
            classes=self._classes,
            trees=self._trees + tuple(trees),
            best_iteration=best_iteration,
        )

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
        return len(self._trees) // self.n_outputs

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
