"""Numba's disk cache, made safe against edited sources and against workers that share it.

The `kernel` decorators of `cpu/jit.py` and `cuda/jit.py` compile every kernel through `cached`.
"""

import hashlib
import inspect
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from gpugbm_kernels.interrupts import deferring_interrupts

_DEVICE_FOLDERS = {"cpu", "cuda"}


@cache
def _digest(root: Path, folder: str) -> str:
    """Hash every source that a device's kernels could call: all but the other device's folder."""
    foreign = _DEVICE_FOLDERS - {folder}
    paths = [path for path in root.rglob("*.py") if path.relative_to(root).parts[0] not in foreign]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]


def cached(jit: Callable[..., Any], function: Callable[..., Any], folder: str) -> Any:
    """Apply a decorator of Numba's with caching on. `folder` is the device's: "cpu" or "cuda"."""
    # Numba checks only the kernel's own file, and would miss an edit to a function that it calls.
    # Cache files are named after the function, so a digest in its name makes any edit a miss.
    function.__qualname__ = f"v{_digest(Path(__file__).parent, folder)}.{function.__qualname__}"
    compiled = jit(cache=True)(function)
    # Numba numbers a kernel's files without a lock. Two workers that save code for different types
    # or processors at once would take the same number, and one would later load the other's.
    files = compiled._cache._cache_file
    numbered = files._data_name
    files._data_name = lambda _: numbered(uuid.uuid4().int >> 64)
    # `compile` calls LLVM both to compile and to load from the cache, and either can lose a Ctrl-C.
    compiled.compile = deferring_interrupts()(compiled.compile)
    return compiled


def name_after(function: Callable[..., Any], callee: Callable[..., Any]) -> Callable[..., Any]:
    """Give a closure a cache entry of its own, for a callee that is defined outside this package.

    The name includes a digest of the callee's folder, so that an edit there is a miss too.
    """
    digest = _digest(Path(inspect.getfile(callee)).parent, "")
    function.__qualname__ = f"v{digest}.{callee.__qualname__}.{function.__name__}"
    return function
