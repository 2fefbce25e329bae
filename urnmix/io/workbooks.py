"""The reader for spreadsheets: xlsx, xls and ods."""

import io
from typing import Any

from urnmix.data.cells import MERGED_CELL_PREFIX, count_nonblank_cells, format_cell
from urnmix.data.table import Table
from urnmix.errors import InvalidDataError, build_not_found_error, format_names
from urnmix.io.decompression_limits import check_archive_size
from urnmix.io.delimited import find_table
from urnmix.io.files import File
from urnmix.io.sheet_extent import (
    MAX_WORKBOOK_BYTES,
    check_sheet_size,
    measure_ods_sheets,
    measure_xlsx_sheet,
    remove_stray_cells,
)


def read_sheet_rows(file: File) -> list[list[Any]]:
    """Return the cells of the requested sheet, or else of the only visible sheet with a table."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheet_name = file.layout.sheet
    supports_merged_cells = file.suffix != ".ods"
    content = file.read_bytes()
    check_archive_size(content, file.name, MAX_WORKBOOK_BYTES)

    # Opening an ods file loads all of its sheets, so check them first.
    for name, extent in measure_ods_sheets(content).items():
        check_sheet_size(file, name, *extent)

    def load_sheet(name: str) -> Any:
        check_sheet_size(file, name, *measure_xlsx_sheet(content, name))
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=supports_merged_cells)
        check_sheet_size(file, name, sheet.total_height + 1, sheet.total_width + 1)
        return sheet

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        visible_names = [
            metadata.name
            for metadata in workbook.sheets_metadata
            if metadata.visible == SheetVisibleEnum.Visible
        ]
        if sheet_name is not None and sheet_name not in workbook.sheet_names:
            raise build_not_found_error("sheet", sheet_name, workbook.sheet_names)
        sheets = [load_sheet(name) for name in ([sheet_name] if sheet_name else visible_names)]
        # A cover sheet or a sheet of notes has fewer than two rows with two filled cells.
        data_sheets = [
            sheet
            for sheet in sheets
            if sum(count_nonblank_cells(row) > 1 for row in sheet.to_python(nrows=100)) > 1
        ]
        data_sheets = data_sheets or [sheet for sheet in sheets if sheet.height]
        if len(data_sheets) > 1:
            names = format_names(sheet.name for sheet in data_sheets)
            raise InvalidDataError(
                f"{file.name} has the sheets {names}. Select one with sheet= (--sheet)."
            )
        if not data_sheets:
            return []
        grid = remove_stray_cells(file, data_sheets[0].to_python(False, preserve_errors=True))
        grid = [list(map(_normalize_cell, row)) for row in grid]
        merged_ranges = data_sheets[0].merged_cell_ranges if supports_merged_cells else []
    except CalamineError as error:
        raise InvalidDataError(f"{file.name} is not a readable workbook ({error}).") from None
    _mark_merged_cells(grid, merged_ranges)
    return grid


def _mark_merged_cells(grid: list[list[Any]], merged_ranges: Any) -> None:
    """Set each covered cell to `MERGED_CELL_PREFIX`, plus the range's value in its first column."""
    for (top, left), (bottom, right) in merged_ranges:
        for row, cells in enumerate(grid[top : bottom + 1], top):
            first_column = left + 1 if row == top else left
            for column in range(first_column, min(right + 1, len(cells))):
                cells[column] = (
                    MERGED_CELL_PREFIX + format_cell(grid[top][left])
                    if column == left
                    else MERGED_CELL_PREFIX
                )


def _normalize_cell(cell: Any) -> Any:
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() else cell
    return getattr(cell, "value", cell)  # an error cell becomes its displayed text


def read_workbook(file: File) -> Table:
    """Return the table in a spreadsheet."""
    return find_table(read_sheet_rows(file), file)
