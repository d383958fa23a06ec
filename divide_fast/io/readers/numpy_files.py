"""NumPy's .npy and .npz files. Nothing is ever unpickled."""

import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from divide_fast.io.errors import InputError
from divide_fast.io.options import SourceContext

MIN_MEMMAP_BYTES = 1 << 24


def read_npy(path: Path, context: SourceContext) -> dict[str, Any]:
    with path.open("rb") as file:
        byte_count = _read_byte_count(file, str(path))
    return {context.name: np.load(path, mmap_mode="r" if byte_count >= MIN_MEMMAP_BYTES else None)}


def read_npz(path: Path, context: SourceContext) -> dict[str, Any]:
    byte_count = 0
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        for name in members:
            with archive.open(name) as file:
                byte_count += _read_byte_count(file, f"{path}: {name.removesuffix('.npy')!r}")
    context.require_memory(byte_count)
    if {"format.npy", "shape.npy", "data.npy"} <= set(members):
        return {context.name: sparse.load_npz(path)}
    with np.load(path) as arrays:
        return {name.removesuffix(".npy"): arrays[name] for name in members}


def _read_byte_count(file: IO[bytes], subject: str) -> int:
    """Return the size that an array's header declares, or raise if the array is pickled."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        remedy = "Save each view as a numeric array, as in numpy.savez(path, view0=a, view1=b), and text as dtype=str"
        raise InputError(f"{subject} holds pickled objects, which are never loaded since they can run code. {remedy}.")
    return int(np.prod(shape, dtype=float)) * dtype.itemsize
