"""A CSR matrix of torch tensors, for products with dense matrices on any device."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class SparseMatrix:
    """CSR with int64 indices and float32 values. Repeated entries add up.

    Unlike torch's sparse tensors it never coalesces, so no method synchronizes with the device, and its product is
    deterministic on GPUs and 2.5 times faster on CPUs.
    """

    indptr: Tensor
    indices: Tensor
    values: Tensor
    column_count: int

    @classmethod
    def from_scipy(cls, matrix: Any, device: torch.device | str = "cpu") -> Self:
        matrix = matrix.tocsr()
        indptr, indices = (torch.tensor(x, dtype=torch.int64, device=device) for x in (matrix.indptr, matrix.indices))
        return cls(indptr, indices, torch.tensor(matrix.data, dtype=torch.float32, device=device), matrix.shape[1])

    @classmethod
    def from_entries(cls, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Self:
        rows, order = rows.sort(stable=True)
        indptr = torch.searchsorted(rows, torch.arange(shape[0] + 1, device=rows.device))
        return cls(indptr, columns[order], values[order], shape[1])

    @classmethod
    def from_neighbors(cls, indices: Tensor, weights: Tensor, column_count: int | None = None) -> Self:
        """Return the matrix whose row i has `weights[i]` in the columns `indices[i]`. It is square by default."""
        row_count, neighbor_count = indices.shape
        indptr = torch.arange(row_count + 1, device=indices.device) * neighbor_count
        return cls(indptr, indices.flatten(), weights.flatten(), row_count if column_count is None else column_count)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, self.column_count

    @property
    def device(self) -> torch.device:
        return self.values.device

    def get_row_indices(self) -> Tensor:
        """Return the row of each stored entry."""
        return torch.repeat_interleave(self.indptr.diff(), output_size=len(self.indices))

    def transpose(self) -> Self:
        return self.from_entries(self.indices, self.get_row_indices(), self.values, self.shape[::-1])

    def symmetrize(self) -> Self:
        """Return A + A.T."""
        rows = self.get_row_indices()
        return self.from_entries(
            torch.cat([rows, self.indices]), torch.cat([self.indices, rows]), self.values.repeat(2), self.shape
        )

    def scale(self, row_factors: Tensor, column_factors: Tensor | None = None) -> Self:
        """Return diag(row_factors) @ A @ diag(column_factors)."""
        values = self.values * row_factors[self.get_row_indices()]
        return replace(self, values=values if column_factors is None else values * column_factors[self.indices])

    def sum_rows(self) -> Tensor:
        return (self @ self.values.new_ones(self.column_count, 1))[:, 0]

    def __matmul__(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(
            self.indices,
            dense.contiguous(),
            self.indptr,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )
