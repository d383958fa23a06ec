"""What the two softmax strategies share: their description, their results and the gradient of a tile of scores.

Both leave the diagonal out of every sum. A row's positive is handled in fp32 by `rows.py`, so that a well-trained row
keeps its small loss and gradient instead of losing them to cancellation.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .cost_model import Precision
from .pack import (
    LABEL,
    LABEL_COEFFICIENT,
    LOGIT_SCALE,
    LSE,
    MAX_COEFFICIENT,
    SOFTMAX_COEFFICIENT,
    PackedRows,
    load_metadata,
)
from .primitives import GRAD_SCALE, LOG2_E, clamp_max
from .tiles import Hardware


class Contrast(NamedTuple):
    """Which scores enter the loss."""

    gpu: Hardware
    precision: Precision
    packed: PackedRows
    symmetric: bool = False  # the keys have a softmax over the queries too
    has_labels: bool = False
    batch_negatives: bool = True

    @property
    def is_self(self) -> bool:
        """Whether the keys are the queries."""
        return self.packed.queries == self.packed.keys

    @property
    def columns(self) -> range:
        """The rows that a query's softmax runs over."""
        return range(0 if self.batch_negatives else self.packed.negatives.start, self.packed.negatives.stop)


class Accumulator(NamedTuple):
    """Partial sums of rows, weighted by their score gradients in units of MAX_COEFFICIENT / GRAD_SCALE."""

    values: Tensor  # (partial count, row count, dim)
    # The weights are instead GRAD_SCALE times each partial's own softmax, whose statistics these are.
    statistics: Tensor | None = None


class Accumulators(NamedTuple):
    query: Accumulator | None = None
    key: Accumulator | None = None
    negatives: Accumulator | None = None


class Statistics(NamedTuple):
    """Partial results of shape (1 or 2, partial count, row count): the lse, and the sum of the positives' scores."""

    query: Tensor
    key: Tensor | None = None


@triton.jit
def load_log2_scale(scalars_ptr):
    """Return the factor from scores to base-2 logits."""
    return tl.load(scalars_ptr + LOGIT_SCALE) * LOG2_E


@triton.jit
def load_grad_gain(scalars_ptr):
    """Return the factor that moves the score gradients into fp16's range."""
    return 1 / tl.maximum(tl.load(scalars_ptr + MAX_COEFFICIENT), 1e-30) * GRAD_SCALE


@triton.jit
def match_labels(metadata_ptr, metadata, total_rows, row, column, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return which entries of a tile have equal labels. The columns' are loaded from `metadata`."""
    row_labels = load_metadata(metadata_ptr, total_rows, LABEL, row, BLOCK_M)
    return row_labels[:, None] == load_metadata(metadata, total_rows, LABEL, column, BLOCK_N)[None, :]


@triton.jit
def _compute_softmax_grads(logits, metadata, total_rows, start, gain, AXIS: tl.constexpr):
    lse = load_metadata(metadata, total_rows, LSE, start, logits.shape[1 - AXIS])
    coefficients = gain * load_metadata(metadata, total_rows, SOFTMAX_COEFFICIENT, start, logits.shape[1 - AXIS])
    return tl.exp2(clamp_max(logits - tl.expand_dims(lse, AXIS), 0.0)) * tl.expand_dims(coefficients, AXIS)


@triton.jit
def compute_score_grads(
    scores, metadata_ptr, metadata, total_rows, row, column, log2_scale, gain,
    ROW_SOFTMAX: tl.constexpr, COLUMN_SOFTMAX: tl.constexpr, HAS_LABELS: tl.constexpr,
):  # fmt: skip
    """Return `gain` times the gradient of a tile of scores, from its rows' softmax, its columns' or both.

    The entries of masked rows and columns are arbitrary but bounded, and only ever multiply zero rows.
    """
    BLOCK_M: tl.constexpr = scores.shape[0]
    BLOCK_N: tl.constexpr = scores.shape[1]
    logits = scores * log2_scale
    if ROW_SOFTMAX:
        grads = _compute_softmax_grads(logits, metadata_ptr, total_rows, row, gain, 1)
        if COLUMN_SOFTMAX:
            grads += _compute_softmax_grads(logits, metadata, total_rows, column, gain, 0)
    else:
        grads = _compute_softmax_grads(logits, metadata, total_rows, column, gain, 0)
    if HAS_LABELS:
        targets = load_metadata(metadata_ptr, total_rows, LABEL_COEFFICIENT, row, BLOCK_M)[:, None]
        targets += load_metadata(metadata, total_rows, LABEL_COEFFICIENT, column, BLOCK_N)[None, :]
        is_positive = match_labels(metadata_ptr, metadata, total_rows, row, column, BLOCK_M, BLOCK_N)
        grads = tl.where(is_positive, grads - gain * targets, grads)
    return grads
