"""One rank's rows, checked, under the schema and classes that all ranks agree on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.blame import blaming
from gpugbm.data.floats import module_of, on_one_device
from gpugbm.data.labels import (
    agree_classes,
    as_classes,
    balanced,
    check_class_weight,
    check_classes,
    class_codes,
)
from gpugbm.data.part import PER_ROW, Part
from gpugbm.data.pieces import Outline, Piece, check_rows, place_name
from gpugbm.data.schema import Schema
from gpugbm.data.survey import agree_schema, extend_schema
from gpugbm.data.tables import Table, read_source
from gpugbm.data.tables.subset import select_rows
from gpugbm.notices import Notice
from gpugbm.params import Params
from gpugbm_kernels.device import Array, Device


@dataclass(frozen=True, eq=False)
class Shard:
    """Only rows of nonzero weight, parts in the order given.

    The arrays are contiguous, lie on either device, and share no memory with the user's. One that
    is None is so on all ranks.
    """

    schema: Schema
    classes: np.ndarray | None
    tables: tuple[Table, ...]  # one for each part that has rows
    n_rows: int
    n_global_rows: int
    first_rows: tuple[int, ...]  # each table's first global row number
    target: Array  # float64 [n_targets, n_rows]; class codes for a classifier
    weight: Array | None  # float64 [n_rows]; with class weights, unless this is an eval set
    base_margin: Array | None  # float64 [n_outputs, n_rows]
    qid: Array | None  # int64 [n_rows]; one query has one number on all ranks

    def on(self, device: Device) -> "Shard":
        """With its targets and weights on a device."""
        weight = None if self.weight is None else device.asarray(self.weight)
        return replace(self, target=device.asarray(self.target), weight=weight)

    def row_numbers(self, xp: ModuleType = np) -> Array:
        """The place of each row among all ranks' rows."""
        numbers, done = xp.arange(self.n_rows, dtype=np.int64), 0
        for table, first in zip(self.tables, self.first_rows, strict=True):
            numbers[done : done + table.n_rows] += first - done
            done += table.n_rows
        return numbers


def load_shards(
    params: Params,
    parts: Sequence[Part],
    eval_parts: Sequence[Sequence[Part]],
    collective: Collective,
    *,
    eval_names: Sequence[str],
    schema: Schema | None = None,
    classes: Sequence[object] | None = None,
    notices: list[Notice] | None = None,
) -> tuple[Shard, list[Shard]]:
    """This rank's training shard, and its shard of each eval set.

    `schema` and `classes` are those of a model that is being continued. What the user should know
    of their data is added to `notices`, alike on every rank.
    """
    notices = [] if notices is None else notices
    class_weight = params.class_weight if params.task == "classification" else None
    pieces = [[Piece(part, params.task, None, class_weight) for part in parts]]
    for name, of_set in zip(eval_names, eval_parts, strict=True):
        pieces.append([Piece(part, params.task, name) for part in of_set])
    gathered = collective.allgather([[piece.outline for piece in of_set] for of_set in pieces])
    training, *eval_sets = (
        _DataSet(name, pieces[place], [of_rank[place] for of_rank in gathered], collective.rank)
        for place, name in enumerate([None, *eval_names])
    )

    agreed = None
    if classes is not None:
        agreed = as_classes(classes)
    elif params.task == "classification":
        agreed = agree_classes([(outline.place, outline.labels) for outline in training.outlines])
    if agreed is not None:
        n_rows, outlines = training.n_global_rows, training.outlines
        notices += check_classes(agreed, n_rows, any(one.are_labels_respelled for one in outlines))
    if agreed is not None and isinstance(class_weight, Mapping):
        check_class_weight(class_weight, agreed)
    for data_set in (training, *eval_sets):
        data_set.check_widths(training.widths["y"], agreed)
    if schema is None:
        schema = agree_schema(
            training.pieces, training.outlines, params.categorical_features, collective, notices
        )
    else:
        schema = extend_schema(
            schema, training.pieces, params.categorical_features, collective, notices
        )

    is_weighted = isinstance(class_weight, Mapping)
    shard = training.shard(schema, agreed, is_weighted)
    if agreed is not None and class_weight == "balanced":
        weight = balanced(shard.weight, shard.target[0], len(agreed), collective)
        shard = replace(shard, weight=weight)
    return shard, [eval_set.shard(schema, agreed) for eval_set in eval_sets]


class _DataSet:
    """The training data or an eval set: this rank's pieces, and the outlines of all ranks'."""

    def __init__(
        self, eval_name: str | None, pieces: list[Piece], by_rank: list[list[Outline]], rank: int
    ) -> None:
        self.place = place_name(None, eval_name)
        self.pieces = [piece for piece in pieces if piece.n_rows]
        owned = [(owner, one) for owner, of_rank in enumerate(by_rank) for one in of_rank]
        was_empty = not any(outline.widths for _, outline in owned)
        owned = [(owner, outline) for owner, outline in owned if outline.n_rows]
        with blaming(self.place):
            if was_empty:
                raise ValueError("X has 0 sample(s) while a minimum of 1 is required.")
            if not owned:
                raise ValueError("Every row's weight is zero. At least one must be positive.")
            check_rows(sum(piece.n_rows for piece in self.pieces))

        order = sorted(range(len(owned)), key=lambda place: owned[place][1].part_index)
        self.outlines = [owned[place][1] for place in order]
        self.widths = self.outlines[0].widths
        starts = np.cumsum([0] + [outline.n_rows for outline in self.outlines]).tolist()
        self.n_global_rows = starts.pop()
        by_place = sorted(zip(order, starts, strict=True))
        self.first_rows = tuple(start for place, start in by_place if owned[place][0] == rank)

    def check_widths(self, n_targets: int, classes: np.ndarray | None) -> None:
        first = self.outlines[0]
        for outline in self.outlines:
            for name in PER_ROW:
                found, expected = outline.widths.get(name, 0), first.widths.get(name, 0)
                if found != expected:
                    raise ValueError(
                        f"{name} has {found or 'no'} column(s) in {outline.place}, but "
                        f"{expected or 'none'} in {first.place}."
                    )
        n_outputs = len(classes) if classes is not None and len(classes) > 2 else n_targets
        with blaming(self.place):
            if (width := self.widths["y"]) != n_targets:
                raise ValueError(f"y has {width} column(s), but {n_targets} in the training data.")
            if (width := self.widths.get("base_margin", n_outputs)) != n_outputs:
                raise ValueError(
                    f"base_margin has {width} column(s), but the model has {n_outputs} output(s)."
                )

    def shard(self, schema: Schema, classes: np.ndarray | None, is_weighted: bool = False) -> Shard:
        tables, targets = [], []
        for piece in self.pieces:
            with blaming(piece.place):
                table = read_source(piece.source, schema)
                tables.append(table if piece.present is None else select_rows(table, piece.present))
                if classes is None or piece.labels is None:
                    targets.append(piece.target)
                else:
                    targets.append(class_codes(piece.labels, piece.outline.labels, classes)[None])
        weight = base_margin = qid = None
        if is_weighted or "sample_weight" in self.widths:
            weight = _joined([piece.weight for piece in self.pieces], np.empty(0))
        if n_outputs := self.widths.get("base_margin"):
            margins = [piece.base_margin for piece in self.pieces]
            base_margin = _joined(margins, np.empty((n_outputs, 0)))
        if "qid" in self.widths:
            qid = _joined([piece.qid for piece in self.pieces], np.empty(0, np.int64))
        return Shard(
            schema=schema,
            classes=classes,
            tables=tuple(tables),
            n_rows=sum(table.n_rows for table in tables),
            n_global_rows=self.n_global_rows,
            first_rows=self.first_rows,
            target=_joined(targets, np.empty((self.widths["y"], 0))),
            weight=weight,
            base_margin=base_margin,
            qid=qid,
        )


def _joined(arrays: list[Array], empty: np.ndarray) -> Array:
    if len(arrays) <= 1:
        return arrays[0] if arrays else empty
    arrays = on_one_device(arrays)
    return module_of(arrays[0]).concatenate(arrays, axis=-1)
