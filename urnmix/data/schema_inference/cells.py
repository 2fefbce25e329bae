"""Heuristics for individual cells of the modelled columns."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from urnmix.data.cells import BOOLEAN_CODES, MERGED_CELL_PREFIX
from urnmix.data.column import Column
from urnmix.data.roles import as_markers
from urnmix.data.schema import get_column_markers
from urnmix.data.schema_inference.items import reject_sentinel_codes
from urnmix.data.schema_inference.parse_state import ParseState
from urnmix.errors import InvalidDataError, format_names

_SPREADSHEET_ERRORS = frozenset(
    ["#REF!", "#DIV/0!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"]
)
_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}\.000")


def _get_modelled_columns(state: ParseState) -> list[Column]:
    covariates = [state.table.columns[name] for name in state.roles.covariates]
    return covariates if state.roles.text else [*state.features.values(), *covariates]


def detect_sign_levels(state: ParseState) -> None:
    """Treat "-" as a level instead of a missing value if a feature contains "+"."""
    categorical_columns = [
        column
        for column in state.features.values()
        if column.has_words and column.distinct_count <= 8
    ]
    if not any(set(text) == {"+"} for column in categorical_columns for text in column.sample):
        return
    for column in state.features.values():
        is_declared_missing = "-" in get_column_markers(state.rules.missing, column.name)
        has_only_signs = column.distinct_count <= 8 and set("".join(column.sample)) <= set("+/-±")
        if has_only_signs and not is_declared_missing:
            state.rules = state.rules.with_markers("not_missing", as_markers({column.name: "-"}))
    state.table = state.table.with_rules(state.rules)


def _iter_matching_cells(
    state: ParseState, predicate: Callable[[str], bool]
) -> Iterator[tuple[Column, int, str]]:
    """Yield (column, cell index, cell) for each modelled string that satisfies ``predicate``."""
    for column in _get_modelled_columns(state):
        cells = column.cells.tolist() if column.cells.dtype.kind == "O" else []
        for cell_index, cell in enumerate(cells):
            if isinstance(cell, str) and predicate(cell):
                yield column, cell_index, cell


def reject_spreadsheet_errors(state: ParseState) -> None:
    """Raise if a modelled cell is a spreadsheet error, such as #REF!, not declared missing."""
    for column, cell_index, cell in _iter_matching_cells(state, _SPREADSHEET_ERRORS.__contains__):
        if column.observed_mask[cell_index]:
            raise InvalidDataError(
                f"{state.format_location(column, cell_index)} holds the spreadsheet error {cell}. "
                f"Fix the formula, or pass missing={cell!r} (--missing) if the value is unknown."
            )


def reject_merged_cells(state: ParseState) -> None:
    """Raise if a modelled cell is covered by a merged cell."""
    for column, cell_index, _ in _iter_matching_cells(
        state, lambda cell: cell[:1] == MERGED_CELL_PREFIX
    ):
        raise InvalidDataError(
            f"{state.format_location(column, cell_index)} is part of a merged cell, so it could "
            "equal the adjacent cell or be missing. Unmerge it, or pass exclude= (--exclude)."
        )


def reject_thousands_separators(state: ParseState) -> None:
    """Raise if a file has a cell such as "2.000" among integers, which could be 2 or 2000."""
    if not state.from_file:
        return
    for column, cell_index, cell in _iter_matching_cells(state, lambda cell: ".000" in cell):
        cell = cell.strip()
        integer_flags = (text.isdigit() and text != "0" for text in column.sample)
        if _THOUSANDS_PATTERN.fullmatch(cell) and any(integer_flags):
            raise InvalidDataError(
                f"{state.format_location(column, cell_index)} holds {cell!r}, which could be "
                f"{cell[:-4]} or {cell.replace('.', '')}. Save the numbers without a thousands "
                "separator."
            )


def reject_ambiguous_case(state: ParseState) -> None:
    """Raise if levels differ only in case and ``case_sensitive`` is not specified.

    Yes and YES are one level, but AA, Aa and aa are three genotypes.
    """
    if state.rules.case_sensitive is not None:
        return
    for column in _get_modelled_columns(state):
        if not column.has_words:
            continue
        variants_by_level = defaultdict(list)
        for text in column.sample:
            variants_by_level[text.casefold()].append(text)
        is_only_level = (
            len(variants_by_level) == 1 and column.observed_count == len(column.codes) > 2
        )
        for level, variants in variants_by_level.items():
            is_double_letter = len(level) == 2 and level[0] == level[1]
            is_ambiguous = is_double_letter or (is_only_level and len(level) <= 4)
            if len(variants) > 1 and level not in BOOLEAN_CODES and is_ambiguous:
                raise InvalidDataError(
                    f"In column {column.name!r}, {format_names(sorted(variants))} could be one "
                    "level or several. Pass case_sensitive=True (--case-sensitive) to distinguish "
                    "them, or case_sensitive=False (--ignore-case)."
                )


def reject_distant_sentinels(state: ParseState) -> None:
    """Raise for possible missing-value codes, such as -99 or 999, that no model explains."""
    columns = [
        column
        for column in _get_modelled_columns(state)
        if state.has_names and not column.has_words
    ]
    values_by_column = {column.name: column.distinct_numbers for column in columns}
    reject_sentinel_codes(values_by_column, state.rules, len(state.table), as_items=False)
