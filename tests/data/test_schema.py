"""Matching new data to the fitted columns."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from divide_fast import DIVIDE, MultiViewData
from tests.helpers.estimator_cases import make_estimator, make_multiview_blobs

FRAMES = [pd.DataFrame(view).add_prefix(prefix) for view, prefix in zip(make_multiview_blobs()[0], "ab", strict=True)]


@pytest.fixture(scope="module")
def model():
    return make_estimator(DIVIDE, max_steps=0).fit(FRAMES)


def test_absent_columns_are_missing_values_and_are_counted(model):
    expected = model.transform([FRAMES[0].assign(a1=np.nan, a3=np.nan), FRAMES[1]])
    narrow = FRAMES[0].drop(columns=["a1", "a3"])
    names = [list(narrow), list(FRAMES[1])]
    stored_sparse = MultiViewData(
        [sp.csr_array(narrow), FRAMES[1].to_numpy()], np.ones((120, 2), bool), ["a", "b"], names
    )
    for Xs in ([narrow, FRAMES[1]], pd.concat([FRAMES[1], narrow], axis=1), stored_sparse):
        with pytest.warns(UserWarning, match=r"lacks 2 of its 8 fitted columns \('a1', 'a3'\)"):
            np.testing.assert_allclose(model.transform(Xs), expected, atol=1e-5)


def test_fewer_than_half_of_the_columns_are_refused(model):
    with pytest.raises(ValueError, match=r"lacks 5 of its 8 fitted columns.*at least half"):
        model.predict([FRAMES[0].iloc[:, :3], FRAMES[1]])
    for Xs in (FRAMES[0].add_prefix("x"), [frame.add_prefix("x") for frame in FRAMES]):
        with pytest.raises(ValueError, match="lacks 8 of its 8"):
            model.predict(Xs)


def test_an_unknown_column_does_not_make_a_missing_row_observed(model):
    incomplete = FRAMES[0].copy()
    incomplete.iloc[:10] = np.nan
    expected = model.transform([incomplete, FRAMES[1]])
    np.testing.assert_array_equal(model.transform([incomplete.assign(extra=1.5), FRAMES[1]]), expected)


def test_an_absent_category_is_zero():
    frame = FRAMES[0].assign(**{"site=x": 1.0 * (np.arange(120) < 60), "site=y": 1.0 * (np.arange(120) >= 60)})
    fitted = make_estimator(DIVIDE, max_steps=0).fit(frame)
    np.testing.assert_array_equal(fitted.transform(frame[:60].drop(columns="site=y")), fitted.transform(frame[:60]))
