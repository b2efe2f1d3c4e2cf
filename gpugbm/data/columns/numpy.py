"""Columns that NumPy or CuPy holds."""

import numpy as np

from gpugbm.data.arrays import REAL
from gpugbm.data.columns.base import Column, FactorColumn, ValueColumn, complex_data, unusable
from gpugbm.data.columns.objects import factorize_text, object_column
from gpugbm_kernels.device import Array


def array_column(values: Array) -> Column:
    kind = values.dtype.kind
    if kind in REAL or kind in "Mm":
        return ValueColumn(values.dtype, values.__getitem__)
    if kind in "UST":
        return FactorColumn(
            "text", lambda rows: factorize_text(values[rows].tolist()), is_respelled=kind == "S"
        )
    if kind == "O":
        if isinstance(values, np.ma.MaskedArray):
            values = np.where(np.ma.getmaskarray(values), np.asarray(None), values.data)
        return object_column(values)
    raise complex_data() if kind == "c" else unusable(values.dtype)
