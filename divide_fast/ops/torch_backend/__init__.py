"""The loss in plain PyTorch, for any device and in bounded memory."""

import torch

from divide_fast.ops.torch_backend.contrastive import compute_loss_and_grads
from divide_fast.ops.torch_backend.heat_kernel import (
    compute_transition_matrix,
    find_nearest_rows,
    make_affinity_matmul,
    make_walk,
)
from divide_fast.ops.torch_backend.row_loss import compute_key_grads, forward

__all__ = [
    "compute_key_grads",
    "compute_loss_and_grads",
    "compute_transition_matrix",
    "find_nearest_rows",
    "forward",
    "get_unavailable_reason",
    "make_affinity_matmul",
    "make_walk",
]


def get_unavailable_reason(device: torch.device) -> str | None:
    return None
