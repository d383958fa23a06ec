"""The inputs of the test for no clusters: a subset of one view, or of several, reduced to principal components."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from divide_fast.data import Array, View, sample_row_indices
from divide_fast.data.density import is_mostly_zero, to_dense
from divide_fast.diagnostics.subsampling import fit_components, select_columns
from divide_fast.diagnostics.transforms import compute_normal_scores, draw_missing_cells, spread_ties
from divide_fast.preprocessing.column_statistics import are_component_scores, compute_moments
from divide_fast.preprocessing.multimodal_columns import compute_within_variances
from divide_fast.preprocessing.scalers import DenseScaler

MIN_ROWS = 6
MIN_BLOCK_ROWS = 1024
MIN_COMPLETE_ROWS = 1024
MIN_SCREENING_ROWS, MAX_SCREENING_ROWS = 128, 512
MAX_VALUES = 1 << 20
MAX_WIDE_VALUES = 1 << 22
MAX_WIDE_ROWS = 512
WIDE_BLOCK_COUNT = 2
MAX_COMPONENTS = 32
MAX_NARROW_COLUMNS = 3
MAX_GAP_COLUMNS = 32
MAX_MODE_COLUMNS, MAX_MODE_ROWS = 256, 512
MAX_MODE_ERROR_RATIO = 0.55
MIN_DISTINCT_FRACTION = 0.9
MAX_WHITENED_COLUMNS = 256
NOISE_FLOOR_MIN_COLUMNS = 300
NOISE_FLOOR = 0.1
MIN_DOMINANT_VARIANCE = 10


@dataclass
class Block:
    """The samples at `rows`, which are in random order.

    `scores` are the principal component scores of the columns' normal scores. `raw_scores` are the standardized values
    on the same axes, or None for a sparse view. `raw_projections` are 1-D projections of the standardized values, for
    the valleys that ranking closes. `is_discrete` marks many tied values, as in counts. `factor_count` is the
    number of leading scores with more variance than independent columns give. `columns` are the normal scores of as
    many columns as can be whitened, for a single dense view without NaN. `standardized` are the values of continuous
    views that have a dominant factor.
    """

    rows: Array
    scores: Array
    raw_scores: Array | None
    raw_projections: list[Array]
    is_discrete: bool
    factor_count: int
    columns: Array | None = None
    standardized: Array | None = None


def make_view_block(view: View, rows: Array, batch_codes: Array | None, rng: np.random.Generator) -> Block | None:
    """Return None if the view has nothing to test. Ranks and means are taken within each batch."""
    rows = rows[: max(MIN_BLOCK_ROWS, MAX_VALUES // view.shape[1])]
    return _make_block(view[rows], rows, batch_codes, rng)


def needs_wide_blocks(view: View, observed_mask: Array) -> bool:
    """Whether a dense view is so wide that `make_view_block` omits most of its columns."""
    rows = np.flatnonzero(observed_mask)
    is_wide = view.shape[1] * min(len(rows), MIN_BLOCK_ROWS) > 2 * MAX_VALUES
    return is_wide and not is_mostly_zero(view[rows[sample_row_indices(len(rows), 0, 256)]])


def iterate_wide_blocks(
    view: View, rows: Array, batch_codes: Array | None, rng: np.random.Generator
) -> Iterator[Block]:
    """Yield up to WIDE_BLOCK_COUNT more blocks: for groups that differ in few columns, and slightly in many."""
    if len(rows) >= 2 * MIN_SCREENING_ROWS and (block := _make_screened_block(view, rows, batch_codes, rng)):
        yield block
    rows = rows[:MAX_WIDE_ROWS]
    if block := _make_block(view[rows], rows, batch_codes, rng, MAX_WIDE_VALUES):
        yield block


def _make_screened_block(view: View, rows: Array, batch_codes: Array | None, rng: np.random.Generator) -> Block | None:
    """Return a block of the columns that load most on the leading components of some of `rows`.

    The block holds only other rows, so that the selection cannot create groups in it.
    """
    screening_rows, rows = np.split(rows, [min(len(rows) // 2, MAX_SCREENING_ROWS)])
    subset = view[screening_rows]
    values = DenseScaler.fit(subset, adaptive=False)(subset)
    if batch_codes is not None:
        for code in np.unique(codes := batch_codes[screening_rows]):
            values[codes == code] -= values[codes == code].mean(0)
    variances, axes = fit_components(values, MAX_COMPONENTS, rng)
    priorities = np.square(axes) @ (variances - np.median(variances)).clip(0)
    rows, columns = rows[:MIN_BLOCK_ROWS], np.argsort(-priorities)[: MAX_VALUES // MIN_BLOCK_ROWS]
    return _make_block(view[np.ix_(rows, columns)], rows, batch_codes, rng)


def _make_block(
    subset: View, rows: Array, batch_codes: Array | None, rng: np.random.Generator, max_values: int = MAX_VALUES
) -> Block | None:
    if len(rows) < MIN_ROWS:
        return None
    values = to_dense(subset[:, select_columns(subset, max_values // len(rows))])
    tensor = torch.from_numpy(values)
    component_stds = compute_moments(tensor)[1].numpy() if are_component_scores(tensor) else None
    values /= np.fmax.reduce(np.abs(values), initial=1e-300)
    is_usable = _select_usable_rows(values, rng)
    rows, values = rows[is_usable], values[is_usable]
    is_varied = np.fmax.reduce(values, initial=-np.inf) > np.fmin.reduce(values, initial=np.inf)
    values = values[:, is_varied]
    if len(rows) < MIN_ROWS or not values.size:
        return None
    codes = np.zeros(len(rows), int) if batch_codes is None else batch_codes[rows]
    batches = [np.flatnonzero(codes == code) for code in np.unique(codes)]
    if is_mostly_zero(subset):
        scores = _compute_sparse_scores(values, batches, rng)
        return Block(rows, scores, None, [], True, scores.shape[1]) if scores.size else None

    normal_scores, standardized = np.empty(values.shape, np.float32), np.empty(values.shape, np.float32)
    for batch in batches:
        normal_scores[batch] = compute_normal_scores(values[batch], rng)
        standardized[batch] = _standardize_columns(values[batch], rng)
        if len(batches) > 1:  # unlike the mean, the median keeps a batch's main group apart from the others
            standardized[batch] -= np.median(standardized[batch], 0)
    if (nan_mask := np.isnan(values)).any():
        normal_scores, standardized = (draw_missing_cells(x, nan_mask, rng) for x in (normal_scores, standardized))
    if component_stds is not None:  # with equal variances, uncorrelated columns would have no leading axes
        factors = (component_stds[is_varied] / np.median(component_stds)).clip(max=1e3).astype(np.float32)
        normal_scores, standardized = normal_scores * factors, standardized * factors
    scores, axes, factor_count = _compute_scores(normal_scores, rng)
    raw_scores = standardized @ axes
    if values.shape[1] > NOISE_FLOOR_MIN_COLUMNS:
        # Many columns average their noise away, which exposes the curvature that ranking adds to a single group.
        noise_std = NOISE_FLOOR * scores[:, 0].std() * (1 - NOISE_FLOOR_MIN_COLUMNS / values.shape[1]) ** 0.5
        noise = noise_std * rng.standard_normal(scores.shape, np.float32)
        scores, raw_scores = scores + noise, raw_scores + noise
    largest_batch = max(batches, key=len)
    projections = [
        *raw_scores.T[: min(factor_count, 3)],
        *_select_valley_columns(values[largest_batch], standardized[largest_batch]),
    ]
    is_discrete = np.mean(np.diff(np.sort(values[:256], 0), axis=0) == 0) > 0.3
    columns = None if nan_mask.any() else normal_scores[:, : min(MAX_WHITENED_COLUMNS, len(rows) // 8)]
    has_dominant_factor = scores[:, 0].var() > min(values.shape[1] / 10, MIN_DOMINANT_VARIANCE) and factor_count > 0
    return Block(
        rows,
        scores,
        raw_scores,
        projections,
        bool(is_discrete),
        factor_count,
        columns,
        standardized if has_dominant_factor else None,
    )


def join_blocks(blocks: list[Block], rng: np.random.Generator) -> Block | None:
    """Join the views' blocks on their common rows. A view that would leave too few rows is left out."""
    joined: list[Block] = []
    rows = np.empty(0, int)
    for block in sorted(blocks, key=lambda block: -len(block.rows)):
        common_rows = rows[np.isin(rows, block.rows)] if joined else block.rows
        if not joined or len(common_rows) >= max(MIN_ROWS, min(200, len(joined[0].rows) / 3)):
            joined.append(block)
            rows = common_rows
    if len(joined) < 2:
        return None
    all_scores, all_raw_scores, all_standardized = [], [], []
    for block in joined:
        order = np.argsort(block.rows)
        positions = order[np.searchsorted(block.rows[order], rows)]
        all_scores.append(block.scores[positions])
        if block.raw_scores is not None:
            all_raw_scores.append(block.raw_scores[positions])
        if block.standardized is not None:
            all_standardized.append(block.standardized[positions])
    scores, axes, _ = _compute_scores(np.hstack(all_scores), rng)
    factor_count = sum(block.factor_count for block in joined)
    raw_scores = np.hstack(all_raw_scores) @ axes if len(all_raw_scores) == len(joined) else None
    is_discrete = any(block.is_discrete for block in joined)
    standardized = np.hstack(all_standardized) if all_standardized else None
    return Block(rows, scores, raw_scores, [], is_discrete, factor_count, None, standardized)


def _select_usable_rows(values: Array, rng: np.random.Generator) -> Array:
    """Return a mask of the rows to test: those without NaN if there are enough, and each repeated row once."""
    is_usable = ~np.isnan(values).any(1)
    if is_usable.sum() < min(MIN_COMPLETE_ROWS, 0.8 * len(values)):
        is_usable[:] = True
    # Copies of a row would be close pairs. They are kept where values repeat by themselves, as counts do.
    first_indices = np.unique(np.nansum(values * rng.random(values.shape[1]), 1), return_index=True)[1]
    level_count = max((len(np.unique(column)) for column in values.T[:16]), default=0)
    if values.shape[1] > 1 and level_count > max(0.9 * len(first_indices), 20):
        is_usable &= np.isin(np.arange(len(values)), first_indices)
    return is_usable


def _standardize_columns(values: Array, rng: np.random.Generator) -> Array:
    if values.shape[1] <= MAX_GAP_COLUMNS:  # the projections of more columns are continuous anyway
        values = np.column_stack([spread_ties(column, rng) for column in values.T])
    counts = np.count_nonzero(~np.isnan(values), axis=0).clip(1)
    values = values - np.nansum(values, 0) / counts
    values[np.isnan(values)] = 0
    return values / np.sqrt(np.square(values).sum(0) / counts).clip(1e-300)


def _compute_scores(values: Array, rng: np.random.Generator) -> tuple[Array, Array, int]:
    """Return the principal component scores, their axes, and how many exceed the variance of independent columns.

    Components of almost no variance are dropped: they hold only the curvature that ranking adds to collinear columns.
    """
    row_count, column_count = values.shape
    values = values - values.mean(0)
    variances, axes = fit_components(values, MAX_COMPONENTS, rng)
    axes = axes[:, variances >= min(0.1, variances[0])]
    null_variance = (1 + (np.sqrt(column_count) + 1) / np.sqrt(row_count)) ** 2
    return values @ axes, axes, int(np.count_nonzero(variances > min(null_variance, 0.4 + 0.6 * column_count)))


def _compute_sparse_scores(values: Array, batches: list[Array], rng: np.random.Generator) -> Array:
    """Return the principal component scores whose variance exceeds that of permuted columns.

    Breaking the ties at random would bury the few nonzero values in noise. The ties are kept, and the minor
    components, which follow single discrete columns, are dropped instead.
    """
    values = np.where(np.isnan(values), 0, values).astype(np.float32)
    magnitudes = np.abs(values)
    magnitudes *= np.count_nonzero(values, axis=0) / magnitudes.sum(0).clip(1e-30)
    values = np.copysign(np.sqrt(magnitudes.clip(max=4)), values, dtype=np.float32)
    for batch in batches:
        values[batch] -= values[batch].mean(0)
    variances, axes = fit_components(values, MAX_COMPONENTS, rng)
    null_variance = fit_components(rng.permuted(values, axis=0), MAX_COMPONENTS, rng)[0][0] + 1e-12
    return values @ axes[:, variances > null_variance * (1.05 + 2 / np.sqrt(len(values)))] / np.sqrt(null_variance)


def _select_valley_columns(values: Array, standardized: Array) -> list[Array]:
    """Return the single columns in which a valley counts as clusters.

    In a narrow view every column does, and so does the radius. Among more columns, some are bimodal in most real tables
    whether or not the samples form groups, so only a continuous column with a wide gap or distant modes counts.
    """
    column_count = values.shape[1]
    is_complete = ~np.isnan(values).any(1)
    if column_count <= MAX_NARROW_COLUMNS:
        points = standardized[is_complete]
        return [*points.T, np.linalg.norm(points, axis=1)] if column_count > 1 else [*points.T]
    if column_count > MAX_MODE_COLUMNS or is_complete.sum() < MIN_ROWS:
        return []
    values = values[is_complete]
    subset = torch.from_numpy(values[:MAX_MODE_ROWS])
    has_modes = compute_within_variances(subset, MAX_MODE_ERROR_RATIO, MIN_DISTINCT_FRACTION).numpy() < 1
    return [
        column
        for column, is_multimodal in zip(values.T, has_modes, strict=True)
        if is_multimodal or (column_count <= MAX_GAP_COLUMNS and _has_wide_gap(column))
    ]


def _has_wide_gap(column: Array) -> bool:
    """Return whether an empty interval, with 10% of the values on each side, is wide relative to both sides."""
    column, margin = np.sort(column), max(3, len(column) // 10)
    gaps = np.diff(column)[margin - 1 : len(column) - margin]
    if not gaps.size or len(np.unique(column)) < MIN_DISTINCT_FRACTION * len(column):
        return False
    split = margin + gaps.argmax()
    return bool(gaps.max() > 1.5 * max(column[:split].std(), column[split:].std()))
