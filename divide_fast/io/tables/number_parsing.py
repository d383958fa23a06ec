"""Vectorized conversion of cells between text and numbers, and the Arrow string operations behind it."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from divide_fast.data import Array
from divide_fast.io.inference.patterns import MISSING_NUMBER_WORDS, WHITESPACE, clean_text
from divide_fast.io.options import SourceContext

CELLS_PER_BATCH = 1 << 16
COMMON_NULL_VALUES = ["", "NA", "N/A", "#N/A", "n/a", "NaN", "nan", "null", "NULL", "?", "."]

_PLAIN_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_NUMBER_CHARACTERS = r"^[\p{Nd}\p{Zs}.,'\x{2019}()eE+\-\x{2212}\x{2013}\x{ff0b}-\x{ff0e}]+$"
_AMBIGUOUS_TEMPLATE = r"^\s*[+-]?[1-9]\d{0,2}%s\d{3}\s*$"
_FRACTION_TEMPLATE = r"^[\s(+\-\x{2212}$€£]*(\d[\d%s'\p{Zs}]*)?%s\d+([eE][+-]?\d+)?[\s)%%€-]*$"


def parse_numbers(cells: pa.ChunkedArray, decimal: str, na_values: Sequence[str] = ()) -> tuple[Array, Array]:
    """Return the number in each cell or NaN, and whether the cell holds text."""
    numbers, is_text = np.empty(len(cells)), np.empty(len(cells), dtype=bool)
    for start in range(0, len(cells), CELLS_PER_BATCH):
        batch = slice(start, start + CELLS_PER_BATCH)
        numbers[batch], is_text[batch] = _parse_batch(cells[batch].combine_chunks(), decimal, na_values)
    return numbers, is_text


def _parse_batch(cells: pa.Array, decimal: str, na_values: Sequence[str]) -> tuple[Array | float, Array | bool]:
    if not na_values and _are_alphanumeric_codes(cells):
        return np.nan, True
    if decimal == "point" or not contains_character(cells, "."):
        with suppress(pa.ArrowInvalid):
            return _cast_plain_numbers(cells if decimal == "point" else pc.replace_substring(cells, ",", ".")), False
    encoded = cells.dictionary_encode()
    words, codes = pc.utf8_trim(encoded.dictionary, WHITESPACE), encoded.indices.to_numpy()
    numbers = np.full(len(words), np.nan)
    is_candidate = match_regex(words, f"{_NUMBER_CHARACTERS}|{_PLAIN_NUMBER}")
    normalized = _normalize_numbers(words.filter(is_candidate), decimal)
    numbers[is_candidate] = _cast_to_float(pc.if_else(match_regex(normalized, _PLAIN_NUMBER), normalized, None))
    return numbers[codes], (np.isnan(numbers) & ~match_words(words, [*MISSING_NUMBER_WORDS, *na_values]))[codes]


def _are_alphanumeric_codes(cells: pa.Array) -> bool:
    """Return whether every cell starts with a letter and ends with a digit, as most IDs do."""
    characters, offsets = get_bytes(cells)
    if not np.diff(offsets).all():
        return False
    first, last = characters[offsets[:-1]] | 32, characters[offsets[1:] - 1]
    return bool(((first >= ord("a")) & (first <= ord("z")) & (last >= ord("0")) & (last <= ord("9"))).all())


def _cast_plain_numbers(cells: pa.Array) -> Array:
    """Cast plain numbers and common nulls, or raise ArrowInvalid. A failing cast is slow, so a sample goes first."""
    for subset in (cells.take(np.arange(0, len(cells), 127)), cells):
        trimmed = pc.ascii_trim_whitespace(subset) if contains_character(subset, " ") else subset
        numbers = _cast_to_float(pc.if_else(pc.is_in(trimmed, pa.array(COMMON_NULL_VALUES)), None, trimmed))
    return numbers


def _normalize_numbers(cells: pa.Array, decimal: str) -> pa.Array:
    """Rewrite signs, digit groups and decimal commas in the form that Arrow parses."""
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        cells = pc.replace_substring_regex(pc.utf8_normalize(cells, "NFKC"), "[\u2212\u2013]", "-")
    if any(contains_character(cells, sign) for sign in "(-"):
        cells = pc.replace_substring_regex(cells, r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2")
    # The file's convention is applied first. The other applies only to cells that are unambiguous.
    conventions = [(",", r"\."), (r"\.", ",")]
    for order, (thousands, point) in enumerate(conventions if decimal == "point" else conventions[::-1]):
        separator = f"[{thousands} '\u2019]"
        ending = rf"({point}\d*)?" if order == 0 else rf"({point}\d*|{separator}\d{{3}})"
        is_grouped = match_regex(cells, rf"^[+-]?[1-9]\d{{0,2}}({separator}\d{{3}})+{ending}$")
        if is_grouped.any():
            cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, separator, ""), cells)
    return pc.replace_substring(cells, ",", ".")


def infer_decimal_separator(cells: pa.ChunkedArray, context: SourceContext, delimiter: str) -> str:
    """Return "point" or "comma": how to read 1,234 and 1.234, given the numbers that have only one reading."""

    def find_example(separator: str, ambiguous: bool) -> str | None:
        for chunk in (chunk for chunk in chunks if contains_character(chunk, separator)):
            matches = match_regex(chunk, _AMBIGUOUS_TEMPLATE % re.escape(separator))
            if not ambiguous:
                fraction = _FRACTION_TEMPLATE % (",.".replace(separator, ""), re.escape(separator))
                matches = ~matches & match_regex(chunk, fraction)
            if matches.any():
                return str(chunk[matches.argmax()].as_py())
        return None

    if option := context.get_option("decimal"):
        return option
    chunks = cells.chunks
    if len(chunks) > len(cells) // 1024:
        chunks = [cells.slice(start, 1 << 20).combine_chunks() for start in range(0, len(cells), 1 << 20)]
    comma, ambiguous_comma = find_example(",", ambiguous=False), find_example(",", ambiguous=True)
    if not comma and not ambiguous_comma:
        return "point"
    point = find_example(".", ambiguous=False)
    if bool(comma) != bool(point):
        return "comma" if comma else "point"
    ambiguous_point = find_example(".", ambiguous=True)
    if not (example := ambiguous_comma or ambiguous_point):
        return "point"
    use_point, use_comma = context.format_option("decimal", "point"), context.format_option("decimal", "comma")
    if delimiter == ";" and not point and not ambiguous_point:
        context.add_note(f"read the comma in {example!r} as a decimal separator; otherwise use {use_point}")
        return "comma"
    conflict = f", and the file has both {comma!r} and {point!r}" if comma else ""
    raise context.make_error(f"the separator in {example!r} is ambiguous{conflict}. Use {use_comma} or {use_point}.")


def _cast_to_float(cells: pa.Array) -> Array:
    return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)


def convert_to_text(values: Any) -> pa.Array:
    """Convert an Arrow or NumPy column to trimmed strings. Integral floats lose their decimal point."""
    cells = values if isinstance(values, pa.ChunkedArray) else pa.array(values, from_pandas=True)
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if pa.types.is_floating(cells.type):
        with suppress(pa.ArrowInvalid):
            cells = cells.cast(pa.int64())
    text = cells.cast(pa.string()).fill_null("")
    characters = get_bytes(text)[0]
    if characters.max(initial=0) > 127:
        return pa.array([clean_text(cell) for cell in text.to_pylist()], pa.string())
    return pc.utf8_trim(text, WHITESPACE) if characters.min(initial=127) <= ord(" ") else text


def concatenate_strings(columns: Iterable[pa.ChunkedArray]) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks], pa.string())


def match_regex(cells: pa.Array, pattern: str) -> Array:
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def match_words(cells: pa.Array, words: Sequence[str]) -> Array:
    """Return which cells equal one of `words`, ignoring ASCII case."""
    return pc.is_in(pc.ascii_lower(cells), pc.ascii_lower(pa.array(words, pa.string()))).to_numpy(zero_copy_only=False)


def may_have_duplicates(cells: pa.Array) -> bool:
    """Return False if the cells' hashes differ. Sorting them is several times faster than a hash table of strings."""
    if not 0 < (word_count := -(-np.diff(get_bytes(cells)[1]).max(initial=0) // 8)) <= 8:
        return True
    words = get_bytes(pc.ascii_rpad(cells, 8 * word_count))[0].view(np.uint64).reshape(-1, word_count)
    return not np.diff(np.sort(words @ (np.random.PCG64(0).random_raw(word_count) | 1))).all()


def contains_character(cells: pa.Array, character: str) -> bool:
    return bool((get_bytes(cells)[0] == ord(character)).any())


def get_bytes(cells: pa.Array) -> tuple[Array, Array]:
    """Return the concatenated bytes of the cells, and the offsets of the cells in them."""
    _, offset_buffer, data = cells.buffers()
    if not len(cells) or data is None:
        return np.empty(0, np.uint8), np.zeros(len(cells) + 1, np.int32)
    offsets = np.frombuffer(offset_buffer, np.int32)[cells.offset : cells.offset + len(cells) + 1]
    return np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]
