"""Shorter spin waits in torch's OpenMP threads while other processes compete for the cores.

A waiting thread spins for milliseconds, so beside a busy process it spends its time slice waiting for a partner that
is not running. libgomp reads its spin count once, at load, but documents that it spins only 100 times while it has more
threads than CPUs. An extra, idle team therefore shortens the waits. Unlike a lower thread count, it changes no result.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def shorten_spin_waits_under_contention() -> Iterator[None]:
    """Watch for contention during the block, and shorten the waits while it lasts."""
    library = ctypes.CDLL(torch._C.__file__) if sys.platform == "linux" and torch.get_num_threads() > 1 else None
    schedstat_path = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    if library is None or not hasattr(library, "GOMP_parallel") or not schedstat_path.exists():
        yield
        return
    team_size = max(2, len(os.sched_getaffinity(0)) - torch.get_num_threads() + 2)
    finished = threading.Event()

    def wait_until_contention_is(expected: bool, poll_seconds: float, min_fraction: float) -> bool:
        """Return False if the block ends first. `min_fraction` of the time without a core counts as contention."""
        delay = read_run_queue_seconds(schedstat_path)
        while not finished.wait(poll_seconds):
            previous_delay, delay = delay, read_run_queue_seconds(schedstat_path)
            if (delay - previous_delay >= min_fraction * poll_seconds) == expected:
                return True
        return False

    def hold_idle_team() -> None:
        # The region's body does nothing. Its threads then sleep until this thread exits.
        library.GOMP_parallel(library.omp_get_thread_num, None, team_size, 0)
        wait_until_contention_is(False, poll_seconds=0.3, min_fraction=0.1)

    def watch() -> None:
        while wait_until_contention_is(True, poll_seconds=0.08, min_fraction=0.3):
            holder = threading.Thread(target=hold_idle_team, daemon=True)
            holder.start()
            holder.join()

    watcher = threading.Thread(target=watch, name="divide-fast-contention", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()


def read_run_queue_seconds(schedstat_path: Path) -> float:
    """Return how long a thread has been runnable without a core."""
    return int(schedstat_path.read_text().split()[1]) * 1e-9
