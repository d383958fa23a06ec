"""The read-out and its parts, on embeddings."""

import numpy as np
import pytest
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.datasets import make_circles
from sklearn.metrics import adjusted_rand_score, silhouette_score
from sklearn.metrics.pairwise import euclidean_distances

from divide_fast.cluster.assignment import fit_voting_assigner
from divide_fast.cluster.clustering import Clusterer
from divide_fast.cluster.consensus import combine_partitions
from divide_fast.cluster.hierarchy import agglomerate, cut_tree
from divide_fast.cluster.silhouette import compute_silhouette
from tests.helpers.estimator_cases import compute_accuracy, make_multiview_blobs


def make_embedding(sample_count, k, distance=3, feature_count=12):
    (points,), labels_true = make_multiview_blobs(sample_count, k, [feature_count], distance)
    return points.astype(np.float32), labels_true


def make_clusterer(points):
    return Clusterer(np.ones(len(points), bool), spectral=True, seed=0)


@pytest.mark.parametrize("k", [1, 2, 7, 60])
def test_tree_cuts_match_scipy(k):
    tree = linkage(np.random.default_rng(0).normal(size=(60, 3)), "average")
    assert adjusted_rand_score(fcluster(tree, k, "maxclust"), cut_tree(tree, k)) == 1


def test_silhouette_approximates_scikit_learn():
    points, labels = make_embedding(300, 4, 1, 40)
    silhouette = compute_silhouette(torch.from_numpy(points), torch.from_numpy(labels), 4)
    assert float(silhouette) == pytest.approx(silhouette_score(points, labels), abs=0.005)


def test_consensus_corrects_independent_errors():
    rng, labels_true = np.random.default_rng(0), np.arange(500) % 5
    noisy = [np.where(rng.random(500) < 0.2, rng.integers(5, size=500), labels_true) for _ in range(9)]
    partitions = torch.from_numpy(np.stack([rng.permutation(5)[labels] for labels in noisy]))
    assert compute_accuracy(labels_true, combine_partitions(partitions, torch.ones(9), 5).numpy()) > 0.995


def test_average_linkage_spends_no_cluster_on_an_outlier():
    points, labels_true = make_embedding(200, 3)
    points[0] += 100
    labels = agglomerate(torch.from_numpy(points), 3, "average", seed=0).numpy()
    assert compute_accuracy(labels_true[1:], labels[1:]) == 1


def test_nested_rings_are_separated():
    points, labels_true = make_circles(600, noise=0.04, factor=0.4, random_state=0)
    assert compute_accuracy(labels_true, make_clusterer(points)(points.astype(np.float32), 2).labels) == 1


def test_more_clusters_than_the_spectral_limit():
    points, labels_true = make_embedding(2000, 200, feature_count=24)
    assert compute_accuracy(labels_true, make_clusterer(points)(points, 200).labels) > 0.99


def test_anchors_reproduce_the_labels_without_holding_a_sample():
    points, labels = make_embedding(200, 4)
    points[0], labels[0] = points[0] + 30, 4
    assigner = fit_voting_assigner(torch.from_numpy(points), torch.from_numpy(labels), 5, seed=0)
    np.testing.assert_array_equal(assigner.predict(points)[0], labels)
    assert euclidean_distances(assigner.anchors, points).min() > 0.5


def test_auto_gives_one_cluster_only_without_evidence_of_clusters():
    points, _ = make_embedding(200, 4)
    assert make_clusterer(points)(points, "auto").assigner.cluster_count == 4
    result = make_clusterer(points)(points, "auto", has_clusters=False)
    np.testing.assert_array_equal(result.assigner.predict_proba(points), np.ones((200, 1)))


def test_splitting_a_cluster_leaves_the_others_unchanged():
    points, _ = make_embedding(400, 6, distance=1)
    clusterer = make_clusterer(points)
    result = clusterer(points, 3)
    for cluster, part_count, expected_labels in ((1, 3, {1, 3, 4}), (3, 2, {3, 5})):
        previous, result = (
            result.labels,
            clusterer.split_cluster(points, result.assigner, result.labels, cluster, part_count),
        )
        np.testing.assert_array_equal(result.labels[previous != cluster], previous[previous != cluster])
        assert set(result.labels[previous == cluster]) == expected_labels
        np.testing.assert_array_equal(result.assigner.predict_proba(points).argmax(1), result.labels)
    with pytest.raises(ValueError, match="cluster must be an integer from 0 to 5, got 6"):
        clusterer.split_cluster(points, result.assigner, result.labels, 6, 2)
