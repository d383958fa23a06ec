"""The output files: tables, summary and report."""

from divide_fast.report.results import write_results

__all__ = ["write_results"]
