"""Whether the current GPU has room for an allocation, whichever allocator CuPy uses."""

import cupy as cp


def memory_if_short(n_bytes: int) -> int | None:
    """Ask the driver, and if it reports too little, try to allocate.

    The driver counts all of a memory pool such as RMM's as used, even the part that is free.
    """
    if n_bytes > cp.cuda.runtime.memGetInfo()[0]:
        try:
            cp.cuda.alloc(n_bytes)
        except MemoryError:
            return cp.cuda.runtime.memGetInfo()[0]
    return None
