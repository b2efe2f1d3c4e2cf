"""Tells builds of gpugbm apart, as two builds of one version may train different models."""

import asyncio
import hashlib
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from importlib import import_module, resources
from importlib.resources.abc import Traversable
from pkgutil import resolve_name
from time import monotonic

from dask.base import get_scheduler
from dask.task_spec import Task
from distributed import Client

import gpugbm

_LEAST_ANSWER_SECONDS = 5.0  # a task that holds the interpreter's lock delays a worker's answer
_PACKAGES = ("gpugbm", "gpugbm_kernels")
_SOURCE_SUFFIXES = ("py", "cu", "cuh")
_WORDING = "build {} of version {}"
_UNNAMED = "unknown"  # the first release has no digest


def digest_source(*packages: Traversable) -> str:
    """The same wherever the source is installed, and whatever its line endings."""
    digest = hashlib.sha256()
    for package in packages:
        for path, source in _read_sources(package, package.name):
            digest.update(path.encode() + hashlib.sha256(source.replace(b"\r\n", b"\n")).digest())
    return digest.hexdigest()[:12]


def _read_sources(folder: Traversable, path: str) -> Iterator[tuple[str, bytes]]:
    for entry in sorted(folder.iterdir(), key=lambda each: each.name):
        stem, _, suffix = entry.name.partition(".")
        if not stem.isidentifier():  # such as an editor's backup
            continue
        if not suffix and entry.is_dir():
            yield from _read_sources(entry, f"{path}/{stem}")
        elif suffix in _SOURCE_SUFFIXES:
            yield f"{path}/{entry.name}", entry.read_bytes()


# Taken at import, since a process keeps running its old code after an upgrade on disk.
SOURCE_DIGEST = digest_source(*map(resources.files, _PACKAGES))

# A worker may have any build or none, so the question uses only Dask and the standard library. It
# looks in a module that every build's ranks import: one that was loaded before an upgrade says so.
_QUESTION = Task(
    None,
    _WORDING.format,
    Task(None, getattr, Task(None, import_module, "gpugbm.dask.letters"), "BUILD", _UNNAMED),
    Task(None, resolve_name, "gpugbm:__version__"),
)


def name_build() -> str:
    """This process's own."""
    return _WORDING.format(SOURCE_DIGEST, gpugbm.__version__)


def explain_difference(builds: Mapping[str, str]) -> str | None:
    """A sentence on the processes that have these builds, unless all have the same."""
    holders = defaultdict(list)
    for holder, build in builds.items():
        holders[build].append(holder)
    if len(holders) < 2:
        return None
    found = "; ".join(f"{build} on {', '.join(on)}" for build, on in holders.items())
    return (
        f"the versions of gpugbm differ: {found}. Install the same one everywhere, and restart the "
        "processes that had another"
    )


class WorkerBuilds:
    """Asks each worker for its build, once. The answers come in the background."""

    def __init__(self, client: Client, timeout: float) -> None:
        self._client = client
        self._timeout = max(timeout, _LEAST_ANSWER_SECONDS)
        self._answers: dict[str, Future[str | None]] = {}  # by address
        self._deadlines: dict[str, float] = {}

    def ask(self, addresses: Collection[str], seconds: float) -> bool:
        """Wait that long at most. Whether all these workers have answered, or had their time."""
        loop = self._client.loop.asyncio_loop  # type: ignore[union-attr]
        for address in set(addresses) - self._answers.keys():
            self._answers[address] = asyncio.run_coroutine_threadsafe(self._ask(address), loop)
            self._deadlines[address] = monotonic() + self._timeout
        awaited = [self._answers[at] for at in addresses if monotonic() < self._deadlines[at]]
        return not wait(awaited, seconds).not_done

    def matching(self, addresses: Collection[str]) -> list[str]:
        """Those that are known to have the client's build."""
        ours = name_build()
        return [at for at, build in self._known(addresses).items() if build == ours]

    def silent(self, addresses: Collection[str]) -> list[str]:
        return sorted(set(addresses) - self._known(addresses).keys())

    def difference(self, addresses: Collection[str]) -> str | None:
        ours = name_build()
        others = {at: build for at, build in self._known(addresses).items() if build != ours}
        return explain_difference({"the client": ours} | others)

    def forget(self, addresses: Collection[str]) -> None:
        """These workers have left, and others may take their addresses."""
        for address in self._answers.keys() & addresses:
            self._answers.pop(address).cancel()

    def close(self) -> None:
        self.forget(list(self._answers))

    def _known(self, addresses: Collection[str]) -> dict[str, str]:
        done = (at for at in sorted(addresses) if at in self._answers and self._answers[at].done())
        return {at: build for at in done if (build := self._answers[at].result())}

    async def _ask(self, address: str) -> str | None:
        """None if the worker cannot be reached, or has left."""
        try:
            answers = await self._client.run(operator.call, _QUESTION, workers=[address])
        except OSError:
            return None
        except Exception as error:
            return f"none that can be imported ({error})"
        return answers[address]


def check_builds(scheduler: Client | None) -> None:
    """Raise if graphs would run on a cluster where a worker has another build.

    A graph can do without a worker that is silent, so such a one is passed over.
    """
    client = scheduler or getattr(get_scheduler(), "__self__", None)
    if not isinstance(client, Client) or client.asynchronous or client.status != "running":
        return
    with suppress(TimeoutError), closing(WorkerBuilds(client, _LEAST_ANSWER_SECONDS)) as builds:
        addresses = client.sync(client.nthreads, callback_timeout=_LEAST_ANSWER_SECONDS)
        builds.ask(addresses, _LEAST_ANSWER_SECONDS)
        if difference := builds.difference(addresses):
            raise RuntimeError(difference)
