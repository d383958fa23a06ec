"""MLPs with awkward shapes, and their results on each back end."""

from copy import deepcopy
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from divide_fast.models.divide import DivideNetwork
from divide_fast.models.mlp import MLP, Application, BaseMLP, Perceptron, run_mlps
from divide_fast.ops.layers import dispatch
from divide_fast.ops.layers.stack import Workspace
from divide_fast.training.optimizer import Optimizer

MLP_KINDS = {
    "encoder": lambda generator: MLP([7, 131, 32, 64, 5], generator, dropout=0.2, normalize_output=True),
    "decoder": lambda generator: MLP([7, 33, 5], generator),
    "perceptron": lambda generator: Perceptron([7, 33, 5], generator),
}


class MlpCase(NamedTuple):
    mlp: BaseMLP
    x: Tensor
    mask: Tensor | None
    grad_output: Tensor


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def use_backend(name):
    return patch.object(dispatch, "select_backend", lambda _: name)


def make_mlp_case(kind, row_count, observed_count):
    generator = make_generator()
    mlp = MLP_KINDS[kind](generator)
    for name, tensor in mlp.state_dict().items():
        if name.endswith(("scale", "running")):
            tensor.uniform_(0.5, 2, generator=generator)
        elif name.endswith("shift"):  # away from ReLU's kink, where a batch of one row would sit
            tensor.normal_(generator=generator)
    mask = None if observed_count is None else torch.randperm(row_count, generator=generator) < observed_count
    x, grad_output = (torch.randn(row_count, width, generator=generator) for width in (7, 5))
    return MlpCase(mlp, x + 1, mask, grad_output)


def run_forward_backward(cases, backend, frozen=False, device="cpu", dtype=torch.float32):
    """Return the outputs, the gradients and the running statistics of copies of the cases' MLPs, run as one group."""
    applications = []
    for mlp, x, mask, _ in cases:
        mlp = deepcopy(mlp).to(device)
        for parameter in mlp.parameters():
            parameter.data = parameter.data.to(dtype)
            parameter.grad = torch.zeros_like(parameter)
        x = x.to(device, dtype, copy=True).requires_grad_()
        applications.append(Application(mlp, x, None if mask is None else mask.to(device)))
    workspace = Workspace(torch.device(device))
    workspace.start_step(torch.tensor(2**32 - 2, device=device))
    with use_backend(backend):
        outputs = run_mlps(applications, workspace, frozen)
    torch.autograd.backward(outputs, [case.grad_output.to(device, dtype) for case in cases])
    results = [output.detach() for output in outputs]
    for mlp, x, _ in applications:
        results += [x.grad, *(parameter.grad for parameter in mlp.parameters()), *mlp.buffers()]
    return [result.float().cpu() for result in results]


def assert_relatively_close(actual_tensors, expected_tensors, tolerance=0.03):
    """A unit at ReLU's kink can switch sides with rounding, so this compares norms and not entries."""
    for index, (actual, expected) in enumerate(zip(actual_tensors, expected_tensors, strict=True)):
        assert (actual - expected).norm() <= tolerance * expected.norm(), f"tensor {index}"


def check_optimizer_matches_adam_with_ema(device="cpu", dtype=torch.float32):
    network = DivideNetwork([3, 5], [1, 1], make_generator(), [9], latent=4, decoder=6, dropout=0, plain_decoders=False)
    reference = deepcopy(network)
    optimizer = Optimizer(network.to(device), dtype, (0.9, 0.99), 1e-6, 0.98)
    optimizer.lr.fill_(0.01)
    adam = torch.optim.Adam([p for p in reference.parameters() if p.requires_grad], 0.01, (0.9, 0.99), 1e-6)
    for step in range(4):
        for parameter, reference_parameter in zip(network.parameters(), reference.parameters(), strict=True):
            if parameter.requires_grad:
                reference_parameter.grad = (
                    torch.randn(parameter.shape, generator=make_generator(step)).to(dtype).float()
                )
                parameter.grad += reference_parameter.grad.to(device)
        optimizer.step(), adam.step()
        for target, online in zip(reference.target.parameters(), reference.online.parameters(), strict=True):
            target.lerp_(online.detach(), 0.02)
    torch.testing.assert_close(optimizer.working, optimizer.master.to(dtype))
    optimizer.release()
    torch.testing.assert_close(network.cpu().state_dict(), reference.state_dict())
