"""The random-walk contrastive loss and its back ends."""

from divide_fast.ops.api import ClipLoss, NTXentLoss, RandomWalkLoss, SupConLoss
from divide_fast.ops.dispatch import backend_info, resolve_backend
from divide_fast.ops.functional import random_walk_loss, transition_matrix

__all__ = [
    "ClipLoss",
    "NTXentLoss",
    "RandomWalkLoss",
    "SupConLoss",
    "backend_info",
    "random_walk_loss",
    "resolve_backend",
    "transition_matrix",
]
