"""Picks the table that reads a container under a schema.

A matrix of numbers is read as it is, unless the schema has categories or times. Everything else
goes through an `EncodedTable`.
"""

from typing import Any

import numpy as np

from gpugbm.data.adapters import Adapter
from gpugbm.data.arrays import float_dtype
from gpugbm.data.cudf_interop import make_default_stream_wait
from gpugbm.data.dict_rows import open_rows
from gpugbm.data.few_rows import FEW_ROWS, encode_matrix, is_plain_real
from gpugbm.data.schema import Schema
from gpugbm.data.tables.base import ArrayTable, Table
from gpugbm.data.tables.encoded import EncodedTable


def read_table(X: Any, schema: Schema) -> Table:
    """Check X against a schema and return its table, for prediction. Nothing big is copied."""
    # When serving single rows, microseconds count, so a NumPy matrix goes without an adapter.
    if type(X) is np.ndarray and X.ndim == 2 and is_plain_real(X.dtype):
        schema.check_width(X.shape[1])
        if schema.is_numeric:
            return ArrayTable(X)
        if len(X) <= FEW_ROWS and schema.has_only_numbers:
            return ArrayTable(encode_matrix(X, schema, float_dtype(X.dtype)))
    return _under_schema(open_rows(X, schema), schema)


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
