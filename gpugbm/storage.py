"""Whole files, at a local path or an fsspec URL."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

Location = str | os.PathLike[str]


def locate(location: Location) -> tuple[Any, str]:
    """The fsspec file system, and the path in it."""
    import fsspec  # only a process that uses files needs it

    text = os.fspath(location)
    if "://" in text:
        return fsspec.url_to_fs(text)
    # fsspec would take a "::" in a local name for a chain of protocols.
    return fsspec.filesystem("file"), str(Path(text).expanduser().absolute())


def write(files: Any, path: str, content: bytes) -> None:
    """Replace a file in one step, so that a reader or a crash never meets half of one."""
    if files.isdir(path):
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Name a file in it.")
    if "local" in files.protocol:
        _write_local(Path(path).resolve(), content)
        return
    draft = f"{path}.{uuid.uuid4().hex}.tmp"
    try:
        files.pipe_file(draft, content)
        try:
            files.cp_file(draft, path)  # fsspec's general `mv` takes both paths for patterns
        except NotImplementedError:
            files.mv(draft, path)  # a store that cannot copy, such as SFTP, renames on its own
    finally:
        with suppress(OSError):
            files.rm_file(draft)


def _write_local(target: Path, content: bytes) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {target.name}: there is no folder {target.parent}.")
    draft = target.with_name(f".gpugbm-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
