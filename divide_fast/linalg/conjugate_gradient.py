"""Linear systems and Gaussian conditional means for rows that each have their own pattern of missing entries."""

from collections.abc import Callable

import torch
from torch import Tensor

type LinearOperator = Callable[[Tensor], Tensor]


def solve_masked(apply_matrix: LinearOperator, targets: Tensor, mask: Tensor, max_iterations: int = 50) -> Tensor:
    """Solve A[m, m] x = targets[m] for each row's entries m of `mask`, with zeros elsewhere. A is positive definite.

    Conjugate gradients handle all rows at once, where a direct solver needs one factorization per pattern.
    """
    weights = mask.to(targets.dtype)
    residual = targets * weights
    solution, direction = torch.zeros_like(residual), residual.clone()
    squared_norms = torch.linalg.vecdot(residual, residual)[:, None]
    tolerance = 1e-9 * squared_norms
    for _ in range(max_iterations):
        # Converged rows stop, so that a row's result does not depend on the other rows.
        is_active = squared_norms > tolerance
        if targets.is_cpu and not is_active.any():  # elsewhere, the test would synchronize
            break
        product = apply_matrix(direction).mul_(weights)
        step = is_active * squared_norms / torch.linalg.vecdot(direction, product)[:, None].clamp_min(1e-30)
        solution.addcmul_(step, direction)
        residual.addcmul_(step, product, value=-1)
        previous_norms, squared_norms = squared_norms, torch.linalg.vecdot(residual, residual)[:, None]
        direction = torch.addcmul(residual, squared_norms / previous_norms.clamp_min(1e-30), direction)
    return solution


def fill_gaussian(
    values: Tensor, missing_mask: Tensor, apply_precision: LinearOperator, max_iterations: int = 50
) -> Tensor:
    """Return zero-mean `values`, with the initial guesses at `missing_mask` replaced by their conditional means."""
    return values - solve_masked(apply_precision, apply_precision(values), missing_mask, max_iterations)
