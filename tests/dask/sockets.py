"""The real host transport between threads of one process."""

import socket
from concurrent.futures import ThreadPoolExecutor

from gpugbm.dask.host import peers_of
from gpugbm.dask.links import SocketLink
from gpugbm.dask.vigil import Vigil


def on_linked_ranks(size, function):
    """The finished future of `function(rank, links)` for each rank. One that ends hangs up."""
    links = [{} for _ in range(size)]
    for rank in range(size):
        for peer in (peer for peer in peers_of(rank, size) if peer < rank):
            ours, theirs = socket.socketpair()
            links[rank][peer] = SocketLink(ours, f"rank {peer}", Vigil())
            links[peer][rank] = SocketLink(theirs, f"rank {rank}", Vigil())

    def run(rank):
        try:
            return function(rank, links[rank])
        finally:
            for link in links[rank].values():
                link.close()

    with ThreadPoolExecutor(size) as pool:
        return [pool.submit(run, rank) for rank in range(size)]
