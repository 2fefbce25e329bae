"""Parsing single cells as numbers, string levels or missing-value markers."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from string import ascii_lowercase
from typing import Any

import numpy as np
import pandas as pd

MISSING_MARKERS = frozenset(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", ".", "-", "\\n"]
    + [f".{letter}" for letter in ascii_lowercase]  # extended missing values of Stata and SAS
)
BOOLEAN_CODES = {
    **dict.fromkeys(["1", "yes", "y", "true", "t"], "1"),
    **dict.fromkeys(["0", "no", "n", "false", "f"], "0"),
}
BLANK_LEVEL = "(blank)"  # the level of empty cells, in columns where they are valid responses
MERGED_CELL_PREFIX = (
    "\x1c"  # prefix of a cell inside a merged spreadsheet range; it counts as whitespace
)
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?", re.ASCII)
_GROUPED_DIGITS_PATTERN = re.compile(r"[1-9]\d{0,2}([ '’]\d{3})+", re.ASCII)  # 1 500
_AMBIGUOUS_NUMBER_PATTERN = re.compile(
    r"(?!(\d+\.){3})[+-]?\d[\d ]*([.,]\d+)+ ?%?|\d+ ?%", re.ASCII
)
# Some spreadsheets write 1.0 as 1,0. 1,000 and 1.000 could be either 1 or 1000.
_DECIMAL_COMMA_PATTERN = re.compile(r"[+-]?(\d+,(\d{1,2}|\d{4,})|0,\d+|\d{4,},\d+)", re.ASCII)


def normalize_text(text: str) -> str:
    """Return ``text`` case-folded and with whitespace collapsed, for comparison."""
    return " ".join(text.split()).casefold()


def format_cell(cell: Any) -> str:
    """Return ``cell`` as text: 3.0 is "3", a midnight timestamp is its date, and null is ""."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, float | np.floating) and cell == cell:
        return f"{cell:.17g}" if cell.is_integer() else f"{cell:.15g}"
    if pd.isna(cell) is True:
        return ""
    return str(cell).removesuffix(" 00:00:00")


def parse_cell(cell: Any) -> float | str:
    """Parse ``cell`` as a number, as NaN if it is missing, or otherwise as a string."""
    if isinstance(cell, bool | int | float | np.number | np.bool_):
        return float(cell)
    text = format_cell(cell)
    is_non_numeric = len(text) > 40 or (text[:1].isalpha() and text[-1].isdigit())
    return text if is_non_numeric else _parse_short_text(text)


@lru_cache(4096)
def _parse_short_text(text: str) -> float | str:
    text = " ".join(text.split())
    normalized = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
    if normalized in MISSING_MARKERS:
        return np.nan
    if _NUMBER_PATTERN.fullmatch(normalized) or _DECIMAL_COMMA_PATTERN.fullmatch(normalized):
        return float(normalized.replace(",", "."))
    if _GROUPED_DIGITS_PATTERN.fullmatch(normalized):
        return float(re.sub("[ '’]", "", normalized))
    return text


def to_marker(cell: Any) -> str:
    """Return the form of ``cell`` that is compared with markers, such as those of ``missing=``."""
    value = parse_cell(cell)
    is_missing = value != value
    return normalize_text(format_cell(cell if is_missing else value))


def is_boolean_vocabulary(words: Iterable[str]) -> bool:
    """Return whether all of ``words`` are Boolean literals, such as "yes" or "false"."""
    normalized = set(map(normalize_text, words))
    # T, F and N together may mean true, false and not given.
    return normalized <= set(BOOLEAN_CODES) and not (
        {"f", "n"} <= normalized or {"t", "y"} <= normalized
    )


def is_number(word: str) -> bool:
    """Return whether ``word`` parses as a number other than NaN."""
    value = parse_cell(word)
    return isinstance(value, float) and value == value


def is_number_like(word: str) -> bool:
    """Return whether ``word`` is a number, or an ambiguous one such as 1,500 or 12%.

    A dotted string such as 10.0.0.1 is neither.
    """
    return is_number(word) or bool(_AMBIGUOUS_NUMBER_PATTERN.fullmatch(word))


def is_blank(cell: Any) -> bool:
    """Return whether ``cell`` is a string that is empty or all whitespace."""
    return isinstance(cell, str) and not cell.strip()


def count_nonblank_cells(cells: Iterable[Any]) -> int:
    """Return the number of ``cells`` that are not blank."""
    return sum(not is_blank(cell) for cell in cells)


def is_value(cell: Any) -> bool:
    """Return whether ``cell`` is numeric, Boolean or missing, and therefore not a column name."""
    value = parse_cell(cell)
    return isinstance(value, float) or (len(value) > 1 and normalize_text(value) in BOOLEAN_CODES)
