"""Counts what GPU code does on the emulator: `with softgpu.profile() as counted: ...`.

It can be imported only under `run`. The README says what each count means.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

# The order is that in which `sg_counts` in driver.cpp writes them.
HOST = [
    "launches", "graph_launches", "syncs", "bytes_to_device", "bytes_to_host", "collectives",
    "peak_bytes",
]  # fmt: skip
KERNEL = [
    "launches", "threads", "instructions", "sectors", "global_atomics", "shared_accesses",
    "shared_wavefronts", "longest", "longest_loads", "hottest", "registers", "stack_bytes",
]  # fmt: skip


@dataclass
class Profile:
    """The host's counts, and each kernel's name with its counts."""

    host: dict[str, int] = field(default_factory=dict)
    kernels: list[tuple[str, dict[str, int]]] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [" ".join(f"{k}={v:,}" for k, v in self.host.items()), " " * 32 + "  ".join(KERNEL)]
        for name, counts in sorted(self.kernels, key=lambda row: -row[1]["instructions"]):
            lines.append(f"{name[:31]:32}" + "  ".join(f"{counts[k]:{len(k)},}" for k in KERNEL))
        return "\n".join(lines)


def short_name(mangled: str) -> str:
    """The last component of an Itanium-mangled name."""
    rest, name = re.sub(r"^_ZN?", "", mangled), mangled
    while mangled.startswith("_Z") and (length := re.match(r"\d+", rest)):
        end = length.end() + int(length.group())
        name, rest = rest[length.end() : end], rest[end:]
    return name


@contextmanager
def profile() -> Iterator[Profile]:
    """Count the work that the block queues. The result is filled in when the block ends."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.sg_counts.restype = ctypes.c_char_p
    result = Profile()
    driver.cuCtxSynchronize()
    driver.sg_profile(True)
    try:
        yield result
    finally:
        driver.cuCtxSynchronize()
        driver.sg_profile(False)
        (_, *host), *kernels = map(str.split, driver.sg_counts().decode().splitlines())
        result.host = dict(zip(HOST, map(int, host), strict=True))
        result.host["syncs"] -= 1  # the wait just above is not the block's
        result.kernels = [
            (short_name(name), dict(zip(KERNEL, map(int, row), strict=True)))
            for name, *row in kernels
        ]
