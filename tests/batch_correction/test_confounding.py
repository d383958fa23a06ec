import numpy as np
import pytest

from divide_fast.batch_correction import find_batch_warnings


def find_table_warnings(table, has_batch_effects=True, has_clusters=True):
    """Return the warnings for a table of sample counts by batch (rows) and cluster (columns)."""
    batch, labels = np.indices(np.shape(table)).reshape(2, -1).repeat(np.ravel(table), axis=1)
    return find_batch_warnings(labels, batch, has_batch_effects=has_batch_effects, has_clusters=has_clusters)


@pytest.mark.parametrize("table", [[[50, 50], [50, 50]], [[90, 10], [10, 90]], [[9, 9, 0], [0, 9, 9], [9, 0, 9]]])
def test_batches_that_share_clusters_raise_no_warning(table):
    assert find_table_warnings(table) == []


@pytest.mark.parametrize(
    ("table", "options", "expected_text"),
    [
        ([[50, 0], [0, 50]], {}, "batch '0', '1' shares fewer than 2"),
        ([[50, 50], [50, 50], [0, 50]], {}, "batch '2' shares fewer than 2"),
        ([[50, 50, 0], [50, 50, 40]], {}, "cluster 2 in batch '1'"),
        ([[50], [50]], {}, "no clusters remain"),
        ([[25, 25], [25, 25]], {"has_clusters": False}, "no clusters remain"),
        ([[50, 50]] + [[1, 0]] * 7, {"has_batch_effects": False}, "7 of 8 batches have fewer than 3 samples"),
    ],
)
def test_confounding_raises_a_warning(table, options, expected_text):
    [message] = find_table_warnings(table, **options)
    assert expected_text in message


@pytest.mark.parametrize(("axes", "expected_count"), [([0, 0], 0), ([0, 1], 1)], ids=["same-axis", "different-axes"])
@pytest.mark.parametrize("distance", [1.15, 3])
def test_batches_that_share_every_cluster_must_also_share_their_axes(axes, expected_count, distance):
    rng = np.random.default_rng(0)
    batch, embedding = np.arange(200) // 100, rng.standard_normal((200, 10), np.float32)
    embedding[np.arange(200), np.take(axes, batch)] += rng.choice([-distance, distance], 200)
    labels = (embedding[:, :2].sum(axis=1) > 0).astype(int)
    messages = find_batch_warnings(labels, batch, has_batch_effects=True, has_clusters=True, embedding=embedding)
    assert ["batch '0', '1' varies along other axes" in message for message in messages] == [True] * expected_count
