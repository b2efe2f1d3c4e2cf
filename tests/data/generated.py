"""Random tables, and random ways to hold and to partition them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from scipy import sparse

from gpugbm.data.partition import Partition

NUMERIC = ("real", "whole", "flag", "code")
KINDS = (*NUMERIC, "text", "instant", "duration")
WORDS = np.array(["", "a", "A", "a ", "nan", "1", "é", "<b>", "🙂"], object)


class RandomData:
    """Arrow columns with gaps, a target that depends on all of them, and weights."""

    def __init__(self, rng, n_rows=120):
        self.kinds = rng.choice(NUMERIC if rng.random() < 0.3 else KINDS, rng.integers(1, 6))
        draws = rng.integers(0, len(WORDS), (len(self.kinds), n_rows))
        self.table = pa.table(
            {
                f"{kind} {position}": pa.array(_values(kind, draw), mask=_gaps(rng, n_rows))
                for position, (kind, draw) in enumerate(zip(self.kinds, draws, strict=True))
            }
        )
        self.categorical = np.flatnonzero(self.kinds == "code").tolist()
        self.y = np.sin(draws).sum(axis=0) + rng.normal(size=n_rows) / 4
        self.weight = rng.choice([0, 0.5, 1, 3], n_rows)

    def whole(self):
        """The plainest form: one Arrow table, with the rows of zero weight taken out."""
        present = self.weight > 0
        return Partition(self.table.filter(present), self.y[present], self.weight[present])

    def scattered(self, rng):
        """Shuffled rows, in partitions of random lengths and containers, on random ranks."""
        order = rng.permutation(len(self.y)) if rng.random() < 0.5 else np.arange(len(self.y))
        row_sets = np.split(order, np.sort(rng.integers(0, len(order) + 1, rng.integers(0, 6))))
        nameless = set(self.kinds) <= set(NUMERIC) and rng.random() < 0.6
        by_rank = [[] for _ in range(rng.integers(1, 5))]
        for index, rows in enumerate(row_sets):
            table = self.table.take(rows)
            X = _matrix(table, rng) if nameless else _frame(table, self.kinds, rng)
            by_rank[rng.integers(len(by_rank))].append(
                Partition(X, self.y[rows], self.weight[rows], index=index)
            )
        return by_rank


def _values(kind, draw):
    return {
        "real": np.array([-np.inf, -1.5, -0.0, 0.0, 0.25, 1, 7, 2.0**100, np.inf])[draw],
        "whole": draw + 20180125,
        "flag": draw % 2 == 0,
        "code": draw * 1000 - 3000,
        "text": WORDS[draw].astype(str),
        "instant": (draw * 100_000_000_123 - 10**11).astype("M8[ms]"),
        "duration": (draw * 1001 - 2000).astype("m8[ms]"),
    }[kind]


def _gaps(rng, n_rows):
    patterns = [np.zeros(n_rows, bool), rng.random(n_rows) < 0.2, np.arange(n_rows) < n_rows // 2]
    return [*patterns, *patterns, np.ones(n_rows, bool)][rng.integers(7)]


def _frame(table, kinds, rng):
    types = {
        "real": [pa.float32()],
        "whole": [pa.int32(), pa.float64(), pa.decimal128(22, 2)],
        "flag": [pa.uint8()],
        "code": [pa.int16(), pa.float32()],
        "text": [pa.large_string(), pa.dictionary(pa.int32(), pa.string())],
        "instant": [pa.timestamp("ns", "America/Lima"), pa.timestamp("us")],
        "duration": [pa.duration("ns")],
    }
    columns = [
        pa.nulls(len(column))
        if column.null_count == len(column) and rng.random() < 0.5
        else column.cast(_pick([column.type, *types[kind]], rng))
        for kind, column in zip(kinds, table.columns, strict=True)
    ]
    holders = [
        lambda table: table,
        pl.from_arrow,
        lambda table: table.to_pandas(),
        lambda table: table.to_pandas().astype(object),
        lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    ]
    return _pick(holders, rng)(pa.table(columns, table.column_names))


def _matrix(table, rng):
    array = np.column_stack([column.cast(pa.float64()).to_numpy() for column in table.columns])
    holders = [
        np.asfortranarray,
        np.ndarray.tolist,
        pd.DataFrame,
        sparse.csr_array,
        sparse.coo_matrix,
        sparse.csc_array,
    ]
    return _pick(holders, rng)(array)


def _pick(choices, rng):
    return choices[rng.integers(len(choices))]
