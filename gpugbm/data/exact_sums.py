"""Sums over all ranks that no order of rows can change, because only integers are added."""

import math

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.arrays import module_of
from gpugbm_kernels.device import Array

# Totals stay below 2 ** 62, which leaves an int64 room for a sign and one more addition.
TOTAL_BITS = 62


def bits_per_row(n_rows: int) -> int:
    """How large each of so many integers may be, if their sum is to fit."""
    return TOTAL_BITS - max(n_rows - 1, 0).bit_length()


def _survey(values: Array, collective: Collective) -> tuple[float, int]:
    """The largest magnitude on any rank, which is NaN if any value is, and the number of values."""
    facts = np.zeros((2, collective.size), np.int64)
    if values.size:
        largest = np.maximum(abs(float(values.min())), abs(float(values.max())))
        facts[:, collective.rank] = largest.view(np.int64), values.size
    collective.allreduce(facts)
    return float(facts[0].view(np.float64).max()), int(facts[1].sum())


def largest_magnitude(values: Array, collective: Collective) -> float:
    return _survey(values, collective)[0]


def _unit(largest: float, n_values: int) -> float:
    return math.ldexp(1.0, max(-1000, math.frexp(largest)[1] - bits_per_row(n_values)))


def fixed_point(values: Array, collective: Collective) -> tuple[Array, float]:
    """Finite float64 values as int64 multiples of a power of two, and that power."""
    unit = _unit(*_survey(values, collective))
    return module_of(values).rint(values * (1 / unit)).astype(np.int64), unit


def exact_sum(values: Array, collective: Collective) -> float:
    """The sum of float64 values, each taken to twice the bits of `fixed_point`."""
    largest, n_values = _survey(values, collective)
    if not math.isfinite(largest):
        return largest
    unit, fine = _unit(largest, n_values), 2.0 ** bits_per_row(n_values)
    xp = module_of(values)
    rest = values * (1 / unit)
    whole = xp.rint(rest)
    rest -= whole
    rest *= fine
    totals = np.array([int(part.astype(np.int64).sum()) for part in (whole, rest)])
    coarse_total, fine_total = collective.allreduce(totals).tolist()
    return (coarse_total * int(fine) + fine_total) / int(fine) * unit


def integer_weights(weight: Array | None, collective: Collective) -> Array | None:
    """Positive weights as positive integers in the same proportions."""
    if weight is None:
        return None
    return module_of(weight).maximum(fixed_point(weight, collective)[0], 1)
