"""The blocked softmax in one pass over the scores, for a loss in one direction whose rows fit in registers."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .pack import LOGIT_BIAS, SOFTMAX_COEFFICIENT
from .primitives import EMPTY_LSE, GRAD_SCALE, compute_lse, load_rows, replace_zero
from .softmax import Contrast, load_grad_gain, load_log2_scale
from .tiles import Tiles, next_power_of_2, select_row_tiles

MAX_COLUMN_COUNT = 32768


@triton.jit(do_not_specialize=["n", "negatives_stop"])
def row_softmax_kernel(
    scores_ptr, metadata_ptr, scalars_ptr, total_rows, lse_ptr, column_start, column_count, n, padded_n, negatives_stop,
    HAS_MASK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Store the lse of some rows of one query set, and overwrite their scores with GRAD_SCALE times their softmax."""
    rows, offsets = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
    columns, in_bounds = column_start + offsets, offsets < column_count
    ptrs = scores_ptr + rows.to(tl.int64)[:, None] * column_count + offsets
    logits = tl.load(ptrs, in_bounds, 0.0).to(tl.float32) * load_log2_scale(scalars_ptr)
    if HAS_MASK:  # the biases take twice the bytes of the scores, so padding alone is found by its indices
        logits += tl.load(metadata_ptr + total_rows * LOGIT_BIAS + columns, in_bounds, -float("inf"))
    else:
        logits = tl.where((columns < n) | ((padded_n <= columns) & (columns < negatives_stop)), logits, -float("inf"))
    logits = tl.where(columns == rows[:, None], -float("inf"), logits)
    offset = tl.maximum(tl.max(logits, 1), EMPTY_LSE)
    weights = tl.exp2(logits - offset[:, None])
    exp_sum = tl.sum(weights, 1)
    tl.store(lse_ptr + rows, compute_lse(exp_sum, offset))
    tl.store(ptrs, (weights * (1 / replace_zero(exp_sum) * GRAD_SCALE)[:, None]).to(tl.float16), in_bounds)


def can_use_row_softmax(contrast: Contrast) -> bool:
    has_column_terms = contrast.symmetric or contrast.is_self or contrast.has_labels
    return not (has_column_terms or contrast.precision.split_scores) and len(contrast.columns) <= MAX_COLUMN_COUNT


def apply_row_softmax(contrast: Contrast, scores: Tensor, lse: Tensor) -> None:
    """Overwrite the `scores` of one whole query set with their softmax, and write their log-sum-exps to `lse`."""
    gpu, packed, width = contrast.gpu, contrast.packed, next_power_of_2(scores.shape[1])
    max_warps = 16 if isinstance(gpu.architecture, str) else 32  # AMD's warps are twice as wide
    tiles = Tiles(
        gpu.padding if gpu.architecture == "interpreter" else 1, width, min(max_warps, max(4, width // 1024)), 1
    )
    launch(
        row_softmax_kernel, (len(scores) // tiles.rows,), tiles,
        scores_ptr=scores, metadata_ptr=packed.metadata, scalars_ptr=packed.scalars, total_rows=len(packed.high),
        lse_ptr=lse, column_start=contrast.columns.start, column_count=scores.shape[1], n=packed.n,
        padded_n=len(packed.keys), negatives_stop=packed.negatives.start + packed.negative_count,
        HAS_MASK=packed.has_mask,
    )  # fmt: skip


@triton.jit
def weight_queries_kernel(
    high_ptr, low_ptr, metadata_ptr, scalars_ptr, total_rows, row_start, output_ptr,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    rows, dims = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
    coefficients = tl.load(metadata_ptr + total_rows * SOFTMAX_COEFFICIENT + row_start + rows)
    weights = coefficients * (load_grad_gain(scalars_ptr) / GRAD_SCALE)
    queries = load_rows(high_ptr, low_ptr, row_start + rows, DIM, BLOCK_N) * weights[:, None]
    tl.store(output_ptr + rows.to(tl.int64)[:, None] * DIM + dims, queries.to(tl.float16), dims < DIM)


def weight_queries(contrast: Contrast, rows: range) -> Tensor:
    """Return the queries in `rows` times their coefficients, which the softmax leaves out, relative to the largest."""
    packed, tiles = contrast.packed, select_row_tiles(contrast.gpu, contrast.packed.dim)
    output = packed.high.new_empty((len(rows), packed.dim))
    launch(
        weight_queries_kernel, (len(rows) // tiles.rows,), tiles, **packed.get_arguments(),
        row_start=rows.start, output_ptr=output,
    )  # fmt: skip
    return output
