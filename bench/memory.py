"""Peak memory beyond what was held before, whichever library allocates it."""

import ctypes
import gc
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

_POLL_SECONDS = 0.001


def watch_host() -> Callable[[], int | None]:
    """Start watching this process. The function that is returned gives its peak so far."""
    return partial(host_peak_since, reset_host_peak())


def reset_host_peak() -> int | None:
    """Reset Linux's high-water mark and return the resident bytes, or None where it cannot be."""
    gc.collect()
    try:
        # Return freed memory to the system, or the next fit would reuse it without being counted.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError, TypeError):
        return None
    return _read_status("VmRSS")


def host_peak_since(resident: int | None) -> int | None:
    return None if resident is None else max(0, _read_status("VmHWM") - resident)


def _read_status(name: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"\n{name}:")[2].split()[0])


def device_peak(function: Callable[[], object]) -> int:
    """The most GPU memory in use during a call. It polls the driver, so do not time the call."""
    import cupy

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    gpu, done = cupy.cuda.Device(), threading.Event()
    free = [gpu.mem_info[0]]

    def poll() -> None:
        while not done.wait(_POLL_SECONDS):
            free.append(gpu.mem_info[0])

    poller = threading.Thread(target=poll)
    poller.start()
    try:
        function()
    finally:
        done.set()
        poller.join()
    return free[0] - min(*free, gpu.mem_info[0])
