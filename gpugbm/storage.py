"""Reads and writes models and checkpoints whole: at a path or an fsspec URL, or in an open file."""

import errno
import io
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeGuard

Location = str | os.PathLike[str]
SET_ASIDE = ".gpugbm-old"  # ends a file's name while a new one takes its place


def locate(location: Location) -> tuple[Any, str]:
    """Return the location's fsspec file system, and its path within that."""
    import fsspec  # Only a process that uses files pays for this import.
    from fsspec.implementations.cached import CachingFileSystem

    text = os.fspath(location)
    if "://" in text:
        files, path = fsspec.url_to_fs(text)
        # A cache, as in "simplecache::s3://", would go on giving a file that has been replaced.
        while isinstance(files, CachingFileSystem):
            files = files.fs
        return files, path
    # fsspec would take a "::" in a local name for a chain of protocols.
    return fsspec.filesystem("file"), str(Path(text).expanduser().absolute())


def write(files: Any, path: str, content: bytes) -> None:
    """Replace a file or raise. At any moment, `read` gives the whole of the old file or the new.

    The content goes to a temporary file beside it, which then takes its place. `files` and `path`
    come from `locate`.
    """
    if files.isdir(path):
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Name a file in it.")
    if "local" in files.protocol:
        _write_local(Path(path).resolve(), content)
        return
    temporary = f"{path}.{uuid.uuid4().hex}.tmp"
    try:
        files.pipe_file(temporary, content)
        try:
            _put_in_place(files, temporary, path, content)
        except Exception:  # Each store has its own class for "the name is taken".
            if not (files.exists(path) and files.exists(temporary)):
                raise
            _swap(files, temporary, path, content)
        with suppress(Exception):  # The save has succeeded, even if the store forbids deleting.
            _remove(files, path + SET_ASIDE)
    finally:
        with suppress(Exception):
            _remove(files, temporary)


def read(files: Any, path: str) -> bytes:
    """A file's content, even while `write` has it set aside, or after a crash at that moment."""
    for name in (path, path + SET_ASIDE, path):  # A writer may finish between the first two.
        try:
            return files.cat_file(name)
        except OSError as error:
            # SMB's class has the number of a FileNotFoundError, but is not one.
            if not (isinstance(error, FileNotFoundError) or error.errno == errno.ENOENT):
                raise
            missing = error
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from missing


def is_open_file(target: object) -> TypeGuard[IO[Any]]:
    """Some paths have `read` and `write` too, and some open files a path, so the class decides."""
    if isinstance(target, os.PathLike):
        return isinstance(target, io.IOBase)
    return hasattr(target, "read") or hasattr(target, "write")


def write_open_file(file: IO[Any], content: bytes) -> None:
    """Only trying tells text from binary, as wrappers such as `tempfile`'s hide the class."""
    try:
        file.write(content)
    except TypeError:
        file.write(content.decode())
    file.flush()


def read_open_file(file: IO[Any]) -> bytes:
    content = file.read()
    return content.encode() if isinstance(content, str) else content


def _swap(files: Any, temporary: str, path: str, content: bytes) -> None:
    """Replace a file on a store whose rename does not overwrite, such as HDFS, DBFS or SMB."""
    aside = path + SET_ASIDE
    _remove(files, aside)
    try:
        _copy_or_rename(files, path, aside)
        if not files.exists(aside):
            raise OSError(f"Cannot save to {path}: the store will not replace or rename that file.")
        _remove(files, path)
        _put_in_place(files, temporary, path, content)
    except BaseException:
        with suppress(Exception):  # If this fails too, `read` still finds the old file.
            if not files.exists(path):
                _copy_or_rename(files, aside, path)
        raise


def _put_in_place(files: Any, temporary: str, path: str, content: bytes) -> None:
    _copy_or_rename(files, temporary, path)
    # Some of fsspec's file systems, such as WebHDFS, say nothing when the store refuses.
    if not files.exists(path) or files.cat_file(path) != content:
        raise OSError(f"Cannot save to {path}: the store did not put the new file there.")


def _copy_or_rename(files: Any, source: str, target: str) -> None:
    # Copying comes first, as fsspec's generic `mv` reads both paths as glob patterns. But WebHDFS
    # copies by way of a temporary file, which it would leave behind if the target exists.
    if "webhdfs" not in files.protocol:
        with suppress(NotImplementedError):
            files.cp_file(source, target)
            return
    files.mv(source, target)  # A store that cannot copy, such as SFTP, has its own `mv`.


def _remove(files: Any, path: str) -> None:
    if files.exists(path):
        try:
            files.rm_file(path)
        except NotImplementedError:
            files.rm(path)  # DBFS has only this, and there it takes no glob patterns.


def _write_local(target: Path, content: bytes) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {target.name}: there is no folder {target.parent}.")
    temporary = target.with_name(f".gpugbm-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
