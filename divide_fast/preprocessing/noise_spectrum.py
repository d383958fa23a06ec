"""The eigenvalues of the covariance matrix of independent columns."""

import numpy as np

from divide_fast.data import Array


def compute_null_spectrum(sample_count: int, column_count: int, count: int) -> Array:
    """Return the expected top `count` covariance eigenvalues of independent unit columns (Marchenko-Pastur law)."""
    rank, length = sorted((sample_count, column_count))
    ratio = rank / length
    angles = (np.arange(1024) + 0.5) * np.pi / 1024
    values = 1 + ratio + 2 * ratio**0.5 * np.cos(angles)
    cumulative = np.cumsum(np.sin(angles) ** 2 / values)
    quantiles = np.interp((np.arange(count) + 0.5) / rank, cumulative / cumulative[-1], values)
    return (quantiles * length / sample_count).astype(np.float32)


def compute_chance_eigenvalue(sample_count: int, column_count: int) -> float:
    """Return a bound on the largest eigenvalue of the correlation matrix of independent columns."""
    return float(compute_null_spectrum(sample_count, column_count, 1)[0] * (1 + 2 / sample_count**0.5))
