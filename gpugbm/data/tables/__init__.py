"""Any container of features, read as floats under a schema."""

from typing import Any

import numpy as np

from gpugbm.data.schema import Schema
from gpugbm.data.tables.base import ArrayTable, Table
from gpugbm_kernels.device import is_on_gpu

__all__ = ["Table", "read_table"]


def read_table(X: Any, schema: Schema) -> Table:
    """Check X against a schema. Nothing big is copied."""
    table = ArrayTable(X if is_on_gpu(X) else np.asarray(X))
    if table.n_columns != schema.n_features:
        raise ValueError(
            f"X has {table.n_columns} features, but gpugbm is expecting {schema.n_features} "
            "features as input."
        )
    return table
