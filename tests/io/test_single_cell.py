"""AnnData and MuData in, and clusters back out."""

import sys
from types import SimpleNamespace

import anndata
import h5py
import mudata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from divide_fast.io import annotate, load_views

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

RNG = np.random.default_rng(3)
RNA, PROTEIN = RNG.poisson(1, (6, 4)).astype("f4"), RNG.poisson(9, (6, 2))
CELLS = [f"c{i}" for i in range(6)]


def make_anndata(matrix, prefix="g"):
    var = pd.DataFrame(index=[f"{prefix}{i}" for i in range(matrix.shape[1])])
    return anndata.AnnData(matrix, obs=pd.DataFrame({"cell_type": list("aabbcc")}, CELLS), var=var)


def test_anndata(tmp_path):
    adata = make_anndata(sparse.csr_array(RNA))
    adata.obsm = {"protein_counts": PROTEIN, "X_pca": RNA[:, :2]}
    adata.uns["protein_names"] = ["CD3", "CD4"]
    adata.write_h5ad(tmp_path / "a.h5ad")
    backed = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    for source in (adata, tmp_path / "a.h5ad", backed):
        data = load_views(source)
        assert data.view_names == ["X", "protein_counts"]
        assert data.feature_names == [["g0", "g1", "g2", "g3"], ["CD3", "CD4"]]
        assert (data.ids.tolist(), data.labels.tolist()) == (CELLS, list("aabbcc"))
        assert_array_equal(data.views[0].toarray(), RNA)
        assert_array_equal(data.views[1], PROTEIN)
    backed.file.close()
    assert load_views(adata, views="X_pca").views[0].shape == (6, 2)


def test_modalities_in_one_matrix():
    adata = make_anndata(RNA)
    adata.var["feature_types"] = ["Gene Expression"] * 3 + ["Antibody Capture"]
    assert load_views(adata).feature_names == [["g0", "g1", "g2"], ["g3"]]


def test_mudata_with_absent_cells(tmp_path):
    mdata = mudata.MuData(
        {"rna": make_anndata(RNA), "adt": make_anndata(sparse.csr_array(PROTEIN), "p")[[4, 1]].copy()}
    )
    mdata.write_h5mu(tmp_path / "a.h5mu")
    for source in (mdata, tmp_path / "a.h5mu"):
        data = load_views(source)
        assert data.view_names == ["rna", "adt"]
        assert np.flatnonzero(data.mask[:, 1]).tolist() == [1, 4]
        assert_array_equal(data.views[1].toarray(), PROTEIN * data.mask[:, 1:])
    annotate(mdata, SimpleNamespace(labels_=np.arange(6), embedding_=RNA, ids_=data.ids))
    assert mdata.obs["divide"].tolist() == list("012345")
    assert_array_equal(mdata.obsm["X_divide"], RNA)


def test_a_table_beside_anndata(tmp_path):
    pd.DataFrame(PROTEIN, CELLS, ["a", "b"])[::-1].T.to_csv(tmp_path / "adt.csv")
    assert_array_equal(load_views(make_anndata(RNA), tmp_path / "adt.csv").views[1], PROTEIN)


def test_annotate_matches_by_name(tmp_path):
    adata = make_anndata(RNA)
    model = SimpleNamespace(labels_=np.array([10, 2, 0]), embedding_=np.eye(3), ids_=["c4", "c0", "other"])
    annotate(adata, model)
    assert adata.obs["divide"].dropna().to_dict() == {"c0": "2", "c4": "10"}
    assert_array_equal(adata.obsm["X_divide"][[4, 0, 1]], [[1, 0, 0], [0, 1, 0], [np.nan] * 3])
    adata.write_h5ad(tmp_path / "a.h5ad")
    assert load_views(tmp_path / "a.h5ad").view_names == ["X"]
    for ids, message in ((["x", "y", "z"], "no cell"), (None, "3 samples without IDs")):
        model.ids_ = ids
        with pytest.raises(ValueError, match=message):
            annotate(adata, model)
    with pytest.raises(ValueError, match="fit it first"):
        annotate(adata, SimpleNamespace())


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    make_anndata(RNA).write_h5ad(tmp_path / "a.h5ad")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"a\.h5ad.*divide-fast\[hdf5\]"):
        load_views(tmp_path / "a.h5ad")


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr", None])
def test_layers_raw_and_batch(tmp_path, name):
    adata = make_anndata(sparse.csr_array(RNA))
    adata.raw = adata.copy()
    adata = adata[:, :3].copy()
    adata.layers["scaled"], adata.obs["donor"] = -RNA[:, :3], pd.Categorical(["x", "y", None] * 2)
    if name:
        (adata.write_zarr if name.endswith("zarr") else adata.write_h5ad)(tmp_path / name)
    source = tmp_path / name if name else adata
    assert_array_equal(load_views(source).views[0].toarray(), RNA[:, :3])
    assert_array_equal(load_views(source, layer="scaled").views[0], -RNA[:, :3])
    data = load_views(source, layer="raw", batch="donor")
    assert_array_equal(data.views[0].toarray(), RNA)
    assert (data.feature_names[0][-1], data.ids.tolist()) == ("g3", CELLS)
    assert (data.batch.tolist(), data.labels.tolist()) == (["x", "y", None] * 2, list("aabbcc"))
    with pytest.raises(ValueError, match=r"no layer 'counts'.*'scaled'"):
        load_views(source, layer="counts")


def test_file_without_x(tmp_path):
    adata = anndata.AnnData(obs=pd.DataFrame(index=CELLS), var=pd.DataFrame(index=list("abcd")), layers={"n": RNA})
    adata.write_h5ad(tmp_path / "a.h5ad")
    assert_array_equal(load_views(tmp_path / "a.h5ad").views[0], RNA)
    adata.layers["scaled"] = -RNA
    with pytest.raises(ValueError, match="--layer view0=scaled"):
        load_views(adata)
    assert_array_equal(load_views(adata, layer="view0=scaled").views[0], -RNA)


def test_layout_before_anndata_0_7(tmp_path):
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        matrix, group = sparse.csr_array(RNA), file.create_group("X")
        group.attrs.update(h5sparse_format="csr", h5sparse_shape=RNA.shape)
        group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
        file["obs"] = np.array([(name, i % 2) for i, name in enumerate(CELLS)], [("index", "S4"), ("label", "i1")])
        file["var"] = np.array([(name,) for name in "abcd"], [("index", "S4")])
        file["obsm"] = np.array([(row,) for row in PROTEIN], [("protein", "f4", (2,))])
        file["uns/label_categories"] = np.array([b"B", b"T"])
    data = load_views(tmp_path / "a.h5ad")
    assert (data.ids.tolist(), data.labels.tolist(), data.feature_names[0]) == (CELLS, list("BTBTBT"), list("abcd"))
    assert_array_equal(np.hstack([data.views[0].toarray(), data.views[1]]), np.hstack([RNA, PROTEIN]))


def test_mudata_layer_by_modality(tmp_path):
    rna = make_anndata(RNA)
    rna.layers["scaled"] = -RNA
    mudata.MuData({"rna": rna, "adt": make_anndata(PROTEIN, "p")}).write_zarr(tmp_path / "a.zarr")
    data = load_views(tmp_path / "a.zarr", layer={"rna": "scaled"})
    assert_array_equal(np.hstack(data.views), np.hstack([-RNA, PROTEIN]))


def test_mudata_with_shared_features(tmp_path):
    adata = make_anndata(RNA)
    mdata = mudata.MuData({"second": adata[:2].copy(), "first": adata[2:, [3, 0, 2]].copy()}, axis=1)
    mdata.write_h5mu(tmp_path / "a.h5mu")
    for source in (mdata, tmp_path / "a.h5mu"):
        data = load_views(source)
        assert (data.ids.tolist(), data.feature_names) == (CELLS, [["g0", "g2", "g3"]])
        assert data.labels.tolist() == list("aabbcc")
        assert_array_equal(data.views[0], RNA[:, [0, 2, 3]])


@pytest.mark.parametrize(("scale", "is_missing"), [(10, True), (0.1, False)])
def test_zero_rows_are_missing_only_among_high_counts(scale, is_missing):
    adata = make_anndata(RNA)
    adata.obsm["protein_expression"] = PROTEIN * scale * (np.arange(6) < 4)[:, None]
    data = load_views(adata)
    assert data.mask[:, 1].tolist() == [True] * 4 + [not is_missing] * 2
    assert "2 cells have only zeros" in " ".join(data.notes)


def test_annotate_keeps_each_result_with_its_cell():
    adata, order = make_anndata(RNA), [3, 5, 0, 1, 4, 2]
    ids, scores = np.array(CELLS)[order], np.array(order) / 10
    annotate(adata, SimpleNamespace(labels_=order, confidence_=scores, embedding_=RNA[order], ids_=ids), key="k")
    assert adata.obs["k"].tolist() == list("012345")
    assert_array_equal(adata.obs["k_confidence"], np.arange(6) / 10)
    assert_array_equal(adata.obsm["X_k"], RNA)
