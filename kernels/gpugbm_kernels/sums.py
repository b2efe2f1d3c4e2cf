"""One value's part in an exact sum, which `gpugbm/data/exact_sums.py` explains.

Here the unit is chosen on the device, so that the host need not wait between the two passes: the
one that finds the largest magnitude, and the one that adds up the multiples of the unit.
"""

from gpugbm_kernels.intrinsics import float64_bits, inlined, int64
from gpugbm_kernels.portable_math import power_of_two

LEAST_UNIT_EXPONENT = -1000  # which keeps 1 / unit finite
INFINITY_BITS = 0x7FF << 52


@inlined
def magnitude_bits(value: float) -> int:
    """The bits of `abs(value)`. They sort as the magnitudes do, with NaN above infinity."""
    return float64_bits(value) & (2**63 - 1)


@inlined
def scales_for(largest_bits: int, bits_per_row: int) -> tuple[float, float]:
    """How many units make 1, and how many fine units make a unit."""
    unit_exponent = max(LEAST_UNIT_EXPONENT, (largest_bits >> 52) - 1022 - bits_per_row)
    return power_of_two(-unit_exponent), power_of_two(bits_per_row)


@inlined
def in_units(value: float, scales: tuple[float, float]) -> tuple[int, int]:
    """The nearest number of units, and the rest in fine units. Both products are exact."""
    scaled = value * scales[0]
    whole = round(scaled)
    return whole, int64((scaled - whole) * scales[1])
