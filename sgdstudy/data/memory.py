"""Refuse an array that will not fit, before building it."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sgdstudy.errors import InputError

OWN_GROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cgroup_limits() -> Iterator[int]:
    """A container or a Slurm job limits this process's group, or any group above it."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):  # Version 2 names none.
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            with suppress(OSError, ValueError):  # No such file, or "max".
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                yield int((CGROUPS / controllers / level / name).read_text())


def slurm_limit() -> float:
    """What the job asked for. Slurm gives megabytes, and 0 for the whole node."""
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    return 2**20 * (int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_cpu) or math.inf


def total_memory() -> float:
    """Bytes of memory in this machine, container or job; infinite where the system does not say."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    return min(physical, slurm_limit(), *cgroup_limits())


def require_memory(what: str, size: float, way_out: str) -> None:
    """Allow `size` bytes up to a quarter of memory, since preparing and training make copies."""
    limit = total_memory() / 4
    if size > limit:
        raise InputError(
            f"{what} would take {size / 1e9:,.1f} GB, and data may take a quarter of memory "
            f"({limit / 1e9:,.1f} GB). {way_out}"
        )
