"""Differentiable errors between the rows of pairs of matrices: one autograd node on CPUs, plain PyTorch elsewhere."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from divide_fast.native import extension
from divide_fast.ops.addresses import get_address


def compute_mean_squared_errors(outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    """Return the (pair count, n) mean squared differences of the rows. The targets get no gradient."""
    if _has_kernel(outputs[0]):
        return _RowErrors.apply(False, targets, *outputs)
    pairs = zip(outputs, targets, strict=True)
    return torch.stack([F.mse_loss(x.float(), y.detach().float(), reduction="none").mean(1) for x, y in pairs])


def compute_cosine_errors(outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    """Return the (pair count, n) values of 2 - 2 cos, for matrices of one shape. The targets get no gradient."""
    if _has_kernel(outputs[0]):
        return _RowErrors.apply(True, targets, *outputs)
    x, y = torch.stack([*outputs]).float(), F.normalize(torch.stack([*targets]).detach().float(), dim=-1)
    return 2 - 2 * torch.linalg.vecdot(x, y) / torch.linalg.vector_norm(x, dim=-1).clamp_min(1e-8)


def _has_kernel(x: Tensor) -> bool:
    return bool(extension) and x.is_cpu and x.dtype is torch.float32


def _run_kernel(x: Tensor, target: Tensor, is_cosine: bool, grad_errors: Tensor | None, result: Tensor) -> Tensor:
    (row_count, feature_count), size = x.shape, x.numel()
    extension.compute_row_errors(
        row_count=row_count,
        feature_count=feature_count,
        x=get_address("outputs", x, size),
        target=get_address("targets", target, size),
        is_cosine=is_cosine,
        grad_errors=get_address("grad_errors", grad_errors, row_count),
        result=get_address("result", result, row_count if grad_errors is None else size),
        thread_count=torch.get_num_threads(),
    )
    return result


class _RowErrors(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, is_cosine: bool, targets: Sequence[Tensor], *outputs: Tensor) -> Tensor:
        ctx.is_cosine = is_cosine
        ctx.pairs = [(x.contiguous(), y.contiguous()) for x, y in zip(outputs, targets, strict=True)]
        errors = outputs[0].new_empty(len(outputs), outputs[0].shape[0])
        for (x, y), row_errors in zip(ctx.pairs, errors.unbind(), strict=True):
            _run_kernel(x, y, is_cosine, None, row_errors)
        return errors

    @staticmethod
    def backward(ctx: Any, grad_errors: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.pairs, grad_errors.contiguous().unbind(), strict=True)
        return None, None, *(_run_kernel(x, y, ctx.is_cosine, grad, torch.empty_like(x)) for (x, y), grad in pairs)
