"""Device functions that the kernels share: addressing, split operands and their products.

Tensor cores only ever see fp16. A matrix is stored as its `high` part, the entries rounded to fp16, and where more
precision is needed also as its `low` part, the remainder. Buffers are padded to whole tiles, so inner loops need no
masks.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

# Weights in [0, 1] are scaled to the top of fp16's range, where they keep 11 bits down to 2e-9.
LOG2_WEIGHT_SCALE = tl.constexpr(15.0)
WEIGHT_SCALE = tl.constexpr(32768.0)
GRAD_SCALE = tl.constexpr(16384.0)  # the same for score gradients, which lie in [-2, 2]
VECTOR_SCALE = tl.constexpr(8192.0)  # the same for the walk's vectors, whose displacements also lie in [-2, 2]
EMPTY_LSE = tl.constexpr(-1e30)  # the log-sum-exp of no terms; finite, so that differences of two are not NaN
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def make_tile_ptrs(matrix_ptr, stride, row, column, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return the addresses of a tile of a row-major matrix. The offset of its first entry has 64 bits."""
    base_ptr = matrix_ptr + (tl.cast(row, tl.int64) * stride + column)
    return base_ptr + (tl.arange(0, BLOCK_M)[:, None] * stride + tl.arange(0, BLOCK_N)[None, :])


@triton.jit
def load_tile(matrix, stride, row, column, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Load a tile of `matrix`, which is a pointer or a tensor descriptor."""
    if isinstance(matrix, tl.tensor_descriptor):
        tile = matrix.load([row, column])
    else:
        tile = tl.load(make_tile_ptrs(matrix, stride, row, column, BLOCK_M, BLOCK_N))
    return tile


@triton.jit
def store_tile(matrix, stride, row, column, tile):
    """Store a tile of `matrix`, which is a pointer or a tensor descriptor."""
    if isinstance(matrix, tl.tensor_descriptor):
        matrix.store([row, column], tile)
    else:
        tl.store(make_tile_ptrs(matrix, stride, row, column, tile.shape[0], tile.shape[1]), tile)


@triton.jit
def load_rows(high_ptr, low_ptr, rows, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """Load whole rows in fp32. `low_ptr` may be None."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = rows.to(tl.int64)[:, None] * DIM + dims
    x = tl.load(high_ptr + offsets, dims < DIM, 0.0).to(tl.float32)
    if low_ptr is not None:
        x += tl.load(low_ptr + offsets, dims < DIM, 0.0).to(tl.float32)
    return x


@triton.jit
def split(x):
    """Return the high and the low part of `x`."""
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def split_dot(a, a_low, b, b_low, acc, SPLIT: tl.constexpr):
    """Return `acc + a @ b`, to 11 bits with one dot or to about 21 with three."""
    if SPLIT:
        acc = tl.dot(a_low, b, acc)
        acc = tl.dot(a, b_low, acc)
    return tl.dot(a, b, acc)


@triton.jit
def compute_scores(
    high_ptr, low_ptr, row, column,
    SPLIT: tl.constexpr, DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Return the dot products of the rows from `row` on with those from `column` on, for any DIM."""
    scores = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, DIM, BLOCK_K):
        a = load_tile(high_ptr, DIM, row, start, BLOCK_M, BLOCK_K)
        b = load_tile(high_ptr, DIM, column, start, BLOCK_N, BLOCK_K)
        a_low, b_low = a, b
        if SPLIT:
            a_low = load_tile(low_ptr, DIM, row, start, BLOCK_M, BLOCK_K)
            b_low = load_tile(low_ptr, DIM, column, start, BLOCK_N, BLOCK_K)
        scores = split_dot(a, a_low, tl.trans(b), tl.trans(b_low), scores, SPLIT)
    return scores


@triton.jit
def get_grouped_tile(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return this program's first row and column. Concurrent programs cover eight row tiles, and so share operands."""
    row_tile, column_tile = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    return row_tile * BLOCK_M, column_tile * BLOCK_N


@triton.jit
def make_diagonal_mask(diagonal, column, PAIRED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return which entries of a tile are on the diagonal, given the diagonal's column in the tile's first row.

    With PAIRED, the diagonal consists of 2 x 2 blocks.
    """
    rows, columns = diagonal - column + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    if PAIRED:
        rows, columns = rows >> 1, columns >> 1
    return rows[:, None] == columns[None, :]


@triton.jit
def get_split_range(column_start, column_count, diagonal, BLOCK_N: tl.constexpr):
    """Divide the columns among the programs of grid axis 1.

    Returns this program's first column, the end of its columns, and the tile to peel off its loop: the one that
    contains `diagonal` if it has that one, else its last.
    """
    tile_count, index, split_count = column_count // BLOCK_N, tl.program_id(1), tl.num_programs(1)
    start = column_start + tile_count * index // split_count * BLOCK_N
    stop = column_start + tile_count * (index + 1) // split_count * BLOCK_N
    has_diagonal = (start <= diagonal) & (diagonal < stop)
    return start, stop, tl.where(has_diagonal, diagonal // BLOCK_N * BLOCK_N, stop - BLOCK_N)


@triton.jit
def clamp_max(x, limit: tl.constexpr):
    """Return a minimum that keeps NaN. On a GPU, though not in the interpreter, the default one drops it."""
    return tl.minimum(x, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def replace_zero(x):
    """Return a divisor with 1 in place of 0."""
    return tl.where(x == 0, 1.0, x)


@triton.jit
def compute_lse(exp_sum, offset):
    """Return the base-2 log-sum-exp, given the sum of `exp2(logits - offset)`."""
    return tl.where(exp_sum == 0, EMPTY_LSE, tl.log2(replace_zero(exp_sum)) + offset)


@triton.jit
def merge_lse(a, b):
    """Return the base-2 log-sum-exp of the terms of two log-sum-exps."""
    offset = tl.maximum(a, b)
    return offset + tl.log2(tl.exp2(a - offset) + tl.exp2(b - offset))
