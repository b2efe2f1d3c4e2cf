"""A fit's progress, saved where the same call will find it."""

import os
import warnings
from collections.abc import Sequence
from time import monotonic

from gpugbm import storage
from gpugbm.callbacks.event import Callback
from gpugbm.callbacks.value_digest import digest_of
from gpugbm.job import Progress
from gpugbm.model import checkpoint_file, model_file
from gpugbm.params import Params

# The wait after a save is at least this long, and this many times what the save took.
_MIN_SECONDS_BETWEEN_SAVES = 1.0
_WAIT_PER_SAVE_TIME = 200


class Checkpoints:
    """The saves of one call of `fit`.

    A file's name is a digest of all that decides the result: the data, the parameters and a
    `context` such as the model of a warm start. Callbacks are part of that, but their state is
    often a log or a connection that no two runs share. So it counts only once they steer the fit.
    """

    def __init__(
        self,
        folder: storage.Location,
        params: Params,
        callbacks: Sequence[Callback] = (),
        context: object = None,
    ) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"checkpoint_dir must be a path or a URL, not {folder!r}")
        self._files, self._folder = storage.locate(folder)
        self._files.makedirs(self._folder, exist_ok=True)
        call = digest_of((_chosen(params), context))
        self._calls = {
            steered: (call, digest_of(tuple(callbacks), with_state=steered))
            for steered in (True, False)
        }
        self.steered = False
        self._n_passed_over = 0
        self._saved: tuple[str, int] | None = None  # the path, and the rounds in it
        self._due = monotonic() + _MIN_SECONDS_BETWEEN_SAVES

    def load(self, data_digest: str) -> tuple[Progress, str] | None:
        """The progress of an earlier run of this call, and its file."""
        for steered in (True, False):
            path = self._path(data_digest, steered)
            try:
                content = self._files.cat_file(path)
            except FileNotFoundError:
                continue
            try:
                progress = decode(content)
            except ValueError as error:
                raise ValueError(
                    f"Cannot resume from the checkpoint {path}, which is left as it is. {error} "
                    "Move or delete the file to start afresh."
                ) from error
            self.steered, self._saved = steered, (path, progress.model.n_rounds)
            return progress, path
        return None

    def pass_over(self) -> None:
        """Leave the file that `load` gave to the call that made it, and use the next name."""
        self._n_passed_over += 1
        self.steered, self._saved = False, None

    def is_due(self) -> bool:
        return monotonic() >= self._due

    def save(self, data_digest: str, progress: Progress) -> None:
        """A save that fails is a warning: it is no reason to lose the fit too."""
        path, n_rounds = self._path(data_digest, self.steered), progress.model.n_rounds
        if n_rounds == 0 or self._saved == (path, n_rounds):
            return
        started = monotonic()
        try:
            storage.write(self._files, path, encode(progress))
            self._saved = path, n_rounds
        except Exception as error:  # each remote store has errors of its own
            warnings.warn(f"Could not save the checkpoint {path}: {error!r}", stacklevel=2)
        ended = monotonic()
        self._due = ended + max(_MIN_SECONDS_BETWEEN_SAVES, _WAIT_PER_SAVE_TIME * (ended - started))

    def _path(self, data_digest: str, steered: bool) -> str:
        name = digest_of((data_digest, steered, self._calls[steered]))[:32]
        number = f"-{self._n_passed_over}" if self._n_passed_over else ""
        return f"{self._folder.rstrip('/')}/{name}{number}{checkpoint_file.SUFFIX}"


def _chosen(params: Params) -> dict[str, object]:
    """Those not at their defaults, so that a release which adds one finds the earlier files."""
    return {
        name: value
        for name, value in vars(params).items()
        if digest_of(value) != digest_of(getattr(Params, name))
    }


def encode(progress: Progress) -> bytes:
    document = {name: getattr(progress, name) for name in ("learning_rate", "history", "stopped")}
    return checkpoint_file.pack({"booster": model_file.to_document(progress.model), **document})


def decode(content: bytes) -> Progress:
    """Undo `encode`, or raise ValueError."""
    document = checkpoint_file.unpack(content)
    try:
        return Progress(model_file.from_document(document.pop("booster")), **document)
    except (LookupError, TypeError) as error:
        raise ValueError(f"It is damaged: {error!r}.") from error
