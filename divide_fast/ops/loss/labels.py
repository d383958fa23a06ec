"""Labels as class indices and class sizes, computed without waiting for the device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Classes(NamedTuple):
    """The class of each row. A masked row is alone in its class."""

    indices: Tensor  # int32 (n,), in [0, n)
    sizes: Tensor  # float32 (n,)


def convert_labels(labels: Tensor) -> Tensor:
    """Return int64 labels that are equal where `labels` are."""
    if labels.is_floating_point():
        # Compare the bits. Adding zero turns -0.0 into 0.0.
        labels = labels.detach() + 0.0
        labels = labels.view(torch.int64) if labels.dtype is torch.float64 else labels.float().view(torch.int32)
    return labels.long().contiguous()


def find_classes(labels: Tensor, mask: Tensor | None) -> Classes:
    """Group the rows by their int64 labels."""
    sorted_labels = labels.sort().values
    first = torch.searchsorted(sorted_labels, labels, out_int32=True)
    if mask is not None:
        unused_labels = torch.arange(len(labels), 2 * len(labels), device=labels.device)
        return find_classes(first.where(mask, unused_labels), None)
    return Classes(first, (torch.searchsorted(sorted_labels, labels, out_int32=True, right=True) - first).float())
