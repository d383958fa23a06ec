"""The command as real processes: several ranks on loopback, signals and a kill."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from divide_fast.cli import main
from divide_fast.cli.distributed import select_rank_device

LOOPBACK_ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
TIMEOUT_SECONDS = 180


@pytest.fixture
def command(tmp_path):
    rng, labels_true = np.random.default_rng(0), np.arange(200) % 4
    view0, view1 = (rng.normal(size=(200, 4)) + 8 * np.eye(4)[labels_true] for _ in range(2))
    view1[::7] = np.nan
    np.savez(tmp_path / "data.npz", view0=view0, view1=view1, y=labels_true)
    return ["cluster", str(tmp_path / "data.npz"), "-k", "4", "--device", "cpu", "-o", str(tmp_path / "out")]


@pytest.fixture
def start_process():
    """Start Python processes, and terminate them at teardown."""
    processes = []

    def start_process(*args, **env):
        process = subprocess.Popen(
            [sys.executable, *args],
            env=os.environ | LOOPBACK_ENV | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Background jobs ignore it.
        )
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        with process:
            process.terminate()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_torchrun_trains_one_model_and_only_rank_0_prints(start_process, command, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    process = start_process(
        *launcher, "--master-port", find_free_port(), "-m", "divide_fast", *command, "--max-steps", "30"
    )
    out, err = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, err
    assert out.count("Read ") == out.count("report.html") == 1
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert summary["settings"]["distributed"]
    assert summary["acc"] == 1


@pytest.mark.parametrize("killed_rank", [0, 1])
def test_when_a_rank_is_killed_the_other_exits_with_an_error(start_process, command, tmp_path, killed_rank):
    # No torchrun here: it would terminate the other rank itself.
    group_env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    ranks = [start_process("-m", "divide_fast", *command, "--preset", "paper", RANK=rank, **group_env) for rank in "01"]
    assert ranks[0].stdout.readline()
    time.sleep(2)
    ranks[killed_rank].kill()
    _, err = ranks[1 - killed_rank].communicate(timeout=TIMEOUT_SECONDS)
    assert ranks[1 - killed_rank].returncode == 1
    assert "divide-fast: error:" in err
    assert "Traceback" not in err
    assert not (tmp_path / "out").exists()


def test_ctrl_c_exits_cleanly(start_process, command, tmp_path):
    process = start_process("-m", "divide_fast", *command, "--preset", "paper")
    assert process.stdout.readline()
    time.sleep(2)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, err) == (130, "divide-fast: interrupted\n")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("requested", "n_gpus", "expected"),
    [("auto", 0, "cpu"), ("auto", 1, "cpu"), ("auto", 2, "cuda:1"), ("cuda", 4, "cuda:1"), ("cpu", 2, "cpu")],
)
def test_each_rank_gets_its_own_gpu(monkeypatch, requested, n_gpus, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert select_rank_device(requested, n_gpus) == expected


@pytest.mark.parametrize(("requested", "n_gpus"), [("cuda", 1), ("cuda:0", 2)])
def test_ranks_never_share_a_gpu(monkeypatch, requested, n_gpus):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="--device"):
        select_rank_device(requested, n_gpus)


def test_predict_runs_only_on_rank_0(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["predict", "model.safetensors", "a.csv", "-o", str(tmp_path / "out")]) == 0
    assert capsys.readouterr() == ("", "")
    assert not (tmp_path / "out").exists()
