"""A stand-in for cuDF. See `tests/standins`."""

from cudf.core.dtypes import CategoricalDtype, Decimal128Dtype, IntervalDtype, ListDtype
from cudf.core.frame import DataFrame, Index, MultiIndex, RangeIndex, Series, concat, from_pandas
from cudf.options import get_option, set_option

__version__ = "26.10.00+standin"
__all__ = [
    "CategoricalDtype",
    "DataFrame",
    "Decimal128Dtype",
    "Index",
    "IntervalDtype",
    "ListDtype",
    "MultiIndex",
    "RangeIndex",
    "Series",
    "concat",
    "from_pandas",
    "get_option",
    "set_option",
]
