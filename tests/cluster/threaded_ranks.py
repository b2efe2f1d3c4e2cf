"""Runs ranks as threads of one process, connected by real sockets."""

import socket
from concurrent.futures import ThreadPoolExecutor

from gpugbm.cluster.allreduce import HostCollective, peers_of
from gpugbm.cluster.cancellation import CancellationToken
from gpugbm.cluster.sockets import SocketConnection


def run_connected(size, function):
    """Call `function(rank, connections)` for each rank, and return the finished futures.

    A rank closes its connections when it ends, so that an error on one does not hang the others.
    """
    connections = [{} for _ in range(size)]
    for rank in range(size):
        for peer in (peer for peer in peers_of(rank, size) if peer < rank):
            ours, theirs = socket.socketpair()
            connections[rank][peer] = SocketConnection(ours, f"rank {peer}", CancellationToken())
            connections[peer][rank] = SocketConnection(theirs, f"rank {rank}", CancellationToken())

    def run(rank):
        try:
            return function(rank, connections[rank])
        finally:
            for connection in connections[rank].values():
                connection.close()

    with ThreadPoolExecutor(size) as pool:
        return [pool.submit(run, rank) for rank in range(size)]


def on_ranks(size, function):
    """Each rank's result of `function(collective)`."""
    futures = run_connected(size, lambda rank, peers: function(HostCollective(rank, size, peers)))
    return [future.result() for future in futures]


class Counting:
    def __init__(self, connection):
        self.connection, self.sent = connection, 0

    def exchange(self, packet, *, receive):
        self.sent += 0 if packet is None else packet.nbytes
        return self.connection.exchange(packet, receive=receive)


def count_sent(size, function):
    """How many bytes each rank sends in `function(collective)`."""

    def count(rank, connections):
        counting = {peer: Counting(connection) for peer, connection in connections.items()}
        function(HostCollective(rank, size, counting))
        return sum(connection.sent for connection in counting.values())

    return [future.result() for future in run_connected(size, count)]
