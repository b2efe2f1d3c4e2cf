import math
from collections import Counter

import numpy as np
import pytest
from numba import njit
from scipy.special import logsumexp

from gpugbm.collective import Solo
from gpugbm.data.sums import exact_sum
from gpugbm_kernels import sampling
from gpugbm_kernels.cpu import elementwise
from gpugbm_kernels.device import to_host
from gpugbm_kernels.losses import Loss
from tests.ranks import on_ranks


def test_exp_and_log_are_accurate_and_alike_on_both_devices(device):
    x = np.random.default_rng(0).uniform(-1, 1, 20_000) ** 5 * 700
    for name, values, ulps in (("exp", x, 2), ("log", np.exp(x), 3)):
        found = to_host(getattr(device, name)(device.asarray(values)))
        np.testing.assert_array_max_ulp(found, getattr(np, name)(values), ulps)
        np.testing.assert_array_equal(found, getattr(elementwise, name)(values))


def gradients_of(device, loss, parameter, target, scores):
    pairs = device.xp.empty((*scores.shape, 2), np.float32)
    arrays = map(device.asarray, (target[None], np.empty(0), scores))
    device.compute_gradients(loss, parameter, *arrays, pairs)
    return to_host(pairs)[..., 0], to_host(pairs)[..., 1]


def huber(error):
    return np.where(abs(error) < 0.7, error**2 / 2, 0.7 * (abs(error) - 0.35))


# The loss, its parameter, its value, and the kernel's hessian over the true one if that is fixed.
LOSSES = [
    (Loss.SQUARED, 0.0, lambda y, f: (y - f) ** 2 / 2, 1),
    (Loss.LOGISTIC, 0.0, lambda y, f: np.logaddexp(0, f) - y * f, 1),
    (Loss.QUANTILE, 0.9, lambda y, f: np.maximum(0.9 * (y - f), -0.1 * (y - f)), None),
    (Loss.HUBER, 0.7, lambda y, f: huber(y - f), None),
    (Loss.POISSON, 0.0, lambda y, f: np.exp(f) - y * f, 2),
    (Loss.TWEEDIE, 1.3, lambda y, f: y * np.exp(-0.3 * f) / 0.3 + np.exp(0.7 * f) / 0.7, 1),
    (Loss.TWEEDIE, 2.0, lambda y, f: y * np.exp(-f) + f, 1),
]


@pytest.mark.parametrize(("loss", "parameter", "value", "damping"), LOSSES)
def test_derivatives_equal_finite_differences(device, loss, parameter, value, damping):
    rng, step = np.random.default_rng(0), 1e-4
    target, scores = rng.uniform(0.1, 1, 200), rng.normal(size=(1, 200))
    gradient, hessian = gradients_of(device, loss, parameter, target, scores)
    below, at, above = (value(target, scores + shift) for shift in (-step, 0, step))
    np.testing.assert_allclose(gradient, (above - below) / (2 * step), rtol=1e-6, atol=1e-7)
    assert (hessian > 0).all()
    if damping:
        np.testing.assert_allclose(hessian, damping * (above - 2 * at + below) / step**2, rtol=1e-4)


def test_softmax_derivatives(device):
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(0, 4, 1500), rng.normal(size=(4, 1500)) + 900
    gradient, hessian = gradients_of(device, Loss.SOFTMAX, 0.0, labels.astype(float), scores)
    chances = np.exp(scores - logsumexp(scores, axis=0))
    np.testing.assert_allclose(gradient, chances - np.eye(4)[labels].T, rtol=1e-6)
    np.testing.assert_allclose(hessian, 2 * chances * (1 - chances), rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_a_sum_is_the_same_however_it_is_dealt(device, scale):
    rng = np.random.default_rng(0)
    values = rng.normal(size=5000) * 10 ** rng.uniform(-6, 6, 5000) * scale
    alone = exact_sum(device.asarray(values), Solo())
    assert alone == pytest.approx(math.fsum(values), rel=1e-15, abs=0)
    shares = [*np.array_split(rng.permutation(values), 3), values[:0]]
    assert on_ranks(4, lambda rank: exact_sum(shares[rank.rank], rank)) == [alone] * 4


@pytest.mark.parametrize("n", [2, 7, 28])
def test_shuffles_are_even_permutations(n):
    shuffled = njit(lambda key, index: sampling._shuffled(sampling.mix(key, 0), index, n))
    orders = [[shuffled(key, index) for index in range(n)] for key in range(200 * n)]
    assert all(sorted(order) == list(range(n)) for order in orders)
    firsts = Counter(order.index(0) for order in orders)
    assert max(abs(firsts[index] - 200) for index in range(n)) < 4 * math.sqrt(200)


def test_the_hash_wraps_around_by_definition():
    def twin(key, value):
        state = ((key ^ value) * sampling._ODD + sampling._SALT) % 2**64
        state = ((state ^ state >> 32) * sampling._ODD + key) % 2**64
        state = (state ^ state >> 29) * sampling._ODD % 2**64
        return state ^ state >> 32

    mix = njit(lambda key, value: sampling.mix(key, value))
    for key, value in np.random.default_rng(0).integers(-(2**63), 2**63, (50, 2)).tolist():
        assert mix(key, value) % 2**64 == twin(key, value)
    assert "mul nsw" not in mix.inspect_llvm(mix.signatures[0])  # whose overflow is undefined
