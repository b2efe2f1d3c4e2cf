"""Keeps Ctrl-C from getting lost while Numba compiles.

Python raises `KeyboardInterrupt` in whichever function runs next. After a long call into LLVM, that
is usually one of llvmlite's ctypes callbacks or finalisers, where Python prints an exception and
carries on. So the signal is noted, and handled where an exception can get out.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from numba.core import event

Handler = Callable[[int, FrameType | None], object]


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Handle SIGINT before the next pass of Numba's CPU compiler, or else at the block's end."""
    handler = signal.getsignal(signal.SIGINT)
    if not (_is_main_thread() and callable(handler)):
        yield
        return
    interrupt = _DeferredInterrupt(handler)
    try:
        signal.signal(signal.SIGINT, interrupt.note)
        with event.install_listener("numba:run_pass", interrupt):
            yield
    finally:
        signal.signal(signal.SIGINT, handler)
        interrupt.deliver()


class _DeferredInterrupt(event.Listener):
    """Notes a SIGINT, and passes it to the original handler when a compiler pass starts."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._is_pending = False

    def note(self, number: int, frame: FrameType | None) -> None:
        self._is_pending = True

    def deliver(self) -> None:
        # The listener also hears the passes of other threads, and Ctrl-C is not meant for those.
        if self._is_pending and _is_main_thread():
            self._is_pending = False
            self._handler(signal.SIGINT, None)

    def on_start(self, _: event.Event) -> None:
        self.deliver()

    def on_end(self, _: event.Event) -> None:
        """Numba requires this method. The next pass follows at once, so there is nothing to do."""


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
