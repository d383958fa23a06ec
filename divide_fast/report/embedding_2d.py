"""A 2-D layout of the embedding that preserves nearest neighbors.

The forces are those of LargeVis and UMAP: neighbors attract and random pairs repel, under a Cauchy kernel.
scikit-learn's t-SNE would take longer than the fit. Positions are complex numbers, which NumPy updates fastest.
"""

import math

import numpy as np
import torch
from scipy import sparse

from divide_fast.data import Array
from divide_fast.linalg.neighbors import find_multiview_neighbors
from divide_fast.linalg.pca import compute_principal_components

MAX_POINTS = 4000
MIN_POINTS_PER_CLUSTER = 20
MAX_NEIGHBORS = 12
ITERATION_COUNT = 300
POSITIVE_SAMPLES, NEGATIVE_SAMPLES = 4, 8


def sample_map_rows(labels: Array) -> Array:
    """Return the row indices to plot: all of them, or about MAX_POINTS, stratified by cluster."""
    if len(labels) <= MAX_POINTS:
        return np.arange(len(labels))
    sizes = np.bincount(labels)
    min_quota = min(MIN_POINTS_PER_CLUSTER, max(1, MAX_POINTS // len(sizes)))
    quotas = np.minimum(sizes, np.maximum(min_quota, sizes * MAX_POINTS // len(labels)))
    rows_by_cluster = np.split(np.argsort(labels, kind="stable"), np.cumsum(sizes)[:-1])
    rng = np.random.default_rng(0)
    sampled = [rng.choice(rows, quota, replace=False) for rows, quota in zip(rows_by_cluster, quotas, strict=True)]
    return np.sort(np.concatenate(sampled))


def compute_layout(embedding: Array) -> Array:
    """Return positions of shape (n_samples, 2) for a few thousand rows. Cluster labels are not used."""
    n = len(embedding)
    if n < 3:
        return np.eye(n, 2)
    rng = np.random.default_rng(0)
    centered = (embedding - embedding.mean(axis=0)).astype(np.float32)
    neighbor_count = min(MAX_NEIGHBORS, max(1, math.isqrt(n) // 2))
    neighbors = find_multiview_neighbors([torch.from_numpy(centered)], neighbor_count).numpy().ravel()
    graph = sparse.csr_array((np.ones(len(neighbors)), neighbors, np.arange(n + 1) * neighbor_count), (n, n))
    graph = graph + graph.T
    row_starts, degrees = graph.indptr[:-1], np.diff(graph.indptr)
    positions = _initialize_positions(centered, rng)
    for progress in np.arange(ITERATION_COUNT) / ITERATION_COUNT:
        neighbor_indices = graph.indices[row_starts + (rng.random((POSITIVE_SAMPLES, n)) * degrees).astype(np.intp)]
        to_positives = positions[neighbor_indices] - positions
        from_negatives = positions - positions[rng.integers(n, size=(NEGATIVE_SAMPLES, n))]
        # Early iterations apply only linear attraction, so that repulsion does not fragment a cluster.
        if progress < 0.1:
            positions += 0.5 * to_positives.mean(axis=0)
            positions = 8 * (positions - positions.mean()) / max(positions.std(), 1e-6)
            continue
        positive_squared, negative_squared = np.abs(to_positives) ** 2, np.abs(from_negatives) ** 2
        attraction = (to_positives * (1 / (1 + positive_squared))).sum(axis=0)
        repulsion = (from_negatives * (1 / ((0.05 + negative_squared) * (1 + negative_squared)))).sum(axis=0)
        positions += np.float32(0.5 * (1 - progress)) * (attraction + 4 * repulsion)
    return np.column_stack([positions.real, positions.imag]).astype(np.float64)


def project_on_principal_axes(points: Array) -> Array:
    """Return the centered rows' first two principal components. One that does not exist is zero."""
    centered = torch.from_numpy(points - points.mean(axis=0)).float()
    scores = (centered @ compute_principal_components(centered, 2, seed=0)[1]).numpy().astype(np.float64)
    return np.pad(scores, [(0, 0), (0, 2 - scores.shape[1])])


def _initialize_positions(points: Array, rng: np.random.Generator) -> Array:
    """Return the first two whitened principal components, with jitter that separates duplicate rows."""
    scores = project_on_principal_axes(points)
    positions = scores / scores.std(axis=0).clip(1e-30) + rng.normal(scale=0.01, size=scores.shape)
    return (positions[:, 0] + 1j * positions[:, 1]).astype(np.complex64)
