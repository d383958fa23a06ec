"""Adam on float32 master weights, with the moving average, the working copies and the gradient reset."""

import math

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def adam_kernel(  # type: ignore[no-untyped-def]
    master_ptr, exp_avg_ptr, exp_avg_sq_ptr, ema_ptr, grad_ptr, working_ptr, working_ema_ptr, step_ptr, lr_ptr,
    size, ema_size, beta1, beta2, log_beta1, log_beta2, epsilon, momentum,
    BLOCK: tl.constexpr,
):  # fmt: skip
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    in_bounds, has_ema = offsets < size, offsets < ema_size
    grad = tl.load(grad_ptr + offsets, in_bounds, 0).to(tl.float32)
    exp_avg = beta1 * tl.load(exp_avg_ptr + offsets, in_bounds, 0) + (1 - beta1) * grad
    exp_avg_sq = beta2 * tl.load(exp_avg_sq_ptr + offsets, in_bounds, 0) + (1 - beta2) * grad * grad
    step = tl.load(step_ptr)
    step_size = tl.load(lr_ptr) / (1 - tl.exp(step * log_beta1))
    denominator = tl.sqrt(exp_avg_sq / (1 - tl.exp(step * log_beta2))) + epsilon
    weight = tl.load(master_ptr + offsets, in_bounds, 0) - step_size * exp_avg / denominator
    ema = tl.load(ema_ptr + offsets, has_ema, 0)
    ema += (1 - momentum) * (weight - ema)
    tl.store(exp_avg_ptr + offsets, exp_avg, in_bounds)
    tl.store(exp_avg_sq_ptr + offsets, exp_avg_sq, in_bounds)
    tl.store(master_ptr + offsets, weight, in_bounds)
    tl.store(working_ptr + offsets, weight, in_bounds)
    tl.store(ema_ptr + offsets, ema, has_ema)
    tl.store(working_ema_ptr + offsets, ema, has_ema)
    tl.debug_barrier()  # this store does not depend on the load, so the compiler may give it to another thread
    tl.store(grad_ptr + offsets, tl.zeros_like(grad), in_bounds)


def launch_adam(
    *,
    master: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    ema: Tensor,
    grad: Tensor,
    working: Tensor,
    working_ema: Tensor,
    step: Tensor,
    lr: Tensor,
    betas: tuple[float, float],
    epsilon: float,
    momentum: float,
) -> None:
    adam_kernel[(triton.cdiv(len(master), BLOCK),)](
        master_ptr=master,
        exp_avg_ptr=exp_avg,
        exp_avg_sq_ptr=exp_avg_sq,
        ema_ptr=ema,
        grad_ptr=grad,
        working_ptr=working,
        working_ema_ptr=working_ema,
        step_ptr=step,
        lr_ptr=lr,
        size=len(master),
        ema_size=len(ema),
        beta1=betas[0],
        beta2=betas[1],
        log_beta1=math.log(betas[0]),
        log_beta2=math.log(betas[1]),
        epsilon=epsilon,
        momentum=float(momentum),
        BLOCK=BLOCK,
        enable_fp_fusion=True,
    )
