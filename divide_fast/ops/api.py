"""The loss as modules: with the paper's defaults, and in place of the losses of CLIP, SimCLR, MoCo and SupCon."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from divide_fast.ops.functional import random_walk_loss
from divide_fast.ops.loss.call import Sigma
from divide_fast.ops.loss.checks import REDUCTIONS, check_choice, check_embedding
from divide_fast.ops.modules.base import LossModule
from divide_fast.ops.modules.memory_bank import MemoryBank
from divide_fast.ops.modules.process_groups import GroupReference, get_default_group

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class RandomWalkLoss(LossModule):
    """`random_walk_loss` as a module that holds its settings.

    A `temperature` that is an `nn.Parameter` becomes a parameter of the module; a constant tensor, a buffer.
    With `learn_temperature=True`, `temperature` is the initial value of `exp(-log_scale)`, a parameter.
    """

    # Defaults for a module that was pickled without these attributes.
    symmetric, batch_negatives, gather_negatives = False, "keys", False

    def __init__(
        self,
        temperature: float | Tensor = 0.5,
        sigma: Sigma = 0.1,
        steps: int = 5,
        alpha: float | Tensor = 0.5,
        reduction: str = "mean",
        group: ProcessGroup | None = None,
        backend: str = "auto",
        *,
        symmetric: bool = False,
        batch_negatives: str = "keys",
        gather_negatives: bool = False,
        learn_temperature: bool = False,
    ) -> None:
        super().__init__(temperature, sigma, steps, alpha, learn_temperature, backend)
        check_choice("reduction", reduction, REDUCTIONS)
        self.reduction, self.symmetric, self.batch_negatives = reduction, symmetric, batch_negatives
        self.group: ProcessGroup | GroupReference | None = group
        self.gather_negatives = gather_negatives

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        *,
        graph: Tensor | None = None,
        mask: Tensor | None = None,
        negatives: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Tensor:
        """Return the loss of one batch. See `random_walk_loss` for the arguments."""
        return random_walk_loss(
            query,
            key,
            graph=graph,
            mask=mask,
            negatives=negatives,
            labels=labels,
            symmetric=self.symmetric,
            batch_negatives=self.batch_negatives,
            reduction=self.reduction,
            group=self.group.get_group() if isinstance(self.group, GroupReference) else self.group,
            gather_negatives=self.gather_negatives,
            **self.get_settings(),
        )

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self.group is not None and not isinstance(self.group, GroupReference):
            state["group"] = GroupReference(self.group)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self.group, GroupReference):
            self.group = self.group.find_group() or self.group


class ClipLoss(LossModule):
    """CLIP's loss, called like `open_clip.loss.ClipLoss`. The features are L2-normalized inside.

    Parameters
    ----------
    gather_distributed : bool, default=False
        Contrast over the rows of all ranks of the default process group.
    temperature : float or scalar Tensor, default=0.07
        Used by a call without `logit_scale`.
    steps : int, default=0
        Length of the walk. With 0 this is open_clip's loss.
    alpha, sigma, backend
        As in `random_walk_loss`.
    learn_temperature : bool, default=False
        Learn the temperature, as the clamped parameter `log_scale`.
    world_size : int, default=1
        open_clip's argument. More than 1 stands for ``gather_distributed=True``.
    local_loss, gather_with_grad, cache_labels, rank
        open_clip's arguments, which have no effect: each rank computes its own rows, and gradients cross ranks.
    """

    def __init__(
        self,
        gather_distributed: bool = False,
        *,
        temperature: float | Tensor = 0.07,
        steps: int = 0,
        alpha: float | Tensor = 0.5,
        sigma: Sigma = "auto",
        learn_temperature: bool = False,
        backend: str = "auto",
        local_loss: bool = False,
        gather_with_grad: bool = False,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        super().__init__(temperature, sigma, steps, alpha, learn_temperature, backend)
        self.gather_distributed = gather_distributed or world_size > 1

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: float | Tensor | None = None,
        logit_bias: float | Tensor | None = None,
        output_dict: bool = False,
        *,
        labels: Tensor | None = None,
    ) -> Tensor | dict[str, Tensor]:
        """Return the mean of both directions. Pairs with equal `labels`, such as equal captions, are positives."""
        settings = self.get_settings()
        if logit_scale is not None:
            if self.learn_temperature:
                raise ValueError("logit_scale must be None with learn_temperature=True, which supplies it")
            settings["logit_scale"] = logit_scale
        group = get_default_group() if self.gather_distributed else None
        loss = random_walk_loss(image_features, text_features, labels=labels, symmetric=True, group=group, **settings)
        if isinstance(logit_bias, Tensor):
            loss = loss + 0 * logit_bias.sum()  # a bias cancels in the softmax, but DDP expects its gradient
        return {"contrastive_loss": loss} if output_dict else loss


class NTXentLoss(LossModule):
    """The loss of SimCLR, or of MoCo with a memory bank, called like `lightly.loss.NTXentLoss`.

    Parameters
    ----------
    temperature : float or scalar Tensor, default=0.5
    memory_bank_size : int or (int, int), default=0
        The number of earlier keys to use as negatives, optionally with their feature count. 0 gives SimCLR.
    gather_distributed : bool, default=False
        Contrast over the rows of all ranks of the default process group, or fill the memory bank from all of them.
    steps : int, default=0
        Length of the walk. With 0 this is lightly's loss. With a memory bank, a walk also puts the batch's other keys
        into the softmax, since the target reaches them.
    alpha, sigma, backend
        As in `random_walk_loss`.
    learn_temperature : bool, default=False
        Learn the temperature, as the clamped parameter `log_scale`.
    """

    def __init__(
        self,
        temperature: float | Tensor = 0.5,
        memory_bank_size: int | Sequence[int] = 0,
        gather_distributed: bool = False,
        *,
        steps: int = 0,
        alpha: float | Tensor = 0.5,
        sigma: Sigma = "auto",
        learn_temperature: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__(temperature, sigma, steps, alpha, learn_temperature, backend)
        self.memory_bank, self.gather_distributed = MemoryBank(memory_bank_size), gather_distributed

    def forward(self, out0: Tensor, out1: Tensor) -> Tensor:
        """Return the loss of two views of a batch. If `out0` requires a gradient, `out1` enters the memory bank."""
        settings, memory_bank = self.get_settings(), self.memory_bank
        group = get_default_group() if self.gather_distributed else None
        if not memory_bank.row_count:
            return random_walk_loss(out0, out1, symmetric=True, batch_negatives="all", group=group, **settings)
        check_embedding("out1", out1)
        if self.steps and (isinstance(self.alpha, Tensor) or self.alpha != 1):
            settings["group"] = group
        else:
            settings["batch_negatives"] = "none"
        loss = random_walk_loss(out0, out1, negatives=memory_bank.get_rows(out1), **settings)
        if out0.requires_grad:
            memory_bank.enqueue(out1, group)
        return loss


class SupConLoss(LossModule):
    """The supervised contrastive loss, called like `pytorch_metric_learning.losses.SupConLoss`.

    Self-pairs are excluded. The mean runs over each row's positives, then over the rows that have one.

    Parameters
    ----------
    temperature : float or scalar Tensor, default=0.1
    steps : int, default=0
        Length of the walk, which starts in a row's class. With 0 this is pytorch-metric-learning's loss.
    alpha, sigma, backend
        As in `random_walk_loss`.
    gather_distributed : bool, default=False
        Contrast over the rows of all ranks of the default process group.
    learn_temperature : bool, default=False
        Learn the temperature, as the clamped parameter `log_scale`.
    """

    def __init__(
        self,
        temperature: float | Tensor = 0.1,
        *,
        steps: int = 0,
        alpha: float | Tensor = 0.5,
        sigma: Sigma = "auto",
        gather_distributed: bool = False,
        learn_temperature: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__(temperature, sigma, steps, alpha, learn_temperature, backend)
        self.gather_distributed = gather_distributed

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of (n, d) `embeddings` with (n,) `labels`, which may be on another device."""
        check_embedding("embeddings", embeddings)
        group = get_default_group() if self.gather_distributed else None
        labels = torch.as_tensor(labels, device=embeddings.device)
        return random_walk_loss(embeddings, labels=labels, group=group, **self.get_settings())
