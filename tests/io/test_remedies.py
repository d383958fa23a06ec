"""Following the options that an error suggests gives the right result."""

import re
import shlex

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from divide_fast.io import load_views

NAN = np.nan
LONG_ROWS = "".join(f"{sample},{gene},{2 * i + j}\n" for i, sample in enumerate("xyz") for j, gene in enumerate("gh"))
CODES = "id,site,age\n" + "".join(f"s{index},{7 if index else '4B'},{index}.5\n" for index in range(3))
PIVOTED = [[0, 1], [2, 3], [4, 5]]

# Each case has its files, and the expected values for every option that its error suggests, in the message's order.
CASES = {
    "orientation": (["id,S1,S2\nalpha,1,2\nbeta,3,4\n"], [[[1, 2], [3, 4]], [[1, 3], [2, 4]]]),
    "two header rows": (["a,b\nkg,cm\n1,2\n3,4\n5,6\n"], [[[1, 2], [3, 4], [5, 6]]]),
    "two rows of names": (["k,a,b,c,d\nm,e,f,g,h\ns1,1,2,3,4\ns2,5,6,7,8\n"], [[[1, 2, 3, 4], [5, 6, 7, 8]]]),
    "numeric header": (["tube,7,9\ns1,1,2\ns2,3,4\n"], [[[1, 2], [3, 4]], [[7, 9], [1, 2], [3, 4]]]),
    "decimal": (["id\ta\nx\t1,234\ny\t5,678\n"], [[[1.234], [5.678]], [[1234], [5678]]]),
    "words in several columns": (
        ["id,a,b,c\nx,1.5,2.5,1\ny,BLQ,n.q.,2\n"],
        [[[1.5, 2.5, 1], [NAN, NAN, 2]], [[1], [2]]],
    ),
    "comma in a column name": (['id,"a, mg",b\nx,1.5,2\ny,BLQ,3\n'], [[[1.5, 2], [NAN, 3]], [[2], [3]]]),
    "codes": (
        [CODES],
        [[[NAN, 0.5], [7, 1.5], [7, 2.5]], [[1, 0, 0.5], [0, 1, 1.5], [0, 1, 2.5]], [[0.5], [1.5], [2.5]]],
    ),
    "infinity": (["id,a,b\nx,-Inf,1\ny,2.5,2\n"], [[[NAN, 1], [2.5, 2]], [[1], [2]]]),
    "long table": (["patient,analyte,conc\n" + LONG_ROWS], [PIVOTED]),
    "long table with one known name": (["who,gene,level\n" + LONG_ROWS], [PIVOTED]),
    "similar IDs": (["id,a\n1,1\n01,2\n", "id,b\n1,3\n001,4\n"], [[[1, 3], [2, NAN], [NAN, 4]]]),
    "IDs in one file": (["id,a\nx,1\ny,2\n", "b\n3.5\n4.5\n"], [[[1, 3.5], [2, 4.5]]]),
    "unrelated IDs": (["id,a\nx,1\ny,2\n", "id,b\nu,3\nv,4\n"], [[[1, 3], [2, 4]]]),
    "duplicate IDs": (["id,a\nx,1\nx,2\n"], [[[1], [2]]]),
    "names that are IDs": (["tube,a\nx1,1\nx2,2\nx3,3\n", "b\n3.5\n4.5\n5.5\n"], [[[1, 3.5], [2, 4.5], [3, 5.5]]]),
}


@pytest.mark.parametrize("case", CASES)
def test_suggested_options(write_file, case):
    texts, expected_results = CASES[case]
    paths = [write_file(text, f"file {index}.csv") for index, text in enumerate(texts)]
    with pytest.raises(ValueError, match=r"file \d\.csv") as raised:
        load_views(*paths)
    flags = [shlex.split(flag) for flag in re.findall(r"""['"] \((--.*?)\)""", str(raised.value))]
    flags = [(flag, value) for flag, value in flags if not value.endswith("COLUMN")]
    for (flag, value), expected in zip(flags, expected_results, strict=True):
        data = load_views(*paths, **{flag[2:].replace("-", "_"): [value]})
        assert_array_equal(np.hstack(data.views), expected)


@pytest.mark.parametrize(
    ("first_ids", "second_ids", "message"),
    [
        (["X7B", "K4"], ["7B", "K4"], "'X7B' where another file has '7B'"),
        (["A.1", "A.2"], ["A-1", "A-2"], "differ only in case, punctuation"),
        (["TCGA-AA-01-01A", "TCGA-AA-02-01A"], ["TCGA-AA-02", "TCGA-AA-01"], "'TCGA-AA-01' is a prefix of"),
    ],
)
def test_respelled_ids_never_suggest_matching_by_position(write_file, first_ids, second_ids, message):
    paths = [write_file(f"id,v\n{ids[0]},1\n{ids[1]},2\n", f"{ids[0]}.csv") for ids in (first_ids, second_ids)]
    with pytest.raises(ValueError, match=message) as raised:
        load_views(*paths)
    assert "none" not in str(raised.value)
