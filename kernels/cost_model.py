"""How to compute a call: the precision of its products and the strategy of its walk."""

from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from .tiles import MAX_FUSED_DIM, Hardware, pad_dim

# The heat kernel multiplies the error of a dot product by 2 / sigma. Below the first sigma its dot products are split,
# and below the second it sums squared differences in fp32.
MIN_SINGLE_SIGMA, MIN_SPLIT_SIGMA = 0.02, 1e-3
MIN_SINGLE_DIM = 32  # below this width, rounding errors no longer average out within a dot product
_MIN_SINGLE_ROWS = 512  # and below this row count, within a weighted sum of rows
_MIN_BOUNDED_TEMPERATURE = 0.1

# Rates that were measured on an H100, per second. Only their ratios matter.
MATMUL_RATE = 610e12  # FLOP of a library matmul with one dimension of 768
FUSED_RATE = 480e12  # FLOP of a Triton kernel that takes one exponential between two dots
MEMORY_RATE = 2.7e12  # bytes
LAUNCH_SECONDS = 3e-6
_FILLING_SLOWDOWN = 1.15  # of a streamed step that also stores its weights


class Precision(NamedTuple):
    """The precision of the softmax."""

    has_low: bool  # unit rows keep their low part, for the terms that are computed in fp32
    split_scores: bool
    split_grads: bool  # the products of the score gradients with the rows
    # Every weight, relative to the largest possible one, is a normal fp16 number, so no running maximum is needed.
    is_bounded: bool


def _is_small(n: int, d: int) -> bool:
    """Return whether every product must be split, whatever the dtype."""
    return d < MIN_SINGLE_DIM or n < _MIN_SINGLE_ROWS


def select_precision(is_fp32: bool, temperature: float | Tensor, n: int, d: int) -> Precision:
    """Select by the embeddings' dtype. The host does not know the value of a tensor `temperature`."""
    is_bounded = isinstance(temperature, float) and temperature >= _MIN_BOUNDED_TEMPERATURE
    if _is_small(n, d):
        return Precision(has_low=True, split_scores=True, split_grads=True, is_bounded=False)
    return Precision(is_fp32, split_scores=is_fp32 and not is_bounded, split_grads=False, is_bounded=is_bounded)


def count_strip_rows(gpu: Hardware, column_count: int, entry_size: int) -> int:
    """Return how many rows of a matrix that is not kept are computed at once: 512 MiB on a GPU of 64 GiB or more."""
    row_count = min(2**29, gpu.memory // 64) // (column_count * entry_size)
    return max(1, row_count // gpu.padding) * gpu.padding


def can_keep_scores(gpu: Hardware, byte_count: int) -> bool:
    """Return whether scores may stay in memory between two passes of one call."""
    return byte_count <= gpu.memory // 16


class WalkPlan(NamedTuple):
    steps: int
    strategy: str
    is_single: bool  # the heat kernel is known to need only one fp16 dot per tile
    is_fused: bool  # and its rows are narrow enough for the step kernel to compute it
    split_vectors: bool  # each step multiplies both parts of the vectors
    # The same for the transposed walk. On nearly collapsed rows, its displacement is far larger than the gradient.
    split_transposed: bool


def plan_walk(
    gpu: Hardware,
    shape: tuple[int, int],
    graph_d: int,
    sigma: float | Tensor,
    steps: int,
    *,
    is_fp32: bool,
    strategy: str | None,
    row_count: int | None = None,
) -> WalkPlan:
    """Plan a walk of vectors of `shape`, or of `row_count` of their rows. A `strategy` overrides the cost model."""
    n, d = shape
    is_single = isinstance(sigma, float) and sigma >= MIN_SINGLE_SIGMA and graph_d >= MIN_SINGLE_DIM
    is_fused = is_single and max(d, graph_d) <= MAX_FUSED_DIM
    if strategy is None:
        sizes = gpu.pad(row_count or n), gpu.pad(n), pad_dim(d), pad_dim(graph_d)
        strategy = _select_strategy(gpu, *sizes, is_single, is_fused, steps)
    return WalkPlan(steps, strategy, is_single, is_fused, _is_small(n, d), is_fp32 or _is_small(n, d))


@lru_cache(maxsize=1024)
def _select_strategy(
    gpu: Hardware, row_count: int, n: int, dim: int, graph_dim: int, is_single: bool, is_fused: bool, steps: int
) -> str:
    """Return the fastest strategy whose matrices take at most 1/32 of the device's memory."""

    def estimate_seconds(flop_per_entry: int, rate: float, bytes_per_entry: int) -> float:
        return LAUNCH_SECONDS + row_count * n * max(flop_per_entry / rate, bytes_per_entry / MEMORY_RATE)

    stored_step = estimate_seconds(2 * dim, MATMUL_RATE, 2)
    if is_fused:
        # A small batch splits its columns, and adds the partial results in a second launch.
        streamed_step = estimate_seconds(2 * (dim + graph_dim), FUSED_RATE, 0) + LAUNCH_SECONDS
        first_step = _FILLING_SLOWDOWN * max(streamed_step, stored_step)
    else:
        first_step = streamed_step = stored_step + estimate_seconds((2 if is_single else 6) * graph_dim, FUSED_RATE, 2)
    seconds = {"streaming": steps * streamed_step}
    matrix_count = gpu.memory / 32 / (2 * row_count * n)
    if matrix_count >= 1:
        seconds["cached"] = first_step + (steps - 1) * stored_step
    if matrix_count >= 4 and row_count == n:
        normalization = estimate_seconds(0, MATMUL_RATE, 6)
        product = estimate_seconds(2 * n, MATMUL_RATE, 8) + normalization
        product_count = steps.bit_length() + steps.bit_count() - 2
        seconds["squaring"] = first_step + stored_step + 2 * normalization + product_count * product
    return min(seconds, key=seconds.__getitem__)
