"""The public data sets, from a directory whose npz/ holds files with `view0`, `view1`, ... and `y`."""

from pathlib import Path

import numpy as np
import scipy.sparse as sp
from scipy.io import loadmat

CONVENTIONAL_VIEWS = {"scene15": (0, 1), "landuse21": (1, 2)}
MIN_SPARSE_FEATURE_COUNT = 10_000


def load_dataset(directory: Path, name: str, all_views: bool = False) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the views, and class indices with -1 for an unlabelled sample."""
    if name == "tcga_breast_150":
        views, labels = load_dataset(directory, "tcga_breast")
        return [view[:150] for view in views], labels[:150]
    if name == "ngs_incomplete":
        variables = loadmat(directory / "raw" / f"{name}.mat")
        return [view.T for view in variables["data"].ravel()], variables["truelabel"][0, 0].ravel().astype(int) - 1
    with np.load(directory / "npz" / f"{name}.npz") as file:
        view_indices = range(sum(key.startswith("view") for key in file))
        views = (file[f"view{v}"] for v in (view_indices if all_views else CONVENTIONAL_VIEWS.get(name, view_indices)))
        labels = file["y"].ravel().astype(int)
        return (
            [sp.csr_array(view) if view.shape[1] >= MIN_SPARSE_FEATURE_COUNT else view for view in views],
            np.where(labels < 0, -1, np.searchsorted(np.unique(labels[labels >= 0]), labels)),
        )


def make_observed_mask(sample_count: int, view_count: int, rate: float, seed: int) -> np.ndarray:
    """Return an observed mask in which a random fraction `rate` of the samples each lose one view."""
    rng = np.random.default_rng(seed)
    mask = np.ones((sample_count, view_count), bool)
    rows = rng.permutation(sample_count)[: round(rate * sample_count)]
    mask[rows, rng.integers(view_count, size=len(rows))] = False
    return mask
