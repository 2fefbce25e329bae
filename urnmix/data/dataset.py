"""The dataset: a sparse feature matrix with feature names, row ids and non-feature columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from urnmix.data.column import Column
from urnmix.data.dates import as_dates, is_date
from urnmix.data.index_alignment import align_to_rows
from urnmix.data.schema import CellRules, Schema
from urnmix.errors import (
    InvalidArgumentError,
    InvalidDataError,
    build_not_found_error,
    format_names,
)
from urnmix.utils.formatting import Block, Heading, Printable


@dataclass(frozen=True, repr=False, eq=False)
class Dataset(Printable):
    """The rows to cluster, with their metadata.

    Build one with `read` rather than with the constructor. Every function that takes data accepts
    a dataset.

    Attributes
    ----------
    matrix : csr_array (rows, features)
        The cells; NaN is missing. In a column of strings, value n means ``words[column][n - 1]``.
    features : list of str
        The name of each column of ``matrix``.
    ids : ndarray (rows,)
        The id of each row.
    weights : ndarray (rows,), optional
        Frequency weights: the number of observations that each row represents.
    documents : list, optional
        The strings or token lists that were counted.
    other : DataFrame
        The columns that are not features.
    set_aside : dict
        The reason for each column that was excluded automatically.
    schema : Schema
        The role of each non-feature column, and how the rows were preprocessed.

    Examples
    --------
    >>> data = um.read([[9, 0, 1], [0, 9, 1]])
    >>> data.shape, data.take([1]).shape
    ((2, 3), (1, 3))
    """

    matrix: sparse.csr_array
    features: list[str]
    ids: np.ndarray
    named: bool = True  # whether the feature names came with the data
    words: dict[int, list[str]] = field(default_factory=dict)
    weights: np.ndarray | None = None
    documents: list[Any] | None = None
    other: pd.DataFrame = field(default_factory=pd.DataFrame)
    set_aside: dict[str, str] = field(default_factory=dict)
    schema: Schema = field(default_factory=Schema)
    notes: list[str] = field(default_factory=list)
    index: np.ndarray | None = None  # the source's row labels, if the ids came from a column
    inferred_features: frozenset[str] = (
        frozenset()
    )  # features that were inferred, not named by the user
    trimmed: np.ndarray | None = None  # each document's number of out-of-vocabulary tokens
    long_table: Dataset | None = None  # one row per step, for sequences read from a long table

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of features."""
        return self.matrix.shape

    @property
    def covariates(self) -> list[str]:
        """The names of the columns that predict cluster membership."""
        return self.schema.get_columns("covariate")

    def __len__(self) -> int:
        return self.matrix.shape[0]

    @property
    def texts(self) -> list[str] | None:
        """The documents as strings."""
        if self.documents is None:
            return None
        return [
            text if isinstance(text, str) else " ".join(map(str, text)) for text in self.documents
        ]

    @property
    def n_missing(self) -> int:
        """The number of missing cells."""
        return int(np.isnan(self.matrix.data).sum()) if self.matrix.dtype.kind == "f" else 0

    def take(self, rows: Any) -> Dataset:
        """Return the subset of ``rows``, which are indices, a slice or a Boolean mask."""
        rows = np.arange(len(self))[rows]
        return replace(
            self,
            matrix=self.matrix[rows],
            ids=self.ids[rows],
            index=None if self.index is None else self.index[rows],
            weights=None if self.weights is None else self.weights[rows],
            trimmed=None if self.trimmed is None else self.trimmed[rows],
            documents=self.documents and [self.documents[row] for row in rows],
            other=self.other.iloc[rows].reset_index(drop=True) if self.other.size else self.other,
        )

    def select_features(self, features: list[str]) -> Dataset:
        """Return the dataset with only ``features``, in that order."""
        column_indices = {name: column for column, name in enumerate(self.features)}
        columns = [column_indices[name] for name in features]
        matrix = self.matrix[:, np.array(columns, int)]
        matrix.sort_indices()
        words = {new: self.words[old] for new, old in enumerate(columns) if old in self.words}
        schema = self.schema.with_role("other", sorted(set(column_indices) - set(features)))
        return replace(self, matrix=matrix, features=features, words=words, schema=schema)

    def to_frame(self) -> pd.DataFrame:
        """Return the features as a dense DataFrame."""
        frame = pd.DataFrame(self.matrix.toarray(), self.ids, self.features)
        for column, words in self.words.items():
            frame[self.features[column]] = frame.iloc[:, column].map(dict(enumerate(words, 1)))
        return frame

    def column(self, name: str) -> pd.Series:
        """Return the non-feature column ``name``, parsed as numbers, strings or dates."""
        other_names = {str(column).strip().casefold() for column in self.other.columns}
        is_feature = self.documents is None and name in self.features
        if is_feature and name.strip().casefold() not in other_names:
            raise InvalidArgumentError(
                f"Column {name!r} is one of the features, so the clusters depend on it. To compare "
                f"them by it, read and fit the data with exclude={name!r} (--exclude)."
            )
        return read_column(self.other, name, self.schema.cells.non_feature_rules)

    def align_values(self, values: Any, description: str) -> Any:
        """Return ``values`` in row order, aligned by id if they have ids."""
        return align_to_rows(values, description, self.schema, self.ids, self.index)

    def format_row_label(self, row: int) -> str:
        """Return the label of ``row`` for an error message, numbered from 1."""
        if self.ids.dtype.kind == "i" and self.ids[row] == row:
            return f"row {row + 1}"
        return f"row {row + 1} (id {format_names([self.ids[row]])})"

    def format_entry_location(self, entry: int) -> str:
        """Return the column and row of ``matrix.data[entry]``, for an error message."""
        row = int(np.searchsorted(self.matrix.indptr, entry, "right")) - 1
        return (
            f"Column {self.features[self.matrix.indices[entry]]!r}, {self.format_row_label(row)},"
        )

    def format_value(self, column: int, value: float) -> str:
        """Return ``value`` of feature ``column`` as text, decoding string levels."""
        return self.words[column][int(value) - 1] if column in self.words else f"{value:.15g}"

    def build_blocks(self) -> list[Block]:
        """Return the blocks of the printed summary."""
        noun = "documents" if self.documents is not None else "rows"
        lines = [
            f"{len(self):,} {noun} × {len(self.features):,} features: {format_names(self.features)}"
        ]
        if self.weights is not None:
            lines.append(f"Frequency weights: {self.weights.sum():,} observations in all.")
        if self.n_missing:
            lines.append(f"{self.n_missing:,} missing cells.")
        if self.covariates:
            lines.append(f"Covariates: {format_names(self.covariates)}.")
        if name := self.schema.get_column("group"):
            lines.append(f"Groups: {self.column(name).nunique():,}, in column {name!r}.")
        if name := self.schema.get_column("survey weight"):
            lines.append(f"Survey weights: column {name!r}.")
        for argument, name in self.schema.design.items():
            lines.append(f"{argument.replace('_', ' ').capitalize()}: column {name!r}.")
        if name := self.schema.get_column("known"):
            count = (self.column(name).notna() & ~self.column(name).isin([-1, "-1"])).sum()
            lines.append(f"Known labels: {count:,} rows, in column {name!r}.")
        lines += [f"Set aside {name!r}: {reason}." for name, reason in self.set_aside.items()]
        return [Heading(lines[0]), *lines[1:], *self.notes]


# The type of a ``data`` argument. A Polars frame and the result of `read_shards` are accepted too.
type Data = Dataset | pd.DataFrame | np.ndarray | sparse.sparray | sparse.spmatrix | Sequence[Any]


def read_column(frame: pd.DataFrame, name: str, rules: CellRules) -> pd.Series:
    """Return column ``name`` parsed as numbers, strings or dates, with NaN for missing cells."""
    column = Column.from_series(frame[find_column(list(frame.columns), name)], rules)
    if column.cells.dtype.kind == "M" or (column.has_words and column.compute_mean(is_date) > 0.9):
        return as_dates(column)
    if (texts := column.distinct_spellings) is not None:
        return pd.Series(texts[column.codes], name=column.name)
    values, words = column.encoding
    series = pd.Series(values[column.codes], name=column.name)
    return series.map(dict(enumerate(words, 1))) if words else series


def find_column(names: list[str], requested: Any, kind: str = "column") -> str:
    """Return the name that equals ``requested``, or else the only one that matches it loosely.

    A loose match ignores case and surrounding whitespace.
    """
    requested = str(requested)
    if requested in names:
        return requested
    matches = [name for name in names if name.strip().casefold() == requested.strip().casefold()]
    if len(matches) != 1:
        raise build_not_found_error(kind, requested, names)
    return matches[0]


def to_canonical_csr(values: Any) -> sparse.csr_array:
    """Return a CSR matrix with sorted, distinct, non-zero entries. ``values`` is not modified."""
    if values.ndim != 2:
        raise InvalidDataError(
            f"The data has {values.ndim} dimension(s), but needs two: rows × features. "
            "Reshape a single row with x.reshape(1, -1)."
        )
    if values.dtype.kind not in "biuf":
        raise InvalidDataError(f"The data has type {values.dtype}; it needs real numbers.")
    if not sparse.issparse(values):
        nonzero_mask = np.ascontiguousarray(values != 0)
        flat_indices = np.flatnonzero(nonzero_mask)
        indptr = np.searchsorted(flat_indices, np.arange(len(values) + 1) * values.shape[1])
        dtype = np.result_type(values.dtype, np.int8, np.float32 if values.dtype.kind == "f" else 0)
        entries = values.ravel().take(flat_indices).astype(dtype, copy=False)
        column_indices = flat_indices % max(values.shape[1], 1)
        return sparse.csr_array((entries, column_indices, indptr), values.shape)
    matrix = sparse.csr_array(values, dtype=np.int8 if values.dtype.kind == "b" else None)
    if not matrix.has_canonical_format or not matrix.data.all():
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return matrix


def from_matrix(values: Any, features: list[str] | None = None, ids: Any = None) -> Dataset:
    """Build a dataset from a dense or sparse numeric array."""
    matrix = to_canonical_csr(values)
    return Dataset(
        matrix,
        features or [str(column) for column in range(matrix.shape[1])],
        np.arange(matrix.shape[0]) if ids is None else np.asarray(ids),
        named=features is not None,
        schema=Schema(positional=ids is None),
    )
