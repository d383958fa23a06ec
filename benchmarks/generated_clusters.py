"""Cluster generated data in which noise hides the clusters, and print the table of docs/accuracy.md.

python benchmarks/generated_clusters.py
"""

import warnings

import numpy as np
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import scale

from divide_fast import DIVIDE
from divide_fast.metrics import clustering_scores

SEEDS = range(5)
CLUSTER_COUNT = 4


def draw_clusters(rng, labels, column_count, distance):
    """Unit Gaussian noise around centers that are about `distance` apart."""
    centers = rng.normal(0, distance / np.sqrt(2 * column_count), (CLUSTER_COUNT, column_count))
    return centers[labels] + rng.normal(size=(len(labels), column_count))


def draw_sparse_signal(rng, labels):
    return [np.hstack([draw_clusters(rng, labels, 25, 9), rng.normal(size=(len(labels), 4975))])]


def draw_single_columns(rng, labels):
    offsets = np.pad(7 * np.column_stack(np.divmod(labels, 2)), ((0, 0), (0, 98)))
    return [offsets + rng.normal(size=offsets.shape)]


def draw_overall_size(rng, labels):
    return [draw_clusters(rng, labels, 20, 6) + rng.normal(0, 4, (len(labels), 1))]


def draw_shared_factors(rng, labels):
    factors = rng.normal(size=(len(labels), 3))
    return [draw_clusters(rng, labels, count, 4.5) + factors @ rng.normal(0, 1.5, (3, count)) for count in (25, 15)]


def draw_mixed_columns(rng, labels):
    return [draw_clusters(rng, labels, 10, 6) @ rng.normal(size=(10, 10))]


CASES = {
    "25 informative columns of 5,000": (draw_sparse_signal, "column_selection"),
    "2 bimodal columns of 100": (draw_single_columns, "column_selection"),
    "overall size in 20 columns": (draw_overall_size, "mixture_metric"),
    "3 factors shared by two views": (draw_shared_factors, "mixture_metric"),
    "10 linearly mixed columns": (draw_mixed_columns, "mixture_metric"),
}


def measure_case(draw_views, part, seed):
    """Return the ACC with the true k, with k chosen, without `part`, and of each baseline."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLUSTER_COUNT, size=500)
    views = draw_views(rng, labels)
    table = np.hstack(views)
    whitened = PCA(min(20, table.shape[1]), whiten=True, random_state=seed).fit_transform(scale(table))
    results = [
        DIVIDE(CLUSTER_COUNT, random_state=seed).fit_predict(views),
        DIVIDE(random_state=seed).fit_predict(views),
        DIVIDE(CLUSTER_COUNT, without=[part], random_state=seed).fit_predict(views),
        KMeans(CLUSTER_COUNT, n_init=10, random_state=seed).fit_predict(table),
        SpectralClustering(CLUSTER_COUNT, affinity="nearest_neighbors", random_state=seed).fit_predict(table),
        GaussianMixture(CLUSTER_COUNT, covariance_type="tied", n_init=10, random_state=seed).fit_predict(whitened),
    ]
    return [100 * clustering_scores(labels, result)["acc"] for result in results]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| data | `DIVIDE` | with k chosen | without the part | k-means | spectral | Gaussian mixture |")
    for name, case in CASES.items():
        means = np.mean([measure_case(*case, seed) for seed in SEEDS], 0)
        print(f"| {name} |", " | ".join(f"{mean:.1f}" for mean in means), "|", flush=True)
