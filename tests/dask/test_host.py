import socket

import numpy as np
import pytest

from gpugbm.dask.host import HostCollective
from gpugbm.dask.links import SocketLink
from gpugbm.dask.vigil import Dismissed, LinkBroken, Vigil
from tests.dask.sockets import on_linked_ranks

INT32 = np.iinfo(np.int32)


def on_ranks(size, function):
    futures = on_linked_ranks(size, lambda rank, links: function(HostCollective(rank, size, links)))
    return [future.result() for future in futures]


def cells_of(rank, n_cells, wide_share):
    rng = np.random.default_rng([rank, n_cells])
    cells = rng.integers(-1000, 1000, n_cells)
    cells[::97] = rng.choice([INT32.min - 1, INT32.min, INT32.max, INT32.max + 1], len(cells[::97]))
    return np.where(rng.random(n_cells) < wide_share, rng.integers(-(2**55), 2**55, n_cells), cells)


@pytest.mark.parametrize("size", [2, 3, 4, 7, 13])
def test_allreduce_equals_numpy(size):
    calls = [
        (n_cells, wide_share, reduction)
        for n_cells in (0, 1, 1025, 9001, 140_001)
        for wide_share, reduction in [(0, "sum"), (0.03, "sum"), (0.9, "sum"), (0.03, "max")]
    ]

    def reduce_all(collective):
        rank = collective.rank
        return [collective.allreduce(cells_of(rank, n, share), how) for n, share, how in calls]

    results = on_ranks(size, reduce_all)
    for call, (n_cells, share, reduction) in enumerate(calls):
        expected = getattr(np, reduction)(
            [cells_of(r, n_cells, share) for r in range(size)], axis=0
        )
        assert all(np.array_equal(result[call], expected) for result in results)


@pytest.mark.parametrize("size", [1, 2, 3, 6, 64])
def test_allgather_is_in_rank_order(size):
    values = [{"rank": rank, "text": "é" * rank**2} for rank in range(size)]
    assert on_ranks(size, lambda ours: ours.allgather(values[ours.rank])) == [values] * size


def test_a_large_allreduce_sends_the_array_about_once_in_each_direction_as_int32():
    class Counting:
        def __init__(self, link):
            self.link, self.sent = link, 0

        def exchange(self, message, *, receive):
            self.sent += message.nbytes
            return self.link.exchange(message, receive=receive)

    def count(rank, links):
        counting = {peer: Counting(link) for peer, link in links.items()}
        HostCollective(rank, 16, counting).allreduce(np.ones((100, 1000), np.int64))
        return sum(link.sent for link in counting.values())

    assert max(future.result() for future in on_linked_ranks(16, count)) < 2 * 4 * 100_000


def test_a_device_array_is_reduced_in_place(device):
    def reduce(collective):
        cells = device.asarray(cells_of(collective.rank, 6000, 0.01).reshape(3, -1))
        collective.allreduce(cells)
        return cells.ravel().tolist()

    assert on_ranks(2, reduce) == [(cells_of(0, 6000, 0.01) + cells_of(1, 6000, 0.01)).tolist()] * 2


def test_ranks_that_disagree_on_a_call_raise():
    with pytest.raises(RuntimeError, match="disagree"):
        on_ranks(2, lambda ours: ours.allreduce(np.zeros(3 + ours.rank, np.int64)))


def test_a_peer_that_hangs_up_is_named():
    with pytest.raises(LinkBroken, match="rank 1"):
        on_ranks(2, lambda ours: ours.rank or ours.allgather(None))


def test_a_wait_for_a_silent_peer_ends_with_dismissal():
    class Impatient(Vigil):
        def waiting(self):
            super().waiting()
            self.dismiss()

    ours, theirs = socket.socketpair()
    link = SocketLink(ours, "silent", Impatient())
    with theirs, pytest.raises(Dismissed):
        link.exchange(None, receive=True)
    link.close()
