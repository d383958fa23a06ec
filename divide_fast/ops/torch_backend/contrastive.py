"""The loss without a walk and all its gradients, from one score matrix.

A row's only positive is kept out of its log-sum-exp, so that a well-trained row keeps its small loss and gradient.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from divide_fast.ops.protocol import ContrastiveInputs, ContrastiveOutput, NeedsGrad, get_result_dtype
from divide_fast.ops.tensors import (
    backpropagate_normalization,
    disable_autocast,
    dot_rows,
    normalize_with_inverse_norm,
    replace_nonpositive,
    sum_by_label,
)
from divide_fast.ops.torch_backend.blocks import (
    MAX_CACHED_ENTRIES,
    exp_clamped_,
    get_excluded_logit,
    iterate_row_blocks,
)


class _Scores:
    """The normalized inputs, and their logits in blocks of rows."""

    def __init__(self, inputs: ContrastiveInputs) -> None:
        dtype = get_result_dtype(inputs.query, inputs.key, inputs.negatives)
        self.inputs, self.excluded_logit = inputs, get_excluded_logit(dtype)
        self.logit_scale = replace_nonpositive(inputs.logit_scale, dtype)
        self.queries, self.query_inverse_norm = normalize_with_inverse_norm(inputs.query.to(dtype), inputs.mask)
        self.keys, self.key_inverse_norm = self.queries, self.query_inverse_norm
        if inputs.key is not None:
            self.keys, self.key_inverse_norm = normalize_with_inverse_norm(inputs.key.to(dtype), inputs.mask)
        self.key_count = len(self.keys) if inputs.batch_negatives else 0
        self.columns = self.keys  # `key_count` keys, then the negatives
        if inputs.negatives is not None:
            negatives, self.negatives_inverse_norm = normalize_with_inverse_norm(inputs.negatives.to(dtype))
            self.columns = torch.cat([self.keys, negatives]) if inputs.batch_negatives else negatives

    def iterate_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        inputs, n = self.inputs, len(self.queries)
        for rows in iterate_row_blocks(0, n, len(self.columns), self.queries.device):
            block = (self.queries[rows] * self.logit_scale) @ self.columns.T
            key_block, excluded_offsets = block[:, : self.key_count], []
            if inputs.mask is not None:
                key_block.masked_fill_(~(inputs.mask[rows, None] & inputs.mask[: self.key_count]), self.excluded_logit)
            if inputs.key is None or inputs.labels is None:
                excluded_offsets = [0, n // 2, -n // 2] if inputs.key is None and inputs.labels is None else [0]
            for offset in excluded_offsets:
                key_block.diagonal(rows.start + offset).fill_(self.excluded_logit)
            yield rows, block

    def average_positives(self, x: Tensor) -> Tensor:
        """Return P x, where row i of the symmetric matrix P is uniform over the positives of row i."""
        inputs = self.inputs
        if inputs.labels is None or inputs.positive_counts is None:
            return x.roll(len(x) // 2, 0) if inputs.key is None else x
        sums = sum_by_label(x, inputs.labels)
        return (sums.sub_(x) if inputs.key is None else sums).div_(inputs.positive_counts.clamp_min(1)[:, None])

    def compute_losses(self, lse: Tensor, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (n, 1) losses of one direction, and their derivatives by `lse`."""
        margin = lse - dot_rows(queries, self.average_positives(keys)) * self.logit_scale
        if self.inputs.labels is None:
            losses, derivatives = F.softplus(margin, threshold=40), margin.sigmoid()
        else:
            derivatives = (lse > self.excluded_logit / 2).to(lse.dtype)  # 0 if the softmax is empty
            losses = margin * derivatives
        return losses if self.inputs.mask is None else losses.where(self.inputs.mask[:, None], 0), derivatives


def _logsumexp(block: Tensor, dim: int) -> Tensor:
    maxima = block.amax(dim, keepdim=True)
    return exp_clamped_(block - maxima).sum(dim, keepdim=True).log_().add_(maxima)


def compute_loss_and_grads(
    inputs: ContrastiveInputs, row_weights: float | Tensor | None, needs_grad: NeedsGrad
) -> ContrastiveOutput:
    with disable_autocast(inputs.query.device):
        scores = _Scores(inputs)
        queries, keys, n = scores.queries, scores.keys, len(scores.queries)
        should_cache = any(needs_grad) and n * len(scores.columns) <= MAX_CACHED_ENTRIES
        cached_blocks = list(scores.iterate_blocks()) if should_cache else None

        row_lse, column_lse = queries.new_empty(n, 1), queries.new_full((1, n), scores.excluded_logit)
        for rows, block in cached_blocks or scores.iterate_blocks():
            row_lse[rows] = _logsumexp(block, 1)
            if inputs.symmetric:
                column_lse = column_lse.logaddexp(_logsumexp(block[:, :n], 0))
        losses, row_derivatives = scores.compute_losses(row_lse, queries, keys)
        if inputs.symmetric:
            column_losses, column_derivatives = scores.compute_losses(column_lse.T, keys, queries)
            losses = (losses + column_losses) / 2
        if row_weights is None:
            return ContrastiveOutput(losses[:, 0].contiguous())
        weights = row_weights[:, None] if isinstance(row_weights, Tensor) else row_weights
        loss = (losses * weights).sum()
        if not any(needs_grad):
            return ContrastiveOutput(loss)

        # Gradients for the unit rows, divided by the logit scale: first of the targets, then of the softmaxes.
        weights = weights / 2 if inputs.symmetric else weights
        row_factors = row_derivatives * weights
        query_grad = -row_factors * scores.average_positives(keys)
        key_grad = -scores.average_positives(row_factors * queries)
        if inputs.symmetric:
            column_factors = column_derivatives * weights
            query_grad -= scores.average_positives(column_factors * keys)
            key_grad -= column_factors * scores.average_positives(queries)
        negatives_grad = torch.zeros_like(scores.columns[scores.key_count :]) if needs_grad.negatives else None
        for rows, block in cached_blocks or scores.iterate_blocks():
            column_grad = exp_clamped_(block[:, :n] - column_lse).mul_(column_factors.T) if inputs.symmetric else None
            logit_grad = exp_clamped_(block.sub_(row_lse[rows])).mul_(row_factors[rows])
            if column_grad is not None:
                logit_grad[:, :n] += column_grad
            if needs_grad.query or needs_grad.logit_scale:
                query_grad[rows].addmm_(logit_grad, scores.columns)
            if scores.key_count and (needs_grad.query if inputs.key is None else needs_grad.key):
                key_grad.addmm_(logit_grad[:, :n].T, queries[rows])
            if negatives_grad is not None:
                negatives_grad.addmm_(logit_grad[:, scores.key_count :].T, queries[rows])
        return _collect_grads(scores, loss, query_grad, key_grad, negatives_grad, needs_grad)


def _collect_grads(
    scores: _Scores,
    loss: Tensor,
    query_grad: Tensor,
    key_grad: Tensor,
    negatives_grad: Tensor | None,
    needs_grad: NeedsGrad,
) -> ContrastiveOutput:
    """Turn the gradients for the unit rows, divided by the logit scale, into those for the inputs."""

    def backpropagate(grad: Tensor, unit_rows: Tensor, inverse_norm: Tensor) -> Tensor:
        return backpropagate_normalization(grad * scores.logit_scale, unit_rows, inverse_norm).contiguous()

    logit_scale_grad = (query_grad * scores.queries).sum() if needs_grad.logit_scale else None
    if scores.inputs.key is None:
        query_grad += key_grad
    if negatives_grad is not None:
        negatives = scores.columns[scores.key_count :]
        negatives_grad = backpropagate(negatives_grad, negatives, scores.negatives_inverse_norm)
    return ContrastiveOutput(
        loss=loss,
        query_grad=backpropagate(query_grad, scores.queries, scores.query_inverse_norm) if needs_grad.query else None,
        key_grad=backpropagate(key_grad, scores.keys, scores.key_inverse_norm) if needs_grad.key else None,
        negatives_grad=negatives_grad,
        logit_scale_grad=logit_scale_grad,
    )
