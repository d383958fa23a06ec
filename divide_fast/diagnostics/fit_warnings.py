"""The reasons to doubt a fit's clusters, as messages."""

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtrc

from divide_fast.data import Array

MAX_EXPLAINED_FRACTION = 0.25
SIGNIFICANCE_LEVEL = 1e-3


class ClusteringWarning(UserWarning):
    """The fit succeeded, but its clusters may not be groups in the data."""


def find_warnings(
    has_clusters: bool | None, labels: Array, observed_mask: Array, view_names: Sequence[str]
) -> list[str]:
    """Return a message for each reason to doubt `labels`. `has_clusters` is None if the test was not run."""
    messages = []
    if has_clusters is False:
        cluster_count = labels.max() + 1
        consequence = (
            "All samples are in one cluster; set n_clusters to partition them anyway."
            if cluster_count == 1
            else f"The {cluster_count} clusters may be an arbitrary partition."
        )
        messages.append(
            f"No clusters found: the {len(labels):,} samples are consistent with a single group. {consequence}"
        )
    return messages + find_missing_view_warnings(observed_mask, labels, view_names)


def find_missing_view_warnings(observed_mask: Array, labels: Array, view_names: Sequence[str]) -> list[str]:
    """Return a message for each view whose absence is predictable from the clusters."""
    sizes = np.bincount(labels)
    clusters = np.flatnonzero(sizes)
    row_count, cluster_count = len(labels), len(clusters)
    messages = []
    for name, is_observed in zip(view_names, observed_mask.T, strict=True):
        overall_rate = 1 - is_observed.mean()
        if overall_rate in (0, 1) or cluster_count in (1, row_count):
            continue
        rates = np.bincount(labels, ~is_observed)[clusters] / sizes[clusters]
        # Pearson's statistic over row_count is the R² of "is missing" on the clusters. It is adjusted for their count.
        statistic = sizes[clusters] @ (rates - overall_rate) ** 2 / (overall_rate * (1 - overall_rate))
        explained_fraction = 1 - (1 - statistic / row_count) * (row_count - 1) / (row_count - cluster_count)
        if explained_fraction > MAX_EXPLAINED_FRACTION and chdtrc(cluster_count - 1, statistic) < SIGNIFICANCE_LEVEL:
            worst = rates.argmax()
            messages.append(
                f"The clusters follow which views are missing: {rates[worst]:.0%} of cluster "
                f"{clusters[worst]} lacks {name}, against {overall_rate:.0%} of all samples."
            )
    return messages
