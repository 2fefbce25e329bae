"""A memory-efficient table of named columns, built from a DataFrame or an iterator of rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from urnmix.data.cells import format_cell
from urnmix.data.column import Column
from urnmix.data.dataset import to_canonical_csr
from urnmix.data.schema import CellRules

_CELLS_PER_BLOCK = 60_000

type Row = tuple[int, Sequence[Any]]  # the 1-based row number in the source, and the cells


@dataclass(frozen=True)
class Table:
    """Columns that have not been assigned roles yet.

    Attributes
    ----------
    row_numbers : ndarray (rows,)
        The 1-based number of each row in the source, for messages.
    index : ndarray (rows,), optional
        The row labels of a DataFrame.
    named : bool
        Whether the column names came with the data.
    duplicate_names : dict
        The original name of each column whose name is duplicated in the source.
    """

    columns: dict[str, Column]
    row_numbers: np.ndarray
    index: np.ndarray | None = None
    named: bool = True
    duplicate_names: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.row_numbers)

    @classmethod
    def from_columns(cls, columns: list[Column], row_numbers: np.ndarray, **fields: Any) -> Table:
        """Build a table, appending "+" to each duplicate column name until it is unique."""
        name_counts = Counter(column.name for column in columns)
        duplicate_names: dict[str, str] = {}
        columns_by_name: dict[str, Column] = {}
        for column in columns:
            original_name = column.name
            while column.name in columns_by_name:
                column.name += "+"
            columns_by_name[column.name] = column
            if name_counts[original_name] > 1:
                duplicate_names[column.name] = original_name
        return cls(columns_by_name, row_numbers, duplicate_names=duplicate_names, **fields)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Table:
        """Build a table from the columns and index of ``frame``."""
        return cls.from_columns(
            [Column.from_series(series) for _, series in frame.items()],
            np.arange(1, len(frame) + 1),
            index=np.asarray(frame.index.to_flat_index()),
            named=not isinstance(frame.columns, pd.RangeIndex),
        )

    @classmethod
    def from_rows(cls, names: Sequence[str], rows: Iterable[Row], **fields: Any) -> Table:
        """Build a table from ``rows``, each of which has one cell for each of ``names``."""
        cell_codes: dict[Any, int] = defaultdict(count().__next__)
        blocks = []
        row_numbers = [np.zeros(0, np.int32)]
        column_count = len(names)
        rows = iter(rows)
        rows_per_block = max(_CELLS_PER_BLOCK // max(column_count, 1), 1)
        while True:
            block_row_numbers: list[int] = []
            cells: list[Any] = []
            # Retaining the row objects would slow down the garbage collector.
            for row_number, row in islice(rows, rows_per_block):
                block_row_numbers.append(row_number)
                cells += row
            if not block_row_numbers:
                break
            global_codes = np.fromiter(map(cell_codes.__getitem__, cells), np.int32, len(cells))
            codes, distinct = pd.factorize(global_codes)
            local_codes = codes.astype(np.min_scalar_type(len(distinct)))
            blocks.append((local_codes.reshape(len(block_row_numbers), column_count), distinct))
            row_numbers.append(np.array(block_row_numbers, np.int32))
        distinct_cells = np.fromiter(cell_codes, object, len(cell_codes))
        del cell_codes
        columns = []
        step = max(column_count // 16, 1)
        for start in range(0, column_count, step):
            parts = [
                distinct[local_codes[:, start : start + step]] for local_codes, distinct in blocks
            ]
            batch_codes = np.concatenate(parts or [np.zeros((0, step), np.int32)])
            for name, column_codes in zip(names[start : start + step], batch_codes.T):
                codes, distinct = pd.factorize(column_codes)
                columns.append(Column(name, codes, distinct_cells[distinct]))
        return cls.from_columns(columns, np.concatenate(row_numbers), **fields)

    def with_rules(self, rules: CellRules) -> Table:
        """Return the table with its cells parsed according to ``rules``."""
        columns = {
            name: Column(name, column.codes, column.cells, rules)
            for name, column in self.columns.items()
        }
        return replace(self, columns=columns)

    def take_rows(self, rows: np.ndarray) -> Table:
        """Return the subset of ``rows``, which are indices or a Boolean mask."""
        return replace(
            self,
            columns={name: column.take_rows(rows) for name, column in self.columns.items()},
            row_numbers=self.row_numbers[rows],
            index=None if self.index is None else self.index[rows],
        )

    def format_row(self, row_index: int) -> list[str]:
        """Return the cells of row ``row_index`` as text."""
        return [
            format_cell(column.cells[column.codes[row_index]]) for column in self.columns.values()
        ]

    def transpose_columns(self, source_columns: list[str], names: list[str]) -> Table:
        """Return the transpose of ``source_columns``, with ``names`` as its column names."""
        columns = (self.columns[name] for name in source_columns)
        rows = (
            (row_number, column.cells[column.codes].tolist())
            for row_number, column in enumerate(columns, 1)
        )
        return Table.from_rows(names, rows, index=np.array(source_columns, object))

    def to_matrix(self, names: list[str]) -> sparse.csr_array:
        """Return the values of the columns ``names`` as a CSR matrix, without a full dense copy."""
        columns = [self.columns[name] for name in names]
        values = np.concatenate([column.encoding[0] for column in columns])
        with np.errstate(invalid="ignore", over="ignore"):  # use the first lossless dtype
            casts = (values.astype(dtype) for dtype in (np.int32, np.float32, float))
            values = next(cast for cast in casts if np.array_equal(cast, values, equal_nan=True))
        offsets = np.cumsum([0, *(len(column.cells) for column in columns)])[:-1]
        nonzero_count = sum(
            len(self) - int(column.counts[column.encoding[0] == 0].sum()) for column in columns
        )
        data = np.empty(nonzero_count, values.dtype)
        indices = np.empty(nonzero_count, np.int32)
        indptr = np.zeros(len(self) + 1, np.int32 if nonzero_count < 2**31 else np.int64)
        step = max(len(self) // 64, _CELLS_PER_BLOCK // len(columns), 16)
        for start in range(0, len(self), step):
            codes = np.array([column.codes[start : start + step] for column in columns]).T
            block = to_canonical_csr(values[codes + offsets])
            span = slice(indptr[start], indptr[start] + block.nnz)
            data[span] = block.data
            indices[span] = block.indices
            indptr[start + 1 : start + step + 1] = indptr[start] + block.indptr[1:]
        return sparse.csr_array((data, indices, indptr), (len(self), len(columns)))
