"""Makes sure that the workers run the same source code as the client.

Two checkouts with one version number may train different models. So a version here is the number
together with a digest of the source, and is shown as "build <digest> of version <number>". The
client asks each worker for its version before it gives it any work.
"""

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
from typing import NoReturn

from dask.base import get_scheduler
from dask.task_spec import Task
from distributed import Client, get_worker

import gpugbm

_MIN_ANSWER_SECONDS = 5.0  # a task that holds the interpreter's lock delays a worker's answer
_PACKAGES = ("gpugbm", "gpugbm_kernels")
_SOURCE_SUFFIXES = ("py", "cu", "cuh")
_VERSION_FORMAT = "build {} of version {}"
_NO_VERSION = "none that can be imported ({})"
_UNKNOWN_DIGEST = "unknown"  # release 0.1.0 has none


def digest_source(*packages: Traversable) -> str:
    """A hash of the source files that does not depend on their location or line endings."""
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

# The process that is asked may have any version or none, so the question is a task made only of
# Dask and the standard library. In plain Python it would read:
#
#     name = getattr(import_module("gpugbm.dask"), "DIGEST_MODULE", "gpugbm.dask")
#     digest = getattr(import_module(name), "SOURCE_DIGEST", _UNKNOWN_DIGEST)
#     return _VERSION_FORMAT.format(digest, gpugbm.__version__)
_NAME = Task(
    None, getattr, Task(None, import_module, "gpugbm.dask"), "DIGEST_MODULE", "gpugbm.dask"
)
_DIGEST = Task(None, getattr, Task(None, import_module, _NAME), "SOURCE_DIGEST", _UNKNOWN_DIGEST)
_QUESTION = Task(
    None, _VERSION_FORMAT.format, _DIGEST, Task(None, resolve_name, "gpugbm:__version__")
)


def own_version() -> str:
    return _VERSION_FORMAT.format(SOURCE_DIGEST, gpugbm.__version__)


def explain_difference(versions: Mapping[str, str]) -> str | None:
    """An error message on these processes and their versions, or None if all have the same."""
    processes = defaultdict(list)
    for process, version in versions.items():
        processes[version].append(process)
    if len(processes) < 2:
        return None
    found = "; ".join(f"{version} on {', '.join(on)}" for version, on in processes.items())
    return (
        f"the versions of gpugbm differ: {found}. Install the same one everywhere, and restart the "
        "processes that had another"
    )


class WorkerVersions:
    """Asks each worker for its version, once. The answers arrive in the background."""

    def __init__(self, client: Client, timeout: float) -> None:
        self._client = client
        self._timeout = max(timeout, _MIN_ANSWER_SECONDS)
        self._answers: dict[str, Future[str | None]] = {}  # by address
        self._deadlines: dict[str, float] = {}

    def ask(self, addresses: Collection[str], wait_seconds: float) -> bool:
        """Ask those that have not been asked, and wait for `wait_seconds` at most.

        Returns whether each of these workers has now answered, or is past its deadline.
        """
        loop = self._client.loop.asyncio_loop  # type: ignore[union-attr]
        for address in sorted(set(addresses) - self._answers.keys()):
            self._answers[address] = asyncio.run_coroutine_threadsafe(self._ask(address), loop)
            self._deadlines[address] = monotonic() + self._timeout
        awaited = [self._answers[at] for at in addresses if monotonic() < self._deadlines[at]]
        return not wait(awaited, wait_seconds).not_done

    def await_answers(self, addresses: Collection[str]) -> None:
        while not self.ask(addresses, self._timeout):
            pass  # this ends, as each worker has a deadline for its answer

    def ask_again(self, addresses: Collection[str]) -> None:
        """As `ask`, without waiting. Those that let their deadline pass get another chance."""
        now = monotonic()
        self.forget([at for at in self.silent(addresses) if now > self._deadlines.get(at, now)])
        self.ask(addresses, 0)

    def matching(self, addresses: Collection[str]) -> list[str]:
        """Those of these workers that are known to have the client's version."""
        ours = own_version()
        return [at for at, version in self._known(addresses).items() if version == ours]

    def silent(self, addresses: Collection[str]) -> list[str]:
        """Those of these workers that have not answered."""
        return sorted(set(addresses) - self._known(addresses).keys())

    def difference(self, addresses: Collection[str]) -> str | None:
        """An error message, if any of these workers is known to have another version."""
        ours = own_version()
        others = {at: version for at, version in self._known(addresses).items() if version != ours}
        return explain_difference({"the client": ours} | others)

    def forget(self, addresses: Collection[str]) -> None:
        """Drop these workers' answers, so that they will be asked anew."""
        for address in self._answers.keys() & addresses:
            self._answers.pop(address).cancel()

    def close(self) -> None:
        self.forget(list(self._answers))

    def _known(self, addresses: Collection[str]) -> dict[str, str]:
        done = (at for at in sorted(addresses) if at in self._answers and self._answers[at].done())
        return {at: version for at in done if (version := self._answers[at].result())}

    async def _ask(self, address: str) -> str | None:
        """The worker's version, or None if it cannot be reached or has left."""
        try:
            answers = await self._client.run(operator.call, _QUESTION, workers=[address])
        except OSError:
            return None
        except Exception as error:
            return _NO_VERSION.format(error)
        return answers[address]


def check_worker_versions(scheduler: Client | None) -> None:
    """Raise if Dask's graphs would run on a cluster where a worker has another version.

    This is for predictions and scores. Their graphs can do without a worker that is silent, so such
    a one is passed over.
    """
    client = scheduler or getattr(get_scheduler(), "__self__", None)
    if not isinstance(client, Client) or client.asynchronous or client.status != "running":
        return
    with suppress(TimeoutError), closing(WorkerVersions(client, _MIN_ANSWER_SECONDS)) as versions:
        addresses = client.sync(client.nthreads, callback_timeout=_MIN_ANSWER_SECONDS)
        versions.ask(addresses, _MIN_ANSWER_SECONDS)
        if difference := versions.difference(addresses):
            raise RuntimeError(difference)


def check_scheduler_version(client: Client) -> None:
    """Raise if the scheduler has another version.

    The scheduler does not train, so its version is asked only once it has failed to load a request.
    """
    try:
        theirs = client.sync(
            client.run_on_scheduler, operator.call, _QUESTION, callback_timeout=_MIN_ANSWER_SECONDS
        )
    except ImportError as error:
        theirs = _NO_VERSION.format(error)
    except Exception:
        return  # the caller's own error says more than this one
    if difference := explain_difference({"the client": own_version(), "the scheduler": theirs}):
        raise RuntimeError(difference)


def refuse_old_client(name: str) -> NoReturn:
    """Raise that the versions differ, as a client of release 0.1.0 has asked for `name`.

    Such a client checks no versions itself. This is also the `__getattr__` of the modules that only
    it asks for, so that it is refused as soon as its request is unpickled.
    """
    if name.startswith("_"):  # Python and its tools look for such names in any module
        raise AttributeError(name)
    try:
        here = get_worker().address
    except ValueError:
        here = "the scheduler"
    versions = {"the client": f"build {_UNKNOWN_DIGEST}", here: own_version()}
    raise RuntimeError(explain_difference(versions))
