"""Prediction of a missing view from the centers of small clusters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from divide_fast.cluster.knn_graph import sum_by_label
from divide_fast.data import Array
from divide_fast.linalg.kmeans import run_kmeans
from divide_fast.linalg.neighbors import compute_squared_norms
from divide_fast.tensors import concatenate_weighted, to_array, to_tensor

MAX_PROTOTYPE_COUNT = 192
MIN_PROTOTYPE_SIZE = 3
DISTANCE_EXPONENT = 8


@dataclass
class ViewPrototypes:
    """The centers of small clusters. `centers[v]` holds their view v, which they predict where `known_mask[:, v]` is.

    `squared_radii[v]` is the mean squared distance of a row from its center in view v.
    """

    centers: list[Array]
    known_mask: Array
    squared_radii: Array

    @classmethod
    def fit(cls, filled: Sequence[Tensor], mask: Array, weights: Array, seed: int) -> Self:
        count = int(np.clip(len(mask) // 8, 1, MAX_PROTOTYPE_COUNT))
        labels = run_kmeans(concatenate_weighted(filled, weights), count, seed, max_iterations=4).labels[0]
        observed = to_tensor(mask, labels.device).float()
        counts = sum_by_label(observed, labels, count)
        has_mean = counts >= MIN_PROTOTYPE_SIZE
        # Imputation alone can place rows with disjoint views in one cluster. Only a row with both links the views.
        known_mask = has_mean & (sum_by_label(observed * (observed.sum(1, keepdim=True) > 1), labels, count) > 0)
        centers, squared_radii = [], []
        for v, x in enumerate(filled):
            means = sum_by_label(x * observed[:, v, None], labels, count) / counts[:, v, None].clamp_min(1)
            centers.append(to_array(means * has_mean[:, v, None]))
            squared_radii.append(compute_squared_norms(x - means[labels]) @ observed[:, v] / observed[:, v].sum())
        return cls(centers, to_array(known_mask), to_array(torch.stack(squared_radii)))

    def compute_distances(self, views: Sequence[Tensor], mask: Array, weights: Array) -> tuple[Tensor, Tensor]:
        """Return each row's squared distance to each center over its observed views, and the typical such distance."""
        device = views[0].device
        view_weights = to_tensor((mask * weights**2).astype(np.float32), device)
        centers = [to_tensor(center, device) for center in self.centers]
        distances = view_weights @ torch.stack([compute_squared_norms(center) for center in centers])
        for x, center, row_weights in zip(views, centers, view_weights.T, strict=True):
            distances.addmm_(x * row_weights[:, None], center.T, alpha=-2)
            distances += (compute_squared_norms(x) * row_weights)[:, None]
        return distances.clamp_min_(1e-12), view_weights @ to_tensor(self.squared_radii, device)

    def predict(self, distances: Tensor, typical_distances: Tensor, view: int) -> tuple[Tensor, Tensor]:
        """Return a mean of the nearest centers' `view`, and its reliability from 0 to 1.

        A row is unreliable if the centers that know the view are much farther from it than others are, as in a
        cluster in which the view was never observed.
        """
        known_distances = distances.masked_fill(~to_tensor(self.known_mask, distances.device)[:, view], 1e30)
        kernel = known_distances.log().mul_(-DISTANCE_EXPONENT).softmax(1)
        ratios = (known_distances.amin(1) + typical_distances) / (distances.amin(1) + typical_distances)
        return kernel @ to_tensor(self.centers[view], distances.device), (2.5 - ratios).clamp_(0, 1)
