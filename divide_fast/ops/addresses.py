"""Data pointers for the C++ kernels of the layers, the optimizer and the neighbor search."""

import torch
from torch import Tensor


def get_address(name: str, tensor: Tensor | None, element_count: int, dtype: torch.dtype = torch.float32) -> int:
    """Return the data pointer of `tensor` (0 for None), after checking the layout that the kernel assumes."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype or tensor.numel() != element_count or not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(
            f"{name} must be a contiguous CPU tensor of {element_count} {dtype} elements, got shape "
            f"{tuple(tensor.shape)}, strides {tensor.stride()} and dtype {tensor.dtype} on {tensor.device}"
        )
    return tensor.data_ptr()
