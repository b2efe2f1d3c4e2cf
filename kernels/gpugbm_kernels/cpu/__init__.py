"""The CPU device: Numba kernels on a pool of threads.

Each method is a function in the module named after its job. One that uses several threads takes the
pool as its first argument, and the device is that pool.
"""

from collections.abc import Callable
from types import ModuleType

import numpy as np
import psutil

from gpugbm_kernels.cpu import (
    binning,
    elementwise,
    engine,
    eval_rows,
    gradients,
    hashes,
    packing,
    predict,
    quantiles,
    ranking,
    refit,
    selection,
    shap,
    sums,
    survival,
)
from gpugbm_kernels.cpu.host_memory import cap_threads, free_memory
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.device import to_host


class _Unrecorded:
    """Implements `gpugbm_kernels.device.Recorder`. A CPU has no launches to save."""

    def replay(self, queue_work: Callable[[], None]) -> None:
        queue_work()

    def close(self) -> None:
        pass


class CpuDevice(Threads):
    """Implements `gpugbm_kernels.device.Device`, which documents the methods."""

    kind = "cpu"
    xp: ModuleType = np

    def __init__(self, n_threads: int) -> None:
        n_threads = cap_threads(n_threads)
        super().__init__(n_threads)
        self.name = f"cpu ({n_threads} thread{'s' * (n_threads > 1)})"
        self.memory_limit: int | None = None  # bytes past which this process would be killed

    def memory_if_short(self, n_bytes: int) -> int | None:
        free = free_memory().n_bytes
        if self.memory_limit:
            free = min(free, max(0, self.memory_limit - psutil.Process().memory_info().rss))
        return None if n_bytes <= free else free

    def fetch(self, array: np.ndarray) -> np.ndarray:
        return array

    def wait(self) -> None:
        pass

    asarray = staticmethod(to_host)
    make_recorder = _Unrecorded
    find_largest = staticmethod(sums.find_largest)
    sum_in_units = staticmethod(sums.sum_in_units)
    exp = staticmethod(elementwise.exp)
    log = staticmethod(elementwise.log)
    add_leaf_values = predict.add_leaf_values
    find_leaves = predict.find_leaves
    sort_queries = ranking.sort_queries
    compute_lambdas = ranking.compute_lambdas
    add_shap_values = shap.add_shap_values
    write_sort_keys = staticmethod(quantiles.write_sort_keys)
    sort_runs = quantiles.sort_runs
    search_runs = quantiles.search_runs
    list_distinct = staticmethod(quantiles.list_distinct)
    sum_by_digit = selection.sum_by_digit
    choose_digits = staticmethod(selection.choose_digits)
    bin_block = staticmethod(binning.bin_block)
    bin_values = staticmethod(binning.bin_values)
    mix_row_hashes = hashes.mix_row_hashes
    add_byte_hashes = hashes.add_byte_hashes
    compute_gradients = gradients.compute_gradients
    compute_softmax_gradients = gradients.compute_softmax_gradients
    store_gradients = gradients.store_gradients
    compute_aft_terms = survival.compute_aft_terms
    sample_rows = gradients.sample_rows
    pack_bins = staticmethod(packing.pack_bins)
    unpack_bins = staticmethod(packing.unpack_bins)
    count_slices_and_chunks = engine.count_slices_and_chunks
    make_engine = engine.make_engine
    write_residuals = refit.write_residuals
    refit_leaves = refit.refit_leaves
    list_branches = staticmethod(eval_rows.list_branches)
    add_grown_tree = eval_rows.add_grown_tree
