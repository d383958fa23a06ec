"""The compiled C++ module, or None where the package was installed without a compiler."""

import ctypes
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

extension: Any = import_module("divide_fast._C") if find_spec("divide_fast._C") else None

# The arguments of `use_openmp` with their symbols, in GCC's interface and in that of LLVM and Intel.
_THREAD_SYMBOLS = {"get_thread_index": "omp_get_thread_num", "get_thread_count": "omp_get_num_threads"}
_OPENMP_INTERFACES = (
    _THREAD_SYMBOLS | {"gomp_parallel": "GOMP_parallel"},
    _THREAD_SYMBOLS
    | {f"kmpc_{name}": f"__kmpc_{name}" for name in ("global_thread_num", "push_num_threads", "fork_call")},
)


def _share_openmp_runtime() -> bool:
    """Pass the module the OpenMP runtime that torch has loaded, so that no second one loads.

    Returns False if there is none. The kernels then run on one thread.
    """
    try:
        # On Linux and macOS, a symbol lookup in a library also searches its dependencies.
        library = ctypes.CDLL("libiomp5md.dll" if sys.platform == "win32" else torch._C.__file__)
    except OSError:
        return False
    for symbols in _OPENMP_INTERFACES:
        if all(hasattr(library, symbol) for symbol in symbols.values()):
            addresses = {name: ctypes.cast(library[symbol], ctypes.c_void_p).value for name, symbol in symbols.items()}
            extension.use_openmp(**addresses)
            return True
    return False


threaded = extension is not None and _share_openmp_runtime()

if extension and (isa := os.environ.get("DIVIDE_FAST_ISA")):
    extension.select_isa(isa)
