"""Checks that an allocation fits in memory before it is attempted."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from divide_fast.io.errors import TooLargeError

if sys.platform != "win32":
    import resource

PROC_DIRECTORY = Path("/proc")
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


def get_available_memory() -> float:
    """Return the bytes that this process can still allocate, or infinity if the system does not report it."""
    if sys.platform == "win32":
        return float("inf")
    free_bytes = 1024 * _sum_counters(PROC_DIRECTORY / "meminfo", "MemAvailable|SwapFree")
    limits = [free_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_get_cgroup_headroom()]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(limit - 1024 * _sum_counters(PROC_DIRECTORY / "self/status", "VmSize"))
    return max(0, min(limits))


def configure_arrow() -> int:
    """Return the thread count. Under an address-space limit, also keep Arrow from reserving space it does not use."""
    if sys.platform != "linux" or (limits := resource.getrlimit(resource.RLIMIT_AS))[0] == resource.RLIM_INFINITY:
        return pa.cpu_count()
    # mimalloc's first allocation reserves 1 GiB if it can, and some kernels use it whatever the pool is set to.
    used_bytes = 1024 * _sum_counters(PROC_DIRECTORY / "self/status", "VmSize")
    resource.setrlimit(resource.RLIMIT_AS, (min(limits[0], used_bytes + (200 << 20)), limits[1]))
    pa.allocate_buffer(1)
    resource.setrlimit(resource.RLIMIT_AS, limits)
    pa.set_memory_pool(pa.system_memory_pool())
    return 1


def _get_cgroup_headroom() -> Iterator[int]:
    """Yield the unused memory of this process's cgroup and of each ancestor. The page cache is reclaimable."""
    v1_root = CGROUP_DIRECTORY / "memory"
    for root, controller, limit_file, usage_file, cache_counters in (
        (CGROUP_DIRECTORY, "", "memory.max", "memory.current", "(?:in)?active_file"),
        (v1_root, "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
    ):
        with suppress(OSError):
            for path in re.findall(rf"(?m)^\d+:{controller}:/(.*)", (PROC_DIRECTORY / "self/cgroup").read_text()):
                for directory in (root / ancestor for ancestor in (Path(path), *Path(path).parents)):
                    with suppress(OSError, ValueError):
                        limit, usage = (int((directory / name).read_text()) for name in (limit_file, usage_file))
                        yield limit - usage + _sum_counters(directory / "memory.stat", cache_counters)


def _sum_counters(path: Path, name_pattern: str) -> int:
    with suppress(OSError):
        return sum(map(int, re.findall(rf"(?m)^(?:{name_pattern}):?\s+(\d+)", path.read_text())))
    return 0


def check_memory(byte_count: float, subject: str, advice: str) -> None:
    if byte_count >= 1 << 20 and byte_count > (available := get_available_memory()):
        sizes = [f"{n / 1e9:,.1f} GB" if n >= 1e9 else f"{n / 1e6:,.0f} MB" for n in (byte_count, available)]
        raise TooLargeError(f"{subject} needs about {sizes[0]} of memory, but only {sizes[1]} is available. {advice}")


def compute_stored_bytes(node: Any) -> int:
    """Return the uncompressed size of an HDF5 or Zarr array, or of all the arrays in a group."""
    if hasattr(node, "keys"):
        return sum(compute_stored_bytes(node[key]) for key in node)
    return int(getattr(node, "nbytes", 0))
