"""What the autograd functions and the registered operators share."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

Grads = tuple[Tensor | None, ...]
_PLAIN_TYPES = frozenset((Tensor, nn.Parameter, type(None)))


def is_traced(*tensors: Tensor | None) -> bool:
    """Return whether the call must go through the registered operators.

    The kernels write through raw pointers, which a compiler, a tracer such as `make_fx`, a dispatch mode and a tensor
    subclass cannot see.
    """
    if torch.compiler.is_compiling() or is_in_torch_dispatch_mode():
        return True
    return not _PLAIN_TYPES.issuperset(map(type, tensors))


def register_operator(
    name: str,
    schema: str,
    kernel: Callable[..., Any],
    fake_kernel: Callable[..., Any],
    backward: Callable[..., Grads] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> None:
    """Define `torch.ops.divide_fast.<name>`. Without `backward`, its results are constants to autograd.

    `torch.library.custom_op` would import the compiler on first use.
    """
    torch.library.define(f"divide_fast::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(f"divide_fast::{name}", "CompositeExplicitAutograd", torch.no_grad()(kernel))
    torch.library.register_fake(f"divide_fast::{name}", fake_kernel)
    if backward is None:
        torch.library.impl(f"divide_fast::{name}", "Autograd", torch.library.fallthrough_kernel)
    else:
        torch.library.register_autograd(f"divide_fast::{name}", backward, setup_context=setup_context)


class _FirstDerivative(torch.autograd.Function):
    """Ties a gradient to the inputs of the loss, so that differentiating it raises instead of giving zero."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *inputs: Any) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> NoReturn:
        raise RuntimeError('random_walk_loss has no second derivative, except with backend="reference"')


def run_once_differentiable(backward: Callable[[], Grads], inputs: Iterable[Any]) -> Grads:
    """Run `backward` without recording. Under `create_graph=True`, its results raise if differentiated."""
    if not torch.is_grad_enabled():
        return backward()
    with torch.no_grad():
        grads = backward()
    return tuple(None if grad is None else _FirstDerivative.apply(grad, *inputs) for grad in grads)
