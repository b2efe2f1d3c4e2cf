import math
from collections import Counter

import numpy as np
import pytest
from numba import njit
from scipy.special import logsumexp

from gpugbm import Huber, Quantile, Tweedie
from gpugbm.collective import SingleRank
from gpugbm.data.exact_sums import QueuedSums, exact_sum
from gpugbm.data.meta_info import MetaInfo
from gpugbm.objectives.aft import AFTLoss
from gpugbm.objectives.huber import HuberLoss
from gpugbm.objectives.lambdamart import LambdaMartLoss
from gpugbm.objectives.log_loss import BinaryLogLoss, CrossEntropyLoss, MulticlassLogLoss
from gpugbm.objectives.quantile import AbsoluteErrorLoss, MultiQuantileLoss, QuantileLoss
from gpugbm.objectives.registry import OBJECTIVES
from gpugbm.objectives.squared_error import SquaredErrorLoss
from gpugbm.objectives.tweedie import GammaLoss, PoissonLoss, TweedieLoss
from gpugbm_kernels import sampling
from gpugbm_kernels.cpu import elementwise
from gpugbm_kernels.device import to_host
from tests.ranks import on_ranks


def test_exp_and_log_are_accurate_and_alike_on_both_devices(device):
    x = np.random.default_rng(0).uniform(-1, 1, 20_000) ** 5 * 700
    for name, values, ulps in (("exp", x, 2), ("log", np.exp(x), 3)):
        found = to_host(getattr(device, name)(device.asarray(values)))
        np.testing.assert_array_max_ulp(found, getattr(np, name)(values), ulps)
        np.testing.assert_array_equal(found, getattr(elementwise, name)(values))


def gradients_of(objective, device, target, scores):
    """The gradients and the hessians of rows without weights, each as [output, row]."""
    info = MetaInfo(target[None], None, None, None, None, (range(len(target)),), len(target))
    pairs = device.xp.empty((*scores.shape, 2), np.float32)
    objective.gradient_function(info.on(device), device, SingleRank())(
        device.asarray(scores), pairs
    )
    return to_host(pairs)[..., 0], to_host(pairs)[..., 1]


def huber(error):
    return np.where(abs(error) < 0.7, error**2 / 2, 0.7 * (abs(error) - 0.35))


# The objective, its loss, and its hessian over the true one if that ratio is fixed.
LOSSES = [
    (SquaredErrorLoss(), lambda y, f: (y - f) ** 2 / 2, 1),
    (BinaryLogLoss(), lambda y, f: np.logaddexp(0, f) - y * f, 1),
    (CrossEntropyLoss(), lambda y, f: y * np.logaddexp(0, -f) + (1 - y) * np.logaddexp(0, f), 1),
    (QuantileLoss(Quantile(0.9)), lambda y, f: np.maximum(0.9 * (y - f), -0.1 * (y - f)), None),
    (AbsoluteErrorLoss(), lambda y, f: abs(y - f) / 2, None),
    (HuberLoss(Huber(0.7)), lambda y, f: huber(y - f), None),
    (PoissonLoss(), lambda y, f: np.exp(f) - y * f, 2),
    (TweedieLoss(Tweedie(1.3)), lambda y, f: y * np.exp(-0.3 * f) / 0.3 + np.exp(0.7 * f) / 0.7, 1),
    (GammaLoss(), lambda y, f: y * np.exp(-f) + f, 1),
]


def test_every_objective_has_its_derivatives_checked():
    # Below, and in test_ranking.py, test_quantiles.py and test_survival.py.
    elsewhere = {MulticlassLogLoss, LambdaMartLoss, MultiQuantileLoss, AFTLoss}
    assert {type(objective) for objective, *_ in LOSSES} == set(OBJECTIVES) - elsewhere


@pytest.mark.parametrize(
    ("objective", "value", "damping"), LOSSES, ids=[o.name for o, *_ in LOSSES]
)
def test_derivatives_equal_finite_differences(device, objective, value, damping):
    rng, step = np.random.default_rng(0), 1e-4
    target, scores = rng.uniform(0.1, 1, 200), rng.normal(size=(1, 200))
    gradient, hessian = gradients_of(objective, device, target, scores)
    below, at, above = (value(target, scores + shift) for shift in (-step, 0, step))
    np.testing.assert_allclose(gradient, (above - below) / (2 * step), rtol=1e-6, atol=1e-7)
    assert (hessian > 0).all()
    if damping:
        np.testing.assert_allclose(hessian, damping * (above - 2 * at + below) / step**2, rtol=1e-4)


def test_softmax_derivatives(device):
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(0, 4, 1500), rng.normal(size=(4, 1500)) + 900
    gradient, hessian = gradients_of(MulticlassLogLoss(), device, labels.astype(float), scores)
    chances = np.exp(scores - logsumexp(scores, axis=0))
    np.testing.assert_allclose(gradient, chances - np.eye(4)[labels].T, rtol=1e-6)
    np.testing.assert_allclose(hessian, 2 * chances * (1 - chances), rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_a_sum_is_the_same_however_it_is_dealt(device, scale):
    rng = np.random.default_rng(0)
    values = rng.normal(size=5000) * 10 ** rng.uniform(-6, 6, 5000) * scale
    alone = exact_sum(device.asarray(values), SingleRank())
    assert alone == pytest.approx(math.fsum(values), rel=1e-15, abs=0)
    shares = [*np.array_split(rng.permutation(values), 3), values[:0]]
    assert on_ranks(4, lambda rank: exact_sum(shares[rank.rank], rank)) == [alone] * 4


def test_queued_sums_are_the_exact_sums(device):
    rng = np.random.default_rng(0)
    values = rng.normal(size=1003) * 10 ** rng.uniform(-9, 9, 1003)
    lines = np.outer([0, 5e-324, 1e-305, 1e-200, 1, 1, 1, 1, 1e295], values)
    lines[5, 7], lines[6, 7], lines[6, 8], lines[7] = -np.inf, -np.nan, np.inf, np.arange(1003) / 2
    lines[7, 0] = 2.0**51  # so that the unit is 1, and every other value is a tie
    sums = QueuedSums(len(lines), len(values), device, SingleRank())
    sums.queue(device.asarray(lines))
    sums.fetch()
    device.wait()
    np.testing.assert_array_equal(sums.read(), [exact_sum(line, SingleRank()) for line in lines])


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
