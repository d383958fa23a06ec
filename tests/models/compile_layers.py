"""Compile the Triton kernels of a training step for NVIDIA and AMD GPUs, with no GPU, and check for spills."""

from types import SimpleNamespace

import torch

from divide_fast.models.divide import DivideNetwork
from divide_fast.models.mlp import Application, run_mlps
from divide_fast.ops.layers.stack import Workspace
from divide_fast.training.optimizer import Optimizer
from tests.helpers.layer_cases import use_backend
from tests.helpers.triton_compile import compile_call, count_spills

META = torch.device("meta")


def run_step():
    network = DivideNetwork([32], [1], torch.Generator(), [256], 64, decoder=128, dropout=0.2, plain_decoders=False)
    optimizer = Optimizer(network.to(META), torch.bfloat16, (0.9, 0.99), 1e-8, 0.98)
    x = torch.empty(256, 32, dtype=torch.bfloat16, device=META)
    with use_backend("triton"):
        for mask in (None, x[:, 0].bool()):
            run_mlps([Application(network.online[0], x, mask)], Workspace(META))[0].sum().backward()
        optimizer.step()


if __name__ == "__main__":
    for architecture in (90, "gfx942"):
        kernels = compile_call(architecture, SimpleNamespace(run=run_step)).values()
        spills = [(kernel.name, count_spills(kernel)) for kernel in kernels]
        print(architecture, spills)
        assert len(spills) == 3
        assert not any(count for _, count in spills)
