"""Permuting rows, columns, views or files permutes the result, in every format."""

import anndata
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import sparse

from divide_fast.io import load_views

SAMPLE_COUNT = 30
ID_STYLES = [("id", "{:04}".format), ("tube", "T-{}".format), ("patient_no", lambda index: 1000 + 13 * index)]


def save_long(frame, path):
    frame.rename_axis("sample").reset_index().melt("sample", var_name="feature").sample(frac=1, random_state=0).to_csv(
        path, index=False
    )


def save_gct(frame, path):
    table = frame.T.rename_axis("Name")
    path.write_text(f"#1.3\n{len(table)}\t{len(frame)}\t0\t0\n" + table.to_csv(sep="\t"))


def save_h5ad(frame, path):
    obs, var = pd.DataFrame(index=frame.index.astype(str).to_numpy()), pd.DataFrame(index=frame.columns)
    anndata.AnnData(sparse.csr_array(frame.to_numpy()), obs, var).write_h5ad(path)


def shuffle_id_column(frame, rng):
    table = frame.reset_index()
    return table.iloc[:, rng.permutation(table.shape[1])]


WRITERS = {
    "rows.csv": lambda frame, path, rng: shuffle_id_column(frame, rng).to_csv(path, index=False),
    "rows.xlsx": lambda frame, path, rng: shuffle_id_column(frame, rng).to_excel(path, index=False),
    "rows.parquet": lambda frame, path, rng: shuffle_id_column(frame, rng).to_parquet(path),
    "columns.tsv": lambda frame, path, _: frame.T.rename_axis("feature").to_csv(path, sep="\t"),
    "long.csv": lambda frame, path, _: save_long(frame, path),
    "columns.gct": lambda frame, path, _: save_gct(frame, path),
    "cells.h5ad": lambda frame, path, _: save_h5ad(frame, path),
}


def convert_to_frame(data):
    """Return the features and labels, with both axes sorted by name."""
    frames = [
        pd.DataFrame(view.toarray() if sparse.issparse(view) else view, data.ids, names)[is_observed]
        for view, names, is_observed in zip(data.views, data.feature_names, data.mask.T, strict=True)
    ]
    return pd.concat([*frames, pd.Series(data.labels, data.ids, name="label")], axis=1).sort_index().sort_index(axis=1)


@pytest.mark.parametrize("seed", range(21))
def test_permutations_keep_values_with_their_ids_and_names(tmp_path, seed):
    rng = np.random.default_rng(seed)
    id_name, format_id = ID_STYLES[seed % len(ID_STYLES)]
    ids = pd.Index(map(format_id, range(SAMPLE_COUNT)), name=id_name)
    labels = pd.Series(rng.choice(["x", "y", "z"], SAMPLE_COUNT), ids, name="label")
    labels.sample(frac=1, random_state=rng).to_csv(tmp_path / "labels.csv")
    frames, paths = [], []
    for prefix, name in zip("abc", [list(WRITERS)[seed % len(WRITERS)], *rng.choice(list(WRITERS), 2)], strict=True):
        frame = pd.DataFrame(rng.normal(size=(SAMPLE_COUNT, 4)).round(4), ids).add_prefix(prefix)
        frames.append(frame.sample(24, random_state=rng).sample(frac=1, axis=1, random_state=rng))
        paths.append(tmp_path / f"{prefix}_{name}")
        WRITERS[name](frames[-1], paths[-1], rng)
    expected = pd.concat(frames, axis=1).join(labels).rename(str).sort_index().sort_index(axis=1)
    for file_order, view_order in (([0, 1, 2], [0, 1, 2]), (rng.permutation(3), rng.permutation(3))):
        data = load_views([paths[index] for index in file_order], views=view_order, labels=tmp_path / "labels.csv")
        assert [names[0][0] for names in data.feature_names] == ["abc"[file_order[index]] for index in view_order]
        assert_frame_equal(
            convert_to_frame(data), expected, check_dtype=False, check_index_type=False, check_names=False
        )


@pytest.mark.parametrize("seed", range(4))
def test_array_files_with_ids(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values, ids = rng.normal(size=(SAMPLE_COUNT, 5)), np.array([f"s{index}" for index in range(SAMPLE_COUNT)])
    for name, sign in (("a", 1), ("b", -1)):
        rows = rng.permutation(SAMPLE_COUNT)
        np.savez(tmp_path / name, X=sign * values[rows], ids=ids[rows])
    data = load_views(tmp_path / "a.npz", tmp_path / "b.npz")
    rows = [int(name[1:]) for name in data.ids]
    assert np.array_equal(data.views, [values[rows], -values[rows]])
