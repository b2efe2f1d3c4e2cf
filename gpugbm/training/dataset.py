"""What the first stage of a fit hands to the second: one rank's rows, ready to boost on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpugbm.data.bin_layout import BinLayout
from gpugbm.data.cuts import Cuts
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.schema import Schema
from gpugbm.data.tables.base import Mismatch, Table
from gpugbm.data.tables.binned import BinnedTable
from gpugbm.data.tables.subset import select_rows
from gpugbm.model import blocks
from gpugbm.model.model import Model
from gpugbm.model.tree import LEAF, Tree, thresholds_by_feature
from gpugbm.training.folds import Folds
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import BinnedMatrix


@dataclass(frozen=True, eq=False)
class BinnedDataset:
    """The training rows, on the device. Boosting only reads it, so it can outlive a fit."""

    schema: Schema
    info: MetaInfo
    layout: BinLayout
    bins: BinnedMatrix
    # Signs that any rank's rows were misread, such as categories that a continued model spells
    # differently. They become warnings once it is known which columns the trees use.
    mismatches: frozenset[Mismatch]
    # A model from other data may have thresholds inside these bins, so a fit that continues one
    # needs the raw features too. Otherwise this is None, and nothing refers to the user's data.
    raw_tables: tuple[Table, ...] | None = None
    cuts: Cuts | None = None  # that the layout was made from, unless it is a `Dataset`'s
    row_hash: int | None = None  # this rank's term in the data's digest, if that is known already
    folds: Folds | None = None  # None unless the job holds rows out

    def folds_or_all_rows(self, device: Device) -> Folds:
        return self.folds or Folds.of_all_rows(self.info, device)

    def add_scores(
        self,
        trees: Sequence[Tree],
        scores: Array,
        device: Device,
        row_mask: np.ndarray | None = None,
    ) -> None:
        """Add whole rounds to the raw scores, float64 [output, row], of all or the marked rows."""
        if self.raw_tables is not None:
            blocks.add_scores(trees, _select(self.raw_tables, row_mask), scores, device)
        elif trees:
            features = self._split_features(trees)
            tables = _select([BinnedTable(self.layout, self.bins, features, device)], row_mask)
            blocks.add_scores(
                [_renumbered(tree, features) for tree in trees], tables, scores, device
            )

    def _split_features(self, trees: Sequence[Tree]) -> np.ndarray:
        """The features that the trees split on. Raises unless every threshold is a bin's edge."""
        thresholds = thresholds_by_feature(trees)
        if (feature := self.layout.find_split_bin(thresholds)) is not None:
            raise ValueError(f"The trees split column {feature} inside one of its bins.")
        return np.array(list(thresholds) or [0], np.int32)  # A table needs a column.


@dataclass(frozen=True, eq=False)
class EvalDataset:
    """An eval set's rows, on the device. They stay floats, since no tree is grown on them."""

    name: str
    info: MetaInfo
    tables: tuple[Table, ...]  # plain arrays, dense or sparse
    mismatches: frozenset[Mismatch]  # as above
    row_hash: int  # this rank's term in the data's digest; 0 if the fit wants none

    def add_scores(
        self,
        trees: Sequence[Tree],
        scores: Array,
        device: Device,
        row_mask: np.ndarray | None = None,
    ) -> None:
        """Add whole rounds to the raw scores, float64 [output, row], of all or the marked rows."""
        blocks.add_scores(trees, _select(self.tables, row_mask), scores, device)


def raw_scores(model: Model, dataset: BinnedDataset | EvalDataset, device: Device) -> Array:
    """The rows' raw scores under all of a model's trees: float64 [output, row]."""
    scores = initial_scores(model, dataset.info, device)
    dataset.add_scores(model.trees, scores, device)
    return scores


def initial_scores(model: Model, info: MetaInfo, device: Device) -> Array:
    """The raw scores before the first tree. In a stacked model, each fold starts at the margin."""
    scores = device.xp.empty((model.n_outputs, info.n_rows))
    if info.base_margin is None:
        scores[...] = device.asarray(model.base_score[:, None])
    else:
        by_fold = model.n_outputs // info.n_outputs, info.n_outputs, info.n_rows
        scores.reshape(by_fold)[...] = device.asarray(info.base_margin)
    return scores


def _select(tables: Sequence[Table], row_mask: np.ndarray | None) -> Sequence[Table]:
    """The marked rows of tables that follow each other. None marks all."""
    if row_mask is None:
        return tables
    masks = np.split(row_mask, np.cumsum([table.n_rows for table in tables[:-1]], dtype=int))
    return [
        table if mask.all() else select_rows(table, mask)
        for table, mask in zip(tables, masks, strict=True)
        if mask.any()
    ]


def _renumbered(tree: Tree, features: np.ndarray) -> Tree:
    """The tree for a table of only these features: with [2, 5, 9], a split on 5 is one on 1."""
    columns = np.searchsorted(features, tree.feature).astype(np.int32)
    return replace(tree, feature=np.where(tree.feature == LEAF, LEAF, columns))
