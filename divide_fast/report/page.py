"""Rendering of report.html."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from scipy import sparse

from divide_fast.batch_correction import group_rows_by_batch
from divide_fast.data import Array, MultiViewData
from divide_fast.report.charts import MAP_SIZE, get_color, make_line_chart, scale_to_viewport
from divide_fast.report.embedding_2d import compute_layout, sample_map_rows
from divide_fast.report.heatmaps import make_contingency_heatmap, make_marker_heatmap, select_clusters
from divide_fast.report.markers import Marker
from divide_fast.report.samples import SampleResults
from divide_fast.report.view_patterns import find_view_patterns

MARKERS_PER_CARD = 8
MAX_PATTERNS = 8
STABLE_THRESHOLD, UNSTABLE_THRESHOLD = 0.75, 0.5


def _classify_stability(stability: float) -> str:
    stability = round(stability, 2)  # as the report prints it
    return "stable" if stability >= STABLE_THRESHOLD else "uncertain" if stability >= UNSTABLE_THRESHOLD else "unstable"


_TEMPLATES = Environment(
    loader=PackageLoader("divide_fast.report", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(color=get_color, thousands="{:,}".format, percent="{:.1%}".format)


@dataclass(frozen=True)
class Grouping:
    """A categorical variable of the samples. `codes` index `names`, with -1 for no value."""

    codes: Array
    names: list[str]


def render_report(
    data: MultiViewData, samples: SampleResults, summary: dict[str, Any], markers: list[Marker], loss_curve: Array
) -> str:
    """Return the report as one HTML page, without scripts or external resources."""
    labels, k = samples.labels, summary["n_clusters"]
    classes, batches = _group_by_class(data), _group_by_batch(samples)
    patterns, pattern_indices = find_view_patterns(data.mask)
    rows = sample_map_rows(labels)
    positions = scale_to_viewport(compute_layout(samples.embedding[rows]))
    points = pd.DataFrame(
        {
            "x": positions[:, 0],
            "y": positions[:, 1],
            "name": [f"row {row}" if data.ids is None else str(data.ids[row]) for row in rows],
            "cluster": labels[rows],
            "confidence": samples.confidence[rows],
            "class_index": classes.codes[rows],
            "batch_index": batches.codes[rows],
            "pattern": np.minimum(pattern_indices[rows], MAX_PATTERNS),
        }
    )
    heatmap_clusters = select_clusters(summary["cluster_sizes"])
    k_scores = summary["k_scores"]
    return _TEMPLATES.get_template("report.html").render(
        summary=summary,
        clusters=_describe_clusters(samples, summary, points, classes, markers),
        stable_threshold=STABLE_THRESHOLD,
        unstable_threshold=UNSTABLE_THRESHOLD,
        map_size=MAP_SIZE,
        point_count=len(rows),
        radius=round(float(np.clip(110 / np.sqrt(len(rows)), 2, 7)), 1),
        mean_confidence=float(samples.confidence.mean()),
        class_names=classes.names,
        batch_names=batches.names,
        plotted_classes=np.setdiff1d(points["class_index"], -1).tolist(),
        plotted_batches=np.setdiff1d(points["batch_index"], -1).tolist(),
        marker_heatmap=make_marker_heatmap(data, labels, markers, heatmap_clusters),
        class_heatmap=make_contingency_heatmap(classes.codes, classes.names, labels, heatmap_clusters),
        batch_heatmap=make_contingency_heatmap(batches.codes, batches.names, labels, heatmap_clusters),
        patterns=[
            {
                "observed_mask": observed_mask,
                "missing_views": [data.view_names[v] for v in np.flatnonzero(~observed_mask)],
                "cluster_counts": np.bincount(labels[pattern_indices == p], minlength=k).tolist(),
            }
            for p, observed_mask in enumerate(patterns[:MAX_PATTERNS])
        ],
        pattern_count=len(patterns),
        k_chart=make_line_chart([int(candidate) for candidate in k_scores], list(k_scores.values())),
        loss_chart=make_line_chart(*np.reshape(loss_curve, (-1, 2)).T),
    )


def _group_by_class(data: MultiViewData) -> Grouping:
    if data.labels is None:
        return Grouping(np.full(data.n_samples, -1), [])
    codes, names = pd.factorize(data.labels)
    return Grouping(codes, [str(name) for name in names])


def _group_by_batch(samples: SampleResults) -> Grouping:
    groups = {} if samples.batch is None else group_rows_by_batch(samples.batch)
    codes = np.full(len(samples.labels), -1)
    for code, rows in enumerate(groups.values()):
        codes[rows] = code
    return Grouping(codes, list(groups))


def _describe_clusters(
    samples: SampleResults, summary: dict[str, Any], points: pd.DataFrame, classes: Grouping, markers: list[Marker]
) -> list[dict[str, Any]]:
    sizes = summary["cluster_sizes"]
    confidence = np.bincount(samples.labels, samples.confidence, minlength=len(sizes)) / np.maximum(sizes, 1)
    majority_classes = _find_majority_classes(samples.labels, classes)
    top_markers = _select_top_markers(markers, len(summary["views"]))
    points_by_cluster = defaultdict(list)
    for point in points.itertuples():
        points_by_cluster[point.cluster].append(point)
    return [
        {
            "index": cluster,
            "size": size,
            "confidence": confidence[cluster],
            "stability": stability or 0.0,
            "stability_level": _classify_stability(stability or 0.0),
            "majority_class": majority_classes.get(cluster),
            "markers": top_markers[cluster],
            "points": points_by_cluster[cluster],
            "label_position": _find_label_position(np.array([(p.x, p.y) for p in points_by_cluster[cluster]])),
        }
        for cluster, (size, stability) in enumerate(zip(sizes, summary["stability"], strict=True))
    ]


def _find_label_position(positions: Array) -> Array | None:
    """Return the point nearest to the median, which lies in the cluster even if the layout splits it."""
    if not len(positions):
        return None
    return positions[np.abs(positions - np.median(positions, axis=0)).sum(axis=1).argmin()]


def _find_majority_classes(labels: Array, classes: Grouping) -> dict[int, tuple[str, float]]:
    """Return each cluster's most frequent class, and its fraction of the cluster's labeled samples."""
    labeled_mask = classes.codes >= 0
    if not labeled_mask.any():
        return {}
    table = sparse.csr_array((np.ones(labeled_mask.sum()), (labels[labeled_mask], classes.codes[labeled_mask])))
    totals, majority = table.sum(axis=1), table.argmax(axis=1)
    return {int(c): (classes.names[majority[c]], table[c, majority[c]] / totals[c]) for c in np.flatnonzero(totals)}


def _select_top_markers(markers: list[Marker], n_views: int) -> dict[int, dict[str, list[Marker]]]:
    """Return up to MARKERS_PER_CARD markers per cluster, indexed by cluster and view."""
    selected: dict[int, dict[str, list[Marker]]] = defaultdict(dict)
    for marker in markers:
        if marker.rank <= max(1, MARKERS_PER_CARD // n_views):
            selected[marker.cluster].setdefault(marker.view, []).append(marker)
    return selected
