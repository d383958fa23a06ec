"""The base class of both networks."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from divide_fast.models.mlp import Application, run_mlps
from divide_fast.ops import random_walk_loss
from divide_fast.ops.layers.stack import Workspace
from divide_fast.ops.loss.weighted_sum import sum_weighted_losses

PAPER_SIGMA = 0.1


@dataclass
class Batch:
    """The same samples in every view. `mask` is (V, n) and marks the observed rows; it is None when all are.

    `queries` are the online network's inputs: `views`, perhaps with noise. `keys` are the target network's: `views`,
    with some rows perhaps replaced by a neighbor's.
    """

    views: list[Tensor]
    queries: list[Tensor]
    keys: list[Tensor]
    mask: Tensor | None
    workspace: Workspace
    group: Any = None

    @cached_property
    def view_masks(self) -> Sequence[Tensor | None]:
        return [None] * len(self.views) if self.mask is None else self.mask.unbind()


class Network(nn.Module):
    """`online` holds the encoders of which `target` is an exponential moving average."""

    source_views: Tensor
    term_weights: Tensor

    def __init__(self, feature_counts: Sequence[int], weights: Sequence[float]) -> None:
        super().__init__()
        self.views, self.feature_counts, self.weights = range(len(weights)), feature_counts, weights
        # Row u describes the terms whose keys are view u: the queries come from view u, then from each other view.
        source_views = torch.tensor([[u, *self.get_other_views(u)] for u in self.views], device="cpu")
        intra = torch.tensor(weights, dtype=torch.float32, device="cpu")[:, None]
        inter = intra * intra[source_views[:, 1:], 0]
        self.register_buffer("source_views", source_views, persistent=False)
        self.register_buffer("term_weights", torch.cat([intra / intra.sum(), inter / inter.sum()], 1), persistent=False)

    def get_other_views(self, view: int) -> list[int]:
        return [other for other in self.views if other != view]

    def list_view_pairs(self) -> list[tuple[int, int]]:
        """Return the (source, target) pairs of different views, in the order of `source_views[:, 1:]`."""
        return [(v, u) for u in self.views for v in self.get_other_views(u)]

    def create_target_encoders(self, online: Sequence[nn.Module]) -> None:
        self.online: Any = nn.ModuleList(online)
        self.target: Any = deepcopy(self.online).requires_grad_(False)

    def encode_batch(self, batch: Batch) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return the outputs of the online encoders, and of the target encoders."""
        applications = []
        for online, target, x, key, mask in zip(
            self.online, self.target, batch.queries, batch.keys, batch.view_masks, strict=True
        ):
            applications += [Application(online, x, mask), Application(target, key, mask)]
        outputs = run_mlps(applications, batch.workspace)
        return outputs[::2], outputs[1::2]

    def compute_contrastive_loss(
        self,
        batch: Batch,
        queries: Sequence[Sequence[Tensor]],
        keys: Sequence[Tensor],
        steps: int,
        sigma: float = PAPER_SIGMA,
    ) -> Tensor:
        """The random-walk loss within views plus that between them.

        `queries[u]`, in the order of `source_views[u]`, share `keys[u]` and its walk.
        """
        weights = compute_mean_weights(self.get_pair_mask(batch), self.term_weights, len(keys[0]))
        settings: dict[str, Any] = {"temperature": 0.5, "sigma": sigma, "steps": steps, "alpha": 0.5}
        if batch.group is None:
            return sum_weighted_losses(queries, keys, batch.view_masks, weights, **settings)
        row_losses = [
            random_walk_loss(torch.stack([*sets]), key, mask=mask, reduction="none", group=batch.group, **settings)
            for sets, key, mask in zip(queries, keys, batch.view_masks, strict=True)
        ]
        return (torch.stack(row_losses) * weights).sum()

    def get_pair_mask(self, batch: Batch) -> Tensor | None:
        """Return the (V, V, n) mask of the rows that have both view u and view `source_views[u, i]`."""
        return None if batch.mask is None else batch.mask[self.source_views] & batch.mask[:, None]

    def embed(self, views: Sequence[Tensor], mask: Tensor) -> list[Tensor]:
        """One embedding per view, those of missing views inferred from the others. `mask` is (n, V)."""
        raise NotImplementedError

    def infer_observed(self, encoders: Any, views: Sequence[Tensor], mask: Tensor | None) -> list[Tensor]:
        """Apply each encoder to the observed rows of its view."""
        return [
            encoder.infer(x, None if mask is None else mask[:, v])
            for v, (encoder, x) in enumerate(zip(encoders, views, strict=True))
        ]

    def impute_rows(
        self, observed: Sequence[Tensor], predict: Callable[[int, int, Tensor], Tensor], mask: Tensor | None
    ) -> list[Tensor]:
        """Replace each view's missing rows by the weighted mean of `predict(source, target, rows)` over the sample's
        observed views. `predict` returns all rows, and only those in the boolean `rows` are used."""
        completed = list(observed)
        if mask is None:
            return completed
        weights = torch.stack([mask[:, v].float() * weight for v, weight in enumerate(self.weights)], 1).to(
            observed[0].dtype
        )
        weights /= weights.sum(1, keepdim=True)
        for u, is_missing in enumerate(~mask.T):
            completed[u] = observed[u].masked_fill(is_missing[:, None], 0)
            for v in self.get_other_views(u):
                rows = mask[:, v] & is_missing
                if not rows.is_cpu or rows.any():
                    completed[u].addcmul_(predict(v, u, rows), (weights[:, v] * rows)[:, None])
        return completed


def drop_complete_mask(mask: Tensor) -> Tensor | None:
    """Return None if `mask` is all True and on the CPU, where checking it needs no synchronization."""
    return None if mask.is_cpu and mask.numpy().all() else mask


def compute_mean_weights(mask: Tensor | None, weights: Tensor | float, entry_count: int) -> Any:
    """Return the factors that turn a sum into the sum of `weights` times the means along the last axis.

    That axis has `entry_count` entries. A mean is over those that `mask` keeps, and counts as 0 if there are none.
    """
    weights = weights.unsqueeze(-1) if isinstance(weights, Tensor) else weights
    return weights / entry_count if mask is None else mask * (weights / mask.sum(-1, keepdim=True).clamp_min(1))


def sum_masked_means(values: Tensor, mask: Tensor | None, weight: float = 1.0) -> Tensor:
    """Return `weight` times the sum of the means along the last axis."""
    return (values * compute_mean_weights(mask, weight, values.shape[-1])).sum()
