"""The relevance of each view to the clustering."""

from collections.abc import Callable

import numpy as np

from divide_fast.data import Array

SHARED_FRACTION_RANGE = (0.06, 0.12)

type ClusterTest = Callable[[Array], bool]
"""Returns whether the raw views with these indices have clusters."""


def compute_relevance(agreements: Array, structures: Array, has_indicators: Array, has_clusters: ClusterTest) -> Array:
    """Return a value from 0 to 1 per view.

    `agreements[u, v]` is the fraction of view v's variance that the neighbors in another view u explain.
    """
    shared_fractions = agreements.max(0)
    # Uncorrelated columns count against a view only as far as another view clearly has correlated ones.
    penalties = np.interp(structures.max(), (0.2, 0.5), (0, 1)) * np.interp(structures, (0.02, 0.15), (1, 0))
    # Either direction counts for both views: a strong view's neighbors can look like chance in a weak one.
    confirmations = np.maximum(shared_fractions, agreements.max(1))
    if confirmations.any():
        # Categories give exact neighbors, so they would dominate after the slightest confirmation.
        penalties *= has_indicators * np.interp(shared_fractions, (0.1, 0.5), (0.8, 0))
        relevance = np.minimum(confirmations / (0.3 * confirmations.max()), 1 - penalties)
    else:
        relevance = 1 - penalties
    # Strong factors that no other view shares give a view consistent neighbors, with or without clusters.
    discounts = np.interp(shared_fractions, SHARED_FRACTION_RANGE, (1, 0)) * np.interp(structures, (0.3, 0.7), (0, 1))
    unclustered = _select_unclustered_views(np.flatnonzero(discounts * relevance), relevance, has_clusters)
    relevance[unclustered] *= 1 - discounts[unclustered]
    return relevance / relevance.max()


def _select_unclustered_views(candidates: Array, relevance: Array, has_clusters: ClusterTest) -> Array:
    """Return the `candidates` that have no clusters, alone or together, provided that the other relevant views do."""
    unclustered = np.array([v for v in candidates if not has_clusters(np.array([v]))], int)
    others = np.setdiff1d(np.flatnonzero(relevance), unclustered)
    is_selected = len(unclustered) and len(others) and has_clusters(others)
    return unclustered if is_selected and (len(unclustered) == 1 or not has_clusters(unclustered)) else candidates[:0]
