import numba
import numpy as np
import pytest

from gpugbm_kernels.intrinsics import bits_of, bits_of_single, either, float_from, fma


@pytest.mark.gpu
def test_the_devices_may_take_turns_at_compiling_an_intrinsic():
    from gpugbm_kernels.cuda.jit import cuda

    def use_all(values):
        bits = either(values[0] > 0, bits_of(values[0]), bits_of_single(np.float32(values[0])))
        values[0] = fma(float_from(bits), 3.0, 1.0)

    for jit in numba.njit, cuda.jit, numba.njit, cuda.jit, numba.njit:
        compiled = jit("void(float64[:])")(use_all)
    values = np.array([2.0])
    compiled(values)
    assert values[0] == 7
