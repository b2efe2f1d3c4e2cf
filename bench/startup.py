"""What compiling costs: in the first process after an install, and in a later one."""

from collections.abc import Iterator
from functools import partial
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from bench.clock import timed
from bench.options import Options
from bench.processes import run_in_subprocess

_CACHES = "NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"


def time_compiling(options: Options) -> Iterator[dict[str, Any]]:
    """Both processes use one new cache folder, so the installed cache stays as it is."""
    with TemporaryDirectory() as folder:
        caches = dict.fromkeys(_CACHES, folder)
        for process in ("empty cache", "later process"):
            for record in run_in_subprocess(_time_first_calls, options, environment=caches):
                yield {"process": process} | record


def _time_first_calls(options: Options) -> Iterator[dict[str, Any]]:
    start = perf_counter()
    from gpugbm import GBMClassifier  # noqa: F401

    importing = perf_counter() - start
    from bench import workloads
    from bench.libraries import fit_gpugbm

    problem = workloads.choose(options)[0].miniature()
    data = problem.load().on(options.device)
    fit = partial(fit_gpugbm, problem.workload, data, options)
    model, first_fit = timed(fit, options.device)
    yield problem.describe() | {
        "import_seconds": importing,
        "first_fit_seconds": first_fit,
        "second_fit_seconds": timed(fit, options.device)[1],
        "first_predict_seconds": timed(partial(model.predict, data.X_test), options.device)[1],
    }
