"""A fit's training and eval sets as blocks on the cluster. The client sees only their lengths."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from dask.core import flatten
from dask.typing import Key
from distributed import Future, futures_of

from gpugbm.dask.alignment import (
    Recipe,
    arguments_of,
    check_totals,
    is_frame,
    persist_together,
    plan,
)
from gpugbm.dask.board import Survey
from gpugbm.dask.recovery import CAME_BACK_DIFFERENT, Unrecoverable
from gpugbm.dask.row_order import Rows, check_order, indexes_to_compare, measure_rows
from gpugbm.dask.session import Session
from gpugbm.data.partition import Partition

_FAILED = ("error", "cancelled")


class Dataset:
    """`partitions` holds each set's whole collections, under the prefix of messages about it."""

    def __init__(self, session: Session, partitions: Mapping[str, Partition]) -> None:
        self._session = session
        self._sources = {owner: arguments_of(partition) for owner, partition in partitions.items()}
        for owner, sources in self._sources.items():
            check_totals({name: source.lengths for name, source in sources.items()}, owner)
        self._compared = {
            owner: indexes_to_compare(partition) for owner, partition in partitions.items()
        }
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
        while not self._session.check_builds(self._session.survey(self.watched)):
            pass  # each worker has a deadline
        if not self.blocks:
            self._persist()
        measures = self._start_measuring()
        try:
            while True:
                survey = self._look(measures)
                if survey and self._measure(measures):
                    return survey
        finally:
            for measure in measures.values():
                measure.release()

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
            blocks = _futures_in_order(collection)
            self.blocks |= {block.key: block for block in blocks}
            self._keys[field] = [block.key for block in blocks]
            if source.lengths is not None:
                self._declared |= zip(self._keys[field], source.lengths, strict=True)

    def _start_measuring(self) -> dict[Key, Future]:
        """A task for each block whose length is unknown, or whose index is still to be compared."""
        fields = [(owner, name) for owner, names in self._compared.items() for name in names]
        indexed = set() if self.recipes else {key for field in fields for key in self._keys[field]}
        return {
            key: self._session.submit(measure_rows, block, key in indexed)
            for key, block in self.blocks.items()
            if key in indexed or key not in self._declared
        }

    def _look(self, measures: Mapping[Key, Future]) -> Survey | None:
        """Wait a moment. The survey, if all blocks and their measures are there."""
        futures = [*self.blocks.items(), *((k, measures[k]) for k in self.blocks if k in measures)]
        wanted = [future.key for _, future in futures]
        # Read before the survey, which then shows any death that made a task fail.
        failed = {key: future for key, future in futures if future.status in _FAILED}
        survey = self._session.survey(self.watched, wanted, wait=not failed)
        self.watched = survey.computing | survey.storing
        self._session.liveness.check_can_start(survey, survey.computing)
        # A worker that has just joined with another build may be why a task failed.
        if not self._session.check_builds(survey):
            return None
        if failed and self._scapegoat and self.recipes:
            self._give_up(self.recipes, set(), set(failed))
        elif failed:
            raise self._explain(*failed.popitem())
        return survey if survey.running and all(key in survey.holders for key in wanted) else None

    def _measure(self, measures: Mapping[Key, Future]) -> bool:
        """Learn the lengths and make the recipes, unless a worker fails to answer."""
        client = self._session.client
        found: dict[Key, Rows] = {}
        if wanted := {key: measures[key] for key in self.blocks if key in measures}:
            try:
                found = client.sync(client.gather, wanted, callback_timeout=self._session.timeout)
            except TimeoutError:
                return False
        for key, rows in found.items():
            if self._measured.setdefault(key, rows.count) != rows.count:
                raise Unrecoverable(CAME_BACK_DIFFERENT)
        self.recipes = self.recipes or [self._plan(owner, found) for owner in self._sources]
        return True

    def _plan(self, owner: str, found: Mapping[Key, Rows]) -> list[Recipe]:
        lengths, compared = self._declared | self._measured, self._compared[owner]
        keys = {name: self._keys[owner, name] for name in self._sources[owner]}
        check_order({name: [found[key] for key in keys[name]] for name in compared}, owner)
        layouts = {name: [(key, lengths[key]) for key in keys[name]] for name in keys}
        return plan(layouts, owner, compared)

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

    def _explain(self, key: Key, failed: Future) -> BaseException:
        """`failed` is the block itself, or a task that looks at it."""
        if failed.status == "cancelled":
            return Unrecoverable(
                f"the block {key!r} is gone and cannot be computed again, as it was "
                "scattered or cancelled; load the data through tasks, or replicate it"
            )
        error = failed.exception(self._session.timeout)
        if not self.recipes:
            return error
        unrecoverable = Unrecoverable(f"computing the block {key!r} again raised {error!r}")
        unrecoverable.__cause__ = error
        return unrecoverable


def _futures_in_order(persisted: Any) -> list[Future]:
    futures = {future.key: future for future in futures_of(persisted)}
    # A persisted frame's own keys are aliases. Those of its futures end in the partition's number.
    keys = sorted(futures) if is_frame(persisted) else flatten(persisted.__dask_keys__())
    return [futures[key] for key in keys]
