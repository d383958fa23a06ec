"""PCA, ridge regression, sparse products, neighbors and the eigensolver against dense float64 references."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge

from divide_fast.linalg.dense import fit_ridge
from divide_fast.linalg.eigensolver import compute_top_eigenpairs
from divide_fast.linalg.neighbors import find_multiview_neighbors, find_nearest
from divide_fast.linalg.pca import compute_principal_components
from divide_fast.linalg.sparse import SparseMatrix
from divide_fast.ops import knn


def draw_matrix(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("shape", [(300, 20), (20, 300), (700, 520), (520, 700), (3, 40)])
def test_principal_components_match_the_svd(shape, sparse):
    x = (draw_matrix(shape[0], 6) * 0.7 ** torch.arange(6)) @ draw_matrix(6, shape[1], seed=1)
    x += 0.01 * draw_matrix(*shape, seed=2)
    values, components = compute_principal_components(SparseMatrix.from_scipy(sp.csr_array(x)) if sparse else x, 5, 0)
    _, singular_values, expected = np.linalg.svd(x.double().numpy(), full_matrices=False)
    np.testing.assert_allclose(values, singular_values[:5] ** 2 / shape[0], rtol=1e-3)
    np.testing.assert_allclose(abs(expected[:5] @ components.numpy()), np.eye(len(values)), atol=1e-3)


@pytest.mark.parametrize("sample_count", [50, 4])
def test_ridge_matches_scikit_learn(sample_count):
    inputs, targets = draw_matrix(sample_count, 7), draw_matrix(sample_count, 3, seed=1)
    expected = Ridge(0.1 * inputs.square().sum().item() / 7, fit_intercept=False).fit(inputs.numpy(), targets.numpy())
    np.testing.assert_allclose(fit_ridge(inputs, targets), expected.coef_.T, atol=1e-5)


def test_sparse_operations_match_scipy():
    expected = sp.random_array((30, 30), density=0.05, rng=0, dtype=np.float32)
    matrix, factors, identity = SparseMatrix.from_scipy(expected), draw_matrix(2, 30), torch.eye(30)
    dense = torch.from_numpy(expected.toarray())
    torch.testing.assert_close(matrix.transpose() @ identity, dense.T)
    torch.testing.assert_close(matrix.symmetrize() @ identity, dense + dense.T)
    torch.testing.assert_close(matrix.scale(*factors) @ identity, factors[0, :, None] * dense * factors[1])
    torch.testing.assert_close(matrix.sum_rows(), dense.sum(1))


@pytest.mark.parametrize("point_count", [1, 70])
@pytest.mark.parametrize("has_kernel", [True, False])
def test_nearest_anchors_match_sorted_distances(isa, monkeypatch, has_kernel, point_count):
    if not has_kernel:
        monkeypatch.setattr(knn, "extension", None)
    points, anchors = draw_matrix(point_count, 19), draw_matrix(1603, 19, seed=1)
    expected = cdist(points, anchors, "sqeuclidean")
    distances, indices = find_nearest(points, anchors, 6)
    np.testing.assert_array_equal(indices, expected.argsort()[:, :6])
    np.testing.assert_allclose(distances, np.sort(expected)[:, :6], atol=1e-4)


def test_multiview_neighbors_use_the_observed_views_and_exclude_the_sample():
    mask = torch.arange(40)[:, None] % 4 != torch.arange(2)
    views = [draw_matrix(40, 5, seed=v) * mask[:, v, None] for v in range(2)]
    expected = sum(cdist(x, x, "sqeuclidean") * mask[:, v, None].numpy() for v, x in enumerate(views))
    np.fill_diagonal(expected, np.inf)
    actual = np.take_along_axis(expected, find_multiview_neighbors(views, 3, mask).numpy(), 1)
    np.testing.assert_allclose(actual, np.sort(expected)[:, :3], atol=1e-4)


@pytest.mark.parametrize("node_count", [12, 400])
def test_eigensolver_finds_the_repeated_eigenvalue_of_a_disconnected_graph(node_count):
    points = draw_matrix(node_count, 2) + 100 * (torch.arange(node_count)[:, None] % 3)
    indices = find_nearest(points, points, min(8, node_count // 3))[1]
    graph = SparseMatrix.from_neighbors(indices, torch.ones(indices.shape)).symmetrize()
    dense = graph @ torch.eye(node_count)
    normalized = dense / torch.outer(dense.sum(1), dense.sum(1)).sqrt()
    values, vectors = compute_top_eigenpairs(graph, 6, 0)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(normalized.double().numpy())[::-1][:6], atol=1e-4)
    torch.testing.assert_close(normalized @ vectors, vectors * values, atol=1e-3, rtol=0)
