"""Dask's client and its futures. When its connection breaks, it cancels them and opens another."""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

from dask.task_spec import Task
from distributed.client import FutureCancelledError

from tests.cluster.simulation import scheduler
from tests.cluster.simulation.network import DASK_TIMEOUT, Node, Rpc, connect

_HEARTBEAT_SECONDS = 5.0


class Future:
    def __init__(self, key, client):
        self.key, self.client = key, client
        self._is_released = False
        client.refcount[key] += 1
        pending = SimpleNamespace(status="pending", exception=None)
        self._state = client.futures.setdefault(key, pending)

    @property
    def status(self):
        return self._state.status

    def exception(self, timeout=None):
        assert self.status in ("error", "cancelled")
        return self._state.exception or FutureCancelledError(self.key, "cancelled")

    def result(self, timeout=None):
        raise self.exception()

    def release(self):
        if not self._is_released and not self.client.is_dead:
            self._is_released = True
            self.client.call_soon(self.client.dec_ref, self.key)

    __del__ = release


def futures_of(futures):
    return list(futures.values() if isinstance(futures, dict) else futures)


class Client(Node):
    asynchronous = False

    def __init__(self, network, name):
        super().__init__(network, name)
        self.id, self.status = name, "connecting"
        self.scheduler = Rpc(self, scheduler.ADDRESS)
        self.scheduler_comm = None
        self.futures, self.refcount = {}, Counter()
        self._unsent = []
        self.create_task(self._handle_reports())
        self.create_task(self._heartbeat())

    async def _handle_reports(self):
        while comm := await self._connect():
            self.scheduler_comm, self.status = comm, "running"
            while self._unsent:
                self._unsent.pop(0)()
            await self.read_stream(comm)
            self.world.log(f"{self.id} has lost its connection")
            self.scheduler_comm, self.status = None, "connecting"
            for state in self.futures.values():
                state.status = "cancelled"
            self.futures.clear()
        self.scheduler, self.status = None, "closed"

    async def _connect(self):
        deadline = self.time() + DASK_TIMEOUT
        while (seconds := deadline - self.time()) > 0:
            with suppress(OSError):
                comm = await connect(scheduler.ADDRESS, seconds)
                await comm.write({"op": "add_client", "reply": False, "client": self.id})
                await asyncio.wait_for(comm.read(), seconds)
                return comm
            await asyncio.sleep(0.1)
        return None

    async def _heartbeat(self):
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            if self.scheduler_comm:
                self.scheduler_comm.send("heartbeat_client")

    def _send(self, op, **arguments):
        if self.scheduler_comm:
            self.scheduler_comm.send(op, **arguments)
        else:
            self._unsent.append(partial(self._send, op, **arguments))

    def set_status(self, key, status, exception):
        if state := self.futures.get(key):
            state.status, state.exception = status, exception

    def dec_ref(self, key):
        self.refcount[key] -= 1
        if not self.refcount[key]:
            self.set_status(key, "cancelled", None)
            self.futures.pop(key, None)
            self._send("client_releases_keys", keys=[key])

    def submit(self, function, *arguments, key=None, workers=None, pure=False, priority=0):
        """Without a function, it is the future of a key that the cluster should have."""
        key, dependencies = key or f"task-{next(self.world.numbers)}", []
        arguments = _map_nested(arguments, partial(_refer, dependencies))
        spec = function and partial(_evaluate, function, arguments)
        graph = {"key": key, "run_spec": spec, "dependencies": dependencies}
        self.call_soon(partial(self._send, "update_graph", restrictions=workers, **graph))
        return Future(key, self)

    async def gather(self, futures, direct):
        """Like Dask, it asks again for as long as the results are missing."""
        named = futures if isinstance(futures, dict) else dict(enumerate(futures))
        keys = [future.key for future in named.values()]
        while True:
            for future in named.values():
                while future.status in ("pending", "lost"):
                    await asyncio.sleep(0.05)
                if future.status != "finished":
                    raise future.exception()
            data = await self.scheduler.gather(keys=keys)
            if not (missing := [key for key in keys if key not in data]):
                results = {name: data[future.key] for name, future in named.items()}
                return results if isinstance(futures, dict) else list(results.values())
            for key in missing:
                self.set_status(key, "pending", None)
                self._send("report_key", key=key)

    async def run_on_scheduler(self, function, *arguments):
        return await self.scheduler.run_function(function=function, arguments=arguments)

    async def run(self, function, *arguments, workers):
        call = partial(self.scheduler.broadcast, function=function, arguments=arguments)
        return {address: await call(address=address) for address in workers}


class _Reference:
    def __init__(self, key):
        self.key = key


def _map_nested(value, function):
    if type(value) in (list, tuple):
        return type(value)(_map_nested(one, function) for one in value)
    return function(value)


def _refer(dependencies, value):
    if not isinstance(value, Future):
        return value
    dependencies.append(value.key)
    return _Reference(value.key)


def _evaluate(function, arguments, inputs):
    def resolve(value):
        if isinstance(value, _Reference):
            return inputs[value.key]
        return value() if isinstance(value, Task) else value

    return function(*_map_nested(arguments, resolve))
