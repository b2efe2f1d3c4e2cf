"""Wall-clock time, with the GPU's queue drained at both ends."""

from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import TypeVar

Result = TypeVar("Result")


def now(device: str) -> float:
    if device == "cuda":
        import cupy

        cupy.cuda.runtime.deviceSynchronize()
    return perf_counter()


def timed(function: Callable[[], Result], device: str) -> tuple[Result, float]:
    start = now(device)
    result = function()
    return result, now(device) - start


def median_seconds(function: Callable[[], object], device: str, n_calls: int) -> float:
    return median(timed(function, device)[1] for _ in range(n_calls))
