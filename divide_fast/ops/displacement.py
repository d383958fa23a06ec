"""The random walk, given a way to multiply by the heat kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from divide_fast.ops.protocol import AffinityMatmul


def compute_displacement(
    affinity_matmul: AffinityMatmul,
    x: Tensor,
    steps: int,
    transposed: bool = False,
    gather: Callable[[Tensor], Tensor] = lambda rows: rows,
) -> Tensor:
    """Compute (M^steps - I) x, or its transpose times x, for the rows that `affinity_matmul` covers.

    `x` holds those rows, and `gather` turns such rows into those of the whole batch.
    """
    if transposed:
        # (M^T)^t = D M^t D^-1, since the heat kernel is symmetric.
        degree = affinity_matmul(gather(x[:, :1]))[1][:, None] + 1
        return compute_displacement(affinity_matmul, x / degree, steps, gather=gather).mul_(degree)
    displacement, source = torch.zeros_like(x), x
    for _ in range(steps):
        product, row_sums = affinity_matmul(gather(source))
        row_sums = row_sums[:, None]
        displacement.addcdiv_(product.addcmul_(row_sums, source, value=-1), row_sums + 1)
        source = x + displacement
    return displacement
