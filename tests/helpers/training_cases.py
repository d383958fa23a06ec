"""Data whose clusters only training can find."""

import numpy as np

LEARNED_ONLY = ("preparation", "prepared_views", "neighbour_keys")
"""The `without` value that leaves only the learned embedding."""


def make_shared_signal_views(sample_count=600, cluster_count=4, missing_fraction=0.0, seed=0):
    """Two views that share their cluster, and each have stronger clusters that the other lacks.

    The clusters hold a small fraction of each view's variance, so distances do not reveal them. The second
    view's signal is a nonlinear function of the first's.
    """
    rng = np.random.default_rng(seed)
    labels_true = rng.permutation(sample_count) % cluster_count
    angles = 2 * np.pi * (labels_true + 0.05 * rng.normal(size=sample_count)) / cluster_count
    circle = np.column_stack([np.cos(angles + 0.4), np.sin(angles + 0.4)])
    views = []
    for signal in (circle, np.sin(2.5 * circle)):
        nuisance = rng.normal(size=(6, 8))[rng.integers(6, size=sample_count)]
        features = np.column_stack([signal, 1.5 * nuisance + 0.5 * rng.normal(size=(sample_count, 8))])
        views.append(features @ np.linalg.qr(rng.normal(size=(10, 10)))[0])
    for row in range(int(missing_fraction * sample_count)):
        views[row % 2][row] = np.nan
    return views, labels_true
