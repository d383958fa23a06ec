"""The kernel of one walk step.

The walk tracks its displacement u_t = (M^t - I) x, by u_1 = (M - I) x and u_(t+1) = M u_t + u_1. The diagonal drops
out of u_1, so a row without neighbors stays exactly where it is, and rounding u_t to fp16 errs in proportion to the
displacement, not to x.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from .pack import AFFINITY_BIAS, DECAY, load_metadata
from .primitives import (
    VECTOR_SCALE,
    WEIGHT_SCALE,
    get_split_range,
    load_tile,
    make_diagonal_mask,
    make_tile_ptrs,
    split,
    store_tile,
)


@triton.jit
def _load_parts(high_ptr, low_ptr, stride, row, column, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    x = load_tile(high_ptr, stride, row, column, BLOCK_M, BLOCK_N).to(tl.float32)
    if low_ptr is not None:
        x += load_tile(low_ptr, stride, row, column, BLOCK_M, BLOCK_N).to(tl.float32)
    return x


@triton.jit
def _store_parts(high_ptr, low_ptr, stride, row, column, x):
    high, low = split(x)
    store_tile(high_ptr, stride, row, column, high)
    if low_ptr is not None:
        store_tile(low_ptr, stride, row, column, low)


@triton.jit
def _stream_tile(
    acc, row_sum, a, row_bias, graph, metadata, total_rows, scale, source, source_low, matrix, padded_n, row, local_row,
    column, MASK_DIAGONAL: tl.constexpr, COMPUTE_SUMS: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Compute a tile of the heat kernel and multiply it with `source`, or with the graph itself if that is None."""
    b = load_tile(graph, a.shape[1], column, 0, BLOCK_N, a.shape[1])
    column_bias = load_metadata(metadata, total_rows, AFFINITY_BIAS, column, BLOCK_N)
    weights = tl.exp2(tl.dot(a, tl.trans(b)) * scale + column_bias[None, :] + row_bias[:, None])
    if MASK_DIAGONAL:
        weights = tl.where(make_diagonal_mask(row, column, False, a.shape[0], BLOCK_N), 0.0, weights)
    weights = weights.to(tl.float16)
    if matrix is not None:
        store_tile(matrix, padded_n, local_row, column, weights)
    if COMPUTE_SUMS:  # summing the rounded weights makes each row of M sum to 1 exactly
        row_sum += tl.sum(weights.to(tl.float32), 1)
    if source is not None:
        b = load_tile(source, acc.shape[1], column, 0, BLOCK_N, acc.shape[1])
    if source_low is not None:
        acc = tl.dot(weights, load_tile(source_low, acc.shape[1], column, 0, BLOCK_N, acc.shape[1]), acc)
    return tl.dot(weights, b, acc), row_sum


@triton.jit(do_not_specialize=["partial_count"])
def step_kernel(
    graph_ptr, graph, metadata_ptr, metadata, scalars_ptr, total_rows, matrix, source, source_low, padded_n,
    row_start, column_start, column_count, partials_ptr, partial_sums_ptr, partial_count,
    source_ptr, source_low_ptr, first_ptr, first_low_ptr, target_ptr, target_low_ptr, row_sums_ptr,
    x_high_ptr, x_low_ptr, next_high_ptr, next_low_ptr, max_abs_ptr, degrees_ptr, displacement_ptr,
    PRODUCT: tl.constexpr, FINISH: tl.constexpr, ACCUMULATE: tl.constexpr, PEEL: tl.constexpr,
    COMPUTE_SUMS: tl.constexpr, IS_NORMALIZED: tl.constexpr, ADD_DISPLACEMENT: tl.constexpr,
    GRAPH_DIM: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Multiply a tile of rows of the heat kernel with the source, and either FINISH the step or store that partial.

    PRODUCT is "streamed" to compute the weights, and keep them if there is a `matrix`; "stored" to load them from it;
    or "partials" to add partial products in order. Grid axis 1 splits the columns of the heat kernel.

    A finished step goes to `target_ptr` in fp16, or if it is the last to `displacement_ptr` in fp32, and then x plus
    the displacement may go to `next_high_ptr` and `next_low_ptr`. x is scaled by VECTOR_SCALE / `max_abs_ptr` if that
    is given, and else consists of unit rows. Every low part may be None.
    """
    CHUNK_COUNT: tl.constexpr = DIM // BLOCK_D
    local_row, first_dim = tl.program_id(0) // CHUNK_COUNT * BLOCK_M, tl.program_id(0) % CHUNK_COUNT * BLOCK_D
    row, row_count = row_start + local_row, tl.num_programs(0) // CHUNK_COUNT * BLOCK_M
    local_rows = local_row + tl.arange(0, BLOCK_M)
    acc, row_sum = tl.zeros((BLOCK_M, BLOCK_D), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    start, stop, peeled = get_split_range(column_start, column_count, row, BLOCK_N)
    if PEEL:
        stop -= BLOCK_N
    tl.assume(stop > start)  # a path around the loop can make ptxas serialize Hopper's asynchronous dots
    if PRODUCT == "streamed":
        scale = 2 * tl.load(scalars_ptr + DECAY)
        a = load_tile(graph_ptr, GRAPH_DIM, row, 0, BLOCK_M, GRAPH_DIM)
        row_bias = load_metadata(metadata_ptr, total_rows, AFFINITY_BIAS, row, BLOCK_M)
        for position in range(start, stop, BLOCK_N):
            column = position + (position >= peeled) * BLOCK_N if PEEL else position
            acc, row_sum = _stream_tile(
                acc, row_sum, a, row_bias, graph, metadata, total_rows, scale, source, source_low, matrix, padded_n,
                row, local_row, column, not PEEL, COMPUTE_SUMS, BLOCK_N,
            )  # fmt: skip
        if PEEL:
            acc, row_sum = _stream_tile(
                acc, row_sum, a, row_bias, graph, metadata, total_rows, scale, source, source_low, matrix, padded_n,
                row, local_row, peeled, True, COMPUTE_SUMS, BLOCK_N,
            )  # fmt: skip
    elif PRODUCT == "stored":
        for column in range(start, stop, BLOCK_N):
            weights = load_tile(matrix, padded_n, local_row, column, BLOCK_M, BLOCK_N)
            if source_low is not None:
                acc = tl.dot(weights, load_tile(source_low, DIM, column, first_dim, BLOCK_N, BLOCK_D), acc)
            acc = tl.dot(weights, load_tile(source, DIM, column, first_dim, BLOCK_N, BLOCK_D), acc)
    else:
        for first_index in range(0, partial_count, 4):
            for offset in tl.static_range(4):  # four loads in flight
                first_row = (first_index + offset) * row_count
                exists = first_row + local_rows < partial_count * row_count
                ptrs = make_tile_ptrs(partials_ptr, DIM, first_row + local_row, first_dim, BLOCK_M, BLOCK_D)
                acc += tl.load(ptrs, exists[:, None], 0.0)
                if COMPUTE_SUMS:
                    row_sum += tl.load(partial_sums_ptr + first_row + local_rows, exists, 0.0)

    if FINISH:
        if COMPUTE_SUMS:
            row_sum *= 1 / WEIGHT_SCALE
            tl.store(row_sums_ptr + row_start + local_rows, row_sum)
        else:
            row_sum = tl.load(row_sums_ptr + row_start + local_rows)
        inverse_degree = 1.0 if IS_NORMALIZED else 1 / (1 + row_sum[:, None])
        GAIN: tl.constexpr = VECTOR_SCALE if max_abs_ptr is None else 1.0
        current = _load_parts(source_ptr, source_low_ptr, DIM, row, first_dim, BLOCK_M, BLOCK_D)
        if first_ptr is None:
            acc = (acc * (1 / WEIGHT_SCALE) - row_sum[:, None] * current) * (inverse_degree * GAIN)
        else:
            acc = (acc * (1 / WEIGHT_SCALE) + current) * inverse_degree
            acc += _load_parts(first_ptr, first_low_ptr, DIM, row, first_dim, BLOCK_M, BLOCK_D)
        if displacement_ptr is None:
            _store_parts(target_ptr, target_low_ptr, DIM, row, first_dim, acc)
        else:
            acc *= 1 / GAIN
            if x_low_ptr is not None and source_low_ptr is None:
                # The products saw only the high part. A row leaves its own low part behind as it moves, while the
                # low parts of its neighbors average out.
                low = load_tile(x_low_ptr, DIM, row, first_dim, BLOCK_M, BLOCK_D).to(tl.float32)
                acc -= row_sum[:, None] * inverse_degree * low
            if next_high_ptr is not None:
                x = _load_parts(x_high_ptr, x_low_ptr, DIM, row, first_dim, BLOCK_M, BLOCK_D)
                _store_parts(next_high_ptr, next_low_ptr, DIM, row, first_dim, x + acc)
            if max_abs_ptr is not None:
                acc *= tl.load(max_abs_ptr) * (1 / VECTOR_SCALE)
            if degrees_ptr is not None:
                acc *= 1 + tl.load(degrees_ptr + row_start + local_rows)[:, None]
            if ADD_DISPLACEMENT:
                acc += load_tile(displacement_ptr, DIM, row, first_dim, BLOCK_M, BLOCK_D)
            store_tile(displacement_ptr, DIM, row, first_dim, acc)
    else:
        first_row = tl.program_id(1) * row_count
        if ACCUMULATE:
            acc += load_tile(partials_ptr, DIM, first_row + local_row, first_dim, BLOCK_M, BLOCK_D)
        store_tile(partials_ptr, DIM, first_row + local_row, first_dim, acc)
        if COMPUTE_SUMS:
            if ACCUMULATE:
                row_sum += tl.load(partial_sums_ptr + first_row + local_rows)
                tl.debug_barrier()  # several threads read each entry that one of them overwrites
            tl.store(partial_sums_ptr + first_row + local_rows, row_sum)
