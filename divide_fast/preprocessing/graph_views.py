"""Detection and reduction of views that are adjacency matrices over the samples."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp
import torch

from divide_fast.data import MultiViewData
from divide_fast.linalg.pca import compute_principal_components
from divide_fast.linalg.sparse import SparseMatrix
from divide_fast.preprocessing.preprocessor import ViewProjection
from divide_fast.preprocessing.reduction import MAX_SPARSE_COMPONENTS, ViewReduction
from divide_fast.preprocessing.scalers import AdjacencyNormalizer, TfidfScaler
from divide_fast.preprocessing.view_weights import compute_mean_similarity
from divide_fast.tensors import normalize_rows, to_array, to_tensor


def reduce_graph_views(
    reductions: Sequence[ViewReduction], data: MultiViewData, seed: int, device: torch.device
) -> dict[int, ViewReduction]:
    """Return a new reduction for each square sparse view whose linked samples are similar in the other views.

    Its component for a node is the mean of those views' features over the nodes within two edges.
    """
    n = data.n_samples
    square_views = [
        v
        for v, reduction in enumerate(reductions)
        if data.views[v].shape[1] == n and isinstance(reduction.projection.scaler, TfidfScaler)
    ]
    if not square_views:
        return {}
    features = []
    for v in [v for v in range(len(reductions)) if v not in square_views] or square_views:
        scores = reductions[v].projection.compute_scores(data.views[v], data.mask[:, v], device)
        x = normalize_rows(scores @ reductions[v].denoiser)
        features.append(x - x.mean(0))
    graph_reductions = {}
    for v in square_views:
        rows = np.flatnonzero(data.mask[:, v])
        transitions = AdjacencyNormalizer()(data.views[v][rows])
        edges = sp.eye_array(n, format="csr", dtype=np.float32)[:, rows] @ transitions
        edges = sp.csr_array(edges - sp.diags_array(edges.diagonal()))
        step = SparseMatrix.from_scipy(edges, device)
        similar = [x for x in features if compute_mean_similarity(x[:, :16], step @ x[:, :16], x.new_ones(n)) > 0]
        if not similar:
            continue
        attributes = torch.hstack(similar)
        attributes = attributes @ compute_principal_components(attributes, MAX_SPARSE_COMPONENTS, seed)[1]
        walk = SparseMatrix.from_scipy((edges + edges.T).astype(bool) + sp.eye_array(n, dtype=bool), device)
        degrees = walk.sum_rows()
        # An isolated node's mean would be its own feature vector, which a fitted model must not hold.
        walk = walk.scale((degrees > 1) / degrees)
        components = normalize_rows(walk @ (walk @ attributes))
        center = components.T @ to_tensor(transitions.mean(0).astype(np.float32), device)
        projection = ViewProjection(AdjacencyNormalizer(), to_array(components), to_array(center))
        graph_reductions[v] = ViewReduction(projection, torch.ones_like(center).diag())
    return graph_reductions
