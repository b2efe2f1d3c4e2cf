"""Puts the simulation's clock, network and Dask in place of the real ones in gpugbm's modules.

Of gpugbm itself, only the reading of blocks is replaced, since that depends on the free memory.
"""

import asyncio
import concurrent.futures
import pkgutil
import queue
import selectors
import threading
import time
import uuid
from collections import UserDict
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import dask
import distributed
from distributed.comm.tcp import TCP

import gpugbm.cluster
import gpugbm.dask
from gpugbm.callbacks.monitor import Monitor
from gpugbm.cluster import cancellation
from gpugbm.cluster.allreduce import HostCollective
from gpugbm.cluster.events import EventLog
from gpugbm.dask import (
    between_attempts,
    connections,
    held_shards,
    read_graph,
    scheduler_plugin,
    stored_block,
)
from gpugbm.training.train import train
from tests.cluster.simulation import client, network, worker, world
from tests.cluster.simulation.world import World

# The work before an allreduce, on one worker. With these, it often pays for a fit to grow.
_BINNING_SECONDS, _TRAINING_SECONDS = 0.02, 0.15
# At their own pace, these polls would take most of the simulation's real time.
_POLL_SECONDS, _KEY_POLL_SECONDS = 0.4, 0.05
_MODULES = [
    import_module(module.name)
    for package in (gpugbm.cluster, gpugbm.dask)
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    if not module.name.endswith("nccl")
]
_computed = {}  # each collection's blocks, by its name


@contextmanager
def simulating(run):
    """`run` is told of the fit's phases, events and rounds."""
    clock = SimpleNamespace(monotonic=world.monotonic, sleep=world.sleep)
    selecting = SimpleNamespace(**vars(selectors) | {"DefaultSelector": network.Selector})
    replacements = [
        (time, clock),
        (time.monotonic, world.monotonic),
        (time.sleep, world.sleep),
        (distributed.metrics.time, world.monotonic),
        (concurrent.futures.wait, world.wait),
        (queue.SimpleQueue, world.SimpleQueue),
        (threading, SimpleNamespace(Lock=world.Lock)),
        (uuid, SimpleNamespace(uuid4=lambda: uuid.UUID(int=run.world.rng.getrandbits(128)))),
        (cancellation.POLL_SECONDS, _POLL_SECONDS),
        (selectors, selecting),
        (distributed.comm.connect, network.connect),
        (TCP, network.Comm),
        (distributed.Client, client.Client),
        (distributed.Future, client.Future),
        (distributed.futures_of, client.futures_of),
        (distributed.get_worker, worker.get_worker),
        (distributed.secede, worker.secede),
        (read_graph.compute_blocks, partial(_compute_blocks, run)),
        (stored_block.take_blocks, lambda keys, values, _: dict(zip(keys, values, strict=True))),
        (stored_block.process_bytes, lambda: 0),
        (stored_block.memory_limit, lambda _: 2**30),
        (held_shards._shards, _OfWorker("bins")),
        (between_attempts._waiting, _OfWorker("carryovers")),
        (connections._connectors, _OfWorker("connectors")),
        (HostCollective, partial(_TimedCollective, run)),
        (train, partial(_train, run)),
    ]
    by_id = {id(real): stand_in for real, stand_in in replacements}
    with ExitStack() as stack:
        for module in _MODULES:
            found = {name: by_id[id(one)] for name, one in vars(module).items() if id(one) in by_id}
            if module.__name__ == HostCollective.__module__:
                continue
            stack.callback(vars(module).update, {name: vars(module)[name] for name in found})
            vars(module).update(found)
        stack.enter_context(patch.object(scheduler_plugin, "_KEY_POLL_SECONDS", _KEY_POLL_SECONDS))
        stack.enter_context(patch.object(held_shards, "_WATCH_SECONDS", _POLL_SECONDS))
        stack.enter_context(_telling(EventLog, "record", run.note_event))
        stack.enter_context(_telling(Monitor, "observe", run.note_round))
        stack.enter_context(patch.object(World, "current", run.world))
        yield


def _telling(owner, name, listener):
    """Have a method tell the listener its arguments, when a client calls it."""
    method = getattr(owner, name)

    def tell_and_call(self, *arguments):
        if isinstance(World.current.thread.process, client.Client):
            listener(*arguments)
        return method(self, *arguments)

    return patch.object(owner, name, tell_and_call)


class _OfWorker(UserDict):
    """A module's dict. The simulated processes share the module, but each must have its own."""

    def __init__(self, name):
        self._name = name

    @property
    def data(self):
        thread = World.current.thread
        return (thread.process if thread else asyncio.get_running_loop()).globals[self._name]


class _TimedCollective(HostCollective):
    """Stands for the work between two allreduces, which takes no virtual time of itself."""

    def __init__(self, run, rank, size, connections):
        super().__init__(rank, size, connections)
        self._run = run
        run.enter_phase("binning")
        if worker.get_worker().machine.defect == "device":
            raise OSError("the device is broken")

    def allreduce(self, array, reduction="sum"):
        is_training = self._run.phase == "training"
        world.sleep((_TRAINING_SECONDS if is_training else _BINNING_SECONDS) / self.size)
        return super().allreduce(array, reduction)


def _train(run, job, data, eval_partitions, device, collective, *more, **options):
    summary = train(job, data, eval_partitions, device, collective, *more, **options)
    if isinstance(collective, HostCollective):
        run.enter_phase("finishing")
    else:  # a newcomer's warm-up
        world.sleep(run.world.rng.choice([0.05, 0.3, 2.0]))
    return summary


def blocks_of(collection):
    if collection.name not in _computed:
        blocks = collection.to_delayed().ravel()
        _computed[collection.name] = dask.compute(*blocks, scheduler="sync")
    return _computed[collection.name]


def _compute_blocks(run, client, collections, are_features, before, workers=None):
    """A task for each block, under a new key, unless the block was scattered."""

    def read(block):
        world.sleep(run.world.rng.uniform(0.01, 0.1))
        return block

    def submit(name, position, block):
        if (name, position) in run.scattered:
            return client.submit(None, key=(name, position))
        return client.submit(partial(read, block), workers=workers)

    before([], [])
    return [
        [submit(collection.name, *block) for block in enumerate(blocks_of(collection))]
        for collection in collections
    ]
