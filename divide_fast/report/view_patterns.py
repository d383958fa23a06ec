"""Missing-view patterns."""

import numpy as np
import pandas as pd

from divide_fast.data import Array


def find_view_patterns(mask: Array) -> tuple[Array, Array]:
    """Return the unique rows of `mask`, most frequent first, and each sample's index into them."""
    codes = np.zeros(len(mask), dtype=np.int64)
    for packed_column in np.packbits(mask, axis=1).T:  # Hashing is much faster than sorting the rows.
        codes = pd.factorize(codes * 256 + packed_column)[0]
    patterns = np.empty((codes.max() + 1, mask.shape[1]), dtype=bool)
    patterns[codes] = mask
    order = np.argsort(-np.bincount(codes), kind="stable")
    return patterns[order], np.argsort(order)[codes]
