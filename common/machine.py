"""The cores and memory that this job may use."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_LIST = Path("/proc/self/cgroup")


def cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of its ancestors, in version 1 or 2: any may hold a limit."""
    for line in CGROUP_LIST.read_text().splitlines() if CGROUP_LIST.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / folder for folder in (inner, *inner.parents))


def words(folder: Path, *names: str) -> list[str]:
    """The words of whichever of these files exist."""
    return [word for name in names if (folder / name).exists() for word in (folder / name).read_text().split()]


def usable_cores() -> int:
    """The least of the CPU affinity, any cgroup quota, and OMP_NUM_THREADS."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in cgroups("cpu"):
        quota = words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            limits.append(int(quota[0]) // int(quota[1]))
    if os.environ.get("OMP_NUM_THREADS", "").isdigit():
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(1, min(limits))


def free_memory() -> int:
    """Bytes that this process can still take, within the machine, its container and `ulimit -v`."""
    limits = [psutil.virtual_memory().available]
    for folder in cgroups("memory"):
        limit = words(folder, "memory.max", "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            stat = words(folder, "memory.stat")  # cached files give way when memory is needed, so they do not count
            used = next((int(stat[stat.index(key) + 1]) for key in ("anon", "total_rss") if key in stat), 0)
            limits.append(int(limit[0]) - used)
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space - psutil.Process().memory_info().vms)
    return max(0, min(limits))
