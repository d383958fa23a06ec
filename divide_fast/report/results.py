"""The output files of `cluster` and `predict`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from divide_fast.data import Array, MultiViewData
from divide_fast.preprocessing.sentinels import mask_sentinels
from divide_fast.progress import show_stage
from divide_fast.report.markers import find_markers
from divide_fast.report.output_directory import OutputDirectory
from divide_fast.report.page import render_report
from divide_fast.report.samples import SampleResults, match_samples, match_views
from divide_fast.report.summary import summarize_fit
from divide_fast.report.tables import write_labels, write_markers

LABELS_FILE, EMBEDDING_FILE, MARKERS_FILE = "labels.csv", "embedding.npy", "markers.csv"
MODEL_FILE, REPORT_FILE, SUMMARY_FILE = "model.safetensors", "report.html", "summary.json"


def make_fit_directory(path: Path, force: bool) -> OutputDirectory:
    # The summary is committed last, so a directory that contains one is complete.
    return OutputDirectory(
        path, (LABELS_FILE, EMBEDDING_FILE, MARKERS_FILE, MODEL_FILE, REPORT_FILE, SUMMARY_FILE), force
    )


def make_prediction_directory(path: Path, force: bool) -> OutputDirectory:
    conflicting_names = SUMMARY_FILE, REPORT_FILE, MARKERS_FILE
    return OutputDirectory(path, (LABELS_FILE, EMBEDDING_FILE), force, conflicting_names)


def write_results(
    model: Any,
    data: MultiViewData,
    output_directory: str | Path,
    *,
    force: bool = False,
    include_samples: bool = False,
    details: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write the files of ``divide-fast cluster`` for a fitted model: all of them, or none.

    Parameters
    ----------
    model : DIVIDE or CIMICGAN
        Fitted on the samples of `data`.
    data : MultiViewData
        The result of `load_views`. Samples with IDs may be in any order, which the files then follow. Without IDs,
        another order than the fit's raises ValueError.
    output_directory : str or Path
        Created if it does not exist.
    force : bool, default False
        Replace earlier results. Other files in the directory are never modified.
    include_samples : bool, default False
        Passed to `model.save`.
    details : mapping, optional
        Further entries for ``summary.json``.

    Returns
    -------
    dict
        The contents of ``summary.json``.
    """
    data = match_views(model, data)
    directory = make_fit_directory(Path(output_directory), force)
    return write_fit_files(directory, model, data, match_samples(model, data), include_samples, details or {})


def write_fit_files(
    directory: OutputDirectory,
    model: Any,
    data: MultiViewData,
    samples: SampleResults,
    include_samples: bool,
    details: Mapping[str, Any],
) -> dict[str, Any]:
    """Write the files of ``divide-fast cluster``, for `samples` in the row order of `data`. Return the summary."""
    data = mask_sentinels(data, model._encoder.preprocessor.sentinels)
    summary = {**summarize_fit(model, data, samples), **details}
    with show_stage("finding markers"):
        markers = find_markers(data, samples.labels, model.n_clusters_)
    with show_stage("rendering the report"):
        report = render_report(data, samples, summary, markers, model.loss_curve_)
    with directory.stage_files() as staging_directory:
        _write_sample_files(staging_directory, data.ids, samples)
        write_markers(staging_directory / MARKERS_FILE, markers)
        model.save(staging_directory / MODEL_FILE, include_samples=include_samples)
        (staging_directory / REPORT_FILE).write_text(report, "utf-8", "backslashreplace")
        summary_text = json.dumps(summary, indent=2, default=_convert_to_json)
        (staging_directory / SUMMARY_FILE).write_text(f"{summary_text}\n", "utf-8")
    return summary


def write_prediction_files(directory: OutputDirectory, ids: Array | None, samples: SampleResults) -> None:
    """Write the files of ``divide-fast predict``: both, or neither."""
    with directory.stage_files() as staging_directory:
        _write_sample_files(staging_directory, ids, samples)


@show_stage("writing the results")
def _write_sample_files(staging_directory: Path, ids: Array | None, samples: SampleResults) -> None:
    write_labels(staging_directory / LABELS_FILE, ids, samples)
    # `np.save` goes through C's buffered output, which loses the errno when the disk is full.
    embedding = np.ascontiguousarray(samples.embedding)
    with (staging_directory / EMBEDDING_FILE).open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(embedding))
        file.write(embedding.data)


def _convert_to_json(value: Any) -> object:
    """Return a JSON-serializable form of a NumPy or pandas value, path or device."""
    if hasattr(value, "to_dict"):
        return value.to_dict()
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)
