"""The host transport: the collectives in host memory, as exchanges between pairs of ranks.

The first 2**k ranks, for the largest k that fits, form a hypercube. Each of them exchanges with one
neighbour in each dimension. Each rank outside the cube first hands its array to a partner inside,
and at the end is handed the result. With six ranks, the four steps are:

    4 > 0, 5 > 1      0 - 2, 1 - 3      0 - 1, 2 - 3      0 > 4, 1 > 5

Neighbours swap small arrays whole (recursive doubling). Of a large one each sums only a half, and
they swap the halves back later (reduce-scatter, then allgather), so that a rank in the cube sends
less than twice the array, however many ranks there are. A reduce-scatter is the first half of that.

The arrays are int64, but nearly all values of a histogram fit int32. Sums therefore travel packed,
in about half the bytes:

    values        5   -2   2**32 + 7
    low_bits      5   -2   7           the low 32 bits of each value, as an int32
    corrections   (2, 2**32)           each index at which the two differ, and by how much
"""

import pickle
from collections.abc import Mapping
from itertools import zip_longest
from typing import Literal

import numpy as np

from gpugbm.cluster.sockets import Connection
from gpugbm.collective import Collective, Reduction, Value
from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.device import Array, is_on_gpu

Merge = Reduction | Literal["copy"]  # what to do with the values that arrive
PickledValues = dict[int, bytes]  # by rank

# Values are reduced this many at a time, which bounds the buffers and keeps them in the cache.
_BATCH_SIZE = 1 << 17
_MIN_SIZE_TO_HALVE = 1 << 12  # below this, another exchange costs more than the bytes that it saves
_MIN_SIZE_TO_PACK = 1 << 10
# With more than one correction for this many values, packing would save under a quarter.
_MIN_VALUES_PER_CORRECTION = 8
_VECTOR_RUN = 64  # values that are packed by vector instructions before any is looked at alone

# A packet starts with three words, and its body follows:
#   _LENGTH     the words in the whole packet
#   _CALL_TAG   describes the collective call, so that ranks which make different calls notice
#   _ENCODING   in an allreduce, the number of corrections or _UNPACKED; in an allgather, the
#               number of pickled bytes
_LENGTH, _CALL_TAG, _ENCODING, _HEADER_WORDS = 0, 1, 2, 3
_UNPACKED = -1
_ALLGATHER_TAG = -1  # the tag of another call is made from its size and kind, and is not negative


def peers_of(rank: int, size: int) -> list[int]:
    """The ranks that this one exchanges with: its neighbours in the cube, then any partner.

    Of six ranks, rank 0 has the peers [2, 1, 4], rank 3 has [1, 2], and rank 4 has [0].
    """
    cube_size = _cube_size(size)
    if rank >= cube_size:
        return [rank - cube_size]
    neighbours = [rank ^ (1 << bit) for bit in reversed(range(cube_size.bit_length() - 1))]
    return neighbours + [rank + cube_size] * (rank + cube_size < size)


def _cube_size(size: int) -> int:
    return 1 << (size.bit_length() - 1)


class HostCollective(Collective):
    """Needs a connection to each of `peers_of(rank, size)`. A GPU's arrays go by the host."""

    def __init__(self, rank: int, size: int, connections: Mapping[int, Connection]) -> None:
        super().__init__(rank, size)
        self.transport = "host" if size > 1 else "none"
        cube_size = _cube_size(size)
        peers = peers_of(rank, size)
        self._is_outside_cube = rank >= cube_size
        self._neighbours = [connections[peer] for peer in peers if peer ^ rank != cube_size]
        self._partner = connections.get(rank ^ cube_size)  # on the other side of the cube's border
        self._call_tag = 0
        self._may_pack = False
        self._send_buffer = np.empty(_HEADER_WORDS + _BATCH_SIZE, np.int64)
        self._host_copy = np.empty(0, np.int64)  # of an array on the GPU

    def _allreduce(self, array: Array, reduction: Reduction) -> None:
        values = array.reshape(-1)
        if not is_on_gpu(array):
            self._reduce(values, reduction)
            return
        on_host = self._download(values)
        self._reduce(on_host, reduction)
        values.set(on_host)

    def _reduce_scatter(self, array: Array) -> None:
        shares = array.reshape(self.size, -1)
        on_host = self._download(shares) if is_on_gpu(array) else shares
        self._call_tag, self._may_pack = 3 * shares.size + 2, True
        for start in range(0, shares.shape[1], _BATCH_SIZE):
            self._scatter_batch(on_host[:, start : start + _BATCH_SIZE])
        if is_on_gpu(array):
            shares[self.rank].set(on_host[self.rank])

    def _download(self, values: Array) -> np.ndarray:
        if len(self._host_copy) < values.size:
            self._host_copy = np.empty(values.size, np.int64)
        return values.get(out=self._host_copy[: values.size].reshape(values.shape))

    def _scatter_batch(self, shares: np.ndarray) -> None:
        """A rank in the cube ends up with its own share and its partner's, which it passes on."""
        partner, held = self._partner, list(range(self.size))
        if partner is not None:
            for share in shares:
                sent, into = (share, None) if self._is_outside_cube else (None, share)
                self._exchange_values(partner, sent, into, "sum")
        for bit, neighbour in reversed([*enumerate(reversed(self._neighbours))]):
            theirs = [shares[rank] for rank in held if (rank ^ self.rank) >> bit & 1]
            held = [rank for rank in held if not (rank ^ self.rank) >> bit & 1]
            for sent, into in zip_longest(theirs, (shares[rank] for rank in held)):
                self._exchange_values(neighbour, sent, into, "sum")
        if partner is not None:
            share = shares[self.rank | _cube_size(self.size)]
            sent, into = (None, share) if self._is_outside_cube else (share, None)
            self._exchange_values(partner, sent, into, "copy")

    def _reduce(self, values: np.ndarray, reduction: Reduction) -> None:
        self._call_tag = 3 * len(values) + (reduction == "max")
        # Low bits and corrections can be added separately, but cannot be compared separately.
        self._may_pack = reduction == "sum"
        for start in range(0, len(values), _BATCH_SIZE):
            batch = values[start : start + _BATCH_SIZE]
            if self._partner is None:
                self._reduce_in_cube(batch, reduction, self._neighbours)
            elif self._is_outside_cube:
                self._exchange_values(self._partner, batch, batch, "copy")
            else:
                self._exchange_values(self._partner, None, batch, reduction)
                self._reduce_in_cube(batch, reduction, self._neighbours)
                self._exchange_values(self._partner, batch, None, "copy")

    def _reduce_in_cube(
        self, values: np.ndarray, reduction: Reduction, neighbours: list[Connection]
    ) -> None:
        """Reduce in place over the cube's remaining dimensions, which have a neighbour each."""
        # In the last dimension, halving would send the same bytes in two exchanges.
        if len(neighbours) == 1 or len(values) < _MIN_SIZE_TO_HALVE:
            for neighbour in neighbours:
                self._exchange_values(neighbour, values, values, reduction)
            return
        mine, theirs = values[: len(values) // 2], values[len(values) // 2 :]
        if self.rank >> (len(neighbours) - 1) & 1:  # the higher rank of the pair
            mine, theirs = theirs, mine
        self._exchange_values(neighbours[0], theirs, mine, reduction)
        self._reduce_in_cube(mine, reduction, neighbours[1:])
        self._exchange_values(neighbours[0], mine, theirs, "copy")

    def _exchange_values(
        self, peer: Connection, sent: np.ndarray | None, into: np.ndarray | None, merge: Merge
    ) -> None:
        """Send `sent`, and merge the peer's values into `into`. None leaves out that direction."""
        packet = None if sent is None else self._encode(sent)
        received = peer.exchange(packet, receive=into is not None)
        if into is None:
            return
        encoding, body = self._read_header(received)
        if encoding != _UNPACKED:
            low_bits, corrections = _split_packed(body, len(into), encoding)
            _unpack(low_bits, corrections, into, merge == "sum")
        elif merge == "copy":
            into[:] = body
        else:
            (np.add if merge == "sum" else np.maximum)(into, body, out=into)

    def _encode(self, values: np.ndarray) -> np.ndarray:
        """A packet of these values, in the send buffer. They are packed if that pays."""
        body, size = self._send_buffer[_HEADER_WORDS:], len(values)
        if self._may_pack and size >= _MIN_SIZE_TO_PACK:
            max_corrections = size // _MIN_VALUES_PER_CORRECTION
            n_corrections = _pack(values, *_split_packed(body, size, max_corrections))
            if n_corrections >= 0:
                n_words = (size + 1) // 2 + 2 * n_corrections
                return self._write_header(self._send_buffer, n_words, n_corrections)
        body[:size] = values
        return self._write_header(self._send_buffer, size, _UNPACKED)

    def _allgather(self, value: Value) -> list[Value]:
        self._call_tag = _ALLGATHER_TAG
        known = {self.rank: pickle.dumps(value, pickle.HIGHEST_PROTOCOL)}
        if self._partner is not None:
            sent = known if self._is_outside_cube else None
            known |= self._exchange_pickles(self._partner, sent, receive=True)
        for neighbour in self._neighbours:
            known |= self._exchange_pickles(neighbour, known, receive=True)
        if self._partner is not None and not self._is_outside_cube:
            self._exchange_pickles(self._partner, known, receive=False)
        return [pickle.loads(known[rank]) for rank in range(self.size)]

    def _exchange_pickles(
        self, peer: Connection, sent: PickledValues | None, *, receive: bool
    ) -> PickledValues:
        packet = None
        if sent is not None:
            pickled = pickle.dumps(sent)
            n_words = -(-len(pickled) // 8)
            packet = np.zeros(_HEADER_WORDS + n_words, np.int64)
            packet[_HEADER_WORDS:].data.cast("B")[: len(pickled)] = pickled
            packet = self._write_header(packet, n_words, len(pickled))
        received = peer.exchange(packet, receive=receive)
        if not receive:
            return {}
        n_bytes, body = self._read_header(received)
        return pickle.loads(body.data.cast("B")[:n_bytes])

    def _write_header(self, buffer: np.ndarray, n_body_words: int, encoding: int) -> np.ndarray:
        """Complete the packet whose body is in the buffer already, and return it."""
        n_words = _HEADER_WORDS + n_body_words
        buffer[_LENGTH], buffer[_CALL_TAG], buffer[_ENCODING] = n_words, self._call_tag, encoding
        return buffer[:n_words]

    def _read_header(self, packet: np.ndarray) -> tuple[int, np.ndarray]:
        """The packet's encoding and body. Raises if the peer is making another call than ours."""
        if packet[_CALL_TAG] != self._call_tag:
            raise RuntimeError(
                f"the workers disagree on collective call {self.calls}; "
                "check their versions with gpugbm.check_cluster"
            )
        return int(packet[_ENCODING]), packet[_HEADER_WORDS:]


def _split_packed(body: np.ndarray, size: int, n_corrections: int) -> tuple[np.ndarray, np.ndarray]:
    """Views of a packet's body: the low bits (int32, size) and corrections (n_corrections, 2).

    Three values and one correction take four words: two hold the low bits, with half a word to
    spare, and two hold the correction.
    """
    n_low_words = (size + 1) // 2
    corrections = body[n_low_words : n_low_words + 2 * n_corrections].reshape(n_corrections, 2)
    return body[:n_low_words].view(np.int32)[:size], corrections


@kernel
def _pack(values: np.ndarray, low_bits: np.ndarray, corrections: np.ndarray) -> int:
    """Fill `low_bits` and the first rows of `corrections`.

    Returns the number of corrections, or -1 if there is no room for them all.
    """
    n_corrections = 0
    for start in range(0, len(values), _VECTOR_RUN):
        stop = start + _VECTOR_RUN
        run, run_low_bits = values[start:stop], low_bits[start:stop]
        differing = 0
        for i in range(len(run)):
            low = np.int32(run[i])
            run_low_bits[i] = low
            differing |= run[i] ^ np.int64(low)
        if differing:
            for i in range(len(run)):
                if run[i] != run_low_bits[i]:
                    if n_corrections == len(corrections):
                        return -1
                    corrections[n_corrections, 0] = start + i
                    corrections[n_corrections, 1] = run[i] - run_low_bits[i]
                    n_corrections += 1
    return n_corrections


@kernel
def _unpack(low_bits: np.ndarray, corrections: np.ndarray, values: np.ndarray, add: bool) -> None:
    """Add the packed values to `values`, or overwrite `values` with them."""
    if add:
        for i in range(len(values)):
            values[i] += low_bits[i]
    else:
        for i in range(len(values)):
            values[i] = low_bits[i]
    for i in range(len(corrections)):
        values[corrections[i, 0]] += corrections[i, 1]
