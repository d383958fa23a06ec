"""The launches of each call of the back end. Every function here can be recorded by `launch_cache.replay`.

With w the row weights and P the softmax, a key's gradient has three parts, each times the logit scale: the queries of
which it is a negative, `sum_i w_i P_ij q_i`; its own queries, `-w_j (1 - P_jj) q_j`; and the walk,
`-(1 - alpha) (M^t - I)^T (w Q)`.
"""

from typing import Any

import torch
from torch import Tensor

from .blocked_softmax import BlockedSoftmax
from .cost_model import Precision, WalkPlan
from .fused_softmax import FusedSoftmax
from .launch_cache import Results
from .pack import MAX_WEIGHTED_QUERY, pack
from .rows import compute_input_grad, compute_row_losses, preprocess_backward, sum_rows
from .softmax import Contrast
from .tiles import MAX_FUSED_DIM, Hardware
from .walk import Vectors, Walk, WalkWeights


def _make_softmax(contrast: Contrast) -> FusedSoftmax | BlockedSoftmax:
    return FusedSoftmax(contrast) if contrast.packed.dim <= MAX_FUSED_DIM else BlockedSoftmax(contrast)


def _get_grad_dtype(x: Tensor, is_needed: bool) -> torch.dtype | None:
    """A gradient in fp16 could underflow before the loss scale is applied."""
    return None if not is_needed else torch.bfloat16 if x.dtype is torch.bfloat16 else torch.float32


def run_contrastive_loss(
    *,
    gpu: Hardware,
    precision: Precision,
    query: Tensor,
    key: Tensor | None,
    negatives: Tensor | None,
    mask: Tensor | None,
    labels: Tensor | None,
    positive_counts: Tensor | None,
    logit_scale: float | Tensor,
    symmetric: bool,
    batch_negatives: bool,
    row_weights: float | Tensor | None,
    needs_grad: tuple[bool, bool, bool, bool],
) -> Results:
    """Return the loss without a walk, and the gradients of the query, the key, the negatives and the logit scale."""
    needs_query, needs_key, needs_negatives, needs_scale = needs_grad
    packed = pack(
        gpu, query if key is None else key, has_low=precision.has_low, negatives=negatives,
        query=None if key is None else query, mask=mask, labels=labels, is_paired=key is None and labels is None,
        logit_scale=logit_scale,
    )  # fmt: skip
    contrast = Contrast(gpu, precision, packed, symmetric, labels is not None, batch_negatives)
    softmax, losses = _make_softmax(contrast), packed.metadata.new_empty(packed.n)
    statistics = softmax.compute_statistics(needs_query or needs_scale)
    weights = 1.0 if row_weights is None else row_weights
    compute_row_losses(contrast, statistics, losses, weights=weights, positive_counts=positive_counts)
    if row_weights is None:
        return [losses]

    # The scale's gradient is the sum of <row, gradient> over the queries. Where they are the keys too, that counts
    # their scores with each other twice, so it is half the sum over all rows, negatives included.
    scale_negatives = negatives if needs_scale and key is None else None
    scale_grads = None
    if needs_scale:
        scale_grads = losses.new_empty(packed.n + (0 if scale_negatives is None else len(scale_negatives)))
    sums = softmax.accumulate_grads(
        needs_query or needs_scale, needs_key, needs_negatives or scale_negatives is not None
    )
    query_grad = key_grad = negatives_grad = None
    if needs_query or needs_scale:
        dtype = _get_grad_dtype(query, needs_query)
        query_grad = compute_input_grad(
            contrast, packed.queries, sums.query, query.shape, dtype, scale_grads=scale_grads
        )
    if needs_key and key is not None:
        key_grad = compute_input_grad(contrast, packed.keys, sums.key, key.shape, _get_grad_dtype(key, True))
    if sums.negatives is not None and negatives is not None:
        negatives_grad = compute_input_grad(
            contrast, packed.negatives, sums.negatives, negatives.shape, _get_grad_dtype(negatives, needs_negatives),
            scale_grads=None if scale_grads is None or scale_negatives is None else scale_grads[packed.n :],
        )  # fmt: skip
    loss, scale_grad = sum_rows(losses, scale_grads, 0.5 if key is None else 1.0)
    return loss, query_grad, key_grad, negatives_grad, scale_grad


def _prepare(
    *,
    gpu: Hardware,
    precision: Precision,
    plan: WalkPlan | None,
    query: Tensor,
    key: Tensor,
    graph: Tensor | None,
    mask: Tensor | None,
    negatives: Tensor | None,
    temperature: float | Tensor,
    sigma: float | Tensor,
    alpha: float | Tensor,
    **weights: Tensor | None,
) -> tuple[Contrast, Walk | None]:
    graph_needs_low = plan is not None and not plan.is_single
    packed = pack(
        gpu, key, has_low=precision.has_low or (graph_needs_low and graph is None), negatives=negatives, query=query,
        mask=mask, temperature=temperature, alpha=alpha, sigma=sigma,
    )  # fmt: skip
    contrast = Contrast(gpu, precision, packed)
    if plan is None:
        return contrast, None
    packed_graph = packed if graph is None else pack(gpu, graph, has_low=graph_needs_low, mask=mask, sigma=sigma)
    return contrast, Walk(gpu, plan, packed_graph, WalkWeights(**weights))


def run_forward(*, compute_grads: bool, keep_weights: bool, **inputs: Any) -> Results:
    """Return each row's loss, query gradient, temperature gradient and lse, then the `WalkWeights` if they are kept."""
    contrast, walk = _prepare(**inputs)
    packed, shape = contrast.packed, inputs["query"].shape
    displacement = None if walk is None else walk.compute_displacement(Vectors(packed.high, packed.low))
    weights = walk.weights if walk is not None and keep_weights else WalkWeights()
    del walk  # the scores can reuse the heat kernel's memory
    softmax = _make_softmax(contrast)
    loss, lse, temperature_grad = (packed.metadata.new_empty(shape[:2]) for _ in range(3))
    compute_row_losses(contrast, softmax.compute_statistics(compute_grads), loss, lse=lse, displacement=displacement)
    if not compute_grads:
        return loss, None, None, None, *weights
    query_grad = compute_input_grad(
        contrast, packed.queries, softmax.accumulate_grads(True, False, False).query, shape, torch.float32,
        displacement=displacement, scale_grads=temperature_grad, for_temperature=True,
    )  # fmt: skip
    return loss, query_grad, temperature_grad, lse, *weights


def run_key_backward(*, row_weights: Tensor, lse: Tensor, **inputs: Any) -> Results:
    """Return the gradients of the keys and the negatives."""
    contrast, walk = _prepare(**inputs)
    packed, key, negatives = contrast.packed, inputs["key"], inputs["negatives"]
    weighted_queries, displacement = preprocess_backward(contrast, row_weights, lse, walk is not None), None
    if walk is not None and weighted_queries is not None:
        x = walk.scale_vectors(weighted_queries, packed.scalars[MAX_WEIGHTED_QUERY.value], is_transposed=True)
        del weighted_queries
        displacement = walk.compute_displacement(x)
        del walk, x
    sums = _make_softmax(contrast).accumulate_grads(False, True, negatives is not None)
    key_grad = compute_input_grad(contrast, packed.keys, sums.key, key.shape, torch.float32, displacement=displacement)
    if negatives is None:
        return key_grad, None
    return key_grad, compute_input_grad(contrast, packed.negatives, sums.negatives, negatives.shape, torch.float32)


def run_walk(
    *,
    gpu: Hardware,
    plan: WalkPlan,
    z: Tensor,
    mask: Tensor | None,
    sigma: float | Tensor,
    rows: range | None,
    x: Tensor,
    max_abs: Tensor,
    is_transposed: bool,
    **weights: Tensor | None,
) -> Results:
    """Return the padded displacement of `x`, then the `WalkWeights` unless they were given."""
    given = WalkWeights(**weights)
    walk = Walk(gpu, plan, pack(gpu, z, has_low=not plan.is_single, mask=mask, sigma=sigma), given, rows)
    displacement = walk.compute_displacement(walk.scale_vectors(x, max_abs, is_transposed))
    return displacement, *(walk.weights if given.row_sums is None else ())
