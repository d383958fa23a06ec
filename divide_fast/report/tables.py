"""Result tables that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from divide_fast.data import Array
from divide_fast.report.markers import Marker
from divide_fast.report.samples import SampleResults

# Spreadsheets in many locales split a line at semicolons or tabs, so a cell can begin after those too.
_FORMULA_START = re.compile(r'(^|[;\t\r\n])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')
_SIGNED_NUMBER = re.compile(r"[+-][0-9]+(\.[0-9]+)?")


def escape_formula(value: object) -> str:
    """Return `str(value)`, with an apostrophe wherever a spreadsheet would start a formula."""
    text = str(value)
    if not _FORMULA_START.search(text) or _SIGNED_NUMBER.fullmatch(text):
        return text
    return _FORMULA_START.sub(r"\1'", text)


def write_labels(path: Path, ids: Array | None, samples: SampleResults) -> None:
    """Write one row per sample. Samples without IDs are numbered from 0."""
    columns: dict[str, Iterable[object]] = {
        "id": range(len(samples.labels)) if ids is None else map(escape_formula, ids),
        "cluster": samples.labels.tolist(),
        "confidence": samples.confidence.astype(np.float64).round(4).tolist(),
    }
    if samples.p_values is not None:
        columns["p_value"] = samples.p_values.astype(np.float64).round(6).tolist()
    _write_csv(path, list(columns), zip(*columns.values(), strict=True))


def write_markers(path: Path, markers: Sequence[Marker]) -> None:
    """Write one row per marker."""
    rows = (
        [m.cluster, escape_formula(m.view), escape_formula(m.feature), m.rank]
        + [f"{number:.6g}" for number in (m.effect, m.mean_inside, m.mean_outside)]
        for m in markers
    )
    _write_csv(path, ["cluster", "view", "feature", "rank", "effect", "mean_inside", "mean_outside"], rows)


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)
