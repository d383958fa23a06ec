"""MoCo's queue of earlier keys."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from divide_fast.ops.tensors import normalize_rows

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class MemoryBank(nn.Module):
    """A ring buffer of unit rows that starts out random. As in lightly, it is not part of `state_dict()`.

    `size` is `(row_count, feature_count)`, or `row_count` to take the feature count from the first batch.
    """

    bank: Tensor
    bank_ptr: Tensor

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__()
        shape = tuple(size) if isinstance(size, Sequence) else (size,)
        if len(shape) not in (1, 2) or not all(isinstance(x, Integral) and x >= 0 for x in shape):
            raise ValueError(f"memory_bank_size must be a row count or (row_count, feature_count), got {size!r}")
        self.row_count = int(shape[0])
        self.register_buffer("bank", self._draw_rows(shape[1] if len(shape) == 2 else 0), persistent=False)
        self.register_buffer("bank_ptr", torch.zeros(1, dtype=torch.long), persistent=False)

    def _draw_rows(self, feature_count: int) -> Tensor:
        return F.normalize(torch.randn(self.row_count, feature_count))

    def get_rows(self, keys: Tensor) -> Tensor:
        """Return the bank, on the device of `keys`."""
        if self.bank.shape[1] == 0 or self.bank.device != keys.device:
            with torch.inference_mode(False):  # a bank made during validation must accept updates later
                bank = self.bank if self.bank.shape[1] else self._draw_rows(keys.shape[-1]).to(self.bank.dtype)
                self.bank, self.bank_ptr = bank.to(keys.device), self.bank_ptr.to(keys.device)
        if self.bank.shape[1] != keys.shape[-1]:
            raise ValueError(f"the memory bank holds {self.bank.shape[1]} features per row, got {keys.shape[-1]}")
        return self.bank

    @torch.no_grad()
    def enqueue(self, keys: Tensor, group: ProcessGroup | None) -> None:
        """Overwrite the oldest rows with `keys`, or with those of all ranks of `group`.

        Rows past the end of the bank are dropped, as in lightly. So are rows that overflowed, which would make
        every loss NaN until they are overwritten.
        """
        if group is not None:
            from divide_fast.ops.loss.collectives import gather_rows, gather_values

            (row_counts,) = gather_values([len(keys)], keys.device, group)
            keys = gather_rows(keys, list(map(int, row_counts)), group)
        keys = normalize_rows(keys[: self.row_count].to(self.bank.dtype))
        indices = self.bank_ptr + torch.arange(keys.shape[0], device=keys.device)
        is_stored = (indices < self.row_count) & keys.isfinite().all(1)
        indices = indices % self.row_count
        self.bank.index_copy_(0, indices, keys.where(is_stored[:, None], self.bank[indices]))
        next_index = self.bank_ptr + keys.shape[0]
        self.bank_ptr.copy_(next_index.where(next_index < self.row_count, 0))
