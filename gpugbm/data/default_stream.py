"""Sharing arrays between CuPy's current stream and the default one, neither of which waits.

cuDF needs this. Its C++ core fills, reads and frees arrays on the default stream, and its Python
layer on CuPy's current one, so it is right only while these are the same.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpugbm.data.floats import array_module
from gpugbm_kernels.device import Array


@contextmanager
def on_default_stream() -> Iterator[None]:
    """Queue the block's work there: after the current stream's so far, and before its next."""
    current, default = _streams()
    _order(current, default)
    try:
        with default:
            yield
    finally:
        current.use()  # leaving the block forgets a stream that was chosen by `use`
    _order(default, current)


def adopt(array: Array) -> Array:
    """An array from `on_default_stream`, in memory that the current stream may go on using.

    The default stream may reuse the original's memory as soon as that is dropped.
    """
    current, default = _streams()
    if current == default:
        return array
    copy = array.copy("K")
    _order(current, default)
    return copy


def make_default_stream_wait() -> None:
    """Its later work follows all that the current stream has queued so far."""
    _order(*_streams())


def _streams() -> tuple[Any, Any]:
    cuda = array_module(on_gpu=True).cuda
    return cuda.get_current_stream(), cuda.Stream.null


def _order(earlier: Any, later: Any) -> None:
    if earlier != later:
        later.wait_event(earlier.record())
