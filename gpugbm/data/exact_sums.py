"""Sums of floats over all ranks that do not depend on the order or the partitioning of the rows.

Floating-point addition rounds, so its result depends on the order. Here each value is first rounded
to a multiple of one unit, and the multiples are added as integers. The unit is a power of two that
follows from the number of values and the largest magnitude, which no partitioning changes. For
example, 1,000 values can have 62 - 10 = 52 bits each. If the largest is 5.0, which is below 2 ** 3,
the unit is 2 ** -49.

All ranks must call a function that takes a `collective` together.
"""

import math

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.arrays import module_of
from gpugbm_kernels.device import Array

# Totals stay below 2 ** 62, which leaves an int64 room for a sign and one more addition.
TOTAL_BITS = 62


def bits_per_row(n_rows: int) -> int:
    """How many bits each of `n_rows` integers may have, if their sum is to fit `TOTAL_BITS`."""
    return TOTAL_BITS - max(n_rows - 1, 0).bit_length()


def _largest_and_count(values: Array, collective: Collective) -> tuple[float, int]:
    """The largest magnitude on any rank, which is NaN if any value is, and the number of values."""
    # Each rank fills only its own column, so the sum gathers them, the float's bits included.
    by_rank = np.zeros((2, collective.size), np.int64)
    if values.size:
        largest = np.maximum(abs(float(values.min())), abs(float(values.max())))
        by_rank[:, collective.rank] = largest.view(np.int64), values.size
    collective.allreduce(by_rank)
    return float(by_rank[0].view(np.float64).max()), int(by_rank[1].sum())


def largest_magnitude(values: Array, collective: Collective) -> float:
    """The largest absolute value on any rank, or NaN if any value is NaN."""
    return _largest_and_count(values, collective)[0]


def _unit(largest: float, n_values: int) -> float:
    # The lower limit keeps 1 / unit finite.
    return math.ldexp(1.0, max(-1000, math.frexp(largest)[1] - bits_per_row(n_values)))


def fixed_point(values: Array, collective: Collective) -> tuple[Array, float]:
    """Round finite float64 values to multiples of the unit. Returns them as int64, and the unit."""
    unit = _unit(*_largest_and_count(values, collective))
    return module_of(values).rint(values * (1 / unit)).astype(np.int64), unit


def exact_sum(values: Array, collective: Collective) -> float:
    """The sum of float64 values over all ranks. It is NaN or +inf if a value is not finite.

    What rounding to the unit leaves of each value is summed too, in a much finer unit. So the
    values count with twice the bits that `fixed_point` gives them.
    """
    largest, n_values = _largest_and_count(values, collective)
    if not math.isfinite(largest):
        return largest
    unit, fine_scale = _unit(largest, n_values), 2.0 ** bits_per_row(n_values)
    xp = module_of(values)
    rest = values * (1 / unit)
    whole = xp.rint(rest)
    rest -= whole
    rest *= fine_scale
    totals = np.array([int(integers.astype(np.int64).sum()) for integers in (whole, rest)])
    coarse_total, fine_total = collective.allreduce(totals).tolist()
    return (coarse_total * int(fine_scale) + fine_total) / int(fine_scale) * unit


def integer_weights(weight: Array | None, collective: Collective) -> Array | None:
    """Positive weights as int64 in the same proportions. Even the smallest gets at least 1."""
    if weight is None:
        return None
    return module_of(weight).maximum(fixed_point(weight, collective)[0], 1)
