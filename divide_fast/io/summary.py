"""A text summary of loaded data."""

import numpy as np
import pandas as pd
from scipy import sparse

from divide_fast.data import MultiViewData
from divide_fast.io.errors import format_list


def describe(data: MultiViewData) -> str:
    """Summarize the views, their sizes and missing samples, the labels and batches, and the reader's notes."""
    order = "in row order" if data.ids is None else f"with IDs such as {format_list(data.ids[:2].tolist())}"
    lines = [f"Read {_format_count(data.n_samples, 'sample')} in {_format_count(len(data.views), 'view')}, {order}"]
    name_width = max(map(len, data.view_names))
    for index, (name, view) in enumerate(zip(data.view_names, data.views, strict=True)):
        observed_count = int(data.mask[:, index].sum())
        storage = ", sparse" if sparse.issparse(view) else ", on disk" if isinstance(view, np.memmap) else ""
        lines.append(
            f"  {index}  {name:<{name_width}}  {_format_count(view.shape[1], 'feature'):>15}  "
            f"{_format_count(observed_count, 'sample'):>17}  {data.n_samples - observed_count:>7,} missing{storage}"
        )
    if incomplete_count := int((~data.mask.all(axis=1)).sum()):
        lines.append(f"Samples that lack a view: {incomplete_count:,}")
    for title, noun, values in (("Labels", "class", data.labels), ("Batches", "batch", data.batch)):
        if values is not None:
            missing = f", {pd.isna(values).sum():,} samples without one" if pd.isna(values).any() else ""
            lines.append(f"{title}: {_format_count(pd.Series(values).nunique(), noun)}{missing}")
    lines += [f"Note: {note}" for note in data.notes]
    # Names come from files, and must not send control codes to a terminal.
    return "\n".join("".join(char if char.isprintable() else "?" for char in line) for line in lines)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s")
