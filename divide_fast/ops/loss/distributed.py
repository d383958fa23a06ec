"""The loss over the rows of all ranks of a process group, each rank computing only its own rows.

To one rank's queries, the other ranks' keys are just further negatives, so any back end gives the softmax. Positives
on other ranks and the walk, at one all-gather per step, change the target.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from divide_fast.ops.dispatch import select_backend
from divide_fast.ops.displacement import compute_displacement
from divide_fast.ops.loss.bandwidth import compute_nearest_distances, compute_sigma_from_distances
from divide_fast.ops.loss.call import LossCall
from divide_fast.ops.loss.checks import BATCH_NEGATIVES, REDUCTIONS, check_negative_count
from divide_fast.ops.loss.collectives import gather_rows, gather_values
from divide_fast.ops.loss.composition import LocalBatch, compute_composed_loss, compute_plain_loss
from divide_fast.ops.loss.contrastive_loss import Reduction
from divide_fast.ops.loss.labels import Classes
from divide_fast.ops.loss.walk import WalkFactory, WalkInputs
from divide_fast.ops.protocol import Walk, get_result_dtype

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _describe_shared_settings(call: LossCall, gather_negatives: bool) -> dict[str, float]:
    """Return, as numbers, everything that decides which collectives run and on what shapes."""
    query, graph = call.query, call.graph
    key = query if call.key is None else call.key
    is_recording = torch.is_grad_enabled()
    return {
        "the number of query sets": len(query) if query.ndim == 3 else 1,
        "the width of key": key.shape[1],
        "the dtype of key": _DTYPES.index(key.dtype),
        "whether any embedding is float64": call.get_dtype() is torch.float64,
        "alpha": float(call.alpha),
        "steps": call.steps,
        "sigma": 0 if isinstance(call.sigma, str) else float(call.sigma),
        "the width of graph": 0 if graph is None else graph.shape[1],
        "the dtype of graph": 0 if graph is None else _DTYPES.index(graph.dtype),
        "reduction": REDUCTIONS.index(call.reduction),
        "symmetric": call.symmetric,
        "batch_negatives": BATCH_NEGATIVES.index(call.batch_negatives),
        "gather_negatives": gather_negatives,
        "whether key is given": call.key is not None,
        "whether labels are given": call.labels is not None,
        "whether the keys require a gradient": is_recording and key.requires_grad,
        "the dtype of query": call.symmetric and _DTYPES.index(query.dtype),
        "whether the queries require a gradient": call.symmetric and is_recording and query.requires_grad,
    }


def _make_walk(group: dist.ProcessGroup, row_counts: list[int], inputs: WalkInputs, feature_count: int) -> Walk:
    """Return this rank's rows of the walk on the gathered graph."""
    graph, dtype = inputs.graph, get_result_dtype(inputs.graph)
    start = sum(row_counts[: group.rank()])
    stop = start + row_counts[group.rank()]

    def multiply_no_rows(x: Tensor) -> tuple[Tensor, Tensor]:
        return x[:0].clone(), x.new_zeros(0)

    affinity_matmul: Any = multiply_no_rows
    if start < stop:
        backend = select_backend(inputs.backend, graph.device, dtype)
        affinity_matmul = backend.make_affinity_matmul(graph.to(dtype), inputs.mask, inputs.sigma, start, stop)
    gather = partial(gather_rows, row_counts=row_counts, group=group)
    return lambda x, transposed: compute_displacement(affinity_matmul, x, inputs.steps, transposed, gather)


class DistributedBatch(LocalBatch):
    """The rows of all ranks. It serves one call."""

    mask: Tensor
    contrast_uses_labels = False

    def __init__(self, call: LossCall, gather_negatives: bool, group: dist.ProcessGroup, use_operator: bool) -> None:
        shared_settings = _describe_shared_settings(call, gather_negatives)
        negatives = call.negatives
        local_values = [
            call.query.shape[-2],
            *((0, 0) if negatives is None else (len(negatives), negatives.requires_grad)),
        ]
        values = gather_values([*local_values, *shared_settings.values()], call.query.device, group)
        row_counts, negative_counts, negatives_require_grad, *settings = values
        for name, setting in zip(shared_settings, settings, strict=True):
            if len(set(setting)) > 1:
                raise ValueError(f"the ranks of group must agree on {name}")
        if not any(row_counts):
            raise ValueError("query must have at least one row on some rank of group")

        self.group, self.row_counts = group, list(map(int, row_counts))
        start = sum(self.row_counts[: group.rank()])
        self.rows = slice(start, start + call.query.shape[-2])
        self.differentiable_gathers: list[Tensor] = []
        mask = call.query.new_ones(call.query.shape[-2]) if call.mask is None else call.mask
        super().__init__(self.gather(mask.to(torch.uint8)).bool(), use_operator)
        is_remote = self.mask.clone()
        is_remote[self.rows] = False
        self.remote_indices = is_remote.nonzero()[:, 0]

        self.negatives = negatives
        if gather_negatives and any(negative_counts):
            if negatives is None:
                negatives = call.query.new_empty(0, call.query.shape[-1])
            negatives = negatives.to(call.get_dtype())
            if any(negatives_require_grad) and not negatives.requires_grad:
                negatives = negatives.detach().requires_grad_()  # so that this rank joins the backward collective
            self.negatives = self.gather(negatives, list(map(int, negative_counts)))
        check_negative_count(self.negatives, call.batch_negatives)

    def gather(self, rows: Tensor, row_counts: list[int] | None = None) -> Tensor:
        gathered = gather_rows(rows, row_counts or self.row_counts, self.group)
        if gathered.requires_grad:
            self.differentiable_gathers.append(gathered)
        return gathered

    def get_walk_factory(self) -> WalkFactory:
        return partial(_make_walk, self.group, self.row_counts)

    def estimate_sigma(self, graph: Tensor, backend: str) -> float:
        distances = graph.new_empty(0, dtype=get_result_dtype(graph))
        if self.rows.start < self.rows.stop:
            distances = compute_nearest_distances(graph, self.mask, self.rows.start, self.rows.stop, backend)
        return compute_sigma_from_distances(self.gather(distances)).item()

    def contrast(self, call: LossCall, classes: Classes | None, reduction: Reduction) -> Tensor:
        """Return the loss whose only positive is a query's own key, or which has no positive if there are no keys."""
        call = call._replace(graph=None, labels=None, steps=0)
        directions = call.get_directions()
        remote_keys = []
        if call.batch_negatives != "none":
            remote_keys = [self.gather(key).index_select(0, self.remote_indices) for _, key in directions]
        if call.batch_negatives != "keys":
            return self._contrast_locally(call, [*remote_keys, self.negatives], reduction)
        loss = self._contrast_locally(call._replace(symmetric=False), [remote_keys[0], self.negatives], reduction)
        if not call.symmetric:
            return loss
        query, key = directions[1]
        reverse_call = call._replace(query=query, key=key, symmetric=False)
        return (loss + self._contrast_locally(reverse_call, [remote_keys[1]], reduction)) / 2

    def _contrast_locally(self, call: LossCall, negative_parts: list[Any], reduction: Reduction) -> Tensor:
        negative_parts = [part for part in negative_parts if part is not None and len(part)]
        call = call._replace(negatives=torch.cat(negative_parts) if negative_parts else None)
        row_count = call.query.shape[-2]
        if not row_count:
            return reduction.apply(call.query.to(call.get_dtype()).sum(-1) * call.temperature)
        if call.key is None:
            indices = torch.arange(row_count, dtype=torch.int32, device=call.query.device)
            return super().contrast(call, Classes(indices, torch.ones_like(indices, dtype=torch.float32)), reduction)
        if call.is_plain() and (call.query.ndim == 3 or reduction.name == "none"):
            return reduction.apply(compute_plain_loss(call._replace(reduction="none"), self.use_operator))
        return super().contrast(call, None, reduction)


def compute_group_loss(call: LossCall, gather_negatives: bool, group: dist.ProcessGroup, use_operator: bool) -> Tensor:
    """Return this rank's losses, or the reduced loss of all ranks with the gradient that DDP's average needs."""
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group with this rank in it, such as dist.group.WORLD, got {group!r}")
    if call.backend == "reference":
        call = call._replace(backend="torch")
    batch = DistributedBatch(call, gather_negatives, group, use_operator)
    loss = compute_composed_loss(call, batch)
    # Every rank must run the backward collective of each gather, and DistributedDataParallel expects a gradient for
    # each input, even if this rank has used none of its rows.
    unused = [x for x in (call.key, call.negatives) if x is not None and not (len(x) and call.query.shape[-2])]
    loss = loss + sum(x[:0].sum() for x in (*batch.differentiable_gathers, *unused))
    if call.reduction == "none":
        return loss
    total = loss.detach().clone()
    dist.all_reduce(total, group=group)
    return total + group.size() * (loss - loss.detach())
