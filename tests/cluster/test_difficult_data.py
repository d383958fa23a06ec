"""Generated data with one clear answer, which the defaults must find with the cluster count given and chosen."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from divide_fast import DIVIDE
from divide_fast.cluster import clustering
from divide_fast.estimators import config
from tests.helpers.estimator_cases import compute_accuracy, make_estimator

FEATURE_COUNTS = (24, 18)


def make_clusters(rng, sizes, distance=1.5):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    centers = [distance * rng.normal(size=(len(sizes), count)) for count in FEATURE_COUNTS]
    return [center[labels] + rng.normal(size=center[labels].shape) for center in centers], labels


def make_unequal_sizes(rng):
    return make_clusters(rng, [500, 50, 7])


def make_long_tail(rng):
    return make_clusters(rng, [250, 100, 50, 30, 20, 15, 10, 10, 8, 8, 8, 8])


def make_ordered_levels(rng):
    labels = np.arange(300) % 5
    return [3 * labels[:, None] + rng.normal(size=(300, count)) for count in FEATURE_COUNTS], labels


def make_irrelevant_category(rng):
    views, labels = make_clusters(rng, [100] * 3, 1.3)
    return [np.hstack([views[0], np.eye(4)[rng.integers(4, size=300)]])], labels


def make_columns_missing_by_panel(rng):
    views, labels = make_clusters(rng, [80] * 4)
    for view in views:
        view[::2, ::2] = np.nan
    return views, labels


def make_views_missing_by_cluster(rng):
    views, labels = make_clusters(rng, [70] * 5)
    views[0][labels == 0] = views[1][labels > 2] = np.nan
    return views, labels


@pytest.mark.filterwarnings("ignore::divide_fast.diagnostics.ClusteringWarning")
@pytest.mark.parametrize(
    "make_data",
    [
        make_unequal_sizes,
        make_long_tail,
        make_ordered_levels,
        make_irrelevant_category,
        make_columns_missing_by_panel,
        make_views_missing_by_cluster,
    ],
)
def test_clusters_are_found(make_data):
    views, labels_true = make_data(np.random.default_rng(0))
    model = make_estimator(DIVIDE, "auto", max_steps=None).fit(views)
    assert adjusted_rand_score(labels_true, model.labels_) > 0.95
    assert adjusted_rand_score(labels_true, model.recluster(labels_true.max() + 1).labels_) > 0.95


def test_a_rare_cluster_is_found_in_memory_mapped_views_larger_than_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "MAX_SAMPLE_COUNT", 3000)
    monkeypatch.setattr(clustering, "MAX_GRAPH_ROWS", 1000)
    views, labels_true = make_clusters(np.random.default_rng(0), [10_000, 10_000, 10_000, 30], 2)
    for v, view in enumerate(views):
        np.save(tmp_path / f"{v}.npy", view)
    labels = make_estimator(DIVIDE, "auto").fit_predict([np.load(tmp_path / f"{v}.npy", mmap_mode="r") for v in (0, 1)])
    assert compute_accuracy(labels_true, labels) == 1
