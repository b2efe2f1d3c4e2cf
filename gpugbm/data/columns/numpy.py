"""Columns that NumPy or CuPy holds."""

import numpy as np

from gpugbm.data.arrays import REAL
from gpugbm.data.columns.base import (
    Column,
    FactorizedColumn,
    ValueColumn,
    complex_data_error,
    unusable_type_error,
)
from gpugbm.data.columns.objects import factorize_text, object_column
from gpugbm_kernels.device import Array


def array_column(values: Array) -> Column:
    """The column of a 1-D array, which may be masked."""
    kind = values.dtype.kind
    if kind in REAL or kind in "Mm":
        return ValueColumn(values.dtype, values.__getitem__)
    if kind in "UST":
        return FactorizedColumn(
            "text", lambda rows: factorize_text(values[rows].tolist()), is_stringified=kind == "S"
        )
    if kind == "O":
        if isinstance(values, np.ma.MaskedArray):
            values = np.where(np.ma.getmaskarray(values), np.asarray(None), values.data)
        return object_column(values)
    raise complex_data_error() if kind == "c" else unusable_type_error(values.dtype)
