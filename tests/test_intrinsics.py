import numba
import numpy as np
import pytest

from gpugbm_kernels.intrinsics import float32_bits, float64_bits, float64_from_bits, fma, select


@pytest.mark.gpu
def test_the_devices_may_take_turns_at_compiling_an_intrinsic():
    from gpugbm_kernels.cuda.jit import cuda

    def use_all(values):
        bits = select(values[0] > 0, float64_bits(values[0]), float32_bits(np.float32(values[0])))
        values[0] = fma(float64_from_bits(bits), 3.0, 1.0)

    for jit in numba.njit, cuda.jit, numba.njit, cuda.jit, numba.njit:
        compiled = jit("void(float64[:])")(use_all)
    values = np.array([2.0])
    compiled(values)
    assert values[0] == 7
