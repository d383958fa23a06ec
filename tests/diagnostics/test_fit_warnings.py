import numpy as np

from divide_fast.diagnostics import find_warnings

VIEW_NAMES = ["rna", "protein"]
LABELS = np.arange(200) % 2
COMPLETE_MASK = np.ones((200, 2), bool)


def test_no_clusters_is_reported_with_its_consequence():
    (message,) = find_warnings(False, LABELS, COMPLETE_MASK, VIEW_NAMES)
    assert "No clusters found" in message
    assert "The 2 clusters" in message
    assert "set n_clusters" in find_warnings(False, 0 * LABELS, COMPLETE_MASK, VIEW_NAMES)[0]
    assert find_warnings(True, LABELS, COMPLETE_MASK, VIEW_NAMES) == []
    assert find_warnings(None, LABELS, COMPLETE_MASK, VIEW_NAMES) == []


def test_clusters_that_follow_a_missing_view_are_reported():
    mask = np.column_stack([np.ones(200, bool), LABELS == 0])
    assert find_warnings(True, LABELS, mask, VIEW_NAMES) == [
        "The clusters follow which views are missing: 100% of cluster 1 lacks protein, against 50% of all samples."
    ]


def test_views_missing_at_random_are_not_reported_among_many_small_clusters():
    mask = np.random.default_rng(0).random((200, 2)) < 0.5
    assert find_warnings(True, np.arange(200) % 80, mask, VIEW_NAMES) == []
