"""A transposed table is read correctly or raises, and an ordinary table needs no option."""

import uuid

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine

from divide_fast.io import load_views

RNG = np.random.default_rng(5)
SYMBOLS = ["KRT5", "CD19", "MKI67", "SOX2", "FOXA1", "GATA3", "ESR1", "VIM", "MMP9", "CCND1", "PTPRC", "ALB"]
COMPOUNDS = [
    "alanine",
    "citrate",
    "lactate",
    "glucose",
    "taurine",
    "creatine",
    "malate",
    "urea",
    "serine",
    "valine",
    "choline",
    "betaine",
]
PEOPLE = ["Ann", "Bartholomew", "Cyd", "Dee", "Edgar", "Flo", "Gus", "Hermione", "Ian", "Jo", "Kim", "Lucinda"]
TISSUES = ["liver", "lung", "brain", "heart", "kidney", "spleen"]
RUNS = ["HeLa_A", "HeLa_B", "HeLa_C", "K562_A", "K562_B", "K562_C"]


def make_names(template, count=12):
    return [template.format(index + 1) for index in range(count)]


def make_frame(row_names, column_names, index_name=None, row_std=0):
    values = RNG.normal(size=(len(row_names), len(column_names))) + RNG.normal(0, row_std, (len(row_names), 1))
    return pd.DataFrame(values.round(3), pd.Index(row_names, name=index_name), column_names)


TRANSPOSED_WITH_EVIDENCE = {
    "Ensembl": make_frame(make_names("ENSMUSG{:011}"), TISSUES),
    "Affymetrix": make_frame(make_names("AFFX-{}_at"), TISSUES, "ID"),
    "UniProt": make_frame(make_names("sp|Q{:05}|A_HUMAN"), RUNS),
    "taxa": make_frame(make_names("k__Bacteria|g__G{}"), TISSUES, "clade_name"),
    "sequences": make_frame(["".join(RNG.choice(list("ACGT"), 90)) for _ in range(12)], TISSUES),
    "barcodes": make_frame(COMPOUNDS, ["".join(RNG.choice(list("ACGT"), 16)) + "-1" for _ in range(6)]),
    "TCGA under 'sample'": make_frame(SYMBOLS, make_names("TCGA-AA-{:04}", 6), "sample"),
    "symbols and sample names": make_frame(SYMBOLS, make_names("ctrl_{}", 6)),
}
TRANSPOSED_WITHOUT_EVIDENCE = {
    "symbols": make_frame(SYMBOLS, TISSUES),
    "symbols under 'Name'": make_frame(SYMBOLS, make_names("V{}", 6), "Name"),
    "compounds": make_frame(COMPOUNDS, TISSUES, "Compound"),
    "coded header": make_frame(COMPOUNDS, make_names("U_10{}", 6)),
    "bare accessions": make_frame(make_names("P{:05}"), RUNS),
    "row effect": make_frame(make_names("YAL{:03}C", 60), TISSUES, row_std=4),
    "Entrez IDs": make_frame(np.arange(60) * 31 + 7, RUNS, "ID", row_std=4),
}
WINE = load_wine(as_frame=True).data
CANCER = load_breast_cancer(as_frame=True).data
ORDINARY = {
    "serial IDs": make_frame(make_names("A{:03}"), make_names("cytokine_{}", 6)),
    "symbols in the header": make_frame(RUNS, SYMBOLS),
    "sequences in the header": TRANSPOSED_WITH_EVIDENCE["sequences"].T,
    "people": make_frame(PEOPLE, ["height", "weight", "age"], "name"),
    "people by items": make_frame(PEOPLE, make_names("q{}", 6), row_std=4),
    "UUIDs": make_frame([str(uuid.UUID(bytes=RNG.bytes(16))) for _ in range(12)], make_names("rna_{}", 6), "id"),
    "time series": make_frame(PEOPLE, range(2001, 2009), "store", row_std=4),
    "cell lines": WINE[:12].set_axis(["MCF7", "HELA", "A549", "K562", "U2OS", "HT29", *SYMBOLS[:6]]),
    "compounds as samples": WINE[:12].set_axis(pd.Index(COMPOUNDS, name="Compound")),
    "standardized": ((CANCER - CANCER.mean()) / CANCER.std()).rename("case-x{}".format),
}


def assert_reads_as(data, frame):
    assert data.ids.tolist() == list(map(str, frame.index))
    assert_array_equal(data.views[0], frame)


@pytest.mark.parametrize("name", TRANSPOSED_WITH_EVIDENCE)
def test_names_show_that_samples_are_columns(write_file, name):
    frame = TRANSPOSED_WITH_EVIDENCE[name]
    assert_reads_as(load_views(write_file(frame.to_csv())), frame.T)


@pytest.mark.parametrize("name", TRANSPOSED_WITHOUT_EVIDENCE)
def test_ambiguous_table_needs_the_option_or_another_file(write_file, name):
    frame = TRANSPOSED_WITHOUT_EVIDENCE[name]
    path = write_file(frame.to_csv())
    with pytest.raises(ValueError, match=r"--samples-in t\.csv=rows.*--samples-in t\.csv=columns"):
        load_views(path)
    assert_reads_as(load_views(path, samples_in="t.csv=columns"), frame.T)
    assert_reads_as(load_views(path, samples_in="t.csv=rows"), frame)
    assert_reads_as(load_views(path, pd.DataFrame({"sample": frame.columns, "age": 1.5})), frame.T)


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_table_needs_no_option(write_file, name):
    assert_reads_as(load_views(write_file(ORDINARY[name].to_csv())), ORDINARY[name])


@pytest.mark.parametrize("has_row_numbers", [False, True])
@pytest.mark.parametrize(("header", "row_std"), [(make_names("ctrl_{}", 6), 0), (make_names("S{}", 6), 4), (RUNS, 4)])
def test_sample_columns_without_feature_names_need_the_option(write_file, header, row_std, has_row_numbers):
    frame = make_frame(range(60), header, row_std=row_std)
    path = write_file(frame.to_csv(index=has_row_numbers))
    with pytest.raises(ValueError, match=r"--samples-in t\.csv=columns"):
        load_views(path)
    assert_reads_as(load_views(path, samples_in="columns"), frame.T)
    assert_reads_as(load_views(path, pd.DataFrame({"sample": header, "age": 1.5})), frame.T)
    assert_array_equal(load_views(path, samples_in="rows").views[0], frame)
    assert_array_equal(load_views(path, known={"t": header}).views[0], frame)


@pytest.mark.parametrize(
    "frame",
    [
        WINE,
        load_diabetes(as_frame=True).data,
        make_frame(range(60), ["left_1", "left_2", "right_1", "right_2"]),
        make_frame(range(60), make_names("nm_{}"), row_std=4),
    ],
)
def test_ordinary_table_without_ids_needs_no_option(write_file, frame):
    assert_array_equal(load_views(write_file(frame.to_csv(index=False))).views[0], frame)


def test_probes_without_a_header(write_file):
    frame = TRANSPOSED_WITH_EVIDENCE["Affymetrix"]
    assert_array_equal(load_views(write_file(frame.to_csv(header=False))).views[0], frame.T)


@pytest.mark.parametrize(("index_name", "message"), [("gene", "no ID matches"), (None, "samples_in")])
def test_shared_genes_of_two_cohorts_are_not_samples(index_name, message):
    with pytest.raises(ValueError, match=message):
        load_views(make_frame(SYMBOLS, TISSUES, index_name), make_frame(SYMBOLS, RUNS, index_name))


def test_unknown_annotation_column_is_recognized_by_its_scale():
    frame = make_frame(COMPOUNDS, ["control", *make_names("dose{}", 5)], "metabolite")
    assert_reads_as(load_views(frame.assign(Kovats=1500.0 + np.arange(12))), frame.T)
