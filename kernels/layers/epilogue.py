"""Batch normalization, the affine map, ReLU and dropout of one layer's product, and their gradient.

A program owns BLOCK_N columns and loops over all rows, so sums need no atomics. The layer's options are run-time
flags, and an absent tensor is replaced by another of its dtype, so that Triton specializes on the width alone.
Outputs up to `cutoff` are zeroed: it is 0 for ReLU, and -inf without an activation.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_M, BLOCK_N, WARP_COUNT = 256, 16, 8
_UNSPECIALIZED = ("mask_ptr", "row_count", "has_mask", "has_scale", "normalize")


@triton.jit
def hash_uint32(x):  # type: ignore[no-untyped-def]
    """The same function as in csrc/layers/batch_norm.h and divide_fast/ops/layers/reference.py."""
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x7FEB352D
    return (x ^ (x >> 15)) * 0x2C1B3C6D


@triton.jit
def locate_tile(mask_ptr, has_mask, start, row_count, columns, feature_count, BLOCK_M: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return a tile's rows, element offsets, in-bounds mask, and in-bounds mask of observed rows."""
    rows = start + tl.arange(0, BLOCK_M)
    is_observed = (rows < row_count) & (tl.load(mask_ptr + rows, rows < row_count * has_mask, 1) != 0)
    in_columns = (columns < feature_count)[None, :]
    offsets = rows[:, None] * feature_count + columns[None, :]
    return rows, offsets, (rows < row_count)[:, None] & in_columns, is_observed[:, None] & in_columns


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "has_shift", "seed_offset", "threshold"])
def epilogue_forward_kernel(  # type: ignore[no-untyped-def]
    x_ptr, output_ptr, mask_ptr, scale_ptr, shift_ptr, running_ptr, statistics_ptr, seed_ptr,
    row_count, feature_count, has_mask, has_scale, has_shift, normalize, cutoff, seed_offset, threshold,
    dropout_scale, momentum, epsilon,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    in_columns = columns < feature_count
    count = tl.zeros([BLOCK_N], tl.float32)
    mean = tl.zeros([BLOCK_N], tl.float32)
    squares = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, row_count * normalize, BLOCK_M):
        _, offsets, _in_bounds, is_observed = locate_tile(
            mask_ptr, has_mask, start, row_count, columns, feature_count, BLOCK_M
        )
        x = tl.load(x_ptr + offsets, is_observed, 0).to(tl.float32)
        # Chan's formula merges the tile's mean and centered sum of squares.
        tile_count = tl.sum(is_observed.to(tl.float32), 0)
        tile_mean = tl.sum(x, 0) / tl.maximum(tile_count, 1)
        centered = tl.where(is_observed, x - tile_mean[None, :], 0)
        fraction = tile_count / tl.maximum(count + tile_count, 1)
        squares += tl.sum(centered * centered, 0) + (tile_mean - mean) * (tile_mean - mean) * count * fraction
        mean += (tile_mean - mean) * fraction
        count += tile_count
    inverse_std = tl.rsqrt(squares / tl.maximum(count, 1) + epsilon)
    tl.store(statistics_ptr + columns, mean, in_columns)
    tl.store(statistics_ptr + feature_count + columns, inverse_std, in_columns)

    update = in_columns & (count > 1)
    running_mean = tl.load(running_ptr + columns, update, 0)
    running_variance = tl.load(running_ptr + feature_count + columns, update, 0)
    running_variance += momentum * (squares / tl.maximum(count - 1, 1) - running_variance)
    tl.debug_barrier()  # several threads read each entry that one of them overwrites
    tl.store(running_ptr + columns, running_mean + momentum * (mean - running_mean), update)
    tl.store(running_ptr + feature_count + columns, running_variance, update)

    gain = inverse_std * tl.load(scale_ptr + columns, columns < feature_count * has_scale, 1.0).to(tl.float32)
    shift = tl.load(shift_ptr + columns, columns < feature_count * has_shift, 0).to(tl.float32)
    seed = hash_uint32(tl.load(seed_ptr) + seed_offset)
    for start in range(0, row_count, BLOCK_M):
        rows, offsets, in_bounds, is_observed = locate_tile(
            mask_ptr, has_mask, start, row_count, columns, feature_count, BLOCK_M
        )
        x = tl.load(x_ptr + offsets, is_observed, 0).to(tl.float32)
        output = ((x - mean[None, :]) * gain[None, :] + shift[None, :]) * dropout_scale
        bits = hash_uint32(hash_uint32(seed + rows.to(tl.uint32))[:, None] + columns.to(tl.uint32)[None, :])
        is_zeroed = ((bits >> 8).to(tl.int32) < threshold) | (output <= cutoff)
        tl.store(output_ptr + offsets, tl.where(is_zeroed, 0, tl.where(is_observed, output, 0)), in_bounds)


@triton.jit
def load_gradient_tile(grad_ptr, x_ptr, output_ptr, offsets, is_observed, mean, inverse_std, cutoff):  # type: ignore[no-untyped-def]
    """Return the gradient of the active units, and the normalized input."""
    output = tl.load(output_ptr + offsets, is_observed, 0).to(tl.float32)
    grad = tl.load(grad_ptr + offsets, is_observed, 0).to(tl.float32)
    x = tl.load(x_ptr + offsets, is_observed, 0).to(tl.float32)
    return tl.where(output > cutoff, grad, 0), (x - mean[None, :]) * inverse_std[None, :]


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "has_grad_scale", "has_grad_shift"])
def epilogue_backward_kernel(  # type: ignore[no-untyped-def]
    grad_ptr, x_ptr, output_ptr, mask_ptr, statistics_ptr, scale_ptr, grad_input_ptr, grad_scale_ptr, grad_shift_ptr,
    row_count, feature_count, has_mask, has_scale, has_grad_scale, has_grad_shift, normalize, cutoff, dropout_scale,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    in_columns = columns < feature_count
    mean = tl.load(statistics_ptr + columns, in_columns, 0)
    inverse_std = tl.load(statistics_ptr + feature_count + columns, in_columns, 0)
    count = tl.zeros([BLOCK_N], tl.float32)
    total = tl.zeros([BLOCK_N], tl.float32)
    moment = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, row_count, BLOCK_M):
        _, offsets, _in_bounds, is_observed = locate_tile(
            mask_ptr, has_mask, start, row_count, columns, feature_count, BLOCK_M
        )
        grad, normalized = load_gradient_tile(
            grad_ptr, x_ptr, output_ptr, offsets, is_observed, mean, inverse_std, cutoff
        )
        count += tl.sum(is_observed.to(tl.float32), 0)
        total += tl.sum(grad, 0)
        moment += tl.sum(grad * normalized, 0)

    update_scale, update_shift = columns < feature_count * has_grad_scale, columns < feature_count * has_grad_shift
    grad_scale = tl.load(grad_scale_ptr + columns, update_scale, 0).to(tl.float32)
    grad_shift = tl.load(grad_shift_ptr + columns, update_shift, 0).to(tl.float32)
    tl.debug_barrier()  # several threads read each entry that one of them overwrites
    tl.store(grad_scale_ptr + columns, grad_scale + moment * dropout_scale, update_scale)
    tl.store(grad_shift_ptr + columns, grad_shift + total * dropout_scale, update_shift)

    gain = (
        inverse_std
        * dropout_scale
        * tl.load(scale_ptr + columns, columns < feature_count * has_scale, 1.0).to(tl.float32)
    )
    inverse_count = normalize / tl.maximum(count, 1)
    for start in range(0, row_count, BLOCK_M):
        _, offsets, in_bounds, is_observed = locate_tile(
            mask_ptr, has_mask, start, row_count, columns, feature_count, BLOCK_M
        )
        grad, normalized = load_gradient_tile(
            grad_ptr, x_ptr, output_ptr, offsets, is_observed, mean, inverse_std, cutoff
        )
        grad_input = gain[None, :] * (grad - (total[None, :] + normalized * moment[None, :]) * inverse_count[None, :])
        tl.store(grad_input_ptr + offsets, tl.where(is_observed, grad_input, 0), in_bounds)


def launch_epilogue_forward(
    x: Tensor,
    mask: Tensor | None,
    *,
    scale: Tensor | None,
    shift: Tensor | None,
    running: Tensor | None,
    activate: bool,
    dropout: float,
    seed: Tensor,
    seed_offset: int,
    momentum: float,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    """Return the output for the contiguous matrix `x`, and the batch's mean and inverse standard deviation."""
    row_count, feature_count = x.shape
    output, statistics = torch.empty_like(x), x.new_empty(2, feature_count, dtype=torch.float32)
    epilogue_forward_kernel[(triton.cdiv(feature_count, BLOCK_N),)](
        x_ptr=x,
        output_ptr=output,
        mask_ptr=(x if mask is None else mask.contiguous()).view(torch.uint8),
        scale_ptr=x if scale is None else scale,
        shift_ptr=x if shift is None else shift,
        running_ptr=statistics if running is None else running,
        statistics_ptr=statistics,
        seed_ptr=seed,
        row_count=row_count,
        feature_count=feature_count,
        has_mask=int(mask is not None),
        has_scale=int(scale is not None),
        has_shift=int(shift is not None),
        normalize=int(running is not None),
        cutoff=0.0 if activate else -math.inf,
        seed_offset=seed_offset,
        threshold=int(dropout * 2**24),
        dropout_scale=1 / (1 - dropout),
        momentum=momentum,
        epsilon=1.0 if running is None else epsilon,
        BLOCK_M=BLOCK_M,
        BLOCK_N=BLOCK_N,
        num_warps=WARP_COUNT,
        enable_fp_fusion=True,
    )
    return output, statistics


def launch_epilogue_backward(
    grad_output: Tensor,
    x: Tensor,
    output: Tensor,
    mask: Tensor | None,
    statistics: Tensor,
    *,
    scale: Tensor | None,
    grad_scale: Tensor | None,
    grad_shift: Tensor | None,
    normalize: bool,
    activate: bool,
    dropout: float,
) -> Tensor:
    """Return the gradient of `x`, and add to `grad_scale` and `grad_shift`."""
    row_count, feature_count = x.shape
    grad_input = torch.empty_like(x)
    epilogue_backward_kernel[(triton.cdiv(feature_count, BLOCK_N),)](
        grad_ptr=grad_output,
        x_ptr=x,
        output_ptr=output,
        mask_ptr=(x if mask is None else mask.contiguous()).view(torch.uint8),
        statistics_ptr=statistics,
        scale_ptr=x if scale is None else scale,
        grad_input_ptr=grad_input,
        grad_scale_ptr=x if grad_scale is None else grad_scale,
        grad_shift_ptr=x if grad_shift is None else grad_shift,
        row_count=row_count,
        feature_count=feature_count,
        has_mask=int(mask is not None),
        has_scale=int(scale is not None),
        has_grad_scale=int(grad_scale is not None),
        has_grad_shift=int(grad_shift is not None),
        normalize=int(normalize),
        cutoff=0.0 if activate else -math.inf,
        dropout_scale=1 / (1 - dropout),
        BLOCK_M=BLOCK_M,
        BLOCK_N=BLOCK_N,
        num_warps=WARP_COUNT,
        enable_fp_fusion=True,
    )
    return grad_input
