"""A search for the Gaussian mixture with one shared covariance matrix that describes a set of points best.

The likelihood does not depend on the scale of any direction. The search therefore runs on whitened points, and finds
clusters that differ less than a continuous factor varies.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from divide_fast.cluster.hierarchy import cut_tree
from divide_fast.data import Array
from divide_fast.linalg.kmeans import run_kmeans
from divide_fast.linalg.mixture import Mixture, fit_mixture
from divide_fast.linalg.pca import compute_principal_components
from divide_fast.tensors import to_tensor

MIN_ROWS, MAX_ROWS = 40, 1536
MAX_DIMENSION = 24
ROWS_PER_DIMENSION = 10
ROWS_PER_COMPONENT = 12
COMPONENT_COUNTS = (2, 3, 4, 5, 6, 8, 10, 13, 16, 20)
MAX_COUNTS_WITHOUT_GAIN = 2
SEARCH_ITERATIONS, REFINEMENT_ITERATIONS = 12, 20
PRIOR_COUNT = 1.0
PARAMETER_PENALTY = 1.7
"""The log-likelihood that each parameter must gain. That of Akaike's criterion, 1, ignores the search over restarts."""
MIN_LOG_LIKELIHOOD_GAIN = 5.0


@dataclass(frozen=True)
class MixtureSearch:
    """`points` are whitened principal component scores, and `stds` their standard deviations before whitening."""

    points: Tensor
    stds: Tensor
    seed: int

    @classmethod
    def from_rows(cls, x: Tensor, seed: int) -> Self:
        """With much fewer rows than MIN_ROWS, `x` would allow no dimension or no mixture."""
        x = x - x.mean(0)
        variances, axes = compute_principal_components(x, min(MAX_DIMENSION, len(x) // ROWS_PER_DIMENSION), seed)
        stds = variances[: int((variances > 1e-6 * variances[0]).sum())].sqrt()
        return cls(x @ (axes[:, : len(stds)] / stds), stds, seed)

    @property
    def component_counts(self) -> list[int]:
        return [k for k in COMPONENT_COUNTS if k * ROWS_PER_COMPONENT <= len(self.points)]

    def fit_largest(self) -> Mixture:
        """Return a mixture with the largest number of components, from a single start."""
        k = self.component_counts[-1]
        labels = run_kmeans(self.points * self.stds.sqrt(), k, self.seed, max_iterations=5).labels
        return fit_mixture(self.points, labels, k, SEARCH_ITERATIONS, PRIOR_COUNT)

    def fit(self, k: int, tree: Array | None = None) -> Mixture:
        """Return the best mixture of `k` components. The starts are k-means in several subspaces, and `tree`."""
        points = self.points
        spaces = points[:, : k + 1], points[:, : 2 * k + 2], points, points * self.stds
        starts = [run_kmeans(space, k, self.seed, run_count=2, max_iterations=10).labels for space in spaces]
        if tree is not None:
            starts.append(to_tensor(cut_tree(tree, k), points.device)[None])
        return self.refine(fit_mixture(points, torch.cat(starts), k, SEARCH_ITERATIONS, PRIOR_COUNT).memberships)

    def refine(self, memberships: Tensor) -> Mixture:
        """Return the mixture that expectation maximization reaches from the (k, n) `memberships`."""
        labels = memberships.argmax(0)[None]
        return fit_mixture(self.points, labels, len(memberships), REFINEMENT_ITERATIONS, PRIOR_COUNT)

    def select(self, tree: Array | None = None) -> Mixture | None:
        """Return the mixture with the best penalized likelihood, or None if that is a single Gaussian."""
        row_count, dimension = self.points.shape
        mixtures, gains = [], []
        for k in self.component_counts:
            mixtures.append(self.fit(k, tree))
            penalty = PARAMETER_PENALTY * (k - 1) * (dimension + 1)
            gains.append(row_count * (float(mixtures[-1].log_likelihood) + dimension / 2) - penalty)
            if len(gains) - 1 - gains.index(max(gains)) >= MAX_COUNTS_WITHOUT_GAIN:
                break
        return mixtures[gains.index(max(gains))] if max(gains) > MIN_LOG_LIKELIHOOD_GAIN else None
