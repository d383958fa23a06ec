"""Small tensor helpers that the PyTorch formulations share."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Turn autocast off: the heat kernel multiplies the rounding error of a product by 2 / sigma."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def normalize_with_inverse_norm(x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return unit rows and 1 / norm. Both are zero for zero rows and masked rows, as is their gradient."""
    if mask is not None:
        x = x.where(mask[:, None], 0)
    # Dividing by the largest entry first keeps the squares from overflowing or underflowing.
    max_abs = x.detach().abs().amax(-1, keepdim=True)
    max_abs = max_abs.where(max_abs != 0, torch.inf)
    x = x / max_abs
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(0.5)
    return x / norm, (norm * max_abs).reciprocal()


def normalize_rows(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return `x` with rows of norm 1, except zero rows and masked rows, which are 0."""
    return normalize_with_inverse_norm(x, mask)[0]


def dot_rows(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot products along the last axis, which is kept."""
    return (a * b).sum(-1, keepdim=True)


def backpropagate_normalization(grad: Tensor, unit_rows: Tensor, inverse_norm: Tensor) -> Tensor:
    """Return the gradient for raw rows, given `grad` for their unit rows."""
    return torch.addcmul(grad, dot_rows(grad, unit_rows), unit_rows, value=-1).mul_(inverse_norm)


def sum_by_label(x: Tensor, labels: Tensor) -> Tensor:
    """Return, for each row, the sum of the rows of `x` that have its label. Labels lie in [0, len(x))."""
    # Each device gets the pair of operations that is deterministic on it, in backward too.
    if x.is_cpu:
        return torch.zeros_like(x).index_add_(0, labels, x).index_select(0, labels)
    return torch.zeros_like(x).index_put_((labels,), x, accumulate=True)[labels]


def replace_nonpositive(value: float | Tensor, dtype: torch.dtype) -> float | Tensor:
    """Return NaN in place of a tensor setting that is not positive. A float has been checked."""
    return value.to(dtype).where(value > 0, torch.nan) if isinstance(value, Tensor) else value


def get_walk_weight(alpha: float | Tensor) -> float | Tensor:
    """Return 1 - alpha, or NaN for a tensor outside [0, 1]."""
    return (1 - alpha).where((alpha >= 0) & (alpha <= 1), torch.nan) if isinstance(alpha, Tensor) else 1 - alpha


def reduce_rows(losses: Tensor, mask: Tensor | None, reduction: str) -> tuple[Tensor, Tensor | int]:
    """Reduce (m, n) losses. Also return the divisor of their sum."""
    if reduction == "none":
        return losses, 1
    if reduction == "sum":
        return losses.sum(), 1
    if mask is None:
        # The C++ back end's own mean sums in float64, and a traced call must give the same bits.
        return losses.mean(dtype=torch.float64 if losses.is_cpu else None).to(losses.dtype), losses.numel()
    row_count = (mask.sum() * len(losses)).clamp_min(1)
    return losses.sum() / row_count, row_count
