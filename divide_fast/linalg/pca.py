"""Principal components of dense and sparse matrices."""

import torch
from torch import Tensor

from divide_fast.linalg.dense import decompose_symmetric, draw_normal
from divide_fast.linalg.sparse import SparseMatrix

MAX_EXACT_SIZE = 512
OVERSAMPLING = 10


def compute_principal_components(
    x: Tensor | SparseMatrix, count: int, seed: int, iteration_count: int = 4
) -> tuple[Tensor, Tensor]:
    """Return the `count` largest eigenvalues of `x.T @ x / n`, and their eigenvectors as columns.

    `x` is not centered. The result is exact for a dense `x` with a dimension of at most MAX_EXACT_SIZE, and otherwise
    comes from `iteration_count` randomized subspace iterations. Each component's largest entry is positive.
    """
    sample_count, feature_count = x.shape
    size = min(sample_count, feature_count)
    count = min(count, size)
    transposed = x.T if isinstance(x, Tensor) else x.transpose()
    # The eigenproblem is solved in the smaller dimension.
    tall, wide = (x, transposed) if feature_count <= sample_count else (transposed, x)
    if isinstance(tall, Tensor) and size <= max(MAX_EXACT_SIZE, 2 * count):
        values, vectors = decompose_symmetric(tall.T @ tall)
    else:
        basis = draw_normal((size, min(size, count + OVERSAMPLING)), seed, x.device)
        for _ in range(iteration_count):
            basis = torch.linalg.qr(wide @ (tall @ basis)).Q
        projected = tall @ basis
        values, rotation = decompose_symmetric(projected.T @ projected)
        vectors = basis @ rotation
    values, vectors = values[:count].clamp_min(0), vectors[:, :count]
    if feature_count > sample_count:
        # QR, unlike division by the singular values, stays orthonormal beyond the rank of `x`.
        vectors = torch.linalg.qr(transposed @ vectors).Q
    signs = vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
    return values / sample_count, (vectors * signs).contiguous()
