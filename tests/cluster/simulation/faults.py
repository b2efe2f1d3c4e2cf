"""What may go wrong. Each function strikes a run's cluster, and says what it hit, or returns None.

A fault that may make a worker count as lost adds its host to `run.harmed`.
"""

import math

from gpugbm.dask.scheduler_requests import PLUGIN_NAME
from tests.cluster.simulation.client import Client
from tests.cluster.simulation.network import DASK_TIMEOUT
from tests.cluster.simulation.worker import Worker


def _pick_worker(run):
    """Mostly one that trains."""
    workers = run.live_workers()
    busy = [worker for worker in workers if worker.threads]
    return workers and run.rng.choice(run.rng.choice([workers, *[busy or workers] * 3]))


def _duration(run):
    """Well within the fit's timeout, around it, far beyond it, or for good."""
    return run.rng.choice([0.3, 1, 1, 4, math.inf]) * run.timeout * run.rng.uniform(0.7, 1.3)


def _cut(run, one, other, seconds, *, both_ways):
    pair = run.rng.sample([one, other], 2)
    run.network.cut(*pair, seconds)
    if both_ways:
        run.network.cut(*reversed(pair), seconds)
    return f"from {pair[0]} to {pair[1]}{' and back' * both_ways} for {seconds:.1f} s"


def _pick_socket(run, is_suitable):
    """Mostly one that somebody is waiting on."""
    sockets = [one for one in run.network.sockets if is_suitable(one) and not one.is_dropped]
    awaited = [one for one in sockets if one.on_change]
    return sockets and run.rng.choice(run.rng.choice([sockets, awaited or sockets]))


def _break(run, socket, *, silently):
    """A reset may reach only one end. The other then finds the connection silent."""
    ends = run.rng.sample([socket, socket.peer], 0 if silently else run.rng.choice([1, 2, 2]))
    socket.drop()
    for end in ends:
        end.fail("reset")
    return f"{socket.node.host} - {socket.peer.node.host}, told: {[end.node.host for end in ends]}"


# Changes in good order.


def join(run):
    machines = [run.add_machine() for _ in range(run.rng.choice([1, 1, 2, 3]))]
    for machine in machines:
        run.world.call_later(run.rng.choice([0, 0, 0.2, 3]), machine.start)
    return " ".join(machine.host for machine in machines)


def join_broken(run):
    machine = run.add_machine(run.rng.choice(["build", "device"]))
    machine.start()
    return f"{machine.host}, with a wrong {machine.defect}"


def join_unreachable(run):
    others, machine = list(run.machines), run.add_machine(run.rng.choice(["port", None]))
    if not machine.defect:
        for other in others:
            run.network.cut(other.host, machine.host, math.inf)
        run.has_blocked_workers = True
    machine.start()
    return f"{machine.host}, from {'anywhere' if machine.defect else 'the workers'}"


def retire(run):
    if worker := _pick_worker(run):
        run.scheduler.create_task(run.scheduler.retire_worker(worker.address))
        return worker.address
    return None


def shut_down(run):
    if worker := _pick_worker(run):
        worker.call_soon(worker.shut_down)
        return worker.address
    return None


# Failures of workers.


def kill(run):
    if worker := _pick_worker(run):
        run.harmed.add(worker.host)
        worker.machine.crash()
        return worker.address
    return None


def freeze(run):
    if worker := _pick_worker(run):
        run.harmed.add(worker.host)
        worker.freeze()
        run.world.call_later(seconds := _duration(run), worker.thaw)
        return f"{worker.address} for {seconds:.1f} s"
    return None


# Failures of the network.


def cut_between_workers(run, *, both_ways=True):
    if len(workers := run.live_workers()) < 2:
        return None
    seconds = _duration(run)
    run.has_blocked_workers |= seconds > run.timeout / 2
    hosts = [worker.host for worker in run.rng.sample(workers, 2)]
    return _cut(run, *hosts, seconds, both_ways=both_ways)


def cut_one_way(run):
    return cut_between_workers(run, both_ways=False)


def cut_from_scheduler(run):
    if worker := _pick_worker(run):
        run.harmed.add(worker.host)
        return _cut(run, worker.host, "scheduler", _duration(run), both_ways=run.rng.random() < 0.5)
    return None


def reset_between_workers(run, *, silently=False):
    def is_suitable(socket):
        return isinstance(socket.node, Worker) and isinstance(socket.peer.node, Worker)

    socket = _pick_socket(run, is_suitable)
    return _break(run, socket, silently=silently) if socket else None


def drop_between_workers(run):
    return reset_between_workers(run, silently=True)


def reset_to_scheduler(run, *, silently=False):
    """Dask closes a worker whose stream this is, and a heartbeat may be stuck on it."""

    def is_suitable(socket):
        return isinstance(socket.node, Worker) and socket.peer.node is run.scheduler

    if socket := _pick_socket(run, is_suitable):
        run.harmed.add(socket.node.host)
        return _break(run, socket, silently=silently)
    return None


def drop_to_scheduler(run):
    return reset_to_scheduler(run, silently=True)


def lose_answers(run):
    """For a while, the scheduler carries out requests whose senders never learn of it."""
    run.scheduler.lossy_until[PLUGIN_NAME] = run.world.now + (seconds := run.rng.uniform(0.5, 3))
    return f"for {seconds:.1f} s"


# Failures of the client. They cost no fit, unless several cuts add up to a long one.


def stop_client(run):
    run.client.freeze()
    run.world.call_later(seconds := run.rng.choice([1, 2 * run.timeout, 8, 65]), run.client.thaw)
    return f"for {seconds:.1f} s"


def cut_client(run):
    seconds = run.rng.choice([1, 2 * run.timeout, 8, DASK_TIMEOUT + 5])
    run.client_cut_seconds += seconds
    return _cut(run, run.client.host, "scheduler", seconds, both_ways=run.rng.random() < 0.5)


def reset_client(run, *, silently=False):
    socket = _pick_socket(run, lambda socket: isinstance(socket.node, Client))
    return _break(run, socket, silently=silently) if socket else None


def drop_client(run):
    return reset_client(run, silently=True)


ORDERLY = [join, join_broken, join_unreachable, retire, shut_down]
FAILURES = [
    *(kill, freeze, cut_between_workers, cut_one_way, cut_from_scheduler),
    *(reset_between_workers, drop_between_workers, reset_to_scheduler, drop_to_scheduler),
]
OF_CLIENT = [stop_client, cut_client, reset_client, drop_client]
FAULTS = [*ORDERLY, *FAILURES, lose_answers, *OF_CLIENT]
