"""The CUDA streams that gpugbm creates."""

import threading

import cupy as cp

_per_thread = threading.local()


def stream_of_thread(purpose: str) -> cp.cuda.Stream:
    """Return the calling thread's stream for a purpose on the current GPU, created on first use.

    Streams are reused because CuPy's pool keeps freed memory by stream: with a new stream for each
    fit, the memory of earlier fits would be stranded.
    """
    streams = vars(_per_thread)
    name = f"{purpose}_{cp.cuda.runtime.getDevice()}"
    if name not in streams:
        streams[name] = cp.cuda.Stream(non_blocking=True)
    return streams[name]
