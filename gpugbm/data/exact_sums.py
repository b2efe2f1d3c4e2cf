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
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.sums import LEAST_UNIT_EXPONENT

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
    return math.ldexp(
        1.0, max(LEAST_UNIT_EXPONENT, math.frexp(largest)[1] - bits_per_row(n_values))
    )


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
    return _join_totals(coarse_total, fine_total, largest, n_values)


def _join_totals(coarse_total: int, fine_total: int, largest: float, n_values: int) -> float:
    bits = bits_per_row(n_values)
    return ((coarse_total << bits) + fine_total) / (1 << bits) * _unit(largest, n_values)


class QueuedSums:
    """Gives what `exact_sum` does, for sums that every round takes, and without a wait.

    It sums `n_lines` lines at once, each of `n_values` over all ranks.
    """

    def __init__(self, n_lines: int, n_values: int, device: Device, collective: Collective) -> None:
        self._n_values, self._bits = n_values, bits_per_row(n_values)
        self._device, self._collective = device, collective
        self._results = device.xp.empty(3 * n_lines, np.int64)  # in one array, for one copy
        self._largest, self._totals = (
            self._results[:n_lines],
            self._results[n_lines:].reshape(-1, 2),
        )

    def queue(self, values: Array) -> None:
        """Queue the sums of float64 [line, row]. This can be recorded."""
        device, largest, totals = self._device, self._largest, self._totals
        values = device.xp.ascontiguousarray(values, np.float64)
        device.find_largest(values, largest)
        device.sum_in_units(values, self._collective.allreduce(largest, "max"), self._bits, totals)
        self._collective.allreduce(totals)

    def fetch(self) -> None:
        """Queue their copy to the host, which CuPy does not allow in a recording."""
        self._fetched = self._device.fetch(self._results)

    def read(self) -> list[float]:
        """Each line's sum, once the device has been waited for."""
        n_lines = len(self._largest)
        largests = self._fetched[:n_lines].view(np.float64).tolist()
        totals = self._fetched[n_lines:].reshape(-1, 2).tolist()
        return [
            _join_totals(coarse, fine, largest, self._n_values) if largest < math.inf else largest
            for largest, (coarse, fine) in zip(largests, totals, strict=True)
        ]


def integer_weights(weight: Array | None, collective: Collective) -> Array | None:
    """Positive weights as int64 in the same proportions. Even the smallest gets at least 1."""
    if weight is None:
        return None
    return module_of(weight).maximum(fixed_point(weight, collective)[0], 1)
