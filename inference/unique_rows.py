"""The unique rows of a sparse matrix, each with the number of times it was observed."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from urnmix.models.family import as_kernel_csr
from urnmix.models.model_data import ModelData

_CHUNK_ENTRIES = 2_000_000  # matrix entries that are converted to 64 bits at once


@dataclass(frozen=True, eq=False, kw_only=True)
class UniqueRows(ModelData):
    """The unique rows of a dataset, with the mapping from the dataset's rows to them.

    Attributes
    ----------
    index : ndarray (dataset rows,)
        The unique row of each row.
    frequency : ndarray (dataset rows,)
        The frequency weight of each row.
    """

    index: np.ndarray
    frequency: np.ndarray

    @classmethod
    def from_index(
        cls,
        matrix: sparse.csr_array,
        index: np.ndarray,
        frequency: np.ndarray,
        **columns: np.ndarray | None,
    ) -> UniqueRows:
        """Build the rows, with ``counts`` summed from ``frequency``."""
        counts = np.bincount(index, frequency, minlength=matrix.shape[0]).astype(float)
        return cls(matrix, counts, index=index, frequency=frequency, **columns)

    @property
    def observations(self) -> np.ndarray:
        """The unique row of each observation, with frequency weights expanded."""
        return np.repeat(self.index, self.frequency)


def deduplicate_rows(
    matrix: sparse.csr_array, frequency: np.ndarray | None = None, **columns: np.ndarray | None
) -> UniqueRows:
    """Return the unique rows of a canonical CSR matrix, in order of first appearance.

    ``columns`` are those of `ModelData`, and rows are equal only if they agree in these too.
    """
    row_count = matrix.shape[0]
    key_columns = {name: column for name, column in columns.items() if column is not None}
    index, first_rows = find_unique_rows(matrix, list(key_columns.values()))
    if len(first_rows) < row_count:
        matrix = matrix[first_rows]
    return UniqueRows.from_index(
        as_kernel_csr(matrix),
        index,
        np.ones(row_count, np.int64) if frequency is None else frequency.astype(np.int64),
        **{name: column[first_rows] for name, column in key_columns.items()},
    )


def find_unique_rows(
    matrix: sparse.csr_array, key_columns: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each row's unique row, and the first occurrence of each unique row.

    Rows are equal only if they also agree in all ``key_columns``.
    """
    matrix = as_kernel_csr(matrix)
    row_count, column_count = matrix.shape
    key_codes = np.zeros(row_count, np.int64)
    if key_columns:
        for column in np.column_stack(key_columns).T:
            level_codes, levels = pd.factorize(column, use_na_sentinel=False)
            key_codes = pd.factorize(key_codes * len(levels) + level_codes)[0]
    # A short row of small integers is encoded exactly, as the digits of one integer.
    radix = float(matrix.data.max(initial=0)) - float(matrix.data.min(initial=0)) + 1
    code_bits = column_count * np.log2(radix) + np.log2(key_codes.max(initial=0) + 1)
    if matrix.dtype.kind != "f" and code_bits < 62:
        dtype = np.int32 if code_bits < 31 else np.int64  # int32 avoids converting the matrix
        powers = int(radix) ** np.arange(column_count + 1)
        return _index_by_code(matrix, key_codes, powers.astype(dtype))
    # Other rows are hashed, with new multipliers if two different rows have the same hash.
    rng = np.random.default_rng(0)
    while True:
        multipliers = rng.integers(2**63, size=column_count + 1) | 1
        index, first_rows = _index_by_code(matrix, key_codes, multipliers)
        repeats = np.flatnonzero(first_rows[index] != np.arange(row_count))
        originals = first_rows[index[repeats]]
        have_equal_keys = np.array_equal(key_codes[repeats], key_codes[originals])
        if have_equal_keys and not (matrix[repeats] != matrix[originals]).nnz:
            return index, first_rows


def _index_by_code(
    matrix: sparse.csr_array, key_codes: np.ndarray, multipliers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `find_unique_rows` by each row's product with ``multipliers``, modulo 2**64."""
    codes = key_codes * multipliers[-1]
    row_count = len(codes)
    step = max(row_count * _CHUNK_ENTRIES // max(matrix.nnz, 1), 1)
    for start in range(0, row_count, step):
        indptr = matrix.indptr[start : start + step + 1]
        entries = slice(indptr[0], indptr[-1])
        values = matrix.data[entries]
        if values.dtype.kind == "f":  # a float's low bits are often 0, so mix in its high bits
            values = values.view(np.int64) ^ (values.view(np.int64) >> 32)
        arrays = values, matrix.indices[entries], indptr - indptr[0]
        chunk = sparse.csr_array(arrays, (len(indptr) - 1, matrix.shape[1]))
        codes[start : start + step] += chunk @ multipliers[:-1]
    index, unique_codes = pd.factorize(codes)
    first_rows = np.full(len(unique_codes), row_count)
    np.minimum.at(first_rows, index, np.arange(row_count))
    return index, first_rows


def expand_counts(counts: np.ndarray) -> np.ndarray:
    """Return the unique row of each observation: index i, repeated ``counts[i]`` times."""
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts.astype(np.int64))
