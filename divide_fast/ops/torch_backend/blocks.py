"""Blocks of rows that bound the memory of an n x n matrix, and an exponential that avoids denormal numbers."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

MAX_CACHED_ENTRIES = 2**25  # the largest matrix that is kept instead of recomputed
_CPU_BLOCK_ENTRIES = 2**21
_GPU_BLOCK_ENTRIES = 2**26


def iterate_row_blocks(start: int, stop: int, column_count: int, device: torch.device) -> Iterator[slice]:
    entry_count = _CPU_BLOCK_ENTRIES if device.type == "cpu" else _GPU_BLOCK_ENTRIES
    block_size = max(16, entry_count // column_count)
    return (slice(first, min(first + block_size, stop)) for first in range(start, stop, block_size))


def get_excluded_logit(dtype: torch.dtype) -> float:
    """Return a logit that has no weight in a softmax. Unlike -inf, its differences are not NaN."""
    return torch.finfo(dtype).min / 4


def get_min_log_weight(dtype: torch.dtype) -> float:
    """Return the logarithm of a weight whose square is just above the slow denormal numbers."""
    return 0.49 * math.log(torch.finfo(dtype).tiny)


def exp_clamped_(x: Tensor) -> Tensor:
    """Exponentiate in place, with exponents clamped between `get_min_log_weight` and 0."""
    return x.clamp_(get_min_log_weight(x.dtype), 0).exp_()
