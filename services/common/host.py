"""What this process may use of the machine, inside a container too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


def available_memory(cgroups: Path = CGROUPS) -> int:
    left = (max(0, limit - used) for limit, used in _memory_limits(cgroups))
    return min([int(psutil.virtual_memory().available), *left])


def total_memory(cgroups: Path = CGROUPS) -> int:
    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in _memory_limits(cgroups))])


def memory_limit(cgroups: Path = CGROUPS) -> int | None:
    """The cgroup's memory limit, if that is less than the machine has."""
    return limit if (limit := total_memory(cgroups)) < psutil.virtual_memory().total else None


def _memory_limits(cgroups: Path) -> Iterator[tuple[int, int]]:
    """Each limit, with how much of it is in use."""
    for folder in _own_cgroups(cgroups):
        for limit_file, stat_file, key in (
            ("memory.max", "memory.stat", "anon"),
            ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
        ):
            limit, stat = _words(folder / limit_file), _words(folder / stat_file)
            if limit and limit[0].isdecimal():
                # Cached files count against the limit too, but the kernel drops them on demand.
                yield int(limit[0]), int(stat[stat.index(key) + 1]) if key in stat else 0


def usable_cores(cgroups: Path = CGROUPS) -> int:
    """Physical cores, within the affinity mask and the CPU quota: threads that spin must not share one."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for folder in _own_cgroups(cgroups):
        quota = _words(folder / "cpu.max") or [
            *_words(folder / "cpu/cpu.cfs_quota_us"),
            *_words(folder / "cpu/cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdecimal():
            cores = min(cores, math.floor(int(quota[0]) / int(quota[1])))
    return max(1, cores)


def _own_cgroups(root: Path) -> Iterator[Path]:
    """The root, which is a container's own group, and each group from there down to this process."""
    yield root
    for word in _words(Path("/proc/self/cgroup")):
        if word.startswith("0::/"):
            own = Path(word.removeprefix("0::/"))
            yield from (root / folder for folder in (own, *own.parents) if folder.name)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
