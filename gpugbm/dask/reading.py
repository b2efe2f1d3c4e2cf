"""The Dask task that computes one lazy partition, and stores its features before it ends.

So Dask never holds the raw partition, nor whatever it was made from. A worker runs as many of these
tasks at once as its memory has room for, which for large partitions is one.
"""

import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
from dask.sizeof import sizeof
from dask.task_spec import GraphNode
from dask.typing import Key
from distributed import get_worker

from gpugbm.dask.stored_block import Origin, StoredBlock
from gpugbm.dask.worker_memory import (
    has_spilled,
    make_room,
    make_room_to_read_back,
    memory_limit,
    process_bytes,
)

# What a result is for: a block of X, a block of another argument, or an input of other tasks.
Role = Literal["features", "per row", "input"]

_BUSY_SHARE = 0.7  # of the memory limit, up to which tasks run at once. Dask pauses at 0.8.
# A task is taken to need this multiple of the results that it held at once, as a file's reader has
# buffers of its own. Until one has ended, those results are guessed.
_HIDDEN_FACTOR, _GUESSED_BYTES = 2, 400_000_000
_COMPARED_COLUMNS = 8  # of a frame, to tell whether it is a view


class _Admission:
    """Makes a task wait while others run and memory is short. One task may always run."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._n_running = 0
        self._load, self._largest = "", 0  # the most that a task of the latest load has held

    @contextmanager
    def turn(self, load: str, limit: int) -> Iterator[None]:
        def has_room() -> bool:
            each = _HIDDEN_FACTOR * (self._largest if load == self._load else _GUESSED_BYTES)
            return process_bytes() + (self._n_running + 1) * each <= _BUSY_SHARE * limit

        with self._changed:
            self._changed.wait_for(lambda: not self._n_running or has_room())
            self._n_running += 1
        try:
            yield
        finally:
            with self._changed:
                self._n_running -= 1
                self._changed.notify_all()

    def expected_bytes(self, load: str) -> int:
        """What one more task needs, or 0 until one has ended."""
        return _HIDDEN_FACTOR * self._largest if load == self._load else 0

    def record(self, load: str, n_bytes: int) -> None:
        with self._changed:
            self._largest = max(n_bytes, self._largest if load == self._load else 0)
            self._load = load
            self._changed.notify_all()


_admission = _Admission()  # for the process, as that is what has the memory


def read_partition(
    load: str,
    n_blocks: int,
    key: Key,
    tasks: Mapping[Key, GraphNode],
    outputs: Sequence[tuple[Key, Role]],
    input_keys: Sequence[Key],
    held_keys: Collection[Key],
    inputs: Sequence[Any],
) -> Any:
    """Run the tasks in order. Returns a tuple of the outputs, or the output if there is only one.

    `load` and `n_blocks` are as in `Origin`, and `key` is this task's own. `held_keys` are the
    inputs that stay in memory whatever the fit does, such as partitions that the user persisted.
    """
    worker = get_worker()
    with _admission.turn(load, memory_limit(worker)):
        make_room(worker, _admission.expected_bytes(load))
        values = dict(zip(input_keys, inputs, strict=True))
        held = [values[one] for one in held_keys]
        _admission.record(load, _compute(tasks, values, {output for output, _ in outputs}))
        # A view costs nothing only while what it is a view of stays in memory anyway.
        resident = [] if has_spilled(worker) else held
        results = []
        for output, role in outputs:
            value = values.pop(output)
            if role == "per row":
                value = _detached(value)
            elif role == "features" and not any(_is_view(value, whole) for whole in resident):
                value = StoredBlock.of(value, Origin(load, n_blocks, (key, output)))
            results.append(value)
    make_room_to_read_back(worker, sum(map(sizeof, held)))
    return tuple(results) if len(results) > 1 else results[0]


def _compute(tasks: Mapping[Key, GraphNode], values: dict[Key, Any], wanted: set[Key]) -> int:
    """Add the wanted results to `values`. Returns the most bytes that results took at once."""
    n_uses = Counter(key for task in tasks.values() for key in task.dependencies)
    sizes: dict[int, int] = {}  # by `id`, so that an alias adds nothing
    most = 0
    for key, task in tasks.items():
        values[key] = task({one: values[one] for one in task.dependencies})
        sizes = {id(one): sizes.get(id(one)) or sizeof(one) for one in values.values()}
        most = max(most, sum(sizes.values()))
        for used in task.dependencies:
            n_uses[used] -= 1
            if not n_uses[used] and used not in wanted:
                del values[used]
        sizes = {id(one): sizes[id(one)] for one in values.values()}
    return most


def _detached(block: Any) -> Any:
    """A column can be a view of the whole partition, which would then stay in memory with it."""
    may_be_view = hasattr(block, "iloc") or getattr(block, "base", None) is not None
    return block.copy() if may_be_view else block


def _is_view(block: Any, whole: Any) -> bool:
    """Whether most of the block is the other's own memory, so that storing it would free none."""
    if isinstance(block, np.ndarray) and isinstance(whole, np.ndarray):
        return np.may_share_memory(block, whole)
    if not all(type(one).__module__.startswith("pandas") for one in (block, whole)):
        return block is whole
    if not (block.ndim == whole.ndim == 2 and block.columns.is_unique and whole.columns.is_unique):
        return False
    labels = [label for label, dtype in block.dtypes.items() if isinstance(dtype, np.dtype)]
    labels = labels[:: len(labels) // _COMPARED_COLUMNS + 1]
    n_shared = sum(
        np.may_share_memory(block[label].to_numpy(), whole[label].to_numpy())
        for label in labels
        if label in whole.columns
    )
    return 2 * n_shared > len(labels)
