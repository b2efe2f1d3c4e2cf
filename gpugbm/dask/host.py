"""The host transport: collectives as exchanges between pairs of ranks.

The ranks of the largest power of two form a hypercube, and meet one neighbour in each dimension.
Each rank beyond it hands its share to a rank inside, and is handed the result. With six ranks:

    4 > 0, 5 > 1      0 - 2, 1 - 3      0 - 1, 2 - 3      0 > 4, 1 > 5

Neighbours swap small arrays whole (recursive doubling). Of a large one each sums only a half, and
they swap the halves back later (reduce-scatter, then allgather), so that a rank in the cube sends
less than twice the array, however many there are.
"""

import pickle
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from gpugbm.collective import Collective, Reduction, Value
from gpugbm.dask.links import Link
from gpugbm.dask.narrowing import narrow, widen
from gpugbm_kernels.device import Array, is_on_gpu

Merge = Reduction | Literal["copy"]

_BATCH_CELLS = 1 << 17  # reduced at a time, which bounds the buffers and keeps them in the cache
_HALVING_CELLS = 1 << 12  # below this, another exchange costs more than the bytes that it saves
_NARROWING_CELLS = 1 << 10
_CELLS_PER_REST = 8  # at most; with more rests, narrowing would save under a quarter

# A message's words: its length, the call that it belongs to, how to read the rest, and the rest.
_LENGTH, _CALL, _FORM, _HEADER = 0, 1, 2, 3
_WIDE = -1  # the form of cells as they are; otherwise the number of rests, or of pickled bytes
_ALLGATHER = -1  # an allreduce is named by its size and reduction


def peers_of(rank: int, size: int) -> list[int]:
    """The ranks that this one exchanges with."""
    cube = _cube_size(size)
    if rank >= cube:
        return [rank - cube]
    neighbours = [rank ^ (1 << bit) for bit in reversed(range(cube.bit_length() - 1))]
    return neighbours + [rank + cube] * (rank + cube < size)


def _cube_size(size: int) -> int:
    return 1 << (size.bit_length() - 1)


class HostCollective(Collective):
    def __init__(self, rank: int, size: int, links: Mapping[int, Link]) -> None:
        super().__init__(rank, size)
        self.transport = "host" if size > 1 else "none"
        cube = _cube_size(size)
        peers = peers_of(rank, size)
        self._is_outside = rank >= cube
        self._neighbours = [links[peer] for peer in peers if peer ^ rank != cube]
        self._partner = links.get(rank ^ cube)  # across the cube's border
        self._call = 0
        self._may_narrow = False
        self._outbox = np.empty(_HEADER + _BATCH_CELLS, np.int64)
        self._staging = np.empty(0, np.int64)

    def _allreduce(self, array: Array, reduction: Reduction) -> None:
        cells = array.reshape(-1)
        if not is_on_gpu(array):
            self._reduce(cells, reduction)
            return
        if len(self._staging) < len(cells):
            self._staging = np.empty(len(cells), np.int64)
        staged = cells.get(out=self._staging[: len(cells)])
        self._reduce(staged, reduction)
        cells.set(staged)

    def _reduce(self, cells: np.ndarray, reduction: Reduction) -> None:
        self._call = 2 * len(cells) + (reduction == "max")
        self._may_narrow = reduction == "sum"  # lows and rests can be added, but not compared
        for start in range(0, len(cells), _BATCH_CELLS):
            batch = cells[start : start + _BATCH_CELLS]
            if self._partner is None:
                self._reduce_in_cube(batch, reduction, self._neighbours)
            elif self._is_outside:
                self._swap(self._partner, batch, batch, "copy")
            else:
                self._swap(self._partner, None, batch, reduction)
                self._reduce_in_cube(batch, reduction, self._neighbours)
                self._swap(self._partner, batch, None, "copy")

    def _reduce_in_cube(self, cells: np.ndarray, reduction: Reduction, links: list[Link]) -> None:
        # In the last dimension, halving would send the same bytes in two exchanges.
        if len(links) == 1 or len(cells) < _HALVING_CELLS:
            for link in links:
                self._swap(link, cells, cells, reduction)
            return
        mine, theirs = cells[: len(cells) // 2], cells[len(cells) // 2 :]
        if self.rank >> (len(links) - 1) & 1:
            mine, theirs = theirs, mine
        self._swap(links[0], theirs, mine, reduction)
        self._reduce_in_cube(mine, reduction, links[1:])
        self._swap(links[0], mine, theirs, "copy")

    def _swap(
        self, link: Link, sent: np.ndarray | None, cells: np.ndarray | None, merge: Merge
    ) -> None:
        """Send some cells, and merge those that come into `cells`."""
        message = None if sent is None else self._encode(sent)
        received = link.exchange(message, receive=cells is not None)
        if cells is None:
            return
        form, body = self._open(received)
        if form != _WIDE:
            lows, rests = _narrowed(body, len(cells), form)
            widen(lows, rests, cells, merge == "sum")
        elif merge == "copy":
            cells[:] = body
        else:
            (np.add if merge == "sum" else np.maximum)(cells, body, out=cells)

    def _encode(self, cells: np.ndarray) -> np.ndarray:
        body, n_cells = self._outbox[_HEADER:], len(cells)
        if self._may_narrow and n_cells >= _NARROWING_CELLS:
            n_rests = narrow(cells, *_narrowed(body, n_cells, n_cells // _CELLS_PER_REST))
            if n_rests >= 0:
                return self._seal(self._outbox, (n_cells + 1) // 2 + 2 * n_rests, n_rests)
        body[:n_cells] = cells
        return self._seal(self._outbox, n_cells, _WIDE)

    def _allgather(self, value: Value) -> list[Value]:
        self._call = _ALLGATHER
        known = {self.rank: pickle.dumps(value, pickle.HIGHEST_PROTOCOL)}
        if self._partner is not None:
            known |= self._tell(self._partner, known if self._is_outside else None, receive=True)
        for link in self._neighbours:
            known |= self._tell(link, known, receive=True)
        if self._partner is not None and not self._is_outside:
            self._tell(self._partner, known, receive=False)
        return [pickle.loads(known[rank]) for rank in range(self.size)]

    def _tell(self, link: Link, known: dict[int, bytes] | None, *, receive: bool) -> Any:
        message = None
        if known is not None:
            pickled = pickle.dumps(known)
            n_words = -(-len(pickled) // 8)
            message = np.zeros(_HEADER + n_words, np.int64)
            message[_HEADER:].data.cast("B")[: len(pickled)] = pickled
            message = self._seal(message, n_words, len(pickled))
        received = link.exchange(message, receive=receive)
        if not receive:
            return None
        n_bytes, body = self._open(received)
        return pickle.loads(body.data.cast("B")[:n_bytes])

    def _seal(self, buffer: np.ndarray, n_body_words: int, form: int) -> np.ndarray:
        buffer[_LENGTH], buffer[_CALL], buffer[_FORM] = _HEADER + n_body_words, self._call, form
        return buffer[: _HEADER + n_body_words]

    def _open(self, message: np.ndarray) -> tuple[int, np.ndarray]:
        if message[_CALL] != self._call:
            raise RuntimeError(
                f"the workers disagree on collective call {self.calls}; "
                "check their versions with gpugbm.check_cluster"
            )
        return int(message[_FORM]), message[_HEADER:]


def _narrowed(body: np.ndarray, n_cells: int, n_rests: int) -> tuple[np.ndarray, np.ndarray]:
    """A message's body as lows and rests."""
    n_low_words = (n_cells + 1) // 2
    rests = body[n_low_words : n_low_words + 2 * n_rests].reshape(n_rests, 2)
    return body[:n_low_words].view(np.int32)[:n_cells], rests
