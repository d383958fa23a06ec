"""Small dense problems, solved in double precision, and seeded random matrices."""

import numpy as np
import torch
from torch import Tensor


def to_double(x: Tensor) -> Tensor:
    """Return `x` in float64, except on Apple's GPUs, which lack it."""
    return x if x.is_mps else x.double()


def draw_normal(shape: tuple[int, ...], seed: int, device: torch.device) -> Tensor:
    """Return standard normal float32 numbers that are the same on every device."""
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32)).to(device)


def decompose_symmetric(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return all eigenvalues in descending order, and the eigenvectors as columns, in the dtype of `matrix`."""
    values, vectors = torch.linalg.eigh(to_double(matrix))
    return values.flip(-1).to(matrix.dtype), vectors.flip(-1).to(matrix.dtype)


def solve_ridge(gram: Tensor, cross: Tensor, penalty: float = 0.1) -> Tensor:
    """Solve (gram + alpha I) x = cross, where alpha is `penalty` times the mean diagonal. Leading axes are batches."""
    system = to_double(gram).clone()
    diagonal = system.diagonal(dim1=-2, dim2=-1)
    diagonal += penalty * diagonal.mean(-1, keepdim=True) + 1e-12
    return torch.linalg.solve_ex(system, to_double(cross)).result.to(cross.dtype)


def fit_ridge(inputs: Tensor, targets: Tensor, penalty: float = 0.1) -> Tensor:
    """Return ridge coefficients without an intercept. `penalty` is relative, as in `solve_ridge`."""
    sample_count, feature_count = inputs.shape[-2:]
    if 0 < sample_count < feature_count:
        return inputs.mT @ solve_ridge(inputs @ inputs.mT, targets, penalty * sample_count / feature_count)
    return solve_ridge(inputs.mT @ inputs, inputs.mT @ targets, penalty)
