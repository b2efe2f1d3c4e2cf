"""One partition, checked as far as it can be without asking the others."""

from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from gpugbm.data.blame import blaming
from gpugbm.data.columns.base import Factors
from gpugbm.data.floats import on_one_device
from gpugbm.data.labels import labels_in_use, look_up, read_labels
from gpugbm.data.part import PER_ROW, Part
from gpugbm.data.per_row import PerRow, check_same_order, keep, read_qid, read_weight
from gpugbm.data.tables.sources import open_source
from gpugbm.limits import MAX_ROWS_PER_WORKER, check_limit
from gpugbm.params import Task
from gpugbm_kernels.device import Array, to_host


class Outline(NamedTuple):
    """What the other ranks need to know of a partition."""

    part_index: int
    place: str
    n_rows: int  # of nonzero weight
    n_columns: int
    names: tuple[str, ...] | None
    is_frame: bool
    widths: dict[str, int]  # the columns of each per-row argument that was given
    labels: np.ndarray  # those in use
    are_labels_respelled: bool


class Piece:
    """Its arrays hold only the rows of nonzero weight, which `present` marks unless all are."""

    def __init__(
        self, part: Part, task: Task, eval_name: str | None, class_weight: Any = None
    ) -> None:
        self.place = place_name(part.index, eval_name)
        self.present: np.ndarray | None = None
        self.labels: Factors | None = None
        self.target: Array = None  # for a classifier, known only once the classes are
        self.weight: Array = None
        self.base_margin: Array = None
        self.qid: Array = None
        with blaming(self.place):
            self.source = open_source(part.X)
            check_rows(self.source.n_rows)
            arguments = self._open_arguments(part)
            if arguments:
                self._read(arguments, task, class_weight)
            used = np.empty(0) if self.labels is None else labels_in_use(self.labels)
        self.n_rows = self.source.n_rows if self.present is None else int(self.present.sum())
        widths = {name: len(values.columns) for name, values in arguments.items()}
        self.outline = Outline(
            part.index or 0,
            self.place,
            self.n_rows,
            self.source.n_columns,
            self.source.names,
            self.source.is_frame,
            widths,
            used,
            self.labels is not None and arguments["y"].columns[0].is_respelled,
        )

    def _open_arguments(self, part: Part) -> dict[str, PerRow]:
        """None of them if there are no rows, as dtypes and shapes then mean nothing."""
        n_rows = self.source.n_rows
        if n_rows and not self.source.n_columns:
            raise ValueError(
                f"X has 0 feature(s) (shape=({n_rows}, 0)) while a minimum of 1 is required."
            )
        arguments = {}
        for name in PER_ROW:
            values = getattr(part, name)
            if values is not None and (n_rows or not isinstance(values, Sized) or len(values)):
                arguments[name] = PerRow(name, values, n_rows)
                check_same_order(part.X, name, values)
        return arguments

    def _read(self, arguments: dict[str, PerRow], task: Task, class_weight: Any) -> None:
        y = arguments["y"]
        weight = read_weight(arguments["sample_weight"]) if "sample_weight" in arguments else None
        labels = read_labels(y) if task == "classification" else None
        if labels is not None and isinstance(class_weight, Mapping):
            # A missing label keeps its row present, and is refused below.
            by_class = look_up(labels, class_weight, 1.0)
            weight = by_class if weight is None else np.multiply(*on_one_device([weight, by_class]))
            y.refuse(weight == np.inf, None, "has a class weight that makes the weight overflow")
        if weight is not None:
            self.present = None if weight.all() else to_host(weight != 0)
            self.weight = keep(weight, self.present)
        if labels is not None:
            self.labels = y.complete(labels, self.present)
        else:
            y = y.require_one_column() if task == "ranking" else y
            self.target = y.finite_numbers(self.present)
        if "base_margin" in arguments:
            self.base_margin = arguments["base_margin"].finite_numbers(self.present)
        if "qid" in arguments:
            self.qid = read_qid(arguments["qid"], self.present)


def place_name(index: int | None, eval_name: str | None) -> str:
    """Such as "partition 3 of eval set 'valid'". Local training data needs no name."""
    partition = [] if index is None else [f"partition {index}"]
    return " of ".join(partition + ([] if eval_name is None else [f"eval set {eval_name!r}"]))


def check_rows(n_rows: int) -> None:
    check_limit(n_rows, MAX_ROWS_PER_WORKER, "rows on one worker", "Spread them over more workers.")
