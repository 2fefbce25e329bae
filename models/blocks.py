"""Arithmetic on tables whose rows are divided into blocks, each of which is one simplex.

A table has shape (..., levels, K). Any leading axes are a batch.
"""

import numpy as np
from scipy import sparse

_MAX_DENSE_ENTRIES = 5000  # of a matrix, up to which a dense product is faster than a sparse one


def build_operator(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> np.ndarray | sparse.csr_array:
    """Return the matrix with these entries, dense or sparse as `multiply_tables` is faster."""
    if shape[0] > 1 and shape[0] * shape[1] > _MAX_DENSE_ENTRIES:
        return sparse.csr_array((values, (rows, columns)), shape)
    matrix = np.zeros(shape)
    matrix[rows, columns] = values
    return matrix


def multiply_tables(matrix: np.ndarray | sparse.sparray, tables: np.ndarray) -> np.ndarray:
    """Return ``matrix @ tables``, where ``matrix`` may be sparse and ``tables`` a batch."""
    if isinstance(matrix, np.ndarray) or tables.ndim == 2:
        return matrix @ tables
    columns = np.moveaxis(tables, -2, 0)
    product = matrix @ columns.reshape(len(columns), -1)
    return np.moveaxis(product.reshape(-1, *columns.shape[1:]), 0, -2)


class Blocks:
    """A division of the rows of a table into consecutive blocks of the specified ``sizes``.

    Attributes
    ----------
    bounds : ndarray (blocks + 1,)
        Block b consists of the rows ``bounds[b]:bounds[b + 1]``.
    index : ndarray (levels,)
        The block of each row.
    """

    def __init__(self, sizes: np.ndarray) -> None:
        self.bounds = np.concatenate([[0], np.cumsum(sizes)])
        self.index = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        levels = np.arange(len(self.index))
        shape = len(sizes), len(levels)
        self._indicators = build_operator(np.ones(len(levels)), self.index, levels, shape)

    def compute_totals(self, table: np.ndarray) -> np.ndarray:
        """Return the sum of each block, with shape (..., blocks, K)."""
        return multiply_tables(self._indicators, table)

    def broadcast_to_levels(self, values: np.ndarray) -> np.ndarray:
        """Expand ``values`` (..., blocks, K) so that they broadcast against a table."""
        return values if values.shape[-2] == 1 else values.take(self.index, -2)

    def compute_log_proportions(self, table: np.ndarray) -> np.ndarray:
        """Return log [entry / its block's total], for a ``table`` of positive numbers."""
        proportions = table / self.broadcast_to_levels(self.compute_totals(table))
        return np.log(proportions, out=proportions)

    def compute_log_softmax(self, logits: np.ndarray) -> np.ndarray:
        """Return the log-softmax of ``logits`` within each block."""
        maxima = np.maximum.reduceat(logits, self.bounds[:-1], -2)
        shifted = logits - self.broadcast_to_levels(maxima)
        shifted -= self.broadcast_to_levels(np.log(self.compute_totals(np.exp(shifted))))
        return shifted

    def compute_residuals(self, counts: np.ndarray, log_probabilities: np.ndarray) -> np.ndarray:
        """Return ``counts`` minus their expectation, given the total of each block."""
        totals = self.broadcast_to_levels(self.compute_totals(counts))
        return counts - np.exp(log_probabilities) * totals
