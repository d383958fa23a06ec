"""Row-wise operations without gradients, each in one pass over memory on CPUs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from divide_fast.native import extension

MAX_SCALED_VALUE = 1e6
_CPU = torch.device("cpu")


def is_kernel_input(x: Tensor) -> bool:
    return bool(extension) and x.is_cpu and x.dtype is torch.float32 and x.is_contiguous() and not x.requires_grad


def normalize_rows(x: Tensor, norm_epsilon: float = 0.0, scale: float = 1.0) -> Tensor:
    """Multiply each row by `scale` / sqrt(squared norm + `norm_epsilon`). Zero rows stay zero."""
    norm_epsilon += 1e-30
    if not is_kernel_input(x):
        return x * (x * x).sum(1, keepdim=True).add(norm_epsilon).rsqrt().mul(scale)
    (row_count, feature_count), output = x.shape, torch.empty_like(x)
    extension.normalize_rows(
        row_count=row_count,
        feature_count=feature_count,
        source=x.data_ptr(),
        target=output.data_ptr(),
        epsilon=norm_epsilon,
        scale=scale,
        thread_count=torch.get_num_threads(),
    )
    return output


def multiply_by_scalar(x: Tensor, scale: float) -> Tensor:
    """Return `x * scale`. torch first converts a Python number to a tensor, which costs more than a small product."""
    if not is_kernel_input(x):
        return x * scale
    output = torch.empty_like(x)
    feature_count = max(x.shape[-1], 1) if x.ndim else 1
    extension.concatenate_scaled(
        row_count=x.numel() // feature_count,
        blocks=[(x.data_ptr(), feature_count, scale)],
        target=output.data_ptr(),
        thread_count=torch.get_num_threads(),
    )
    return output


def concatenate_scaled(blocks: Sequence[Tensor], scales: Sequence[float]) -> Tensor:
    """Concatenate the columns of the matrices in `blocks`, each multiplied by its entry of `scales`."""
    row_counts, feature_counts = zip(*[x.shape for x in blocks], strict=True)
    if len(set(row_counts)) > 1 or not all(map(is_kernel_input, blocks)):
        column_scales = torch.from_numpy(np.array(scales, np.float32).repeat(feature_counts))
        return torch.cat([*blocks], 1).mul_(column_scales.to(blocks[0].device))
    output = blocks[0].new_empty(row_counts[0], sum(feature_counts))
    extension.concatenate_scaled(
        row_count=row_counts[0],
        blocks=[*zip(map(Tensor.data_ptr, blocks), feature_counts, scales, strict=True)],
        target=output.data_ptr(),
        thread_count=torch.get_num_threads(),
    )
    return output


def can_scale_columns(x: Any, device: torch.device) -> bool:
    is_supported = isinstance(x, np.ndarray) and x.dtype.char in "fd" and x.dtype.isnative and x.flags.aligned
    return is_supported and bool(extension) and device == _CPU


def scale_columns(
    x: NDArray[Any], low: NDArray[Any], high: NDArray[Any], apply_sqrt: bool, center: NDArray[Any], scale: NDArray[Any]
) -> Tensor:
    """Clamp the columns, take square roots if `apply_sqrt`, subtract `center` and multiply by `scale`.

    The arithmetic is in float64, and the result in float32, clamped to MAX_SCALED_VALUE. Requires `can_scale_columns`.
    """
    output = torch.empty(x.shape, dtype=torch.float32, device=_CPU)
    extension.scale_columns(
        source=np.ascontiguousarray(x),
        low=low,
        high=high,
        center=center,
        scale=scale,
        apply_sqrt=apply_sqrt,
        max_abs=MAX_SCALED_VALUE,
        target=output.data_ptr(),
        thread_count=torch.get_num_threads(),
    )
    return output
