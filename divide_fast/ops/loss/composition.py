"""Every variant of the loss, composed of the back ends' fused functions.

A row's loss is its log-sum-exp minus a term that is linear in its target. So a loss with a walk is the fused loss
without one, minus `logit_scale * query . (change of the target) @ keys`, which autograd differentiates.
"""

from typing import Any

import torch
from torch import Tensor

from divide_fast.ops.loss.bandwidth import estimate_sigma
from divide_fast.ops.loss.call import LossCall
from divide_fast.ops.loss.contrastive_loss import Reduction, compute_contrastive_loss
from divide_fast.ops.loss.labels import Classes, convert_labels, find_classes
from divide_fast.ops.loss.row_loss import compute_row_loss
from divide_fast.ops.loss.walk import WalkFactory, WalkInputs, apply_walk, compute_class_inflow, make_local_walk
from divide_fast.ops.protocol import ContrastiveInputs, LossInputs
from divide_fast.ops.tensors import (
    backpropagate_normalization,
    get_walk_weight,
    normalize_rows,
    normalize_with_inverse_norm,
    sum_by_label,
)

# The largest score matrix, in multiply-adds, for which the number of operations matters more than their work.
_MAX_SPLIT_CPU_PRODUCT = 2**23
_MAX_SPLIT_GPU_PRODUCT = 2**33


class LocalBatch:
    """The rows of one process. `DistributedBatch` extends each method to the rows of all ranks."""

    rows = slice(None)  # this process's rows within the batch
    contrast_uses_labels = True

    def __init__(self, mask: Tensor | None, use_operator: bool) -> None:
        self.mask, self.use_operator = mask, use_operator  # the mask covers the whole batch

    def gather(self, rows: Tensor) -> Tensor:
        """Return the whole batch, given this process's rows. It is differentiable."""
        return rows

    def get_walk_factory(self) -> WalkFactory:
        return make_local_walk

    def estimate_sigma(self, graph: Tensor, backend: str) -> float | Tensor:
        return estimate_sigma(graph, self.mask, backend, self.use_operator)

    def make_reduction(self, call: LossCall, has_loss: Tensor | None) -> Reduction:
        """Return the reduction over the rows of the whole batch for which `has_loss` is true."""
        if has_loss is None or call.reduction == "none":
            return Reduction(call.reduction)
        weights = has_loss[self.rows].to(call.get_dtype())
        if call.reduction == "mean":
            set_count = call.query.shape[0] if call.query.ndim == 3 else 1
            weights = weights / (has_loss.sum().clamp_min(1) * set_count)
        return Reduction(call.reduction, weights)

    def contrast(self, call: LossCall, classes: Classes | None, reduction: Reduction) -> Tensor:
        """Return the loss without a walk."""
        query, key, mask = call.query, call.key, call.mask
        if call.batch_negatives == "all":
            return self._contrast_pairs(call, reduction)
        labels = positive_counts = None
        if classes is not None:
            labels, positive_counts = classes.indices, classes.sizes - 1 if key is None else classes.sizes
        scale, batch_negatives = call.get_logit_scale(), call.batch_negatives == "keys"
        inputs = ContrastiveInputs(
            query, key, call.negatives, mask, labels, positive_counts, scale, call.symmetric, batch_negatives
        )
        return compute_contrastive_loss(inputs, reduction, call.backend, self.use_operator)

    def _contrast_pairs(self, call: LossCall, reduction: Reduction) -> Tensor:
        """Contrast the 2n rows of the queries and the keys with each other. A pair's loss is the mean of its rows'."""
        assert call.key is not None
        rows = torch.cat([call.query, call.key])
        mask = None if call.mask is None else call.mask.repeat(2)
        inputs = ContrastiveInputs(rows, None, call.negatives, mask, None, None, call.get_logit_scale(), False)
        if reduction.weights is not None:
            reduction = Reduction("sum", reduction.weights.repeat(2))
        loss = compute_contrastive_loss(inputs, reduction, call.backend, self.use_operator)
        if reduction.name == "none":
            return loss.view(2, -1).mean(0)
        return loss if reduction.name == "mean" else loss / 2


def _should_split_directions(call: LossCall) -> bool:
    """Return whether two plain losses beat a symmetric one, whose walk saves matrix products but adds operations."""
    if not call.symmetric or call.labels is not None or call.batch_negatives != "keys" or call.query.ndim != 2:
        return False
    n, d = call.query.shape
    return n * n * d <= (_MAX_SPLIT_CPU_PRODUCT if call.query.is_cpu else _MAX_SPLIT_GPU_PRODUCT)


def compute_local_loss(call: LossCall, use_operator: bool) -> Tensor:
    """Compute the reduced loss within one process."""
    if call.is_plain() and (call.steps or call.reduction == "none" or call.query.ndim == 3):
        return compute_plain_loss(call, use_operator)
    if call.steps and not use_operator and _should_split_directions(call):
        forward_call = call._replace(symmetric=False)
        reverse_call = forward_call._replace(query=call.get_directions()[1][0], key=call.query, negatives=None)
        if call.get_dtype() is torch.float64:
            reverse_call = reverse_call._replace(query=reverse_call.query.double())
        return (compute_plain_loss(forward_call, False) + compute_plain_loss(reverse_call, False)) / 2
    return compute_composed_loss(call, LocalBatch(call.mask, use_operator))


def compute_plain_loss(call: LossCall, use_operator: bool) -> Tensor:
    """Compute a loss for which `call.is_plain()` holds, with the walk fused into it."""
    query, key, graph, sigma = call.query, call.key, call.graph, call.sigma
    assert key is not None
    if isinstance(sigma, str):
        sigma = estimate_sigma(_get_graph(call, key), call.mask, call.backend, use_operator) if call.steps else 1.0
    query_sets = query if query.ndim == 3 else query.unsqueeze(0)
    settings = call.get_temperature(), sigma, call.steps, call.alpha
    inputs = LossInputs(query_sets, key, graph, call.mask, call.negatives, *settings)
    loss = compute_row_loss(inputs, call.reduction, call.backend, use_operator)
    return loss.squeeze(0) if query.ndim == 2 and call.reduction == "none" else loss


def compute_composed_loss(call: LossCall, batch: LocalBatch) -> Tensor:
    """Compute this process's row losses, or their part of the whole batch's reduced loss."""
    if call.query.ndim == 3 and not call.is_plain():
        losses = [compute_composed_loss(call._replace(query=query), batch) for query in call.query.unbind()]
        return Reduction(call.reduction).apply(torch.stack(losses))
    if call.get_dtype() is torch.float64:
        call = call._replace(query=call.query.double())
    classes = None if call.labels is None else find_classes(batch.gather(convert_labels(call.labels)), batch.mask)
    has_loss = classes.sizes > 1 if call.key is None and classes is not None else batch.mask
    reduction = batch.make_reduction(call, has_loss)
    loss = batch.contrast(call, classes, reduction)
    if call.steps or (classes is not None and not batch.contrast_uses_labels):
        loss = loss - reduction.apply(_compute_target_cosines(call, classes, batch) * call.get_logit_scale())
    return loss.where(has_loss[batch.rows], 0) if has_loss is not None and reduction.name == "none" else loss


def _get_graph(call: LossCall, key: Tensor) -> Tensor:
    graph = key.detach() if call.graph is None else call.graph
    return graph.double() if call.get_dtype() is torch.float64 else graph


class _EagerNormalization(torch.autograd.Function):
    """`normalize_rows` as one node, whose backward pass is much shorter than autograd's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None) -> Tensor:
        unit_rows, inverse_norm = normalize_with_inverse_norm(x, mask)
        ctx.save_for_backward(unit_rows, inverse_norm)
        return unit_rows

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return backpropagate_normalization(grad_output, *ctx.saved_tensors), None


def _compute_target_cosines(call: LossCall, classes: Classes | None, batch: LocalBatch) -> Tensor:
    """Return each row's cosines with the keys, weighted by T - T0. `batch.contrast` has used the target T0."""
    normalize = normalize_rows if batch.use_operator else _EagerNormalization.apply
    queries = normalize(call.query.to(call.get_dtype()), call.mask)
    keys = queries if call.key is None else normalize(call.key.to(call.get_dtype()), call.mask)
    products = queries * _compute_target_shift(call, call.query if call.key is None else call.key, keys, classes, batch)
    if not call.symmetric:
        return products.sum(-1)
    return products.addcmul(keys, _compute_target_shift(call, call.query, queries, classes, batch)).sum(-1) / 2


def _compute_target_shift(
    call: LossCall, key: Tensor, keys: Tensor, classes: Classes | None, batch: LocalBatch
) -> Tensor:
    """Return (T - T0) @ `keys`, which are the unit rows of `key`."""
    shift: Any = 0
    if call.steps:
        graph = batch.gather(_get_graph(call, key))
        sigma = batch.estimate_sigma(graph, call.backend) if isinstance(call.sigma, str) else call.sigma
        walk = WalkInputs(graph, batch.mask, sigma, call.steps, call.backend), batch.get_walk_factory()
        shift = apply_walk(keys, *walk, batch.use_operator)
    if classes is None:
        return shift * get_walk_weight(call.alpha)

    class_sizes = classes.sizes[batch.rows, None]

    def sum_class(x: Tensor) -> Tensor:
        return sum_by_label(batch.gather(x), classes.indices)[batch.rows]

    if call.key is None:
        mean_positive = (sum_class(keys) - keys) / (class_sizes - 1).clamp_min(1)
    if call.steps:
        shift = sum_class(shift)  # the walk starts at a random row of the class
        if call.key is None:  # what ends on the row itself goes to its positives
            inflow = compute_class_inflow(classes.indices, batch.rows, *walk, batch.use_operator)
            shift = shift + inflow[:, None] * (mean_positive - keys)
        shift = shift / class_sizes * get_walk_weight(call.alpha)
    if batch.contrast_uses_labels:
        return shift
    return shift + (mean_positive if call.key is None else sum_class(keys) / class_sizes - keys)
