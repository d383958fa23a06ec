"""ID columns, batch labels and missing rows."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from divide_fast.data.missing_rows import compute_observed_mask
from divide_fast.data.validation import validate_training_input


def validate(Xs, batch=None):
    return validate_training_input(Xs, None, batch, None)[0]


def make_frames(id_name, ids):
    """Two frames in opposite row orders, whose features are both the sample's number."""
    numbers = np.arange(len(ids)) + 0.5
    return pd.DataFrame({"x": numbers, id_name: ids}), pd.DataFrame({id_name: ids, "y": numbers}).iloc[::-1]


@pytest.mark.parametrize("id_name", ["id", "ID", "patient_id", "SampleID", "index", "mouse"])
@pytest.mark.parametrize("ids", [np.arange(12), np.arange(12) * 7 + 1000, [f"s{index}" for index in range(12)]])
@pytest.mark.parametrize("drop_index", [True, False])
def test_a_shared_id_column_pairs_the_rows(id_name, ids, drop_index):
    first, second = make_frames(id_name, ids)
    data = validate([first, second.reset_index(drop=True) if drop_index else second])
    assert (data.feature_names, data.ids.tolist()) == ([["x"], ["y"]], list(ids))
    np.testing.assert_array_equal(*data.views)


def test_the_row_numbers_of_reset_index_yield_to_the_id_column():
    first, second = make_frames("id", np.arange(12) + 100)
    data = validate([first.reset_index(), second.reset_index(drop=True).reset_index()])
    assert data.feature_names == [["x"], ["y"]]
    np.testing.assert_array_equal(*data.views)


def test_a_frame_without_ids_is_paired_by_position_only_if_the_others_agree():
    first, second = make_frames("id", np.arange(12) + 1)
    np.testing.assert_array_equal(*validate([first, first[["x"]]]).views)
    with pytest.raises(ValueError, match="view 2 has no index or ID column"):
        validate([first, second, first[["x"]]])


@pytest.mark.parametrize(("value", "message"), [(1.0, "has the ID 1.0 more than once"), (np.nan, "no value in its ID")])
def test_defective_ids_raise(value, message):
    with pytest.raises(ValueError, match=message):
        validate(list(make_frames("id", [value, *np.arange(1.0, 12)])))


def test_ranks_counts_and_codes_stay_features():
    rng = np.random.default_rng(0)
    frames = [
        pd.DataFrame(
            {
                "rank_a": rng.permutation(20),
                "rank_b": rng.permutation(20),
                "site_id": np.arange(20) % 3,
                "IDS": rng.choice(10**5, 20, replace=False),
            }
        )
        for _ in range(2)
    ]
    assert [view.shape[1] for view in validate(frames).views] == [4, 4]


def test_a_batch_series_is_matched_by_its_index():
    frame = pd.DataFrame({"x": [1.5, 2.5, 3.5]}, list("abc"))
    assert validate([frame], pd.Series([3, 1, 2], list("cab"))).batch.tolist() == [1, 2, 3]
    assert validate([frame], pd.Series([3, 1, 2])).batch.tolist() == [3, 1, 2]
    shuffled = pd.DataFrame({"id": [0, 1, 2], "x": 0.5, "batch": list("pqr")}, [2, 0, 1])
    assert validate([shuffled[["id", "x"]]], shuffled["batch"]).batch.tolist() == list("pqr")
    with pytest.raises(ValueError, match="batch has no entry for the ID 'b'"):
        validate([frame], pd.Series([3, 1, 2], list("caz")))


@pytest.mark.parametrize(
    "batch",
    [["a", "b"], ["a", None, "b"], ["a", np.nan, "b"], np.array([1, np.nan, 2]), ["a", "", "b"], "site"],
    ids=str,
)
def test_a_defective_batch_is_named(batch):
    with pytest.raises(ValueError, match=r"^batch (must have one label per sample|has 1 missing values.*row 1)"):
        validate([np.eye(3)], batch)


@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
def test_a_row_is_missing_only_if_every_value_is_nan(convert):
    view = convert([[np.nan, np.nan], [np.nan, 0], [0, 0], [1, np.nan]])
    assert compute_observed_mask(view).tolist() == [False, True, True, True]
