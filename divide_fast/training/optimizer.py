"""Adam and the target network's moving average, over one flat buffer of all the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from divide_fast.models.network import Network
from divide_fast.ops.layers.adam import AdamBuffers, apply_adam


class Optimizer:
    """Keeps float32 master weights, and points the network's parameters at a working copy in `dtype`."""

    def __init__(
        self, network: Network, dtype: torch.dtype, betas: tuple[float, float], epsilon: float, momentum: float
    ) -> None:
        self.betas, self.epsilon, self.momentum = betas, epsilon, momentum
        online_parameters = list(network.online.parameters())
        seen = set(online_parameters)
        self.trainable = online_parameters + [p for p in network.parameters() if p.requires_grad and p not in seen]
        self.target_parameters = list(network.target.parameters())

        self.master, self.ema = _flatten(self.trainable), _flatten(self.target_parameters)
        self.exp_avg, self.exp_avg_sq = torch.zeros_like(self.master), torch.zeros_like(self.master)
        self.step_count, self.lr = self.master.new_zeros(()), self.master.new_zeros(())
        self.working, self.working_ema = self.master.to(dtype), self.ema.to(dtype)
        self.grad = torch.zeros_like(self.working)
        _bind_parameters(self.trainable, self.working)
        _bind_parameters(self.target_parameters, self.working_ema)
        for parameter, grad in zip(self.trainable, _split_flat(self.trainable, self.grad), strict=True):
            parameter.grad = grad

    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint needs. After writing into them, call `sync_working_copy`."""
        return {name: getattr(self, name) for name in ("master", "ema", "exp_avg", "exp_avg_sq", "step_count")}

    def sync_working_copy(self) -> None:
        self.working.copy_(self.master)
        self.working_ema.copy_(self.ema)

    def reset_moments(self) -> None:
        for moment in (self.exp_avg, self.exp_avg_sq, self.step_count):
            moment.zero_()

    def release(self) -> None:
        """Rebind the parameters to copies of the float32 master weights."""
        for parameters, flat in ((self.trainable, self.master), (self.target_parameters, self.ema)):
            for parameter, chunk in zip(parameters, _split_flat(parameters, flat), strict=True):
                parameter.grad = None
                parameter.data = chunk.clone()

    def step(self) -> None:
        """Apply and clear the gradients, at the learning rate in `lr`."""
        buffers = AdamBuffers(
            self.master, self.exp_avg, self.exp_avg_sq, self.ema, self.grad, self.working, self.working_ema
        )
        step = self.step_count.add_(1)
        apply_adam(buffers, step=step, lr=self.lr, betas=self.betas, epsilon=self.epsilon, momentum=self.momentum)


def _get_padded_size(parameter: Tensor) -> int:
    """Round up to 64 elements, so that each parameter is aligned for the matmul kernels."""
    return -(-parameter.numel() // 64) * 64


def _split_flat(parameters: Sequence[nn.Parameter], flat: Tensor) -> list[Tensor]:
    chunks = flat.split([_get_padded_size(parameter) for parameter in parameters])
    return [chunk[: p.numel()].view_as(p) for p, chunk in zip(parameters, chunks, strict=True)]


def _flatten(parameters: Sequence[nn.Parameter]) -> Tensor:
    flat = parameters[0].new_zeros(sum(map(_get_padded_size, parameters)))
    for parameter, chunk in zip(parameters, _split_flat(parameters, flat), strict=True):
        chunk.copy_(parameter.detach())
    return flat


def _bind_parameters(parameters: Sequence[nn.Parameter], flat: Tensor) -> None:
    # Through `.data`, each chunk has its own version counter: adding to one gradient does not invalidate another.
    for parameter, chunk in zip(parameters, _split_flat(parameters, flat), strict=True):
        parameter.data = chunk
