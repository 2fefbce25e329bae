"""A dictionary-encoded column: its distinct cells and an integer code for each row."""

import re
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from urnmix.data.cells import BLANK_LEVEL, format_cell, normalize_text, parse_cell, to_marker
from urnmix.data.schema import CellRules, get_column_markers

_DEFAULT_RULES = CellRules()
_MAX_SAMPLE_SIZE = 400


class Column:
    """One column with cached summary statistics, none of which depends on the row order.

    Attributes
    ----------
    codes : ndarray (rows,)
        Indices into ``cells``, and into every array that has one entry per distinct cell.
    cells : array
        The distinct cells, unparsed.
    """

    def __init__(self, name: str, codes: np.ndarray, cells: Any, rules: CellRules = _DEFAULT_RULES):
        self.name = name
        self.cells = cells
        self.rules = rules
        self.codes = codes.astype(np.min_scalar_type(len(cells)), copy=False)

    @classmethod
    def from_series(cls, series: pd.Series, rules: CellRules = _DEFAULT_RULES) -> Column:
        """Build a column by factorizing ``series``."""
        values = series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
        if values.dtype.kind in "mM":
            values = series.array
        try:
            codes, values = pd.factorize(values, use_na_sentinel=False)
        except TypeError, NotImplementedError, UnicodeError:  # cells that hold lists or records
            codes = np.arange(len(values))
        return cls(str(series.name), codes, values, rules)

    def take_rows(self, rows: np.ndarray) -> Column:
        """Return the column restricted to ``rows``, without the cells that no longer occur."""
        codes, retained_indices = pd.factorize(self.codes[rows])
        return Column(self.name, codes, self.cells[retained_indices], self.rules)

    def to_series(self) -> pd.Series:
        """Return the unparsed cell of every row."""
        return pd.Series(self.cells[self.codes], name=self.name, dtype=self.cells.dtype, copy=False)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of rows that hold each distinct cell."""
        return np.bincount(self.codes, minlength=len(self.cells))

    @cached_property
    def _parsed_cells(self) -> tuple[np.ndarray, list[str]]:
        """Each distinct cell's number or NaN, and its string or "" (no list entries if none)."""
        missing_markers = get_column_markers(self.rules.missing, self.name)
        valid_markers = get_column_markers(self.rules.not_missing, self.name)
        dtype_kind = self.cells.dtype.kind
        if not missing_markers and not valid_markers and dtype_kind in "biufO":
            with suppress(ValueError, TypeError, OverflowError):
                numbers = np.asarray(self.cells, float)
                joined_text = "".join(map(str, self.cells.tolist())) if dtype_kind == "O" else ""
                if joined_text.isascii() and "_" not in joined_text:  # float() parses 1_2 as 12
                    return numbers, []
        cells = self.cells.tolist()
        values = list(map(parse_cell, cells))
        has_strings = str in set(map(type, values))
        if missing_markers or valid_markers:
            for index, marker in enumerate(map(to_marker, cells)):
                if marker in valid_markers and values[index] != values[index]:
                    values[index] = format_cell(cells[index]) or (
                        BLANK_LEVEL if has_strings else 0.0
                    )
                elif marker in missing_markers and marker not in valid_markers:
                    values[index] = np.nan
        if str not in set(map(type, values)):
            return np.array(values, float), []
        numbers = np.array([np.nan if isinstance(value, str) else value for value in values])
        return numbers, [value if isinstance(value, str) else "" for value in values]

    @property
    def numbers(self) -> np.ndarray:
        """The number in each distinct cell, or NaN."""
        return self._parsed_cells[0]

    @property
    def has_words(self) -> bool:
        """Whether any cell is a string that is neither numeric nor missing."""
        return bool(self._parsed_cells[1])

    @cached_property
    def word_mask(self) -> np.ndarray:
        """The mask of the distinct cells that are neither numeric nor missing."""
        words = self._parsed_cells[1]
        return np.fromiter(map(bool, words), bool) if words else np.zeros(len(self.cells), bool)

    @cached_property
    def observed_mask(self) -> np.ndarray:
        """The mask of the distinct cells that are not missing."""
        return self.word_mask | (self.numbers == self.numbers)

    @cached_property
    def observed_count(self) -> int:
        """The number of rows that are not missing."""
        return int(self.counts[self.observed_mask].sum())

    @cached_property
    def distinct_numbers(self) -> list[float]:
        """The distinct numeric values, in ascending order."""
        if len(self.numbers) > 200:
            return np.unique(self.numbers[self.numbers == self.numbers]).tolist()
        return sorted({number for number in self.numbers.tolist() if number == number})

    @cached_property
    def total(self) -> float:
        """The sum of the finite numbers."""
        finite_mask = np.isfinite(self.numbers)
        return float(self.numbers[finite_mask] @ self.counts[finite_mask])

    @cached_property
    def distinct_count(self) -> int:
        """The number of distinct cells that are not missing."""
        return int(np.count_nonzero(self.observed_mask))

    @cached_property
    def sample(self) -> dict[str, int]:
        """A hash-based sample of the distinct non-missing cells, as text, with their row counts."""
        texts = [format_cell(cell) for cell in self.cells[self.observed_mask].tolist()]
        indices: Iterable[int] = range(len(texts))
        if len(texts) > _MAX_SAMPLE_SIZE:
            hashes = (zlib.crc32(text[:80].encode("utf-8", "replace")) for text in texts)
            order = np.argpartition(np.fromiter(hashes, np.uint32), _MAX_SAMPLE_SIZE)
            indices = order[:_MAX_SAMPLE_SIZE]
        counts = self.counts[self.observed_mask]
        return {texts[index]: int(counts[index]) for index in indices}

    def compute_mean(self, measure: Callable[[str], Any]) -> float:
        """Return the row-weighted mean of ``measure`` over `sample`.

        For a predicate, this is the proportion of rows that satisfy it.
        """
        total = sum(count * (measure(text) or 0) for text, count in self.sample.items())
        return total / max(sum(self.sample.values()), 1)

    @cached_property
    def encoding(self) -> tuple[np.ndarray, list[str] | None]:
        """A value for each distinct cell, and the string levels. Value n is ``levels[n - 1]``."""
        if not self.has_words:
            return self.numbers, None
        to_key = str if self.rules.case_sensitive else normalize_text
        texts = [word or format_cell(number) for number, word in zip(*self._parsed_cells)]
        # Each level is displayed in its most frequent spelling.
        display_names = {
            to_key(text): text for _, text in sorted(zip(self.counts.tolist(), texts)) if text
        }
        codes_by_key = {key: code for code, key in enumerate(sorted(display_names), 1)}
        values = np.array([codes_by_key.get(to_key(text), np.nan) for text in texts], float)
        return values, [display_names[key] for key in codes_by_key]

    @cached_property
    def distinct_spellings(self) -> np.ndarray | None:
        """Each distinct cell as text if parsing would merge some, such as 1.1 and 1.10, or None."""
        if (
            self.cells.dtype.kind in "fbmM"
            or len(self.distinct_numbers) == np.isfinite(self.numbers).sum()
        ):
            return None
        texts = [re.sub(r"^(\d+)\.0+$", r"\1", format_cell(cell)) for cell in self.cells.tolist()]
        numeric_texts = {text for text, number in zip(texts, self.numbers) if number == number}
        if len(numeric_texts) == len(self.distinct_numbers):
            return None
        return np.where(self.observed_mask, np.array(texts, object), None)  # type: ignore[call-overload]

    @property
    def declared_order(self) -> list[str]:
        """The levels of an ordered categorical, or an empty list for any other dtype."""
        is_ordered = getattr(self.cells.dtype, "ordered", False)
        return [to_marker(level) for level in self.cells.dtype.categories] if is_ordered else []

    def find_first_row(self, cell_index: int) -> int:
        """Return the index of the first row that holds ``cells[cell_index]``."""
        return int(np.argmax(self.codes == cell_index))


def encode_series(
    series: pd.Series, rules: CellRules = _DEFAULT_RULES
) -> tuple[np.ndarray, list[str] | None]:
    """Return each row's value, and the string levels if any. Strings are coded from 1."""
    column = Column.from_series(series, rules)
    values, words = column.encoding
    return values[column.codes], words
