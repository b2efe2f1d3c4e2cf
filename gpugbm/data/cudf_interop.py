"""What it takes to call cuDF safely: its stream, and the proxies of `cudf.pandas`.

cuDF's C++ core fills, reads and frees arrays on the default stream, and its Python layer works on
CuPy's current one. It is right only while these are the same, but a fit has a stream of its own,
and neither stream waits for the other. So every call to cuDF goes inside `on_default_stream`.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import narwhals as nw

from gpugbm.data.arrays import array_module
from gpugbm_kernels.device import Array


def is_cudf(value: object) -> bool:
    cudf = nw.dependencies.get_cudf()
    return cudf is not None and isinstance(value, cudf.DataFrame | cudf.Series | cudf.Index)


def to_pandas(value: Any) -> Any:
    """A cuDF container as its pandas counterpart. Anything else is returned as it is."""
    if not is_cudf(value):
        return value
    with on_default_stream():
        return value.to_pandas()


def is_proxy(value: object) -> bool:
    """Whether it is a proxy of `cudf.pandas`, which only poses as a pandas or NumPy object."""
    # Another thread may still be importing the module, and then there are no proxies yet.
    check = getattr(sys.modules.get("cudf.pandas"), "is_proxy_object", None)
    return check is not None and check(value)


def unwrap(value: Any) -> Any:
    """The object that a proxy holds now, on the host or the GPU. Other values stay as they are.

    This reads a private attribute, because each public method of a proxy asks for one library's
    object, and would copy the data if the other library held it.
    """
    return value._fsproxy_wrapped if is_proxy(value) else value


@contextmanager
def on_default_stream() -> Iterator[None]:
    """Run the `with` block on the default stream, in order with the current stream's work.

    It starts after all that the current stream has queued, and that stream's later work waits for
    it.
    """
    current, default = _streams()
    _order(current, default)
    try:
        with default:
            yield
    finally:
        current.use()  # leaving the block forgets a stream that was chosen by `use`
    _order(default, current)


def adopt(array: Array) -> Array:
    """Make an array from `on_default_stream` safe to use on the current stream, by copying it.

    The default stream may reuse the original's memory as soon as that is dropped, even while the
    current stream is still reading it.
    """
    current, default = _streams()
    if current == default:
        return array
    copy = array.copy("K")
    _order(current, default)
    return copy


def make_default_stream_wait() -> None:
    """Make the default stream's later work wait for all that the current stream has queued."""
    _order(*_streams())


def _streams() -> tuple[Any, Any]:
    cuda = array_module(on_gpu=True).cuda
    return cuda.get_current_stream(), cuda.Stream.null


def _order(earlier: Any, later: Any) -> None:
    if earlier != later:
        later.wait_event(earlier.record())
