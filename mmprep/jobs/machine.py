"""How many cores and how much memory this process may use, in a container or a batch job too."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group around this process that sets them."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                innermost = Path(path.lstrip("/"))
                for group in (innermost, *innermost.parents):
                    with suppress(OSError, ValueError):  # "max" is no limit.
                        files = (_GROUPS / controller / group / name for name in names)
                        yield [int(word) for file in files for word in file.read_text().split()]


def cores() -> int:
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    limits = [affinity or 1, *(math.ceil(quota / span) for quota, span in quotas if quota > 0)]
    # Unless it is set up to bind tasks, Slurm says what it granted only here.
    granted = os.environ.get("SLURM_CPUS_PER_TASK", "")
    return min([*limits, int(granted)] if granted.isdecimal() and int(granted) else limits)


def booted() -> float:
    """When this machine started, as `time.time` counts."""
    return time.time() - time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def memory_bytes() -> int:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(n for (n,) in limits)])
