"""The mutable state that the heuristics read and update while a table becomes a dataset."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

import numpy as np

from urnmix.data.column import Column
from urnmix.data.roles import Roles
from urnmix.data.schema import CellRules
from urnmix.data.table import Table
from urnmix.errors import format_names


@dataclass
class ParseState:
    """A table and the parsing decisions made about it so far.

    Attributes
    ----------
    from_file : bool
        Whether the table was read from a file.
    transpose : bool, optional
        Whether the columns are the observations; None if undecided.
    keep_rows : list of int
        The numbers of the rows that the user asked to keep.
    exclusion_reasons : dict
        The reason for each column that a heuristic excluded from the features.
    notes, warning_messages : list of str
        Messages for the summary of the input. The second list is also issued as warnings.
    """

    table: Table
    roles: Roles
    rules: CellRules
    from_file: bool = False
    transpose: bool | None = None
    keep_rows: Container[int] = ()
    labels: dict[str, str] = field(default_factory=dict)
    exclusion_reasons: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warning_messages: list[str] = field(default_factory=list)

    @property
    def features(self) -> dict[str, Column]:
        """The columns that have no role and that no heuristic has excluded."""
        columns = self.table.columns
        excluded_names = self.roles.non_feature_columns | self.exclusion_reasons.keys()
        selected_names = columns if self.roles.columns is None else self.roles.columns
        return {name: columns[name] for name in selected_names if name not in excluded_names}

    @property
    def unconfirmed_features(self) -> dict[str, Column]:
        """The features that the user did not list in ``columns`` or ``include``."""
        if self.roles.columns is not None:
            return {}
        return {
            name: column for name, column in self.features.items() if name not in self.roles.include
        }

    @property
    def has_names(self) -> bool:
        """Whether the table may contain non-feature columns. A bare list of rows does not."""
        return self.table.named or self.from_file

    def drop_rows(self, row_indices: Iterable[int], reason: str) -> None:
        """Drop ``row_indices``, except the rows in ``keep_rows``, and record ``reason``."""
        rows = [row for row in row_indices if self.table.row_numbers[row] not in self.keep_rows]
        if not rows:
            return
        row_numbers = format_names(self.table.row_numbers[rows], 3).replace("'", "")
        noun = "rows" if len(rows) > 1 else "row"
        messages = self.notes if self.from_file else self.warning_messages
        messages.append(f"Left out {noun} {row_numbers}: {reason}.")
        self.table = self.table.take_rows(np.delete(np.arange(len(self.table)), rows))

    def format_location(self, column: Column, cell_index: int) -> str:
        """Return the location of the first occurrence of ``column.cells[cell_index]``."""
        row_number = self.table.row_numbers[column.find_first_row(cell_index)]
        suffix = " of the file" if self.from_file else ""
        return f"Column {column.name!r}, row {row_number}{suffix},"
