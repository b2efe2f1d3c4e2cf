"""A temporary file of arrays, for features that do not fit in memory.

The file has no name, so the system frees its space when it is closed or dropped, and also if the
process is killed. It is read and not mapped, as mapped pages count towards a process's memory.
"""

import errno
import io
import os
import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugbm.data.blocks import ALL, bounded

_SPARED_BYTES = 1 << 26  # of the disk, so that other programs can still write to it


class ScratchFile:
    """Arrays are appended, up to `max_bytes` in all. Several threads may write and read at once."""

    def __init__(self, folder: str, max_bytes: int | None = None) -> None:
        self.folder = folder
        self.n_bytes = 0
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile(prefix="gpugbm-", dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def close(self) -> None:
        """Free the space now. Its arrays can no longer be read."""
        with self._lock:
            self._file.close()
            self.n_bytes = 0

    @property
    def room(self) -> int:
        """How many more bytes it may take."""
        room = shutil.disk_usage(self.folder).free - _SPARED_BYTES
        if self._max_bytes is not None:
            room = min(room, self._max_bytes - self.n_bytes)
        return max(room, 0)

    def append(self, values: np.ndarray) -> "ScratchArray":
        """Write a 1-D array. Raises OSError if there is no room for it."""
        left = np.ascontiguousarray(values).view(np.uint8)
        with self._lock:
            if len(left) > self.room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            offset = self._file.seek(self.n_bytes)
            while len(left):
                left = left[self._file.write(left.data) :]
            self.n_bytes += values.nbytes
        return ScratchArray(self, offset, values.dtype, len(values))

    def read_into(self, out: np.ndarray, offset: int) -> None:
        """Fill a contiguous 1-D array."""
        left = out.view(np.uint8)
        with self._lock:
            self._file.seek(offset)
            while len(left):
                if not (n_read := self._file.readinto(left.data)):
                    raise OSError(f"the scratch file in {self.folder} has been cut short")
                left = left[n_read:]


class ScratchArray:
    """A 1-D array in a scratch file. Slicing it reads those items into memory."""

    __slots__ = ("_file", "_length", "_offset", "dtype")  # there is one for each stored column

    def __init__(self, file: ScratchFile, offset: int, dtype: np.dtype, length: int) -> None:
        self._file, self._offset, self.dtype, self._length = file, offset, dtype, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, items: slice) -> np.ndarray:
        items = bounded(items, self._length)
        out = np.empty(items.stop - items.start, self.dtype)
        self.read_into(out, items.start)
        return out

    def read_into(self, out: np.ndarray, start: int) -> None:
        """Fill a contiguous array of any dtype with the items from `start` on."""
        if out.dtype == self.dtype:
            self._file.read_into(out, self._offset + start * self.dtype.itemsize)
        else:
            out[:] = self[start : start + len(out)]


def pack(value: object) -> tuple[bytes, list[np.ndarray]]:
    """Pickle something that holds `ScratchArray`s. Their items are returned beside the pickle."""
    pickler = _Packer(pickled := io.BytesIO())
    pickler.arrays = []
    pickler.dump(value)
    return pickled.getvalue(), pickler.arrays


def unpack(pickled: bytes, arrays: Sequence[np.ndarray], file: ScratchFile) -> Any:
    """Undo `pack`, in any process, and write the arrays to this file."""
    unpickler = _Unpacker(io.BytesIO(pickled))
    unpickler.arrays, unpickler.file = arrays, file
    return unpickler.load()


class _Packer(pickle.Pickler):
    arrays: list[np.ndarray]

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, ScratchArray):
            return None
        self.arrays.append(value[ALL])
        return len(self.arrays) - 1


class _Unpacker(pickle.Unpickler):
    arrays: Sequence[np.ndarray]
    file: ScratchFile

    def persistent_load(self, position: int) -> ScratchArray:
        return self.file.append(self.arrays[position])
