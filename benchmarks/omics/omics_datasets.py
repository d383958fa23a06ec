"""The public omics data sets, from `npz/NAME.npz` files with `view0`, `view1`, ..., `y` and optionally `batch`."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import sparse

# The assay of each view selects the peers' preprocessing. DIVIDE is not given it.
ASSAYS = {
    "nutrimouse": ("continuous", "continuous"),
    "scgem": ("continuous", "continuous"),
    "tcga_breast": ("continuous", "continuous", "continuous"),
    "stemcells": ("continuous",),
    "cite_pbmc": ("rna", "protein"),
    "asap_protein": ("protein",),
    "snare_cortex": ("rna", "atac"),
}
SIMULATED_BATCHES = {"cite_pbmc-no-protein": 1, "cite_pbmc-no-rna": 0}  # The view that the simulated batch lacks.
DATASET_NAMES = (*ASSAYS, *SIMULATED_BATCHES)


@dataclass(frozen=True)
class Dataset:
    """`labels` is -1 for an unlabeled sample. RNA and ATAC views are CSR arrays."""

    views: list
    assays: tuple[str, ...]
    observed_mask: np.ndarray
    labels: np.ndarray
    batch: np.ndarray | None

    @property
    def class_count(self) -> int:
        return len(np.unique(self.labels[self.labels >= 0]))


def load_dataset(data_directory: Path, name: str, seed: int) -> Dataset:
    """Load a data set. `seed` affects only the simulated batches."""
    if name in SIMULATED_BATCHES:
        return simulate_batch(load_dataset(data_directory, "cite_pbmc", seed), SIMULATED_BATCHES[name], seed)
    with np.load(data_directory / "npz" / f"{name}.npz") as file:
        views = [
            (sparse.csr_array(file[f"view{v}"]) if assay in ("rna", "atac") else file[f"view{v}"]).astype(np.float32)
            for v, assay in enumerate(ASSAYS[name])
        ]
        observed_mask = np.column_stack([~np.isnan(view.sum(axis=1)) for view in views])
        return Dataset(views, ASSAYS[name], observed_mask, file["y"].ravel().astype(int), file.get("batch"))


def simulate_batch(dataset: Dataset, missing_view: int, seed: int) -> Dataset:
    """Put a random half of the cells in a batch that lacks `missing_view`, and thin its counts binomially.

    Each feature's retention probability is 0.5 * lognormal(0, 0.4), capped at 1.
    """
    rng = np.random.default_rng(seed)
    batch = rng.permutation(len(dataset.labels)) % 2
    views = []
    for view in dataset.views:
        retention = np.minimum(0.5 * rng.lognormal(0, 0.4, view.shape[1]), 1)
        counts = sparse.coo_array(view, copy=True)
        probability = np.where(batch[counts.row] == 1, retention[counts.col], 1)
        counts.data = rng.binomial(counts.data.astype(np.int64), probability).astype(np.float32)
        counts.eliminate_zeros()
        views.append(counts.tocsr() if sparse.issparse(view) else counts.toarray())
    observed_mask = dataset.observed_mask.copy()
    observed_mask[batch == 1, missing_view] = False
    return replace(dataset, views=views, observed_mask=observed_mask, batch=batch)
