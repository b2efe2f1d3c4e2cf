"""Pauses Python's garbage collector, for work that it would slow down or spoil."""

import gc
import threading


class _CollectorPause:
    """While any thread is inside, Python collects no garbage. Its switch is process-wide."""

    def __init__(self) -> None:
        self._lock, self._n_inside, self._was_enabled = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_inside:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._n_inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if not self._n_inside and self._was_enabled:
                gc.enable()


collector_pause = _CollectorPause()
