"""Tables with one row for each pair of sample and feature."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from divide_fast.io import load_views

WIDE = pd.DataFrame(np.arange(24).reshape(6, 4) + 0.5, [f"{index:03}" for index in range(6)], list("abcd"))
LONG = WIDE.rename_axis("sample").reset_index().melt("sample", var_name="feature")


def test_standard_names_need_no_option(write_file):
    table = LONG.assign(view=np.repeat(["rna", "rna", "rna", "adt"], 6), group=list("xxxyyy") * 4).drop([7, 23])
    data = load_views(write_file(table.to_csv(index=False)), batch="group")
    assert (data.view_names, data.feature_names) == (["rna", "adt"], [list("abc"), ["d"]])
    assert (data.ids.tolist(), data.batch.tolist()) == (WIDE.index.tolist(), list("xxxyyy"))
    assert data.mask[:, 1].tolist() == [True] * 5 + [False]
    assert_array_equal(np.hstack(data.views), WIDE.mask(WIDE.isin([5.5, 23.5])))


@pytest.mark.parametrize("pivot", ["who,what,level", ["who", "what", "level"], {"view0": ("who", "what", "level")}])
def test_pivot_option_beside_a_wide_table(pivot):
    data = load_views(LONG.set_axis(["who", "what", "level"], axis=1), WIDE[::-1].rename_axis("id"), pivot=pivot)
    assert_array_equal(data.views, [WIDE, WIDE])


def test_repeated_pair_is_an_error():
    with pytest.raises(ValueError, match="sample '002' has more than one value of 'a'"):
        load_views(pd.concat([LONG, LONG[2:3]], ignore_index=True))


def test_unique_ids_beside_repeating_keys_are_not_a_long_table():
    table = LONG.set_axis(["donor", "assay", "level"], axis=1).assign(sample_id=[f"s{index}" for index in range(24)])
    assert load_views(table.drop(columns="donor")).n_samples == 24
