"""Generated multi-view data for the estimators' tests."""

import numpy as np
import pytest

from divide_fast import CIMICGAN, DIVIDE
from divide_fast.metrics import clustering_scores

parametrize_methods = pytest.mark.parametrize("method", [DIVIDE, CIMICGAN])


def make_multiview_blobs(n=120, k=3, widths=(8, 6), distance=6.0, missing=0.0, seed=0):
    """Gaussian clusters of equal size. A fraction `missing` of the samples each lose one view, as a row of NaN."""
    rng = np.random.default_rng(seed)
    labels_true = rng.permutation(n) % k
    views = [distance * rng.normal(size=(k, width))[labels_true] + rng.normal(size=(n, width)) for width in widths]
    for row in rng.permutation(n)[: int(missing * n)]:
        views[rng.integers(len(views))][row] = np.nan
    return views, labels_true


def make_estimator(method, k=3, **settings):
    return method(k, **{"max_steps": 30, "random_state": 0, "device": "cpu", **settings})


def compute_accuracy(labels_true, labels):
    return clustering_scores(labels_true, labels)["acc"]
