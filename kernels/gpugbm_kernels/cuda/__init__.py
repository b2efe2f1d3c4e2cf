"""The CUDA device. Every allocation goes through CuPy, and every launch to its current stream."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Self

import cupy as cp

from gpugbm_kernels.cuda import elementwise, predict, ranking, shap
from gpugbm_kernels.device import Item, Result


class CudaDevice:
    """Implements `gpugbm_kernels.device.Device` on CuPy's current GPU."""

    kind = "cuda"
    xp: ModuleType = cp

    def __init__(self) -> None:
        properties = cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id)
        self.name = f"cuda ({properties['name'].decode()})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return [function(item) for item in items]

    asarray = staticmethod(cp.asarray)
    exp = staticmethod(elementwise.exp)
    log = staticmethod(elementwise.log)
    add_leaf_values = staticmethod(predict.add_leaf_values)
    find_leaves = staticmethod(predict.find_leaves)
    sort_queries = staticmethod(ranking.sort_queries)
    pull_pairs = staticmethod(ranking.pull_pairs)
    add_shap_values = staticmethod(shap.add_shap_values)
