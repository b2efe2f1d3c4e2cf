"""Names the hardware and the versions behind a result."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import joblib

import gpugbm

_PACKAGES = (
    "numpy",
    "numba",
    "xgboost",
    "lightgbm",
    "catboost",
    "dask",
    "distributed",
    "cupy",
    "daal",
)


def describe(device: str) -> dict[str, Any]:
    installed = {package.name: package for package in metadata.distributions() if package.name}
    versions = {
        name: installed[name].version
        for name in sorted(installed)
        if name.partition("-")[0] in _PACKAGES
    }
    return {
        "cpu": _cpu_name(),
        "cores": joblib.cpu_count(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "gpu": _describe_gpu() if device == "cuda" else None,
        "system": f"{platform.system()} {platform.machine()}",
        "commit": _commit(),
        "versions": {"python": platform.python_version(), "gpugbm": gpugbm.__version__} | versions,
    }


def summarise(machine: dict[str, Any]) -> str:
    host = f"{machine['cpu']}, {machine['cores']} cores, {machine['memory_bytes'] / 2**30:.0f} GiB"
    return f"{machine['gpu']['name']}; {host}" if machine["gpu"] else host


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _describe_gpu() -> dict[str, Any]:
    import cupy

    properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)
    return {
        "name": properties["name"].decode(),
        "memory_bytes": properties["totalGlobalMem"],
        "driver": cupy.cuda.runtime.driverGetVersion(),
    }


def _commit() -> str | None:
    command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short", "HEAD"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
