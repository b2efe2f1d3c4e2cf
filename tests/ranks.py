"""Ranks as threads of one process."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpugbm.collective import Collective
from gpugbm_kernels.device import is_on_gpu, to_host


class ThreadRank(Collective):
    transport = "threads"

    def __init__(self, rank, posted, barrier):
        super().__init__(rank, len(posted))
        self.posted, self.barrier = posted, barrier

    def _exchange(self, call, value):
        self.posted[self.rank] = (call, value)
        self.barrier.wait()
        calls, values = zip(*self.posted, strict=True)
        self.barrier.wait()
        assert len(set(calls)) == 1, f"ranks disagree on a call: {calls}"
        return values

    def _allreduce(self, array, reduction):
        assert array.dtype == np.int64 and array.flags.c_contiguous
        arrays = self._exchange((reduction, array.shape), to_host(array).copy())
        total = getattr(np, reduction)(arrays, axis=0)
        if is_on_gpu(array):
            array.set(total)
        else:
            array[...] = total

    def _reduce_scatter(self, array):
        self._allreduce(array, "sum")
        for rank in set(range(self.size)) - {self.rank}:
            array[rank] = -(7**20)  # Nothing may depend on the other ranks' shares.

    def _allgather(self, value):
        return [pickle.loads(sent) for sent in self._exchange("gather", pickle.dumps(value))]


def on_ranks(size, function):
    """The results of `function(collective)` on each rank. The first error ends them all."""
    posted, barrier = [None] * size, threading.Barrier(size, timeout=300)

    def run(rank):
        try:
            return function(ThreadRank(rank, posted, barrier))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    errors = [error for future in futures if (error := future.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    return [future.result() for future in futures]
