"""A weighted sum of several losses as one autograd node.

On a trainer's small batches, the nodes that would stack, weight and add the losses take half as long as the losses.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from divide_fast.ops.dispatch import select_backend
from divide_fast.ops.loss.autograd import Grads
from divide_fast.ops.protocol import LossInputs


def sum_weighted_losses(
    queries: Sequence[Sequence[Tensor]],
    keys: Sequence[Tensor],
    masks: Sequence[Tensor | None],
    weights: Tensor,
    *,
    temperature: float,
    sigma: float,
    steps: int,
    alpha: float,
) -> Tensor:
    """Return the sum of `weights[u, s, i]` times row i of `random_walk_loss(queries[u][s], keys[u], mask=masks[u])`.

    The last axis of `weights` may have length 1. The arguments are not checked, and only `queries` get a gradient.
    """
    settings = temperature, sigma, steps, alpha
    return _WeightedSum.apply((keys, masks, weights, settings), *(query for sets in queries for query in sets))


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, constants: Any, *queries: Tensor) -> Tensor:
        keys, masks, ctx.weights, settings = constants
        backend = select_backend("auto", keys[0].device, torch.float32)
        query_sets = torch.stack(queries).unflatten(0, (len(keys), -1))
        outputs = [
            backend.forward(LossInputs(query, key, None, mask, None, *settings), True, False)
            for query, key, mask in zip(query_sets, keys, masks, strict=True)
        ]
        ctx.row_grads = [output.query_row_grad for output in outputs]
        return torch.stack([output.loss for output in outputs]).mul_(ctx.weights).sum()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Grads:
        row_grads, ctx.row_grads = ctx.row_grads, None  # they are scaled in place, so a second pass must fail
        weights = (ctx.weights * grad_output).unsqueeze(-1)
        return None, *(grad for grads, weight in zip(row_grads, weights, strict=True) for grad in grads.mul_(weight))
