"""Two ranks with unequal batches contrast and walk over all rows, and get one process's gradients.

This script starts its own ranks. Under torchrun, call `dist.init_process_group()` without arguments instead.
"""

import copy
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import distributed as dist
from torch import nn

from divide_fast import random_walk_loss


def run_rank(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"  # both ranks are local
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous, world_size=2, rank=rank)

    torch.manual_seed(0)
    samples = torch.randn(8, 20).repeat(32, 1)
    pairs = samples + 0.3 * torch.randn(2, *samples.shape)  # two augmentations of 256 samples
    encoder = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 16))
    single_process_encoder = copy.deepcopy(encoder)

    model = nn.parallel.DistributedDataParallel(encoder)
    query, key = model(pairs[:, :100] if rank == 0 else pairs[:, 100:])
    loss = random_walk_loss(query, key, group=dist.group.WORLD)
    loss.backward()

    if rank == 0:
        expected = random_walk_loss(*single_process_encoder(pairs))
        expected.backward()
        actual_grad, expected_grad = encoder[0].weight.grad, single_process_encoder[0].weight.grad
        print(f"loss on two ranks {loss.item():.6f}, in one process {expected.item():.6f}")
        difference = (actual_grad - expected_grad).norm() / expected_grad.norm()
        print(f"relative difference of the gradients {difference:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(run_rank, (Path(directory, "rendezvous").as_uri(),), nprocs=2)
