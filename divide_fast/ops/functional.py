"""The public loss as a function, and the walk's matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from divide_fast.ops import reference
from divide_fast.ops.loss.autograd import is_traced
from divide_fast.ops.loss.bandwidth import estimate_sigma
from divide_fast.ops.loss.call import LossCall, Sigma
from divide_fast.ops.loss.checks import (
    BACKENDS,
    REDUCTIONS,
    check_choice,
    check_embedding,
    check_negative_count,
    check_options,
    check_row_vector,
    check_steps,
    check_tensors,
)
from divide_fast.ops.loss.composition import compute_local_loss
from divide_fast.ops.loss.scalars import prepare_scalar, prepare_sigma
from divide_fast.ops.loss.walk import compute_transition_matrix

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def random_walk_loss(
    query: Tensor,
    key: Tensor | None = None,
    *,
    graph: Tensor | None = None,
    mask: Tensor | None = None,
    negatives: Tensor | None = None,
    labels: Tensor | None = None,
    temperature: float | Tensor = 0.5,
    logit_scale: float | Tensor | None = None,
    sigma: Sigma = 0.1,
    steps: int = 5,
    alpha: float | Tensor = 0.5,
    symmetric: bool = False,
    batch_negatives: str = "keys",
    reduction: str = "mean",
    group: ProcessGroup | None = None,
    gather_negatives: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Contrastive loss whose targets spread along a random walk, so that near rows are not pushed apart.

    It is the cross entropy between ``softmax(Q K^T / temperature)`` and the constant target
    ``alpha I + (1 - alpha) M^steps``, where `M` is the row-normalized heat kernel of `graph`.
    Every embedding is L2-normalized inside. With ``steps=0`` or ``alpha=1`` it is InfoNCE.

    Parameters
    ----------
    query : Tensor of shape (n, d) or (m, n, d)
        One set of queries, or m sets that share the keys and the target.
    key : Tensor of shape (n, d), optional
        Row i is the positive of query i. Without keys, the queries are contrasted with each other, self-pairs are
        excluded, and `labels` gives the positives (SupCon). A row without a positive then has no loss.
    graph : Tensor of shape (n, any width), optional
        The embeddings that the walk runs on; the keys by default. It gets no gradient.
    mask : boolean Tensor of shape (n,), optional
        False rows leave the queries, the keys and the graph, and may hold anything.
    negatives : Tensor of shape (r, d), optional
        Further keys, such as a MoCo queue. They enter only the softmax's denominator.
    labels : Tensor of shape (n,), optional
        Rows with equal labels are positives. The target is the mean of their targets.
    temperature : float or scalar Tensor, default=0.5
        A tensor receives a gradient.
    logit_scale : float or scalar Tensor, optional
        ``1 / temperature``. If given, it replaces `temperature`.
    sigma : float, scalar Tensor or "auto", default=0.1
        Width of the heat kernel ``exp(-|z_i - z_j|^2 / sigma)``. "auto" is a quarter of the median squared distance
        between a row of the graph and its nearest neighbor.
    steps : int, default=5
        Length of the walk.
    alpha : float or scalar Tensor, default=0.5
        Fraction of the target that stays on a query's positives.
    symmetric : bool, default=False
        Average with the loss of the keys against the queries (CLIP). Each direction walks on its own keys.
    batch_negatives : {"keys", "all", "none"}, default="keys"
        Which other rows of the batch enter a query's softmax: the keys; the keys and the other queries (SimCLR, with
        ``symmetric=True``); or none, which leaves `negatives` (MoCo, with ``steps=0``).
    reduction : {"mean", "sum", "none"}, default="mean"
        The mean is over the rows of all query sets that have a loss, and 0 if there are none.
    group : ProcessGroup, optional
        Contrast and walk over the rows of all ranks. Gradients averaged by DistributedDataParallel
        equal those of one process on the whole batch.
    gather_negatives : bool, default=False
        With `group`, use the `negatives` of all ranks, not only this rank's.
    backend : {"auto", "cpu", "triton", "torch", "reference"}, default="auto"

    Returns
    -------
    Tensor
        A scalar, or with ``reduction="none"`` one loss per query, 0 in masked rows.
        float64 if an embedding is, else float32.
    """
    check_tensors(query, key, graph, mask, negatives)
    if labels is not None:
        check_row_vector("labels", labels, query)
    check_options(query, key, labels is not None, symmetric, batch_negatives)
    if group is None or not gather_negatives:
        check_negative_count(negatives, batch_negatives)
    check_steps(steps)
    check_choice("reduction", reduction, REDUCTIONS)
    check_choice("backend", backend, BACKENDS)
    use_operator = is_traced(query, key, graph, negatives)
    if logit_scale is None:
        temperature = prepare_scalar("temperature", temperature, query, use_operator)
    else:
        temperature = prepare_scalar("logit_scale", logit_scale, query, use_operator)
    alpha = prepare_scalar("alpha", alpha, query, use_operator)
    steps = 0 if not isinstance(alpha, Tensor) and alpha == 1 else steps if type(steps) is int else int(steps)
    if steps and batch_negatives == "none":
        raise ValueError(f"steps must be 0 with batch_negatives='none', as the walk ends on other keys, got {steps}")
    if graph is not None:
        graph = None if not steps or (graph is key and not symmetric) else graph.detach()
    call = LossCall(
        query=query,
        key=key,
        graph=graph,
        mask=mask,
        negatives=negatives if negatives is not None and (group is not None or negatives.shape[0]) else None,
        labels=labels,
        temperature=temperature,
        is_logit_scale=logit_scale is not None,
        sigma=prepare_sigma(sigma, query, use_operator),
        steps=steps,
        alpha=alpha,
        symmetric=bool(symmetric),
        batch_negatives=batch_negatives,
        reduction=reduction,
        backend=backend,
    )
    if group is not None:
        from divide_fast.ops.loss.distributed import compute_group_loss

        if torch.compiler.is_compiling():  # collectives on rows of unequal number cannot be traced
            return torch.compiler.disable(compute_group_loss)(call, gather_negatives, group, use_operator)
        return compute_group_loss(call, gather_negatives, group, use_operator)
    if query.shape[-2] == 0:
        raise ValueError(f"query must have at least one row, got shape {tuple(query.shape)}")
    return reference.compute_loss(call) if backend == "reference" else compute_local_loss(call, use_operator)


def transition_matrix(z: Tensor, *, sigma: Sigma = 0.1, steps: int = 5, backend: str = "auto") -> Tensor:
    """The probabilities with which a random walk on the heat kernel of `z` reaches each row in `steps` steps.

    Parameters
    ----------
    z : Tensor of shape (n, d)
        Embeddings, L2-normalized inside.
    sigma, steps, backend
        As in `random_walk_loss`.

    Returns
    -------
    Tensor of shape (n, n)
        ``M^steps``, whose rows sum to 1. It carries no gradient. float64 if `z` is, else float32.
    """
    check_embedding("z", z)
    check_steps(steps)
    check_choice("backend", backend, BACKENDS)
    z, sigma, steps = z.detach(), prepare_sigma(sigma, z, is_traced(z)), steps if type(steps) is int else int(steps)
    if backend == "reference":
        return reference.compute_transition_matrix(z, sigma, steps)
    if isinstance(sigma, str):
        sigma = estimate_sigma(z, None, backend, use_operator=True)
    return compute_transition_matrix(z, sigma, steps, backend)
