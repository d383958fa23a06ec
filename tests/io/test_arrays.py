"""MATLAB and NumPy files, in the layouts that multi-view data sets come in."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.io import savemat

from divide_fast.io import load_views
from divide_fast.io.readers import numpy_files

N = 12
RNG = np.random.default_rng(2)
A, B = RNG.normal(size=(N, 20)), RNG.integers(1, 200, (N, 3)).astype(np.uint8)
Y = np.arange(N) % 3 + 1
MASK = np.column_stack([np.arange(N) % 4 != 0, np.arange(N) % 4 != 1])


def make_cell_array(*items):
    result = np.empty((1, len(items)), dtype=object)
    for index, item in enumerate(items):
        result[0, index] = item
    return result


def to_dense(view):
    return view.toarray() if sparse.issparse(view) else view


@pytest.fixture
def save_mat(tmp_path):
    def save(name="data", **variables):
        savemat(tmp_path / f"{name}.mat", variables, do_compression=True)
        return tmp_path / f"{name}.mat"

    return save


def assert_expected_views(data):
    assert len(data.views) == 2
    assert_array_equal(to_dense(data.views[0]), A)
    assert_array_equal(to_dense(data.views[1]), B)
    assert all(view.dtype.kind == "f" for view in data.views)
    assert len(set(zip(data.labels, Y, strict=True))) == len(set(data.labels)) == 3


LAYOUTS = {
    "cell": {"X": make_cell_array(A, B), "Y": Y},
    "column cell, transposed": {"data": make_cell_array(A.T, B.T).T, "truelabel": make_cell_array(Y, Y)},
    "one transposed": {"fea": make_cell_array(A.T, B), "gnd": Y[:, None]},
    "sparse": {"X": make_cell_array(sparse.csc_array(A.T), B.T), "gt": Y},
    "numbered": {"x10": B, "x2": A, "truth": Y, "centers": np.ones((3, 20))},
    "named": {"gist": A, "lbp": B, "Label": Y, "k": 3, "about": "text"},
    "X and Y": {"X": A, "Y": B, "labels": Y},
    "one-hot": {"X": make_cell_array(A, B), "Y": np.eye(3)[Y - 1]},
    "one-hot L": {"X1": A, "X2": B, "L": np.eye(3)[Y - 1]},
    "words": {"X": make_cell_array(A, B), "classes": make_cell_array(*(f"c{y}" for y in Y))},
    "unnamed labels": {"X": make_cell_array(A, B), "species": Y},
    "struct": {"dataset": {"X": make_cell_array(A, B), "Y": Y}},
    "graphs beside": {"X": make_cell_array(A, B), "W": make_cell_array(np.eye(N), np.eye(N)), "Y": Y},
    "images": {"X1": A.reshape(N, 4, 5), "X2": B, "Y": Y},
    "splits": {
        "X1_test": A[9:],
        "X1_train": A[:9],
        "X2_test": B[9:],
        "X2_train": B[:9],
        "gt_test": Y[9:],
        "gt_train": Y[:9],
    },
    "equal splits": {
        "Xtr": make_cell_array(A[:6].T, B[:6].T),
        "Xte": make_cell_array(A[6:].T, B[6:].T),
        "ytr": Y[:6],
        "yte": Y[6:],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_matlab_layouts(save_mat, layout):
    data = load_views(save_mat(**LAYOUTS[layout]))
    assert_expected_views(data)
    assert sparse.issparse(data.views[0]) == (layout == "sparse")


def test_matlab_73(tmp_path):
    path, a = tmp_path / "new.MAT", sparse.csc_array(A)
    with h5py.File(path, "w", userblock_size=512) as file:
        first = file.create_group("#refs#/a")
        first.attrs["MATLAB_sparse"] = N
        first["data"], first["ir"], first["jc"] = a.data, a.indices.astype("u8"), a.indptr.astype("u8")
        file["#refs#/b"] = B.T
        file["X"] = np.array([[first.ref], [file["#refs#/b"].ref]], dtype=h5py.ref_dtype)
        file["Y"] = Y[None].astype(float)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\x02IM")
    data = load_views(path)
    assert_expected_views(data)
    assert sparse.issparse(data.views[0])


def test_equal_shapes_need_labels_or_the_option(save_mat):
    path = save_mat(X=make_cell_array(A.T, A.T))
    with pytest.raises(ValueError, match=r"data\.mat.*samples_in='columns' \(--samples-in columns\)"):
        load_views(path)
    for options in ({"samples_in": "columns"}, {"labels": save_mat("y", y=Y)}, {"known": {"X0": 20, "X1": 20}}):
        assert_array_equal(load_views(path, **options).views[1], A)


def test_one_new_sample(tmp_path, save_mat):
    np.savez(tmp_path / "new.npz", X0=A[0], X1=B[0])
    for path in (tmp_path / "new.npz", save_mat(X=make_cell_array(A[:1].T, B[:1].T))):
        data = load_views(path, known={"X0": 20, "X1": 3})
        assert [view.tolist() for view in data.views] == [A[:1].tolist(), B[:1].tolist()]


def test_missing_samples(save_mat):
    zeroed = make_cell_array(A * MASK[:, :1], B * MASK[:, 1:])
    with_nan = [np.where(MASK[:, [v]], view, np.nan).T for v, view in enumerate((A, B))]
    complete, folds = (
        save_mat("complete", X=make_cell_array(A, sparse.csc_array(B))),
        save_mat("folds", folds=make_cell_array(MASK | True, MASK)),
    )
    for data in (
        load_views(save_mat("a", X=make_cell_array(*with_nan), MissingStatus=MASK[::-1])),
        load_views(save_mat("b", X=make_cell_array(with_nan[0], sparse.csc_array(with_nan[1])))),
        load_views(save_mat("c", X=zeroed, missing=~MASK)),
        load_views(save_mat("d", X=zeroed, index=make_cell_array(*(np.flatnonzero(column) + 1 for column in MASK.T)))),
        load_views(complete, mask=f"{folds}:1"),
        load_views(complete, mask=MASK),
    ):
        assert_array_equal(data.mask, MASK)
        assert_array_equal(data.views[0], with_nan[0].T)
        assert_array_equal(np.nan_to_num(to_dense(data.views[1])), B * MASK[:, 1:])
    assert load_views(save_mat(X=zeroed)).mask.all()
    second = load_views(complete, views="1", mask=MASK)
    assert second.ids.tolist() == np.flatnonzero(MASK[:, 1]).astype(str).tolist()
    for mask, message in ((f"{folds}:2", "0 to 1"), (~MASK, "invert"), (MASK[:5], "equal numbers of rows")):
        with pytest.raises(ValueError, match=message):
            load_views(complete, mask=mask)
    with pytest.raises(ValueError, match="--mask"):
        load_views(folds)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"X": make_cell_array(A, B[:7]), "Y": Y}, "share no number of samples"),
        ({"X": make_cell_array(A, B), "Y": make_cell_array(Y, Y[::-1])}, "not aligned"),
        ({"about": "text"}, "no numeric matrix"),
    ],
)
def test_matlab_errors(save_mat, variables, message):
    with pytest.raises(ValueError, match=rf"data\.mat.*{message}"):
        load_views(save_mat(**variables))


def test_numpy_files(tmp_path, monkeypatch):
    np.savez(tmp_path / "all.npz", view0=A, view1=B, y=Y, ids=[f"s{i}" for i in range(N)])
    assert_expected_views(data := load_views(tmp_path / "all.npz"))
    assert data.ids[3] == "s3"
    sparse.save_npz(tmp_path / "b.npz", sparse.coo_array(B))
    np.save(tmp_path / "a.npy", A)
    np.save(tmp_path / "kinds.npy", Y)
    monkeypatch.setattr(numpy_files, "MIN_MEMMAP_BYTES", 0)
    files = tmp_path / "a.npy", tmp_path / "b.npz", tmp_path / "kinds.npy"
    for data in (load_views(*files), load_views(*files[:2], labels=files[2])):
        assert_expected_views(data)
        assert data.view_names == ["a", "b"]
        assert isinstance(data.views[0], np.memmap)
        assert isinstance(data.views[1], sparse.csr_array)
    np.save(tmp_path / "stack.npy", np.stack([A, -A]))
    assert_array_equal(load_views(tmp_path / "stack.npy").views[1], -A)


def test_unequal_row_counts_are_not_taken_for_columns(tmp_path):
    np.savez(tmp_path / "a.npz", a=B, b=B[:9])
    with pytest.raises(ValueError, match=r"a\.npz.*12 x 3.*9 x 3.*--samples-in columns"):
        load_views(tmp_path / "a.npz")
    assert load_views(tmp_path / "a.npz", samples_in="columns").n_samples == 3


def test_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", X=make_cell_array(A, B))
    np.save(tmp_path / "a.npy", make_cell_array(A, B))
    for name in ("a.npz", "a.npy"):
        with pytest.raises(ValueError, match=f"{name}.*pickled"):
            load_views(tmp_path / name)


def test_matlab_trailing_bytes(save_mat):
    path = save_mat(X=make_cell_array(A, B), Y=Y)
    path.write_bytes(path.read_bytes() + RNG.bytes(300))
    assert_expected_views(data := load_views(path))
    assert "ignored 300 trailing bytes" in " ".join(data.notes)


def test_batch_variable(save_mat):
    assert_expected_views(data := load_views(save_mat(X=make_cell_array(A, B), Y=Y, site=Y > 1), batch="site"))
    assert data.batch.tolist() == (Y > 1).tolist()


def test_a_matrix_with_one_copy_of_the_labels_per_view_gives_labels(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(30) % 3
    views = np.empty((1, 2), object)
    views[0, 0], views[0, 1] = rng.normal(size=(30, 4)), rng.normal(size=(30, 6))
    savemat(tmp_path / "views.mat", {"X": views, "Y": np.column_stack([labels, labels])})
    assert load_views(tmp_path / "views.mat").labels.tolist() == labels.tolist()
