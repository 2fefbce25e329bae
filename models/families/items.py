"""The base of the binary and categorical families: a sparse design that allows missing values.

The design stores only the levels other than each item's first. The first level's column marks a
missing value instead, and its coefficient cancels that item's term in the offset.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from urnmix.kernels.row_simulation import draw_levels
from urnmix.models.blocks import build_operator, multiply_tables
from urnmix.models.families.conjugate import ConjugateFamily
from urnmix.models.family import build_csr


class ItemFamily(ConjugateFamily):
    """Discrete items. ``matrix`` holds level codes from 0, with -1 for a missing value."""

    has_implicit_first_level = True

    def __init__(self, matrix: sparse.csr_array, block_sizes: np.ndarray, prior: ArrayLike) -> None:
        super().__init__(matrix, block_sizes, prior)
        self.contrasts = self._build_contrasts()
        self._transposed_contrasts = self.contrasts.T

    def _set_rows(self, matrix: sparse.csr_array) -> None:
        super()._set_rows(matrix)
        columns = self.bounds[matrix.indices] + np.maximum(matrix.data, 0)
        self.design = build_csr(np.ones(matrix.nnz, np.int32), columns, matrix.indptr, self.size)
        self.constant = np.zeros(matrix.shape[0])

    def _build_contrasts(self) -> np.ndarray | sparse.csr_array:
        """Return the matrix (size + 1, size) from parameters to the coefficients and the offset.

        The offset is the log probability of a row with every item at its first level. A coefficient
        is the change from the first level to another, or to a missing value.
        """
        levels, first_levels = np.arange(self.size), self.bounds[:-1]
        later_levels = np.delete(levels, first_levels)
        rows = np.concatenate([levels, later_levels, np.full(len(first_levels), self.size)])
        columns = np.concatenate([first_levels[self.block], later_levels, first_levels])
        signs = np.repeat([-1.0, 1.0], self.size)
        return build_operator(signs, rows, columns, (self.size + 1, self.size))

    def natural(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the offset and the coefficients; see `_build_contrasts`."""
        terms = multiply_tables(self.contrasts, parameters)
        return terms[..., -1, :], terms[..., :-1, :]

    def count_levels(self, statistics: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the count of each level in each cluster, including the items' first levels."""
        terms = np.concatenate([statistics, sizes[..., None, :]], -2)
        return np.maximum(multiply_tables(self._transposed_contrasts, terms), 0.0)

    def _build_symbolic_contrasts(self, log_probabilities: Any) -> tuple[Any, Any]:
        """Return `natural` in PyTensor."""
        first_levels = self.bounds[self.block]
        is_stored = (np.arange(self.size) != first_levels)[:, None]
        offset = log_probabilities[self.bounds[:-1]].sum(0)
        return offset, log_probabilities * is_stored - log_probabilities[first_levels]

    def find_blank_rows(self) -> np.ndarray:
        """Mark the rows in which every item is missing."""
        return (self.matrix < 0).sum(1) == self.matrix.shape[1]

    def _count_observed_levels(self, counts: np.ndarray) -> np.ndarray:
        """Return the number of levels of each item that occur in the rows."""
        return np.bincount(self.block, self.compute_pooled_totals(counts) > 0)

    def compute_part_cardinalities(self, counts: np.ndarray) -> np.ndarray:
        """Return the number of observed levels of each varying item in the most complete row."""
        levels_per_item = self._count_observed_levels(counts)
        is_varying = levels_per_item > 1
        is_missing = self.matrix < 0
        row_index = np.where(counts > 0, is_missing @ is_varying.astype(int), np.inf).argmin()
        return levels_per_item[is_varying & ~is_missing[[row_index]].toarray()[0]]

    def find_constant_parameters(self, counts: np.ndarray) -> np.ndarray:
        """Mark the parameters of the items that have fewer than two observed levels."""
        return (self._count_observed_levels(counts) < 2)[self.block]

    def simulate(
        self, parameters: np.ndarray, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> sparse.csr_array:
        """Draw new rows with the missing cells of ``matrix[rows]``."""
        codes = draw_levels(np.exp(parameters), self.bounds, labels, rng)
        if (self.matrix.data >= 0).all():
            return codes
        missing_mask = (self.matrix[rows] < 0).astype(np.int32)
        return sparse.csr_array(codes - codes.multiply(missing_mask) - missing_mask)
