"""The probability that a sample keeps its cluster when the fit is repeated on a random subset."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse as sp
from scipy.special import expit, softmax

from divide_fast.data import Array, make_row_chunks, sample_row_indices
from divide_fast.diagnostics.resampling import compute_squared_distances, resample_clusters

# These were fitted to repeated fits of real and generated data; see docs/diagnostics.md.
MARGIN_SLOPE = 3.0
MISSING_VIEW_PENALTY = 1.0
LOSS_FACTOR = 0.5
INCOMPLETE_LOSS_FACTOR = 0.45
"""Added per fraction of incomplete samples, since subsets share the imputed views and so vary too little."""
LOSS_EXPONENT = 0.55
MIN_LOSS = 0.004
NO_CLUSTERS_FACTOR = 0.4
"""Scales the certainty on data without clusters, where the embedding holds structure that another fit would not."""

MARGIN_RANGE = (-0.3, 1.5)
MIN_CENTROID_SIZE = 3
MAX_FIT_ROWS = 1 << 15
OUTLIER_THRESHOLD = 2.3
"""The outlier score that 1% of ordinary samples exceed."""


@dataclass
class ClusterDiagnostics:
    """Each cluster's stability, and a logistic model of whether a sample keeps its cluster.

    The log-odds are the cluster's entry in `intercepts`, plus terms for the sample's margin and missing views. The
    margin to another cluster is 0 halfway between their `centroids` and 1 at the sample's own centroid. Confidence
    fades for an outlier score above the cluster's entry in `outlier_thresholds`.
    """

    stability: Array
    centroids: Array
    has_centroid: Array
    """False for a cluster so small that its centroid would disclose a sample. Its margins are 1."""
    intercepts: Array
    outlier_thresholds: Array
    margin_slope: float = MARGIN_SLOPE
    missing_view_penalty: float = MISSING_VIEW_PENALTY

    @classmethod
    def fit(
        cls,
        embedding: Array,
        labels: Array,
        observed_mask: Array,
        outlier_scores: Array,
        seed: int,
        has_clusters: bool = True,
    ) -> Self:
        """`labels` must use every value from 0 to its maximum."""
        stability, retention = resample_clusters(embedding, labels, seed)
        cluster_count = len(stability)
        member_rows = np.zeros(cluster_count, np.int64)
        member_rows[labels] = np.arange(len(labels))
        rows = np.union1d(sample_row_indices(len(labels), seed, MAX_FIT_ROWS), member_rows)
        embedding, labels, scores, sizes = (
            embedding[rows],
            labels[rows],
            outlier_scores[rows],
            np.bincount(labels[rows]),
        )

        has_centroid = sizes >= MIN_CENTROID_SIZE
        averaging = sp.csc_array(((has_centroid / sizes)[labels], labels, np.arange(len(rows) + 1)), dtype=np.float32)
        # A cluster that is too rare to have a prototype has high outlier scores throughout.
        medians = scores[np.lexsort((scores, labels))[sizes.cumsum() - sizes // 2 - 1]]
        thresholds = OUTLIER_THRESHOLD + (has_centroid * medians).clip(0)
        self = cls(stability, averaging @ embedding, has_centroid, np.zeros(cluster_count), thresholds)

        # Bisection sets each intercept so that the cluster's mean certainty is the one that its retention predicts.
        loss = ((1 - retention) * cluster_count / max(cluster_count - 1, 1)).clip(0, 1)  # 1 for random labels
        factor = LOSS_FACTOR + INCOMPLETE_LOSS_FACTOR * (1 - observed_mask[rows].all(1).mean())
        expected = (1 - MIN_LOSS - factor * loss**LOSS_EXPONENT) * (1 if has_clusters else NO_CLUSTERS_FACTOR)
        offsets = self._compute_offsets(embedding, labels, observed_mask[rows])
        for step in 8 * 0.5 ** np.arange(12):
            means = np.bincount(labels, expit(self.intercepts[labels] + offsets)) / sizes
            self.intercepts += step * np.sign(expected - means)
        return self

    def compute_confidence(self, embedding: Array, labels: Array, observed_mask: Array, outlier_scores: Array) -> Array:
        """Return the probability that each sample keeps its label. It is above 1 / n_clusters, or 1 for one cluster."""
        excess = (outlier_scores - self.outlier_thresholds[labels]).clip(0)
        certainty = expit(self.intercepts[labels] + self._compute_offsets(embedding, labels, observed_mask))
        chance = 1 / len(self.stability)
        return chance + (1 - chance) * (certainty * np.exp(-np.square(excess) / 2)).clip(1e-4)

    def compute_probabilities(self, embedding: Array, labels: Array, confidence: Array) -> Array:
        """Return probabilities of shape (n_samples, n_clusters) whose maximum is `confidence`, at `labels`.

        The other clusters divide the remainder, the nearest getting the most.
        """
        probabilities = np.ones((len(labels), len(self.stability)))
        if len(self.stability) == 1:
            return probabilities
        inverse_gaps = self._compute_inverse_gaps()
        for rows in make_row_chunks(*probabilities.shape):
            logits = -2 * self.margin_slope * self._compute_margins(embedding[rows], labels[rows], inverse_gaps)
            top = confidence[rows, None]
            uniform = (1 - top) / (len(self.stability) - 1)
            deviations = (1 - top) * softmax(logits, axis=1) - uniform
            # The deviations from equal fractions shrink as far as it takes to stay below the confidence.
            headroom = 0.9 * (top - uniform)
            probabilities[rows] = uniform + deviations * headroom / np.maximum(deviations.max(1)[:, None], headroom)
        probabilities[np.arange(len(labels)), labels] = confidence
        return probabilities

    def _compute_offsets(self, embedding: Array, labels: Array, observed_mask: Array) -> Array:
        """Return the terms of the log-odds that vary within a cluster."""
        inverse_gaps, margins = self._compute_inverse_gaps(), np.empty(len(labels))
        for rows in make_row_chunks(len(labels), 4 * len(self.stability)):
            margins[rows] = self._compute_margins(embedding[rows], labels[rows], inverse_gaps).min(1)
        missing_fraction = 1 - np.count_nonzero(observed_mask, axis=1) / observed_mask.shape[1]
        return self.margin_slope * margins.clip(*MARGIN_RANGE) - self.missing_view_penalty * missing_fraction

    def _compute_inverse_gaps(self) -> Array:
        """Return 2 over the squared distance between each two centroids, or NaN where one has none."""
        inverse_gaps = 2 / (compute_squared_distances(self.centroids) + 1e-9)
        return np.where(self.has_centroid & self.has_centroid[:, None], inverse_gaps, np.float32(np.nan))

    def _compute_margins(self, embedding: Array, labels: Array, inverse_gaps: Array) -> Array:
        """Return each sample's margin to every other cluster, and infinity for its own."""
        centroids = self.centroids.astype(np.float64)  # so that a row's result does not depend on the other rows
        scores = embedding @ centroids.T - np.square(centroids).sum(1) / 2
        own = np.arange(len(labels)), labels
        margins = (scores[own][:, None] - scores) * inverse_gaps[labels]
        margins[np.isnan(margins)] = 1
        margins[own] = np.inf
        return margins
