"""How much more memory this process can take: what the host has, unless a limit leaves less.

Containers, Slurm and systemd set their limits with Linux's control groups (cgroups). A process that
passes one is killed without a message, however much memory the host has free.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_PROCESS = Path("/proc/self")
_UNLIMITED = 1 << 62  # For no limit, cgroup v1 gives a number just under 2**63, and v2 gives "max".
# What a thread maps: its stack, and the heap that glibc reserves for it, which is not yet data.
_THREAD_BYTES = {"ulimit -v": (8 + 64) << 20, "ulimit -d": 8 << 20}
_THREADS_SHARE = 0.25  # the most that threads may take of what a ulimit leaves


class FreeMemory(NamedTuple):
    n_bytes: int
    limit: str | None  # the limit that leaves no more, for a message; None if the host has no more


class _CgroupFiles(NamedTuple):
    """What one version of cgroups calls a group's figures. Each includes the groups within it."""

    limits: tuple[str, ...]
    usage: str
    # The lines of memory.stat for usage that the kernel reclaims before it kills anything. These
    # leave out files in shared memory, which the totals "cache" and "file" include.
    reclaimable: tuple[str, ...]


# By the type of their file system. Past memory.high, a process is slowed almost to a halt.
_CGROUP_FILES = {
    "cgroup": _CgroupFiles(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _CgroupFiles(
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
}


def free_memory() -> FreeMemory:
    """The least that the host or any limit leaves. Swap does not count."""
    found: list[tuple[int, str | None]] = [(psutil.virtual_memory().available, None)]
    if sys.platform == "linux":
        found += _under_ulimits()
        for folder, files, is_own in _find_cgroups():
            # A group has the files only if its memory is counted. A sandbox may hide or empty them.
            with suppress(OSError, ValueError):
                found += _under_cgroup(folder, files, is_own)
    n_bytes, limit = min(found, key=lambda free: free[0])
    return FreeMemory(max(0, n_bytes), limit)


def cap_threads(n_threads: int) -> int:
    """As many of these as a ulimit has room for. Others would fail to start, or crowd out data."""
    if sys.platform == "linux":
        for n_bytes, limit in _under_ulimits():
            n_helpers = int(_THREADS_SHARE * max(0, n_bytes)) // _THREAD_BYTES[limit]
            n_threads = min(n_threads, 1 + n_helpers)
    return n_threads


def _under_ulimits() -> Iterator[tuple[int, str]]:
    """These limit what is mapped, whether or not it has been touched."""
    import resource  # Windows has no such module.

    for name, kind, usage in (
        ("ulimit -v", resource.RLIMIT_AS, "vms"),
        ("ulimit -d", resource.RLIMIT_DATA, "data"),
    ):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield limit - getattr(psutil.Process().memory_info(), usage), name


def _under_cgroup(folder: Path, files: _CgroupFiles, is_own: bool) -> Iterator[tuple[int, str]]:
    texts = {str(folder / name): (folder / name).read_text().strip() for name in files.limits}
    limits = {path: int(text) for path, text in texts.items() if text != "max"}
    if not is_own and min(limits.values(), default=_UNLIMITED) >= _UNLIMITED:
        return  # Near the top, memory.stat is slow to read, as it sums all the groups below.
    lines = map(str.split, (folder / "memory.stat").read_text().splitlines())
    stat = {name: int(value) for name, value in lines}
    used = int((folder / files.usage).read_text())
    used -= sum(stat.get(name, 0) for name in files.reclaimable)
    # Only v1 tells a container the limits of the groups around it, which it cannot see.
    limits[f"a cgroup around {folder}"] = stat.get("hierarchical_memory_limit", _UNLIMITED)
    for name, limit in limits.items():
        yield limit - used, name


def _find_cgroups() -> Iterator[tuple[Path, _CgroupFiles, bool]]:
    """The folders of this process's own group (True), and of the groups around it (False)."""
    try:
        memberships, mounts = _read_lines("cgroup"), _read_lines("mountinfo")
    except OSError:
        return
    # A line is "4:memory:/docker/abc" under v1, and "0::/docker/abc" under v2.
    groups = {
        "cgroup" if controllers else "cgroup2": Path(group)
        for _, controllers, group in (line.split(":", 2) for line in memberships)
        if not controllers or "memory" in controllers.split(",")
    }
    for line in mounts:
        # As in "40 36 0:36 /docker/abc /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory". The
        # first path is the outermost group that the mount shows, and the second is its folder.
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind not in groups or (kind == "cgroup" and "memory" not in options):
            continue
        outermost, folder = _unescape(fields[3]), _unescape(fields[4])
        if groups[kind].is_relative_to(outermost) and ".." not in groups[kind].parts:
            own = groups[kind].relative_to(outermost)
            for group in (own, *own.parents):
                yield folder / group, _CGROUP_FILES[kind], group == own


def _read_lines(name: str) -> list[str]:
    return [os.fsdecode(line) for line in (_PROCESS / name).read_bytes().split(b"\n") if line]


def _unescape(field: str) -> Path:
    """In mountinfo, a space or a backslash in a path is written as an octal escape."""
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))
