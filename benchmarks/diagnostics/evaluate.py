"""Measure the diagnostics through the estimator, and print the tables of docs/diagnostics.md.

python -m benchmarks.diagnostics.evaluate --data DIR {no-clusters,power,refits,outliers,score,time} [SET...]
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.model_selection import train_test_split

from divide_fast import DIVIDE
from divide_fast.data.missing_rows import compute_observed_mask
from divide_fast.diagnostics import ClusterDiagnostics, ClusteringWarning, DataDiagnostics
from divide_fast.diagnostics.cluster_test import SIGNIFICANCE_LEVEL, compute_cluster_p_value
from divide_fast.diagnostics.outliers import OutlierModel
from divide_fast.diagnostics.resampling import compare_partitions
from divide_fast.estimators.execution_context import limit_other_thread_pools
from tests.diagnostics.cases import NULL_FAMILIES, make_blobs, make_mask

NULL_SHAPES = [(45, (3,), 0), (350, (9, 24, 6), 0.4), (130, (260, 70), 0), (120, (18_000,), 0)]
"""Row count, view widths and missing fraction."""
NULL_SEED_COUNT = 20
REFIT_COUNT = 4
BIN_COUNT = 10
BUNDLED_TABLES = ("iris", "wine", "breast_cancer", "digits")
"""Sets that scikit-learn ships. The two halves of their columns are the views."""
POWER_CASES = [(150, 2), (150, 3), (600, 2), (600, 4), (600, 8), (3000, 5)]
"""Row count and cluster count."""
DISTANCES = (3, 3.5, 4, 4.5, 5)
POWER_SEED_COUNT = 10


def load_set(directory, name):
    """Return the views, the observed mask and the classes, with -1 for an unlabeled sample."""
    if name in BUNDLED_TABLES:
        table, classes = getattr(datasets, f"load_{name}")(return_X_y=True)
        return np.array_split(table.astype(np.float32), 2, axis=1), np.ones((len(table), 2), bool), classes
    with np.load(directory / "npz" / f"{name}.npz") as file:
        views = [file[f"view{index}"] for index in range(sum(key[4:].isdigit() for key in file))]
        classes = file["y"].ravel().astype(int)
    views = [sp.csr_array(view) if view.shape[1] > 1000 and np.mean(view != 0) < 0.25 else view for view in views]
    views = [view.astype(np.float32) for view in views]
    return views, np.column_stack([compute_observed_mask(view) for view in views]), classes


def select_rows(views, rows):
    return [view[rows] for view in views]


def print_row(*cells):
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def evaluate_no_clusters(sets):
    """Count the seeds on which the test finds no clusters. It reads only the raw views, so no fit is needed."""

    def count_accepted(draw_views, missing_fraction):
        count = 0
        for seed in range(NULL_SEED_COUNT):
            views = draw_views(np.random.default_rng([1, seed]))
            count += (
                compute_cluster_p_value(views, make_mask(views, missing_fraction, seed), seed) >= SIGNIFICANCE_LEVEL
            )
        return count

    print_row("family", *(f"{rows} x {'+'.join(map(str, widths))}" for rows, widths, _ in NULL_SHAPES))
    for name, draw in NULL_FAMILIES.items():
        print_row(name, *(count_accepted(lambda rng: draw(rng, *shape), missing) for *shape, missing in NULL_SHAPES))  # noqa: B023
    print_row("set", "largest p-value of 3 seeds", "seeds without clusters, columns permuted")
    for name, (views, mask, _) in sets:
        p_value = max(compute_cluster_p_value(views, mask, seed) for seed in range(3))
        rows = np.random.default_rng(0).permutation(np.flatnonzero(mask.all(1)))[:400]
        tables = [view[rows, :1000].toarray() if sp.issparse(view) else view[rows] for view in views[:2]]
        print_row(name, f"{p_value:.0e}", count_accepted(lambda rng: [rng.permuted(t, axis=0) for t in tables], 0))  # noqa: B023


def evaluate_power(sets):
    """Count the seeds on which the test finds equidistant Gaussian groups in 30 columns, and sets with NaN cells."""

    def count_rejected(draw_views):
        all_views = (draw_views(np.random.default_rng([2, seed])) for seed in range(POWER_SEED_COUNT))
        return sum(compute_cluster_p_value(views, make_mask(views), 0) < SIGNIFICANCE_LEVEL for views in all_views)

    def draw_groups(row_count, cluster_count, distance, rng):
        centers = np.linalg.qr(rng.normal(size=(30, cluster_count))).Q.T * distance / np.sqrt(2)
        return [centers[rng.integers(cluster_count, size=row_count)] + rng.normal(size=(row_count, 30))]

    def remove_cells(views, fraction, rng):
        table = np.hstack(views)
        return [np.where(rng.random(table.shape) < fraction, np.nan, table)]

    print_row("samples", "groups", *DISTANCES)
    for case in POWER_CASES:
        print_row(*case, *(count_rejected(partial(draw_groups, *case, distance)) for distance in DISTANCES))
    print_row("set", "25% NaN", "40% NaN")
    for name, (views, _, _) in sets:
        print_row(name, *(count_rejected(partial(remove_cells, views, fraction)) for fraction in (0.25, 0.4)))


def evaluate_refits(sets):
    """Compare confidence_ and stability_ with whole fits on random 80% subsets, with other seeds."""
    print_row("set", "missing", "mean confidence", "kept", "calibration error", "AUC, kept", "AUC, stability")
    pooled = []
    for index, (name, (views, mask, classes)) in enumerate(sets):
        missing_fraction = 0.5 * (index % 2) * (len(views) > 1) * mask.all()
        mask = mask & make_mask(views, missing_fraction)
        cluster_count = len(np.unique(classes[classes >= 0]))
        model = DIVIDE(cluster_count, random_state=10).fit(views, mask=mask)
        confidence, is_kept = [], []
        for seed in range(11, 11 + REFIT_COUNT):
            rows = np.sort(np.random.default_rng(seed).permutation(len(mask))[: int(0.8 * len(mask))])
            labels = DIVIDE(cluster_count, random_state=seed).fit_predict(select_rows(views, rows), mask=mask[rows])
            confidence.append(model.confidence_[rows])
            is_kept.append(compare_partitions(model.labels_[rows], labels)[1])
        confidence, is_kept = np.concatenate(confidence), np.concatenate(is_kept)
        matches_class = compare_partitions(model.labels_[classes >= 0], classes[classes >= 0])[0] > 0.5
        stability = model.stability_[: len(matches_class)]
        error = compute_calibration_error(confidence, is_kept)
        aucs = compute_auc(is_kept, confidence), compute_auc(matches_class, stability)
        print_row(name, f"{missing_fraction:.0%}", confidence.mean(), is_kept.mean(), f"{error:.3f}", *aucs)
        pooled.append((confidence, is_kept, np.full(len(is_kept), 1 / len(is_kept)), matches_class, stability))
    confidence, is_kept, weights, matches_class, stability = map(np.concatenate, zip(*pooled, strict=True))
    means = np.average([confidence, is_kept], 1, weights)
    error = compute_calibration_error(confidence, is_kept, weights)
    print_row(
        "pooled", "", *means, f"{error:.3f}", compute_auc(is_kept, confidence), compute_auc(matches_class, stability)
    )


def compute_calibration_error(confidence, is_kept, weights=None):
    """Return the expected calibration error over BIN_COUNT bins of equal width."""
    weights = np.ones(len(confidence)) if weights is None else weights
    bins = np.minimum(confidence * BIN_COUNT, BIN_COUNT - 1).astype(int)
    return np.abs(np.bincount(bins, weights * (confidence - is_kept))).sum() / weights.sum()


def compute_auc(is_positive, scores):
    return roc_auc_score(is_positive, scores) if 0 < is_positive.mean() < 1 else ""


def evaluate_outliers(sets):
    """Leave out a class and 30% of the other samples. Also add a view of noise, and report its agreement."""
    print_row("set", "held out", "unseen class", "agreement of the views", "of noise")
    for name, (views, mask, classes) in sets:
        rates = []
        for seed, unseen_class in enumerate(np.resize(np.random.default_rng(0).permutation(classes.max() + 1), 6)):
            other_rows = np.flatnonzero((classes != unseen_class) & (classes >= 0))
            training, held_out = train_test_split(other_rows, test_size=0.3, random_state=seed)
            model = OutlierModel.fit(select_rows(views, training), mask[training], seed)
            is_flagged = model.compute_p_values(model.compute_scores(views, mask)) < 0.05
            rates.append([is_flagged[held_out].mean(), is_flagged[classes == unseen_class].mean()])
        noise = np.random.default_rng(0).normal(size=(len(mask), 50))
        *agreement, noise_agreement = DataDiagnostics.fit([*views, noise], np.c_[mask, mask.any(1)], 0).view_agreement
        rates = (f"{rate:.1%}" for rate in np.mean(rates, 0))
        print_row(name, *rates, f"{min(agreement):.2f} to {max(agreement):.2f}", noise_agreement)


def evaluate_score(sets):
    """Choose n_clusters by the score on 30% held-out samples."""
    print_row("set", "classes", "chosen", "ARI, chosen", "ARI, true count")
    for name, (views, mask, classes) in sets:
        training, held_out = train_test_split(np.arange(len(mask)), test_size=0.3, random_state=0)
        class_count = classes.max() + 1
        model = DIVIDE(class_count, random_state=0).fit(select_rows(views, training), mask=mask[training])
        results = {}
        for count in {max(2, round(class_count * factor)) for factor in (0, 1 / 3, 1 / 2, 1, 2, 3)}:
            score = model.recluster(count).score(select_rows(views, held_out), mask=mask[held_out])
            is_labeled = classes[training] >= 0
            results[count] = score, adjusted_rand_score(classes[training][is_labeled], model.labels_[is_labeled])
        chosen = max(results, key=results.get)
        print_row(name, class_count, chosen, results[chosen][1], results[class_count][1])


def evaluate_time(sets):
    """Time all diagnostics of one fit, as the best of three. The embedding is a noisy code of the classes."""
    cases = {name: (views, mask, classes.clip(0)) for name, (views, mask, classes) in sets}
    for name, sizes, widths in [
        ("600 samples, 16 views", [150] * 4, [20] * 16),
        ("20,000 samples, 1,000 clusters", [20] * 1000, [32] * 2),
        ("a million samples", [100_000] * 10, [32] * 2),
    ]:
        views, labels = make_blobs(sizes, widths)
        cases[name] = [view.astype(np.float32) for view in views], make_mask(views), labels
    print_row("data", "seconds")
    for name, (views, mask, labels) in cases.items():
        rng = np.random.default_rng(0)
        embedding = rng.standard_normal((labels.max() + 1, 128), np.float32)[labels]
        embedding += rng.standard_normal(embedding.shape, np.float32)
        durations = []
        for _ in range(3):
            start = time.perf_counter()
            outlier_scores = DataDiagnostics.fit(views, mask, 0).outlier_model.compute_scores(views, mask)
            per_sample = embedding, labels, mask, outlier_scores
            ClusterDiagnostics.fit(*per_sample, 0).compute_confidence(*per_sample)
            durations.append(time.perf_counter() - start)
        print_row(name, min(durations))


TABLES = {
    "no-clusters": evaluate_no_clusters,
    "power": evaluate_power,
    "refits": evaluate_refits,
    "outliers": evaluate_outliers,
    "score": evaluate_score,
    "time": evaluate_time,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory with npz/NAME.npz")
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("sets", nargs="*", help="the sets to use; all by default")
    arguments = parser.parse_args()
    names = arguments.sets or sorted(path.stem for path in (arguments.data / "npz").glob("*.npz"))
    warnings.simplefilter("ignore", ClusteringWarning)
    with limit_other_thread_pools():
        TABLES[arguments.table]((name, load_set(arguments.data, name)) for name in names)


if __name__ == "__main__":
    main()
