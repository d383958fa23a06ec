"""One-hot encoding of text columns."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from divide_fast.data import Array
from divide_fast.io.inference.patterns import MISSING_WORDS, normalize_name
from divide_fast.io.tables.number_parsing import match_words

_GENOTYPE = re.compile(r"(?:([a-z])/?\1)+", re.IGNORECASE)
_ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u2013\u2014", "''--")


def normalize_category(word: str) -> str:
    """Return a key that is equal for Male and MALE, and for 5 and 5.0, but not for genotypes such as Aa and AA."""
    word = (word.rstrip(".") or word).translate(_ASCII_PUNCTUATION)
    return word if _GENOTYPE.fullmatch(word) else normalize_name(re.sub(r"^(-?\d+)\.0+$", r"\1", word))


def encode_categories(cells: pa.Array, na_values: Sequence[str], fitted: Sequence[str] = ()) -> tuple[Array, list[str]]:
    """Return each cell's category code, or -1 if it is missing, and the categories in their most common spelling."""
    encoded = cells.dictionary_encode()
    words, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    missing_words = {*MISSING_WORDS, *na_values} - set(map(str.lower, fitted))
    is_missing = match_words(encoded.dictionary, list(missing_words))
    counts, spellings = np.bincount(codes), dict[str, str]()
    for index in sorted(np.flatnonzero(~is_missing), key=lambda index: (-counts[index], words[index])):
        spellings.setdefault(normalize_category(words[index]), words[index])
    keys = sorted(spellings, key=spellings.__getitem__)
    new_codes = pd.Index(keys, dtype=object).get_indexer([normalize_category(word) for word in words])
    return np.where(is_missing, -1, new_codes)[codes], [spellings[key] for key in keys]


def encode_one_hot(codes: Array, categories: list[str], requested: list[str]) -> Array:
    """Return one indicator column per requested category, with a row of NaN where the code is -1."""
    code_by_key = {normalize_category(category): code for code, category in enumerate(categories)}
    requested_codes = np.array([code_by_key.get(normalize_category(category), -2) for category in requested])
    return np.where(codes == -1, np.nan, codes == requested_codes[:, None]).T


def encode_booleans(codes: Array, categories: list[str]) -> Array | None:
    """Return a column of 1 and 0 if the categories are true and false, and otherwise None."""
    words = [category.lower() for category in categories]
    if not set(words) <= {"true", "false"}:
        return None
    return np.array([*(word == "true" for word in words), np.nan])[codes, None]
