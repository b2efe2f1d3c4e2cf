"""Saves a fit's progress, under a name by which the same call of `fit` will find it again.

The name is a digest of all that decides the result: the data, the parameters, the callbacks and any
model that a warm start continues. Different fits can therefore share a folder, and none resumes
from another's file. A change to what is hashed would orphan users' checkpoints in silence.

Callbacks need care. A callback's state, such as a list that it closes over, may be a schedule of
learning rates that decides the model. More often it is a log or a connection, which no two runs
share. So a call has two names. The first covers the callbacks' code without their state. The second
covers the state too, and is used once a callback *steers* the fit, by stopping it or by changing
its learning rate.

`model/checkpoint_file.py` defines the file's format.
"""

import os
import warnings
from collections.abc import Sequence
from time import monotonic

from gpugbm import storage
from gpugbm.callbacks.event import Callback
from gpugbm.callbacks.value_digest import digest_of
from gpugbm.job import Progress
from gpugbm.model import checkpoint_file, fold_models, model_file
from gpugbm.params import Params

# After a save, the next waits at least this long, and at least this many times as long as the save
# took. So even on a slow store, saving takes only about 0.5% of a fit's time.
_MIN_SECONDS_BETWEEN_SAVES = 1.0
_WAIT_PER_SAVE_TIME = 200


class Checkpoints:
    """The checkpoint files of one call of `fit`.

    `context` is whatever decides the result besides the data, the parameters and the callbacks.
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
        call = digest_of((_non_default(params), context))
        # Both are taken now, before any callback has run and changed its own state.
        self._call_digests = {
            is_steered: (call, digest_of(tuple(callbacks), with_state=is_steered))
            for is_steered in (True, False)
        }
        self.is_steered = False  # The monitor sets this once a callback has changed the fit.
        self._n_rejected = 0
        self._saved: tuple[str, int] | None = None  # the latest file, and its number of rounds
        self._next_save_time = monotonic() + _MIN_SECONDS_BETWEEN_SAVES

    def load(self, data_digest: str) -> tuple[Progress, str] | None:
        """The progress that an earlier run of this call saved, and the file's path; None if none.

        A steered run's file comes first, since that run went on from where its other file ends.
        """
        for is_steered in (True, False):
            path = self._path(data_digest, is_steered)
            try:
                content = storage.read(self._files, path)
            except FileNotFoundError:
                continue
            try:
                progress = decode(content)
            except ValueError as error:
                raise ValueError(
                    f"Cannot resume from the checkpoint {path}, which is left as it is. {error} "
                    "Move or delete the file to start afresh."
                ) from error
            self.is_steered, self._saved = is_steered, (path, progress.model.n_rounds)
            return progress, path
        return None

    def reject(self) -> None:
        """Leave the file that `load` found untouched, and use the next name: -1, then -2, ...

        The file belongs to a call that has the same digest as this one, but other results.
        """
        self._n_rejected += 1
        self.is_steered, self._saved = False, None

    def is_due(self) -> bool:
        return monotonic() >= self._next_save_time

    def save(self, data_digest: str, progress: Progress) -> None:
        """Save any new rounds. A failure is only a warning, as it is no reason to lose the fit."""
        path, n_rounds = self._path(data_digest, self.is_steered), progress.model.n_rounds
        if n_rounds == 0 or self._saved == (path, n_rounds):
            return
        started = monotonic()
        try:
            storage.write(self._files, path, encode(progress))
            self._saved = path, n_rounds
        except Exception as error:  # Each remote store has its own exception classes.
            warnings.warn(f"Could not save the checkpoint {path}: {error!r}", stacklevel=2)
        ended = monotonic()
        self._next_save_time = ended + max(
            _MIN_SECONDS_BETWEEN_SAVES, _WAIT_PER_SAVE_TIME * (ended - started)
        )

    def _path(self, data_digest: str, is_steered: bool) -> str:
        name = digest_of((data_digest, is_steered, self._call_digests[is_steered]))[:32]
        number = f"-{self._n_rejected}" if self._n_rejected else ""
        return f"{self._folder.rstrip('/')}/{name}{number}{checkpoint_file.SUFFIX}"


def _non_default(params: Params) -> dict[str, object]:
    """The parameters that differ from their defaults.

    Only these are hashed, so that a release which adds a parameter still finds earlier checkpoints.
    """
    return {
        name: value
        for name, value in vars(params).items()
        if digest_of(value) != digest_of(getattr(Params, name))
    }


def encode(progress: Progress) -> bytes:
    """The content of a checkpoint's file."""
    document = {name: getattr(progress, name) for name in ("learning_rate", "history", "stopped")}
    if progress.n_folds > 1:
        models = fold_models.unstack(progress.model, progress.n_folds)
        document["folds"] = [model_file.to_document(model) for model in models]
    booster = model_file.to_document(progress.averaged_model)
    return checkpoint_file.pack({"booster": booster, **document})


def decode(content: bytes) -> Progress:
    """Undo `encode`, or raise ValueError."""
    document = checkpoint_file.unpack(content)
    try:
        booster = document.pop("booster")
        models = [model_file.from_document(one) for one in document.pop("folds", [booster])]
        return Progress(fold_models.stack(models), n_folds=len(models), **document)
    except (LookupError, TypeError) as error:
        raise ValueError(f"It is damaged: {error!r}.") from error
