"""The weights of the candidate partitions, and the detection of discrete points."""

import numpy as np
import torch

from divide_fast.cluster.partition import compute_partition_weights, partition_by_consensus
from divide_fast.cluster.sampling import find_distinct_rows
from tests.helpers.estimator_cases import compute_accuracy


def test_a_small_score_margin_decides_only_among_compact_clusters():
    scores = torch.tensor([0.025, 0, 0, 0, 0])
    assert compute_partition_weights(scores, torch.tensor(0.1))[0] < 0.3
    assert compute_partition_weights(scores, torch.tensor(0.6))[0] > 0.7
    assert compute_partition_weights(4 * scores, torch.tensor(0.1))[0] > 0.99


def test_a_dominant_gaussian_is_not_split_among_overlapping_small_ones():
    labels_true, accuracies = np.repeat(np.arange(3), [540, 54, 10]), []
    for seed in range(6):
        points = 3.6 * np.eye(3, 20)[labels_true] + np.random.default_rng(seed).normal(size=(604, 20))
        labels = partition_by_consensus(torch.from_numpy(points).float(), 3, seed)
        accuracies.append(compute_accuracy(labels_true, labels.numpy()))
    assert min(accuracies) > 0.9


def test_points_are_discrete_if_a_few_values_make_up_most_of_them():
    values = torch.from_numpy(np.random.default_rng(0).normal(size=(150, 5))).float()
    assert find_distinct_rows(torch.cat([values, values[:10].repeat(30, 1)]))[1]
    assert not find_distinct_rows(values.repeat(3, 1))[1]
