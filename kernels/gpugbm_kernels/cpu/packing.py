"""Copies some of the histograms' bins to and from the buffer that ranks exchange."""

import numpy as np

from gpugbm_kernels.cpu.intrinsics import pointer
from gpugbm_kernels.cpu.jit import kernel


@kernel
def pack_bins(histograms: np.ndarray, positions: np.ndarray, packed: np.ndarray) -> None:
    for build in range(len(histograms)):
        sums = pointer(histograms[build])
        for share in range(len(packed)):
            at, out = pointer(positions[share]), pointer(packed[share, build])
            for i in range(packed.shape[2]):
                out[2 * i], out[2 * i + 1] = sums[2 * at[i]], sums[2 * at[i] + 1]


@kernel
def unpack_bins(share: np.ndarray, positions: np.ndarray, histograms: np.ndarray) -> None:
    for build in range(len(histograms)):
        at, sums, out = pointer(positions), pointer(share[build]), pointer(histograms[build])
        for i in range(share.shape[1]):
            out[2 * at[i]], out[2 * at[i] + 1] = sums[2 * i], sums[2 * i + 1]
