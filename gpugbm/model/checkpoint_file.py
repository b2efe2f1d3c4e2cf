"""The format of a checkpoint's file. `callbacks/checkpoints.py` decides what it holds, and when.

It is two lines of JSON. The first is a header with the version and the second line's SHA-256. The
second is a fit's progress, with the model's document under the key "booster". For a
cross-validation that is the folds' mean, and "folds" lists their own documents. The format lives in
this package because `Booster.load` reads it too.

The header's version covers only these keys. Each document states its own version of the model's
format, so a new one of those needs no new version here.
"""

import hashlib
import json
from typing import Any

from gpugbm.storage import SET_ASIDE

FORMAT, VERSION = "gpugbm checkpoint", 1
SUFFIX = ".checkpoint"


def pack(document: dict[str, Any]) -> bytes:
    body = json.dumps(document, separators=(",", ":")).encode()
    header = {"format": FORMAT, "version": VERSION, "sha256": hashlib.sha256(body).hexdigest()}
    return b"%s\n%s\n" % (json.dumps(header).encode(), body)


def is_checkpoint(content: bytes) -> bool:
    return content.startswith(b'{"format": "%s"' % FORMAT.encode())


def unpack(content: bytes) -> dict[str, Any]:
    """Undo `pack`, or raise ValueError."""
    first_line, _, body = content.strip().partition(b"\n")
    try:
        header = json.loads(first_line)
        if header["format"] != FORMAT:
            raise ValueError("It is not a gpugbm checkpoint.")
        if header["version"] > VERSION:
            raise ValueError(f"Its version, {header['version']}, needs a newer gpugbm.")
        if header["sha256"] != hashlib.sha256(body).hexdigest():
            raise ValueError("It is damaged: its checksum does not match.")
        return dict(json.loads(body))
    except (json.JSONDecodeError, UnicodeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"It is damaged: {error!r}.") from error


def only_one_in(files: Any, folder: str) -> str:
    """The path of the only checkpoint in a folder. `files` is an fsspec file system."""
    listed = {path.removesuffix(SET_ASIDE) for path in files.ls(folder, detail=False)}
    paths = sorted(path for path in listed if path.endswith(SUFFIX))
    if len(paths) != 1:
        advice = f"Name one of them, such as {paths[0]}." if paths else "Name a model's file."
        raise IsADirectoryError(
            f"Cannot load {folder}: it is a folder with {len(paths)} checkpoints. {advice}"
        )
    return paths[0]
