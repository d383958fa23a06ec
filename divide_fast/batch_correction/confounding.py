"""Warnings for batches that are confounded with the clusters."""

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor

from divide_fast.batch_correction.grouping import MIN_BATCH_SIZE, group_rows_by_batch
from divide_fast.data import Array, sample_row_indices
from divide_fast.linalg.pca import compute_principal_components

MIN_SHARED_FRACTION = 0.02
MIN_EXCLUSIVE_FRACTION = 0.95
MAX_EXPECTED_FRACTION = 0.8
SIGNIFICANCE_LEVEL = 1e-3
MAX_LISTED_ITEMS = 5
MIN_COMPARED_ROWS, MAX_COMPARED_ROWS = 30, 256
MAX_COMPARED_BATCHES = 8
MAX_COMPARED_AXES = 8
FOLD_COUNT = 5
MIN_SHARED_VARIANCE_RATIO = 0.55
"""A batch's variance along the other batches' axes, over its cross-validated variance along its own."""


def find_batch_warnings(
    labels: Array, batch: Array, *, has_batch_effects: bool, has_clusters: bool, embedding: Array | None = None
) -> list[str]:
    """Return a message for each way in which the corrected clusters cannot be distinguished from the batches.

    Without `embedding`, only the counts of each cluster in each batch are checked.
    """
    groups = group_rows_by_batch(batch)
    names = np.array([repr(name) for name in groups])
    table = np.array([np.bincount(labels[rows], minlength=labels.max() + 1) for rows in groups.values()])
    is_small = table.sum(axis=1) < MIN_BATCH_SIZE
    messages = []
    if is_small.any():
        # Their names are omitted: warnings are saved with the model, and such a name may identify one sample.
        messages.append(
            f"{is_small.sum()} of {len(names)} batches have fewer than {MIN_BATCH_SIZE} samples and were not corrected."
        )
    if not has_batch_effects:
        return messages
    if not has_clusters or table.shape[1] == 1:
        return [
            *messages,
            "Batches and clusters may be confounded: the batches differ, but no clusters remain after correction. "
            "Any groups that coincide with the batches were removed as batch effects.",
        ]
    if (is_isolated := (_count_shared_clusters(table) < 2) & ~is_small).any():
        messages.append(
            f"Batches and clusters are confounded: batch {_format_list(names[is_isolated])} shares fewer than 2 "
            "clusters with the other batches, so its batch effect cannot be distinguished from a difference "
            "between clusters."
        )
    elif exclusive := _find_exclusive_clusters(table):
        descriptions = np.array([f"cluster {cluster} in batch {names[index]}" for cluster, index in exclusive])
        messages.append(
            f"Some clusters occur in only one batch, and may be remaining batch effects: {_format_list(descriptions)}."
        )
    elif embedding is not None and (unrelated := _find_unrelated_batches(embedding, groups, table.shape[1])):
        messages.append(
            f"Batches and clusters may be confounded: batch {_format_list(names[unrelated])} varies along other axes "
            "than the other batches do, so it may hold other groups, whose differences were removed as batch effects."
        )
    return messages


def _find_unrelated_batches(embedding: Array, groups: dict[str, Array], cluster_count: int) -> list[int]:
    """Return the indices of the batches that the principal axes of the other batches explain poorly.

    Batches that each hold one class are overlaid by the correction, and then share every cluster. Their axes still
    differ, whereas shared classes give shared axes. The largest MAX_COMPARED_BATCHES batches are compared.
    """
    blocks = {}
    for index, rows in sorted(enumerate(groups.values()), key=lambda item: -len(item[1]))[:MAX_COMPARED_BATCHES]:
        if len(rows) >= MIN_COMPARED_ROWS:
            block = torch.from_numpy(embedding[rows[sample_row_indices(len(rows), 0, MAX_COMPARED_ROWS)]])
            blocks[index] = block - block.mean(0)
    if len(blocks) < 2:
        return []

    def compute_explained_variance(block: Tensor, training_block: Tensor) -> float:
        axes = compute_principal_components(training_block, min(cluster_count - 1, MAX_COMPARED_AXES), 0)[1]
        return float((block @ axes).square().sum())

    unrelated_indices = []
    for index, block in sorted(blocks.items()):
        folds = torch.arange(len(block), device="cpu") % FOLD_COUNT
        own_variance = sum(compute_explained_variance(block[folds == f], block[folds != f]) for f in range(FOLD_COUNT))
        other_rows = torch.cat([other for other_index, other in blocks.items() if other_index != index])
        if compute_explained_variance(block, other_rows) < MIN_SHARED_VARIANCE_RATIO * own_variance:
            unrelated_indices.append(index)
    return unrelated_indices


def _count_shared_clusters(table: Array) -> Array:
    """Return the number of clusters that each batch (row) has in common with the other batches."""
    other_table = table.sum(axis=0) - table
    is_present, is_present_elsewhere = (
        counts > MIN_SHARED_FRACTION * counts.max(axis=1, keepdims=True) for counts in (table, other_table)
    )
    return (is_present & is_present_elsewhere).sum(axis=1)


def _find_exclusive_clusters(table: Array) -> list[tuple[int, int]]:
    """Return (cluster, batch index) for each cluster that lies almost entirely in one batch, beyond chance."""
    sizes, top_counts, top_batches = table.sum(axis=0), table.max(axis=0), table.argmax(axis=0)
    expected_fractions = table.sum(axis=1)[top_batches] / table.sum()
    is_exclusive = (top_counts >= MIN_EXCLUSIVE_FRACTION * sizes) & (expected_fractions < MAX_EXPECTED_FRACTION)
    is_exclusive &= bdtrc(top_counts - 1, sizes, expected_fractions) * len(sizes) < SIGNIFICANCE_LEVEL
    return [(int(cluster), int(top_batches[cluster])) for cluster in np.flatnonzero(is_exclusive)]


def _format_list(items: Array) -> str:
    remaining_count = len(items) - MAX_LISTED_ITEMS
    return ", ".join(items[:MAX_LISTED_ITEMS]) + (f" and {remaining_count} more" if remaining_count > 0 else "")
