"""Heuristics for the dialect of a text file: its separator and its quoting."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, islice
from typing import Any

import numpy as np

from urnmix.data.cells import is_value
from urnmix.errors import InvalidDataError, format_names

NO_SEPARATOR = "\x1f"  # a separator that does not occur in text, so each line is one cell


@dataclass
class DelimitedSource:
    """A text file and its dialect for the csv module."""

    open_lines: Callable[[], Iterator[str]]
    separator: str | None
    is_plain_text: bool
    quoting: Any = csv.QUOTE_MINIMAL
    escape_character: str | None = None

    @cached_property
    def head(self) -> list[str]:
        """The first 200 non-blank lines, truncated to 200,000 characters each."""
        return [line[:200_000] for line in islice(filter(str.strip, self.open_lines()), 200)]

    def build_reader(self, lines: Iterable[str], separator: str, strict: bool = False) -> Any:
        """Return a csv reader of ``lines`` that uses ``separator`` and this file's quoting."""
        if separator == " ":
            lines = map(str.strip, lines)
        return csv.reader(
            lines,
            delimiter=separator,
            strict=strict,
            quoting=self.quoting,
            escapechar=self.escape_character,
            skipinitialspace=separator != NO_SEPARATOR,
        )

    def split_head(self, separator: str) -> tuple[list[list[str]], list[list[str]]]:
        """Return the first rows, and the regular rows: those of the modal width, if above 1."""
        rows = [row for row in islice(self.build_reader(self.head, separator), 60) if any(row)]
        width_counts = Counter(map(len, rows))
        modal_width = max(width_counts, key=lambda width: (width_counts[width], width), default=0)
        return rows, [row for row in rows if len(row) == modal_width > 1]


def detect_separator(source: DelimitedSource) -> None:
    """Set ``source.separator``, if unspecified, to the one that gives the most regular rows."""
    if source.separator is not None:
        return
    scores = {}
    for separator in "\t,;|":
        rows, regular_rows = source.split_head(separator)
        split_fraction = sum(len(row) > 1 for row in rows) / max(len(rows), 1)
        is_tabular = regular_rows and (len(regular_rows) >= len(rows) / 2 or split_fraction > 0.9)
        if is_tabular and not _is_punctuation(source, separator, rows, regular_rows):
            tab_bonus = 0.1 if separator == "\t" else 0.0
            scores[separator] = len(regular_rows) / len(rows) + tab_bonus, len(regular_rows[0])
    best_separator = max(scores, key=scores.__getitem__, default=None)
    source.separator = best_separator or _detect_space_separator(source)


def _is_punctuation(
    source: DelimitedSource, separator: str, rows: list[list[str]], regular_rows: list[list[str]]
) -> bool:
    """Return whether ``separator`` is only sentence punctuation, like a comma before a space."""
    text = "".join(source.head)
    n_before_space = text.count(f"{separator} ")
    if separator == "\t" or not n_before_space:
        return False
    if n_before_space < 0.8 * len(re.findall(rf"\{separator}(?!\d{{3}}\b)", text)):
        return False
    cells = [cell for row in regular_rows for cell in row[:200]]
    if rows[0] is regular_rows[0] and not any(" " in name.strip() for name in rows[0]):
        has_mostly_phrases = 2 * sum(" " in cell for cell in cells) > len(cells)
        return has_mostly_phrases and len(regular_rows) < 0.9 * len(rows)
    has_value_column = any(
        all(map(is_value, column[1:])) for column in zip(*regular_rows[:200]) if column[1:]
    )
    n_levels = len(set(cells))
    is_categorical = n_levels < len(cells) / 3 and len(set(map(tuple, regular_rows))) > n_levels
    return not (len(regular_rows) >= 0.8 * len(rows) and (has_value_column or is_categorical))


def _detect_space_separator(source: DelimitedSource) -> str:
    """Return a space if it splits the lines into a table of values, or else `NO_SEPARATOR`."""
    rows, regular_rows = source.split_head(" ")
    if len(regular_rows) < max(0.8 * len(rows), 2):
        return NO_SEPARATOR
    columns = list(zip(*regular_rows[1:]))[:200]
    if np.mean([np.mean(list(map(is_value, column))) > 0.9 for column in columns]) >= 0.5:
        return " "
    body_cells = {cell for column in columns for cell in column}
    is_categorical = all(len(set(column)) <= len(column) / 3 for column in columns[1:])
    if is_categorical and len(regular_rows) == len(rows) and body_cells.isdisjoint(rows[0]):
        raise InvalidDataError(
            f"The lines could be documents, or a table with the columns {format_names(rows[0])}. "
            "Pass separator=' ' (--separator space) for a table, or format='lines' "
            "(--format lines)."
        )
    return NO_SEPARATOR


def detect_quoting(source: DelimitedSource) -> None:
    """Set the quoting and escape character of ``source``.

    A quotation mark that opens a cell and is not closed on the same line may be literal text.
    """
    separator = source.separator or NO_SEPARATOR
    unclosed_pattern = re.compile(
        rf'(?:"(?:[^"]|"")*+"(?:\{separator}|$)|(?!")[^\{separator}]*+\{separator})*+"'
    )
    quoted_lines = (line.strip("\r\n ") for line in source.open_lines() if '"' in line)
    unclosed_line = None
    if separator != " ":
        unclosed_line = next(filter(unclosed_pattern.match, quoted_lines), None)
    if separator == NO_SEPARATOR and source.is_plain_text:
        if not all(line.startswith('"') for line in source.head[1:]) or unclosed_line:
            source.quoting = csv.QUOTE_NONE
        return
    if not unclosed_line:
        return
    if '\\"' in unclosed_line and not unclosed_pattern.match(unclosed_line.replace('\\"', '""')):
        source.escape_character = "\\"
    elif separator == NO_SEPARATOR:
        try:
            deque(
                source.build_reader(source.open_lines(), separator, strict=True), 0
            )  # parse all lines
        except csv.Error:
            source.quoting = csv.QUOTE_NONE
    else:
        remaining_lines = dropwhile(
            lambda line: line.strip("\r\n ") != unclosed_line, source.open_lines()
        )
        widths = {line.count(separator) + 1 for line in remaining_lines if line.strip()}
        if widths != {max(map(len, source.split_head(separator)[0][:3]))}:
            return  # the quoted cells span several lines
        if separator != "\t":
            raise InvalidDataError(
                f"The line that begins {format_names([unclosed_line])} has a quotation mark that "
                'is not closed. Put the cell in quotes, and write " as "" inside it.'
            )
        source.quoting = csv.QUOTE_NONE
