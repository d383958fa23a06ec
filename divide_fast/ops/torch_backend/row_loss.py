"""The loss of each row in one direction, with the walk.

Each row's positive key is kept out of the sums, and the walk tracks each row's displacement. A well-trained row
then keeps its small loss and gradient instead of losing them to cancellation.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from divide_fast.ops.protocol import ForwardOutput, LossInputs, Walk, get_result_dtype
from divide_fast.ops.tensors import (
    backpropagate_normalization,
    disable_autocast,
    dot_rows,
    get_walk_weight,
    normalize_rows,
    normalize_with_inverse_norm,
    replace_nonpositive,
)
from divide_fast.ops.torch_backend.blocks import exp_clamped_, get_excluded_logit, iterate_row_blocks
from divide_fast.ops.torch_backend.heat_kernel import HeatKernel


class _Logits:
    """The normalized inputs, and the logits of each query against every key but its positive."""

    def __init__(self, inputs: LossInputs) -> None:
        dtype = get_result_dtype(inputs.query, inputs.key, inputs.graph, inputs.negatives)
        self.mask, self.row_count = inputs.mask, len(inputs.key)
        self.queries, self.query_inverse_norm = normalize_with_inverse_norm(inputs.query.to(dtype), self.mask)
        self.keys, self.column_inverse_norm = normalize_with_inverse_norm(inputs.key.to(dtype), self.mask)
        self.columns = self.keys  # the keys, then the negatives
        if inputs.negatives is not None:
            negatives, inverse_norm = normalize_with_inverse_norm(inputs.negatives.to(dtype))
            self.columns = torch.cat([self.keys, negatives])
            self.column_inverse_norm = torch.cat([self.column_inverse_norm, inverse_norm])
        self.logit_scale = 1 / replace_nonpositive(inputs.temperature, dtype)
        self.scaled_queries = self.queries * self.logit_scale
        self.positive_logit = dot_rows(self.scaled_queries, self.keys)

    def iterate_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        n, excluded_logit = self.row_count, get_excluded_logit(self.keys.dtype)
        key_bias = None if self.mask is None else self.keys.new_zeros(n).where(self.mask, excluded_logit)
        for rows in iterate_row_blocks(0, n, len(self.queries) * len(self.columns), self.keys.device):
            block = self.scaled_queries[:, rows] @ self.columns.T
            if key_bias is not None:
                block[..., :n] += key_bias
            block.diagonal(rows.start, 1, 2).fill_(excluded_logit)
            yield rows, block

    def zero_masked_rows(self, x: Tensor) -> Tensor:
        return x if self.mask is None else x.where(self.mask[:, None], 0)


def _make_walk(inputs: LossInputs, keys: Tensor) -> Walk:
    graph = keys if inputs.graph is None else normalize_rows(inputs.graph.to(keys.dtype), inputs.mask)
    return HeatKernel(graph, inputs.mask, inputs.sigma).make_walk(inputs.steps, keys.shape[1])


def forward(inputs: LossInputs, compute_grads: bool, cache_for_backward: bool) -> ForwardOutput:
    with disable_autocast(inputs.key.device):
        logits = _Logits(inputs)
        negative_lse = torch.empty_like(logits.positive_logit)
        mean_negative = logits.queries.new_empty(logits.queries.shape if compute_grads else 0)
        for rows, block in logits.iterate_blocks():
            row_max = block.amax(-1, keepdim=True)
            weights = exp_clamped_(block.sub_(row_max))
            row_sums = weights.sum(-1, keepdim=True)
            negative_lse[:, rows] = row_max + row_sums.log()
            if compute_grads:
                mean_negative[:, rows] = (weights @ logits.columns).div_(row_sums)
        margin = negative_lse - logits.positive_logit
        loss, walk, target_shift = F.softplus(margin, threshold=40), None, None
        if inputs.steps:
            walk = _make_walk(inputs, logits.keys)
            target_shift = walk(logits.keys, False).mul_(get_walk_weight(inputs.alpha))  # T K - K
            loss -= dot_rows(logits.scaled_queries, target_shift)
    loss = logits.zero_masked_rows(loss)[..., 0].contiguous()
    if not compute_grads:
        return ForwardOutput(loss)
    grad = mean_negative.sub_(logits.keys).mul_(margin.sigmoid())
    grad = logits.zero_masked_rows(grad if target_shift is None else grad.sub_(target_shift)).mul_(logits.logit_scale)
    radial_grad = dot_rows(grad, logits.queries)
    return ForwardOutput(
        loss=loss,
        query_row_grad=grad.addcmul_(radial_grad, logits.queries, value=-1).mul_(logits.query_inverse_norm),
        temperature_row_grad=radial_grad[..., 0] * -logits.logit_scale,
        lse=negative_lse[..., 0].contiguous(),
        backward_cache=walk if cache_for_backward else None,
    )


def compute_key_grads(
    inputs: LossInputs, row_weights: Tensor, lse: Tensor, backward_cache: Walk | None
) -> tuple[Tensor, Tensor | None]:
    with disable_autocast(inputs.key.device):
        logits, negative_lse, n = _Logits(inputs), lse[..., None], len(inputs.key)
        weighted_queries = logits.scaled_queries * logits.zero_masked_rows(row_weights[..., None])
        # Each query times the total probability of its negatives.
        softmax_queries = weighted_queries * (negative_lse - logits.positive_logit).sigmoid()
        grad = logits.columns.new_zeros(logits.columns.shape)
        for rows, block in logits.iterate_blocks():
            probabilities = exp_clamped_(block.sub_(negative_lse[:, rows]))
            grad.addmm_(probabilities.flatten(0, 1).T, softmax_queries[:, rows].flatten(0, 1))
        grad[:n] -= softmax_queries.sum(0)
        if inputs.steps:
            walk = backward_cache or _make_walk(inputs, logits.keys)
            grad[:n] -= walk(weighted_queries.sum(0), True).mul_(get_walk_weight(inputs.alpha))
    grad = backpropagate_normalization(grad, logits.columns, logits.column_inverse_norm)
    if inputs.negatives is None:
        return grad, None
    return grad[:n].clone(), grad[n:].clone()
