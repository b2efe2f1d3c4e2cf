"""Keeps Numba's disk cache honest."""

import hashlib
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from gpugbm_kernels.interrupts import deferring_interrupts


@cache
def _digest(folder: str) -> str:
    root = Path(__file__).parent
    paths = sorted([*root.glob("*.py"), *(root / folder).glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def cached(jit: Callable[..., Any], function: Callable[..., Any], folder: str) -> Any:
    """Apply a decorator of Numba's, with a cache that is never stale and that workers may share."""
    # Numba looks only at the kernel's own file, and would miss a change to a formula.
    function.__qualname__ = f"v{_digest(folder)}.{function.__qualname__}"
    compiled = jit(cache=True)(function)
    # Numba numbers a kernel's files without a lock. Two workers that save code for different types
    # or processors at once would take the same number, and one would later load the other's.
    files = compiled._cache._cache_file
    numbered = files._data_name
    files._data_name = lambda _: numbered(uuid.uuid4().int >> 64)
    # Every miss goes through `compile`, which also loads code from the cache by way of LLVM.
    compiled.compile = deferring_interrupts()(compiled.compile)
    return compiled
