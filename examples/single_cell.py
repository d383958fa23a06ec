"""Cluster cells on RNA and surface proteins together, across two batches, and write the result into the AnnData.

Needs the `hdf5` extra. The counts are generated; for your own cells use `anndata.read_h5ad`.
"""

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from divide_fast import DIVIDE, load_views
from divide_fast.io import annotate, describe

rng = np.random.default_rng(0)
n_cells, n_genes = 1000, 600
proteins = ["CD3", "CD4", "CD8", "CD19", "CD14", "CD56"]
surface_markers = {
    "CD4 T": ["CD3", "CD4"],
    "CD8 T": ["CD3", "CD8"],
    "B": ["CD19"],
    "monocyte": ["CD14"],
    "NK": ["CD56"],
}
cell_types = rng.integers(len(surface_markers), size=n_cells)
batch = rng.integers(2, size=n_cells)
cell_ids = pd.Index([f"cell-{i}" for i in range(n_cells)])

# Each cell type upregulates 5% of the genes. Cells differ in sequencing depth, and batches in each gene's capture rate.
expression = rng.gamma(0.6, 0.5, n_genes) * np.where(rng.random((len(surface_markers), n_genes)) < 0.05, 6, 1)
depth = rng.lognormal(sigma=0.3, size=(n_cells, 1))
capture_rates = rng.lognormal(sigma=0.7, size=(2, n_genes))
abundance = np.array([np.where(np.isin(proteins, markers), 60, 5) for markers in surface_markers.values()])
protein_counts = rng.poisson(depth * abundance[cell_types]).astype(np.float32)
protein_counts[rng.random(n_cells) < 0.3] = np.nan  # These cells were not stained.

adata = anndata.AnnData(
    sparse.csr_matrix(rng.poisson(depth * expression[cell_types] * capture_rates[batch]), dtype=np.float32),
    obs=pd.DataFrame({"cell_type": np.array(list(surface_markers))[cell_types], "batch": batch}, index=cell_ids),
    obsm={"protein": pd.DataFrame(protein_counts, index=cell_ids, columns=proteins)},
)

data = load_views(adata, batch="batch")
print(describe(data))
model = DIVIDE(random_state=0).fit(data)

annotate(adata, model)  # Adds obs["divide"] and obsm["X_divide"], ready for scanpy's neighbors and plots.
print(pd.crosstab(adata.obs["cell_type"], adata.obs["divide"]))
