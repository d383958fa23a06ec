"""Normalize, mask, pad and split the inputs, in one launch. The same launch puts the scalar settings in memory."""

# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .cost_model import MIN_SINGLE_DIM, MIN_SINGLE_SIGMA
from .launch import launch
from .primitives import LOG2_E, LOG2_WEIGHT_SCALE, replace_zero, split
from .tiles import Hardware, pad_dim, select_row_tiles

# The rows of `PackedRows.metadata`. The biases are -inf for masked rows and padding.
LOGIT_BIAS = tl.constexpr(0)  # 0
AFFINITY_BIAS = tl.constexpr(1)  # the row's term in the heat kernel's exponent
INVERSE_NORM = tl.constexpr(2)  # 0 if the row gets no gradient
LABEL = tl.constexpr(3)  # -1 if it has none
# These start at 0, and are set for the rows that have a softmax. The positive on the diagonal is not part of the lse.
LSE = tl.constexpr(4)  # in base 2
SOFTMAX_COEFFICIENT = tl.constexpr(5)  # the score gradient is this times exp2(logit - LSE),
LABEL_COEFFICIENT = tl.constexpr(6)  # less this where the labels are equal
POSITIVE_COEFFICIENT = tl.constexpr(7)  # minus the gradient of the positive's score
_METADATA_COUNT = tl.constexpr(8)

# The entries of `PackedRows.scalars`. A setting that is out of range is NaN.
LOGIT_SCALE = tl.constexpr(0)  # 1 / temperature
WALK_WEIGHT = tl.constexpr(1)  # 1 - alpha
DECAY = tl.constexpr(2)  # the heat kernel is exp2(-DECAY * squared distance)
IS_SINGLE = tl.constexpr(3)  # nonzero if the heat kernel is that of the high parts
# Maxima of magnitudes, which start at 0. Their atomic updates give the same result in any order.
MAX_COEFFICIENT = tl.constexpr(4)
MAX_WEIGHTED_QUERY = tl.constexpr(5)
_SCALAR_COUNT = 6

_MIN_SINGLE_SIGMA = tl.constexpr(MIN_SINGLE_SIGMA * (1 - 1e-6))  # a sigma at the limit is rounded to fp32 too


class PackedRows(NamedTuple):
    """Unit rows in fp16: the keys, the negatives, then each set of queries, each part padded to whole tiles."""

    high: Tensor  # (row count, dim)
    low: Tensor | None
    metadata: Tensor  # (_METADATA_COUNT, row count)
    scalars: Tensor
    n: int
    negative_count: int
    has_mask: bool
    keys: range
    negatives: range
    queries: range  # `keys` itself where the rows are contrasted with each other
    is_paired: bool  # rows 2i and 2i + 1 are the input's rows i and i + n / 2

    @property
    def dim(self) -> int:
        return self.high.shape[1]

    @property
    def query_sets(self) -> list[range]:
        return [self.queries[start : start + len(self.keys)] for start in range(0, len(self.queries), len(self.keys))]

    def get_arguments(self) -> dict[str, Any]:
        """Return the arguments by which kernels receive these rows."""
        return {
            "high_ptr": self.high,
            "low_ptr": self.low,
            "metadata_ptr": self.metadata,
            "scalars_ptr": self.scalars,
            "total_rows": len(self.high),
            "DIM": self.dim,
        }


@triton.jit
def load_metadata(metadata, total_rows, INDEX: tl.constexpr, row, BLOCK: tl.constexpr):
    """Load one kind of metadata of consecutive rows, through a pointer or a one-dimensional tensor descriptor.

    In a pipelined loop a pointer costs each thread one copy for each of its columns, and a descriptor one for the tile.
    """
    if isinstance(metadata, tl.tensor_descriptor):
        values = metadata.load([total_rows * INDEX + row])
    else:
        values = tl.load(metadata + total_rows * INDEX + row + tl.arange(0, BLOCK))
    return values


@triton.jit
def get_input_rows(rows, n, PAIRED: tl.constexpr):
    """Return the input's row indices for packed rows below `n`."""
    if PAIRED:
        rows = (rows & 1) * (n // 2) + (rows >> 1)
    return rows.to(tl.int64)


@triton.jit
def _load_setting(value, value_ptr):
    if value_ptr is not None:
        value = tl.load(value_ptr)
    return tl.cast(value, tl.float32)


@triton.jit
def _load_input(x_ptr, row_stride, column_stride, mask_ptr, labels_ptr, rows, n, dims, d, PAIRED: tl.constexpr):
    is_valid, rows = rows < n, get_input_rows(rows, n, PAIRED)
    if mask_ptr is not None:
        is_valid = is_valid & (tl.load(mask_ptr + rows, is_valid, 0) != 0)
    labels = tl.full(rows.shape, -1, tl.int32)
    if labels_ptr is not None:
        labels = tl.load(labels_ptr + rows, is_valid, -1)
    x_ptrs = x_ptr + rows[:, None] * row_stride + dims.to(tl.int64) * column_stride
    return tl.load(x_ptrs, is_valid[:, None] & (dims < d), 0.0).to(tl.float32), is_valid, labels


@triton.jit(do_not_specialize=["n", "negative_count"])
def pack_kernel(
    key_ptr, key_row_stride, key_column_stride,
    negatives_ptr, negative_row_stride, negative_column_stride,
    query_ptr, query_set_stride, query_row_stride, query_column_stride,
    mask_ptr, labels_ptr, n, negative_count, d, padded_n, query_start,
    scale, scale_ptr, alpha, alpha_ptr, sigma, sigma_ptr,
    high_ptr, low_ptr, metadata_ptr, scalars_ptr, total_rows,
    SCALE_IS_TEMPERATURE: tl.constexpr, ALLOW_SINGLE: tl.constexpr, PAIRED: tl.constexpr,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    row, dims = tl.program_id(0) * BLOCK_M, tl.arange(0, BLOCK_N)[None, :]
    rows = row + tl.arange(0, BLOCK_M)
    x, is_valid, labels = _load_input(
        key_ptr, key_row_stride, key_column_stride, mask_ptr, labels_ptr, rows, n, dims, d, PAIRED
    )
    if negatives_ptr is not None:  # noqa: SIM102
        if (padded_n <= row) & (row < query_start):
            x, is_valid, labels = _load_input(
                negatives_ptr, negative_row_stride, negative_column_stride, None, None,
                rows - padded_n, negative_count, dims, d, False,
            )  # fmt: skip
    if query_ptr is not None:  # noqa: SIM102
        if query_start <= row:
            set_index = (row - query_start) // padded_n
            x, is_valid, labels = _load_input(
                query_ptr + set_index.to(tl.int64) * query_set_stride, query_row_stride, query_column_stride,
                mask_ptr, labels_ptr, rows - query_start - set_index * padded_n, n, dims, d, False,
            )  # fmt: skip

    # Dividing by the largest entry first keeps the squares from overflowing or underflowing.
    max_abs = replace_zero(tl.max(tl.abs(x), 1))
    x /= max_abs[:, None]
    squared_norm = tl.sum(x * x, 1)
    inverse_norm = tl.where(squared_norm == 0, 0.0, 1 / tl.sqrt(replace_zero(squared_norm)))
    x *= inverse_norm[:, None]
    high, low = split(x)
    offsets = rows.to(tl.int64)[:, None] * DIM + dims
    tl.store(high_ptr + offsets, high, dims < DIM)
    if low_ptr is not None:
        tl.store(low_ptr + offsets, low, dims < DIM)

    sigma = _load_setting(sigma, sigma_ptr)
    decay = tl.where(sigma > 0, tl.minimum(tl.maximum(LOG2_E / sigma, 1e-30), 1e30), float("nan"))
    is_single = sigma >= (_MIN_SINGLE_SIGMA if ALLOW_SINGLE else float("inf"))
    # With the norms of the rounded rows, a distance's error shrinks with the distance.
    x = tl.where(is_single, high.to(tl.float32), x)
    affinity_bias = LOG2_WEIGHT_SCALE / 2 - decay * tl.sum(x * x, 1)
    metadata_ptrs = metadata_ptr + rows
    tl.store(metadata_ptrs + LOGIT_BIAS * total_rows, tl.where(is_valid, 0.0, -float("inf")))
    tl.store(metadata_ptrs + AFFINITY_BIAS * total_rows, tl.where(is_valid, affinity_bias, -float("inf")))
    tl.store(metadata_ptrs + INVERSE_NORM * total_rows, inverse_norm / max_abs)
    tl.store(metadata_ptrs + LABEL * total_rows, labels.to(tl.float32))
    for index in tl.static_range(LSE, _METADATA_COUNT):
        tl.store(metadata_ptrs + index * total_rows, tl.zeros((BLOCK_M,), tl.float32))

    if row == 0:
        logit_scale, alpha_value = _load_setting(scale, scale_ptr), _load_setting(alpha, alpha_ptr)
        logit_scale = tl.where(logit_scale > 0, 1 / logit_scale if SCALE_IS_TEMPERATURE else logit_scale, float("nan"))
        tl.store(scalars_ptr + LOGIT_SCALE, logit_scale)
        tl.store(scalars_ptr + WALK_WEIGHT, tl.where(tl.abs(alpha_value - 0.5) <= 0.5, 1 - alpha_value, float("nan")))
        tl.store(scalars_ptr + DECAY, decay)
        tl.store(scalars_ptr + IS_SINGLE, is_single.to(tl.float32))
        tl.store(scalars_ptr + MAX_COEFFICIENT, 0.0)
        tl.store(scalars_ptr + MAX_WEIGHTED_QUERY, 0.0)


def pack(
    gpu: Hardware,
    key: Tensor,
    *,
    has_low: bool,
    negatives: Tensor | None = None,
    query: Tensor | None = None,
    mask: Tensor | None = None,
    labels: Tensor | None = None,
    is_paired: bool = False,
    temperature: float | Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    alpha: float | Tensor = 1.0,
    sigma: float | Tensor = 1.0,
    allow_single: bool | None = None,
) -> PackedRows:
    """Pack the inputs of the loss, or a graph alone as `key`.

    `query` is (n, d) or (m, n, d), and `mask` is contiguous. A `temperature` takes the place of `logit_scale`.
    `allow_single` says whether a large enough `sigma` gets the heat kernel of the high parts; by default `d` decides.
    """
    (n, d), negative_count = key.shape, 0 if negatives is None else len(negatives)
    keys, dim = range(gpu.pad(n)), pad_dim(d)
    negative_rows = range(keys.stop, keys.stop + gpu.pad(negative_count))
    set_count = 0 if query is None else len(query) if query.ndim == 3 else 1
    queries = range(negative_rows.stop, negative_rows.stop + set_count * len(keys))
    high = key.new_empty((queries.stop, dim), dtype=torch.float16)
    packed = PackedRows(
        high=high,
        low=high.new_empty(high.shape) if has_low else None,
        metadata=key.new_empty((_METADATA_COUNT.value, len(high)), dtype=torch.float32),
        scalars=key.new_empty(_SCALAR_COUNT, dtype=torch.float32),
        n=n,
        negative_count=negative_count,
        has_mask=mask is not None,
        keys=keys,
        negatives=negative_rows,
        queries=queries or keys,
        is_paired=is_paired,
    )
    settings: dict[str, Any] = {}
    scale = logit_scale if temperature is None else temperature
    for name, value in (("scale", scale), ("alpha", alpha), ("sigma", sigma)):
        settings[name], settings[f"{name}_ptr"] = (0.0, value) if isinstance(value, Tensor) else (value, None)
    negative_strides = (0, 0) if negatives is None else negatives.stride()
    query_strides = (0, 0, 0) if query is None else (0, *query.stride())[-3:]
    tiles = select_row_tiles(gpu, dim)
    launch(
        pack_kernel, (len(high) // tiles.rows,), tiles, **packed.get_arguments(), **settings,
        key_ptr=key, key_row_stride=key.stride(0), key_column_stride=key.stride(1),
        negatives_ptr=negatives, negative_row_stride=negative_strides[0], negative_column_stride=negative_strides[1],
        query_ptr=query, query_set_stride=query_strides[0], query_row_stride=query_strides[1],
        query_column_stride=query_strides[2], mask_ptr=mask, labels_ptr=labels,
        n=n, negative_count=negative_count, d=d, padded_n=len(keys), query_start=queries.start,
        SCALE_IS_TEMPERATURE=temperature is not None, PAIRED=is_paired,
        ALLOW_SINGLE=d >= MIN_SINGLE_DIM if allow_single is None else allow_single,
    )  # fmt: skip
    return packed
