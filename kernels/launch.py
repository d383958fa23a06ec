"""The two ways to run work on the device, a Triton kernel and a library matmul. Both can be recorded."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .tiles import Tiles


class RuntimeFloat(float):
    """A float argument of a recorded call. It is passed on to kernels as it is, and may differ in each replay."""


class Recorder(Protocol):
    def add_launch(self, compiled: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None: ...

    def add_call(self, function: Callable[..., None], args: tuple[Any, ...]) -> None: ...


active_recorder: ContextVar[Recorder | None] = ContextVar("active_recorder", default=None)


def launch(kernel: Any, grid: tuple[int, ...], tiles: Tiles, **arguments: Any) -> None:
    """Run `kernel` on the current stream. `tiles` sets BLOCK_M, BLOCK_N and the compiler's options."""
    arguments |= {"BLOCK_M": tiles.rows, "BLOCK_N": tiles.columns}
    if mismatched := arguments.keys() ^ set(kernel.arg_names):
        raise TypeError(f"missing or unknown arguments of {kernel.__name__}: {sorted(mismatched)}")
    arguments = {name: arguments[name] for name in kernel.arg_names}
    compiled = kernel.run(
        *(float(x) if isinstance(x, RuntimeFloat) else x for x in arguments.values()),
        grid=grid,
        warmup=False,
        enable_fp_fusion=True,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    if recorder := active_recorder.get():
        recorder.add_launch(compiled, grid, arguments)


def describe(x: Tensor | None, tiles: Tiles, *block_shape: int) -> Tensor | TensorDescriptor | None:
    """Return `x` as a kernel loads blocks of it under `tiles`. A block of one axis is a block of `x` flattened."""
    if x is None or not tiles.descriptors:
        return x
    return TensorDescriptor.from_tensor(x.view(-1) if len(block_shape) == 1 else x, list(block_shape))


def matmul(a: Tensor, b: Tensor, output: Tensor, accumulate: bool = False) -> None:
    """Write or add the product of two fp16 matrices to `output`, which is fp32 if `accumulate` is set."""
    _run_matmul(a, b, output, accumulate)
    if recorder := active_recorder.get():
        recorder.add_call(_run_matmul, (a, b, output, accumulate))


def _run_matmul(a: Tensor, b: Tensor, output: Tensor, accumulate: bool) -> None:
    """Autocast leaves calls with `out=` alone."""
    if not a.is_cuda:  # for Triton's interpreter: `out_dtype` has no CPU kernel
        product = torch.mm(a.float(), b.float(), out=torch.empty_like(output, dtype=torch.float32))
        output.copy_(product + output if accumulate else product)
    elif accumulate:
        torch.addmm(output, a, b, out_dtype=output.dtype, out=output)
    elif output.dtype is a.dtype:
        torch.mm(a, b, out=output)
    else:
        torch.mm(a, b, out_dtype=output.dtype, out=output)
