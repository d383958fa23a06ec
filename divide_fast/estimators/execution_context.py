"""Isolation of the estimators from the caller's torch modes and thread pools."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path

import torch
from threadpoolctl import ThreadpoolController

from divide_fast.training.contention import shorten_spin_waits_under_contention

_limit_lock = threading.RLock()


def reset_torch_modes() -> AbstractContextManager[None]:
    """Override the caller's autocast, inference mode, gradient mode and default device."""
    has_autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    has_default_grad_mode = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    # A default device is a torch function mode, which is much faster to detect than the device itself.
    has_function_mode = torch.overrides.has_torch_function((None,))
    return _override_torch_modes() if has_autocast or has_function_mode or not has_default_grad_mode else nullcontext()


@contextmanager
def _override_torch_modes() -> Iterator[None]:
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if not torch.is_grad_enabled():
            stack.enter_context(torch.enable_grad())
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def limit_other_thread_pools() -> Iterator[None]:
    """Limit NumPy's, SciPy's and scikit-learn's pools to one thread, since idle ones spin on torch's cores.

    The OpenBLAS limit is process-wide, so only one thread at a time sets and restores it. A second one would record
    the first one's limit as the value to restore.
    """
    with ExitStack() as stack:
        if _limit_lock.acquire(blocking=False):
            stack.callback(_limit_lock.release)
            stack.enter_context(_find_other_pools().limit(limits=1))
            stack.enter_context(shorten_spin_waits_under_contention())
        yield


@cache
def _find_other_pools() -> ThreadpoolController:
    controller = ThreadpoolController()
    paths = [
        pool["filepath"]
        for pool in controller.info()
        if Path(pool["filepath"]).parent.name in ("numpy.libs", "scipy.libs", "scikit_learn.libs")
        or (pool["internal_api"] == "openblas" and "torch" not in pool["filepath"])
    ]
    return controller.select(filepath=paths)
