"""Two-way connections between ranks, made through the workers' own ports.

Dask opens each one, with the cluster's TLS if it has any. A TCP or TLS comm then gives up its
socket to the training thread, which spares each message Dask's serialisation and two thread hops.
Other comms (inproc, UCX) stay on the worker's loop.

A message is an array of int64 words, the first of which is their number.
"""

import asyncio
import selectors
import socket
import ssl
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError, wait
from typing import Protocol, Self

import numpy as np
from distributed.comm import Comm, connect
from distributed.comm.tcp import TCP

from gpugbm.dask.courier import Courier
from gpugbm.dask.vigil import TICK_SECONDS, LinkBroken, Vigil

_WORD = 8


class Link(Protocol):
    def exchange(self, message: np.ndarray | None, *, receive: bool) -> np.ndarray:
        """Send a message, receive one, or both at once. The result lasts until the next call."""

    def close(self) -> None: ...


class SocketLink:
    def __init__(self, connection: socket.socket, peer: str, vigil: Vigil) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._peer = peer
        self._vigil = vigil
        self._selector = selectors.DefaultSelector()
        self._selector.register(connection, selectors.EVENT_READ)
        self._inbox = np.empty(1, np.int64)

    def exchange(self, message: np.ndarray | None, *, receive: bool) -> np.ndarray:
        self._vigil.check()
        try:
            return self._exchange(b"" if message is None else message.data.cast("B"), receive)
        except OSError as error:
            raise LinkBroken(f"its link to {self._peer} broke ({error})") from error

    def _exchange(self, unsent: bytes | memoryview, receive: bool) -> np.ndarray:
        # Both ends may send more than the socket holds, so neither direction may block the other.
        n_words = int(receive)
        unfilled = self._inbox[:n_words].data.cast("B") if receive else memoryview(b"")
        while unsent or unfilled:
            awaited, has_moved = 0, False
            if unsent:
                try:
                    unsent, has_moved = unsent[self._socket.send(unsent) :], True
                except (BlockingIOError, ssl.SSLWantWriteError):
                    awaited |= selectors.EVENT_WRITE
                except ssl.SSLWantReadError:
                    awaited |= selectors.EVENT_READ
            if unfilled:
                try:
                    if not (n_bytes := self._socket.recv_into(unfilled)):
                        raise ConnectionResetError("closed at the other end")
                    unfilled, has_moved = unfilled[n_bytes:], True
                except (BlockingIOError, ssl.SSLWantReadError):
                    awaited |= selectors.EVENT_READ
                except ssl.SSLWantWriteError:
                    awaited |= selectors.EVENT_WRITE
                if not unfilled and n_words == 1:  # the length has come
                    n_words = int(self._inbox[0])
                    if n_words > len(self._inbox):
                        self._inbox = np.full(n_words, n_words, np.int64)
                    unfilled = self._inbox[:n_words].data.cast("B")[_WORD:]
            if has_moved:
                self._vigil.moving()
            else:
                self._vigil.waiting()
                self._selector.modify(self._socket, awaited)
                self._selector.select(TICK_SECONDS)
        return self._inbox[:n_words]

    def close(self) -> None:
        self._selector.close()
        self._socket.close()


class CommLink:
    def __init__(self, comm: Comm, peer: str, courier: Courier) -> None:
        self._comm = comm
        self._peer = peer
        self._courier = courier
        self.closed = asyncio.Event()

    def exchange(self, message: np.ndarray | None, *, receive: bool) -> np.ndarray:
        vigil = self._courier.vigil
        vigil.waiting()
        sent = b"" if message is None else message.tobytes()
        try:
            received = self._courier.finish(self._courier.start(self._exchange(sent, receive)))
        except OSError as error:
            raise LinkBroken(f"its link to {self._peer} broke ({error})") from error
        vigil.moving()
        return np.frombuffer(bytearray(received), np.int64)

    async def _exchange(self, sent: bytes, receive: bool) -> bytes:
        steps = [self._comm.write(sent)] if sent else []
        results = await asyncio.gather(*steps, *([self._comm.read()] if receive else []))
        return results[-1] if receive else b""

    def close(self) -> None:
        self._courier.start(self._close())

    async def _close(self) -> None:
        try:
            await self._comm.close()
        finally:
            self.closed.set()


class Switchboard:
    """While entered, the worker accepts links for this rank. Leaving closes them."""

    def __init__(self, courier: Courier, peers: Iterable[int]) -> None:
        self._courier = courier
        self._seat = courier.seat
        self._handler = f"gpugbm-{self._seat.ticket}-{self._seat.attempt}"
        self._links: dict[int, Future[Link]] = {peer: Future() for peer in peers}

    def __enter__(self) -> Self:
        self._courier.worker.handlers[self._handler] = self._accept
        return self

    def __exit__(self, *error: object) -> None:
        del self._courier.worker.handlers[self._handler]
        for link in self._links.values():
            if not link.cancel():
                link.result().close()

    def connect(self) -> dict[int, Link]:
        """Link with the peers, all of which must have entered theirs. The higher rank calls."""
        rank, vigil = self._seat.rank, self._courier.vigil
        calls = [self._courier.start(self._call(peer)) for peer in self._links if peer < rank]
        try:
            for call in calls:
                vigil.waiting()
                self._courier.finish(call)
            while wait(self._links.values(), TICK_SECONDS).not_done:
                vigil.waiting()
        finally:
            for call in calls:
                call.cancel()
        links = {peer: link.result() for peer, link in self._links.items()}
        # The event loop reads ahead, so the end that is called stays silent until the caller has
        # taken its socket away from it.
        for peer, link in links.items():
            link.exchange(np.ones(1, np.int64) if peer < rank else None, receive=peer > rank)
        return links

    async def _call(self, peer: int) -> None:
        address, worker = self._seat.addresses[peer], self._courier.worker
        comm = None
        try:
            comm = await connect(address, self._seat.timeout, **worker.connection_args)
            await comm.write({"op": self._handler, "peer": self._seat.rank, "reply": False})
            await comm.read()
        except BaseException as error:
            if comm:
                comm.abort()
            if isinstance(error, OSError):
                raise LinkBroken(f"it could not connect to {address} ({error})") from error
            raise
        self._adopt(comm, peer)

    async def _accept(self, comm: Comm, peer: int) -> None:
        await comm.write("accepted")
        link = self._adopt(comm, peer)
        if isinstance(link, CommLink):  # the worker reads from the comm again once this returns
            await link.closed.wait()

    def _adopt(self, comm: Comm, peer: int) -> Link:
        address = self._seat.addresses[peer]
        link: Link
        if isinstance(comm, TCP):
            link = SocketLink(_take_socket(comm), address, self._courier.vigil)
        else:
            link = CommLink(comm, address, self._courier)
        try:
            self._links[peer].set_result(link)
        except InvalidStateError:  # the rank has ended meanwhile
            link.close()
        return link


def _take_socket(comm: TCP) -> socket.socket:
    """Close a comm, but for its socket. Its few bytes so far never wait in a buffer."""
    stream = comm.stream
    assert stream is not None
    connection = stream.socket
    stream.close_fd = lambda: None  # type: ignore[method-assign]
    comm.abort()
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Dask has the kernel drop a connection whose peer reads nothing for 30 s; a slow rank may.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
    return connection
