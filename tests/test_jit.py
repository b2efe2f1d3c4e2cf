import ctypes
import runpy
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np
import pytest
from numba.extending import overload

from gpugbm_kernels import caching
from gpugbm_kernels.cpu.jit import any_layout, kernel, subroutine
from gpugbm_kernels.intrinsics import inlined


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


@pytest.mark.parametrize(
    ("edited", "recompiled"),
    [
        ("layout.py", {"cpu", "cuda"}),
        ("split/gain.py", {"cpu", "cuda"}),
        ("a/new/folder.py", {"cpu", "cuda"}),
        ("cpu/engine.py", {"cpu"}),
        ("cuda/deeper/engine.py", {"cuda"}),
    ],
)
def test_an_edit_renames_the_kernels_that_could_call_it(tmp_path, monkeypatch, edited, recompiled):
    def cache_names(version):
        package = tmp_path / version
        (package / edited).parent.mkdir(parents=True)
        (package / edited).write_text(version)
        monkeypatch.setattr(caching, "__file__", str(package / "caching.py"))
        return {
            folder: caching.cached(numba.njit, lambda: None, folder).py_func.__qualname__
            for folder in ("cpu", "cuda")
        }

    before, after = cache_names("before"), cache_names("after")
    assert {folder for folder in before if before[folder] != after[folder]} == recompiled


def test_a_subroutine_is_not_forced_into_an_inlined_caller():
    doubled = subroutine(lambda value: 2 * value)
    caller = inlined(lambda value: doubled(value))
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


def test_an_edit_to_an_objective_renames_its_kernel(tmp_path):
    def name_with(body):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        (folder / "loss.py").write_text("def derivatives(): return helper()")
        (folder / "helper.py").write_text(f"def helper(): return {body}")
        derivatives = runpy.run_path(str(folder / "loss.py"))["derivatives"]
        return caching.name_after(lambda: None, derivatives).__qualname__

    assert name_with(1) == name_with(1) != name_with(2)
