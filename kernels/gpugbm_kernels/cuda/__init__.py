"""The CUDA device: Numba-CUDA kernels, and CUDA C++ for the histograms.

Every allocation goes through CuPy, and every launch goes to CuPy's current stream.
"""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Self

import cupy as cp

from gpugbm_kernels.caching import explain_cupy_cache
from gpugbm_kernels.cuda import (
    binning,
    elementwise,
    engine,
    eval_rows,
    gradients,
    graphs,
    hashes,
    memory,
    packing,
    predict,
    quantiles,
    ranking,
    refit,
    selection,
    shap,
    stages,
    sums,
    survival,
    transfers,
)
from gpugbm_kernels.cuda.streams import stream_of_thread
from gpugbm_kernels.device import Item, Result


class CudaDevice:
    """Implements `gpugbm_kernels.device.Device` on CuPy's current GPU.

    A fit needs `own_stream`, because the default stream cannot record a CUDA graph, and because
    waiting for another rank must not hold up other users of the GPU. Without it, work and new
    arrays belong to the caller's stream.
    """

    kind = "cuda"
    xp: ModuleType = cp

    def __init__(self, own_stream: bool = True) -> None:
        properties = cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id)
        self.name = f"cuda ({properties['name'].decode()})"
        self._has_own_stream = own_stream

    def __enter__(self) -> Self:
        """Make this device's stream current, and order its work after the caller's.

        Whenever any `with stream:` statement ends, CuPy returns to the stream of the enclosing one
        and forgets a `use()`. So this stream is entered as a context and not with `use()`, and
        `__exit__` restores the caller's stream itself.
        """
        self.callers_stream = cp.cuda.get_current_stream()
        self._stream = stream_of_thread("fit") if self._has_own_stream else self.callers_stream
        if self._stream != self.callers_stream:
            self._stream.wait_event(self.callers_stream.record())
        self._stream.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stream.__exit__(*error)
        self.callers_stream.use()
        # Order the caller's later work after ours, but not after an error: the stream may then be
        # stuck in an allreduce whose other ranks are gone.
        if self._stream != self.callers_stream and error[0] is None:
            self.callers_stream.wait_event(self._stream.record())
        if explanation := explain_cupy_cache(error[1]):
            error[1].add_note(explanation)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return [function(item) for item in items]

    wait_for_all_streams = staticmethod(graphs.wait_for_all_streams)
    memory_if_short = staticmethod(memory.memory_if_short)
    asarray = staticmethod(cp.asarray)
    fetch = staticmethod(transfers.fetch)
    upload = staticmethod(transfers.upload)
    wait = staticmethod(transfers.wait)
    make_recorder = graphs.GraphRecorder
    find_largest = staticmethod(sums.find_largest)
    sum_in_units = staticmethod(sums.sum_in_units)
    exp = staticmethod(elementwise.exp)
    log = staticmethod(elementwise.log)
    add_leaf_values = staticmethod(predict.add_leaf_values)
    find_leaves = staticmethod(predict.find_leaves)
    sort_queries = staticmethod(ranking.sort_queries)
    compute_lambdas = staticmethod(ranking.compute_lambdas)
    add_shap_values = staticmethod(shap.add_shap_values)
    write_sort_keys = staticmethod(quantiles.write_sort_keys)
    sort_runs = staticmethod(quantiles.sort_runs)
    search_runs = staticmethod(quantiles.search_runs)
    list_distinct = staticmethod(quantiles.list_distinct)
    sum_by_digit = staticmethod(selection.sum_by_digit)
    choose_digits = staticmethod(selection.choose_digits)
    bin_block = staticmethod(binning.bin_block)
    bin_values = staticmethod(binning.bin_values)
    mix_row_hashes = staticmethod(hashes.mix_row_hashes)
    add_byte_hashes = staticmethod(hashes.add_byte_hashes)
    compute_gradients = staticmethod(gradients.compute_gradients)
    compute_softmax_gradients = staticmethod(gradients.compute_softmax_gradients)
    store_gradients = staticmethod(gradients.store_gradients)
    compute_aft_terms = staticmethod(survival.compute_aft_terms)
    sample_rows = staticmethod(gradients.sample_rows)
    pack_bins = staticmethod(packing.pack_bins)
    unpack_bins = staticmethod(packing.unpack_bins)
    count_slices_and_chunks = staticmethod(stages.count_slices_and_chunks)
    make_engine = engine.CudaEngine
    write_residuals = staticmethod(refit.write_residuals)
    refit_leaves = staticmethod(refit.refit_leaves)
    list_branches = staticmethod(eval_rows.list_branches)
    add_grown_tree = staticmethod(eval_rows.add_grown_tree)
