"""Replicates of a table of items, with its missingness mechanism."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from urnmix.inference.assessment.imputation import remove_missing, to_sparse
from urnmix.inference.assessment.missingness import MissingnessModel, fit_missingness
from urnmix.inference.assessment.saturated_model import build_incidence_matrix
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.unique_rows import expand_counts, find_unique_rows

_ROWS_PER_CELL = 4  # above this ratio, drawing every cell's count is cheaper than drawing rows
_MAX_RANKED_CELLS = 1024


@dataclass(frozen=True)
class TableSimulator:
    """Simulates replicates of a table, at a cost that scales with its number of unique rows.

    Attributes
    ----------
    bound_model : BoundMixture
        The model, bound to the observed table.
    has_cells : bool
        Whether every item is categorical, so that the possible rows can be listed.
    """

    bound_model: BoundMixture
    has_cells: bool

    @cached_property
    def _covariates(self) -> np.ndarray:
        data = self.bound_model.data
        columns = [column for column in (data.covariates, data.group_index) if column is not None]
        return np.column_stack([data.counts, *columns])[:, 1:]

    @cached_property
    def _profiles(self) -> np.ndarray:
        """An index that is equal for unique rows with the same covariates and group."""
        return np.unique(self._covariates, axis=0, return_inverse=True)[1]

    @cached_property
    def missingness(self) -> MissingnessModel:
        """The missingness model, fitted to the observed table."""
        counts = self.bound_model.counts
        codes = self.bound_model.family.items.matrix.toarray()
        return fit_missingness(codes[counts > 0], self._covariates[counts > 0], counts[counts > 0])

    @cached_property
    def _level_counts(self) -> np.ndarray:
        return np.diff(self.bound_model.family.items.bounds)

    @cached_property
    def _complete_data_model(self) -> BoundMixture:
        return remove_missing(self.bound_model)

    @property
    def cell_count(self) -> float:
        """The number of possible complete rows."""
        return float(np.exp(min(np.log(self._level_counts).sum(), 600)).round())

    @property
    def row_count(self) -> float:
        """The cost of `simulate` in rows: that of drawing rows, or cell counts if it is lower."""
        cell_cost = _ROWS_PER_CELL * self.cell_count * (self._profiles.max() + 1)
        return min(self.bound_model.n_observations, cell_cost if self.has_cells else np.inf)

    def simulate(self, parameters: np.ndarray, rng: np.random.Generator) -> BoundMixture:
        """Return the model bound to one replicate table of independent rows."""
        draw = (
            self._draw_cells
            if self.row_count < self.bound_model.n_observations
            else self._draw_rows
        )
        values, source_rows, counts = draw(parameters, rng)
        if self.missingness.trees:
            codes = self.bound_model.family.rebind(
                to_sparse(values, self.bound_model)
            ).items.matrix.toarray()
            rows, is_missing, counts = self.missingness.delete_cells(
                codes, self._covariates[source_rows], counts, rng
            )
            values, source_rows = np.where(is_missing, -1, values[rows]), source_rows[rows]
        matrix = to_sparse(values, self.bound_model)
        indices, first_rows = find_unique_rows(matrix, [self._profiles[source_rows]])
        matrix = to_sparse(values[first_rows], self.bound_model)
        return self.bound_model.with_matrix(
            matrix, source_rows[first_rows], np.bincount(indices, counts)
        )

    def _list_cells(self) -> np.ndarray:
        return np.indices(self._level_counts.tolist()).reshape(len(self._level_counts), -1).T

    def _draw_cells(self, parameters: np.ndarray, rng: np.random.Generator) -> tuple:
        """Return the complete rows, the index of a source row for each, and multinomial counts."""
        bound_model = self.bound_model
        cells = self._list_cells()
        source_rows = np.unique(self._profiles, return_index=True)[1]
        cell_model = bound_model.with_matrix(
            to_sparse(cells, bound_model), np.zeros(len(cells), int), cells[:, 0]
        )
        weights = np.exp(bound_model.compute_log_weights(parameters))
        weights = np.broadcast_to(weights, (len(bound_model.counts), bound_model.k))[source_rows]
        probabilities = weights @ np.exp(cell_model.compute_log_likelihoods(parameters)).T
        sizes = np.bincount(self._profiles, bound_model.counts).astype(np.int64)
        counts = rng.multinomial(sizes, probabilities / probabilities.sum(1, keepdims=True))
        profile_indices, cell_indices = counts.nonzero()
        return cells[cell_indices], source_rows[profile_indices], counts[counts > 0]

    def _draw_rows(self, parameters: np.ndarray, rng: np.random.Generator) -> tuple:
        """Return one complete row for each observation, its source row index, and a count of 1."""
        source_rows = expand_counts(self.bound_model.counts)
        values = self._complete_data_model.simulate_rows(parameters, source_rows, rng)[0].toarray()
        return values, source_rows, np.ones(len(source_rows), np.int64)

    def count_saturated_parameters(self) -> float:
        """Return how many parameters of the saturated model the missing cells leave identified."""
        if not self.missingness.trees or self.cell_count > _MAX_RANKED_CELLS:
            return self.cell_count - 1
        rng = np.random.default_rng(0)
        cells = self._list_cells()
        covariates = self._covariates[rng.integers(len(self._covariates), size=len(cells))]
        counts = np.full(len(cells), 200)
        rows, is_missing, _ = self.missingness.delete_cells(cells, covariates, counts, rng)
        incidence = build_incidence_matrix(
            np.where(is_missing, -1, cells[rows]), self._level_counts
        )
        return float(np.linalg.matrix_rank((incidence.T @ incidence).toarray(), hermitian=True) - 1)
