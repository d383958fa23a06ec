"""Formats with a specification, and the exports of common omics tools."""

import gzip
import io

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_array_equal
from scipy import sparse

from divide_fast.io import load_views

SAMPLES = ["liver_a", "liver_b", "lung_a", "lung_b"]
GENES = ["KRT5", "CD19", "MKI67", "SOX2", "FOXA1", "GATA3", "ESR1", "VIM", "MMP9", "CCND1"]
VALUES = np.random.default_rng(4).integers(20, 200, (len(SAMPLES), len(GENES)))


def format_rows(*rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def format_genes(*annotations, suffix=()):
    return format_rows(*([gene, *annotations, *row, *suffix] for gene, row in zip(GENES, VALUES.T, strict=True)))


GEO_HEAD = format_rows(
    ["!Series_summary", '"A 5" dish, and more"'],
    *[["!Series_contributor", '"A,,B"']] * 300,
    [],
    ["!Sample_characteristics_ch1", '"tissue: liver"', '"age: 3"', '"tissue: lung"', '"tissue: lung"'],
    ["!Sample_characteristics_ch1", '"age: 4"', '"tissue: liver"', '""', '"age: 5"'],
    ["!series_matrix_table_begin"],
    ['"ID_REF"', *SAMPLES],
)
FEATURE_BY_SAMPLE_FILES = {
    "v12.gct": format_rows(["#1.2"], [10, 4], ["Name", "Description", *SAMPLES]) + format_genes(7),
    "v13.gct": format_rows(["#1.3"], [10, 4, 2, 2], ["id", "x", "y", *SAMPLES], ["dose", "na", "na", 1, 2, 1, 2])
    + format_rows(["tissue", "na", "na", "liver", "liver", "lung", "lung"])
    + format_genes(1.5, "a"),
    "plain_v13.txt": format_rows(["#1.3"], [10, 4, 0, 0], ["id", *SAMPLES]) + format_genes(),
    "calls.res": format_rows(["Description", "Accession", "\t\t".join(SAMPLES)], ["", "\t\t".join("wxyz")], [10])
    + format_rows(*([f"about {g}", g, *(f"{x}\tP" for x in row)] for g, row in zip(GENES, VALUES.T, strict=True))),
    "geo.txt": GEO_HEAD + format_genes() + "!series_matrix_table_end\n",
    "biom.tsv": format_rows(["# Constructed from biom file"], ["#OTU ID", *SAMPLES, "taxonomy"])
    + format_genes(suffix=["k__Bacteria; p__Firmicutes"]),
    "cbioportal.txt": format_rows(["Hugo_Symbol", "Entrez_Gene_Id", *SAMPLES]) + format_genes(3852),
    "featurecounts.txt": format_rows(['# Program:featureCounts; Command:"featureCounts" "-a" "genes.gtf"'])
    + format_rows(["Geneid", "Chr", "Start", "End", "Strand", "Length", *SAMPLES])
    + format_genes(1, 100, 900, "+", 801),
    "htseq.tsv": format_rows(["gene_id", *SAMPLES]) + format_genes() + format_rows(["__no_feature", 9, 9, 9, 9]),
    "star.tsv": format_rows(["gene", *SAMPLES], ["N_unmapped", 9, 9, 9, 9]) + format_genes(),
    "firehose.txt": format_rows(["Hybridization REF", *SAMPLES], ["Composite Element REF", *["Signal"] * 4])
    + format_genes(),
    "peaks.tsv": format_rows(["Metabolite", "m/z", "RT [min]", *SAMPLES]) + format_genes(182.2, 8.1),
    "maxquant.txt": format_rows(["Protein IDs", "Sequence lengths", *(f"LFQ intensity {s}" for s in SAMPLES), "iBAQ"])
    + format_genes(300, suffix=[5]),
    "numbered_rows.tsv": format_rows(["", "biotype", "gene", *SAMPLES])
    + format_rows(*([index, "coding", GENES[index], *row] for index, row in enumerate(VALUES.T))),
    "metaboanalyst.tsv": format_rows(["Sample", *SAMPLES], ["Group", 1, 1, 2, 2]) + format_genes(),
}


@pytest.mark.parametrize("name", FEATURE_BY_SAMPLE_FILES)
def test_feature_by_sample_formats(write_file, name):
    data = load_views(write_file(FEATURE_BY_SAMPLE_FILES[name], name))
    assert (data.ids.tolist(), data.feature_names) == (SAMPLES, [GENES])
    assert_array_equal(data.views[0], VALUES)
    assert (data.labels is not None) == (name == "metaboanalyst.tsv")


@pytest.mark.parametrize(("name", "batch", "expected"), [("v13.gct", "dose", "1212"), ("geo.txt", "age", "43-5")])
def test_sample_metadata_supplies_labels_and_batches(write_file, name, batch, expected):
    data = load_views(write_file(FEATURE_BY_SAMPLE_FILES[name], name), labels="tissue", batch=batch)
    assert data.labels.tolist() == ["liver", "liver", "lung", "lung"]
    assert "".join(value or "-" for value in data.batch) == expected
    assert_array_equal(data.views[0], VALUES)


@pytest.mark.parametrize(
    ("name", "message"),
    [("v12.gct", "declares 10 rows.*has 9"), ("calls.res", "declares 10 rows.*has 9"), ("geo.txt", "truncated")],
)
def test_truncation_is_detected(write_file, name, message):
    with pytest.raises(ValueError, match=message):
        load_views(write_file("".join(FEATURE_BY_SAMPLE_FILES[name].splitlines(True)[:-1]), name))


@pytest.mark.parametrize(("header_end", "row_end"), [([], []), ([], [""]), ([""], [""]), ([""], [])])
def test_header_without_an_index_name(write_file, header_end, row_end):
    names = [f"GSM10{index}" for index in range(4)]
    data = load_views(write_file(format_rows([*names, *header_end]) + format_genes(suffix=row_end)))
    assert data.ids.tolist() == names
    assert_array_equal(data.views[0], VALUES)


def test_taxa_under_a_sample_id_header_are_features(write_file):
    taxa = [f"k__Bacteria|g__{gene}" for gene in GENES]
    rows = ([taxon, *row] for taxon, row in zip(taxa, VALUES.T, strict=True))
    data = load_views(write_file(format_rows(["#SampleID", *SAMPLES], *rows)))
    assert (data.ids.tolist(), data.feature_names) == (SAMPLES, [taxa])
    assert_array_equal(data.views[0], VALUES)


def test_mostly_censored_measurements_stay_numbers(write_file):
    rows = ([f"s{index}", "> 8", "<0.5" if index else 0.75, "<50" if index % 2 else ">=50"] for index in range(30))
    data = load_views(write_file(format_rows(["id", "ec50", "il6", "age"], *rows)))
    assert data.feature_names == [["ec50", "il6", "age=<50", "age=>=50"]]
    assert_array_equal(data.views[0][:2], [[8, 0.75, 0, 1], [8, 0.5, 1, 0]])


SAMPLE_ROWS = [["a1", 1.5, 7], ["a2", 2.5, 8], ["a3", 3.5, 7]]


@pytest.mark.parametrize(
    "rows",
    [
        [["id", "ph", "site"], ["#q2:types", "numeric", "categorical"], *SAMPLE_ROWS, ["#a4", 4.5, 9], ["# end"]],
        [["# A comment"], ["#SampleID", "ph", "site"], ["#q2:types", "", "Categorical"], *SAMPLE_ROWS],
        [
            *(["#Patient", "Sample", "pH", "Site"], ["#Who", "Which", "Acidity", "Where"]),
            *(["#STRING", "STRING", "NUMBER", "STRING"], ["#1", 1, 1, 1], ["PATIENT_ID", "SAMPLE_ID", "ph", "site"]),
            *([f"p{index}", *row] for index, row in enumerate(SAMPLE_ROWS)),
        ],
    ],
)
def test_declared_column_types(write_file, rows):
    data = load_views(write_file(format_rows(*rows)))
    assert (data.ids.tolist(), data.feature_names) == (["a1", "a2", "a3"], [["ph", "site=7", "site=8"]])
    assert data.views[0].tolist() == [[1.5, 1, 0], [2.5, 0, 1], [3.5, 1, 0]]


@pytest.mark.parametrize("index_name", ["#SampleID", "#sample_name", "#Specimen", "#Tube"])
def test_commented_header_of_a_text_table(write_file, index_name):
    data = load_views(write_file(format_rows([index_name, "site"], *([f"St{i}", "ab"[i % 2]] for i in range(6)))))
    assert (data.ids[0], data.n_samples, data.feature_names) == ("St0", 6, [["site=a", "site=b"]])


def test_olink_wide_export(write_file):
    text = format_rows(
        ["NPX data"],
        ["Panel", *["One"] * 11],
        ["Assay", *GENES, "Plate ID"],
        ["Uniprot ID", *(f"P1000{index}" for index in range(10)), ""],
        ["OlinkID", *(f"OID{index}" for index in range(10)), ""],
        [],
        *([sample, *row, "plate1"] for sample, row in zip(SAMPLES, VALUES, strict=True)),
        [],
        ["LOD", *[0.5] * 10, ""],
        ["Missing Data freq.", *["5%"] * 10, ""],
        ["Normalization", *["Intensity"] * 10, ""],
    )
    data = load_views(write_file(text))
    assert (data.ids.tolist(), data.feature_names) == (SAMPLES, [GENES])
    assert_array_equal(data.views[0], VALUES)


FEATURE_TYPES = ["Gene Expression"] * 7 + ["Antibody Capture"] * 3


def assert_tenx(data, version):
    assert data.feature_names == ([GENES[:7], GENES[7:]] if version == 3 else [GENES])
    assert data.ids.tolist() == SAMPLES
    assert_array_equal(sparse.hstack(data.views).toarray(), VALUES)


@pytest.mark.parametrize(("version", "prefix"), [(2, ""), (3, ""), (3, "GSM1_")])
def test_tenx_directory(write_file, version, prefix):
    scipy.io.mmwrite(buffer := io.BytesIO(), sparse.coo_array(VALUES.T))
    features = [[f"ENSG{index}", gene, FEATURE_TYPES[index]][:version] for index, gene in enumerate(GENES)]
    files = {"features.tsv" if version == 3 else "genes.tsv": format_rows(*features).encode()}
    files |= {"barcodes.tsv": "\n".join(SAMPLES).encode(), "matrix.mtx": buffer.getvalue()}
    for name, content in files.items():
        path = write_file(
            gzip.compress(content) if version == 3 else content, f"x/{prefix}{name}{'.gz' * (version - 2)}"
        )
    assert_tenx(load_views(path.parent), version)
    assert_tenx(load_views(path), version)
    next(path.parent.glob("*barcodes*")).unlink()
    with pytest.raises(ValueError, match=r"needs barcodes\.tsv"):
        load_views(path.parent)


@pytest.mark.parametrize("version", [2, 3])
def test_tenx_hdf5(tmp_path, version):
    matrix = sparse.csc_array(VALUES.T)
    with h5py.File(tmp_path / "counts.h5", "w") as file:
        group = file.create_group("matrix" if version == 3 else "GRCh38")
        group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr, shape=matrix.shape)
        strings = (
            {"features/name": GENES, "features/feature_type": FEATURE_TYPES} if version == 3 else {"gene_names": GENES}
        )
        group.update({key: np.array(value, "S") for key, value in (strings | {"barcodes": SAMPLES}).items()})
    assert_tenx(load_views(tmp_path / "counts.h5"), version)


def test_parquet_structs_are_features(tmp_path):
    structs = [{"a": 1, "inner": {"b": 2.5}}, None, {"a": 3, "inner": {"b": None}}]
    pd.DataFrame({"id": list("xyz"), "s": structs, "n": 7}).to_parquet(tmp_path / "t.parquet")
    data = load_views(tmp_path / "t.parquet")
    assert data.feature_names == [["s.a", "s.inner.b", "n"]]
    assert_array_equal(data.views[0], [[1, 2.5, 7], [np.nan, np.nan, 7], [3, np.nan, 7]])


def test_partitioned_parquet(tmp_path):
    frame = pd.DataFrame({"id": SAMPLES, "x": VALUES[:, 0], "site": list("baba")})
    frame.to_parquet(tmp_path / "t.parquet", partition_cols=["site"])
    data = load_views(frame[["id", "x"]], tmp_path / "t.parquet")
    assert data.feature_names[1] == ["x", "site=a", "site=b"]
    assert_array_equal(data.views[1], np.column_stack([VALUES[:, 0], [0, 1, 0, 1], [1, 0, 1, 0]]))
    frame.drop(columns="id").to_parquet(tmp_path / "no_ids", partition_cols=["site"])
    with pytest.raises(ValueError, match="partitioning reordered"):
        load_views(frame[["x"]], tmp_path / "no_ids")


def test_parquet_parts_are_read_in_numeric_order(tmp_path):
    for index in range(12):
        pd.DataFrame({"x": [index + 0.5]}).to_parquet(tmp_path / f"part.{index}.parquet")
    assert_array_equal(load_views(tmp_path).views[0].ravel(), np.arange(12) + 0.5)
