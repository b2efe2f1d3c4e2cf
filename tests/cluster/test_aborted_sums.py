"""An abort of NCCL does not stop the queued work, which goes on with whatever the buffers hold.

An illegal address would then spoil the worker's CUDA context, and with it every later fit.
"""

import threading

import numpy as np
import pytest

from gpugbm.cluster.cancellation import AttemptCancelled
from gpugbm.training.round_grower import RoundGrower
from tests.cluster.test_column_shares import plans  # noqa: F401
from tests.test_same_bits import arguments
from tests.training import deal, fit_on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("plans")]
N_ROUNDS = 2


def stale_words(rng, array):
    """Replace none, some or all of the words by any bits, small numbers or odd floats."""
    kinds = (
        rng.integers(-(2**63), 2**63 - 1, array.shape),
        rng.integers(0, 2 ** rng.integers(1, 40), array.shape),
        rng.choice([np.inf, np.nan, 1e300], array.shape).view(np.int64),
    )
    stale = np.choose(rng.choice(3, array.shape, p=rng.dirichlet([0.5] * 3)), kinds)
    is_stale = rng.random(array.shape) < rng.choice([0, 0, 0.2, 1])
    array.set(np.where(is_stale, stale, array.get()))


@pytest.mark.parametrize("name", ["best first", "leaf size", "quantile"])
def test_no_kernel_leaves_its_arrays(name, monkeypatch):
    import cupy

    rng, is_over, queue = np.random.default_rng(0), threading.Event(), RoundGrower.queue_round

    def queue_after_an_abort(self, index, learning_rate):
        collective = self._collective
        if collective.rank:
            is_over.wait(300)
            raise AttemptCancelled
        collective._allreduce = collective._reduce_scatter = lambda array, *_: stale_words(
            rng, array
        )
        try:
            for index in range(N_ROUNDS):
                queue(self, index, learning_rate)
                self._device.wait()  # This raises if a kernel has faulted.
        finally:
            is_over.set()
        raise AttemptCancelled

    monkeypatch.setattr(RoundGrower, "queue_round", queue_after_an_abort)
    data, params = arguments(name)
    data = {key: rows[:800] for key, rows in data.items()}
    allocator = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(None)  # A pool would hide an access just beyond an array.
    try:
        with pytest.raises(AttemptCancelled):
            fit_on_ranks(deal(data, [700, 100], 2), ["cuda", "cpu"], **params)
    finally:
        cupy.cuda.set_allocator(allocator)
