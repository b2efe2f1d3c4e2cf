"""Whether the packages are new enough, and whether gpugbm can use a GPU."""

import platform
import re
import tomllib
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from textwrap import fill

from gpu_check.findings import Finding, failed, passed, verdict

_PROJECT = Path(__file__).parents[1] / "pyproject.toml"
_FLOOR = re.compile(r"([\w-]+)(?:\[.*\])?>=([\d.]+)")
_BUILD = re.compile(r"-(?:cu\d+|cuda\d+x|cpu)$")  # pip's names have one, and conda's do not
# They have no floor, but a bug report needs their versions.
_NOTED = ("cudf", "dask-cudf", "cuda-toolkit", "cuda-bindings", "pandas", "torch", "xgboost")


def check_packages(quick: bool) -> Iterator[Finding]:
    project = tomllib.loads(_PROJECT.read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    required = _floors(project["dependencies"])
    floors = required | _floors([*extras["dask"], *extras["cu13"]])
    names = {package.name: package.version for package in metadata.distributions() if package.name}
    found = {name: version for name, version in names.items() if _plain(name) in (*floors, *_NOTED)}

    problems = [f"{name} is missing" for name in required.keys() - set(map(_plain, found))]
    problems += [
        f"{name} is {version}, and gpugbm needs {floor} or newer"
        for name, version in sorted(found.items())
        if _release(version) < _release(floor := floors.get(_plain(name), "0"))
    ]
    versions = fill(
        " ".join(f"{name}=={found[name]}" for name in sorted(found)), break_on_hyphens=False
    )
    claim = f"every version suits gpugbm\nPython {platform.python_version()}\n{versions}"
    yield verdict(claim, problems)


def check_gpu(quick: bool) -> Iterator[Finding]:
    from bench import machine
    from gpugbm.backend import find_gpu_problem

    if problem := find_gpu_problem():
        yield failed(problem.reason)
        return
    import cupy

    found, gpu = machine.describe("cuda"), cupy.cuda.Device()
    major, minor = divmod(found["gpu"]["driver"] // 10, 100)
    yield passed(
        f"{found['gpu']['name']}, sm_{gpu.compute_capability}, "
        f"{found['gpu']['memory_bytes'] / 2**30:.0f} GiB, driver for CUDA {major}.{minor}, "
        f"{cupy.cuda.runtime.getDeviceCount()} visible\n"
        f"{found['cpu']}, {found['cores']} cores, {found['system']}\n"
        f"gpugbm {found['versions']['gpugbm']}, commit {found['commit'] or 'unknown'}"
    )


def _floors(requirements: Iterable[str]) -> dict[str, str]:
    matches = filter(None, map(_FLOOR.match, requirements))
    return {_plain(match[1]): match[2] for match in matches}


def _plain(name: str) -> str:
    return _BUILD.sub("", name.lower().replace("_", "-"))


def _release(version: str) -> list[int]:
    """The leading numbers: 26.10.00a5 gives [26, 10, 0]."""
    return list(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))
