"""Dask's scheduler, as far as a fit depends on it. The methods follow those of the same names.

It places tasks at random, and has neither work stealing nor a memory manager.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from distributed import KilledWorker, Status

from tests.cluster.simulation.network import Node

ADDRESS = "tcp://scheduler:8786"
_ALLOWED_FAILURES = 3
_WORKER_TTL = 300.0
_REPLICATION_SECONDS = 2.0


@dataclass(eq=False)
class WorkerState:
    number: int  # its hash, so that sets have the same order in every run
    address: str
    name: str
    nanny: Any
    stream: Any
    last_seen: float
    status: Status = Status.init
    nthreads: int = 2
    memory_limit: int = 0
    nbytes: int = 0
    memory = SimpleNamespace(unmanaged=0)
    executing: dict = field(default_factory=dict)
    long_running: set = field(default_factory=set)
    extra = resources = metrics = {}  # noqa: RUF012

    def __hash__(self):
        return self.number

    @property
    def server_id(self):
        return f"Worker-{self.number}"


@dataclass(eq=False)
class TaskState:
    number: int
    key: Any
    run_spec: Any  # None if it was scattered
    dependencies: set = field(default_factory=set)
    restrictions: Any = None
    state: str = "waiting"
    who_has: set = field(default_factory=set)
    who_wants: set = field(default_factory=set)
    processing_on: WorkerState | None = None
    run_id: int = 0
    suspicious: int = 0
    exception: BaseException | None = None
    nbytes: int = 1000

    def __hash__(self):
        return self.number


@dataclass
class ClientState:
    last_seen: float


class Scheduler(Node):
    def __init__(self, network):
        super().__init__(network, "scheduler")
        self.workers, self.clients, self.tasks, self.plugins = {}, {}, {}, {}
        self.has_lost_scattered = False
        self._client_streams = {}
        self._events = defaultdict(list)
        names = "add_client add_worker heartbeat_worker broadcast gather who_has run_function"
        self.handlers = {name: getattr(self, name) for name in names.split()}
        self.handlers["adaptive_target"] = lambda target_duration=None: 0
        network.listeners[ADDRESS] = self
        self.create_task(self._check_worker_ttl())

    @property
    def running(self):
        return [worker for worker in self.workers.values() if worker.status == Status.running]

    def add_plugin(self, plugin, name):
        self.plugins[name] = plugin

    def remove_plugin(self, name):
        del self.plugins[name]

    def log_event(self, topic, msg):
        self._events[topic].append((self.time(), msg))
        for plugin in list(self.plugins.values()):
            plugin.log_event(topic, msg)

    def get_events(self, topic):
        return tuple(self._events[topic])

    def rpc(self, nanny):
        return nanny

    def run_function(self, function, arguments):
        return function(*arguments, dask_scheduler=self)

    async def broadcast(self, address, function, arguments):
        return await self.call(address, "run", function=function, arguments=arguments)

    def who_has(self, keys):
        tasks = [self.tasks[key] for key in keys if key in self.tasks]
        return {task.key: sorted(worker.address for worker in task.who_has) for task in tasks}

    async def gather(self, keys):
        """The results that some holder gives."""
        data = {}
        for key, holders in self.who_has(keys).items():
            for address in holders:
                if key not in data:
                    with suppress(OSError):
                        data |= await self.call(address, "get_data", keys=keys)
        return data

    # Clients.

    async def add_client(self, comm, client):
        self.clients[client], self._client_streams[client] = ClientState(self.time()), comm
        await comm.write("stream-start")
        await self.read_stream(comm, client=client)
        # If the client has connected again meanwhile, Dask ends that connection too.
        self.remove_client(client)
        self._client_streams.pop(client, comm).abort()

    def heartbeat_client(self, client):
        if client in self.clients:
            self.clients[client].last_seen = self.time()

    def remove_client(self, client):
        self.world.log(f"the scheduler removes {client}")
        self.log_event(client, {"action": "remove-client", "client": client})
        if client in self.clients:
            self.client_releases_keys(list(self.tasks), client)
            del self.clients[client]
            for plugin in list(self.plugins.values()):
                plugin.remove_client(scheduler=self, client=client)

    def update_graph(self, key, run_spec, dependencies, restrictions, client):
        if key not in self.tasks:
            if run_spec is None or not all(one in self.tasks for one in dependencies):
                self._tell(client, key, "cancelled")
                return
            inputs = {self.tasks[one] for one in dependencies}
            task = TaskState(next(self.world.numbers), key, run_spec, inputs, restrictions)
            self.tasks[key] = task
        self.client_desires_keys([key], client)
        self._schedule()

    def scatter(self, key, value, worker):
        """The data stays, as it does for a collection that another client has published."""
        task = self.tasks[key] = TaskState(next(self.world.numbers), key, None, state="memory")
        task.who_has.add(self.workers[worker.address])
        task.who_wants.add("owner")
        worker.data[key] = value

    def client_desires_keys(self, keys, client):
        self.clients.setdefault(client, ClientState(self.time()))
        for key in keys:
            self.tasks[key].who_wants.add(client)
            self.report_key(key, client)

    def client_releases_keys(self, keys, client):
        for key in keys:
            if key in self.tasks:
                self.tasks[key].who_wants.discard(client)
        while unwanted := self._find_unwanted():
            for task in unwanted:
                self._release(task)
                del self.tasks[task.key]

    def _find_unwanted(self):
        needed = {one for task in self.tasks.values() for one in task.dependencies}
        return [task for task in self.tasks.values() if not task.who_wants and task not in needed]

    def report_key(self, key, client):
        if not (task := self.tasks.get(key)):
            self._tell(client, key, "cancelled")
        elif task.state in ("memory", "erred"):
            self._tell(client, key, "error" if task.exception else "finished", task.exception)

    def _report(self, task, status):
        for client in sorted(task.who_wants):
            self._tell(client, task.key, status, task.exception)

    def _tell(self, client, key, status, exception=None):
        if stream := self._client_streams.get(client):
            stream.send("set_status", key=key, status=status, exception=exception)

    # Tasks.

    def _schedule(self):
        for task in self.tasks.values():
            if task.state not in ("waiting", "no-worker"):
                continue
            if erred := [one for one in task.dependencies if one.exception]:
                self._fail(task, erred[0].exception)
            elif all(one.who_has for one in task.dependencies):
                self._assign(task)

    def _assign(self, task):
        allowed = task.restrictions or self.workers
        if not (valid := [worker for worker in self.running if worker.address in allowed]):
            task.state = "no-worker"
            return
        near = [worker for worker in valid if any(worker in t.who_has for t in task.dependencies)]
        task.processing_on = worker = self.world.rng.choice(near or valid)
        task.state, task.run_id = "processing", next(self.world.numbers)
        who_has = self.who_has(sorted((one.key for one in task.dependencies), key=str))
        worker.stream.send(
            "compute_task", key=task.key, run_id=task.run_id, spec=task.run_spec, who_has=who_has
        )

    def _release(self, task):
        for worker in sorted({*task.who_has, task.processing_on} - {None}, key=hash):
            worker.stream.send("free_key", key=task.key)
        task.state, task.processing_on, task.who_has = "waiting", None, set()

    def _fail(self, task, exception):
        self._release(task)
        task.state, task.exception = "erred", exception
        self._report(task, "error")

    def _lose(self, task):
        """Its last copy has gone. Even a dependent that is running starts again."""
        if task.run_spec is None:
            self.has_lost_scattered = True
            self._forget(task)
            return
        task.state = "waiting"
        self._report(task, "lost")
        for other in self.tasks.values():
            if task in other.dependencies and other.state in ("processing", "no-worker"):
                self._release(other)

    def _forget(self, task):
        if self.tasks.pop(task.key, None):
            self._release(task)
            self._report(task, "cancelled")
            for other in [other for other in self.tasks.values() if task in other.dependencies]:
                self._forget(other)

    def task_finished(self, key, run_id, exception, worker):
        task = self.tasks.get(key)
        if not task or task.processing_on is not worker:
            worker.stream.send("free_key", key=key)
        elif task.run_id == run_id and exception:
            self._fail(task, exception)
        elif task.run_id == run_id:
            task.state, task.processing_on, task.who_has = "memory", None, {worker}
            self._report(task, "finished")
        self._schedule()

    def add_key(self, key, worker):
        task = self.tasks.get(key)
        if task and task.state == "memory" and self._has(worker):
            task.who_has.add(worker)
        elif not task or task.processing_on is not worker:
            worker.stream.send("free_key", key=key)

    def long_running(self, key, worker):
        if key in self.tasks:
            worker.long_running.add(self.tasks[key])

    # Workers.

    def _has(self, worker):
        return self.workers.get(worker.address) is worker

    async def add_worker(self, comm, address, name, nanny):
        if address in self.workers:
            comm.abort()
            return
        worker = WorkerState(next(self.world.numbers), address, name, nanny, comm, self.time())
        self.workers[address] = worker
        self.world.log(f"the scheduler adds {address}")
        await self.read_stream(comm, worker=worker)
        if self._has(worker):
            await self.remove_worker(address, stimulus_id="handle-worker-cleanup")

    def heartbeat_worker(self, address, executing):
        if worker := self.workers.get(address):
            worker.last_seen = self.time()
            worker.executing = {self.tasks[key]: 0 for key in executing if key in self.tasks}
        return bool(worker)

    def handle_worker_status_change(self, status, worker):
        if self._has(worker) and status != worker.status:
            worker.status = status
            event = {"action": "worker-status-change", "status": status.name}
            self.log_event(worker.address, event)
            self._schedule()

    async def remove_worker(self, address, *, stimulus_id, expected=False, close=True):
        if not (worker := self.workers.pop(address, None)):
            return
        self.world.log(f"the scheduler removes {address} ({stimulus_id})")
        if close:
            worker.stream.send("shut_down")
        self.disconnect_from(address)
        lost = [task for task in self.tasks.values() if task.who_has == {worker}]
        event = {
            "action": "remove-worker",
            "lost-computed-tasks": {task.key for task in lost if task.run_spec},
            "lost-scattered-tasks": {task.key for task in lost if not task.run_spec},
            "stimulus_id": stimulus_id,
            "expected": expected,
        }
        self.log_event(address, event)
        for task in self.tasks.values():
            task.who_has.discard(worker)
            if task.processing_on is worker:
                task.state, task.processing_on = "waiting", None
                task.suspicious += not expected
                if task.suspicious > _ALLOWED_FAILURES:
                    self._fail(task, KilledWorker(task.key, worker, _ALLOWED_FAILURES))
        for task in lost:
            self._lose(task)
        self._schedule()
        for plugin in list(self.plugins.values()):
            plugin.remove_worker(scheduler=self, worker=address, stimulus_id=stimulus_id)
        for other in self.workers.values():
            other.stream.send("disconnect_from", address=address)

    async def retire_worker(self, address):
        """Have others copy its results, and remove it. If there are no others, it stays."""
        if not (worker := self.workers.get(address)) or worker.status != Status.running:
            return
        self.handle_worker_status_change(Status.closing_gracefully, worker)
        worker.stream.send("set_status", status=Status.closing_gracefully)
        asked_at = -_REPLICATION_SECONDS
        while unique := [task.key for task in self.tasks.values() if task.who_has == {worker}]:
            if not self.running:
                worker.stream.send("set_status", status=Status.running)
                return
            if self.time() - asked_at >= _REPLICATION_SECONDS:
                asked_at, recipient = self.time(), self.world.rng.choice(self.running)
                recipient.stream.send("acquire_replicas", who_has=self.who_has(unique))
            await asyncio.sleep(self.world.rng.uniform(0.01, 0.5))
        if self._has(worker):
            await self.remove_worker(address, stimulus_id="retire-workers", expected=True)

    async def _check_worker_ttl(self):
        while True:
            await asyncio.sleep(_WORKER_TTL)
            for address, worker in list(self.workers.items()):
                if self.time() - worker.last_seen > _WORKER_TTL:
                    await self.remove_worker(address, stimulus_id="check-worker-ttl")
