"""Several tables: matching samples, keeping labels apart, and reading new files for a model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from divide_fast.io import load_views

N = 24
RNG = np.random.default_rng(1)
IDS = [f"{i:04}" for i in range(N)]
A = pd.DataFrame(RNG.normal(size=(N, 3)).round(4), pd.Index(IDS, name="id"), ["p", "q", "r"])
B = pd.DataFrame(RNG.normal(size=(N, 2)).round(4), pd.Index(IDS, name="id"), ["u", "v"])
CLASSES = pd.Series(["cat", "dog", "eel"] * 8, A.index)
SUBSET = RNG.permutation(N)[:18]


@pytest.fixture
def save_frame(tmp_path):
    def save_frame(frame, name, **options):
        path = tmp_path / name
        writer = {".xlsx": frame.to_excel, ".csv": frame.to_csv}[path.suffix]
        writer(path, **options)
        return path

    return save_frame


def assert_matched(data):
    is_observed = np.isin(np.arange(N), SUBSET)
    assert_array_equal(data.mask, np.column_stack([np.ones(N, bool), is_observed]))
    assert_array_equal(data.views[0], A)
    assert_array_equal(data.views[1], np.where(is_observed[:, None], B, np.nan))


@pytest.mark.parametrize(
    "transform",
    [
        lambda b: b,
        lambda b: b.rename_axis("Patient No."),
        lambda b: b.rename_axis("whatever"),
        lambda b: b.rename_axis(None),
        lambda b: b.T,
        lambda b: b.T.rename_axis("id"),
        lambda b: b.reset_index(),
    ],
)
@pytest.mark.parametrize("name", ["b.csv", "b.xlsx"])
def test_samples_are_matched_by_id(save_frame, transform, name):
    data = load_views(save_frame(A, "a.csv"), save_frame(transform(B.iloc[SUBSET]), name))
    assert_matched(data)
    assert data.ids.tolist() == IDS
    assert data.feature_names == [["p", "q", "r"], ["u", "v"]]


@pytest.mark.parametrize("name", ["id", "tag", None])
@pytest.mark.parametrize("start", [0, 12345678901])
def test_numeric_ids(save_frame, name, start):
    index = pd.Index(np.arange(N) + start, name=name)
    assert_matched(
        load_views(save_frame(A.set_axis(index), "a.csv"), save_frame(B.set_axis(index).iloc[SUBSET], "b.xlsx"))
    )


def test_order_is_first_appearance(save_frame):
    data = load_views(save_frame(A.iloc[[3, 1]], "a.csv"), save_frame(B.iloc[[0, 1, 2]], "b.csv"))
    assert data.ids.tolist() == ["0003", "0001", "0000", "0002"]


def test_sheets_are_views(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        A.to_excel(book, sheet_name="rna")
        B.iloc[SUBSET].to_excel(book, sheet_name="protein")
    assert_matched(load_views(tmp_path / "book.xlsx"))
    assert load_views(tmp_path / "book.xlsx", views="protein").view_names == ["protein"]
    assert load_views(tmp_path / "book.xlsx", views=[1, 0]).view_names == ["protein", "rna"]


def test_two_omics_tables_with_the_same_genes(save_frame):
    genes = A.set_axis([f"T{i}" for i in range(N)]).rename_axis(None).T
    data = load_views(save_frame(genes.rename_axis("Gene"), "a.csv"), save_frame(genes.iloc[:, SUBSET], "b.csv"))
    assert data.mask.sum(axis=0).tolist() == [N, 18]
    named = genes.set_axis([f"{chr(65 + i)}x" for i in range(N)], axis=1)
    with pytest.raises(ValueError, match="--samples-in"):
        load_views(save_frame(named, "a.csv"), save_frame(named, "b.csv"))


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (A.rename(lambda i: f"z{i}"), {}, "no ID matches.*--id-column"),
        (B.rename(int), {}, "no ID matches"),
        (B.rename(lambda i: i if i < "0010" else i.lstrip("0")), {}, "'0010' where another file has '10'"),
        (B, {"index": False}, "has no IDs.*--id-column none"),
    ],
)
def test_ids_that_do_not_match(save_frame, b, options, message):
    with pytest.raises(ValueError, match=rf"[ab]\.csv.*{message}"):
        load_views(save_frame(A, "a.csv"), save_frame(b, "b.csv", **options))


def test_unrecognized_id_column_is_not_matched_by_position(save_frame):
    first, second = (pd.Index(np.arange(N) * 7 + start, name="tag") for start in (0, 140))
    data = load_views(save_frame(A.set_axis(first), "a.csv"), save_frame(B.set_axis(second), "b.csv"))
    assert data.mask.all(axis=1).sum() == 4
    duplicated = pd.concat([A, A]).rename("x{}".format).rename_axis("tag")
    with pytest.raises(ValueError, match="duplicate IDs"):
        load_views(save_frame(duplicated, "a.csv"), save_frame(duplicated[::-1], "b.csv"))


def test_by_position(save_frame):
    with_missing = B.where(pd.Series(np.isin(np.arange(N), SUBSET), B.index), axis=0)
    data = load_views(save_frame(A, "a.csv", index=False), save_frame(with_missing, "b.csv", index=False))
    assert_matched(data)
    assert data.ids is None
    assert_matched(load_views(save_frame(A, "a.csv"), save_frame(with_missing, "b.csv", index=False), id_column="none"))
    spaced = pd.concat([B[:5], B[:1] * np.nan, B[5:]])
    assert_array_equal(
        load_views(save_frame(A, "a.csv", index=False), save_frame(spaced, "b.csv", index=False)).views[1], B
    )


def test_frames_saved_with_default_names(save_frame):
    a, b = pd.DataFrame(A.to_numpy()), pd.DataFrame(RNG.integers(0, 9, (N, 2)))
    data = load_views(save_frame(a, "a.csv"), save_frame(b, "b.csv"))
    assert_array_equal(np.hstack(data.views), np.hstack([a, b]))


@pytest.mark.parametrize("row_numbers", [False, True])
def test_without_ids_counts_must_agree(save_frame, row_numbers):
    a, b = A.reset_index(drop=True), B.iloc[SUBSET].reset_index(drop=True)
    with pytest.raises(ValueError, match=r"a\.csv has 24.*b\.csv has 18"):
        load_views(save_frame(a, "a.csv", index=row_numbers), save_frame(b, "b.csv", index=row_numbers))


@pytest.mark.parametrize(("column", "labels"), [("Label", None), ("class", None), ("kind", "KIND")])
def test_label_column_is_not_a_feature(save_frame, column, labels):
    data = load_views(
        save_frame(A.assign(**{column: CLASSES}), "a.csv"), save_frame(B.iloc[SUBSET], "b.csv"), labels=labels
    )
    assert_matched(data)
    assert data.labels.tolist() == CLASSES.tolist()


def test_labels_in_every_file_are_merged(save_frame):
    a, b = A.assign(kind=CLASSES)[:20], B.assign(kind=CLASSES)[4:]
    data = load_views(save_frame(a, "a.csv"), save_frame(b, "b.csv"))
    assert data.labels.tolist() == CLASSES.tolist()
    assert data.feature_names == [["p", "q", "r"], ["u", "v"]]
    assert load_views(save_frame(a, "a.csv"), save_frame(b, "b.csv"), labels="none").views[0].shape[1] == 6


def test_label_files(save_frame):
    a = save_frame(A, "a.csv")
    partial = save_frame(CLASSES.iloc[SUBSET].rename("kind"), "kinds.csv")
    expected = [CLASSES.iloc[i] if i in SUBSET else None for i in range(N)]
    for sources in ([a], [a, partial]):
        data = load_views(*sources, labels=partial)
        assert (data.labels.tolist(), data.view_names) == (expected, ["a"])
    two = save_frame(pd.DataFrame({"kind": CLASSES, "site": 1}), "two.csv")
    assert load_views(a, labels=f"{two}:kind").labels.tolist() == CLASSES.tolist()
    with pytest.raises(ValueError, match="FILE:COLUMN"):
        load_views(a, labels=two)
    for header in (True, False):
        without_ids = save_frame(CLASSES.rename("kind"), "without_ids.csv", index=False, header=header)
        assert load_views(a, labels=without_ids).labels.tolist() == CLASSES.tolist()
        assert load_views(save_frame(A, "c.csv", index=False), without_ids).labels.tolist() == CLASSES.tolist()
    with pytest.raises(ValueError, match="no IDs"):
        load_views(a, save_frame(B.iloc[SUBSET], "b.csv"), labels=without_ids)
    assert load_views(a, labels=CLASSES[::-1]).labels.tolist() == CLASSES.tolist()


@pytest.mark.parametrize("header", [True, False])
def test_classes_after_unnamed_columns(save_frame, header):
    frame = pd.concat([pd.DataFrame(A.to_numpy()), pd.DataFrame(np.arange(N) % 3)], axis=1)
    data = load_views(save_frame(frame, "a.csv", index=False, header=header))
    assert_array_equal(data.views[0], A)
    assert data.labels.tolist() == [0, 1, 2] * 8


def test_mask_table(save_frame):
    mask = pd.DataFrame({"b": np.isin(np.arange(N), SUBSET).astype(int), "a": 1}, A.index)
    assert_matched(load_views(save_frame(A, "a.csv"), save_frame(B, "b.csv"), mask=save_frame(mask[::-1], "mask.csv")))


FITTED_SCHEMA = {"clinic": ["age", "smoker", "stage=1", "stage=2b", "sex=f", "sex=m"], "rna": ["p", "q"]}


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("id,age,smoker,stage,sex\n007,50,TRUE,1,m\n", [50, 1, 1, 0, 0, 1]),
        ("tag,AGE,smoker,stage,sex,extra\n007,,false,2b,other,3\n", [np.nan, 0, 0, 1, 0, 0]),
        ("id,age,smoker,stage,sex\n007,50,1,,F\n", [50, 1, np.nan, np.nan, 1, 0]),
        ("id,age,smoker,stage,sex\n007,<50,0,1,[Unknown]\n", [50, 0, 1, 0, np.nan, np.nan]),
        ("id,007\nage,50\nsmoker,0\nstage,1\nsex,m\n", [50, 0, 1, 0, 0, 1]),
    ],
)
def test_one_new_sample_is_read_with_the_fitted_types(tmp_path, text, row):
    (tmp_path / "new.csv").write_text(text)
    data = load_views(tmp_path / "new.csv", known=FITTED_SCHEMA)
    assert data.feature_names == [FITTED_SCHEMA["clinic"]]
    assert data.ids.tolist() == ["007"]
    assert_array_equal(data.views[0], [row])


@pytest.mark.parametrize("last", ["s7", "s16390", "a_much_longer_identifier_20000"])
def test_distant_duplicate_ids(tmp_path, last):
    ids = [*(f"s{i}" for i in range(20_000)), "a_much_longer_identifier_20000", last]
    pd.DataFrame({"id": ids, "x": 0.5}).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(ValueError, match=f"duplicate IDs: '{last}'"):
        load_views(tmp_path / "t.csv")


@pytest.mark.parametrize("text", ["id,sex\n007,m\n008,f\n", "id,007,008\nsex,m,f\n"])
def test_absent_fitted_columns_are_allowed(write_file, text):
    data = load_views(write_file(text), known=FITTED_SCHEMA)
    assert (data.ids.tolist(), data.feature_names) == (["007", "008"], [["sex=f", "sex=m"]])
    assert data.views[0].tolist() == [[0, 1], [1, 0]]


def test_numeric_ids_in_a_middle_column(save_frame):
    tags = np.arange(N) * 37 + 5
    first, second = A.assign(tag=tags)[["p", "tag", "q", "r"]], B.assign(tag=tags).iloc[SUBSET]
    assert_matched(load_views(save_frame(first, "a.csv", index=False), save_frame(second, "b.csv", index=False)))


def test_batch_sources(save_frame):
    plates = pd.Series(np.arange(N) % 2 + 1, A.index, name="plate")
    first, second = save_frame(A.assign(plate=plates, label=CLASSES), "a.csv"), save_frame(B.iloc[SUBSET], "b.csv")
    for batch in ("PLATE", f"{first}:plate"):
        data = load_views(first, second, batch=batch)
        assert_matched(data)
        assert (data.batch.tolist(), data.labels.tolist()) == (plates.tolist(), CLASSES.tolist())
    expected = [plates.iloc[i] if i in SUBSET else None for i in range(N)]
    first, plate_file = save_frame(A, "a.csv"), save_frame(plates.iloc[SUBSET], "plates.csv")
    for sources, batch in (([first], plates.iloc[SUBSET]), ([first], plate_file), ([first, plate_file], plate_file)):
        data = load_views(*sources, batch=batch)
        assert (data.batch.tolist(), data.view_names, data.labels) == (expected, ["a"], None)
    assert load_views(first).batch is None


def test_conflicting_batch_columns_need_the_file(save_frame):
    paths = save_frame(A.assign(run=CLASSES), "a.csv"), save_frame(B.assign(run=[1, 2] * 12), "b.csv")
    with pytest.raises(ValueError, match=r"--batch 'FILE"):
        load_views(*paths, batch="run")
    data = load_views(*paths, batch=f"{paths[1]}:run")
    assert (data.batch.tolist(), data.feature_names) == ([1, 2] * 12, [["p", "q", "r"], ["u", "v"]])


def test_excluded_sheets_do_not_affect_the_others(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        A.to_excel(book, sheet_name="data")
        peaks = pd.DataFrame({"Name": A.columns, "Label": ["urea", "serine", "valine"], "RSD": 0.5})
        peaks.to_excel(book, sheet_name="peaks", index=False)
        B.assign(label=CLASSES)[::-1].to_excel(book, sheet_name="clinic")
    data = load_views(tmp_path / "book.xlsx", views="data")
    assert_array_equal(data.views[0], A)
    assert data.labels.tolist() == CLASSES.tolist()
    with pytest.raises(ValueError, match=r"describes the other's features.*--views"):
        load_views(tmp_path / "book.xlsx", views="data,peaks")


@pytest.mark.parametrize("prefix", ["", "é", "a-long-common-prefix-", 70 * "x"])
def test_one_duplicate_is_found_among_ids_of_any_length(write_file, prefix):
    text = "id,a\n" + "".join(f"{prefix}s{index},1.5\n" for index in range(300))
    assert load_views(write_file(text)).n_samples == 300
    with pytest.raises(ValueError, match="duplicate IDs"):
        load_views(write_file(f"{text}{prefix}s7,2.5\n"))
