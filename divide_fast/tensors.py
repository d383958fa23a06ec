"""Conversion between stored arrays and tensors, and the row and view scaling that every stage shares."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from divide_fast.data import Array
from divide_fast.ops.rows import concatenate_scaled
from divide_fast.ops.rows import multiply_by_scalar as multiply_by_scalar
from divide_fast.ops.rows import normalize_rows as normalize_rows

CPU = torch.device("cpu")
BLOCK_VALUES = 1 << 18
MIN_BLOCK_LENGTH = 32


def to_tensor(array: Array, device: torch.device) -> Tensor:
    """Return `array` on `device`. On the CPU the tensor shares the memory of a writable array."""
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    return tensor if device == CPU else tensor.to(device)


def to_array(tensor: Tensor) -> Array:
    return tensor.contiguous().numpy(force=tensor.requires_grad or not tensor.is_cpu)


def contains_nan(tensor: Tensor) -> bool:
    """Return whether a tensor without infinities has a NaN."""
    return math.isnan(tensor.numpy().sum() if tensor.is_cpu else tensor.sum())


def find_row_maxima(x: Tensor) -> tuple[Array, Array]:
    """Return each row's maximum and its index. On the CPU, NumPy finds them faster than torch."""
    if x.is_cpu:
        values = x.numpy()
        indices = values.argmax(1)
        return values[np.arange(len(values)), indices], indices
    maxima = x.max(1)
    return to_array(maxima.values), to_array(maxima.indices)


def sort_rows(x: Tensor) -> Tensor:
    """Return `x` with each row sorted, in row-major order. On the CPU, NumPy sorts many times faster than torch."""
    x = x.contiguous()
    return torch.from_numpy(np.sort(x.numpy(), 1)) if x.is_cpu else x.sort(1).values


def apply_view_weights(features: Sequence[Tensor], weights: Array) -> list[Tensor]:
    """Multiply each view by its entry of `weights`, normalized to unit length."""
    return [x * scale for x, scale in zip(features, _normalize_weights(weights), strict=True)]


def concatenate_weighted(features: Sequence[Tensor], weights: Array) -> Tensor:
    """Concatenate the columns of the weighted views."""
    return concatenate_scaled(features, _normalize_weights(weights))


def _normalize_weights(weights: Array) -> list[float]:
    values = weights.tolist()
    norm = math.hypot(*values)
    return [value / norm for value in values]


def split_for_cache(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Split a CPU matrix along `dim` into blocks whose temporaries stay in cache. On other devices it stays whole."""
    if not x.is_cpu:
        return (x,)
    return x.split(max(MIN_BLOCK_LENGTH, BLOCK_VALUES // max(1, x.shape[1 - dim])), dim)
