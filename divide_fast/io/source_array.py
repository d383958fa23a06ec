"""The arrays that one source contains, before the sources are aligned."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from divide_fast.data import Array, View
from divide_fast.io.options import SourceContext

type IdIndex = Any  # A pandas Index of strings, or None for a source without IDs.


@dataclass(eq=False)
class SourceArray:
    """Values with one row per sample: a view, a mask, or an annotation (labels or batches)."""

    context: SourceContext
    name: str
    values: View
    ids: IdIndex = None
    feature_names: list[str] | None = None
    id_column_name: str = "index"
    observed_mask: Array | None = None  # False for the samples that the source marks as missing.
    blank_mask: Array | None = None  # True for a table's empty rows: without IDs, either missing samples or spacing.
    has_row_order: bool = True
    requires_request: bool = False  # The view is used only if `views` names it.
    is_whole_file: bool = False

    def __len__(self) -> int:
        return int(self.values.shape[0])


@dataclass
class SourceContents:
    views: list[SourceArray] = field(default_factory=list)
    annotations: list[SourceArray] = field(default_factory=list)


def convert_to_labels(values: Any) -> Array:
    """Return Python integers, floats or strings, with None for a missing value."""
    codes, classes = pd.factorize(np.asarray(values).ravel())
    labels = [int(name) if isinstance(name, float) and name.is_integer() else name for name in classes.tolist()]
    return np.array([*labels, None], dtype=object)[codes]


def is_integral(numbers: Array) -> bool:
    return bool(np.all(np.isnan(numbers) | (numbers == np.floor(numbers))))


def is_discrete(values: Array) -> bool:
    """Return whether a vector could be classes: text or integers, with repeats."""
    return (values.dtype.kind != "f" or is_integral(values)) and len(pd.unique(values)) <= max(2, len(values) * 2 // 3)


def convert_to_view(matrix: Any, context: SourceContext) -> View:
    """Return a float array or a float CSR array. A memory-mapped array is returned unchanged."""
    if isinstance(matrix, np.memmap):
        return matrix
    dtype = np.result_type(matrix.dtype, np.float32)
    if not sparse.issparse(matrix):
        context.require_memory(0 if dtype == matrix.dtype else matrix.size * dtype.itemsize)
        return np.asarray(matrix, dtype=dtype)
    entry_bytes = (dtype != matrix.dtype) * dtype.itemsize + (matrix.format != "csr") * (dtype.itemsize + 4)
    context.require_memory(8 * matrix.shape[0] + entry_bytes * matrix.nnz, "Use fewer samples.")
    try:
        getattr(matrix, "check_format", bool)()  # SciPy's kernels do not check the indices.
    except ValueError as error:
        raise context.make_error(f"it holds a corrupt sparse matrix ({error})") from None
    return sparse.csr_array(matrix, dtype=dtype)
