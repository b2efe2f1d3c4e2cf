"""Dask's worker, and the nanny that replaces it. Each has a host of its own."""

import asyncio
import inspect
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from distributed import Status

from gpugbm.dask.versions import SOURCE_DIGEST
from tests.cluster.simulation import scheduler
from tests.cluster.simulation.network import DASK_TIMEOUT, Node, Rpc, connect
from tests.cluster.simulation.world import Thread, World

_HEARTBEAT_SECONDS = 0.5
_FIND_MISSING_SECONDS = 1.0
_RUNNING = ("executing", "long-running", "cancelled")  # the states of a task that has a thread


@dataclass
class WorkerTask:
    run_id: int
    state: str = "waiting"
    previous: str = ""  # what it was before it was cancelled
    coroutine: Any = None


class Machine:
    """A host, and its nanny if it has one.

    `defect` is "build" for another build of gpugbm, "device" if ranks raise on it, and "port" if
    nothing listens at its address.
    """

    def __init__(self, network, host, defect=None):
        self.network, self.host, self.defect = network, host, defect
        rng = network.world.rng
        self.has_nanny, self._has_fixed_port = rng.random() < 0.5, rng.random() < 0.3
        self.workers = []

    def start(self):
        port = 1 if self._has_fixed_port else len(self.workers) + 1
        self.workers.append(Worker(self, f"tcp://{self.host}:{port}"))

    def crash(self):
        if not (worker := self.workers[-1]).is_dead:
            worker.kill()
            if self.has_nanny and worker.status != Status.closing:
                world = self.network.world
                world.call_later(world.rng.uniform(0.3, 3), self.start)

    async def kill(self, reason, timeout):
        """The scheduler's call to the nanny."""
        while not self.network.can_connect("scheduler", self.host):
            await asyncio.sleep(0.5)
        self.crash()


class Worker(Node):
    def __init__(self, machine, address):
        super().__init__(machine.network, machine.host)
        self.machine, self.address = machine, address
        self.status = Status.init
        self.data = {}
        self.globals = defaultdict(dict)  # what gpugbm keeps in its modules, by name
        self.state = SimpleNamespace(tasks={}, nthreads=2)
        self.memory_manager = SimpleNamespace(memory_limit=0)
        self.connection_args = {}
        self.scheduler = Rpc(self, scheduler.ADDRESS)
        self.handlers = {"run": self.run, "get_data": self.get_data}
        self._stream = None
        self._keys = {}  # of each thread's task
        self._changed = asyncio.Event()  # a thread has become free, or the status has changed
        if machine.defect != "port":
            self.network.listeners[address] = self
        self.create_task(self._handle_scheduler())

    async def _handle_scheduler(self):
        with suppress(OSError):
            self._stream = await connect(scheduler.ADDRESS)
            nanny = self.machine if self.machine.has_nanny else None
            greeting = {"address": self.address, "name": self.host, "nanny": nanny}
            await self._stream.write({"op": "add_worker", "reply": False, **greeting})
            self.set_status(Status.running)
            self.create_task(self._heartbeat())
            await self.read_stream(self._stream)
        self.shut_down()

    async def _heartbeat(self):
        """As in Dask, one that gets no answer holds up the next."""
        await asyncio.sleep(_HEARTBEAT_SECONDS)
        while self.status != Status.closing:
            with suppress(OSError):
                keys = list(self._keys.values())
                if not await self.scheduler.heartbeat_worker(address=self.address, executing=keys):
                    self.shut_down()
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    def set_status(self, status):
        if self.status != Status.closing:
            self.status = status
            self._changed.set()
            if self._stream:
                self._stream.send("handle_worker_status_change", status=status)

    def shut_down(self):
        """As `Worker.close`, which hands nothing over and tells the nanny not to restart it."""
        if self.status != Status.closing and not self.is_dead:
            self.set_status(Status.closing)
            self.create_task(self._close())

    async def _close(self):
        for task in self.state.tasks.values():
            task.coroutine.cancel()
        await asyncio.sleep(self.world.rng.uniform(0, 0.05))
        self.stop_listening()
        self.close_pool()
        if self._stream:
            self._stream.abort()
        deadline = self.time() + DASK_TIMEOUT
        while self.threads and self.time() < deadline:
            await asyncio.sleep(0.1)
        self.kill()

    async def run(self, function, arguments):
        if inspect.iscoroutinefunction(function):
            return await function(*arguments, dask_worker=self)
        version = function(*arguments)
        return version.replace(SOURCE_DIGEST, "0") if self.machine.defect == "build" else version

    def get_data(self, keys):
        return {key: self.data[key] for key in keys if key in self.data}

    def get_current_task(self):
        return self._keys[self.world.thread]

    def compute_task(self, key, run_id, spec, who_has):
        if task := self.state.tasks.get(key):  # A cancelled task that still runs is resumed.
            task.run_id, task.state = run_id, task.previous or task.state
        elif key in self.data:
            self._stream.send("task_finished", key=key, run_id=run_id, exception=None)
        elif self.status != Status.closing:
            task = self.state.tasks[key] = WorkerTask(run_id)
            task.coroutine = self.create_task(self._compute(key, task, spec, who_has))

    def free_key(self, key):
        self.data.pop(key, None)
        task = self.state.tasks.get(key)
        if task and task.state not in _RUNNING:
            self.state.tasks.pop(key).coroutine.cancel()
        elif task and task.state != "cancelled":
            task.previous, task.state = task.state, "cancelled"

    def acquire_replicas(self, who_has):
        self.create_task(self._fetch(who_has))

    def secede(self):
        task = self.state.tasks[key := self.get_current_task()]
        if task.state == "cancelled":
            task.previous = "long-running"
        else:
            task.state = "long-running"
            self._stream.send("long_running", key=key)
        self._changed.set()

    async def _await_running(self, *, with_free_thread=False):
        def is_full():
            states = [task.previous or task.state for task in self.state.tasks.values()]
            return states.count("executing") >= self.state.nthreads

        while self.status != Status.running or (with_free_thread and is_full()):
            self._changed.clear()
            await self._changed.wait()

    async def _fetch(self, who_has):
        """Like Dask, it tries for as long as the scheduler knows the keys."""
        while missing := [key for key in who_has if key not in self.data]:
            await self._await_running()
            holders, data = [at for key in missing for at in who_has[key] if at != self.address], {}
            with suppress(OSError):
                if holders:
                    holder = self.world.rng.choice(holders)
                    data = await self.call(holder, "get_data", keys=missing)
            self.data |= data
            for key in data:
                self._stream.send("add_key", key=key)
            if not data:
                await asyncio.sleep(_FIND_MISSING_SECONDS)
                await self._await_running()
                with suppress(OSError):
                    who_has = await self.scheduler.who_has(keys=missing)

    async def _compute(self, key, task, spec, who_has):
        while True:
            await self._await_running(with_free_thread=True)
            if all(one in self.data for one in who_has):
                break
            await self._fetch(who_has)
            await asyncio.sleep(0.001)
        task.state, outcome = "executing", self.create_future()
        inputs = {one: self.data[one] for one in who_has}
        self._keys[Thread(self, partial(self._execute, spec, inputs, outcome))] = key
        result, exception = await outcome
        del self.state.tasks[key]
        self._changed.set()
        if task.state != "cancelled":
            if not exception:
                self.data[key] = result
            self._stream.send("task_finished", key=key, run_id=task.run_id, exception=exception)

    def _execute(self, spec, inputs, outcome):
        try:
            if self.machine.defect == "build":
                raise ImportError("this build of gpugbm has no such name")
            ending = spec(inputs), None
        except Exception as error:
            ending = None, error
        del self._keys[self.world.thread]
        if not outcome.done():
            outcome.set_result(ending)


def get_worker():
    if not isinstance(process := World.current.thread.process, Worker):
        raise ValueError("No worker found")
    return process


def secede():
    get_worker().secede()
