"""Columns in a scratch file.

Whatever library a column came from, it is one of the three classes in `base.py`, and each of these
reads through a function `fetch`. So it is enough to write what that returns for all rows.
"""

import pickle
from dataclasses import dataclass

import numpy as np

from gpugbm.data.arrays import EXACT_INTEGERS
from gpugbm.data.blocks import ALL
from gpugbm.data.columns.base import (
    MISSING,
    Column,
    DecimalColumn,
    Factorized,
    FactorizedColumn,
    ValueColumn,
)
from gpugbm.data.schema import Kind
from gpugbm.data.scratch import ScratchArray, ScratchFile
from gpugbm_kernels.device import to_host


@dataclass(frozen=True, slots=True)
class StoredColumn:
    """It has values, codes and levels, or for decimals that floats cannot tell apart, both."""

    kind: Kind
    is_categorical: bool
    zones: frozenset[bool]
    is_stringified: bool
    values: ScratchArray | None
    mask: ScratchArray | None  # bool [row]: the missing values, if their dtype has no NaN
    codes: ScratchArray | None
    levels: ScratchArray | None  # pickled
    orders: ScratchArray | None  # pickled

    @staticmethod
    def write(column: Column, file: ScratchFile) -> "StoredColumn":
        values = mask = codes = levels = orders = None
        needs_codes = not isinstance(column, ValueColumn)
        if isinstance(column, ValueColumn):
            fetched = column.fetch(ALL)
            values = file.append(on_host := to_host(fetched))
            if isinstance(fetched, np.ma.MaskedArray):
                mask = file.append(np.ma.getmaskarray(fetched))
            if isinstance(column, DecimalColumn):
                needs_codes = bool((abs(on_host) >= EXACT_INTEGERS).any())
        if needs_codes:
            factorized = column.factorize(ALL)
            narrowest = np.min_scalar_type(-1 - len(factorized.levels))
            codes = file.append(to_host(factorized.codes).astype(narrowest))
            levels = file.append(np.frombuffer(pickle.dumps(factorized.levels), np.uint8))
        if column.read_orders:
            orders = file.append(np.frombuffer(pickle.dumps(column.read_orders()), np.uint8))
        traits = column.kind, column.is_categorical, column.zones, column.is_stringified
        return StoredColumn(*traits, values, mask, codes, levels, orders)

    def open(self) -> Column:
        column: Column
        if self.values is None:
            column = FactorizedColumn(self.kind, self._factorize)
        elif self.codes is None:
            column = ValueColumn(self.values.dtype, self._fetch)
        else:
            column = DecimalColumn(self._fetch, self._factorize)
        column.is_categorical, column.zones = self.is_categorical, self.zones
        column.is_stringified = self.is_stringified
        if (orders := self.orders) is not None:
            column.read_orders = lambda: pickle.loads(orders[ALL].data)
        return column

    def _fetch(self, rows: slice) -> np.ndarray:
        assert self.values is not None
        values = self.values[rows]
        return values if self.mask is None else np.ma.array(values, mask=self.mask[rows])

    def _factorize(self, rows: slice) -> Factorized:
        """Only the levels that these rows use are returned, as callers go through each one."""
        assert self.codes is not None and self.levels is not None
        levels = pickle.loads(self.levels[ALL].data)
        factorized = Factorized(self.codes[rows], levels)
        is_used = factorized.counts() > 0
        codes = factorized.map_levels(is_used.cumsum() - 1, MISSING, np.int64)
        return Factorized(codes, levels[is_used])
