"""Evidence for or against a clustering. The algorithms take plain arrays, and never import the estimators."""

from divide_fast.diagnostics.confidence import ClusterDiagnostics
from divide_fast.diagnostics.data_diagnostics import DataDiagnostics
from divide_fast.diagnostics.fit_warnings import ClusteringWarning, find_warnings

__all__ = ["ClusterDiagnostics", "ClusteringWarning", "DataDiagnostics", "find_warnings"]
