"""cuDF's own dtypes. For all other values it uses NumPy's and pandas'."""

import pandas as pd
import pyarrow as pa
from pandas.api.extensions import ExtensionDtype


class _Dtype(ExtensionDtype):
    type = object

    def __repr__(self):
        return self.name


class CategoricalDtype(_Dtype):
    """Not a `pandas.CategoricalDtype`. Its categories are an index on the GPU."""

    name = "category"

    def __init__(self, categories=None, ordered=False):
        from cudf.core.frame import Index

        self.categories = Index(pd.Index([], dtype="str") if categories is None else categories)
        self.ordered = ordered

    def to_pandas(self):
        return pd.CategoricalDtype(self.categories.to_pandas(), self.ordered)

    def __eq__(self, other):
        if isinstance(other, CategoricalDtype):
            return other is self or self.to_pandas() == other.to_pandas()
        return isinstance(other, str) and other == self.name

    def __hash__(self):
        return hash(self.name)


class Decimal128Dtype(_Dtype):
    name = "decimal128"
    _metadata = ("precision", "scale")

    def __init__(self, precision, scale=0):
        self.precision, self.scale = precision, scale


class IntervalDtype(_Dtype):
    name = "interval"
    _metadata = ("subtype", "closed")

    def __init__(self, subtype=None, closed="right"):
        self.subtype, self.closed = subtype, closed


class ListDtype(_Dtype):
    name = "list"
    _metadata = ("element_type",)

    def __init__(self, element_type):
        self.element_type = element_type


def is_decimal_or_list(dtype):
    if isinstance(dtype, pd.ArrowDtype):
        return pa.types.is_decimal(dtype.pyarrow_dtype) or pa.types.is_list(dtype.pyarrow_dtype)
    return isinstance(dtype, Decimal128Dtype | ListDtype)
