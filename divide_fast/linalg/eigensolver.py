"""The leading eigenpairs of a sparse graph."""

import math

import torch
from torch import Tensor

from divide_fast.linalg.dense import decompose_symmetric, draw_normal
from divide_fast.linalg.sparse import SparseMatrix
from divide_fast.progress import track_progress

MAX_LOG_AMPLIFICATION = 6
MAX_DEGREE = 60


def compute_top_eigenpairs(
    graph: SparseMatrix, count: int, seed: int, initial_vectors: Tensor | None = None, iteration_count: int = 5
) -> tuple[Tensor, Tensor]:
    """Return the `count` largest eigenvalues and eigenvectors of D^-1/2 A D^-1/2, for a symmetric `graph` A.

    Uses Chebyshev-filtered subspace iteration, since Lanczos misses the repeated eigenvalue of a disconnected graph.
    From `initial_vectors` of a similar graph, an `iteration_count` of 3 suffices. Each iteration reads one scalar
    from the device, which sets the next filter's degree.
    """
    node_count = graph.shape[0]
    inverse_sqrt_degrees = graph.sum_rows().clamp_min(1e-30).rsqrt()
    normalized = graph.scale(inverse_sqrt_degrees, inverse_sqrt_degrees)
    basis = draw_normal((node_count, min(node_count, count + 10 + count // 4)), seed, graph.device)
    if initial_vectors is not None:
        initial_vectors = initial_vectors[:, : basis.shape[1]]
        basis[:, : initial_vectors.shape[1]] = initial_vectors
    cutoff = 0.0
    for _ in track_progress(range(iteration_count), "eigenvectors"):
        basis = torch.linalg.qr(_apply_chebyshev_filter(normalized, basis, cutoff)).Q
        values, rotation = decompose_symmetric(basis.T @ (normalized @ basis))
        basis, cutoff = basis @ rotation, min(max(float(values[-1]), 0.0), 0.999)
    return values[:count], basis[:, :count]


def _apply_chebyshev_filter(matrix: SparseMatrix, basis: Tensor, cutoff: float) -> Tensor:
    """Amplify the eigenvalues above `cutoff` relative to those in [-1, cutoff], as far as float32 allows."""
    scale, shift = 2 / (1 + cutoff), (1 - cutoff) / (1 + cutoff)
    previous = basis.contiguous()
    current = (matrix @ previous).mul_(scale).add_(previous, alpha=shift)
    for _ in range(max(1, min(int(MAX_LOG_AMPLIFICATION / math.acosh(scale + shift)), MAX_DEGREE))):
        previous, current = current, (matrix @ current).mul_(2 * scale).add_(current, alpha=2 * shift).sub_(previous)
    return current
