"""The kernels that work on one row at a time in fp32: each row's loss, and the last step of each gradient."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .pack import (
    INVERSE_NORM,
    LABEL_COEFFICIENT,
    LOGIT_BIAS,
    LOGIT_SCALE,
    LSE,
    MAX_COEFFICIENT,
    MAX_WEIGHTED_QUERY,
    POSITIVE_COEFFICIENT,
    SOFTMAX_COEFFICIENT,
    WALK_WEIGHT,
    get_input_rows,
)
from .primitives import EMPTY_LSE, GRAD_SCALE, LOG2_E, load_rows, replace_zero
from .softmax import Accumulator, Contrast, Statistics, load_grad_gain
from .tiles import MAX_SPLIT_COUNT, Tiles, select_row_tiles

_MAX_PARTIAL_COUNT = tl.constexpr(MAX_SPLIT_COUNT)


@triton.jit
def _raise_maximum(maximum_ptr, magnitude):
    """Nonnegative floats are ordered as their bits, so one integer atomic does."""
    tl.atomic_max(
        maximum_ptr.to(tl.pointer_type(tl.int32)), tl.abs(magnitude).to(tl.int32, bitcast=True), sem="relaxed"
    )


@triton.jit
def _compute_positive_nll(lse, positive_logit):
    """Return -log P(positive) and 1 - P(positive), given the base-2 lse of the other logits."""
    margin = lse * (1 / LOG2_E) - positive_logit
    odds = tl.exp(-tl.abs(margin))
    log1p = tl.where(odds < 0.01, odds * (1 - odds * (0.5 - odds / 3)), tl.log(1 + odds))
    return tl.where(margin > 0, margin, 0.0) + log1p, tl.where(margin > 0, 1.0, odds) / (1 + odds)


@triton.jit
def _finish_softmax(
    statistics_ptr, partial_count, row_count, rows, metadata_ptrs, total_rows, scalars_ptr,
    positive_score, positive_count, weight, HAS_LABELS: tl.constexpr, HAS_POSITIVE: tl.constexpr,
):  # fmt: skip
    """Merge the partial statistics of some rows, and store their metadata. Returns their losses and lse."""
    indices = tl.arange(0, _MAX_PARTIAL_COUNT)[None, :]
    ptrs, in_bounds = statistics_ptr + indices * row_count + rows[:, None], indices < partial_count
    partial_lse = tl.load(ptrs, in_bounds, EMPTY_LSE)
    offset = tl.max(partial_lse, 1)
    lse = offset + tl.log2(tl.sum(tl.exp2(partial_lse - offset[:, None]), 1))
    logit_scale = tl.load(scalars_ptr + LOGIT_SCALE)
    if HAS_POSITIVE:
        loss, negative_probability = _compute_positive_nll(lse, logit_scale * positive_score)
        coefficient = weight * negative_probability
        positive_coefficient = coefficient
    else:
        loss, coefficient = tl.where(lse == EMPTY_LSE, 0.0, lse * (1 / LOG2_E)), tl.where(lse == EMPTY_LSE, 0.0, weight)
        positive_coefficient = tl.zeros_like(coefficient)
    magnitude = tl.abs(coefficient)
    if HAS_LABELS:
        target = tl.where(positive_count > 0, 1 / replace_zero(positive_count), 0.0)
        label_sum = tl.sum(tl.load(ptrs + partial_count * row_count, in_bounds, 0.0), 1)
        loss -= logit_scale * target * label_sum
        if HAS_POSITIVE:  # its target is no longer 1
            loss += logit_scale * (1 - target) * positive_score
            positive_coefficient -= weight * (1 - target)
        label_coefficient = tl.where(positive_count > (1 if HAS_POSITIVE else 0), weight * target, 0.0)
        tl.store(metadata_ptrs + LABEL_COEFFICIENT * total_rows, label_coefficient)
        magnitude = tl.maximum(magnitude, tl.abs(label_coefficient))
    tl.store(metadata_ptrs + LSE * total_rows, lse)
    tl.store(metadata_ptrs + SOFTMAX_COEFFICIENT * total_rows, coefficient)
    tl.store(metadata_ptrs + POSITIVE_COEFFICIENT * total_rows, positive_coefficient)
    _raise_maximum(scalars_ptr + MAX_COEFFICIENT, tl.max(magnitude))
    return loss, lse


@triton.jit(do_not_specialize=["n", "query_partial_count", "key_partial_count"])
def row_loss_kernel(
    high_ptr, low_ptr, metadata_ptr, scalars_ptr, total_rows, n, padded_n, query_start,
    query_statistics_ptr, query_partial_count, key_statistics_ptr, key_partial_count,
    weight, weights_ptr, positive_counts_ptr, displacement_ptr, loss_ptr, lse_ptr,
    HAS_POSITIVE: tl.constexpr, PAIRED: tl.constexpr, DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The weighted losses of a tile of the query set on grid axis 1, and the coefficients of their gradients."""
    local_rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    query_rows = tl.program_id(1) * padded_n + local_rows
    input_rows, in_bounds = get_input_rows(local_rows, n, PAIRED), local_rows < n
    is_valid = tl.load(metadata_ptr + LOGIT_BIAS * total_rows + local_rows) == 0
    if weights_ptr is not None:
        weight = tl.load(weights_ptr + input_rows, in_bounds, 0.0)
    weight = tl.where(is_valid, weight, 0.0)
    positive_count = weight
    if positive_counts_ptr is not None:
        positive_count = tl.load(positive_counts_ptr + input_rows, in_bounds, 0.0)
    query = load_rows(high_ptr, low_ptr, query_start + query_rows, DIM, BLOCK_N)
    positive_score = tl.sum(
        query * load_rows(high_ptr, low_ptr, local_rows ^ 1 if PAIRED else local_rows, DIM, BLOCK_N), 1
    )

    if key_statistics_ptr is not None:
        weight *= 0.5
    loss, lse = _finish_softmax(
        query_statistics_ptr, query_partial_count, tl.num_programs(1) * padded_n, query_rows,
        metadata_ptr + query_start + query_rows, total_rows, scalars_ptr, positive_score, positive_count, weight,
        positive_counts_ptr is not None, HAS_POSITIVE,
    )  # fmt: skip
    if key_statistics_ptr is not None:
        key_loss, _ = _finish_softmax(
            key_statistics_ptr, key_partial_count, padded_n, local_rows, metadata_ptr + local_rows, total_rows,
            scalars_ptr, positive_score, positive_count, weight, positive_counts_ptr is not None, HAS_POSITIVE,
        )  # fmt: skip
        loss += key_loss
    if displacement_ptr is not None:
        walk_score = tl.sum(query * load_rows(displacement_ptr, None, local_rows, DIM, BLOCK_N), 1)
        loss -= tl.load(scalars_ptr + LOGIT_SCALE) * tl.load(scalars_ptr + WALK_WEIGHT) * walk_score
    output_rows = tl.program_id(1) * n + input_rows
    tl.store(loss_ptr + output_rows, tl.where(is_valid, weight * loss, 0.0), in_bounds)
    if lse_ptr is not None:
        tl.store(lse_ptr + output_rows, lse, in_bounds)


def compute_row_losses(
    contrast: Contrast,
    statistics: Statistics,
    loss: Tensor,
    *,
    lse: Tensor | None = None,
    weights: float | Tensor = 1.0,
    positive_counts: Tensor | None = None,
    displacement: Tensor | None = None,
) -> None:
    """Write the weighted row losses to `loss`, and set the metadata that the gradients need."""
    packed, tiles = contrast.packed, select_row_tiles(contrast.gpu, contrast.packed.dim)
    weight, weights_ptr = (1.0, weights) if isinstance(weights, Tensor) else (weights, None)
    launch(
        row_loss_kernel, (len(packed.keys) // tiles.rows, len(packed.query_sets)), tiles, **packed.get_arguments(),
        n=packed.n, padded_n=len(packed.keys), query_start=packed.queries.start,
        query_statistics_ptr=statistics.query, query_partial_count=statistics.query.shape[1],
        key_statistics_ptr=statistics.key, key_partial_count=0 if statistics.key is None else statistics.key.shape[1],
        weight=weight, weights_ptr=weights_ptr, positive_counts_ptr=positive_counts, displacement_ptr=displacement,
        loss_ptr=loss, lse_ptr=lse, HAS_POSITIVE=packed.is_paired or not contrast.is_self, PAIRED=packed.is_paired,
    )  # fmt: skip


@triton.jit(do_not_specialize=["n", "set_count", "weight_set_stride", "weight_row_stride"])
def backward_preprocess_kernel(
    high_ptr, low_ptr, metadata_ptr, scalars_ptr, total_rows, n, padded_n, query_start, set_count,
    weights_ptr, weight_set_stride, weight_row_stride, lse_ptr, weighted_queries_ptr,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Set the queries' metadata from their weights and lse. For a walk, also sum the weighted query sets."""
    rows, dims = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
    is_valid = tl.load(metadata_ptr + LOGIT_BIAS * total_rows + rows) == 0
    key, logit_scale = load_rows(high_ptr, low_ptr, rows, DIM, BLOCK_N), tl.load(scalars_ptr + LOGIT_SCALE)
    weighted_queries, magnitude = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for index in range(set_count):
        query_rows = query_start + index * padded_n + rows
        query = load_rows(high_ptr, low_ptr, query_rows, DIM, BLOCK_N)
        weight_offsets = tl.cast(index, tl.int64) * weight_set_stride + rows.to(tl.int64) * weight_row_stride
        weight = tl.load(weights_ptr + weight_offsets, is_valid, 0.0)
        lse = tl.load(lse_ptr + index * n + rows, is_valid, 0.0)
        _, negative_probability = _compute_positive_nll(lse, logit_scale * tl.sum(query * key, 1))
        coefficient = weight * negative_probability
        tl.store(metadata_ptr + LSE * total_rows + query_rows, lse)
        tl.store(metadata_ptr + SOFTMAX_COEFFICIENT * total_rows + query_rows, coefficient)
        tl.store(metadata_ptr + POSITIVE_COEFFICIENT * total_rows + query_rows, coefficient)
        magnitude = tl.maximum(magnitude, tl.abs(coefficient))
        weighted_queries += weight[:, None] * query
    _raise_maximum(scalars_ptr + MAX_COEFFICIENT, tl.max(magnitude))
    if weighted_queries_ptr is not None:
        tl.store(weighted_queries_ptr + rows.to(tl.int64)[:, None] * DIM + dims, weighted_queries, dims < DIM)
        _raise_maximum(scalars_ptr + MAX_WEIGHTED_QUERY, tl.max(tl.abs(weighted_queries)))


def preprocess_backward(contrast: Contrast, weights: Tensor, lse: Tensor, has_walk: bool) -> Tensor | None:
    """Set the metadata that the keys' gradients need. For a walk, return the weighted sum of the query sets."""
    packed, tiles = contrast.packed, select_row_tiles(contrast.gpu, contrast.packed.dim)
    weighted_queries = packed.metadata.new_empty((len(packed.keys), packed.dim)) if has_walk else None
    launch(
        backward_preprocess_kernel, (len(packed.keys) // tiles.rows,), tiles, **packed.get_arguments(),
        n=packed.n, padded_n=len(packed.keys), query_start=packed.queries.start, set_count=len(weights),
        weights_ptr=weights, weight_set_stride=weights.stride(0), weight_row_stride=weights.stride(1), lse_ptr=lse,
        weighted_queries_ptr=weighted_queries,
    )  # fmt: skip
    return weighted_queries


@triton.jit(do_not_specialize=["n", "partial_count", "positive_count"])
def input_grad_kernel(
    high_ptr, low_ptr, metadata_ptr, scalars_ptr, total_rows, n, d, padded_n, row_start,
    accumulator_ptr, statistics_ptr, partial_count, positive_start, positive_count, displacement_ptr,
    grad_ptr, scale_grad_ptr, FOR_TEMPERATURE: tl.constexpr, PAIRED: tl.constexpr,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Add the partial sums in order, then the positives and the walk, and pass back through the normalization."""
    local_rows, dims = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
    rows, row_count = tl.program_id(1) * padded_n + local_rows, tl.num_programs(1) * padded_n
    metadata_ptrs = metadata_ptr + row_start + rows
    grad = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if accumulator_ptr is not None:
        lse = tl.load(metadata_ptrs + LSE * total_rows)
        for start in range(0, partial_count, 4):
            for offset in tl.static_range(4):  # four loads in flight
                partial_rows = (start + offset) * row_count + rows
                exists = partial_rows < partial_count * row_count
                ptrs = accumulator_ptr + partial_rows.to(tl.int64)[:, None] * DIM + dims
                partial = tl.load(ptrs, exists[:, None] & (dims < DIM), 0.0)
                if statistics_ptr is not None:
                    partial *= tl.exp2(tl.load(statistics_ptr + partial_rows, exists, EMPTY_LSE) - lse)[:, None]
                grad += partial
        if statistics_ptr is not None:
            grad *= (tl.load(metadata_ptrs + SOFTMAX_COEFFICIENT * total_rows) / GRAD_SCALE)[:, None]
        else:
            grad *= 1 / load_grad_gain(scalars_ptr)
    for index in range(positive_count):
        positive_rows = positive_start + index * padded_n + (local_rows ^ 1 if PAIRED else local_rows)
        coefficient = tl.load(metadata_ptrs + POSITIVE_COEFFICIENT * total_rows)
        coefficient += tl.load(metadata_ptr + POSITIVE_COEFFICIENT * total_rows + positive_rows)
        grad -= coefficient[:, None] * load_rows(high_ptr, low_ptr, positive_rows, DIM, BLOCK_N)
    if displacement_ptr is not None:
        grad -= tl.load(scalars_ptr + WALK_WEIGHT) * load_rows(displacement_ptr, None, local_rows, DIM, BLOCK_N)

    unit, logit_scale = load_rows(high_ptr, low_ptr, row_start + rows, DIM, BLOCK_N), tl.load(scalars_ptr + LOGIT_SCALE)
    inverse_norm = tl.load(metadata_ptrs + INVERSE_NORM * total_rows)
    radial = tl.where(inverse_norm == 0, 0.0, tl.sum(grad * unit, 1))
    output_rows, in_bounds = tl.program_id(1).to(tl.int64) * n + get_input_rows(local_rows, n, PAIRED), local_rows < n
    if scale_grad_ptr is not None:
        tl.store(
            scale_grad_ptr + output_rows, -logit_scale * logit_scale * radial if FOR_TEMPERATURE else radial, in_bounds
        )
    if grad_ptr is not None:
        grad = (grad - radial[:, None] * unit) * logit_scale * inverse_norm[:, None]
        grad = tl.where(inverse_norm[:, None] == 0, 0.0, grad)
        tl.store(grad_ptr + output_rows[:, None] * d + dims, grad, in_bounds[:, None] & (dims < d))


def compute_input_grad(
    contrast: Contrast,
    rows: range,
    accumulator: Accumulator | None,
    shape: tuple[int, ...],
    dtype: torch.dtype | None,
    *,
    displacement: Tensor | None = None,
    scale_grads: Tensor | None = None,
    for_temperature: bool = False,
) -> Tensor | None:
    """Return the gradient of the input of `shape` that is packed in `rows`, unless `dtype` is None.

    Each row's term of the gradient of the logit scale, or of the temperature, goes to `scale_grads`.
    """
    packed, tiles = contrast.packed, select_row_tiles(contrast.gpu, contrast.packed.dim)
    values, statistics = accumulator or (None, None)
    is_negatives, is_paired = rows == packed.negatives, packed.is_paired and rows == packed.keys
    positives = packed.keys if rows == packed.queries else packed.queries
    has_positives = is_paired or not (is_negatives or contrast.is_self)
    grad = None
    if values is not None and dtype is values.dtype and values.shape[2] == shape[-1] and not is_paired:
        grad = values.view(shape) if values.numel() == torch.Size(shape).numel() else None  # in place, to save memory
    if grad is None and dtype is not None:
        grad = packed.metadata.new_empty(shape, dtype=dtype)
    padded_n = len(rows if is_negatives else packed.keys)
    launch(
        input_grad_kernel, (padded_n // tiles.rows, len(rows) // padded_n), tiles, **packed.get_arguments(),
        n=shape[-2], d=shape[-1], padded_n=padded_n, row_start=rows.start,
        accumulator_ptr=values, statistics_ptr=statistics, partial_count=0 if values is None else len(values),
        positive_start=positives.start, positive_count=len(positives) // len(packed.keys) if has_positives else 0,
        displacement_ptr=displacement, grad_ptr=grad, scale_grad_ptr=scale_grads,
        FOR_TEMPERATURE=for_temperature, PAIRED=is_paired,
    )  # fmt: skip
    return grad


@triton.jit
def _sum_vector(x_ptr, count, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        total += tl.load(x_ptr + indices, indices < count, 0.0)
    return tl.sum(total)


@triton.jit(do_not_specialize=["loss_count", "scale_grad_count"])
def sum_kernel(
    losses_ptr, loss_count, loss_ptr, scale_grads_ptr, scale_grad_count, scale_grad_ptr, scale_grad_factor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) == 0:
        tl.store(loss_ptr, _sum_vector(losses_ptr, loss_count, BLOCK_N))
    elif scale_grads_ptr is not None:
        tl.store(scale_grad_ptr, scale_grad_factor * _sum_vector(scale_grads_ptr, scale_grad_count, BLOCK_N))


def sum_rows(losses: Tensor, scale_grads: Tensor | None, scale_grad_factor: float) -> tuple[Tensor, Tensor | None]:
    """Return the sum of `losses`, and that of `scale_grads` times `scale_grad_factor`."""
    loss, scale_grad = losses.new_empty(()), None if scale_grads is None else losses.new_empty(())
    launch(
        sum_kernel, (1 if scale_grads is None else 2,), Tiles(1, 8192, 16, 1),
        losses_ptr=losses, loss_count=len(losses), loss_ptr=loss, scale_grads_ptr=scale_grads,
        scale_grad_count=0 if scale_grads is None else len(scale_grads), scale_grad_ptr=scale_grad,
        scale_grad_factor=scale_grad_factor,
    )  # fmt: skip
    return loss, scale_grad
