"""Tables with one column per cluster: marker effects, and sample counts by class or batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from scipy import sparse

from divide_fast.data import Array, MultiViewData
from divide_fast.report.markers import Marker, compute_effects, score_effects

MAX_COLUMNS = 100
MAX_ROWS = 100
TARGET_MARKER_COUNT = 30
MAX_MARKERS_PER_CLUSTER = 5
SATURATING_EFFECT = 2.5


@dataclass(frozen=True)
class Heatmap:
    """`values` and `intensities`, from -1 to 1, have shape (len(row_names), len(clusters))."""

    row_names: list[str]
    clusters: list[int]
    values: Array
    intensities: Array
    omitted_row_count: int = 0


def select_clusters(cluster_sizes: Sequence[int]) -> Array:
    """Return the sorted indices of the MAX_COLUMNS largest clusters."""
    return np.sort(np.argsort(np.negative(cluster_sizes), kind="stable")[:MAX_COLUMNS])


def make_marker_heatmap(data: MultiViewData, labels: Array, markers: list[Marker], clusters: Array) -> Heatmap | None:
    """Return the effect in every cluster of each cluster's top markers, or None without markers."""
    count = int(np.clip(TARGET_MARKER_COUNT // len(clusters), 1, MAX_MARKERS_PER_CLUSTER))
    selected: dict[tuple[int, int], Marker] = {}
    for cluster, cluster_markers in groupby(markers, key=lambda marker: marker.cluster):
        if cluster in clusters:
            ranked = sorted(cluster_markers, key=lambda marker: -score_effects(marker.effect))
            unused = [marker for marker in ranked if (marker.view_index, marker.feature_index) not in selected]
            selected |= {(marker.view_index, marker.feature_index): marker for marker in unused[:count]}
    if not selected:
        return None
    view_indices, feature_indices = np.array(list(selected)).T
    effects = np.empty((len(selected), len(clusters)))
    for view_index in np.unique(view_indices):
        rows = view_indices == view_index
        view, observed_mask = data.views[view_index][:, feature_indices[rows]], data.mask[:, view_index]
        effects[rows] = compute_effects(view, observed_mask, labels, max(labels.max(), clusters[-1]) + 1)[clusters].T
    names = [f"{m.feature} ({m.view})" if len(data.views) > 1 else m.feature for m in selected.values()]
    return Heatmap(names, clusters.tolist(), effects, np.nan_to_num(effects / SATURATING_EFFECT).clip(-1, 1))


def make_contingency_heatmap(codes: Array, names: Sequence[object], labels: Array, clusters: Array) -> Heatmap | None:
    """Return the sample counts of the MAX_ROWS most frequent `codes`, shaded per row. -1 is no code."""
    has_code = codes >= 0
    if not has_code.any():
        return None
    sizes = np.bincount(codes[has_code], minlength=len(names))
    rows = np.sort(np.argsort(-sizes, kind="stable")[:MAX_ROWS])
    shape = len(names), max(labels.max(), clusters[-1]) + 1
    table = sparse.csr_array((np.ones(has_code.sum(), np.int64), (codes[has_code], labels[has_code])), shape)
    counts = table[rows].toarray()[:, clusters]
    # Rows in the order of their majority clusters form a diagonal.
    order = np.argsort(counts.argmax(axis=1), kind="stable")
    rows, counts = rows[order], counts[order]
    row_names = [str(names[row]) for row in rows]
    intensities = counts / counts.max(axis=1, keepdims=True).clip(1)
    return Heatmap(row_names, clusters.tolist(), counts, intensities, len(names) - len(rows))
