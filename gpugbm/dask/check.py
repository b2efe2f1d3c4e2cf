"""`check_cluster`, which finds a cluster's problems before a fit runs into them.

It starts ranks as a fit does: first to have each worker describe itself, and then for an allreduce.
"""

import platform
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from time import perf_counter

import numpy as np
from distributed import Client

import gpugbm
from gpugbm.checks import check_number
from gpugbm.cluster.gpus import identify_gpu, rmm_allocator
from gpugbm.cluster.recovery import WorkersLeft, repeat_after_losses
from gpugbm.dask.attempt import run_ranks
from gpugbm.dask.channel import Channel
from gpugbm.dask.connections import open_collective
from gpugbm.dask.supervisor import Supervisor, borrow_client
from gpugbm.dask.versions import SOURCE_DIGEST
from gpugbm.dask.worker import Blocks, choose_device
from gpugbm_kernels.cpu.host_memory import free_memory

_PACKAGES = ("numpy", "numba", "dask", "distributed")
_GPU_PACKAGES = ("cupy-cuda12x", "cupy-cuda13x", "numba-cuda", "dask-cuda", "nccl4py")
_NCCL_WHEELS = ("nvidia-nccl-cu12", "nvidia-nccl-cu13")
_TRIAL_SIZE = 1 << 17


@dataclass(frozen=True)
class WorkerCheck:
    address: str
    device: str
    gpu: str | None  # its UUID
    free_bytes: int  # of that device
    versions: dict[str, str]
    warnings: list[str]


@dataclass(frozen=True, repr=False)
class ClusterCheck:
    """What `check_cluster` found."""

    workers: tuple[WorkerCheck, ...]
    trial: str
    problems: tuple[str, ...]
    _fits: tuple[str, ...] = ()  # what each fit that runs or waits is doing

    def __str__(self) -> str:
        lines = []
        for worker in self.workers:
            versions = ", ".join(f"{name} {version}" for name, version in worker.versions.items())
            lines.append(
                f"{worker.address}  {worker.device}, {worker.free_bytes / 1e9:.1f} GB free"
            )
            lines.append(f"    {versions}")
        problems = [f"problem: {problem}" for problem in self.problems] or ["no problems found"]
        lines += self._fits
        return "\n".join([*lines, f"trial allreduce: {self.trial}", *problems])

    def __repr__(self) -> str:
        return f"<ClusterCheck: {len(self.workers)} workers, {len(self.problems)} problems>"


def check_cluster(client: Client | None = None, *, timeout: float = 30.0) -> ClusterCheck:
    """Print each worker's device, free memory and versions, and try an allreduce between them.

    It does not wait for fits, and lists what they are doing. Beside a fit, the trial stays off the
    GPUs.

    Parameters
    ----------
    client : distributed.Client, optional
        The default is the current client.
    timeout : float, default=30.0
        The seconds for which a worker may be silent, and the trial may make no progress.

    Returns
    -------
    object
        What was printed. Its `problems` are sentences on silent workers, versions or builds that
        differ, shared GPUs and a failed trial; there are none if all is well.
    """
    timeout = check_number("timeout", timeout, positive=True)
    with borrow_client(client) as client:
        supervisor = Supervisor(client, timeout, exclusive=False, wait_timeout=timeout)
        with supervisor:
            workers, problems = _describe_workers(supervisor)
            addresses = [worker.address for worker in workers]
            trial, trial_problems = _try_allreduce(supervisor, addresses)
    fits = tuple(f"fit {key[:8]}: {activity}" for key, activity in supervisor.ahead.items())
    problems += [*_compare(workers), *trial_problems]
    found = ClusterCheck(tuple(workers), trial, tuple(dict.fromkeys(problems)), fits)
    print(found)
    return found


def _describe_workers(supervisor: Supervisor) -> tuple[list[WorkerCheck], list[str]]:
    """Describe the workers that have the client's version, and list the problems with the others.

    A worker with another version might not understand the question.
    """
    look = partial(supervisor.check_workers, ())
    snapshot, versions = repeat_after_losses(look, "resume", supervisor.events), supervisor.versions
    statuses, running = snapshot.workers, snapshot.running
    versions.await_answers(running)
    addresses = versions.matching(running)
    problems = [f"{at} is {statuses[at].state}" for at in statuses if at not in running]
    problems += [f"{at} did not answer the scheduler" for at in versions.silent(running)]
    if difference := versions.difference(running):
        problems.append(difference)
    while addresses:
        try:
            described = run_ranks(supervisor, dict.fromkeys(addresses, _describe))
            return list(described.values()), problems
        except WorkersLeft as left:
            causes = {loss.worker: loss.cause for loss in left.losses}
        except TimeoutError:
            if not (busy := supervisor.members.snapshot.busy):
                raise
            causes = dict.fromkeys(sorted(busy), "all of its threads run other tasks")
        addresses = [address for address in addresses if address not in causes]
        problems += [f"{address} did not answer: {cause}" for address, cause in causes.items()]
    return [], [*problems, "there is no worker to train on"]


def _try_allreduce(supervisor: Supervisor, addresses: list[str]) -> tuple[str, list[str]]:
    """Return a line on how the trial went, and its problems."""
    if len(addresses) < 2:
        return "not needed, with fewer than two workers", []
    # Two NCCL communicators that work on one GPU at once can block each other.
    trial = partial(_trial, "cpu" if supervisor.ahead else "auto")
    try:
        results = run_ranks(supervisor, dict.fromkeys(addresses, trial))
    except Exception as error:
        return "failed", [f"the trial allreduce failed: {error}"]
    transport, seconds, warning = results[addresses[0]]
    outcome = f"{_TRIAL_SIZE * 8 / 1e6:.0f} MB by {transport} in {seconds * 1e3:.1f} ms"
    return outcome, [warning] if warning else []


def _compare(workers: list[WorkerCheck]) -> list[str]:
    """The workers' warnings, the packages whose versions differ, and what rules out NCCL."""
    problems = [warning for worker in workers for warning in worker.warnings]
    processes: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    by_process = {"the client": _package_versions()} | {w.address: w.versions for w in workers}
    for process, versions in by_process.items():
        for name, version in versions.items():
            processes[name][version].append(process)
    for name, by_version in processes.items():
        if len(by_version) > 1:
            found = "; ".join(f"{version} on {', '.join(on)}" for version, on in by_version.items())
            problems.append(f"the versions of {name} differ: {found}")

    users = defaultdict(list)
    for worker in workers:
        users[worker.gpu].append(worker.address)
    without = users.pop(None, [])
    problems += [
        f"{', '.join(addresses)} share a GPU, so NCCL cannot be used"
        for addresses in users.values()
        if len(addresses) > 1
    ]
    if users and without:
        problems.append(f"no GPU is usable on {', '.join(without)}, so NCCL cannot be used")
    return problems


def _package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "gpugbm": gpugbm.__version__}
    versions["gpugbm build"] = SOURCE_DIGEST
    for name in _PACKAGES + _GPU_PACKAGES + _NCCL_WHEELS:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _describe(channel: Channel, blocks: Blocks) -> WorkerCheck:
    worker = channel.worker
    device, warnings = choose_device(worker, "auto", None)
    if device.kind == "cuda":
        gpu, free = identify_gpu(), device.xp.cuda.runtime.memGetInfo()[0]
    else:
        gpu, free = None, free_memory().n_bytes
        if limit := worker.memory_manager.memory_limit:
            free = min(free, limit - worker.monitor.get_process_memory())
    return WorkerCheck(worker.address, device.name, gpu, free, _package_versions(), warnings)


def _trial(device_request: str, channel: Channel, blocks: Blocks) -> tuple[str, float, str | None]:
    """One rank of the trial. Returns its transport, its seconds and any warning of a fallback."""
    device, _ = choose_device(channel.worker, device_request, None)
    with rmm_allocator(), device, open_collective(channel, device, may_fall_back=True) as opened:
        collective, warning = opened
        for _ in range(2):  # the first one compiles, and waits for the last rank
            values = device.xp.full(_TRIAL_SIZE, collective.rank + 1, np.int64)
            start = perf_counter()
            collective.allreduce(values)
            seconds = perf_counter() - start
        if (values != collective.size * (collective.size + 1) // 2).any():
            raise RuntimeError(f"the sum by {collective.transport} was wrong")
    return collective.transport, seconds, warning
