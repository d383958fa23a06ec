"""Whether a view counts as sparse, and its dense copy."""

import numpy as np
import scipy.sparse as sp

from divide_fast.data import Array, View

MAX_SPARSE_DENSITY = 0.25
MIN_SPARSE_FEATURE_COUNT = 30


def is_mostly_zero(view: View) -> bool:
    """Whether a view is wide and mostly zero, however it is stored."""
    row_count, feature_count = view.shape
    if feature_count < MIN_SPARSE_FEATURE_COUNT:
        return False
    # NumPy counts booleans several times faster than floats.
    nonzero_count = view.count_nonzero() if sp.issparse(view) else np.count_nonzero(view != 0)
    return bool(nonzero_count < MAX_SPARSE_DENSITY * row_count * feature_count)


def to_dense(view: View) -> Array:
    """Return a dense float64 copy."""
    return view.astype(np.float64).toarray() if sp.issparse(view) else np.array(view, np.float64)
