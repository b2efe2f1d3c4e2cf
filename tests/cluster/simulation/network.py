"""TCP between hosts, and Dask's comms, servers and connection pools on top of it.

As with TCP, a connection delivers its packets in order or not at all. Those that meet a cut link
arrive once it is mended, unless the connection has timed out by then.
"""

import asyncio
import inspect
from collections import defaultdict, deque
from contextlib import suppress
from functools import partial

from distributed.comm import CommClosedError

from tests.cluster.simulation.world import Process, World

DASK_TIMEOUT = 30.0  # the default of distributed.comm.timeouts.tcp, and of .connect
_LOST_SHARE = 0.4
_END, _RESET = object(), object()  # as packets


class Network:
    def __init__(self, world):
        self.world = world
        self.listeners = {}  # by address
        self.sockets = {}  # the open ones, as an ordered set
        self._cuts = defaultdict(list)  # by source and destination host, when each was made
        self._max_latency = world.rng.choice([0.0005, 0.002, 0.005])

    def latency(self):
        return self._max_latency * (0.2 + 0.8 * self.world.rng.random())

    def is_cut(self, source, destination):
        return bool(self._cuts.get((source, destination)))

    def can_connect(self, one, other):
        return not (self.is_cut(one, other) or self.is_cut(other, one))

    def cut(self, source, destination, seconds):
        """In this direction only."""
        self._cuts[source, destination].append(self.world.now)
        self.world.call_later(seconds, self._cuts[source, destination].pop)
        if seconds > DASK_TIMEOUT:
            for socket in self.sockets:
                if {socket.node.host, socket.peer.node.host} == {source, destination}:
                    self.world.call_later(DASK_TIMEOUT, socket.time_out)


class Socket:
    """One end of a connection, with the methods that the ranks use of a non-blocking socket."""

    def __init__(self, node):
        self.node, self._network, self._world = node, node.network, node.world
        self.peer = None
        self.received = deque()
        self.error = None
        self.is_dropped = self.has_ended = False
        self.is_dasks = True  # or else a rank has taken it
        self.on_change = None  # called once
        self._in_flight = deque()
        self._network.sockets[self] = None

    @property
    def is_open(self):
        return self in self._network.sockets

    @property
    def is_readable(self):
        return bool(self.received or self.has_ended or self.error)

    def write(self, packet):
        if self.error or not self.is_open:
            raise ConnectionResetError(self.error or "closed")
        self._transmit(packet)

    def close(self):
        if self.is_open:
            del self._network.sockets[self]
            self._transmit(_END)
            self.fail("closed")

    def fail(self, reason):
        self.error = self.error or reason
        self._notify()

    def drop(self):
        """As a NAT does that forgets the connection. Neither end is told."""
        for end in (self, self.peer):
            end.is_dropped = True
            self._world.call_later(DASK_TIMEOUT, end.time_out)

    def time_out(self):
        if self.is_dasks:
            self.is_dropped = True
            self.fail("timed out")

    def _transmit(self, packet):
        self._in_flight.append(packet)
        if len(self._in_flight) == 1:
            self._world.call_later(self._network.latency(), self._deliver)

    def _deliver(self):
        peer = self.peer
        if self.is_dropped:
            return
        if self._network.is_cut(self.node.host, peer.node.host):
            self._world.call_later(0.5, self._deliver)
            return
        while self._in_flight:
            packet = self._in_flight.popleft()
            if packet is _RESET:
                peer.fail("reset")
            elif packet is _END:
                peer.has_ended = True
            elif peer.is_open:
                peer.received.append(packet)
            else:
                peer._transmit(_RESET)
        peer._notify()

    def _notify(self):
        callback, self.on_change = self.on_change, None
        if callback:
            callback()

    def send(self, data):
        self.write(bytes(data))
        return len(data)

    def recv_into(self, buffer):
        if self.error:
            raise ConnectionResetError(self.error)
        if not self.received:
            if self.has_ended:
                return 0
            raise BlockingIOError
        packet = self.received.popleft()
        n_bytes = min(len(packet), len(buffer))
        buffer[:n_bytes] = packet[:n_bytes]
        if n_bytes < len(packet):
            self.received.appendleft(packet[n_bytes:])
        return n_bytes

    def setblocking(self, flag):
        self.is_dasks = False

    def setsockopt(self, *option):
        pass


class Selector:
    """For one socket, which can always be written to."""

    def register(self, socket, events):
        self._socket = socket

    modify = register

    def select(self, timeout):
        thread = World.current.thread
        self._socket.on_change = thread.wake
        thread.wait(timeout, lambda: self._socket.is_readable)

    def close(self):
        pass


class Comm:
    """Dask's TCP comm, and also its Tornado stream. Messages are not serialised."""

    def __init__(self, socket):
        self.socket, self.stream = socket, self
        self.is_closed = False

    async def read(self):
        socket = self.socket
        if not self.is_closed and not socket.is_readable:
            changed = socket.node.create_future()
            socket.on_change = lambda: changed.done() or changed.set_result(None)
            await changed
        if self.is_closed or socket.error or not socket.received:
            self.abort()
            raise CommClosedError(socket.error)
        return socket.received.popleft()

    async def write(self, message):
        try:
            self.socket.write(message)
        except OSError as error:
            self.abort()
            raise CommClosedError(str(error)) from None

    def send(self, op, **arguments):
        """As on a batched stream, whose reader alone learns that it has broken."""
        with suppress(OSError):
            self.socket.write((op, arguments))

    def abort(self):
        if not self.is_closed:
            self.is_closed = True
            self.close_fd()

    def close_fd(self):
        self.socket.close()


async def connect(address, timeout=DASK_TIMEOUT):
    """As Dask's, it tries again until the timeout, and sets the handshake no limit."""
    node = asyncio.get_running_loop()
    network, deadline, pause = node.network, node.time() + timeout, 0.02
    await asyncio.sleep(network.latency())
    while not (
        (server := network.listeners.get(address)) and network.can_connect(node.host, server.host)
    ):
        if node.time() >= deadline:
            raise OSError(f"Timed out trying to connect to {address} after {timeout} s")
        await asyncio.sleep(min(pause := min(2 * pause, 1.0), deadline - node.time() + 1e-9))
    ours, theirs = Socket(node), Socket(server)
    ours.peer, theirs.peer = theirs, ours
    server.create_task(server.serve(Comm(theirs)))
    comm = Comm(ours)
    try:
        await comm.read()
    except BaseException:
        comm.abort()
        raise
    return comm


class Node(Process):
    """A process on the network: Dask's `Server` and `ConnectionPool`."""

    def __init__(self, network, host):
        super().__init__(network.world)
        self.network, self.host = network, host
        self.handlers = {}
        self.loop = self.asyncio_loop = self  # Dask's is Tornado's, around asyncio's
        self.lossy_until = defaultdict(float)  # by handler, the time until which answers get lost
        self.is_pool_closed = False
        self._idle = defaultdict(list)  # the pool's comms, by address
        self._calls = {}  # for each call that is under way, its address

    def kill(self):
        super().kill()
        self.stop_listening()
        for socket in [socket for socket in self.network.sockets if socket.node is self]:
            socket.close()

    def stop_listening(self):
        listeners = self.network.listeners
        for address in [address for address in listeners if listeners[address] is self]:
            del listeners[address]

    async def serve(self, comm):
        with suppress(CommClosedError):
            await comm.write("handshake")
            while True:
                message = dict(await comm.read())
                op, wants_reply = message.pop("op"), message.pop("reply")
                handler = self.handlers.get(op)
                if handler and "comm" in handler.__code__.co_varnames[:2]:
                    message["comm"] = comm
                try:
                    result = handler and handler(**message)  # Dask answers an unknown op with None
                    reply = await result if inspect.isawaitable(result) else result, None
                except CommClosedError:
                    raise
                except Exception as error:
                    reply = None, error
                if self.time() < self.lossy_until[op] and self.world.rng.random() < _LOST_SHARE:
                    comm.abort()
                if wants_reply:
                    await comm.write(reply)

    async def read_stream(self, comm, **extra):
        """Call a method of this node for each message, until the stream closes."""
        with suppress(CommClosedError):
            while True:
                op, arguments = await comm.read()
                getattr(self, op)(**arguments, **extra)

    async def call(self, at, op, /, **arguments):
        """A remote call. Its connection returns to the pool only if it was answered."""
        if self.is_pool_closed:
            raise RuntimeError("ConnectionPool is closed")
        idle, comm = self._idle[at], None
        while idle and (comm := idle.pop(self.world.rng.randrange(len(idle)))).socket.is_readable:
            comm = comm.abort()  # the other end has closed it
        try:
            async with asyncio.timeout(None) as call:
                self._calls[call] = at
                comm = comm or await connect(at)
                await comm.write({"op": op, "reply": True, **arguments})
                result, error = await comm.read()
        except BaseException as failure:
            if comm:
                comm.abort()
            if isinstance(failure, TimeoutError):
                raise CommClosedError("Address removed.") from None
            raise
        finally:
            del self._calls[call]
        idle.append(comm)
        if error:
            raise error
        return result

    def disconnect_from(self, address):
        """As `ConnectionPool.remove`, which also ends the calls that are under way."""
        for call, at in self._calls.items():
            if at == address and not call.expired():
                call.reschedule(self.time())
        while self._idle[address]:
            self._idle[address].pop().abort()

    def close_pool(self):
        self.is_pool_closed = True
        for address in list(self._idle):
            self.disconnect_from(address)


class Rpc:
    """Each attribute calls that handler of the server at the address."""

    def __init__(self, node, address):
        self._node, self._address = node, address

    def __getattr__(self, op):
        return partial(self._node.call, self._address, op)
