"""Whether the packages are new enough, and whether gpugbm can use a GPU."""

import platform
import re
import tomllib
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from textwrap import fill

from gpu_check.findings import Finding, failed, passed, passed_unless

_PROJECT = Path(__file__).parents[1] / "pyproject.toml"
_MINIMUM = re.compile(r"([\w-]+)(?:\[.*\])?>=([\d.]+)")
_BUILD_SUFFIX = re.compile(r"-(?:cu\d+|cuda\d+x|cpu)$")  # pip's names have one; conda's do not.
# These have no minimum version, but a bug report needs to say which is installed.
_ALSO_REPORTED = (
    "cudf",
    "dask-cudf",
    "cuda-toolkit",
    "cuda-bindings",
    "pandas",
    "torch",
    "xgboost",
)


def check_packages(quick: bool) -> Iterator[Finding]:
    project = tomllib.loads(_PROJECT.read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    required = _minimum_versions(project["dependencies"])
    minimums = required | _minimum_versions([*extras["dask"], *extras["cu13"]])
    names = {package.name: package.version for package in metadata.distributions() if package.name}
    found = {
        name: version
        for name, version in names.items()
        if _base_name(name) in (*minimums, *_ALSO_REPORTED)
    }

    problems = [f"{name} is missing" for name in required.keys() - set(map(_base_name, found))]
    problems += [
        f"{name} is {version}, and gpugbm needs {minimum} or newer"
        for name, version in sorted(found.items())
        if _release(version) < _release(minimum := minimums.get(_base_name(name), "0"))
    ]
    versions = fill(
        " ".join(f"{name}=={found[name]}" for name in sorted(found)), break_on_hyphens=False
    )
    claim = f"every version suits gpugbm\nPython {platform.python_version()}\n{versions}"
    yield passed_unless(claim, problems)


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


def _minimum_versions(requirements: Iterable[str]) -> dict[str, str]:
    matches = filter(None, map(_MINIMUM.match, requirements))
    return {_base_name(match[1]): match[2] for match in matches}


def _base_name(name: str) -> str:
    return _BUILD_SUFFIX.sub("", name.lower().replace("_", "-"))


def _release(version: str) -> list[int]:
    """The leading numbers: 26.10.00a5 gives [26, 10, 0]."""
    return list(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))
