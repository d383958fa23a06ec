"""The formula with an explicit target matrix, written to be checked by eye: O(n^3 log t) time and O(n^2) memory."""

import torch
from torch import Tensor
from torch.nn import functional as F

from divide_fast.ops.loss.bandwidth import MAX_DUPLICATE_DISTANCE, MEDIAN_FRACTION, MIN_AUTO_SIGMA
from divide_fast.ops.loss.call import LossCall, Sigma
from divide_fast.ops.protocol import SMALL_SIGMA, get_result_dtype
from divide_fast.ops.tensors import disable_autocast, normalize_rows


def _estimate_sigma(z: Tensor, squared_distances: Tensor, mask: Tensor) -> Tensor:
    is_candidate = mask & ~torch.eye(len(z), dtype=torch.bool, device=z.device)
    nearest = squared_distances.gather(1, (z @ z.T).where(is_candidate, -2).argmax(1, keepdim=True))[:, 0]
    median = nearest.where(z.any(1) & (nearest > MAX_DUPLICATE_DISTANCE), torch.nan).nanmedian()
    return (MEDIAN_FRACTION * median).nan_to_num(MIN_AUTO_SIGMA)


def compute_transition_matrix(z: Tensor, sigma: Sigma, steps: int, mask: Tensor | None = None) -> Tensor:
    """Compute M^steps for the rows of `z`. Masked rows are cut off from the others."""
    z = normalize_rows(z.detach().to(get_result_dtype(z)), mask)
    mask = z.new_ones(len(z), dtype=torch.bool) if mask is None else mask
    is_wide_kernel = isinstance(sigma, float) and sigma >= SMALL_SIGMA
    mode = "use_mm_for_euclid_dist" if is_wide_kernel else "donot_use_mm_for_euclid_dist"
    with disable_autocast(z.device):
        squared_distances = torch.cdist(z, z, compute_mode=mode).square()
        if isinstance(sigma, str):
            sigma = _estimate_sigma(z, squared_distances, mask) if len(z) else 1.0
        affinity = torch.exp(-squared_distances / sigma) * (mask[:, None] & mask)
        affinity.fill_diagonal_(1)
        walk = torch.linalg.matrix_power(affinity / affinity.sum(1, keepdim=True), steps)
    return walk / walk.sum(1, keepdim=True)  # over many steps, rounding lets the sums drift from 1


def _compute_direction(call: LossCall, query: Tensor, key: Tensor, negatives: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the row losses of one set of queries against its keys, and which rows have a loss."""
    dtype, n = call.get_dtype(), len(key)
    mask = key.new_ones(n, dtype=torch.bool) if call.mask is None else call.mask
    is_self = torch.eye(n, dtype=torch.bool, device=key.device)
    queries, keys = normalize_rows(query.to(dtype), mask), normalize_rows(key.to(dtype), mask)

    # The target is uniform over a row's class, and then follows the walk.
    is_same_class = is_self if call.labels is None else is_self | (call.labels[:, None] == call.labels) & mask
    walk = compute_transition_matrix(
        (key if call.graph is None else call.graph).to(dtype), call.sigma, call.steps, mask
    )
    target = F.normalize(is_same_class.to(dtype), p=1) @ (call.alpha * is_self.to(dtype) + (1 - call.alpha) * walk)
    is_key_used, has_loss = mask.expand(n, n), mask
    if call.key is None:  # self-pairs are excluded, and their part of the target goes to the positives
        positives = F.normalize((is_same_class & ~is_self).to(dtype), p=1)
        target = target * ~is_self + target.diagonal()[:, None] * positives
        is_key_used, has_loss = mask & ~is_self, mask & positives.any(1)
    if call.batch_negatives == "none":
        is_key_used = is_self

    scaled_queries = queries * call.get_logit_scale()
    logits = [(scaled_queries @ keys.T).where(is_key_used, -1e30)]
    if call.batch_negatives == "all":
        logits.append((scaled_queries @ queries.T).where(mask & ~is_self, -1e30))
    if negatives is not None:
        logits.append(scaled_queries @ normalize_rows(negatives.to(dtype)).T)
    losses = -(target * torch.cat(logits, 1).log_softmax(1)[:, :n]).sum(1)
    return losses.where(has_loss, 0), has_loss


def compute_loss(call: LossCall) -> Tensor:
    """Compute the reduced loss, differentiable by autograd."""
    set_losses = []
    with disable_autocast(call.query.device):
        for query in call.query.unbind() if call.query.ndim == 3 else [call.query]:
            key = query if call.key is None else call.key
            losses, has_loss = _compute_direction(call, query, key, call.negatives)
            if call.symmetric:
                negatives = call.negatives if call.batch_negatives == "all" else None
                losses = (losses + _compute_direction(call, key, query, negatives)[0]) / 2
            set_losses.append(losses)
    losses = torch.stack(set_losses).view(call.query.shape[:-1])
    if call.reduction == "none":
        return losses
    return losses.sum() if call.reduction == "sum" else losses.sum() / (has_loss.sum() * len(set_losses)).clamp_min(1)
