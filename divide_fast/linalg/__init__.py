"""Numerical primitives. The submodules work on torch tensors on any device; these two helpers, on NumPy and SciPy."""

import numpy as np
import scipy.sparse as sp

from divide_fast.data import Array, View


def compute_squared_norms(x: View) -> Array:
    return x.multiply(x).sum(1) if sp.issparse(x) else np.einsum("ij,ij->i", x, x)


def scale_rows(x: View, factors: Array) -> View:
    return sp.diags_array(factors.astype(x.dtype)) @ x if sp.issparse(x) else x * factors.astype(x.dtype)[:, None]
