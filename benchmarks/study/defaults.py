"""The default recipes on the public sets: against scikit-learn, and part by part."""

import warnings

import numpy as np
import scipy.sparse as sp
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.preprocessing import normalize, scale

from divide_fast import CIMICGAN, DIVIDE
from divide_fast.estimators.config import PARTS
from study.jobs import Job, Study, Table

CLASS_COUNTS = {
    "tcga_breast_150": 3,
    "tcga_breast": 3,
    "scgem": 5,
    "webkb": 4,
    "bbcsport": 5,
    "pie": 68,
    "cite_pbmc": 6,
    "100leaves": 100,
    "landuse21": 21,
    "bdgp_2view": 5,
    "acm": 3,
    "asap_protein": 4,
    "scene15": 15,
    "snare_cortex": 15,
    "nutrimouse": 5,
    "stemcells": 3,
    "ngs_incomplete": 5,
    "wikipedia": 10,
    "proteinfold": 27,
    "handwritten": 10,
    "citeseer": 6,
}
DEVELOPMENT_SETS, HELD_OUT_SETS = list(CLASS_COUNTS)[:14], list(CLASS_COUNTS)[14:]
BASELINE_SETS = [
    *("scene15", "landuse21", "100leaves", "bdgp_2view", "pie", "citeseer"),
    *("webkb", "wikipedia", "handwritten", "bbcsport", "nutrimouse"),
]
OTHER_BASELINE_SETS = [
    *("tcga_breast_150", "tcga_breast", "scgem", "stemcells", "proteinfold", "ngs_incomplete", "asap_protein"),
]
ABLATION_SETS = ["tcga_breast_150", "scgem", "landuse21"]


def run_spectral(x: np.ndarray, k: int, seed: int) -> np.ndarray:
    return SpectralClustering(k, affinity="nearest_neighbors", random_state=seed).fit_predict(x)


def run_kmeans(x: np.ndarray, k: int, seed: int) -> np.ndarray:
    return KMeans(k, n_init=10, random_state=seed).fit_predict(x)


def fill_with_means(view: np.ndarray) -> np.ndarray:
    view = (view.toarray() if sp.issparse(view) else view).astype(float)
    return np.where(np.isnan(view), np.nanmean(view, 0), view)


def make_weak_view(views: list[np.ndarray], labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return 0.15 * rng.normal(size=(labels.max() + 1, 30))[labels] + rng.normal(size=(len(labels), 30))


BASELINES = {
    "k-means, standard": (run_kmeans, scale),
    "k-means, balanced": (run_kmeans, lambda view: normalize(scale(view))),
    "spectral, balanced": (run_spectral, lambda view: normalize(scale(view))),
    "spectral, unit": (run_spectral, normalize),
}
EXTRA_VIEWS = {
    "with a view of noise": lambda views, labels, rng: rng.normal(size=(len(labels), 50)),
    "with a weak view": make_weak_view,
    "with a copy of a view": lambda views, labels, rng: views[0],
}
SETTINGS = {**{f"without {part}": {"without": [part]} for part in PARTS}, "no training": {"max_steps": 0}}
SHORT_PAPER, SHORT_PAPER_SETTINGS = "CIMICGAN, own recipe", {"preset": "paper", "max_steps": 300}


def run(job: Job, study: Study) -> dict[str, float]:
    views, labels_true, mask = study.data(job)
    k, rng = labels_true.max() + 1, np.random.default_rng(job.seed)
    if job.variant in BASELINES:
        cluster, preprocess = BASELINES[job.variant]
        features = np.hstack([preprocess(fill_with_means(view)) for view in views])
        return study.score(labels_true, cluster(features, k, job.seed))
    if job.variant in EXTRA_VIEWS:
        views = [*views, EXTRA_VIEWS[job.variant](views, labels_true, rng)]
    if job.variant == "80% of the samples":
        rows = np.sort(rng.permutation(len(labels_true))[: len(labels_true) * 4 // 5])
        views, labels_true = [view[rows] for view in views], labels_true[rows]
    method = CIMICGAN if job.variant.startswith("CIMICGAN") else DIVIDE
    settings = SHORT_PAPER_SETTINGS if job.variant == SHORT_PAPER else SETTINGS.get(job.variant, {})
    model = method(k, device=study.device, random_state=job.seed, **settings)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        result = study.score(labels_true, model.fit_predict(views, mask=mask if job.missing else None))
        if job.variant == "DIVIDE" and not job.missing and job.data in CLASS_COUNTS:
            result["k"] = model.recluster("auto").n_clusters_
            result["auto_ari"] = study.score(labels_true, model.labels_)["ari"]
    return result


def make_job(data: str, variant: str = "DIVIDE", missing: float = 0.0) -> Job:
    return Job("defaults", data, variant, missing)


def make_sets_table(name: str, sets: list[str]) -> Table:
    rows = [[data, str(CLASS_COUNTS[data]), make_job(data)] for data in sets]
    header = ["data", "classes", "ACC / NMI / ARI / ARI with k chosen / k chosen"]
    metrics = ("acc", "nmi", "ari", "auto_ari", "k")
    return Table(name, header, [*rows, ["mean", "", [make_job(data) for data in sets]]], metrics, seeds=5)


def make_baselines_table(name: str, sets: list[str], seeds: int) -> Table:
    rows = [[data, *(make_job(data, baseline) for baseline in BASELINES)] for data in sets]
    return Table(name, ["data", *BASELINES], rows, ("acc",), seeds)


def make_methods_table(name: str, cases: list[tuple[str, float]], methods: list[str], seeds: int) -> Table:
    rows = [[data, f"{rate:.0%}", *(make_job(data, method, rate) for method in methods)] for data, rate in cases]
    header = ["data", "missing", *(f"{method}: ACC / NMI / ARI" for method in methods)]
    return Table(name, header, rows, ("acc", "nmi", "ari"), seeds)


TABLES = [
    make_methods_table(
        "defaults-benchmarks",
        [("scene15", 0.0), ("scene15", 0.5), ("landuse21", 0.0), ("landuse21", 0.5)],
        ["DIVIDE"],
        seeds=5,
    ),
    make_methods_table("defaults-cimic-gan", [("scene15", 0.5), ("landuse21", 0.5)], ["CIMICGAN"], seeds=3),
    make_sets_table("defaults-development", DEVELOPMENT_SETS),
    make_sets_table("defaults-held-out", HELD_OUT_SETS),
    make_methods_table(
        "defaults-images", [("noisy_mnist", 0.0), ("noisy_mnist", 0.5), ("fashion3v", 0.0)], ["DIVIDE"], seeds=5
    ),
    make_methods_table("defaults-images-paper", [("noisy_mnist", 0.5), ("fashion3v", 0.5)], [SHORT_PAPER], seeds=1),
    Table(
        "defaults-subsamples",
        ["80% of the samples of", "ACC / NMI / ARI"],
        [[data, make_job(data, "80% of the samples")] for data in ["tcga_breast_150"]],
        ("acc", "nmi", "ari"),
        seeds=5,
    ),
    Table(
        "defaults-parts",
        ["DIVIDE", *ABLATION_SETS],
        [
            ["defaults" if variant == "DIVIDE" else variant, *(make_job(data, variant) for data in ABLATION_SETS)]
            for variant in ["DIVIDE", *SETTINGS, *EXTRA_VIEWS]
            if variant.removeprefix("without ")
            not in ("incomplete_rows", "links", "column_selection", "mixture_metric")
        ],
        ("acc",),
        seeds=3,
    ),
    make_baselines_table("baselines-features", BASELINE_SETS, seeds=5),
    make_baselines_table("baselines-other", OTHER_BASELINE_SETS, seeds=1),
]
