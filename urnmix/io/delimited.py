"""Parsing of delimited text files, and detection of the table in any grid of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pandas as pd

from urnmix.data.cells import count_nonblank_cells, format_cell, is_blank, normalize_text
from urnmix.data.schema_inference import apply_heuristics
from urnmix.data.schema_inference.header import LeadingRows, is_survey_header_marker
from urnmix.data.schema_inference.lines import NO_SEPARATOR, DelimitedSource
from urnmix.data.table import Row, Table
from urnmix.errors import InvalidArgumentError, InvalidDataError, format_names, validate_integer
from urnmix.io.files import File

_HEAD_ROW_COUNT = 60  # leading rows that are inspected to locate the start of the table
_CHUNK_LENGTH = 200_000
_LINE_END = re.compile(r"\r\n?|\n")


def _iter_lines(text: str, start: int) -> Iterator[str]:
    """Yield the lines from offset ``start``, with terminators, copying one chunk at a time."""
    while start < len(text):
        line_end = _LINE_END.search(text, start + _CHUNK_LENGTH)
        end = line_end.end() if line_end else len(text)
        yield from io.StringIO(text[start:end], newline="")
        start = end


def iter_delimited_rows(file: File) -> Iterator[Sequence[Any]]:
    """Yield the cells of each row, inferring the separator if none is specified."""
    csv.field_size_limit(2**31 - 1)
    text = file.read_text()
    separator = file.layout.separator
    # Excel's optional first line, such as "sep=;".
    directive = re.match(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise InvalidArgumentError(f"The separator must be one character, not {separator!r}.")
    is_lines_format = file.format == "lines"
    if is_lines_format:
        separator = NO_SEPARATOR
    elif separator is None and directive:
        separator = directive[1]
    open_lines = partial(_iter_lines, text, directive.end() if directive else 0)
    dialect = DelimitedSource(open_lines, separator, is_lines_format or file.suffix in (".txt", ""))
    apply_heuristics(dialect, "lines")
    reader = dialect.build_reader(open_lines(), dialect.separator or NO_SEPARATOR, strict=True)
    try:
        yield from reader
    except csv.Error as error:
        raise InvalidDataError(
            f"Line {reader.line_num} cannot be read ({error}). Check this line and those above it "
            'for an unclosed quotation mark; inside a quoted cell, write " as "".'
        ) from None


def read_delimited(file: File) -> Table:
    """Return the table in a delimited text file."""
    return find_table(iter_delimited_rows(file), file)


def find_table(grid: Iterable[Sequence[Any]], file: File) -> Table:
    """Return the table in ``grid``, without title rows and without unnamed empty columns."""
    header = file.layout.header
    if header is None and file.format == "lines":
        header = False
    skip_rows = set(file.layout.skip_rows)
    rows: Iterator[Row] = (row for row in enumerate(grid, 1) if row[0] not in skip_rows)
    is_header_numbered = header is not None and not isinstance(header, bool)
    first_number = validate_integer("header", header) if is_header_numbered else 1
    head = _read_head(rows, first_number)
    nonblank_rows = [row for row in head if not all(map(is_blank, row[1]))]
    if not nonblank_rows:
        if is_header_numbered:
            raise InvalidDataError(f"The file has no data in or after row {first_number}.")
        raise InvalidDataError("The file is empty.")
    last_head_number = head[-1][0]

    sample_rows = head[: head.index(nonblank_rows[-1]) + 1]
    is_single_column = len(nonblank_rows[0][1]) == len(nonblank_rows[-1][1]) == 1
    start = 0 if is_header_numbered or header is False or is_single_column else None
    has_names = None if header is None else bool(header)
    expected_names = set(map(normalize_text, file.layout.names))
    header_state = LeadingRows(sample_rows, start, has_names, expected_names, file.suffix == ".txt")
    apply_heuristics(header_state, "top")

    head = head[header_state.start :]
    (start_number, names), *body = head
    if start_number > nonblank_rows[0][0]:
        file.notes.append(f"Skipped what stands above the table; it starts in row {start_number}.")
    if not header_state.has_names:
        body = head
        modal_width = Counter(len(row) for _, row in head).most_common(1)[0][0]
        names = range(modal_width)
        if header is None:
            file.notes.append("The first row holds data, not names.")
    elif {len(row) for _, row in body} == {len(names) + 1} and count_nonblank_cells(
        row[-1] for _, row in body
    ):
        names = ["", *names]  # R writes no header cell for its row names
    names = list(map(format_cell, names))

    if len(names) == 1:
        # Restore the empty lines that _read_head dropped: in a single column they are empty cells.
        first_body_number = start_number + 1 if header_state.has_names else start_number
        rows_by_number = dict(body)
        leading_rows = (
            (number, rows_by_number.get(number, ()))
            for number in range(first_body_number, last_head_number + 1)
            if number not in skip_rows
        )
        data_rows: Iterable[Row] = _read_single_column(chain(leading_rows, rows))
    else:
        data_rows = _iter_padded_rows(chain(body, rows), names)
    return _build_table(names, body, data_rows, bool(header_state.has_names))


def _read_head(rows: Iterator[Row], first_number: int) -> list[Row]:
    """Consume and return the leading rows, without empty lines and Markdown code fences."""
    head: list[Row] = []
    for number, row in rows:
        is_code_fence = len(row) == 1 and str(row[0]).startswith("```")
        if (
            number >= first_number
            and (len(row) > 1 or count_nonblank_cells(row))
            and not is_code_fence
        ):
            head.append((number, row))
        if len(head) >= _HEAD_ROW_COUNT and count_nonblank_cells(row):
            break
    return head


def _build_table(
    names: list[str], leading_rows: list[Row], data_rows: Iterable[Row], has_names: bool
) -> Table:
    """Return the table of ``data_rows``. Unnamed columns are named, or dropped if empty."""
    # A file that pandas saved twice already has a column "Unnamed: 0".
    name_template = "...{}" if "Unnamed: 0" in names else "Unnamed: {}"
    column_names = [
        name or name_template.format(index)
        for index, name in enumerate(_merge_subheader(names, leading_rows))
    ]
    table = Table.from_rows(column_names, data_rows, named=has_names)
    if not len(table):
        raise InvalidDataError("The table has column names but no rows.")
    retained_columns = {
        name: column
        for (name, column), original_name in zip(table.columns.items(), names)
        if original_name or count_nonblank_cells(column.cells)
    }
    return replace(table, columns=retained_columns)


def _merge_subheader(names: list[str], body: list[Row]) -> list[str]:
    """Return ``names``, merged with the second header row of a survey export if there is one.

    Such an export names a multi-column question in its first column only, and names the options
    in the next row.
    """
    subheader = list(map(format_cell, body[0][1])) if body else []
    if len(subheader) != len(names) or not any(map(is_survey_header_marker, subheader)):
        return names
    questions = pd.Series(names).replace("", None).ffill()
    grouped_mask = [
        not name or not next_name for name, next_name in zip(names, [*names[1:], "end"])
    ]
    return [
        f"{question}: {option}" if is_grouped and option else name
        for name, question, option, is_grouped in zip(names, questions, subheader, grouped_mask)
    ]


def _iter_padded_rows(rows: Iterable[Row], names: list[str]) -> Iterator[Row]:
    """Yield rows of the table's width. Empty lines are skipped; footnotes may only come last."""
    width = len(names)
    min_width = len(np.trim_zeros(np.array(list(map(bool, names))), "b"))
    footnotes: list[Row] = []
    for number, row in rows:
        if len(row) == width and not footnotes:
            yield number, row
        elif len(row) > 1 or (count_nonblank_cells(row) and not str(row[0]).startswith("```")):
            if (
                count_nonblank_cells(row) == 1
                and len(row) < min_width
                and " " in str(row[0]).strip()
            ):
                footnotes.append((number, row))
            elif count_nonblank_cells(row) and (
                footnotes or len(row) < min_width or count_nonblank_cells(row[width:])
            ):
                number, row = footnotes[0] if footnotes else (number, row)
                raise InvalidDataError(
                    f"Row {number} has {len(row)} cell(s), but the table has {min_width} "
                    f"column(s). It begins {format_names(row, 3)}. Skip a note with skip_rows= "
                    "(--skip-row), quote a cell that contains the separator, or pass separator= "
                    "(--separator)."
                )
            else:
                yield number, _pad_row(row, width)
    yield from ((number, _pad_row(row, width)) for number, row in footnotes)


def _pad_row(row: Sequence[Any], width: int) -> list[Any]:
    """Return ``row`` padded with empty cells, or truncated, to ``width``."""
    return [*row, *[""] * width][:width]


def _read_single_column(rows: Iterable[Row]) -> list[Row]:
    """Return rows of one cell. An empty line is an empty cell, unless the file is double-spaced."""
    retained_rows = list(rows)
    while retained_rows:
        last_row = retained_rows[-1][1]
        if count_nonblank_cells(last_row) or tuple(last_row) == ("",):
            break
        retained_rows.pop()
    for number, row in retained_rows:
        if count_nonblank_cells(row[1:]):
            raise InvalidDataError(
                f"Row {number} has {len(row)} cells, but the table has one column. If each line "
                "is a document, pass format='lines' (--format lines)."
            )
    filled_mask = [bool(count_nonblank_cells(row)) for _, row in retained_rows]
    is_double_spaced = sum(filled_mask) > 2 and not any(map(all, pairwise(filled_mask)))
    return [
        (number, row[:1] or [""])
        for (number, row), is_filled in zip(retained_rows, filled_mask)
        if is_filled or not is_double_spaced
    ]
