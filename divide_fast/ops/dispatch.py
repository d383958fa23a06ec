"""Choose a back end for a device, and say what this machine offers."""

import warnings
from functools import cache
from importlib import import_module, metadata
from typing import cast

import torch

from divide_fast.ops import torch_backend
from divide_fast.ops.protocol import Backend


def _import_backend(name: str) -> Backend:
    return cast(Backend, import_module(f"divide_fast.ops.{name}_backend"))


@cache
def _get_unavailable_reason(name: str, device: torch.device) -> str | None:
    """Return why a compiled back end cannot run on `device`, or None if it can."""
    try:
        module = import_module(f"divide_fast.ops.{name}_backend")
    except ImportError as error:
        return f"it could not be imported ({error})"
    return module.get_unavailable_reason(device)


def _is_below_sm_80(device: torch.device) -> bool:
    """Return whether `device` is an NVIDIA GPU older than any that the Triton kernels are compiled and tested for."""
    return torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0)


@cache
def _resolve_auto(device: torch.device) -> str:
    name = {"cpu": "cpu", "cuda": "triton"}.get(device.type)  # ROCm devices are "cuda" too
    if name is None or (name == "triton" and _is_below_sm_80(device)):
        return "torch"
    if reason := _get_unavailable_reason(name, device):
        message = f'divide_fast is using its slower "torch" back end in place of "{name}": {reason}'
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return "torch"
    return name


def resolve_backend(device: torch.device | str) -> str:
    """Return the name of the back end that `"auto"` picks on `device`. Warns once if that is a fallback."""
    return _resolve_auto(torch.device(device))


@cache
def select_backend(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    """Return the back end that computes a result of `dtype` on `device`."""
    if name in ("cpu", "triton") and (reason := _get_unavailable_reason(name, device)):
        raise ValueError(f'backend="{name}" cannot run on {device}: {reason}')
    if dtype is torch.float64:
        return torch_backend
    return _import_backend(_resolve_auto(device) if name == "auto" else name)


def _get_triton_status(gpus: list[torch.device]) -> str:
    try:
        version = metadata.version("triton") if not gpus else import_module("triton").__version__
    except ImportError:
        return "unavailable: Triton is not installed"
    if not gpus:
        return f"unavailable: no CUDA or ROCm device (Triton {version} is installed)"
    if _is_below_sm_80(gpus[0]):
        return 'not picked by "auto": it needs compute capability 8.0 or more'
    reason = _get_unavailable_reason("triton", gpus[0])
    return f"unavailable: {reason}" if reason else f"available (Triton {version})"


def backend_info() -> dict[str, str]:
    """Return the back ends, instruction set, threads and devices as human-readable strings."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices = ["cpu", *(f"{gpu} ({torch.cuda.get_device_name(gpu)})" for gpu in gpus)]
    if torch.backends.mps.is_available():
        devices.append("mps")
    reason = _get_unavailable_reason("cpu", torch.device("cpu"))
    return {
        "cpu back end": f'unavailable, so "torch" replaces it: {reason}' if reason else "available",
        "triton back end": _get_triton_status(gpus),
        "torch back end": f"available (torch {torch.__version__})",
        "instruction set": "none" if reason else import_module("divide_fast.ops.cpu_backend").instruction_set(),
        "threads": str(torch.get_num_threads()),
        "devices": ", ".join(devices),
    }
