"""The heat kernel as a matrix in memory, and the powers of its transition matrix M.

Every matrix here holds WEIGHT_SCALE times its entries in fp16. A heat kernel is stored without its diagonal of ones.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from .cost_model import MIN_SPLIT_SIGMA
from .launch import launch, matmul
from .pack import AFFINITY_BIAS, DECAY, IS_SINGLE, PackedRows
from .primitives import (
    LOG2_E,
    LOG2_WEIGHT_SCALE,
    WEIGHT_SCALE,
    clamp_max,
    compute_scores,
    get_grouped_tile,
    make_diagonal_mask,
    store_tile,
)
from .tiles import Hardware, Tiles, select_row_tiles, select_tiles

_MAX_SPLIT_DECAY = tl.constexpr(LOG2_E.value / MIN_SPLIT_SIGMA)


@triton.jit
def _load_feature(high_ptr, low_ptr, rows, index, DIM: tl.constexpr):
    offsets = rows.to(tl.int64) * DIM + index
    return tl.load(high_ptr + offsets).to(tl.float32) + tl.load(low_ptr + offsets).to(tl.float32)


@triton.jit
def _store_weights(exponents, matrix_ptr, partial_sums_ptr, padded_n, row_start, local_row, column):
    BLOCK_M: tl.constexpr = exponents.shape[0]
    is_diagonal = make_diagonal_mask(row_start + local_row, column, False, BLOCK_M, exponents.shape[1])
    weights = tl.where(is_diagonal, 0.0, tl.exp2(exponents)).to(tl.float16)
    if matrix_ptr is not None:
        store_tile(matrix_ptr, padded_n, local_row, column, weights)
    # Summing the rounded weights makes each row of M sum to 1 exactly.
    tl.store(partial_sums_ptr + local_row + tl.arange(0, BLOCK_M), tl.sum(weights.to(tl.float32), 1))


@triton.jit
def affinity_kernel(
    high_ptr, low_ptr, metadata_ptr, scalars_ptr, total_rows, matrix_ptr, partial_sums_ptr, row_start, padded_n,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """One tile of the heat kernel and its row sums, as precisely as sigma requires. Without `low_ptr`, one dot does."""
    local_row, column = get_grouped_tile(BLOCK_M, BLOCK_N)
    row, columns = row_start + local_row, column + tl.arange(0, BLOCK_N)
    partial_sums_ptr += column // BLOCK_N * tl.num_programs(1) * BLOCK_M
    decay, bias_ptr = tl.load(scalars_ptr + DECAY), metadata_ptr + AFFINITY_BIAS * total_rows
    BLOCK_K: tl.constexpr = 64 if DIM > 64 else DIM
    SPLIT_BLOCK_K: tl.constexpr = 32 if DIM > 32 else DIM
    if low_ptr is None or decay <= _MAX_SPLIT_DECAY:
        if low_ptr is None or tl.load(scalars_ptr + IS_SINGLE) != 0:
            scores = compute_scores(high_ptr, None, row, column, False, DIM, BLOCK_M, BLOCK_N, BLOCK_K)
        else:
            scores = compute_scores(high_ptr, low_ptr, row, column, True, DIM, BLOCK_M, BLOCK_N, SPLIT_BLOCK_K)
        exponents = scores * (2 * decay) + tl.load(bias_ptr + columns)[None, :]
        exponents = clamp_max(exponents + tl.load(bias_ptr + row + tl.arange(0, BLOCK_M))[:, None], LOG2_WEIGHT_SCALE)
        _store_weights(exponents, matrix_ptr, partial_sums_ptr, padded_n, row_start, local_row, column)
    else:
        for first_row in range(local_row, local_row + BLOCK_M, 32):  # 32 rows at a time, to save registers
            rows = row_start + first_row + tl.arange(0, 32)
            is_masked = tl.load(bias_ptr + rows)[:, None] + tl.load(bias_ptr + columns)[None, :] == -float("inf")
            exact_exponents = tl.where(is_masked, -float("inf"), LOG2_WEIGHT_SCALE)
            for index in range(DIM):
                differences = _load_feature(high_ptr, low_ptr, rows, index, DIM)[:, None]
                differences -= _load_feature(high_ptr, low_ptr, columns, index, DIM)[None, :]
                exact_exponents -= decay * differences * differences
            _store_weights(exact_exponents, matrix_ptr, partial_sums_ptr, padded_n, row_start, first_row, column)


@triton.jit(do_not_specialize=["partial_count"])
def row_sums_kernel(partial_sums_ptr, partial_count, row_sums_ptr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    rows, row_count = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.num_programs(0) * BLOCK_N
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, partial_count, BLOCK_M):
        indices = start + tl.arange(0, BLOCK_M)[:, None]
        total += tl.load(partial_sums_ptr + indices * row_count + rows[None, :], indices < partial_count, 0.0)
    tl.store(row_sums_ptr + rows, tl.sum(total, 0) * (1 / WEIGHT_SCALE))


def compute_affinity(gpu: Hardware, graph: PackedRows, rows: range, matrix: Tensor | None, row_sums: Tensor) -> None:
    """Write `rows` of the heat kernel to `matrix` if there is one, and their sums to those rows of `row_sums`."""
    padded_n = len(graph.keys)
    tiles = select_tiles(gpu, "scores", padded_n)
    partial_sums = row_sums.new_empty((padded_n // tiles.columns, len(rows)))
    launch(
        affinity_kernel, (len(partial_sums), len(rows) // tiles.rows), tiles, **graph.get_arguments(),
        matrix_ptr=matrix, partial_sums_ptr=partial_sums, row_start=rows.start, padded_n=padded_n,
    )  # fmt: skip
    tiles = Tiles(32, 64, 4, 1)
    launch(
        row_sums_kernel, (len(rows) // tiles.columns,), tiles,
        partial_sums_ptr=partial_sums, partial_count=len(partial_sums), row_sums_ptr=row_sums[rows.start :],
    )  # fmt: skip


@triton.jit
def normalize_rows_kernel(
    source_ptr, target_ptr, row_sums_ptr, padded_n,
    ADD_IDENTITY: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Scale rows to sum to 1. With `row_sums_ptr`, then drop the diagonal and store the sums of the rest."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    offsets = rows.to(tl.int64)[:, None] * padded_n
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, padded_n, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)[None, :]
        total += tl.load(source_ptr + offsets + columns, columns < padded_n, 0.0).to(tl.float32)
    scale = 1 / (tl.sum(total, 1) * (1 / WEIGHT_SCALE) + (1.0 if ADD_IDENTITY else 0.0))
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, padded_n, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)[None, :]
        x = tl.load(source_ptr + offsets + columns, columns < padded_n, 0.0).to(tl.float32)
        if row_sums_ptr is not None:
            x = tl.where(rows[:, None] == columns, 0.0, x)
        elif ADD_IDENTITY:
            x = tl.where(rows[:, None] == columns, WEIGHT_SCALE, x)
        weights = (x * scale[:, None]).to(tl.float16)
        total += weights.to(tl.float32)
        tl.store(target_ptr + offsets + columns, weights, columns < padded_n)
    if row_sums_ptr is not None:
        tl.store(row_sums_ptr + rows, tl.sum(total, 1) * (1 / WEIGHT_SCALE))


def compute_power(gpu: Hardware, affinity: Tensor, steps: int, row_sums: Tensor | None = None) -> Tensor:
    """Return M^steps by repeated squaring, overwriting the heat kernel `affinity`.

    Every product is normalized, so rounding does not compound. With `row_sums`, the result has no diagonal, and its
    row sums are written there.
    """
    tiles = select_row_tiles(gpu, min(1024, len(affinity)))

    def normalize(source: Tensor, target: Tensor, is_last: bool) -> Tensor:
        launch(
            normalize_rows_kernel, (len(source) // tiles.rows,), tiles, source_ptr=source, target_ptr=target,
            row_sums_ptr=row_sums if is_last else None, padded_n=len(source), ADD_IDENTITY=source is affinity,
        )  # fmt: skip
        return target

    power = base = normalize(affinity, affinity, steps == 1)
    if steps > 1:
        target, product = affinity.new_empty(affinity.shape), affinity.new_empty(affinity.shape, dtype=torch.float32)
        is_square = [square for bit in bin(steps)[3:] for square in ([True, False] if bit == "1" else [True])]
        for index, square in enumerate(is_square, 1):
            matmul(power, power if square else base, product)
            power = normalize(product, target, index == len(is_square))
    return power
