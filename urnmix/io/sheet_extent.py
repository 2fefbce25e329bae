"""Checks on the extent of a sheet, since the reader allocates all cells up to the last value."""

import io
import re
import zipfile
import zlib
from typing import Any
from xml.etree import ElementTree

import numpy as np

from urnmix.errors import InvalidDataError
from urnmix.io.files import File
from urnmix.utils.memory import require_memory

MAX_WORKBOOK_BYTES = 5 * 10**8
MAX_SHEET_CELLS = 2 * 10**7
_BYTES_PER_CELL = 100
_MIN_EMPTY_RUN = 20
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)><(?!/)')


def check_sheet_size(file: File, sheet: str, row_count: int, column_count: int) -> None:
    """Raise if a sheet of this extent exceeds the limit or the free memory."""
    if row_count * column_count > MAX_SHEET_CELLS:
        raise InvalidDataError(
            f"Sheet {sheet!r} of {file.name} has values as far as row {row_count:,} and column "
            f"{column_count:,}, and the limit is {MAX_SHEET_CELLS:,} cells. If the table is "
            "smaller, delete the stray cell beyond it (Ctrl+End goes there). Otherwise save the "
            "table as CSV. To read another sheet of an xlsx file, pass sheet= (--sheet)."
        )
    require_memory(
        _BYTES_PER_CELL * row_count * column_count, f"Reading {file.name}", "Save it as CSV"
    )


def measure_xlsx_sheet(content: bytes, sheet: str) -> tuple[int, int]:
    """Return the last filled row and column of an xlsx sheet; 0 and 0 for another format."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        book, relationships = (
            ElementTree.fromstring(archive.read(name))
            for name in ("xl/workbook.xml", "xl/_rels/workbook.xml.rels")
        )
        entry = next(node for node in book.iterfind(".//{*}sheet") if node.get("name") == sheet)
        identifier = next(value for key, value in entry.items() if key.endswith("}id"))
        path = next(node.attrib["Target"] for node in relationships if node.get("Id") == identifier)
        xml = archive.read(path[1:] if path.startswith("/") else f"xl/{path}")
    except zipfile.BadZipFile, zlib.error, KeyError, StopIteration, ElementTree.ParseError:
        return 0, 0
    last_row = b"0"
    column_names = {b""}
    for match in _FILLED_CELL.finditer(xml):
        column_name, last_row = match.groups()
        column_names.add(column_name)
    letters = max(column_names, key=lambda name: (len(name), name))
    return int(last_row), sum((code - 64) * 26**power for power, code in enumerate(letters[::-1]))


def measure_ods_sheets(content: bytes) -> dict[str, tuple[int, int]]:
    """Return the last filled row and column of each sheet of an ods file; none for other files."""
    extents = {}
    row, column = 0, 0
    last_row, last_column = 0, 0
    is_row_filled = False
    try:
        xml = io.BytesIO(zipfile.ZipFile(io.BytesIO(content)).read("content.xml"))
        for _, node in ElementTree.iterparse(xml):
            if node.tag in (f"{_ODS}table-cell", f"{_ODS}covered-table-cell"):
                column += int(node.get(f"{_ODS}number-columns-repeated", 1))
                if any(key.endswith("value-type") for key in node.attrib):
                    last_column = max(last_column, column)
                    is_row_filled = True
            elif node.tag == f"{_ODS}table-row":
                row += int(node.get(f"{_ODS}number-rows-repeated", 1))
                if is_row_filled:
                    last_row = row
                column = 0
                is_row_filled = False
                node.clear()
            elif node.tag == f"{_ODS}table":
                extents[node.get(f"{_ODS}name", "")] = (last_row, last_column)
                row = 0
                last_row, last_column = 0, 0
    except zipfile.BadZipFile, zlib.error, KeyError, ValueError, ElementTree.ParseError:
        return {}
    return extents


def remove_stray_cells(file: File, grid: list[list[Any]]) -> list[list[Any]]:
    """Return ``grid`` without the stray rows in ``skip_rows``; raise for any other stray cell."""
    filled_rows = np.flatnonzero([row.count("") < len(row) for row in grid])
    stray_rows = _find_stray_indices(filled_rows)
    if len(stray_rows):
        row_numbers = stray_rows + 1
        table_end = filled_rows[-len(stray_rows) - 1] + 1
        if not set(row_numbers) <= set(file.layout.skip_rows):
            raise InvalidDataError(
                f"In {file.name}, row {row_numbers[0]:,} has a value after "
                f"{stray_rows[0] - table_end:,} empty rows. It could be a stray cell or part of "
                "the table. For a stray cell, delete it or pass "
                f"skip_rows={row_numbers[:5].tolist()} (--skip-row). Otherwise delete the "
                "empty rows."
            )
        grid = grid[:table_end]
    filled_columns = np.flatnonzero([column.count("") < len(column) for column in zip(*grid)])
    stray_columns = _find_stray_indices(filled_columns)
    if len(stray_columns):
        raise InvalidDataError(
            f"In {file.name}, column {stray_columns[0] + 1:,} has a value far to the right of the "
            "table. If it is a stray cell, delete it (Ctrl+End goes there). Otherwise delete the "
            "empty columns."
        )
    return [row[: filled_columns[-1] + 1] for row in grid] if len(stray_rows) else grid


def _find_stray_indices(filled_indices: np.ndarray) -> np.ndarray:
    """Return the indices after a run of empty rows or columns that is longer than the table."""
    empty_run_lengths = np.diff(filled_indices) - 1
    if empty_run_lengths.max(initial=0) < max(_MIN_EMPTY_RUN, len(filled_indices)):
        return filled_indices[:0]
    return filled_indices[empty_run_lengths.argmax() + 1 :]
