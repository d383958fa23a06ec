"""Removal of batch effects from per-view principal component scores."""

from divide_fast.batch_correction.confounding import find_batch_warnings
from divide_fast.batch_correction.corrector import BatchCorrector, check_batch_argument
from divide_fast.batch_correction.grouping import group_rows_by_batch, sample_rows_per_batch

__all__ = [
    "BatchCorrector",
    "check_batch_argument",
    "find_batch_warnings",
    "group_rows_by_batch",
    "sample_rows_per_batch",
]
