"""Gathers over ranks that hold different numbers of rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from divide_fast.ops.loss.autograd import Grads
from divide_fast.ops.protocol import get_result_dtype


def gather_values(values: Sequence[float], device: torch.device, group: dist.ProcessGroup) -> list[list[float]]:
    """Return, for each of `values`, its value on every rank. It waits for the device."""
    local_values = torch.tensor(values, dtype=torch.float64, device=device)
    return gather_rows(local_values[None], [1] * group.size(), group).T.tolist()


def gather_rows(rows: Tensor, row_counts: list[int], group: dist.ProcessGroup) -> Tensor:
    """Concatenate the rows of all ranks. Backward sums the gradients of all ranks."""
    return _GatherRows.apply(rows, row_counts, group)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_counts: list[int], group: dist.ProcessGroup) -> Tensor:
        start = sum(row_counts[: group.rank()])
        ctx.local_slice, ctx.group = slice(start, start + len(rows)), group
        padded = rows.new_zeros(max(row_counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in row_counts]
        dist.all_gather(parts, padded, group)
        return torch.cat([part[:row_count] for part, row_count in zip(parts, row_counts, strict=True)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Grads:
        total = grad_output.to(get_result_dtype(grad_output), memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=ctx.group)
        return total[ctx.local_slice].clone(), None, None
