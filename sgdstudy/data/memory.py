"""Refuse an array that will not fit, before building it."""

import math
import os
from pathlib import Path

from sgdstudy.errors import InputError

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def total_memory() -> float:
    """Bytes of memory in this machine or container; infinite where the system does not say."""
    if not hasattr(os, "sysconf"):
        return math.inf
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.is_file() else ""
    return min(physical, int(limit)) if limit.isdigit() else physical


def require_memory(what: str, size: float, way_out: str) -> None:
    """Allow `size` bytes up to a quarter of memory, since preparing and training make copies."""
    limit = total_memory() / 4
    if size > limit:
        raise InputError(
            f"{what} would take {size / 1e9:,.1f} GB, and data may take a quarter of memory "
            f"({limit / 1e9:,.1f} GB). {way_out}"
        )
