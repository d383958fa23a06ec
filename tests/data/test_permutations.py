"""Permuting rows, columns or views permutes the result, for every entry point and table type."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from divide_fast import DIVIDE
from divide_fast.data.tables import to_pandas
from tests.helpers.estimator_cases import compute_accuracy, make_estimator, make_multiview_blobs

# Each converts a pandas DataFrame indexed by "id". All but the first move the IDs into a column.
CONVERTERS = {
    "index": lambda frame: frame,
    "reset_index": lambda frame: frame.reset_index(),
    "arrow": lambda frame: pa.Table.from_pandas(frame.reset_index(), preserve_index=False),
    "polars": lambda frame: pl.from_pandas(frame.reset_index()),
}
parametrize_converters = pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
VIEWS, LABELS_TRUE = make_multiview_blobs(60, widths=(5, 5, 3), distance=4)
IDS = pd.Index(np.random.default_rng(0).choice(1000, 60, replace=False), name="id")
FRAMES = [pd.DataFrame(view, IDS).add_prefix(prefix) for view, prefix in zip(VIEWS, "abc", strict=True)]


def shuffle(frame, rng):
    return frame.iloc[rng.permutation(len(frame)), rng.permutation(frame.shape[1])]


def index_by_id(table):
    frame = to_pandas(table)
    return frame.set_index("id") if "id" in frame else frame


@pytest.fixture(scope="module")
def model():
    return make_estimator(DIVIDE, max_steps=0).fit(FRAMES)


@parametrize_converters
def test_fit_pairs_rows_by_id(convert):
    rng = np.random.default_rng(1)
    fitted = make_estimator(DIVIDE, max_steps=0).fit([convert(shuffle(frame, rng).iloc[3:]) for frame in FRAMES])
    assert fitted.view_sizes_ == [5, 5, 3]
    assert compute_accuracy(pd.Series(LABELS_TRUE, IDS)[fitted.ids_].to_numpy(), fitted.labels_) == 1
    one_sample = [convert(frame.iloc[:1]) for frame in FRAMES]
    assert fitted.predict(one_sample) == fitted.labels_[fitted.ids_ == IDS[0]]


@parametrize_converters
@pytest.mark.parametrize("seed", range(3))
def test_new_data_may_come_in_any_order(model, convert, seed):
    rng = np.random.default_rng(seed)
    frames = [shuffle(FRAMES[index], rng) for index in rng.permutation(3)]
    rows = IDS.get_indexer(frames[0].index)
    single_table = shuffle(pd.concat(frames, axis=1), rng).loc[frames[0].index]
    for Xs in ([*map(convert, frames)], convert(single_table)):
        np.testing.assert_allclose(model.transform(Xs), model.embedding_[rows], atol=1e-4)
        np.testing.assert_array_equal(model.predict(Xs), model.labels_[rows])
        np.testing.assert_allclose(model.predict_proba(Xs), model.predict_proba(FRAMES)[rows], atol=1e-3)


@parametrize_converters
@pytest.mark.parametrize("seed", range(3))
def test_imputed_values_stay_with_their_rows_and_columns(model, convert, seed):
    rng = np.random.default_rng(seed)
    incomplete = [frame.mask(rng.random(frame.shape) < 0.1).drop(IDS[index::9]) for index, frame in enumerate(FRAMES)]
    expected = pd.concat(model.impute(incomplete), axis=1)
    frames = [shuffle(incomplete[index], rng) for index in rng.permutation(3)]
    tables = [*map(convert, frames)]
    for Xs in (tables, convert(shuffle(pd.concat(frames, axis=1), rng))):
        results = model.impute(Xs)
        assert {type(result) for result in results} == {type(tables[0])}
        actual = pd.concat(map(index_by_id, results), axis=1)
        pd.testing.assert_frame_equal(actual, expected, check_like=True, atol=1e-2, check_names=False)
    for result, table in zip(model.impute(tables), tables, strict=True):
        assert list(to_pandas(result).columns) == list(to_pandas(table).columns)


def test_a_table_split_by_view_sizes_is_imputed_by_name():
    table = pd.concat(FRAMES, axis=1)
    fitted = make_estimator(DIVIDE, max_steps=0, view_sizes=(5, 5, 3)).fit(table)
    pd.testing.assert_frame_equal(pd.concat(fitted.impute(table.iloc[:, ::-1]), axis=1), table, check_like=True)


def test_a_mask_is_matched_by_its_index(model):
    mask = pd.DataFrame(np.arange(60)[:, None] % 4 != np.arange(3), IDS)
    np.testing.assert_array_equal(
        model.transform(FRAMES, mask=mask.iloc[::-1]), model.transform(FRAMES, mask=mask.to_numpy())
    )
