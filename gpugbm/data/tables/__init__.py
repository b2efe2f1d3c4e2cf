"""Any container of features, read as floats under a schema."""

from typing import Any

import numpy as np

from gpugbm.data.floats import REAL
from gpugbm.data.schema import Schema
from gpugbm.data.tables.base import ArrayTable, Table
from gpugbm.data.tables.coded import CodedTable, check_width
from gpugbm.data.tables.sources import Source, open_source

__all__ = ["Table", "read_source", "read_table"]


def read_table(X: Any, schema: Schema) -> Table:
    """Check X against a schema. Nothing big is copied."""
    if type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in REAL and schema.is_numeric:
        check_width(X.shape[1], schema.n_features)  # in serving, microseconds count
        return ArrayTable(X)
    return read_source(open_source(X), schema)


def read_source(source: Source, schema: Schema) -> Table:
    if source.table is None or not schema.is_numeric:
        return CodedTable(source, schema)
    check_width(source.n_columns, schema.n_features)
    return source.table
