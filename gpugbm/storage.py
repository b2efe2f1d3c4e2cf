"""Writes whole files safely, at a local path or an fsspec URL, for models and checkpoints."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

Location = str | os.PathLike[str]


def locate(location: Location) -> tuple[Any, str]:
    """Return the location's fsspec file system, and its path within that."""
    import fsspec  # Only a process that uses files pays for this import.

    text = os.fspath(location)
    if "://" in text:
        return fsspec.url_to_fs(text)
    # fsspec would take a "::" in a local name for a chain of protocols.
    return fsspec.filesystem("file"), str(Path(text).expanduser().absolute())


def write(files: Any, path: str, content: bytes) -> None:
    """Replace a file in one step, so that neither a reader nor a crash meets half of one.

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
            # Copying comes first, as fsspec's generic `mv` reads both paths as glob patterns.
            files.cp_file(temporary, path)
        except NotImplementedError:
            files.mv(temporary, path)  # A store that cannot copy, such as SFTP, has its own `mv`.
    finally:
        with suppress(OSError):
            files.rm_file(temporary)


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
