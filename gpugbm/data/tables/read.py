"""Any container of features, read as floats under a schema."""

from typing import Any

import numpy as np

from gpugbm.data.adapters import Adapter, open_adapter
from gpugbm.data.arrays import REAL, float_dtype
from gpugbm.data.cudf_interop import make_default_stream_wait
from gpugbm.data.schema import Schema
from gpugbm.data.tables.base import ArrayTable, Table
from gpugbm.data.tables.encoded import EncodedTable

_FEW_ROWS = 32  # whose categories are looked up one by one sooner than they are factorised


def read_table(X: Any, schema: Schema) -> Table:
    """Check X against a schema. Nothing big is copied."""
    # In serving, microseconds count.
    if type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in REAL and X.itemsize <= 8:
        schema.check_width(X.shape[1])
        if schema.is_numeric:
            return ArrayTable(X)
        if len(X) <= _FEW_ROWS and schema.has_only_numbers:
            return ArrayTable(_with_codes(X, schema))
    return _under_schema(open_adapter(X), schema)


def _with_codes(X: np.ndarray, schema: Schema) -> np.ndarray:
    coded = X.astype(float_dtype(X.dtype))
    for column, code_of in schema.codes.items():
        coded[:, column] = [code_of.get(value, np.nan) for value in X[:, column].tolist()]
    return coded


def read_adapter(adapter: Adapter, schema: Schema) -> Table:
    """For a fit. On a CPU its threads share the reading, and each starts on the default stream."""
    if adapter.on_gpu:
        make_default_stream_wait()
    return _under_schema(adapter, schema)


def _under_schema(adapter: Adapter, schema: Schema) -> Table:
    if adapter.table is None or not schema.is_numeric:
        table = EncodedTable(adapter, schema)
        return table.sparse() if adapter.is_mostly_zeros() else table
    schema.check_width(adapter.n_columns)
    return adapter.table
