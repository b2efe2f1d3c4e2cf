"""`count_codes` on either device, for few codes and for many."""

import numpy as np
import pytest

from gpugbm.data.arrays import count_codes


@pytest.mark.parametrize(("n_rows", "n_codes"), [(0, 3), (100, 3), (100, 50_000)])
def test_codes_are_counted_however_many_there_are(device, n_rows, n_codes):
    codes = np.random.default_rng(0).integers(n_codes, size=n_rows)
    expected = (codes[:, None] == np.arange(n_codes)).sum(axis=0)
    np.testing.assert_array_equal(count_codes(device.asarray(codes), n_codes), expected)
