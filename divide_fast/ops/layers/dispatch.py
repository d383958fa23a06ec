"""The choice of back end for MLPs and Adam."""

import warnings
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from divide_fast.native import extension
from divide_fast.ops.dispatch import resolve_backend
from divide_fast.ops.layers import cpu, reference
from divide_fast.ops.layers.stack import LayerStack, MlpCall, Workspace


def select_backend(tensor: Tensor) -> str:
    if tensor.is_cpu and extension:
        return "cpu"
    return _resolve_gpu_backend(tensor.device) if tensor.is_cuda else "torch"


@cache
def _resolve_gpu_backend(device: torch.device) -> str:
    """Return "triton" if the kernels of the loss, the layers and Adam pass their checks on `device`, else "torch"."""
    if resolve_backend(device) != "triton":
        return "torch"
    from divide_fast.ops.layers.self_check import check_kernels

    if reason := check_kernels(device, torch.bfloat16):
        message = f'divide_fast is using its slower "torch" back end in place of "triton" for layers and Adam: {reason}'
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return "torch"
    return "triton"


def run_training(calls: Sequence[MlpCall], workspace: Workspace) -> Sequence[Tensor]:
    """Return each call's output. The calls must not share an MLP, since they may run concurrently."""
    backend = select_backend(calls[0].x) if calls else "torch"
    if backend == "cpu":
        return cpu.run_training(calls, workspace)
    if backend == "triton":
        from divide_fast.ops.layers import gpu

        return gpu.run_training(calls, workspace)
    return [reference.run_training(call, workspace) for call in calls]


def run_inference(stack: LayerStack, x: Tensor, mask: Tensor | None) -> Tensor:
    """Apply the MLP with its running statistics and without dropout. Rows that `mask` excludes are zero."""
    return (cpu if x.is_cpu and select_backend(x) == "cpu" else reference).run_inference(stack, x, mask)
