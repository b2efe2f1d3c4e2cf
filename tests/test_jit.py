import ctypes
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np
import pytest
from numba.extending import overload

from gpugbm_kernels.cpu.jit import any_layout, kernel, subroutine
from gpugbm_kernels.intrinsics import shared


@pytest.fixture
def start_worker(tmp_path, monkeypatch):
    """Gives a kernel as a new process would have it, with its cache in `tmp_path`."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def start():
        def last(values):
            return values[-1]

        return kernel(last)

    return start


def test_workers_that_save_at_once_never_load_each_others_code(start_worker, tmp_path):
    singles, doubles = np.float32([1, 2]), np.float64([3, 4])
    start_worker()(singles)
    [index] = tmp_path.rglob("*.nbi")
    written_last = index.read_bytes()
    index.unlink()  # the second worker has not seen it yet
    start_worker()(doubles)
    index.write_bytes(written_last)

    later = start_worker()
    assert later(singles) == 2
    assert later.signatures == [(numba.typeof(singles),)]
    assert later.stats.cache_hits.total() == 1


def test_a_subroutine_is_not_forced_into_a_shared_caller():
    doubled = subroutine(lambda value: 2 * value)
    caller = shared(lambda value: doubled(value))
    assert numba.njit(lambda value: caller(value))(3) == 6
    [code] = doubled.inspect_llvm().values()
    assert "alwaysinline" not in code


def press_in_callback():
    ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGINT))()


def press_in_finaliser():
    class Doomed:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    Doomed()


@pytest.fixture
def ctrl_c():
    """Python's own handler, which a process that was started in the background lacks."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def on_typing(hook):
    """A function for kernels of either device. Numba calls the hook when it first meets it."""
    hooks = [hook]

    def function(): ...

    @overload(function)
    def implement():
        while hooks:
            hooks.pop()()
        return lambda: 1

    return function


def uncached_kernel(kind, hook):
    """Launches a kernel that writes 1, and whose compilation calls the hook."""
    one = on_typing(hook)

    def write(values):
        values[0] = one()

    if kind == "cuda":
        from gpugbm_kernels.cuda import jit

        compiled = jit.kernel(write)
        launch = partial(jit.launch, compiled, 1, 1)
    else:
        launch = compiled = kernel(write)
    compiled._cache.disable()
    return launch


@pytest.mark.parametrize("press", [press_in_callback, press_in_finaliser])
def test_ctrl_c_gets_out_of_a_compile_and_the_next_call_works(device, ctrl_c, press):
    launch, values = uncached_kernel(device.kind, press), device.xp.zeros(1)
    with pytest.raises(KeyboardInterrupt):
        launch(values)
    assert values[0] == 0
    launch(values)
    assert values[0] == 1


def test_ctrl_c_does_not_wait_for_the_end_of_a_cpu_kernels_compile(ctrl_c):
    compiled = uncached_kernel("cpu", press_in_callback)
    with pytest.raises(KeyboardInterrupt):
        any_layout(compiled)(np.zeros(1))
    assert not compiled.signatures


def test_a_programs_own_handler_hears_ctrl_c_once():
    heard, values = [], np.zeros(1)
    before = signal.signal(signal.SIGINT, lambda number, frame: heard.append(number))
    try:
        uncached_kernel("cpu", press_in_callback)(values)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (heard, values[0]) == ([signal.SIGINT], 1)


def test_other_threads_compile_too():
    values = np.zeros(1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(uncached_kernel("cpu", lambda: None), values).result()
    assert values[0] == 1
