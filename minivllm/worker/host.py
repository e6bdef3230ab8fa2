"""The memory and cores that this process may use, within a container's limits too."""

from __future__ import annotations

import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroup v2, then v1: the memory limit's file, the usage's file, and memory.stat's key prefix.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_RECLAIMABLE = ("inactive_file", "active_file")


def memory_bytes(root: Path = Path("/")) -> tuple[int, int]:
    """The total and the available memory, under every limit that applies."""
    system = psutil.virtual_memory()
    total, available = system.total, system.available
    for folder in _cgroup_folders(root, "memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit, usage = _read(folder / limit_file), _read(folder / usage_file)
            if limit.isdigit() and usage.isdigit():
                stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
                used = int(usage) - sum(int(stat.get(prefix + name, 0)) for name in _RECLAIMABLE)
                total, available = min(total, int(limit)), min(available, int(limit) - used)
    address_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_limit != resource.RLIM_INFINITY:
        available = min(available, address_limit - psutil.Process().memory_info().vms)
    return total, max(0, available)


def cores(root: Path = Path("/")) -> list[list[int]]:
    """The processors in the affinity mask, by physical core. Empty where the system has no mask."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    found: dict[str | int, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        found.setdefault(_read(root / topology.format(cpu)) or cpu, []).append(cpu)
    return list(found.values())


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores in the affinity mask, within the cgroup's quota.

    Two threads on one core share its vector units, and each would slow the other's spinning.
    """
    count = len(cores(root)) or psutil.cpu_count(logical=False) or 1
    for folder in _cgroup_folders(root, "cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            count = min(count, max(1, int(quota) // int(period)))
    return count


def processor_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup and its ancestors, since any of them may hold the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            ours = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (ours, *ours.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
