"""Cell Ranger's feature-barcode matrices, as Matrix Market files and as HDF5."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.io
from scipy import sparse

from divide_fast.io.memory_limits import compute_stored_bytes
from divide_fast.io.options import SourceContext
from divide_fast.io.readers.single_cell import read_single_cell, split_by_feature_type
from divide_fast.io.source_array import SourceArray, SourceContents, convert_to_view

MATRIX_GLOB = "*matrix.mtx*"
BYTES_PER_ENTRY = 28  # An entry in coordinate form, and in the CSR array.


def read_matrix_market(path: Path, context: SourceContext) -> SourceContents:
    """Read a directory, or the matrix file in it. The three files may share a prefix, as they do in GEO."""
    matrix_path, *others = sorted(path.glob(MATRIX_GLOB)) if path.is_dir() else [path]
    if others:
        raise context.make_error(f"it holds several matrices. Name one of them, such as {matrix_path}.")

    def read_sibling(*names: str) -> pd.DataFrame:
        prefix = str(matrix_path.absolute()).rpartition("matrix.mtx")[0]
        paths = [Path(prefix + name + suffix) for name in names for suffix in ("", ".gz")]
        if not prefix or not any(map(Path.exists, paths)):
            raise context.make_error(f"a 10x matrix.mtx needs {names[0]} beside it, with the same prefix")
        return pd.read_csv(next(filter(Path.exists, paths)), sep="\t", header=None, dtype=str, na_filter=False)

    barcodes, features = read_sibling("barcodes.tsv")[0], read_sibling("features.tsv", "genes.tsv", "peaks.bed")
    context.require_memory(scipy.io.mminfo(matrix_path)[2] * BYTES_PER_ENTRY)
    names, feature_types = features.get(1, features[0]), features.get(2)
    if feature_types is not None and feature_types.str.isdecimal().all():  # The BED file of peaks.
        names, feature_types = features[0] + ":" + features[1] + "-" + features[2], None
    matrix = scipy.io.mmread(matrix_path, spmatrix=False).T
    return SourceContents(_build_views(matrix, barcodes, names, feature_types, context))


def read_hdf5(path: Path, context: SourceContext) -> SourceContents:
    """Read a .h5 file. Version 3 has one group, "matrix", and version 2 has one group per genome."""
    import h5py

    with h5py.File(path) as file:
        if "obs" in file:
            return read_single_cell(path, context)
        groups = [group for group in file.values() if isinstance(group, h5py.Group) and "indptr" in group]
        if not groups:
            raise context.make_error("it is neither a 10x feature-barcode matrix nor an AnnData file")
        context.require_memory(sum(map(compute_stored_bytes, groups)))
        contents = SourceContents()
        for group in groups:
            # Compressed columns of features by barcodes are compressed rows of barcodes by features.
            arrays = tuple(group[key][()] for key in ("data", "indices", "indptr"))
            matrix = sparse.csr_array(arrays, tuple(group["shape"][()][::-1]))
            keys = "barcodes", "features/name" if "features" in group else "gene_names", "features/feature_type"
            barcodes, names, feature_types = (group[key].asstr()[()] if key in group else None for key in keys)
            contents.views += _build_views(matrix, barcodes, names, feature_types, context)
    return contents


def _build_views(matrix: Any, barcodes: Any, names: Any, types: Any, context: SourceContext) -> list[SourceArray]:
    if matrix.shape != (len(barcodes), len(names)):
        raise context.make_error(f"it has {len(barcodes)} barcodes and {len(names)} features for shape {matrix.shape}")
    ids = None if context.get_option("id_column") == "none" else pd.Index(barcodes, dtype="str")
    view = SourceArray(context, context.name, convert_to_view(matrix, context), ids)
    return split_by_feature_type(view, np.asarray(names), types)
