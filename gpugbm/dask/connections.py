"""Opens a rank's connections to the other ranks, through the Dask workers' own ports.

Dask opens each connection, with the cluster's TLS if it has any. A TCP or TLS comm then gives up
its socket to the training thread (`cluster.sockets`), which spares each packet Dask's serialisation
and two hops between threads. Other comms (inproc, UCX) stay on the worker's event loop.
"""

import asyncio
import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import contextmanager
from typing import Self

import numpy as np
from distributed.comm import Comm, connect
from distributed.comm.tcp import TCP

from gpugbm.cluster.allreduce import HostCollective, peers_of
from gpugbm.cluster.cancellation import POLL_SECONDS
from gpugbm.cluster.sockets import Connection, PeerUnreachable, SocketConnection
from gpugbm.cluster.transport import choose_transport
from gpugbm.collective import Collective
from gpugbm.dask.channel import Channel
from gpugbm.dask.messages import Ready
from gpugbm_kernels.device import Device


@contextmanager
def open_collective(
    channel: Channel, device: Device, *, may_fall_back: bool
) -> Iterator[tuple[Collective, str | None]]:
    """Yield this rank's collective, and a warning if it fell back from NCCL to the host.

    All ranks of the attempt must call this.
    """
    info = channel.info
    rank, size = info.rank, len(info.addresses)
    with _Connector(channel, peers_of(rank, size)) as connector:
        if size > 1:
            channel.ask(Ready(rank))  # returns once every rank accepts connections
        else:
            channel.send(Ready(rank))
        host = HostCollective(rank, size, connector.connect())
        with choose_transport(
            host, device, info.addresses, channel.token, info.timeout, may_fall_back=may_fall_back
        ) as chosen:
            yield chosen


class _CommConnection:
    """A `Connection` over a Dask comm that has no socket to give up."""

    def __init__(self, comm: Comm, peer: str, channel: Channel) -> None:
        self._comm = comm
        self._peer = peer
        self._channel = channel
        self.closed = asyncio.Event()

    def exchange(self, packet: np.ndarray | None, *, receive: bool) -> np.ndarray:
        channel = self._channel
        channel.token.note_waiting()
        sent = b"" if packet is None else packet.tobytes()
        try:
            received = channel.wait_for(channel.start_on_loop(self._exchange(sent, receive)))
        except OSError as error:
            raise PeerUnreachable(f"its link to {self._peer} broke ({error})") from error
        channel.token.note_progress()
        return np.frombuffer(bytearray(received), np.int64)

    async def _exchange(self, sent: bytes, receive: bool) -> bytes:
        steps = [self._comm.write(sent)] if sent else []
        results = await asyncio.gather(*steps, *([self._comm.read()] if receive else []))
        return results[-1] if receive else b""

    def close(self) -> None:
        self._channel.start_on_loop(self._close())

    async def _close(self) -> None:
        try:
            await self._comm.close()
        finally:
            self.closed.set()


class _Connector:
    """While entered, the worker accepts connections for this rank. Leaving closes them all."""

    def __init__(self, channel: Channel, peers: Iterable[int]) -> None:
        self._channel = channel
        self._info = channel.info
        self._handler = f"gpugbm-{self._info.fit_id}-{self._info.attempt}"
        self._key = self._handler, self._info.rank
        self._connections: dict[int, Future[Connection]] = {peer: Future() for peer in peers}

    def __enter__(self) -> Self:
        _connectors[self._key] = self
        self._channel.worker.handlers[self._handler] = _accept
        return self

    def __exit__(self, *error: object) -> None:
        del self._channel.worker.handlers[self._handler], _connectors[self._key]
        for connection in self._connections.values():
            if not connection.cancel():
                connection.result().close()

    def connect(self) -> dict[int, Connection]:
        """Return a connection to each peer. All of them must have entered their own connector.

        Of each pair, the higher rank opens the connection and the lower accepts it.
        """
        channel, rank = self._channel, self._info.rank
        lower = [peer for peer in self._connections if peer < rank]
        openings = [channel.start_on_loop(self._open(peer)) for peer in lower]
        try:
            for opening in openings:
                channel.token.note_waiting()
                channel.wait_for(opening)
            while wait(self._connections.values(), POLL_SECONDS).not_done:
                channel.token.note_waiting()
        finally:
            for opening in openings:
                opening.cancel()
        connections = {peer: future.result() for peer, future in self._connections.items()}
        # An event loop reads ahead, and would swallow an early packet. So the lower rank sends
        # nothing until the higher one has taken its socket from the loop, and says so.
        for peer, connection in connections.items():
            connection.exchange(np.ones(1, np.int64) if peer < rank else None, receive=peer > rank)
        return connections

    async def _open(self, peer: int) -> None:
        address, worker = self._info.addresses[peer], self._channel.worker
        greeting = {"op": self._handler, "key": (self._handler, peer), "peer": self._info.rank}
        comm, timeout = None, self._info.timeout
        try:
            # Dask tries to connect for as long as it is given, but sets its handshake no limit.
            async with asyncio.timeout(timeout) as deadline:
                comm = await connect(address, 2 * timeout, **worker.connection_args)
                await comm.write(greeting | {"reply": False})
                await comm.read()
        except BaseException as error:
            if comm:
                comm.abort()
            if not isinstance(error, OSError):
                raise
            cause = f"within {timeout:g} s" if deadline.expired() else f"({error})"
            unreachable = PeerUnreachable(f"it could not connect to {address} {cause}")
            unreachable.address = address if deadline.expired() else None
            raise unreachable from error
        self._register(comm, peer)

    async def accept(self, comm: Comm, peer: int) -> None:
        await comm.write("accepted")
        connection = self._register(comm, peer)
        if isinstance(connection, _CommConnection):
            # Once this handler returns, the worker itself would read from the comm again.
            await connection.closed.wait()

    def _register(self, comm: Comm, peer: int) -> Connection:
        """Make a connection of the comm, and hand it to the training thread."""
        address = self._info.addresses[peer]
        connection: Connection
        if isinstance(comm, TCP):
            connection = SocketConnection(_take_socket(comm), address, self._channel.token)
        else:
            connection = _CommConnection(comm, address, self._channel)
        try:
            self._connections[peer].set_result(connection)
        except InvalidStateError:  # the rank has ended meanwhile
            connection.close()
        return connection


# By handler and rank. A handler cannot be a connector's method, since Dask keeps those in a cache.
_connectors: dict[tuple[str, int], _Connector] = {}


async def _accept(comm: Comm, key: tuple[str, int], peer: int) -> None:
    if connector := _connectors.get(key):
        await connector.accept(comm, peer)
    else:
        comm.abort()


def _take_socket(comm: TCP) -> socket.socket:
    """Close a comm, but keep its socket open and return it.

    Nothing is lost, as the few bytes that the comm has carried never wait in a buffer.
    """
    stream = comm.stream
    assert stream is not None
    sock = stream.socket
    stream.close_fd = lambda: None  # type: ignore[method-assign]
    comm.abort()
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Dask has the kernel drop a connection whose peer reads nothing for 30 s, but a rank that
        # is merely slow may take that long.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
    return sock
