"""Adam, the target network's exponential moving average (EMA) and the gradient reset, in one pass over memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from divide_fast.native import extension
from divide_fast.ops.addresses import get_address
from divide_fast.ops.layers import dispatch


class AdamBuffers(NamedTuple):
    """Flat tensors. `ema` tracks the first `len(ema)` weights.

    The last three have the compute dtype. In float32, `working` is `master` and `working_ema` is `ema`.
    """

    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    ema: Tensor
    grad: Tensor
    working: Tensor
    working_ema: Tensor


def apply_adam(
    buffers: AdamBuffers, *, step: Tensor, lr: Tensor, betas: tuple[float, float], epsilon: float, momentum: float
) -> None:
    """Apply update number `step` (from 1) in place, refresh the working copies and zero the gradients."""
    beta1, beta2 = betas
    master, exp_avg, exp_avg_sq, ema, grad, working, working_ema = buffers
    backend = dispatch.select_backend(master)
    if backend == "triton":
        from divide_fast.kernels.layers.adam import launch_adam

        launch_adam(**buffers._asdict(), step=step, lr=lr, betas=betas, epsilon=epsilon, momentum=momentum)
    elif backend == "cpu":
        size, ema_size, step_number = len(master), len(ema), step.item()
        correction = (1 - beta2**step_number) ** 0.5
        extension.apply_adam(
            size=size,
            ema_size=ema_size,
            weights=get_address("master", master, size),
            exp_avg=get_address("exp_avg", exp_avg, size),
            exp_avg_sq=get_address("exp_avg_sq", exp_avg_sq, size),
            ema=get_address("ema", ema, ema_size),
            grad=get_address("grad", grad, size),
            step_size=lr.item() * correction / (1 - beta1**step_number),
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon * correction,
            momentum=momentum,
            thread_count=torch.get_num_threads(),
        )
    else:
        float_grad = grad.float()
        exp_avg.lerp_(float_grad, 1 - beta1)
        exp_avg_sq.mul_(beta2).addcmul_(float_grad, float_grad, value=1 - beta2)
        master.addcdiv_(exp_avg * (lr / (beta1**step - 1)), (exp_avg_sq / (1 - beta2**step)).sqrt_().add_(epsilon))
        ema.lerp_(master[: len(ema)], 1 - momentum)
        grad.zero_()
        working.copy_(master)
        working_ema.copy_(ema)
