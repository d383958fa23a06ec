"""Scores of a clustering against known classes."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from sklearn.metrics.cluster import contingency_matrix

from divide_fast.data import Array


def clustering_scores(truth: ArrayLike, labels: ArrayLike) -> dict[str, float]:
    """Score clusters against known classes.

    Parameters
    ----------
    truth : array-like of shape (n_samples,)
        The classes, of any type. Samples that hold None or NaN are excluded.
    labels : array-like of shape (n_samples,)
        The clusters.

    Returns
    -------
    dict
        ``acc`` (accuracy under the best one-to-one matching of clusters to classes), ``nmi``
        (normalized by the arithmetic mean of the entropies) and ``ari``, as fractions.
    """
    classes, clusters = _encode_labels(truth, "truth"), _encode_labels(labels, "labels")
    if len(classes) != len(clusters):
        raise ValueError(f"truth has {len(classes)} samples and labels has {len(clusters)}; they must match")
    labeled_mask = classes >= 0
    if not labeled_mask.any():
        raise ValueError("truth needs at least one labeled sample")
    classes, clusters = classes[labeled_mask], clusters[labeled_mask]
    table = contingency_matrix(classes, clusters)
    return {
        "acc": float(table[linear_sum_assignment(table, maximize=True)].sum() / len(classes)),
        "nmi": float(normalized_mutual_info_score(classes, clusters)),
        "ari": float(adjusted_rand_score(classes, clusters)),
    }


def _encode_labels(values: ArrayLike, name: str) -> Array:
    """Return integer codes from 0, with -1 for a missing value."""
    # For a list of strings, dtype inference would convert NaN into the class "nan".
    array = values if isinstance(values, np.ndarray) else np.asarray(values, dtype=object)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one value per sample, got shape {array.shape}")
    return pd.factorize(array)[0]
