"""The softmax for wide rows: library matmuls on strips of the score matrix, with Triton passes between them.

The strips are kept between the two passes if they fit, and are computed again if not. Where the keys are the queries
the matrix is symmetric, and each strip starts at the diagonal.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .cost_model import can_keep_scores, count_strip_rows
from .launch import launch, matmul
from .pack import LOGIT_BIAS, LSE, load_metadata
from .primitives import (
    EMPTY_LSE,
    GRAD_SCALE,
    clamp_max,
    compute_lse,
    compute_scores,
    get_grouped_tile,
    load_tile,
    make_diagonal_mask,
    merge_lse,
    split,
    store_tile,
)
from .row_softmax import apply_row_softmax, can_use_row_softmax, weight_queries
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
from .tiles import Tiles, select_tiles

_MAX_UNSHIFTED_LOGIT = tl.constexpr(100.0)  # in base 2: up to here, exponentials and their sums are normal in fp32
_MIN_SELF_STRIP_ROWS = 2048  # shorter strips would save more of a symmetric matrix, but slow the matmuls down
_SELF_STRIP_COUNT = 8
STATISTICS_TILES, SCORE_GRAD_TILES, MERGE_TILES = Tiles(64, 128, 4, 1), Tiles(32, 128, 4, 1), Tiles(32, 32, 4, 1)


@triton.jit
def split_scores_kernel(
    high_ptr, low_ptr, scores_ptr, row_start, column_start, column_count,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    row, column = get_grouped_tile(BLOCK_M, BLOCK_N)
    scores = compute_scores(high_ptr, low_ptr, row_start + row, column_start + column, True, DIM, BLOCK_M, BLOCK_N, 32)
    store_tile(scores_ptr, column_count, row, column, scores)


@triton.jit
def _reduce_lse(logits, AXIS: tl.constexpr):
    offset = tl.maximum(tl.max(logits, AXIS), EMPTY_LSE)
    return compute_lse(tl.sum(tl.exp2(logits - tl.expand_dims(offset, AXIS)), AXIS), offset)


@triton.jit
def statistics_kernel(
    scores_ptr, metadata_ptr, scalars_ptr, total_rows, row_start, column_start, column_count, diagonal_start,
    row_partials_ptr, column_partials_ptr,
    HAS_LABELS: tl.constexpr, PAIRED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """One tile's statistics per row and, with `column_partials_ptr`, per column."""
    row, column = tl.program_id(1) * BLOCK_M, tl.program_id(0) * BLOCK_N
    rows, columns = row + tl.arange(0, BLOCK_M), column + tl.arange(0, BLOCK_N)
    packed_row, packed_column = row_start + row, column_start + column
    row_count = tl.num_programs(1) * BLOCK_M
    scores = load_tile(scores_ptr, column_count, row, column, BLOCK_M, BLOCK_N).to(tl.float32)
    log2_scale = load_log2_scale(scalars_ptr)
    logits = scores * log2_scale + load_metadata(metadata_ptr, total_rows, LOGIT_BIAS, packed_column, BLOCK_N)[None, :]
    if column_partials_ptr is not None:
        logits += load_metadata(metadata_ptr, total_rows, LOGIT_BIAS, packed_row, BLOCK_M)[:, None]
    distance = diagonal_start + row - column_start - column
    if (distance > -BLOCK_M) & (distance < BLOCK_N):
        is_diagonal = make_diagonal_mask(distance, 0, PAIRED, BLOCK_M, BLOCK_N)
        logits, scores = tl.where(is_diagonal, -float("inf"), logits), tl.where(is_diagonal, 0.0, scores)

    row_output_ptrs = row_partials_ptr + tl.program_id(0) * row_count + rows
    if column_partials_ptr is not None:
        column_output_ptrs = column_partials_ptr + tl.program_id(1) * column_count + columns
    if log2_scale <= _MAX_UNSHIFTED_LOGIT:
        weights = tl.exp2(logits)
        tl.store(row_output_ptrs, compute_lse(tl.sum(weights, 1), 0.0))
        if column_partials_ptr is not None:
            tl.store(column_output_ptrs, compute_lse(tl.sum(weights, 0), 0.0))
    else:
        tl.store(row_output_ptrs, _reduce_lse(logits, 1))
        if column_partials_ptr is not None:
            tl.store(column_output_ptrs, _reduce_lse(logits, 0))
    if HAS_LABELS:
        is_positive = match_labels(metadata_ptr, metadata_ptr, total_rows, packed_row, packed_column, BLOCK_M, BLOCK_N)
        positives = tl.where(is_positive, scores, 0.0)
        tl.store(row_output_ptrs + tl.num_programs(0) * row_count, tl.sum(positives, 1))
        if column_partials_ptr is not None:
            tl.store(column_output_ptrs + tl.num_programs(1) * column_count, tl.sum(positives, 0))


@triton.jit(do_not_specialize=["partial_count", "accumulate"])
def merge_statistics_kernel(
    partials_ptr, partial_count, partial_stride, output_ptr, output_stride, accumulate,
    HAS_LABELS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Reduce the tiles' statistics of BLOCK_N rows, BLOCK_M tiles at a time, and write or add them to the output."""
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    lse, label_sum = tl.full((BLOCK_N,), EMPTY_LSE, tl.float32), tl.zeros((BLOCK_N,), tl.float32)
    if accumulate:
        lse = tl.load(output_ptr + rows)
        if HAS_LABELS:
            label_sum = tl.load(output_ptr + output_stride + rows)
    for start in range(0, partial_count, BLOCK_M):
        indices = start + tl.arange(0, BLOCK_M)[:, None]
        ptrs, in_bounds = partials_ptr + indices * partial_stride + rows[None, :], indices < partial_count
        lse = merge_lse(lse, _reduce_lse(tl.load(ptrs, in_bounds, EMPTY_LSE), 0))
        if HAS_LABELS:
            label_sum += tl.sum(tl.load(ptrs + partial_count * partial_stride, in_bounds, 0.0), 0)
    tl.debug_barrier()  # several threads read each entry that one of them overwrites
    tl.store(output_ptr + rows, lse)
    if HAS_LABELS:
        tl.store(output_ptr + output_stride + rows, label_sum)


@triton.jit
def score_grads_kernel(
    scores_ptr, metadata_ptr, scalars_ptr, total_rows, row_start, column_start, column_count, diagonal_start,
    grads_ptr, grads_low_ptr, IS_MEAN: tl.constexpr, COLUMN_SOFTMAX: tl.constexpr,
    HAS_LABELS: tl.constexpr, PAIRED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Write a tile's score gradients or, with IS_MEAN, its rows' softmax. `grads_ptr` may be `scores_ptr`."""
    row, column = tl.program_id(1) * BLOCK_M, tl.program_id(0) * BLOCK_N
    scores = load_tile(scores_ptr, column_count, row, column, BLOCK_M, BLOCK_N).to(tl.float32)
    log2_scale = load_log2_scale(scalars_ptr)
    if IS_MEAN:
        lse = load_metadata(metadata_ptr, total_rows, LSE, row_start + row, BLOCK_M)
        grads = tl.exp2(clamp_max(scores * log2_scale - lse[:, None], 0.0)) * GRAD_SCALE
    else:
        grads = compute_score_grads(
            scores, metadata_ptr, metadata_ptr, total_rows, row_start + row, column_start + column, log2_scale,
            load_grad_gain(scalars_ptr), True, COLUMN_SOFTMAX, HAS_LABELS,
        )  # fmt: skip
    is_diagonal = make_diagonal_mask(diagonal_start + row, column_start + column, PAIRED, BLOCK_M, BLOCK_N)
    high, low = split(tl.where(is_diagonal, 0.0, grads))
    store_tile(grads_ptr, column_count, row, column, high)
    if grads_low_ptr is not None:
        store_tile(grads_low_ptr, column_count, row, column, low)


class _Strip(NamedTuple):
    rows: range
    columns: range
    diagonal_start: int  # the column that is on the diagonal in the first row


def _get_slice(rows: range, origin: int = 0) -> slice:
    return slice(rows.start - origin, rows.stop - origin)


class BlockedSoftmax:
    def __init__(self, contrast: Contrast) -> None:
        self.contrast, self.gpu, self.packed = contrast, contrast.gpu, contrast.packed
        self._statistics: Tensor | None = None
        self._is_normalized = False  # the kept scores have been overwritten with their softmax
        self._kept_scores: dict[_Strip, Tensor] = {}
        entry_size = 4 if contrast.precision.split_scores else 2
        row_count = len(self.packed.keys)
        if contrast.is_self:
            row_count = max(self.gpu.pad(row_count // _SELF_STRIP_COUNT), _MIN_SELF_STRIP_ROWS)
        self.strips = self._make_strips(row_count)
        entry_count = sum(len(strip.rows) * len(strip.columns) for strip in self.strips)
        # fp32 scores cannot be overwritten by their fp16 gradients.
        self._keeps_scores = can_keep_scores(self.gpu, entry_count * (6 if entry_size == 4 else 2))
        if not self._keeps_scores:
            self.strips = self._make_strips(
                min(row_count, count_strip_rows(self.gpu, len(contrast.columns), entry_size))
            )

    def _make_strips(self, row_count: int) -> list[_Strip]:
        columns = self.contrast.columns
        return [
            _Strip(rows[start : start + row_count], columns[start:] if self.contrast.is_self else columns, start)
            for rows in self.packed.query_sets
            for start in range(0, len(rows), row_count)
        ]

    def _compute_scores(self, strip: _Strip) -> Tensor:
        packed, shape = self.packed, (len(strip.rows), len(strip.columns))
        if not self.contrast.precision.split_scores:
            scores = packed.high.new_empty(shape)
            matmul(packed.high[_get_slice(strip.rows)], packed.high[_get_slice(strip.columns)].T, scores)
            return scores
        scores, tiles = packed.metadata.new_empty(shape), select_tiles(self.gpu, "scores", max(shape))
        launch(
            split_scores_kernel, (shape[1] // tiles.columns, shape[0] // tiles.rows), tiles,
            high_ptr=packed.high, low_ptr=packed.low, scores_ptr=scores, row_start=strip.rows.start,
            column_start=strip.columns.start, column_count=shape[1], DIM=packed.dim,
        )  # fmt: skip
        return scores

    def _fit_tiles(self, tiles: Tiles) -> Tiles:
        return select_tiles(self.gpu, "scores", 0) if self.gpu.architecture == "interpreter" else tiles

    def _launch_pass(self, kernel: Any, tiles: Tiles, strip: _Strip, scores: Tensor, **arguments: Any) -> None:
        packed = self.packed
        launch(
            kernel, (len(strip.columns) // tiles.columns, len(strip.rows) // tiles.rows), tiles, **arguments,
            scores_ptr=scores, metadata_ptr=packed.metadata, scalars_ptr=packed.scalars, total_rows=len(packed.high),
            row_start=strip.rows.start, column_start=strip.columns.start, column_count=len(strip.columns),
            diagonal_start=strip.diagonal_start, HAS_LABELS=self.contrast.has_labels, PAIRED=packed.is_paired,
        )  # fmt: skip

    def _merge(self, partials: Tensor, output: Tensor, accumulate: bool) -> None:
        tiles = self._fit_tiles(MERGE_TILES)
        launch(
            merge_statistics_kernel, (output.shape[2] // tiles.columns,), tiles,
            partials_ptr=partials, partial_count=partials.shape[1], partial_stride=partials.stride(1),
            output_ptr=output, output_stride=output.stride(0), accumulate=int(accumulate),
            HAS_LABELS=self.contrast.has_labels,
        )  # fmt: skip

    def compute_statistics(self, needs_query_grad: bool) -> Statistics:
        contrast, packed, tiles = self.contrast, self.packed, self._fit_tiles(STATISTICS_TILES)

        def allocate(partial_count: int, rows: range) -> Tensor:
            return packed.metadata.new_empty((1 + contrast.has_labels, partial_count, len(rows)))

        query = self._statistics = allocate(1, packed.queries)
        key = allocate(1, packed.keys) if contrast.symmetric else None
        self._is_normalized = needs_query_grad and self._keeps_scores and can_use_row_softmax(contrast)
        for index, strip in enumerate(self.strips):
            scores, rows = self._compute_scores(strip), _get_slice(strip.rows, packed.queries.start)
            if self._keeps_scores:
                self._kept_scores[strip] = scores
            if self._is_normalized:
                apply_row_softmax(contrast, scores, query[..., rows])
                continue
            row_partials = allocate(len(strip.columns) // tiles.columns, strip.rows)
            # The later rows of a symmetric matrix take these scores from this strip's columns.
            has_mirror = contrast.is_self and strip.rows.stop < packed.keys.stop
            column_partials = None
            if has_mirror or key is not None:
                column_partials = allocate(len(strip.rows) // tiles.rows, strip.columns)
            self._launch_pass(
                statistics_kernel, tiles, strip, scores,
                row_partials_ptr=row_partials, column_partials_ptr=column_partials,
            )  # fmt: skip
            self._merge(row_partials, query[..., rows], contrast.is_self and index > 0)
            if column_partials is not None and key is not None:
                self._merge(column_partials, key, index > 0)
            elif column_partials is not None:
                self._merge(column_partials[..., len(strip.rows) :], query[..., rows.stop :], index > 0)
            del scores
        return Statistics(query, key)

    def accumulate_grads(self, query: bool, key: bool, negatives: bool) -> Accumulators:
        contrast, packed = self.contrast, self.packed
        key = contrast.batch_negatives and (key or contrast.is_self)
        if not (query or key or negatives):
            return Accumulators()
        is_mean = self._is_normalized or not (key or negatives or contrast.symmetric or contrast.has_labels)

        def allocate(rows: range, is_needed: bool) -> Tensor | None:
            return packed.metadata.new_empty((1, len(rows), packed.dim)) if is_needed else None

        key_sum, negatives_sum = allocate(packed.keys, key), allocate(packed.negatives, negatives)
        query_sum = key_sum if contrast.is_self else allocate(packed.queries, query)
        for index, strip in enumerate(self.strips):
            grads = self._compute_score_grads(strip, is_mean)
            if query_sum is not None:
                output = query_sum[0, _get_slice(strip.rows, packed.queries.start)]
                self._multiply(grads, self._get_parts(strip.columns), output, contrast.is_self and index > 0)
            queries = self._get_parts(strip.rows)
            if self._is_normalized and (key or negatives):
                queries = [weight_queries(contrast, strip.rows)]
            first_key = strip.rows.stop if contrast.is_self else 0
            for rows, sums, first in ((packed.keys, key_sum, first_key), (packed.negatives, negatives_sum, 0)):
                if sums is not None and rows[first:]:
                    columns = _get_slice(rows[first:], strip.columns.start)
                    self._multiply([x[:, columns].T for x in grads], queries, sums[0, first:], index > 0)
            del grads
        return Accumulators(
            None if query_sum is None else Accumulator(query_sum, self._statistics if is_mean else None),
            None if key_sum is None or contrast.is_self else Accumulator(key_sum),
            None if negatives_sum is None else Accumulator(negatives_sum),
        )

    def _compute_score_grads(self, strip: _Strip, is_mean: bool) -> list[Tensor]:
        """Return their high part, and their low part if that is needed."""
        contrast = self.contrast
        scores = self._kept_scores.pop(strip) if self._kept_scores else self._compute_scores(strip)
        if self._is_normalized:
            return [scores]
        high = scores if scores.dtype is torch.float16 else self.packed.high.new_empty(scores.shape)
        low = high.new_empty(high.shape) if contrast.precision.split_grads else None
        self._launch_pass(
            score_grads_kernel, self._fit_tiles(SCORE_GRAD_TILES), strip, scores, grads_ptr=high, grads_low_ptr=low,
            IS_MEAN=is_mean, COLUMN_SOFTMAX=contrast.symmetric or contrast.is_self,
        )  # fmt: skip
        return [high] if low is None else [high, low]

    def _get_parts(self, rows: range) -> list[Tensor]:
        return [part[_get_slice(rows)] for part in (self.packed.high, self.packed.low) if part is not None]

    def _multiply(self, a: list[Tensor], b: list[Tensor], output: Tensor, accumulate: bool) -> None:
        """Write or add the product of two matrices to `output`. It is split if `a` has two parts."""
        products = [(a[0], b[0])] if len(a) == 1 else [(a[0], b[0]), (a[1], b[0]), (a[0], b[1])]
        for terms in map(_get_slice, self.gpu.divide_sum(range(len(b[0])))):
            for a_part, b_part in products:
                matmul(a_part[:, terms], b_part[terms], output, accumulate)
                accumulate = True
