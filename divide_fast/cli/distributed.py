"""The process group of a run under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from divide_fast.cli.console import is_distributed

# A rank that exits closes its connections, which the others detect immediately. The timeout covers a rank that hangs.
TIMEOUT = timedelta(minutes=10)


@contextmanager
def open_process_group(device: str) -> Iterator[str]:
    """Yield the device that this process trains on, inside the process group if there is one."""
    if not is_distributed():
        yield device
        return

    import torch
    import torch.distributed as dist

    device = select_rank_device(device, torch.cuda.device_count())
    if device != "cpu":
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl", timeout=TIMEOUT)
    try:
        yield device
    except BaseException:
        if device == "cpu":  # After a failure NCCL may wait here for a rank that has exited.
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def select_rank_device(requested: str, n_gpus: int) -> str:
    """Return this rank's device. NCCL requires one GPU per rank."""
    n_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if requested == "cpu" or (requested == "auto" and n_gpus < n_ranks):
        return "cpu"
    if requested not in ("auto", "cuda"):
        raise ValueError(f"with several ranks --device must be auto, cpu or cuda, got {requested!r}")
    if n_gpus < n_ranks:
        raise ValueError(f"--device cuda needs a GPU for each of this machine's {n_ranks} ranks; it has {n_gpus}")
    return f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
