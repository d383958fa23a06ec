import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import datasets

from divide_fast.diagnostics.blocks import needs_wide_blocks
from divide_fast.diagnostics.cluster_test import SIGNIFICANCE_LEVEL, compute_cluster_p_value
from divide_fast.diagnostics.mixture_valleys import compute_mixture_p_value
from divide_fast.diagnostics.multimodality import compute_direction_p_value, compute_valley_p_value
from tests.diagnostics.cases import NULL_FAMILIES, draw_factors, make_blobs, make_mask

REAL_TABLES = [datasets.load_iris, datasets.load_wine, datasets.load_breast_cancer, datasets.load_digits]


def has_clusters(views, mask=None, batch_codes=None, seed=0):
    mask = make_mask(views) if mask is None else mask
    return compute_cluster_p_value(views, mask, seed, batch_codes) < SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("family", NULL_FAMILIES)
@pytest.mark.parametrize(("row_count", "widths"), [(60, (2,)), (250, (12, 7, 4)), (120, (150, 40))])
def test_null_families_have_no_clusters(family, row_count, widths):
    views = NULL_FAMILIES[family](np.random.default_rng(0), row_count, widths)
    assert not has_clusters(views, make_mask(views, 0.3))


@pytest.mark.parametrize("load_table", REAL_TABLES)
def test_real_table_has_clusters_until_its_columns_are_permuted(load_table):
    table = load_table().data
    assert has_clusters([table])
    assert not has_clusters([np.random.default_rng(0).permuted(table, axis=0)])


@pytest.mark.parametrize("sizes", [[100, 100], [108, 12], [990, 10], [495, 5], [10] * 60, [8] * 3], ids=str)
def test_blobs_have_clusters(sizes):
    assert has_clusters(make_blobs(sizes, separation=2)[0])


@pytest.mark.parametrize(("cluster_count", "distance"), [(2, 3.5), (2, 4.5), (4, 4), (8, 5)])
def test_overlapping_gaussians_have_clusters(cluster_count, distance):
    rng = np.random.default_rng(0)
    centers = np.linalg.qr(rng.normal(size=(60, cluster_count))).Q.T * distance / np.sqrt(2)
    assert has_clusters(np.hsplit(centers[np.arange(600) % cluster_count] + rng.normal(size=(600, 60)), 2))


def test_many_small_clusters_are_found_in_many_columns():
    (table,), _ = make_blobs([6] * 700, widths=(100,), separation=1)
    assert has_clusters([table])
    assert not has_clusters([np.random.default_rng(0).permuted(table, axis=0)])


def test_many_overlapping_clusters_are_found_in_a_large_sample():
    assert has_clusters(make_blobs([300] * 20, widths=(100,), separation=0.35)[0])


@pytest.mark.parametrize("seed", range(3))
def test_a_categorical_column_does_not_hide_overlapping_clusters(seed):
    rng = np.random.default_rng(seed)
    table = 2.6 * np.linalg.qr(rng.normal(size=(10, 3))).Q.T[np.arange(450) % 3] + rng.normal(size=(450, 10))
    assert has_clusters([np.hstack([table, np.eye(5)[rng.integers(5, size=450)]])])


@pytest.mark.parametrize("load_table", REAL_TABLES[:3])
def test_real_table_with_missing_cells_has_clusters_until_its_columns_are_permuted(load_table):
    rng, table = np.random.default_rng(0), load_table().data
    table[rng.random(table.shape) < 0.3] = np.nan
    assert has_clusters([table])
    assert not has_clusters([rng.permuted(table, axis=0)])


def test_the_mixture_test_accepts_flat_factors():
    rng = np.random.default_rng(0)
    p_values = np.array([compute_mixture_p_value([(rng.random((300, 2)), 1)], seed) for seed in range(20)])
    assert np.count_nonzero(p_values < 0.05) <= 2


@pytest.mark.parametrize(("column_count", "shift"), [(1, 6), (2, 6), (10, 9)])
def test_groups_in_one_column_are_found(column_count, shift):
    table = np.random.default_rng(0).normal(size=(200, column_count))
    table[:100, 0] += shift
    assert has_clusters([table])


def test_concentric_circles_have_clusters():
    assert has_clusters([datasets.make_circles(300, noise=0.05, factor=0.4, random_state=0)[0]])


def test_clusters_are_found_in_the_last_view_of_a_few_samples():
    rng = np.random.default_rng(0)
    views = [rng.normal(size=(600, 10)), make_blobs([200] * 3)[0][0]]
    assert has_clusters(views, np.column_stack([np.ones(600, bool), np.arange(600) < 90]))


def test_sparse_topics_have_clusters_until_their_columns_are_permuted():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(0.2, 0.3, (3, 400))[rng.integers(3, size=300)]).astype(np.float32)
    assert has_clusters([sp.csr_array(counts)])
    assert not has_clusters([sp.csr_array(rng.permuted(counts, axis=0))])


def test_missing_cells_and_repeated_rows_are_not_clusters():
    rng = np.random.default_rng(0)
    (table,) = draw_factors(rng, 400, [20])
    assert not has_clusters([np.repeat(table[:100], 4, axis=0)])
    table[::2, :10] = np.nan
    assert not has_clusters([table])


def test_batches_are_not_clusters():
    views, batch_codes = make_blobs([100] * 3)
    assert not has_clusters(views, batch_codes=batch_codes)
    assert has_clusters(views, batch_codes=np.arange(300) % 2)


def test_groups_are_found_in_batches_of_different_proportions():
    views, labels = make_blobs([180, 180])
    batch_codes = np.where(np.arange(360) % 10, labels, 1 - labels)
    assert has_clusters([views[0] + 2 * batch_codes[:, None]], batch_codes=batch_codes)


def test_p_values_are_valid_under_their_null_distributions():
    rng = np.random.default_rng(0)
    valley_p_values = np.array([compute_valley_p_value(rng.random(200)) for _ in range(200)])
    direction_p_values = np.array([compute_direction_p_value(rng.normal(size=(40, 4))) for _ in range(200)])
    assert 0.02 < np.mean(valley_p_values < 0.1) < 0.15
    assert 0.005 < np.mean(direction_p_values < 0.1) < 0.15


@pytest.mark.parametrize(
    ("family", "row_count", "width"),
    [("skewed factors", 700, 2000), ("counts with depth", 130, 12_000), ("multivariate t", 60, 1500)],
)
def test_wide_null_views_have_no_clusters(family, row_count, width):
    for seed in range(2):
        assert not has_clusters(NULL_FAMILIES[family](np.random.default_rng(seed), row_count, (width,)))


def test_groups_in_few_of_many_standardized_columns_are_found():
    rng = np.random.default_rng(0)
    table = rng.standard_normal((1300, 6000), np.float32)
    table[:, :60] += rng.normal(size=(4, 60))[rng.integers(4, size=len(table))]
    assert has_clusters([table / table.std(0)])
    assert not has_clusters([rng.permuted(table, axis=0)])


def test_groups_that_differ_slightly_in_many_columns_are_found():
    assert has_clusters(make_blobs([70, 50, 40, 40], widths=(20_000,), separation=0.07)[0])


def test_wide_blocks_ignore_the_zeros_of_unobserved_rows():
    view = np.random.default_rng(0).standard_normal((600, 8000), np.float32)
    observed_mask = np.arange(600) >= 300
    view[~observed_mask] = 0
    assert needs_wide_blocks(view, observed_mask)
