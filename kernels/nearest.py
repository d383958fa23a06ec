"""Each row's nearest neighbor, from which `sigma="auto"` is computed."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from .cost_model import MIN_SINGLE_SIGMA
from .launch import launch
from .pack import AFFINITY_BIAS, DECAY, INVERSE_NORM, pack
from .primitives import LOG2_WEIGHT_SCALE, compute_scores, get_grouped_tile, make_diagonal_mask
from .tiles import Hardware, select_tiles


@triton.jit
def _load_squared_norms(metadata_ptr, scalars_ptr, total_rows, rows):
    """Return those of the high parts, with which a distance's error shrinks with the distance.

    A masked row gets infinity, and a zero row 1, which ranks it by its cosine of 0.
    """
    bias = tl.load(metadata_ptr + AFFINITY_BIAS * total_rows + rows)
    squared_norms = (bias - LOG2_WEIGHT_SCALE / 2) / -tl.load(scalars_ptr + DECAY)
    return squared_norms + tl.where(tl.load(metadata_ptr + INVERSE_NORM * total_rows + rows) == 0, 1.0, 0.0)


@triton.jit
def nearest_kernel(
    high_ptr, low_ptr, metadata_ptr, scalars_ptr, total_rows, nearest_ptr, row_start,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Lower each row's int64, whose high half is a squared distance and low half an index, to this tile's least."""
    local_row, column = get_grouped_tile(BLOCK_M, BLOCK_N)
    row, local_rows, local_columns = row_start + local_row, local_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    BLOCK_K: tl.constexpr = 64 if DIM > 64 else DIM
    distances = -2 * compute_scores(high_ptr, None, row, column, False, DIM, BLOCK_M, BLOCK_N, BLOCK_K)
    distances += _load_squared_norms(metadata_ptr, scalars_ptr, total_rows, row_start + local_rows)[:, None]
    distances += _load_squared_norms(metadata_ptr, scalars_ptr, total_rows, column + local_columns)[None, :]
    distances = tl.where(make_diagonal_mask(row, column, False, BLOCK_M, BLOCK_N), float("inf"), tl.abs(distances))
    # Nonnegative floats are ordered as their bits, the lowest of which make room for the column.
    least = tl.min(distances.to(tl.int32, bitcast=True) & -BLOCK_N | local_columns[None, :], 1)
    index = column + (least & (BLOCK_N - 1))
    tl.atomic_min(nearest_ptr + local_rows, least.to(tl.int64) << 32 | index, sem="relaxed")


def run_nearest_search(*, gpu: Hardware, z: Tensor, mask: Tensor | None, rows: range, nearest: Tensor) -> list[Tensor]:
    """Lower `nearest`, which has an int64 for each of `rows`, as `nearest_kernel` does."""
    packed = pack(gpu, z, has_low=False, mask=mask, sigma=MIN_SINGLE_SIGMA, allow_single=True)
    tiles = select_tiles(gpu, "scores", len(packed.keys))
    launch(
        nearest_kernel, (len(packed.keys) // tiles.columns, len(rows) // tiles.rows), tiles, **packed.get_arguments(),
        nearest_ptr=nearest, row_start=rows.start,
    )  # fmt: skip
    return []
