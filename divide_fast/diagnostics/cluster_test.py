"""The test for no clusters. It reads the raw views, so training cannot create the structure that it finds.

The main null hypothesis is an elliptical copula: the columns have any distributions, and are dependent only through
correlations and a common scale per sample. Their normal scores are then elliptical. Two more single-group models are
accepted: linear mixtures of independent unimodal sources, and discrete values driven by up to three continuous factors.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from divide_fast.data import Array, View
from divide_fast.diagnostics.blocks import (
    MAX_NARROW_COLUMNS,
    WIDE_BLOCK_COUNT,
    Block,
    iterate_wide_blocks,
    join_blocks,
    make_view_block,
    needs_wide_blocks,
)
from divide_fast.diagnostics.mixture_valleys import compute_mixture_p_value, compute_whitened_mixture_p_value
from divide_fast.diagnostics.multimodality import (
    compute_direction_p_value,
    compute_gap_p_value,
    compute_isolation_p_value,
    compute_neighbor_p_value,
    compute_split_p_value,
    compute_valley_p_value,
)
from divide_fast.diagnostics.subsampling import sample_observed_rows
from divide_fast.diagnostics.transforms import compute_normal_scores, fit_unmixing, remove_curvature, whiten_points

SIGNIFICANCE_LEVEL = 0.01
DECISIVE_P_VALUE = 1e-9
MIXTURE_FRACTION, WHITENED_MIXTURE_FRACTION, NEIGHBOR_FRACTION = 0.25, 0.1, 0.001
"""The fractions of SIGNIFICANCE_LEVEL that the two tests of mixtures and the test of close neighbors get."""
BLOCK_FRACTION = 1 - MIXTURE_FRACTION - WHITENED_MIXTURE_FRACTION - NEIGHBOR_FRACTION
MAX_MIXTURE_BLOCKS = 3
MAX_ROWS = 8192
MAX_NULL_MODEL_ROWS = 2048
DIMENSIONS = (2, 3, 5, 8, 16)
ROWS_PER_SOURCE = 20
FEW_SOURCES = 6
SINGLE_BATCH_COUNT = 2
MAX_TAIL_RATIO = 2.5
"""The 90th percentile of the radius over its median. It is 1.8 for two Gaussian columns, and 5 for Cauchy ones."""
MIN_ROWS_BY_FACTOR_COUNT = {1: 40, 2: 80, 3: 160}


def compute_cluster_p_value(
    views: Sequence[View], observed_mask: Array, seed: int, batch_codes: Array | None = None
) -> float:
    """Return an upper bound on the p-value of the hypothesis that the samples form a single group.

    Each view is tested on the samples that have it, and then the views jointly, with a Bonferroni correction. The
    remaining tests are skipped after a decisive one. With `batch_codes`, differences between batches do not count,
    and the largest batches are also tested alone.
    """
    rng = np.random.default_rng(seed)
    masks = [observed_mask]
    if batch_codes is not None and np.ptp(batch_codes):
        # Pooling blurs the groups if the batches hold them in different proportions.
        codes, sizes = np.unique(batch_codes, return_counts=True)
        masks += [
            observed_mask & (batch_codes == code)[:, None] for code in codes[np.argsort(-sizes)[:SINGLE_BATCH_COUNT]]
        ]
    wide_views = [v for v, view in enumerate(views) if needs_wide_blocks(view, observed_mask[:, v])]
    block_count = len(masks) * (len(views) + (len(views) > 1)) + WIDE_BLOCK_COUNT * len(wide_views)
    block_groups = [_iterate_blocks(views, mask, batch_codes, rng) for mask in masks]
    for v in wide_views:
        (rows,) = sample_observed_rows(observed_mask[:, [v]], MAX_ROWS, rng)
        block_groups.append(iterate_wide_blocks(views[v], rows, batch_codes, rng))
    p_value, blocks = 1.0, []
    for block in chain(*block_groups):
        p_value = min(p_value, block_count * _test_block(block, rng) / BLOCK_FRACTION)
        if p_value < DECISIVE_P_VALUE:
            break
        blocks.append(block)
    if p_value < SIGNIFICANCE_LEVEL:
        return p_value
    neighbor_p_value = _combine([compute_neighbor_p_value(b.columns) for b in blocks if b.columns is not None])
    p_value = min(p_value, neighbor_p_value / NEIGHBOR_FRACTION, _test_mixtures(blocks, seed) / MIXTURE_FRACTION)
    if p_value < SIGNIFICANCE_LEVEL:
        return p_value
    return min(p_value, _test_whitened_mixture(blocks, seed) / WHITENED_MIXTURE_FRACTION)


def _test_whitened_mixture(blocks: list[Block], seed: int) -> float:
    """Test the widest block that has a dominant factor and light tails, which is the joint one if there is any."""
    candidates = [b.standardized for b in blocks if b.standardized is not None and _has_light_tails(b.standardized)]
    return compute_whitened_mixture_p_value(max(candidates, key=lambda x: x.shape[1]), seed) if candidates else 1.0


def _test_mixtures(blocks: list[Block], seed: int) -> float:
    """Test the blocks with the most factors. Ranks fill the valleys in part, so they are used only where needed."""
    point_sets = []
    for block in sorted(blocks, key=lambda block: -block.factor_count)[:MAX_MIXTURE_BLOCKS]:
        points = block.raw_scores
        if points is None or block.is_discrete or not _has_light_tails(points):
            points = block.scores
        point_sets.append((points, block.factor_count))
    return compute_mixture_p_value(point_sets, seed)


def _iterate_blocks(
    views: Sequence[View], observed_mask: Array, batch_codes: Array | None, rng: np.random.Generator
) -> Iterator[Block]:
    blocks = []
    for view, rows in zip(views, sample_observed_rows(observed_mask, MAX_ROWS, rng), strict=True):
        if block := make_view_block(view, rows, batch_codes, rng):
            blocks.append(block)
            yield block
    if block := join_blocks(blocks, rng):
        yield block


def _test_block(block: Block, rng: np.random.Generator) -> float:
    stds = block.scores.std(0)
    whitened = block.scores / stds
    # Whitening shrinks the gap around a rare group, so one search only caps the variance of dominant factors.
    capped = block.scores / stds.clip(1.5 * np.median(stds))
    # In a wide view, each minor component can belong to one row. The rows without one would look like a tight group.
    max_dimension = max(4, len(whitened) // 4)
    point_sets = [points[:, :max_dimension] for points in (capped, whitened[:, :4], whitened[:, :16])]
    if block.raw_scores is not None and len(stds) <= MAX_NARROW_COLUMNS and not block.is_discrete:
        # The ranks of so few columns hide the gap. The values show it, unless heavy tails isolate points by chance.
        point_sets = [whitened, block.raw_scores] if _has_light_tails(block.raw_scores) else [whitened]
    # Under the null hypothesis the scores are bell-shaped, and valleys are rarer than in the uniform distribution.
    valley_p_values = [
        min(compute_valley_p_value(column) / 4, compute_split_p_value(column)) for column in whitened.T[:3]
    ]
    p_values = [
        _test_null_models(block, rng),
        _combine([compute_isolation_p_value(points) for points in point_sets]),
        _combine(
            valley_p_values
            + [min(compute_valley_p_value(values), compute_gap_p_value(values)) for values in block.raw_projections]
        ),
    ]
    return _combine(p_values)


def _test_null_models(block: Block, rng: np.random.Generator) -> float:
    """Return the largest p-value over the single-group models. Those after an accepted one are skipped."""
    p_value = 0.0
    for model_p_value in _iterate_null_models(block, rng):
        p_value = max(p_value, model_p_value)
        if p_value >= SIGNIFICANCE_LEVEL:
            break
    return p_value


def _iterate_null_models(block: Block, rng: np.random.Generator) -> Iterator[float]:
    scores = block.scores[:MAX_NULL_MODEL_ROWS, : DIMENSIONS[-1]]
    row_count, dimension = scores.shape
    yield _test_directions(scores)
    if block.raw_scores is not None and row_count >= ROWS_PER_SOURCE:
        points = whiten_points(block.raw_scores[:MAX_NULL_MODEL_ROWS])
        # A few sources are estimated more precisely without the minor components.
        max_count = min(row_count // ROWS_PER_SOURCE, points.shape[1])
        few_count = min(FEW_SOURCES, max_count)
        for source_count, use_skewness in sorted({(few_count, False), (few_count, True), (max_count, False)}):
            yield _test_mixture_of_sources(points, source_count, use_skewness, rng)
    for factor_count, min_row_count in MIN_ROWS_BY_FACTOR_COUNT.items():
        if block.is_discrete and factor_count < dimension and row_count >= min_row_count:
            yield _test_directions(remove_curvature(scores, factor_count))


def _test_mixture_of_sources(points: Array, source_count: int, use_skewness: bool, rng: np.random.Generator) -> float:
    """Test whether the first `source_count` columns of the whitened `points` mix independent, unimodal sources."""
    mixtures, rest = np.split(points, [source_count], axis=1)
    rotation = fit_unmixing(mixtures, use_skewness)
    sources = mixtures @ rotation
    # Rotating back restores the order of the components, of which only the leading ones are tested.
    p_value = _test_directions(np.hstack([compute_normal_scores(sources, rng) @ rotation.T, rest]))
    if p_value < DECISIVE_P_VALUE:
        return p_value
    return min(p_value, _combine([compute_valley_p_value(source) for source in sources.T]))


def _test_directions(points: Array) -> float:
    """Test the leading columns of `points` for ellipticity, at each of DIMENSIONS."""
    row_count, column_count = points.shape
    dimensions = {min(dimension, column_count, max(2, row_count // 5)) for dimension in DIMENSIONS} - {1}
    p_value = 1.0
    for dimension in sorted(dimensions, reverse=True):
        p_value = min(p_value, len(dimensions) * compute_direction_p_value(points[:, :dimension]))
        if p_value < DECISIVE_P_VALUE**2:
            break
    return p_value


def _has_light_tails(points: Array) -> bool:
    median, upper = np.quantile(np.linalg.norm(points - np.median(points, 0), axis=1), [0.5, 0.9])
    return bool(upper < MAX_TAIL_RATIO * median)


def _combine(p_values: list[float]) -> float:
    """Apply the Bonferroni correction."""
    return min(1.0, len(p_values) * min(p_values)) if p_values else 1.0
