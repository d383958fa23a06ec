"""The comparison of Triton kernels with PyTorch that precedes their first use on a device."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor


def find_kernel_fault(
    compute_actual: Callable[[], Mapping[str, Tensor]], expected: Mapping[str, Tensor], tolerance: float
) -> str | None:
    """Return why `compute_actual` failed or which result's relative error exceeds `tolerance`, or None if neither."""
    try:
        actual = {name: result.cpu().double() for name, result in compute_actual().items()}
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels
    except Exception as error:  # Triton, its assembler and the C compiler each raise their own kinds
        return f"its kernels failed to compile or run ({type(error).__name__}: {error})"
    for name, result in expected.items():
        value = result.cpu().double()
        difference = float((actual[name] - value).norm() / value.norm().clamp_min(1e-30))
        if not difference <= tolerance:
            return f'in a self-check its {name} differed from "torch" by a relative {difference:.1e}'
    return None
