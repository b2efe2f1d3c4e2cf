"""Limits on a process's memory. The cgroups are files in a temporary folder, as Linux has them."""

import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from gpugbm import GBMClassifier, GBMRegressor
from gpugbm_kernels.cpu import CpuDevice, host_memory
from gpugbm_kernels.cpu.host_memory import free_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's limits")

MB = 10**6
HOST = 64_000 * MB


class Cgroups:
    """One hierarchy, mounted at `folder`. Sizes are in MB."""

    def __init__(self, version, tmp_path):
        self.version, self.process = version, tmp_path
        self.folder = tmp_path / "mount point"
        self.limit_name = {1: "memory.limit_in_bytes", 2: "memory.max"}[version]

    def join(self, group, outermost="/"):
        folder = str(self.folder).replace(" ", r"\040")
        mounts = ["21 1 8:1 / /caf\xe9 rw shared:1 - ext4  rw"]
        if self.version == 1:  # beside other controllers, and a v2 hierarchy that has none
            groups = [f"4:blkio,memory:{group}", "1:cpu:/elsewhere", "0::/elsewhere"]
            mounts += [
                f"37 36 0:33 / {self.process}/cpu rw - cgroup cgroup rw,cpu",
                f"40 36 0:36 {outermost} {folder} ro master:9 - cgroup cgroup rw,blkio,memory",
                f"46 36 0:42 / {self.process}/unified rw - cgroup2 cgroup2 rw",
            ]
        else:
            groups = [f"0::{group}"]
            mounts += [f"30 21 0:26 {outermost} {folder} rw - cgroup2 cgroup2 rw,nsdelegate"]
        for name, lines in (("cgroup", groups), ("mountinfo", mounts)):
            (self.process / name).write_text("\n".join(lines) + "\n", encoding="latin-1")

    def add(self, group, limit=None, anonymous=0, active=0, inactive=0, shared=0, **others):
        """Returns the path of the group's limit."""
        cache = active + inactive + shared
        if self.version == 1:
            files = {self.limit_name: 9223372036854771712, "memory.usage_in_bytes": 0}
            stat = {"total_cache": cache, "total_shmem": shared, "inactive_file": 0}
            stat |= {"total_active_file": active, "total_inactive_file": inactive}
        else:
            files = {self.limit_name: "max", "memory.current": 0, "memory.high": "max"}
            stat = {"file": cache, "shmem": shared, "active_file": active}
            stat |= {"inactive_file": inactive}
        files[list(files)[1]] = (anonymous + cache) * MB
        if limit is not None:
            files[self.limit_name] = limit * MB
        files["memory.stat"] = "\n".join(f"{key} {n * MB}" for key, n in (stat | others).items())
        (self.folder / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (self.folder / group / name).write_text(f"{content}\n")
        return str(self.folder / group / self.limit_name)


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def cgroups(request, tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))
    return Cgroups(request.param, tmp_path)


@pytest.mark.parametrize(
    ("group", "outermost", "folder"),
    [("/", "/", ""), ("/docker/a", "/docker/a", ""), ("/slurm/job:7", "/", "slurm/job:7")],
    ids=["a namespace of its own", "a mount of its own", "the host's mount"],
)
def test_a_groups_limit_counts(cgroups, group, outermost, folder):
    cgroups.join(group, outermost)
    limit = cgroups.add(folder, 1000, anonymous=300)
    assert free_memory() == (700 * MB, limit)


def test_page_cache_is_free_but_shared_memory_is_not(cgroups):
    cgroups.join("/")
    cgroups.add("", 1000, anonymous=100, active=300, inactive=400, shared=200)
    assert free_memory().n_bytes == 700 * MB


@pytest.mark.parametrize("own_limit", [None, 1000])
def test_the_group_that_has_least_left_decides(cgroups, own_limit):
    cgroups.join("/pods/pod/box")
    cgroups.add("pods/pod/box", own_limit, anonymous=100)
    cgroups.add("pods/pod", anonymous=100)
    cgroups.add("pods/other", 3000, anonymous=3000)
    crowded = cgroups.add("pods", 4000, anonymous=3500)
    assert free_memory() == (500 * MB, crowded)


def test_a_group_past_its_limit_has_nothing_left(cgroups):
    cgroups.join("/")
    cgroups.add("", 1000, anonymous=1001)
    assert free_memory().n_bytes == 0


@pytest.mark.parametrize("cgroups", [1], indirect=True)
def test_v1_tells_of_a_limit_outside_the_container(cgroups):
    cgroups.join("/task/box", "/task/box")
    cgroups.add("", anonymous=100, hierarchical_memory_limit=500)
    assert free_memory() == (400 * MB, f"a cgroup around {cgroups.folder}")


@pytest.mark.parametrize("cgroups", [2], indirect=True)
def test_v2_also_throttles_and_reclaims_the_kernels_caches(cgroups):
    cgroups.join("/uncounted")
    cgroups.add("", 1000, anonymous=300, slab_reclaimable=50)
    (cgroups.folder / "memory.high").write_text(f"{800 * MB}\n")
    assert free_memory() == (550 * MB, str(cgroups.folder / "memory.high"))


def test_without_a_limit_that_applies_the_host_decides(cgroups):
    assert free_memory() == (HOST, None)  # There is no /proc.
    cgroups.join("/")
    assert free_memory() == (HOST, None)
    for limit in (None, 100_000):
        cgroups.add("", limit, anonymous=100)
        assert free_memory() == (HOST, None)
    cgroups.add("", 1)
    for group, outermost in (("/ours", "/theirs"), ("/../ours", "/")):
        cgroups.join(group, outermost)
        assert free_memory() == (HOST, None)
    cgroups.join("/")
    (cgroups.folder / cgroups.limit_name).write_text("")
    assert free_memory() == (HOST, None)


def test_a_fit_is_refused_by_its_container_unless_page_cache_fills_that(cgroups):
    X = np.random.default_rng(0).normal(size=(100_000, 2))
    model = GBMRegressor(n_estimators=1, device="cpu")
    cgroups.join("/")
    limit = cgroups.add("", 1000, anonymous=998)
    with pytest.raises(MemoryError, match="2 MB are free") as caught:
        model.fit(X, X[:, 0])
    assert limit in str(caught.value)
    cgroups.add("", 1000, anonymous=500, inactive=498)
    assert model.fit(X, X[:, 0]).booster_.n_rounds == 1


@contextmanager
def ulimit(flag, spare):
    """Limits this process to `spare` MB more than it has now."""
    import resource

    mapped = psutil.Process().memory_info()
    kind, used = {
        "-v": (resource.RLIMIT_AS, mapped.vms),
        "-d": (resource.RLIMIT_DATA, mapped.data),
    }[flag]
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (used + spare * MB, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_a_fit_is_refused_under_ulimit_before_it_allocates(flag):
    X = np.random.default_rng(0).normal(size=(100_000, 2))
    labels = np.arange(len(X)) % 1000  # 1.6 GB of scores and gradients
    model = GBMClassifier(n_estimators=1, device="cpu", n_jobs=1)
    with ulimit(flag, 1000):
        assert 900 * MB < free_memory().n_bytes < 1100 * MB
        with pytest.raises(MemoryError, match=rf"needs at least 1,6\d\d MB.*ulimit {flag}"):
            model.fit(X, labels)


@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_under_ulimit_a_device_has_only_threads_that_can_start(flag):
    assert CpuDevice(200).n_threads == 200
    with ulimit(flag, 500), CpuDevice(200) as device:
        together = threading.Barrier(device.n_threads, timeout=60)
        assert len(device.map(lambda _: together.wait(), range(device.n_threads))) > 1
        assert free_memory().n_bytes > 350 * MB
