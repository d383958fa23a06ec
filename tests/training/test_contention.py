"""The idle OpenMP team that shortens spin waits exists only during contention."""

import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from divide_fast.training import contention

pytestmark = pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's schedstat")
TIMEOUT_SECONDS = 10


def list_threads():
    return set(Path("/proc/self/task").iterdir())


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_the_idle_team_exists_only_during_contention(monkeypatch):
    load = SimpleNamespace(delay_per_poll=0, delay=0, poll_count=0)

    def read_run_queue_seconds(_):
        load.poll_count += 1
        load.delay += load.delay_per_poll
        return load.delay

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(contention, "read_run_queue_seconds", read_run_queue_seconds)
    before = list_threads()
    with pytest.raises(KeyboardInterrupt), contention.shorten_spin_waits_under_contention():
        wait_until(lambda: load.poll_count > 3)
        assert len(list_threads() - before) == 1
        load.delay_per_poll = 1
        wait_until(lambda: len(list_threads() - before) > 2)
        load.delay_per_poll = 0
        wait_until(lambda: len(list_threads() - before) == 1)
        load.delay_per_poll = 1
        wait_until(lambda: len(list_threads() - before) > 2)
        raise KeyboardInterrupt
    wait_until(lambda: not list_threads() - before)
