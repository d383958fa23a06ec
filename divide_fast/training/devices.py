"""Where a fit runs, and in what precision."""

from contextlib import AbstractContextManager, nullcontext

import torch


def resolve_device(name: str | torch.device) -> torch.device:
    """The device that `name` means; "auto" is the accelerator where there is one."""
    accelerator = None if name == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    try:
        device = (accelerator or torch.device("cpu")) if name == "auto" else torch.device(name)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be 'auto' or a torch device such as 'cpu' or 'cuda:0', got {name!r}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if (
        accelerator is None
        or accelerator.type != device.type
        or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise ValueError(f"device {str(name)!r} is not available on this machine; use 'auto' or 'cpu'")
    return torch.device(device.type, torch.accelerator.current_device_index()) if device.index is None else device


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 on GPUs that multiply in it, else float32."""
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bf16 else torch.float32


def use_device(device: torch.device) -> AbstractContextManager[object]:
    """Make a CUDA `device` the current one, on which Triton launches its kernels."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def fits_on_device(device: torch.device, size: int) -> bool:
    """Whether `size` bytes of data leave the device room to train."""
    return device.type != "cuda" or size < torch.cuda.mem_get_info(device)[0] // 2
