"""Table formats whose specification fixes the layout: GCT, RES, GEO series matrices, QIIME, cBioPortal and Olink."""

from divide_fast.io.options import SourceContext
from divide_fast.io.tables.table import TableLayout, count_fields


def match_specified_format(rows: list[list[str]], context: SourceContext) -> TableLayout | None:
    """Return the layout if a table's first rows have the signature of one of these formats."""
    keys = [row[0].strip() if row else "" for row in rows]
    if keys[:1] in (["#1.2"], ["#1.3"]):
        return _parse_gct(rows, context)
    if keys[2:] and keys[2].isdecimal() and count_fields(rows[2]) == 1 and "accession" in str(rows[0][1:2]).lower():
        names = [keys[0], "probe", *rows[0][2:]]  # RES: line 3 counts the probes, and the columns of calls are unnamed.
        return TableLayout(names, 3, "columns", id_column=1, declared_row_count=int(keys[2]))
    if "!series_matrix_table_begin" in keys:
        return _parse_geo(rows, keys.index("!series_matrix_table_begin") + 1)
    if "OlinkID" in keys[1:10] and "Assay" in keys[:10]:
        ignored = frozenset(column for column, cell in enumerate(rows[keys.index("OlinkID")]) if not cell.strip())
        names = ["SampleID", *rows[keys.index("Assay")][1:]]
        return TableLayout(names, keys.index("OlinkID") + 1, "rows", id_column=0, ignored_columns=ignored)
    has_taxa = any(key.startswith("k__") for key in keys)  # MetaPhlAn writes QIIME's #SampleID above them.
    for index, key in enumerate(keys):
        if key in ("#OTU ID", "#OTUID", "#Feature ID", "#FeatureID"):
            return TableLayout(rows[index], index + 1, "columns")
        if (key in ("#SampleID", "#Sample ID") and not has_taxa) or keys[index + 1 : index + 2] == ["#q2:types"]:
            return _parse_qiime_metadata(rows, index)
        if key and not key.startswith("#"):
            return _parse_cbioportal_clinical(rows, index) if index >= 4 else None
    return None


def _parse_gct(rows: list[list[str]], context: SourceContext) -> TableLayout:
    """Line 2 counts the features and samples, and in version 1.3 also their metadata fields."""
    counts = [int(cell) for cell in rows[1] if cell.strip()]
    feature_count, sample_count, metadata_column_count, metadata_row_count = (*counts, 1, 0)[:4]
    if (actual_count := count_fields(rows[2]) - 1 - metadata_column_count) != sample_count:
        raise context.make_error(f"it declares {sample_count:,} samples, but its header has {actual_count:,}")
    start, ignored = 3 + metadata_row_count, frozenset(range(1 + metadata_column_count))
    layout = TableLayout(rows[2], start, "columns", ignored_columns=ignored, declared_row_count=feature_count)
    layout.sample_annotations.update({row[0]: row for row in rows[3:start]})
    return layout


def _parse_geo(rows: list[list[str]], header: int) -> TableLayout:
    """The samples' characteristics are "name: value" cells, whose order may differ between samples."""
    annotations: dict[str, list[str]] = {}
    for key, *cells in (row for row in rows[:header] if row and row[0].startswith("!Sample_")):
        for column, cell in enumerate(cells[: len(rows[header]) - 1], start=1):
            name, _, value = cell.partition(": ") if "characteristics" in key else (key[len("!Sample_") :], "", cell)
            annotations.setdefault(name, [""] * len(rows[header]))[column] = value
    end_marker = "!series_matrix_table_end"
    return TableLayout(rows[header], header + 1, "columns", sample_annotations=annotations, end_marker=end_marker)


def _parse_qiime_metadata(rows: list[list[str]], header: int) -> TableLayout:
    types = next((row for row in rows[header + 1 : header + 2] if row[:1] == ["#q2:types"]), [])
    categorical = frozenset(column for column, cell in enumerate(types) if cell.strip().lower() == "categorical")
    start = header + 1 + bool(types)
    return TableLayout(rows[header], start, "rows", id_column=0, categorical_columns=categorical, has_comment_rows=True)


def _parse_cbioportal_clinical(rows: list[list[str]], header: int) -> TableLayout | None:
    """Four comment rows give each attribute's display name, description, type and priority."""
    names, comments = rows[header], [[cell.strip("# ") for cell in row] for row in rows[:header]]
    types = next((row for row in comments if "STRING" in row and {*row} <= {"STRING", "NUMBER", "BOOLEAN", ""}), None)
    if types is None or not {"SAMPLE_ID", "PATIENT_ID"} & {*names}:
        return None
    categorical = frozenset(column for column, cell in enumerate(types) if cell == "STRING")
    id_column = names.index("SAMPLE_ID" if "SAMPLE_ID" in names else "PATIENT_ID")
    return TableLayout(names, header + 1, "rows", id_column=id_column, categorical_columns=categorical)
