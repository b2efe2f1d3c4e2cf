"""The schema of the training data, agreed over all partitions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.blame import blaming, column_label, listed
from gpugbm.data.categories import (
    add_counts,
    choose_categories,
    count_few,
    count_values,
    leading_counts,
)
from gpugbm.data.columns.base import KIND_WORDS, Column, Factors
from gpugbm.data.floats import FLOAT64
from gpugbm.data.per_row import keep
from gpugbm.data.pieces import Outline, Piece
from gpugbm.data.schema import Kind, Schema
from gpugbm.data.tables.base import BLOCK_CELLS, spans
from gpugbm.data.tables.coded import check_unique, growing_spans, has_any_value, match_columns
from gpugbm.limits import MAX_COLUMNS, check_limit
from gpugbm_kernels.device import to_host

COUNTED_ROWS = 2**18  # at a time; each may become a Python object


class Finding(NamedTuple):
    """What one partition shows of a column."""

    kind: Kind
    is_categorical: bool = False

    def __str__(self) -> str:
        as_categories = self.is_categorical and self.kind != "text"
        return KIND_WORDS[self.kind] + " as categories" * as_categories


NUMBERS = Finding("number")  # of any column that a partition does not mention
EMPTY = Finding("empty")


def agree_schema(
    pieces: Sequence[Piece],
    outlines: Sequence[Outline],
    categorical_features: Any,
    collective: Collective,
) -> Schema:
    """`pieces` are this rank's, `outlines` all ranks'. One gather, unless a column is very rich."""
    blank = _agree_columns(outlines)
    chosen = _chosen_columns(categorical_features, blank)
    surveys = [_Survey(piece, blank, chosen) for piece in pieces]

    def blocks(column: int) -> Iterator[Factors]:
        return (block for survey in surveys for block in survey.blocks(column))

    counted = {column for survey in surveys for column in survey.categorical}
    counts = {column: count_few(blocks(column)) for column in counted}
    gathered = collective.allgather(([(one.place, one.findings) for one in surveys], counts))
    findings = _agree_findings([found for of_rank, _ in gathered for found in of_rank], blank)

    categories = {}
    for column in (column for column, finding in findings.items() if finding.is_categorical):
        by_rank = [of_rank[column] for _, of_rank in gathered if column in of_rank]
        if None in by_rank:
            by_rank = [leading_counts(count_values(blocks(column)), collective)]
        categories[column] = choose_categories(add_counts(filter(None, by_rank)))
    kinds: dict[int, Kind] = {
        column: finding.kind
        for column, finding in findings.items()
        if finding.kind not in ("number", "text")
    }
    return Schema(blank.n_features, blank.names, categories, kinds)


class _Survey:
    """One partition's columns, in the order of the first partition's."""

    def __init__(self, piece: Piece, blank: Schema, chosen: frozenset[int] | None) -> None:
        self._piece = piece
        self.place = piece.place
        self.categorical: dict[int, Column] = {}
        self.findings: dict[int, Finding] = {}
        source = piece.source
        positions = match_columns(source, blank.n_features, blank.names)
        is_plain = source.float_sizes[positions] > 0
        is_plain[list(chosen or ())] = False
        for column in self._without_values(np.flatnonzero(is_plain), positions).tolist():
            self.findings[column] = EMPTY
        for column in np.flatnonzero(~is_plain).tolist():
            with blaming(piece.place), blaming(column_label(blank.names, column)):
                values = source.column(int(positions[column]))
                if not has_any_value(values, source.n_rows, piece.present):
                    self.findings[column] = EMPTY
                    continue
            is_chosen = values.is_categorical if chosen is None else column in chosen
            if is_chosen or values.kind == "text":
                self.categorical[column] = values
            if (finding := Finding(values.kind, column in self.categorical)) != NUMBERS:
                self.findings[column] = finding

    def _without_values(self, columns: np.ndarray, positions: np.ndarray) -> np.ndarray:
        source, present = self._piece.source, self._piece.present
        for rows in growing_spans(source.n_rows, BLOCK_CELLS // source.n_columns):
            if not len(columns):
                break
            block = source.numbers(rows, positions[columns], FLOAT64)
            block = keep(block, None if present is None else present[rows])
            columns = columns[~to_host((block == block).any(axis=0))]
        return columns

    def blocks(self, column: int) -> Iterator[Factors]:
        if column not in self.categorical:
            return
        present = self._piece.present
        for rows in spans(0, self._piece.source.n_rows, COUNTED_ROWS):
            codes, levels = self.categorical[column].factors(rows)
            yield Factors(keep(codes, None if present is None else present[rows]), levels)


def _agree_columns(outlines: Sequence[Outline]) -> Schema:
    first = outlines[0]
    check_limit(first.n_columns, MAX_COLUMNS, "columns", "Select or hash the features.")
    for outline in outlines:
        if outline.names != first.names and (
            differing := sorted(set(outline.names or ()) ^ set(first.names or ()))
        ):
            raise ValueError(
                f"The columns of {outline.place} and {first.place} differ: {listed(differing)}."
            )
        if outline.n_columns != first.n_columns:
            raise ValueError(
                f"X has {outline.n_columns} features in {outline.place}, but {first.n_columns} "
                f"in {first.place}."
            )
    check_unique(first.names or ())
    return Schema(first.n_columns, first.names)


def _agree_findings(
    partitions: Sequence[tuple[str, dict[int, Finding]]], blank: Schema
) -> dict[int, Finding]:
    agreed = {}
    for column in sorted({column for _, findings in partitions for column in findings}):
        place_of: dict[Finding, str] = {}
        for place, findings in partitions:
            place_of.setdefault(findings.get(column, NUMBERS), place)
        place_of.pop(EMPTY, None)
        if len(place_of) > 1:
            conflict = " but ".join(f"{finding} in {place}" for finding, place in place_of.items())
            raise TypeError(
                f"The partitions disagree: {column_label(blank.names, column)} holds {conflict}."
            )
        agreed[column] = next(iter(place_of), EMPTY)
    return agreed


def _chosen_columns(choice: Any, blank: Schema) -> frozenset[int] | None:
    """The columns that `categorical_features` names; None leaves it to their dtypes."""
    if isinstance(choice, str) and choice == "auto":
        return None
    if choice is None:
        return frozenset()
    entries = (
        list(choice) if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]
    )
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != blank.n_features:
            raise ValueError(
                f"categorical_features is a mask of {len(entries)} entries, but X has "
                f"{blank.n_features} columns."
            )
        return frozenset(np.flatnonzero(entries).tolist())
    with blaming("categorical_features"):
        return frozenset(map(blank.position, entries))
