"""The scalar settings on their way from the caller, through the operators, to a back end."""

import torch
from torch import Tensor

from divide_fast.ops.loss.call import Sigma
from divide_fast.ops.loss.checks import check_scalar, check_scalar_range, check_scalar_type
from divide_fast.ops.protocol import get_result_dtype


def prepare_scalar(name: str, value: float | Tensor, query: Tensor, is_traced: bool) -> float | Tensor:
    """Check the setting `name`, and return it as a float or a 0-d tensor on the device of `query`."""
    if type(value) is float and not is_traced and 0 < value <= 1:
        return value  # the usual case, in range for every setting
    check_scalar_type(name, value)
    if isinstance(value, Tensor):
        if not is_traced:
            check_scalar_range(name, value)
            if value.is_cpu and not value.requires_grad:
                return value.item()
        if name in ("alpha", "sigma") and value.dtype is not torch.float64:
            value = value.float()
        return (value.reshape(()) if value.ndim else value).to(query.device)
    if is_traced and _is_symbolic(value):
        # Comparing it, or passing it as an operator's float, would compile one graph for each value.
        return query.new_ones((), dtype=get_result_dtype(query)) * value
    check_scalar_range(name, value)
    return float(value)


def prepare_sigma(sigma: Sigma, query: Tensor, is_traced: bool) -> Sigma:
    return "auto" if is_auto(sigma) else prepare_scalar("sigma", sigma, query, is_traced)  # type: ignore[arg-type]


def is_auto(sigma: Sigma) -> bool:
    return isinstance(sigma, str) and sigma == "auto"


def _is_symbolic(value: float) -> bool:
    """Return whether `torch.compile` is tracing `value` as a variable, as it does once a number has changed."""
    if not torch.compiler.is_compiling() or type(value) not in (float, int):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value)


def split_scalar(value: float | Tensor) -> tuple[Tensor | None, float]:
    """Return a setting as the two arguments of an operator, since a schema has no union types."""
    return (value, 1.0) if isinstance(value, Tensor) else (None, value)


def join_scalar(tensor: Tensor | None, number: float) -> float | Tensor:
    return number if tensor is None else tensor


def read_scalar(name: str, value: float | Tensor, device: torch.device) -> float | Tensor:
    """Check an operator's setting, and return it as back ends take it: as a float, unless it is on a GPU."""
    check_scalar(name, value)
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu else value.reshape(()).to(device)
