"""The first-use check of the Triton kernels for layers and Adam, against PyTorch in float32 on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from divide_fast.kernels.layers.adam import launch_adam
from divide_fast.ops.kernel_check import find_kernel_fault
from divide_fast.ops.layers import gpu, reference
from divide_fast.ops.layers.adam import AdamBuffers, apply_adam
from divide_fast.ops.layers.stack import LayerStack, LayerTensors, MlpCall, Workspace

_CPU = torch.device("cpu")
_TOLERANCE = 2e-2  # a few roundings to bf16
_ROW_COUNT, _IN_FEATURES = 300, 16
_WIDTHS = (48, 21, 1)  # Triton compiles one kernel for multiples of 16, one for 1, and one for other widths
_WEIGHT_COUNT, _EMA_COUNT = 2560, 1280


def check_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return what went wrong when the kernels ran in `dtype` on `device`, if anything."""

    def compute_actual() -> dict[str, Tensor]:
        results = _run_layers(lambda call, workspace: gpu.run_training([call], workspace)[0], device, dtype)
        return results | _run_adam(
            lambda buffers, **options: launch_adam(**buffers._asdict(), **options), device, dtype
        )

    expected = _run_layers(reference.run_training, _CPU, torch.float32) | _run_adam(apply_adam, _CPU, torch.float32)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return find_kernel_fault(compute_actual, expected, _TOLERANCE)


def _draw_integers(generator: torch.Generator, device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    """Return integers in [-3, 3]. Their products are exact in bf16, so no unit changes its side of ReLU's kink."""
    return torch.randint(-3, 4, shape, generator=generator, device=_CPU).to(device, dtype)


@torch.enable_grad()
def _run_layers(
    run_training: Callable[[MlpCall, Workspace], Tensor], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Return the outputs and gradients of single layers: with every option and a mask, and with a bias alone."""
    draw = partial(_draw_integers, torch.Generator(_CPU).manual_seed(0), device, dtype)
    workspace = Workspace(device)
    results: dict[str, Tensor] = {}
    for width, is_normalized in (*((width, True) for width in _WIDTHS), (_WIDTHS[0], False)):
        x, weight, scale, shift = draw(_ROW_COUNT, _IN_FEATURES), draw(width, _IN_FEATURES), draw(width), draw(width)
        scale, shift = scale + 4, shift + 0.5
        leaves = {"input": x, "weight": weight, "shift": shift} | ({"scale": scale} if is_normalized else {})
        for leaf in leaves.values():
            leaf.requires_grad_().grad = torch.zeros_like(leaf)
        running = draw(2, width).float() if is_normalized else None
        layer = LayerTensors(weight, leaves.get("scale"), shift, running, is_normalized, 0.2 * is_normalized)
        mask = draw(_ROW_COUNT) > -2 if is_normalized else None
        output = run_training(MlpCall(LayerStack([layer]), x, mask, frozen=False), workspace)
        output.backward(draw(_ROW_COUNT, width))
        tensors: dict[str, Any] = {f"{name} gradient": leaf.grad for name, leaf in leaves.items()}
        tensors |= {"output": output.detach()} | ({} if running is None else {"running statistics": running})
        label = f"{'normalized' if is_normalized else 'linear'} layer of width {width}"
        results |= {f"{name} in a {label}": tensor for name, tensor in tensors.items()}
    return results


def _run_adam(apply: Callable[..., None], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the buffers after one update. Its settings make the change as large as the values."""
    draw = partial(_draw_integers, torch.Generator(_CPU).manual_seed(0), device, torch.float32)
    master, exp_avg, exp_avg_sq, grad = (draw(_WEIGHT_COUNT) for _ in range(4))
    ema = draw(_EMA_COUNT)
    buffers = AdamBuffers(master, exp_avg, exp_avg_sq.abs(), ema, grad.to(dtype), master.to(dtype), ema.to(dtype))
    step, lr = master.new_full((), 2), master.new_full((), 1.5)
    apply(buffers, step=step, lr=lr, betas=(0.5, 0.75), epsilon=0.25, momentum=0.6)
    return {f"Adam buffer {name}": tensor for name, tensor in buffers._asdict().items()}
