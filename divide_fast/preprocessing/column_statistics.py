"""Statistics of each column of a dense tensor. They ignore NaN unless stated otherwise."""

from collections.abc import Callable
from functools import wraps

import torch
from torch import Tensor

from divide_fast.data import subsample_rows
from divide_fast.tensors import sort_rows, split_for_cache

UNBOUNDED = 1e300
MAX_SAMPLED_VALUES = 1 << 20
WINSORIZING_DIVISOR = 20
COMPONENT_COUNT_RANGE = (10, 1024)
MIN_ORDER_CORRELATION = 0.8
MIN_STD_RATIO = 1.3
MAX_RELATIVE_MEAN = 0.5
MAX_MEAN_CORRELATION = 0.1


def _apply_by_column_block(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    @wraps(function)
    def apply(x: Tensor) -> Tensor:
        return torch.cat([function(block) for block in split_for_cache(x, 1)], -1)

    return apply


@_apply_by_column_block
def compute_moments(x: Tensor) -> Tensor:
    """Return the means and standard deviations as two rows, without overflow; 0 for a column without values."""
    magnitude = x.abs().nan_to_num_().amax(0).clamp_min(1e-300)
    x = x / magnitude
    counts = x.eq(x).sum(0, dtype=torch.int32).clamp_min_(1)
    mean = x.nansum(0) / counts
    std = (x.sub_(mean).square_().nansum(0) / counts).sqrt()
    return torch.stack([mean * magnitude, (std * magnitude).where(std > 1e-13, 0)])


def compute_mean_skewness(x: Tensor) -> float:
    """Return the columns' skewness, averaged with their standard deviations as weights; 0 if all are constant."""
    x = subsample_rows(x, MAX_SAMPLED_VALUES, 256)
    mean, std = compute_moments(x)
    skewness = ((x - mean) / std.where(std > 0, 1)).pow_(3).nanmean(0).nan_to_num_()
    weights = std / std.max().clamp_min(1e-300)
    return float(skewness @ weights / weights.sum().clamp_min(1))


def are_component_scores(x: Tensor) -> bool:
    """Whether the columns are centered, uncorrelated and in order of descending variance, as the output of PCA is.

    The limits allow for a subset of the rows on which the components were fitted.
    """
    column_count = x.shape[1]
    if not COMPONENT_COUNT_RANGE[0] <= column_count <= COMPONENT_COUNT_RANGE[1]:
        return False
    x = subsample_rows(x, MAX_SAMPLED_VALUES, 256)
    mean, std = compute_moments(x)
    positions = torch.arange(column_count, device=x.device)
    order_correlation = torch.corrcoef(torch.stack([(-std).argsort(stable=True), positions]).float())[0, 1]
    is_ordered = (order_correlation > MIN_ORDER_CORRELATION) & (std[0] > MIN_STD_RATIO * std[-1])
    if not (is_ordered & (std > 0).all() & ((mean.abs() / std).median() < MAX_RELATIVE_MEAN)):
        return False
    standardized = ((x - mean) / std).nan_to_num_()
    correlations = (standardized.T @ standardized / len(x)).fill_diagonal_(0)
    return bool(correlations.abs().mean() < MAX_MEAN_CORRELATION + len(x) ** -0.5)


def compute_clip_bounds(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return per-column bounds 20 winsorized standard deviations from the mean, which limit an outlier's leverage."""
    mean, std = _compute_winsorized_moments(subsample_rows(x, 2048 * x.shape[1]))
    return (mean - 20 * std).where(std > 0, -UNBOUNDED), (mean + 20 * std).where(std > 0, UNBOUNDED)


@_apply_by_column_block
def _compute_winsorized_moments(x: Tensor) -> Tensor:
    """Return the moments after clipping 5% and one more value at each end of every column with 10 or more values."""
    x = x.clamp(-UNBOUNDED, UNBOUNDED)
    counts = x.eq(x).sum(0, keepdim=True, dtype=torch.int32).long()
    trim_counts = (1 + counts // WINSORIZING_DIVISOR).where(counts >= 10, 0)
    tail_size = min(len(x), 2 + len(x) // WINSORIZING_DIVISOR)
    low = x.nan_to_num(torch.inf).topk(tail_size, 0, largest=False).values.gather(0, trim_counts)
    high = x.nan_to_num(-torch.inf).topk(tail_size, 0).values.gather(0, trim_counts)
    return compute_moments(x.clamp_(low, high))


@_apply_by_column_block
def compute_binary_steps(x: Tensor) -> Tensor:
    """Return the difference between the values of each column that has exactly two, and 0 for the other columns."""
    low, high = x.nan_to_num(torch.inf).amin(0), x.nan_to_num(-torch.inf).amax(0)
    return (high - low).clamp_min(0).where(~((x > low) & (x < high)).any(0), 0)


@_apply_by_column_block
def compute_mean_squares(x: Tensor) -> Tensor:
    """Return each column's mean square. `x` must have no NaN."""
    return x.square().mean(0)


@_apply_by_column_block
def compute_split_fractions(x: Tensor) -> Tensor:
    """Return the fraction of each column's variance that its best split in two explains. `x` must have no NaN."""
    x = x - x.mean(0)
    sizes = torch.arange(1, len(x), device=x.device)
    between_variances = sort_rows(x.T)[:, :-1].cumsum(1).square_() / (sizes * (len(x) - sizes))
    return between_variances.amax(1) / x.square().mean(0).clamp_min(1e-30)
