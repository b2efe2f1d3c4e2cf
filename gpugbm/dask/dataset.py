"""A fit's training and eval sets as blocks on the cluster. The client sees only their lengths."""

from collections import Counter
from collections.abc import Mapping
from typing import Self

import numpy as np
from dask.typing import Key
from distributed import Future, futures_of

from gpugbm.dask.alignment import Recipe, check_totals, persist_together, plan, sources_of
from gpugbm.dask.board import Survey
from gpugbm.dask.recovery import CAME_BACK_DIFFERENT, Unrecoverable
from gpugbm.dask.session import Session
from gpugbm.data.part import Part

_FAILED = ("error", "cancelled")


class Dataset:
    """`parts` holds each set's whole collections, under the words that start a message about it."""

    def __init__(self, session: Session, parts: Mapping[str, Part]) -> None:
        self._session = session
        self._sources = {owner: sources_of(part) for owner, part in parts.items()}
        for owner, sources in self._sources.items():
            check_totals({name: source.lengths for name, source in sources.items()}, owner)
        self.blocks: dict[Key, Future] = {}
        self.recipes: list[list[Recipe]] = []  # of each set, once the lengths are known
        self.watched: set[str] = set()  # the workers whose loss would touch the data
        self.dropped_rows: Counter[str] = Counter()  # of the training set, by lost worker
        self._keys: dict[tuple[str, str], list[Key]] = {}  # by owner and field
        self._declared: dict[Key, int] = {}  # lengths
        self._measured: dict[Key, int] = {}
        self._scapegoat: str | None = None  # a worker that lost partitions are put down to

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def load(self) -> Survey:
        """Wait until every block is in memory, and say where."""
        if not self.blocks:
            self._persist()
        submit = self._session.client.submit
        shapes = {
            key: submit(np.shape, block, pure=False)
            for key, block in self.blocks.items()
            if key not in self._declared
        }
        try:
            while True:
                survey = self._look(shapes)
                if survey and self._measure(shapes):
                    return survey
        finally:
            for shape in shapes.values():
                shape.release()

    def drop(self, worker: str, indices: set[int]) -> None:
        """Give up these training partitions, and any others that turn out to be gone for good."""
        self._scapegoat = worker
        if self.recipes:
            self._give_up([self.recipes[0]], indices, set())

    def release(self) -> None:
        """Let go of the blocks. The next `load` computes those anew that the user does not hold."""
        for block in self.blocks.values():
            block.release()
        self.blocks, self.recipes, self._measured = {}, [], {}

    def _persist(self) -> None:
        sources = {
            (owner, name): source
            for owner, fields in self._sources.items()
            for name, source in fields.items()
        }
        collections = [source.collection for source in sources.values()]
        persisted = persist_together(collections, self._session.client.persist)
        for (field, source), collection in zip(sources.items(), persisted, strict=True):
            blocks = sorted(futures_of(collection), key=_position)
            self.blocks |= {block.key: block for block in blocks}
            self._keys[field] = [block.key for block in blocks]
            if source.lengths is not None:
                self._declared |= zip(self._keys[field], source.lengths, strict=True)

    def _look(self, shapes: Mapping[Key, Future]) -> Survey | None:
        """Wait a moment. The survey, if all blocks and their shapes are there."""
        wanted = [*self.blocks, *(shapes[key].key for key in self.blocks if key in shapes)]
        # Read before the survey, which then shows any death that made a block fail.
        failed = {key for key, block in self.blocks.items() if block.status in _FAILED}
        survey = self._session.survey(self.watched, wanted, wait=not failed)
        self.watched = survey.computing | survey.storing
        self._session.liveness.check_can_start(survey, survey.computing)
        if failed and self._scapegoat and self.recipes:
            self._give_up(self.recipes, set(), failed)
        elif failed:
            raise self._explain(self.blocks[failed.pop()])
        has_worker = any(pulse.status == "running" for pulse in survey.workers.values())
        return survey if has_worker and all(key in survey.holders for key in wanted) else None

    def _measure(self, shapes: Mapping[Key, Future]) -> bool:
        """Learn the lengths and make the recipes, unless a worker fails to answer."""
        client, wanted = self._session.client, {k: shapes[k] for k in self.blocks if k in shapes}
        if wanted:
            try:
                found = client.sync(client.gather, wanted, callback_timeout=self._session.timeout)
            except TimeoutError:
                return False
            for key, (n_rows, *_) in found.items():
                if self._measured.setdefault(key, n_rows) != n_rows:
                    raise Unrecoverable(CAME_BACK_DIFFERENT)
        lengths = self._declared | self._measured
        self.recipes = self.recipes or [
            plan(
                {name: [(k, lengths[k]) for k in self._keys[owner, name]] for name in fields}, owner
            )
            for owner, fields in self._sources.items()
        ]
        return True

    def _give_up(self, sets: list[list[Recipe]], indices: set[int], keys: set[Key]) -> None:
        """Remove from these sets the partitions that have such an index, or need such a block."""
        assert self._scapegoat is not None
        n_rows = sum(recipe.n_rows for recipe in self.recipes[0])
        for recipes in sets:
            recipes[:] = [r for r in recipes if r.index not in indices and keys.isdisjoint(r.keys)]
            if not any(recipe.n_rows for recipe in recipes):
                raise Unrecoverable("no row of the training set, or of an eval set, is left")
        self.dropped_rows[self._scapegoat] += n_rows - sum(r.n_rows for r in self.recipes[0])
        needed = {key for recipes in self.recipes for recipe in recipes for key in recipe.keys}
        for key in self.blocks.keys() - needed:
            self.blocks.pop(key).release()

    def _explain(self, block: Future) -> BaseException:
        if block.status == "cancelled":
            return Unrecoverable(
                f"the block {block.key!r} is gone and cannot be computed again, as it was "
                "scattered or cancelled; load the data through tasks, or replicate it"
            )
        error = block.exception(self._session.timeout)
        if not self.recipes:
            return error
        unrecoverable = Unrecoverable(f"computing the block {block.key!r} again raised {error!r}")
        unrecoverable.__cause__ = error
        return unrecoverable


def _position(block: Future) -> tuple[object, ...]:
    """A block's key is its collection's name, and then its position."""
    return block.key[1:] if isinstance(block.key, tuple) else ()
