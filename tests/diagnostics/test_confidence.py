import numpy as np
import pytest
from sklearn.datasets import make_moons

from divide_fast.diagnostics import ClusterDiagnostics
from divide_fast.diagnostics.resampling import compare_partitions, resample_clusters
from tests.diagnostics.cases import make_blobs


def make_embedding(sizes, **settings):
    views, labels = make_blobs(sizes, **settings)
    return np.hstack(views).astype(np.float32), labels


def fit_diagnostics(embedding, labels, outlier_scores=None):
    outlier_scores = np.zeros(len(labels)) if outlier_scores is None else outlier_scores
    return ClusterDiagnostics.fit(embedding, labels, np.ones((len(labels), 2), bool), outlier_scores, 0)


def compute_confidence(diagnostics, embedding, labels, view_count=2, outlier_score=0):
    mask = np.tile(np.arange(2) < view_count, (len(labels), 1))
    return diagnostics.compute_confidence(embedding, labels, mask, np.full(len(labels), outlier_score))


def test_compare_partitions_matches_labels_one_to_one():
    jaccard, is_kept = compare_partitions(np.array([0, 0, 0, 1, 1, 2]), np.array([2, 2, 1, 1, 1, 1]))
    np.testing.assert_allclose(jaccard, [2 / 3, 2 / 4, 1 / 4])
    assert is_kept.tolist() == [True, True, False, True, True, False]


@pytest.mark.parametrize("sizes", [[100] * 4, [2000, 90, 10], [6] * 200], ids=["equal", "rare", "many"])
def test_separated_clusters_are_stable(sizes):
    stability, retention = resample_clusters(*make_embedding(sizes, separation=2), 0)
    assert stability.min() > 0.9
    assert retention.min() > 0.9


def test_curved_clusters_are_stable():
    points, labels = make_moons(600, noise=0.05, random_state=0)
    assert resample_clusters(points.astype(np.float32), labels, 0)[0].min() > 0.85


def test_halves_of_one_group_are_unstable_and_least_certain_at_their_boundary():
    embedding, labels = make_embedding([150] * 3, separation=2)
    offsets = embedding[:, 0] - np.median(embedding[labels == 2, 0])
    labels[(labels == 2) & (offsets > 0)] = 3
    diagnostics = fit_diagnostics(embedding, labels)
    assert diagnostics.stability[2:].max() + 0.15 < diagnostics.stability[:2].min()
    confidence = compute_confidence(diagnostics, embedding, labels)
    assert confidence[labels >= 2].mean() + 0.1 < confidence[labels < 2].mean()
    assert (
        confidence[(labels >= 2) & (abs(offsets) < 0.3)].mean() + 0.1
        < confidence[(labels >= 2) & (abs(offsets) > 1)].mean()
    )


def test_missing_views_and_outlier_scores_lower_confidence():
    clustering = make_embedding([50] * 4)
    diagnostics = fit_diagnostics(*clustering)
    confidence = compute_confidence(diagnostics, *clustering)
    assert confidence.min() > 0.97
    assert (compute_confidence(diagnostics, *clustering, view_count=1) < confidence).all()
    np.testing.assert_allclose(compute_confidence(diagnostics, *clustering, outlier_score=8), 0.25, atol=0.01)


def test_a_rare_cluster_with_high_outlier_scores_keeps_its_confidence():
    embedding, labels = make_embedding([300, 5], separation=2)
    diagnostics = fit_diagnostics(embedding, labels, 8.0 * labels)
    rare = embedding[labels == 1], labels[labels == 1]
    assert compute_confidence(diagnostics, *rare, outlier_score=8).min() > 0.9
    assert compute_confidence(diagnostics, *rare, outlier_score=20).max() < 0.51


def test_a_single_sample_is_not_stored_as_a_centroid():
    assert not fit_diagnostics(*make_embedding([30, 30, 1])).centroids[2].any()


@pytest.mark.parametrize("sizes", [[30], [30, 30], [30, 1, 30], [30] * 12], ids=len)
def test_probabilities_keep_the_label_and_peak_at_the_confidence(sizes):
    embedding, labels = make_embedding(sizes, separation=0.3)
    diagnostics = fit_diagnostics(embedding, labels)
    rng = np.random.default_rng(0)
    confidence = diagnostics.compute_confidence(
        embedding, labels, rng.random((len(labels), 2)) < 0.7, rng.normal(1, 3, len(labels))
    )
    probabilities = diagnostics.compute_probabilities(embedding, labels, confidence)
    assert probabilities.min() >= 0
    np.testing.assert_allclose(probabilities.sum(1), 1)
    np.testing.assert_array_equal(probabilities.argmax(1), labels)
    np.testing.assert_array_equal(probabilities.max(1), confidence)


def test_a_fit_with_incomplete_samples_is_less_certain_on_average():
    embedding, labels = make_embedding([100] * 4, separation=0.4)
    mask, scores = np.ones((400, 2), bool), np.zeros(400)
    mask[::2, 1] = False
    incomplete = ClusterDiagnostics.fit(embedding, labels, mask, scores, 0)
    complete = compute_confidence(fit_diagnostics(embedding, labels), embedding, labels)
    assert incomplete.compute_confidence(embedding, labels, mask, scores).mean() < complete.mean() - 0.02
