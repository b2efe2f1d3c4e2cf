"""Picks the table that reads a container under a schema.

A matrix of numbers is read as it is, unless the schema has categories or times. Everything else
goes through an `EncodedTable`.
"""

from typing import Any

import numpy as np

from gpugbm.data.adapters import Adapter, open_adapter
from gpugbm.data.arrays import REAL, float_dtype
from gpugbm.data.cudf_interop import make_default_stream_wait
from gpugbm.data.schema import Schema
from gpugbm.data.tables.base import ArrayTable, Table
from gpugbm.data.tables.encoded import EncodedTable

_FEW_ROWS = 32  # up to here, looking up each row's category is quicker than factorising a column


def read_table(X: Any, schema: Schema) -> Table:
    """Check X against a schema and return its table, for prediction. Nothing big is copied."""
    # When serving single rows, microseconds count, so a NumPy matrix goes without an adapter.
    if type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in REAL and X.itemsize <= 8:
        schema.check_width(X.shape[1])
        if schema.is_numeric:
            return ArrayTable(X)
        if len(X) <= _FEW_ROWS and schema.has_only_numbers:
            return ArrayTable(_encode_few_rows(X, schema))
    return _under_schema(open_adapter(X), schema)


def _encode_few_rows(X: np.ndarray, schema: Schema) -> np.ndarray:
    """A float copy of X with codes in place of categories, and NaN for unknown ones."""
    coded = X.astype(float_dtype(X.dtype))
    for column, code_of in schema.codes.items():
        coded[:, column] = [code_of.get(value, np.nan) for value in X[:, column].tolist()]
    return coded


def read_adapter(adapter: Adapter, schema: Schema) -> Table:
    """As `read_table`, for a fit, which has opened X already to infer its schema.

    A fit on the CPU reads GPU data from several threads, which all start on the default stream. So
    that stream must first wait for whatever the current one is still writing.
    """
    if adapter.on_gpu:
        make_default_stream_wait()
    return _under_schema(adapter, schema)


def _under_schema(adapter: Adapter, schema: Schema) -> Table:
    if adapter.table is not None and schema.is_numeric:
        schema.check_width(adapter.n_columns)
        return adapter.table
    table = EncodedTable(adapter, schema)
    return table.to_sparse() if adapter.is_mostly_zeros() else table
