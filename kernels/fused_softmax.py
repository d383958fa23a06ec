"""The softmax for rows of up to MAX_FUSED_DIM entries. Scores stay in registers, and each pass recomputes them."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from .launch import describe, launch
from .pack import LOGIT_BIAS, load_metadata
from .primitives import (
    EMPTY_LSE,
    GRAD_SCALE,
    LOG2_WEIGHT_SCALE,
    compute_lse,
    get_split_range,
    load_tile,
    make_diagonal_mask,
    make_tile_ptrs,
    merge_lse,
    replace_zero,
    split,
    split_dot,
)
from .softmax import (
    Accumulator,
    Accumulators,
    Contrast,
    Statistics,
    compute_score_grads,
    load_grad_gain,
    load_log2_scale,
    match_labels,
)
from .tiles import Loop, count_splits, select_tiles, should_peel


@triton.jit
def _load_operands(high, low_ptr, row, SPLIT: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    x = load_tile(high, DIM, row, 0, BLOCK, DIM)
    x_low = x
    if SPLIT:
        x_low = load_tile(low_ptr, DIM, row, 0, BLOCK, DIM)
    return x, x_low


@triton.jit
def _update_softmax(
    acc, exp_sum, offset, label_sum, a, a_low, high, low_ptr, metadata_ptr, metadata, total_rows, row, column, diagonal,
    log2_scale, MASK_DIAGONAL: tl.constexpr, COMPUTE_MEAN: tl.constexpr, IS_BOUNDED: tl.constexpr,
    HAS_LABELS: tl.constexpr, PAIRED: tl.constexpr, SPLIT_SCORES: tl.constexpr, SPLIT_GRADS: tl.constexpr,
    BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Add one tile of columns to a running softmax, whose weights are `exp2(logits - offset)`."""
    BLOCK_M: tl.constexpr = a.shape[0]
    b, b_low = _load_operands(high, low_ptr, column, SPLIT_SCORES, a.shape[1], BLOCK_N)
    scores = split_dot(a, a_low, tl.trans(b), tl.trans(b_low), tl.zeros((BLOCK_M, BLOCK_N), tl.float32), SPLIT_SCORES)
    bias = load_metadata(metadata, total_rows, LOGIT_BIAS, column, BLOCK_N)
    if IS_BOUNDED:
        bias -= log2_scale - LOG2_WEIGHT_SCALE
    logits = scores * log2_scale + bias[None, :]
    if MASK_DIAGONAL:
        is_diagonal = make_diagonal_mask(diagonal, column, PAIRED, BLOCK_M, BLOCK_N)
        logits, scores = tl.where(is_diagonal, -float("inf"), logits), tl.where(is_diagonal, 0.0, scores)
    if HAS_LABELS:
        is_positive = match_labels(metadata_ptr, metadata, total_rows, row, column, BLOCK_M, BLOCK_N)
        label_sum += tl.sum(tl.where(is_positive, scores, 0.0), 1)
    if not IS_BOUNDED:
        new_offset = tl.maximum(offset, tl.max(logits, 1) - LOG2_WEIGHT_SCALE)
        rescale, offset = tl.exp2(offset - new_offset), new_offset
        exp_sum *= rescale
        acc *= rescale[:, None]
        logits -= offset[:, None]
    weights = tl.exp2(logits)
    exp_sum += tl.sum(weights, 1)
    if COMPUTE_MEAN:
        weights_high, weights_low = split(weights)
        acc = split_dot(weights_high, weights_low, b, b_low, acc, SPLIT_GRADS)
    return acc, exp_sum, offset, label_sum


@triton.jit
def softmax_kernel(
    high_ptr, high, low_ptr, metadata_ptr, metadata, scalars_ptr, total_rows, statistics_ptr, mean_ptr,
    row_start, column_start, column_count, diagonal_start, padded_n,
    ACCUMULATE: tl.constexpr, PEEL: tl.constexpr, IS_BOUNDED: tl.constexpr, HAS_LABELS: tl.constexpr,
    PAIRED: tl.constexpr, SPLIT_SCORES: tl.constexpr, SPLIT_GRADS: tl.constexpr,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """For a tile of rows and one split of the columns: the statistics and, with `mean_ptr`, the softmax's mean row."""
    local_row = tl.program_id(0) * BLOCK_M
    row, diagonal = row_start + local_row, diagonal_start + local_row % padded_n
    start, stop, peeled = get_split_range(column_start, column_count, diagonal, BLOCK_N)
    log2_scale = load_log2_scale(scalars_ptr)
    a, a_low = _load_operands(high_ptr, low_ptr, row, SPLIT_SCORES, DIM, BLOCK_M)
    acc = tl.zeros((BLOCK_M, DIM), tl.float32)
    exp_sum, label_sum = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    offset = exp_sum + (log2_scale - LOG2_WEIGHT_SCALE if IS_BOUNDED else EMPTY_LSE)
    if PEEL:
        stop -= BLOCK_N
    tl.assume(stop > start)  # a path around the loop can make ptxas serialize Hopper's asynchronous dots
    for position in range(start, stop, BLOCK_N):
        column = position + (position >= peeled) * BLOCK_N if PEEL else position
        acc, exp_sum, offset, label_sum = _update_softmax(
            acc, exp_sum, offset, label_sum, a, a_low, high, low_ptr, metadata_ptr, metadata, total_rows, row, column,
            diagonal, log2_scale, not PEEL, mean_ptr is not None, IS_BOUNDED, HAS_LABELS, PAIRED, SPLIT_SCORES,
            SPLIT_GRADS, BLOCK_N,
        )  # fmt: skip
    if PEEL:
        acc, exp_sum, offset, label_sum = _update_softmax(
            acc, exp_sum, offset, label_sum, a, a_low, high, low_ptr, metadata_ptr, metadata, total_rows, row, peeled,
            diagonal, log2_scale, True, mean_ptr is not None, IS_BOUNDED, HAS_LABELS, PAIRED, SPLIT_SCORES, SPLIT_GRADS,
            BLOCK_N,
        )  # fmt: skip

    row_count = tl.num_programs(0) * BLOCK_M
    output_row = tl.program_id(1) * row_count + local_row
    lse_ptrs = statistics_ptr + output_row + tl.arange(0, BLOCK_M)
    label_sum_ptrs = lse_ptrs + tl.num_programs(1) * row_count
    lse, mean_scale = compute_lse(exp_sum, offset), 1 / replace_zero(exp_sum) * GRAD_SCALE
    if ACCUMULATE:
        previous_lse = tl.load(lse_ptrs)
        total_lse = merge_lse(previous_lse, lse)
        mean_scale *= tl.exp2(lse - total_lse)
        lse = total_lse
        if HAS_LABELS:
            label_sum += tl.load(label_sum_ptrs)
    if mean_ptr is not None:
        mean_ptrs = make_tile_ptrs(mean_ptr, DIM, output_row, 0, BLOCK_M, DIM)
        acc *= mean_scale[:, None]
        if ACCUMULATE:
            acc += tl.load(mean_ptrs) * tl.exp2(previous_lse - lse)[:, None]
        tl.store(mean_ptrs, acc)
    if ACCUMULATE:
        tl.debug_barrier()  # several threads read each entry that one of them overwrites
    tl.store(lse_ptrs, lse)
    if HAS_LABELS:
        tl.store(label_sum_ptrs, label_sum)


@triton.jit
def _update_gradient(
    acc, a, a_low, high, low_ptr, metadata_ptr, metadata, total_rows, row, column, diagonal, log2_scale, gain,
    MASK_DIAGONAL: tl.constexpr, ROW_SOFTMAX: tl.constexpr, COLUMN_SOFTMAX: tl.constexpr, HAS_LABELS: tl.constexpr,
    PAIRED: tl.constexpr, SPLIT_SCORES: tl.constexpr, SPLIT_GRADS: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    BLOCK_M: tl.constexpr = a.shape[0]
    b, b_low = _load_operands(high, low_ptr, column, SPLIT_SCORES, a.shape[1], BLOCK_N)
    scores = split_dot(a, a_low, tl.trans(b), tl.trans(b_low), tl.zeros((BLOCK_M, BLOCK_N), tl.float32), SPLIT_SCORES)
    grads = compute_score_grads(
        scores,
        metadata_ptr,
        metadata,
        total_rows,
        row,
        column,
        log2_scale,
        gain,
        ROW_SOFTMAX,
        COLUMN_SOFTMAX,
        HAS_LABELS,
    )
    if MASK_DIAGONAL:
        grads = tl.where(make_diagonal_mask(diagonal, column, PAIRED, BLOCK_M, BLOCK_N), 0.0, grads)
    grads_high, grads_low = split(grads)
    return split_dot(grads_high, grads_low, b, b_low, acc, SPLIT_GRADS)


@triton.jit
def gradient_kernel(
    high_ptr, high, low_ptr, metadata_ptr, metadata, scalars_ptr, total_rows, accumulator_ptr,
    row_start, column_start, column_count, diagonal_start, padded_n,
    ACCUMULATE: tl.constexpr, PEEL: tl.constexpr, ROW_SOFTMAX: tl.constexpr, COLUMN_SOFTMAX: tl.constexpr,
    HAS_LABELS: tl.constexpr, PAIRED: tl.constexpr, SPLIT_SCORES: tl.constexpr, SPLIT_GRADS: tl.constexpr,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """For a tile of rows and one split of the columns: the columns' rows, weighted by the score gradients."""
    local_row = tl.program_id(0) * BLOCK_M
    row, diagonal = row_start + local_row, diagonal_start + local_row % padded_n
    start, stop, peeled = get_split_range(column_start, column_count, diagonal, BLOCK_N)
    log2_scale, gain = load_log2_scale(scalars_ptr), load_grad_gain(scalars_ptr)
    a, a_low = _load_operands(high_ptr, low_ptr, row, SPLIT_SCORES, DIM, BLOCK_M)
    acc = tl.zeros((BLOCK_M, DIM), tl.float32)
    if PEEL:
        stop -= BLOCK_N
    tl.assume(stop > start)
    for position in range(start, stop, BLOCK_N):
        column = position + (position >= peeled) * BLOCK_N if PEEL else position
        acc = _update_gradient(
            acc, a, a_low, high, low_ptr, metadata_ptr, metadata, total_rows, row, column, diagonal, log2_scale, gain,
            not PEEL, ROW_SOFTMAX, COLUMN_SOFTMAX, HAS_LABELS, PAIRED, SPLIT_SCORES, SPLIT_GRADS, BLOCK_N,
        )  # fmt: skip
    if PEEL:
        acc = _update_gradient(
            acc, a, a_low, high, low_ptr, metadata_ptr, metadata, total_rows, row, peeled, diagonal, log2_scale, gain,
            True, ROW_SOFTMAX, COLUMN_SOFTMAX, HAS_LABELS, PAIRED, SPLIT_SCORES, SPLIT_GRADS, BLOCK_N,
        )  # fmt: skip
    output_row = tl.program_id(1) * tl.num_programs(0) * BLOCK_M + local_row
    accumulator_ptrs = make_tile_ptrs(accumulator_ptr, DIM, output_row, 0, BLOCK_M, DIM)
    if ACCUMULATE:
        acc += tl.load(accumulator_ptrs)
    tl.store(accumulator_ptrs, acc)


class _Pass:
    """The launches that cover the scores of some rows with ranges of columns."""

    def __init__(self, contrast: Contrast, loop: Loop, rows: range, column_ranges: list[range]) -> None:
        gpu, packed = contrast.gpu, contrast.packed
        self.contrast, self.rows = contrast, rows
        # Each range of columns, with the column that is on the diagonal in the first row.
        self.parts = [
            (part, len(packed.high) if rows == packed.negatives else 0 if rows == packed.queries else columns.start)
            for columns in column_ranges
            for part in gpu.divide_sum(columns)
        ]
        self.tiles = select_tiles(gpu, "split" if contrast.precision.split_scores else loop, len(rows))
        column_count = min(len(part) for part, _ in self.parts)
        self.split_count = count_splits(gpu, self.tiles, len(rows) // self.tiles.rows, column_count)
        self.peel = should_peel(self.tiles, column_count, self.split_count)

    def allocate_rows(self) -> Tensor:
        packed = self.contrast.packed
        return packed.metadata.new_empty((self.split_count, len(self.rows), packed.dim))

    def run(self, kernel: triton.JITFunction, **arguments: Tensor | bool | None) -> None:
        packed, precision, tiles = self.contrast.packed, self.contrast.precision, self.tiles
        for index, (columns, diagonal_start) in enumerate(self.parts):
            launch(
                kernel, (len(self.rows) // tiles.rows, self.split_count), tiles, **packed.get_arguments(), **arguments,
                high=describe(packed.high, tiles, tiles.columns, packed.dim),
                metadata=describe(packed.metadata, tiles, tiles.columns), row_start=self.rows.start,
                column_start=columns.start, column_count=len(columns), diagonal_start=diagonal_start,
                padded_n=len(packed.keys), ACCUMULATE=index > 0, PEEL=self.peel, HAS_LABELS=self.contrast.has_labels,
                PAIRED=packed.is_paired, SPLIT_SCORES=precision.split_scores, SPLIT_GRADS=precision.split_grads,
            )  # fmt: skip


class FusedSoftmax:
    def __init__(self, contrast: Contrast) -> None:
        self.contrast = contrast
        self._query_mean: Accumulator | None = None

    def compute_statistics(self, needs_query_grad: bool) -> Statistics:
        contrast, packed = self.contrast, self.contrast.packed
        # Where a query's gradient depends on its own softmax alone, this pass computes it too.
        compute_mean = needs_query_grad and not (contrast.symmetric or contrast.is_self or contrast.has_labels)
        query = self._run_softmax(packed.queries, contrast.columns, compute_mean)
        return Statistics(query, self._run_softmax(packed.keys, packed.queries, False) if contrast.symmetric else None)

    def _run_softmax(self, rows: range, columns: range, compute_mean: bool) -> Tensor:
        contrast = self.contrast
        softmax_pass = _Pass(contrast, "softmax" if compute_mean else "lse", rows, [columns])
        statistics = contrast.packed.metadata.new_empty((1 + contrast.has_labels, softmax_pass.split_count, len(rows)))
        mean = softmax_pass.allocate_rows() if compute_mean else None
        softmax_pass.run(
            softmax_kernel, statistics_ptr=statistics, mean_ptr=mean, IS_BOUNDED=contrast.precision.is_bounded
        )
        if mean is not None:
            self._query_mean = Accumulator(mean, statistics)
        return statistics

    def accumulate_grads(self, query: bool, key: bool, negatives: bool) -> Accumulators:
        contrast, packed = self.contrast, self.contrast.packed
        query_sum = key_sum = negatives_sum = None
        if query:
            has_column_softmax = contrast.symmetric or contrast.is_self
            query_sum = self._query_mean or self._run_gradient(
                packed.queries, [contrast.columns], True, has_column_softmax
            )
        if key and contrast.batch_negatives:
            key_sum = self._run_gradient(packed.keys, packed.query_sets, contrast.symmetric, True)
        if negatives:
            negatives_sum = self._run_gradient(packed.negatives, [packed.queries], False, True)
        return Accumulators(query_sum, key_sum, negatives_sum)

    def _run_gradient(self, rows: range, columns: list[range], row_softmax: bool, column_softmax: bool) -> Accumulator:
        gradient_pass = _Pass(self.contrast, "gradient", rows, columns)
        values = gradient_pass.allocate_rows()
        gradient_pass.run(
            gradient_kernel, accumulator_ptr=values, ROW_SOFTMAX=row_softmax, COLUMN_SOFTMAX=column_softmax
        )
        return Accumulator(values)
