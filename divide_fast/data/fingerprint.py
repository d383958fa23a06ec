"""The fingerprint by which a checkpoint identifies its dataset."""

import zlib
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from divide_fast.data import MultiViewData, make_row_chunks


def compute_fingerprint(data: MultiViewData) -> dict[str, Any]:
    """Return the shapes and checksums of `data`, keyed by the description that a mismatch error quotes."""
    fingerprint: dict[str, Any] = {"the number of samples": data.n_samples, "the number of views": len(data.views)}
    fingerprint["the checksum of the missing-view pattern"] = zlib.crc32(np.ascontiguousarray(data.mask).data)
    if data.batch is not None:
        fingerprint["the checksum of the batches"] = zlib.crc32(pd.factorize(data.batch)[0].data)
    for v, view in enumerate(data.views):
        chunks = (view[rows] for rows in make_row_chunks(*view.shape))
        checksum = 0
        for chunk in (view.data, view.indices, view.indptr) if sp.issparse(view) else chunks:
            checksum = zlib.crc32(np.ascontiguousarray(chunk).data, checksum)
        fingerprint |= {f"the width of view {v}": view.shape[1], f"the checksum of view {v}": checksum}
    return fingerprint
