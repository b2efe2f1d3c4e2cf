"""The compilers' disk caches fail in every way, under a kernel that is quick to compile."""

import errno
import os
import subprocess
import sys
import tempfile
import threading
from functools import partial

import locket
import numba
import pytest

from gpugbm import backend
from gpugbm_kernels import caching
from gpugbm_kernels.cpu.jit import kernel

pytestmark = pytest.mark.filterwarnings("error:gpugbm cannot save")


def disk_full(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def run(device, tmp_path, monkeypatch):
    """Runs a kernel as a new process would have it, and returns whether the cache had it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(caching, "_warning", threading.Lock())
    values = device.xp.zeros(1)

    def run():
        def increment(values):
            values[0] += 1

        if device.kind == "cuda":
            from gpugbm_kernels.cuda import jit

            compiled = jit.kernel(increment)
            launch = partial(jit.launch, compiled, 1, 1)
        else:
            launch = compiled = kernel(increment)
        before = values.item()
        launch(values)
        assert values.item() == before + 1
        return bool(compiled.stats.cache_hits)

    return run


def with_a_hole(content):
    """The pickle is still sound, as a kernel's machine code is one string of bytes in it."""
    start = content.find(b"\x7fELF") if b"\x7fELF" in content else len(content) // 2
    return content[:start] + bytes(64) + content[start + 64 :]


DAMAGES = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "zeros": lambda content: bytes(len(content)),
    "a hole": with_a_hole,
}


@pytest.mark.parametrize("suffix", ["nbi", "nbc"], ids=["index", "data"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_replaced(run, tmp_path, suffix, damage):
    assert not run()
    [file] = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    assert [run(), run()] == [False, True]


@pytest.mark.parametrize("n_written", [0, 1], ids=["index", "data"])
def test_a_full_disk_gives_one_warning(run, tmp_path, monkeypatch, n_written):
    outcomes = iter([os.replace] * n_written)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *paths: next(outcomes, disk_full)(*paths))
        with pytest.warns(UserWarning, match="No space left.*NUMBA_CACHE_DIR") as caught:
            assert [run(), run()] == [False, False]
    [warning] = [each for each in caught if "gpugbm" in str(each.message)]
    assert str(tmp_path) in str(warning.message)
    assert not list(tmp_path.rglob("*.tmp.*"))
    assert [run(), run()] == [False, True]


def test_a_damaged_index_on_a_full_disk(run, tmp_path, monkeypatch):
    run()
    next(tmp_path.rglob("*.nbi")).write_bytes(b"")
    monkeypatch.setattr(os, "replace", disk_full)
    with pytest.warns(UserWarning, match="No space left"):
        assert not run()


def test_no_writable_folder_gives_one_warning(run, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "makedirs", refuse)  # Permissions would not stop root.
    with pytest.warns(UserWarning, match="__pycache__.*not writable.*NUMBA_CACHE_DIR") as caught:
        assert [run(), run()] == [False, False]
    [warning] = [each for each in caught if "gpugbm" in str(each.message)]
    assert str(tmp_path) in str(warning.message)


def test_a_worker_waits_for_the_one_that_compiles(run, tmp_path):
    run()
    [index], [path] = tmp_path.rglob("*.nbi"), tmp_path.rglob("*.lock")
    saved, other = index.read_bytes(), locket.lock_file(str(path))
    index.unlink()

    def finish():
        index.write_bytes(saved)
        other.release()

    other.acquire()
    threading.Timer(0.3, finish).start()
    assert run()


def test_a_worker_that_freezes_while_it_compiles_holds_nobody_up(run, tmp_path, monkeypatch):
    run()
    [index], [path] = tmp_path.rglob("*.nbi"), tmp_path.rglob("*.lock")
    index.unlink()
    monkeypatch.setattr(caching, "_WAIT_SECONDS", 0.1)
    with locket.lock_file(str(path)):
        assert not run()
    assert run()


def test_a_disk_without_locks(run, monkeypatch):
    monkeypatch.setattr(locket, "_lock_file_non_blocking", disk_full)
    assert [run(), run()] == [False, True]


def test_without_the_jit_the_error_names_the_variable():
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", "from gpugbm import Booster"]
    errors = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert errors.count("Traceback") == 1
    assert "NUMBA_DISABLE_JIT set" in errors.splitlines()[-1]


@pytest.mark.gpu
def test_cupys_full_cache_is_named(monkeypatch, tmp_path):
    import cupy

    device = backend.select_device("cuda", None)
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", disk_full)
    with pytest.raises(OSError, match=r"CuPy cannot keep.*set CUPY_CACHE_DIR"), device:
        cupy.RawKernel(
            f'extern "C" __global__ void f() {{}} // {os.urandom(8).hex()}', "f"
        ).compile()
    with pytest.raises(OSError) as caught, device:
        (tmp_path / "missing").read_bytes()
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.gpu
def test_a_full_temporary_folder_is_not_blamed_on_the_packages(monkeypatch):
    monkeypatch.setattr(tempfile, "mkdtemp", disk_full)
    assert "set TMPDIR" in backend.find_gpu_problem.__wrapped__().reason


@pytest.mark.gpu
def test_a_folder_that_cupy_cannot_make_is_not_blamed_on_the_packages(tmp_path):
    (tmp_path / "file").touch()
    folder = str(tmp_path / "file" / "cache")
    environment = os.environ | {"CUPY_CACHE_DIR": folder, "PYTHONPATH": os.pathsep.join(sys.path)}
    script = "from gpugbm import backend; print(backend.find_gpu_problem().reason)"
    reason = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert folder in reason and "set CUPY_CACHE_DIR" in reason
