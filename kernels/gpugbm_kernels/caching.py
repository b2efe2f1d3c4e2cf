"""Numba's disk cache, made safe against edited sources, workers that share it, and bad disks.

The `kernel` decorators of `cpu/jit.py` and `cuda/jit.py` compile every kernel through `cached`. The
cache only saves time, so no fault in it is an error. A damaged entry is compiled and saved again,
and a kernel that cannot be saved still runs. Of the workers that share a cache, one compiles each
kernel while the others wait for it.
"""

import hashlib
import inspect
import os
import pickle
import threading
import traceback
import uuid
import warnings
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any

import locket
from numba import config
from numba.core.compiler_lock import global_compiler_lock

from gpugbm_kernels.collector import collector_pause
from gpugbm_kernels.interrupts import deferring_interrupts

_DEVICE_FOLDERS = {"cpu", "cuda"}
_warning = threading.Lock()  # It is taken for good by the process's one warning.
# How long a process waits for another to compile one kernel. The other may be frozen.
_WAIT_SECONDS = 30.0


class _Compiler:
    """Wraps the compiling or loading of any kernel. Numba does that for one kernel at a time."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._locks = ExitStack()

    def compile(self, original: Callable[..., Any], signature: object) -> Any:
        # `original` calls LLVM both to compile and to load, and either can lose a Ctrl-C. It makes
        # so many objects that collecting garbage would add a tenth to its time.
        with deferring_interrupts(), global_compiler_lock, collector_pause, self._locks:
            done = self.seconds - perf_counter()
            try:
                return original(signature)
            finally:
                self.seconds = done + perf_counter()

    def load(self, original: Callable[..., Any], lock_path: str, *arguments: object) -> Any:
        """Look in the cache. After a miss, hold the kernel's lock until it has been compiled."""
        if (found := original(*arguments)) is not None:
            return found
        with suppress(OSError, locket.LockError):
            self._locks.enter_context(locket.lock_file(lock_path, timeout=_WAIT_SECONDS))
        return original(*arguments)


_compiler = _Compiler()


def seconds_compiling() -> float:
    """How long this process has spent on compiling kernels, or on loading them, so far."""
    return _compiler.seconds


@cache
def _digest(root: Path, folder: str) -> str:
    """Hash every source that a device's kernels could call: all but the other device's folder."""
    foreign = _DEVICE_FOLDERS - {folder}
    paths = [path for path in root.rglob("*.py") if path.relative_to(root).parts[0] not in foreign]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]


def cached(jit: Callable[..., Any], function: Callable[..., Any], folder: str) -> Any:
    """Apply a decorator of Numba's with caching on. `folder` is the device's: "cpu" or "cuda"."""
    if config.DISABLE_JIT:
        raise RuntimeError(
            "gpugbm cannot run with NUMBA_DISABLE_JIT set, since its kernels use instructions that "
            "exist only in compiled code. Unset that environment variable (or `disable_jit` in "
            ".numba_config.yaml), and start Python again."
        )
    # Numba checks only the kernel's own file, and would miss an edit to a function that it calls.
    # Cache files are named after the function, so a digest in its name makes any edit a miss.
    function.__qualname__ = f"v{_digest(Path(__file__).parent, folder)}.{function.__qualname__}"
    compiled = jit(function)
    try:
        compiled.enable_caching()
    except RuntimeError:  # Numba found no folder that it can write to.
        folders = [config.CACHE_DIR, str(Path(inspect.getfile(function)).with_name("__pycache__"))]
        _warn_once(f"{', '.join(filter(None, folders))} or the user's cache folder", "not writable")
    else:
        entries = compiled._cache
        lock_path = str(Path(entries._cache_file._index_path).with_suffix(".lock"))
        if Path(inspect.getfile(function)).is_relative_to(Path(__file__).parent):
            # Numba may also compare the file's time, which the layers of an image do not keep.
            entries._cache_file._source_stamp = None
        entries._cache_file = _CheckedFiles(entries._cache_file)
        entries.load_overload = partial(_compiler.load, entries.load_overload, lock_path)
        entries.save_overload = partial(_save_or_warn, entries.save_overload, entries.cache_path)
    compiled.compile = partial(_compiler.compile, compiled.compile)
    return compiled


class _CheckedFiles:
    """Wraps Numba's `IndexDataCacheFile`: a kernel's index, and a data file for each signature.

    Numba does not flush these to disk, so a crash can leave one empty, cut short or with a hole.
    LLVM would run machine code that has a hole, so the data gets a checksum.
    """

    def __init__(self, files: Any) -> None:
        self._files = files
        self.flush = files.flush  # It empties the index.
        # Numba numbers a kernel's files without a lock. Two workers that save code for different
        # types or processors at once would take the same number, and one would load the other's.
        numbered = files._data_name
        files._data_name = lambda _: numbered(uuid.uuid4().int >> 64)

    def load(self, key: object) -> Any:
        """Return the entry, or None if it is missing or damaged."""
        try:
            checksum, content = self._files.load(key) or (None, b"")
            return pickle.loads(content) if checksum == zlib.crc32(content) else None
        except Exception:  # A damaged pickle can raise almost anything.
            return None

    def save(self, key: object, entry: object) -> None:
        content = self._files._dump(entry)
        try:
            self._files._load_index()
        except Exception:
            self.flush()
        self._files.save(key, (zlib.crc32(content), content))


def _save_or_warn(save: Callable[..., None], folder: str, *arguments: object) -> None:
    try:
        save(*arguments)
    except OSError as error:
        _warn_once(folder, error.strerror or str(error))


def _warn_once(folder: str, reason: str) -> None:
    if _warning.acquire(blocking=False):
        warnings.warn(
            f"gpugbm cannot save its compiled kernels in {folder} ({reason}), so each process will "
            "compile them again. Set NUMBA_CACHE_DIR to a writable folder that has free space.",
            stacklevel=2,
        )


def explain_cupy_cache(error: BaseException | None) -> str | None:
    """The cause and the remedy, if the error comes from the files of CuPy's compiler.

    CuPy replaces its damaged entries, but raises a bare OSError if it cannot write. Its cache
    serves the whole process, so it is not ours to turn off.
    """
    if not isinstance(error, OSError) or error.errno is None:
        return None
    modules = {
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    }
    if "cupy.cuda._compiler_cache" in modules:
        variable, default = "CUPY_CACHE_DIR", "~/.cupy/kernel_cache"
    elif "cupy.cuda.compiler" in modules:  # It writes each source to a temporary file.
        variable, default = "TMPDIR", "the temporary folder"
    else:
        return None
    return (
        f"CuPy cannot keep its kernels in {os.environ.get(variable, default)} ({error.strerror}); "
        f"set {variable} to a writable folder that has free space"
    )


def name_after(function: Callable[..., Any], callee: Callable[..., Any]) -> Callable[..., Any]:
    """Give a closure a cache entry of its own, for a callee that is defined outside this package.

    The name includes a digest of the callee's folder, so that an edit there is a miss too.
    """
    digest = _digest(Path(inspect.getfile(callee)).parent, "")
    function.__qualname__ = f"v{digest}.{callee.__qualname__}.{function.__name__}"
    return function
