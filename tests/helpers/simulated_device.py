"""A simulated accelerator, for data-dependent code that meta tensors cannot run.

Its tensors live on the CPU but report the meta device. As on a GPU, mixing them with host tensors or reading them
through NumPy raises, and each call that would wait for the device is counted.
"""

import sys
from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("meta")
_SYNCHRONIZING = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "unique", "equal"}
_MIXING_ALLOWED = {"copy_", "_has_compatible_shallow_copy_type", "__set__"}


def _is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_simulated", False)


def _mark(result):
    for tensor in tree_leaves(tuple(result) if isinstance(result, tuple) else result):
        if isinstance(tensor, Tensor):
            tensor.untyped_storage().is_simulated = True
    return result


class SimulatedDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.synchronizations = Counter()  # by the calling function of the package

    def _count_synchronization(self):
        frame = sys._getframe()
        while frame and not frame.f_globals["__name__"].startswith("divide_fast"):
            frame = frame.f_back
        if frame and frame.f_code.co_name == "to_array":
            frame = frame.f_back
        self.synchronizations[frame and frame.f_code.co_qualname] += 1

    def _move(self, tensor, args, kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **{k: v for k, v in kwargs.items() if k != "copy"})
        to_device = _is_on_device(tensor) if device is None else device == DEVICE
        if _is_on_device(tensor) and not to_device:
            self._count_synchronization()
        result = tensor.to(dtype or tensor.dtype, copy=kwargs.get("copy", False) or to_device != _is_on_device(tensor))
        return _mark(result) if to_device else result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name in ("to", "cpu"):
            return self._move(args[0], args[1:] if name == "to" else ("cpu",), kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_on_device = any(map(_is_on_device, tensors))
        if is_on_device and name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if function.__self__.__name__ == "device" else False
        if is_on_device and name in ("numpy", "__array__"):
            assert kwargs.get("force"), "NumPy cannot read a tensor on the device"
            self._count_synchronization()
            return function(*args, **kwargs).copy()
        if is_on_device and name in ("__getitem__", "__setitem__"):
            assert _is_on_device(args[0]), "a host tensor cannot take device indices or values"
            if any(isinstance(index, Tensor) and index.dtype == torch.bool for index in tree_leaves(args[1])):
                self._count_synchronization()
        elif is_on_device and name not in _MIXING_ALLOWED:
            assert all(_is_on_device(x) or not x.ndim for x in tensors), f"{name} mixes host and device tensors"
        if is_on_device and (name in _SYNCHRONIZING or (name == "copy_" and not _is_on_device(args[0]))):
            self._count_synchronization()
        if kwargs.get("device") is not None:
            is_on_device, kwargs["device"] = torch.device(kwargs["device"]) == DEVICE, "cpu"
        result = function(*args, **kwargs)
        return _mark(result) if is_on_device and name != "copy_" else result
