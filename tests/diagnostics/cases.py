"""Generated data with and without clusters."""

import numpy as np


def draw_factors(rng, row_count, widths, factor_count=3):
    """Gaussian views that are correlated within and between views."""
    factors = rng.normal(size=(row_count, factor_count))
    return [factors @ rng.normal(size=(factor_count, width)) + rng.normal(size=(row_count, width)) for width in widths]


def draw_multivariate_t(rng, row_count, widths):
    scales = np.sqrt(rng.chisquare(3, (row_count, 1)) / 3)
    return [view / scales for view in draw_factors(rng, row_count, widths)]


def draw_counts_with_depth(rng, row_count, widths):
    depths = rng.lognormal(0, 0.6, (row_count, 1))
    means = [3 * depths * rng.lognormal(0, 1, width) for width in widths]
    return [rng.negative_binomial(2, 2 / (2 + mean)).astype(float) for mean in means]


def draw_correlated_counts(rng, row_count, widths):
    return [rng.poisson(np.exp(1 + view / 2)).astype(float) for view in draw_factors(rng, row_count, widths, 2)]


def draw_skewed_factors(rng, row_count, widths):
    factors = rng.exponential(size=(row_count, 3))
    return [factors @ rng.normal(size=(3, width)) + rng.normal(0, 0.5, (row_count, width)) for width in widths]


def make_independent_family(draw):
    return lambda rng, row_count, widths: [draw(rng, (row_count, width)).astype(float) for width in widths]


NULL_FAMILIES = {
    "gaussian": make_independent_family(lambda rng, shape: rng.normal(size=shape)),
    "uniform": make_independent_family(lambda rng, shape: rng.random(shape)),
    "lognormal": make_independent_family(lambda rng, shape: rng.lognormal(size=shape)),
    "cauchy": make_independent_family(lambda rng, shape: rng.standard_cauchy(shape)),
    "poisson": make_independent_family(lambda rng, shape: rng.poisson(2, shape)),
    "sparse counts": make_independent_family(lambda rng, shape: rng.poisson(0.1, shape)),
    "correlated": draw_factors,
    "correlated lognormal": lambda *arguments: [np.exp(view / 2) for view in draw_factors(*arguments)],
    "skewed factors": draw_skewed_factors,
    "multivariate t": draw_multivariate_t,
    "counts with depth": draw_counts_with_depth,
    "correlated counts": draw_correlated_counts,
}


def make_blobs(sizes, widths=(20, 15), separation=1.5, seed=0):
    """Gaussian clusters of the given sizes, in random order."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    centers = [separation * rng.normal(size=(len(sizes), width)) for width in widths]
    return [center[labels] + rng.normal(size=(len(labels), center.shape[1])) for center in centers], labels


def make_mask(views, missing_fraction=0.0, seed=0):
    """An observed mask in which `missing_fraction` of the samples each lack one view."""
    rng = np.random.default_rng(seed)
    mask = np.ones((views[0].shape[0], len(views)), bool)
    if len(views) > 1:
        rows = np.flatnonzero(rng.random(len(mask)) < missing_fraction)
        mask[rows, rng.integers(len(views), size=len(rows))] = False
    return mask
