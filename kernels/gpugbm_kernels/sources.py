"""Keeps Numba's disk cache honest."""

import hashlib
from functools import cache
from pathlib import Path

from gpugbm_kernels.intrinsics import Function


@cache
def _digest(folder: str) -> str:
    root = Path(__file__).parent
    paths = sorted([*root.glob("*.py"), *(root / folder).glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def stamped(function: Function, folder: str) -> Function:
    """Name a kernel's cache entry after all the code that it may call.

    Numba looks only at the kernel's own file, and would miss a change to a formula.
    """
    function.__qualname__ = f"v{_digest(folder)}.{function.__qualname__}"
    return function
