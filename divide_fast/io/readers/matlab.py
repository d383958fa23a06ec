"""MATLAB files as plain variables: arrays, sparse matrices, strings, lists (cell arrays) and dicts (structs)."""

import io
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from scipy import sparse

from divide_fast.io.memory_limits import compute_stored_bytes
from divide_fast.io.options import SourceContext

HEADER_BYTES = 128
MI_MATRIX, MI_COMPRESSED = 14, 15


def read_matlab(path: Path, context: SourceContext) -> dict[str, Any]:
    major_version, file_size = scipy.io.matlab.matfile_version(path)[0], path.stat().st_size
    if major_version == 2:
        import h5py

        with h5py.File(path) as file:
            context.require_memory(compute_stored_bytes(file))
            return _flatten_structs({name: _convert_hdf5(file[name]) for name in file if not name.startswith("#")})
    expanded_size, end = _scan_variables(path) if major_version == 1 else (file_size, file_size)
    context.require_memory(expanded_size + end * (end < file_size))
    if end < file_size:
        context.add_note(f"ignored {file_size - end:,} trailing bytes after the last variable")
    with path.open("rb") as stream:
        variables = scipy.io.loadmat(io.BytesIO(stream.read(end)) if end < file_size else stream, spmatrix=False)
    return _flatten_structs({name: _convert_v5(value) for name, value in variables.items() if name[:2] != "__"})


def _flatten_structs(variables: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Prefix each field with its struct's name, unless that struct wraps everything."""
    flat: dict[str, Any] = {}
    for name, value in variables.items():
        inner_prefix = prefix if len(variables) == 1 else f"{prefix}{name}_"
        flat |= _flatten_structs(value, inner_prefix) if isinstance(value, dict) else {prefix + name: value}
    return flat


def _scan_variables(path: Path) -> tuple[int, int]:
    """Return the uncompressed size of a version 5 file's variables, and the offset at which they end."""
    expanded_size, end = 0, HEADER_BYTES
    with path.open("rb") as file:
        tag = struct.Struct("<II" if file.read(HEADER_BYTES).endswith(b"IM") else ">II")
        while len(block := file.read(1024)) > tag.size and tag.unpack_from(block)[0] in (MI_MATRIX, MI_COMPRESSED):
            data_type, size = tag.unpack_from(block)
            if (end := file.seek(end + tag.size + size)) > path.stat().st_size + tag.size:
                raise EOFError("a variable extends past the end of the file")
            if data_type == MI_COMPRESSED:
                size = tag.unpack(zlib.decompressobj().decompress(block[tag.size :], tag.size))[1]
            expanded_size += size
    return expanded_size, end


def _convert_v5(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if isinstance(value, scipy.io.matlab.MatlabOpaque):
        return None
    if value.dtype.names:
        fields = {name: [_convert_v5(item) for item in value[name].ravel("F")] for name in value.dtype.names}
        return {name: items[0] if value.size == 1 else items for name, items in fields.items()}
    if value.dtype == object:
        return _convert_cell_array([_convert_v5(item) for item in value.ravel("F")], value.shape)
    if value.dtype.kind == "U":
        return [text.strip() for text in value.tolist()] if value.size > 1 else "".join(value.tolist())
    return value


def _convert_cell_array(items: list[Any], shape: tuple[int, ...]) -> Any:
    """Unwrap a cell array of one cell array. Return None for a grid, such as views by classes, which is ambiguous."""
    if sum(length > 1 for length in shape) > 1:
        return None
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items


def _convert_hdf5(node: Any) -> Any:
    attributes = node.attrs
    if "MATLAB_object_decode" in attributes or attributes.get("MATLAB_empty"):
        return None
    if "MATLAB_sparse" in attributes:
        indptr = node["jc"][()].astype(np.int64)
        values, rows = (node[key][()] if key in node else np.empty(0) for key in ("data", "ir"))
        shape = int(attributes["MATLAB_sparse"]), len(indptr) - 1
        return sparse.csc_array((values, rows.astype(np.int64), indptr), shape=shape)
    if hasattr(node, "items"):
        return {name: _convert_hdf5(member) for name, member in node.items()}
    # HDF5 lists MATLAB's axes in reverse.
    value = np.asarray(node[()]).T
    if value.dtype == object:
        return _convert_cell_array([_convert_hdf5(node.file[reference]) for reference in value.ravel("F")], value.shape)
    if attributes.get("MATLAB_class") in (b"char", "char"):
        lines = [row.astype("<u2").tobytes().decode("utf-16-le").strip() for row in np.atleast_2d(value)]
        return lines[0] if len(lines) == 1 else lines
    return value
