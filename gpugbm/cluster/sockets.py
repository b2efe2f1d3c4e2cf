"""The two-way connection between a pair of ranks, over which `allreduce` exchanges packets.

A packet is a one-dimensional array of int64 words, the first of which is the array's length.
"""

import selectors
import socket
import ssl
from typing import Protocol

import numpy as np

from gpugbm.cluster.cancellation import POLL_SECONDS, CancellationToken

_WORD_BYTES = 8


class PeerUnreachable(ConnectionError):
    """This rank cannot reach another. The message completes "The worker had to stop, as ..."."""

    address: str | None = None  # of the other's worker, if it has taken no connection for a timeout


class Connection(Protocol):
    def exchange(self, packet: np.ndarray | None, *, receive: bool) -> np.ndarray:
        """Send a packet, receive one, or do both at once.

        Returns the packet received, which the next call may overwrite. Raises `PeerUnreachable` or
        `AttemptCancelled` if the exchange can no longer finish.
        """

    def close(self) -> None: ...


class SocketConnection:
    """A `Connection` over a plain or TLS socket. `peer` names the other end in errors."""

    def __init__(self, sock: socket.socket, peer: str, token: CancellationToken) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._peer = peer
        self._token = token
        self._selector = selectors.DefaultSelector()
        self._selector.register(sock, selectors.EVENT_READ)
        self._received = np.empty(1, np.int64)  # grows to the longest packet so far

    def exchange(self, packet: np.ndarray | None, *, receive: bool) -> np.ndarray:
        self._token.raise_if_cancelled()
        try:
            return self._exchange(b"" if packet is None else packet.data.cast("B"), receive)
        except OSError as error:
            raise PeerUnreachable(f"its link to {self._peer} broke ({error})") from error

    def _exchange(self, unsent: bytes | memoryview, receive: bool) -> np.ndarray:
        # Both ends may send more than the socket holds, so neither direction may block the other.
        n_words = int(receive)  # the first word is read alone, to learn the packet's length
        unfilled = self._received[:n_words].data.cast("B") if receive else memoryview(b"")
        while unsent or unfilled:
            awaited_events, has_moved = 0, False
            if unsent:
                try:
                    unsent, has_moved = unsent[self._socket.send(unsent) :], True
                except (BlockingIOError, ssl.SSLWantWriteError):
                    awaited_events |= selectors.EVENT_WRITE
                except ssl.SSLWantReadError:  # TLS may have to read before it can write
                    awaited_events |= selectors.EVENT_READ
            if unfilled:
                try:
                    if not (n_bytes := self._socket.recv_into(unfilled)):
                        raise ConnectionResetError("closed at the other end")
                    unfilled, has_moved = unfilled[n_bytes:], True
                except (BlockingIOError, ssl.SSLWantReadError):
                    awaited_events |= selectors.EVENT_READ
                except ssl.SSLWantWriteError:
                    awaited_events |= selectors.EVENT_WRITE
                if not unfilled and n_words == 1:  # the length has arrived
                    n_words = int(self._received[0])
                    if n_words > len(self._received):  # filled so as to keep the first word
                        self._received = np.full(n_words, n_words, np.int64)
                    unfilled = self._received[:n_words].data.cast("B")[_WORD_BYTES:]
            if has_moved:
                self._token.note_progress()
            else:
                self._token.note_waiting()
                self._selector.modify(self._socket, awaited_events)
                self._selector.select(POLL_SECONDS)
        return self._received[:n_words]

    def close(self) -> None:
        self._selector.close()
        self._socket.close()
