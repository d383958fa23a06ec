"""scanpy with Leiden, Harmony, MOFA and SNF, each with conventional preprocessing and the true number of clusters.

A function returns None where its method does not apply to the data set.
"""

import contextlib
import io

import anndata
import harmonypy
import numpy as np
import scanpy as sc
import snf
from mofapy2.run.entry_point import entry_point
from omics_datasets import Dataset
from scipy import sparse
from sklearn.cluster import KMeans, spectral_clustering
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import scale
from sklearn.utils import check_array

VARIABLE_GENE_COUNT = 2000
COMPONENT_COUNT = 30
MOFA_FACTOR_COUNT = 15
SNF_MAX_SAMPLES = 5000  # SNF multiplies dense matrices of shape (n_samples, n_samples).

sc.settings.n_jobs = 1
# snfpy 0.2.2 passes a keyword that scikit-learn has renamed.
snf.compute.check_array = lambda array, force_all_finite, **options: check_array(array, **options)


def preprocess_view(view, assay: str, seed: int) -> np.ndarray:
    """Return standardized features: log-normalized variable genes, CLR of proteins, or LSI of peaks."""
    if assay == "rna":
        adata = anndata.AnnData(sparse.csr_matrix(view, copy=True))
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
        if adata.n_vars > VARIABLE_GENE_COUNT:
            sc.pp.highly_variable_genes(adata, n_top_genes=VARIABLE_GENE_COUNT, subset=True)
        return scale(adata.X.toarray()).clip(-10, 10)
    if assay == "atac":
        tfidf = TfidfTransformer(sublinear_tf=True).fit_transform(view)
        # The first component measures sequencing depth.
        return scale(TruncatedSVD(COMPONENT_COUNT + 1, random_state=seed).fit_transform(tfidf)[:, 1:])
    if assay == "protein":
        view = np.log1p(view)
        view -= view.mean(axis=1, keepdims=True)
    return scale(view)


def preprocess_complete_views(dataset: Dataset, seed: int) -> list[np.ndarray]:
    """Preprocess the views that every sample has."""
    view_indices = np.flatnonzero(dataset.observed_mask.all(axis=0))
    return [preprocess_view(dataset.views[v], dataset.assays[v], seed) for v in view_indices]


def compute_joint_components(dataset: Dataset, seed: int) -> np.ndarray:
    """Concatenate each view's principal components, scaled so that the first has unit variance."""
    scores = [
        PCA(min(COMPONENT_COUNT, *features.shape), random_state=seed).fit_transform(features)
        for features in preprocess_complete_views(dataset, seed)
    ]
    return np.hstack([view_scores / view_scores[:, 0].std() for view_scores in scores])


def run_leiden(embedding: np.ndarray, cluster_count: int, seed: int) -> np.ndarray:
    """Run Leiden on the kNN graph, bisecting the resolution until it gives `cluster_count` clusters."""
    adata = anndata.AnnData(embedding.astype(np.float32))
    # Exact search, which at these sizes takes less time than compiling the approximate one.
    sc.pp.neighbors(adata, use_rep="X", transformer="sklearn", random_state=seed)
    low, high, partitions = 0.01, 8.0, []
    for _ in range(10):
        resolution = (low * high) ** 0.5
        sc.tl.leiden(adata, resolution=resolution, flavor="igraph", n_iterations=2, random_state=seed)
        partitions.append(adata.obs["leiden"].cat.codes.to_numpy())
        if (found_count := partitions[-1].max() + 1) == cluster_count:
            break
        low, high = (resolution, high) if found_count < cluster_count else (low, resolution)
    return min(partitions, key=lambda labels: abs(labels.max() + 1 - cluster_count))


def run_scanpy(dataset: Dataset, seed: int) -> np.ndarray:
    return run_leiden(compute_joint_components(dataset, seed), dataset.class_count, seed)


def run_harmony(dataset: Dataset, seed: int) -> np.ndarray | None:
    if dataset.batch is None:
        return None
    components = compute_joint_components(dataset, seed)
    metadata = {"batch": dataset.batch.astype(str)}
    result = harmonypy.run_harmony(components, metadata, "batch", random_state=seed, verbose=False, ncores=1)
    return run_leiden(np.asarray(result.Z_corr), dataset.class_count, seed)


def run_mofa(dataset: Dataset, seed: int) -> np.ndarray:
    """Run k-means on MOFA's factors. MOFA takes missing views as NaN, and batches as groups."""
    batch = np.zeros(len(dataset.labels)) if dataset.batch is None else dataset.batch
    group_rows = [np.flatnonzero(batch == group) for group in np.unique(batch)]
    matrices = []
    for view, assay, observed_mask in zip(dataset.views, dataset.assays, dataset.observed_mask.T, strict=True):
        features = preprocess_view(view[observed_mask], assay, seed)
        padded = np.full((len(batch), features.shape[1]), np.nan)
        padded[observed_mask] = features
        matrices.append([padded[rows] for rows in group_rows])
    with contextlib.redirect_stdout(io.StringIO()):
        model = entry_point()
        model.set_data_options(use_float32=True)
        model.set_data_matrix(matrices, likelihoods=["gaussian"] * len(matrices))
        model.set_model_options(factors=MOFA_FACTOR_COUNT)
        model.set_train_options(seed=seed + 1, convergence_mode="fast", quiet=True)  # Seed 0 means a random seed.
        model.build()
        model.run()
    factors = model.model.nodes["Z"].getExpectation()[np.argsort(np.concatenate(group_rows))]
    return KMeans(dataset.class_count, n_init=10, random_state=seed).fit_predict(factors)


def run_snf(dataset: Dataset, seed: int) -> np.ndarray | None:
    """Run spectral clustering on the fused network, or on the affinity matrix of a single view."""
    if len(dataset.labels) > SNF_MAX_SAMPLES:
        return None
    neighbor_count = min(20, len(dataset.labels) // 4)
    affinities = [
        snf.make_affinity(features, K=neighbor_count, normalize=False)
        for features in preprocess_complete_views(dataset, seed)
    ]
    fused = snf.snf(affinities, K=neighbor_count) if len(affinities) > 1 else affinities[0]
    return spectral_clustering(fused, n_clusters=dataset.class_count, random_state=seed)
