"""Argument checks. They never wait for a GPU."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

BACKENDS = ("auto", "cpu", "triton", "torch", "reference")
REDUCTIONS = ("mean", "sum", "none")
BATCH_NEGATIVES = ("keys", "all", "none")
_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_scalar_type(name: str, value: object) -> None:
    """Check that the setting `name` is a number or a scalar tensor."""
    if type(value) is float:
        return
    if not isinstance(value, Tensor):
        if isinstance(value, bool) or not isinstance(value, Real):
            expected = 'a number or "auto"' if name == "sigma" else "a number"
            raise TypeError(f"{name} must be {expected}, got {value!r} of type {type(value).__name__}")
    elif value.numel() != 1:
        raise ValueError(f"{name} must be a number or a scalar tensor, got shape {_get_shape(value)}")
    elif not value.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {value.dtype}")
    elif value.requires_grad and name in ("alpha", "sigma"):
        raise ValueError(f"{name} must not require a gradient, since the target is a constant")


def check_scalar_range(name: str, value: float | Tensor) -> None:
    """Check the value of the setting `name`, unless reading it would wait for a device."""
    if isinstance(value, Tensor):
        if not value.is_cpu:
            return
        value = value.item()
    if name == "alpha":
        if not 0 <= value <= 1:
            raise ValueError(f"alpha must be between 0 and 1, got {value}")
    elif not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")


def check_scalar(name: str, value: float | Tensor) -> None:
    check_scalar_type(name, value)
    check_scalar_range(name, value)


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_steps(steps: int) -> None:
    if type(steps) is not int and (isinstance(steps, bool) or not isinstance(steps, Integral)):
        raise TypeError(f"steps must be an integer, got {type(steps).__name__}")
    if not 0 <= steps < 2**62:
        raise ValueError(f"steps must be 0 or more and below 2**62, got {steps}")


def check_options(query: Tensor, key: Tensor | None, has_labels: bool, symmetric: bool, batch_negatives: str) -> None:
    """Check that the arguments which select the positives and the negatives fit together."""
    if key is None:
        if not has_labels:
            raise TypeError("key must be given, unless labels say which rows of query are positives of each other")
        if symmetric or batch_negatives != "keys" or query.ndim != 2:
            raise ValueError("key must be given with symmetric=True, batch_negatives or several query sets")
    elif batch_negatives != "keys":
        check_choice("batch_negatives", batch_negatives, BATCH_NEGATIVES)
        if has_labels:
            raise ValueError(f"labels must be None with batch_negatives={batch_negatives!r}")
        if symmetric != (batch_negatives == "all"):
            raise ValueError(f"symmetric must be {not symmetric} with batch_negatives={batch_negatives!r}")


def check_negative_count(negatives: Tensor | None, batch_negatives: str) -> None:
    if batch_negatives == "none" and (negatives is None or not negatives.shape[0]):
        raise ValueError("negatives must have at least one row with batch_negatives='none'")


def _get_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)


def _check_tensor(name: str, tensor: Tensor, device: torch.device | None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on the same device as query ({device}), got {tensor.device}")


def check_embedding(name: str, x: Tensor, device: torch.device | None = None, allow_sets: bool = False) -> None:
    """Check for a floating-point matrix with at least one column, or a stack of them if `allow_sets`."""
    _check_tensor(name, x, device)
    if x.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {x.dtype}")
    shape = x.shape
    if not (len(shape) == 2 or (allow_sets and len(shape) == 3 and shape[0] > 0)) or shape[-1] == 0:
        expected = "(n, d) or (m, n, d) with m, d >= 1" if allow_sets else "(rows, d) with d >= 1"
        raise ValueError(f"{name} must have shape {expected}, got {_get_shape(x)}")


def check_row_vector(name: str, vector: Tensor, query: Tensor) -> None:
    """Check that `vector` has one entry for each row of `query`."""
    _check_tensor(name, vector, query.device)
    if vector.shape != (query.shape[-2],):
        raise ValueError(f"{name} must have shape {(query.shape[-2],)} to match query, got {_get_shape(vector)}")


def check_tensors(
    query: Tensor, key: Tensor | None, graph: Tensor | None, mask: Tensor | None, negatives: Tensor | None
) -> None:
    """Check the tensors of the loss, each alone and against the queries."""
    check_embedding("query", query, allow_sets=True)
    device, (n, d) = query.device, query.shape[-2:]
    if key is not None:
        check_embedding("key", key, device)
        if key.shape != (n, d):
            raise ValueError(f"key must have shape {(n, d)} to match query, got {_get_shape(key)}")
    if graph is not None:
        check_embedding("graph", graph, device)
        if graph.shape[0] != n:
            raise ValueError(f"graph must have {n} rows to match query, got shape {_get_shape(graph)}")
    if mask is not None:
        check_row_vector("mask", mask, query)
        if mask.dtype is not torch.bool:
            raise TypeError(f"mask must be boolean (True keeps a row), got {mask.dtype}")
    if negatives is not None:
        check_embedding("negatives", negatives, device)
        if negatives.shape[1] != d:
            raise ValueError(f"negatives must have {d} columns to match query, got shape {_get_shape(negatives)}")
