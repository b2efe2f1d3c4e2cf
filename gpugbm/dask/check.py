"""Finds out whether a cluster is fit to train on, before a fit does."""

import platform
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from time import perf_counter

import numpy as np
import psutil
from distributed import Client

import gpugbm
from gpugbm.checks import check_number
from gpugbm.dask.builds import SOURCE_DIGEST
from gpugbm.dask.courier import Courier
from gpugbm.dask.gpus import identify_gpu, rmm_allocator
from gpugbm.dask.rank import Blocks, choose_device
from gpugbm.dask.recovery import WorkersLost
from gpugbm.dask.session import Session, borrow_client
from gpugbm.dask.transport import connect

_PACKAGES = ("numpy", "numba", "dask", "distributed")
_GPU_PACKAGES = ("cupy-cuda12x", "cupy-cuda13x", "numba-cuda", "dask-cuda", "nccl4py")
_NCCL_WHEELS = ("nvidia-nccl-cu12", "nvidia-nccl-cu13")
_TRIAL_CELLS = 1 << 17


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

    def __str__(self) -> str:
        lines = []
        for worker in self.workers:
            versions = ", ".join(f"{name} {version}" for name, version in worker.versions.items())
            lines.append(
                f"{worker.address}  {worker.device}, {worker.free_bytes / 1e9:.1f} GB free"
            )
            lines.append(f"    {versions}")
        problems = [f"problem: {problem}" for problem in self.problems] or ["no problems found"]
        return "\n".join([*lines, f"trial allreduce: {self.trial}", *problems])

    def __repr__(self) -> str:
        return f"<ClusterCheck: {len(self.workers)} workers, {len(self.problems)} problems>"


def check_cluster(client: Client | None = None, *, timeout: float = 30.0) -> ClusterCheck:
    """Print each worker's device, free memory and versions, and try an allreduce between them.

    Like a fit, this waits for the fits that are running or queued.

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
    with borrow_client(client) as client, Session(client, timeout, evicts=False) as session:
        workers, problems = _describe_workers(session)
        trial, trial_problems = _try_allreduce(session, [worker.address for worker in workers])
    problems += [*_compare(workers), *trial_problems]
    found = ClusterCheck(tuple(workers), trial, tuple(dict.fromkeys(problems)))
    print(found)
    return found


def _describe_workers(session: Session) -> tuple[list[WorkerCheck], list[str]]:
    """Those that have the client's build. Any other might not understand the question."""
    survey, builds = session.survey(()), session.builds
    pulses, running = survey.workers, survey.running
    while not builds.ask(running, session.timeout):
        pass  # each worker has a deadline
    addresses = builds.matching(running)
    problems = [f"{at} is {pulses[at].status}" for at in pulses if at not in running]
    problems += [f"{at} did not answer the scheduler" for at in builds.silent(running)]
    if difference := builds.difference(running):
        problems.append(difference)
    while addresses:
        try:
            return list(session.run(dict.fromkeys(addresses, _describe)).values()), problems
        except WorkersLost as lost:
            for loss in lost.losses:
                addresses.remove(loss.worker)
                problems.append(f"{loss.worker} did not answer: {loss.cause}")
    return [], [*problems, "there is no worker to train on"]


def _try_allreduce(session: Session, addresses: list[str]) -> tuple[str, list[str]]:
    if len(addresses) < 2:
        return "not needed, with fewer than two workers", []
    try:
        transport, seconds, warning = session.run(dict.fromkeys(addresses, _trial))[addresses[0]]
    except Exception as error:
        return "failed", [f"the trial allreduce failed: {error}"]
    outcome = f"{_TRIAL_CELLS * 8 / 1e6:.0f} MB by {transport} in {seconds * 1e3:.1f} ms"
    return outcome, [warning] if warning else []


def _compare(workers: list[WorkerCheck]) -> list[str]:
    problems = [warning for worker in workers for warning in worker.warnings]
    holders: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for holder, versions in [("the client", _versions())] + [
        (w.address, w.versions) for w in workers
    ]:
        for name, version in versions.items():
            holders[name][version].append(holder)
    for name, by_version in holders.items():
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


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "gpugbm": gpugbm.__version__}
    versions["gpugbm build"] = SOURCE_DIGEST
    for name in _PACKAGES + _GPU_PACKAGES + _NCCL_WHEELS:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _describe(courier: Courier, blocks: Blocks) -> WorkerCheck:
    worker = courier.worker
    device, warnings = choose_device(worker, "auto", None)
    if device.kind == "cuda":
        gpu, free = identify_gpu(), device.xp.cuda.runtime.memGetInfo()[0]
    else:
        gpu, free = None, psutil.virtual_memory().available
        if limit := worker.memory_manager.memory_limit:
            free = min(free, limit - worker.monitor.get_process_memory())
    return WorkerCheck(worker.address, device.name, gpu, free, _versions(), warnings)


def _trial(courier: Courier, blocks: Blocks) -> tuple[str, float, str | None]:
    device, _ = choose_device(courier.worker, "auto", None)
    with rmm_allocator(), device, connect(courier, device, may_fall_back=True) as joined:
        collective, warning = joined
        for _ in range(2):  # the first one compiles, and waits for the last rank
            cells = device.xp.full(_TRIAL_CELLS, collective.rank + 1, np.int64)
            start = perf_counter()
            collective.allreduce(cells)
            seconds = perf_counter() - start
        if (cells != collective.size * (collective.size + 1) // 2).any():
            raise RuntimeError(f"the sum by {collective.transport} was wrong")
    return collective.transport, seconds, warning
