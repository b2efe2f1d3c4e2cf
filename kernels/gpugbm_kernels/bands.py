"""Divides the bins of the fine columns into *bands*, which a histogram's builder sums one by one.

A band is as many consecutive bins as fit a core's cache, or a thread block's shared memory. It has
whole columns, unless one alone is too large. With at most 1,000 bins in a band:

    column sizes   300  400 | 500 | 1,200        300
    band sizes     700      | 500 | 1,000 | 500
"""

import numpy as np

# `Band` in cuda/histogram.cu must match this record. The first two fields count a histogram's bins.
BAND = np.dtype([(name, "i8") for name in ("offset", "size", "first_column", "stop_column")])


def plan_bands(fine_columns: np.ndarray, most_bins: int) -> np.ndarray:
    """The bands of these `layout.FINE_COLUMN` records: BAND [band]."""
    bands: list[tuple[int, int, int, int]] = []
    for column, (offset, size, _) in enumerate(fine_columns.tolist()):
        if bands and bands[-1][1] + size <= most_bins:
            first_bin, n_bins, first_column, _ = bands.pop()
            bands.append((first_bin, n_bins + size, first_column, column + 1))
            continue
        for skipped in range(0, size, most_bins):
            bands.append((offset + skipped, min(most_bins, size - skipped), column, column + 1))
    return np.array(bands, BAND)
