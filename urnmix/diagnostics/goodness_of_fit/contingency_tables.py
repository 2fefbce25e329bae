"""Observed and expected contingency tables, of response patterns and of pairs of items."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, xlogy

from urnmix.inference.assessment import saturated_model
from urnmix.inference.assessment.imputation import compute_conditional_levels
from urnmix.inference.bound_mixture import BoundMixture


class PatternTable(NamedTuple):
    """The distinct non-blank rows of each group. Unobserved patterns are omitted."""

    row_indices: np.ndarray  # for each pattern, one of the bound model's unique rows that has it
    observed: np.ndarray
    expected: np.ndarray  # observed × the model's probability / the saturated model's

    @property
    def statistics(self) -> np.ndarray:
        """G², and Pearson's χ²."""
        observed, expected = self.observed, np.maximum(self.expected, 1e-300)
        pearson = observed @ (observed / expected - 1)
        return np.array([2 * xlogy(observed, observed / expected).sum(), pearson])


@dataclass(frozen=True)
class TableStatistics:
    """The statistics of fit, defined once so that the data and its replicates are treated alike.

    Attributes
    ----------
    get_level_probabilities : callable
        Maps parameters to each cluster's probability of each level, with shape (K, levels).
    pairs : ndarray (2, pairs)
        The item indices of the pairs to test.
    has_cells : bool
        Whether every item is categorical, so that there is a table of patterns.
    by_group : bool
        Whether each group has its own table of patterns.
    item_order : ndarray (items,), optional
        If present, the saturated model is the sequential one in this order.
    """

    get_level_probabilities: Callable[[np.ndarray], np.ndarray]
    pairs: np.ndarray
    has_cells: bool
    by_group: bool
    item_order: np.ndarray | None

    def tabulate_patterns(self, bound_model: BoundMixture, parameters: np.ndarray) -> PatternTable:
        """Compare each pattern with the saturated model that is fitted to all rows."""
        codes = bound_model.family.matrix.toarray()
        row_weights = bound_model.row_weights * ~bound_model.family.find_blank_rows()
        level_counts = np.diff(bound_model.family.items.bounds)
        log_likelihoods = bound_model.compute_log_likelihoods(parameters)
        weights = np.broadcast_to(
            np.exp(bound_model.compute_log_weights(parameters)), log_likelihoods.shape
        )
        groups = self.get_groups(bound_model)
        tables = []
        for group in np.unique(groups[row_weights > 0]):
            rows = np.flatnonzero((groups == group) & (row_weights > 0))
            first_rows, indices = saturated_model.find_unique_rows(codes[rows])
            first_rows = rows[first_rows]
            observed = np.bincount(indices, row_weights[rows])
            mean_weights = row_weights[rows] @ weights[rows] / observed.sum()
            log_fitted = logsumexp(log_likelihoods[first_rows] + np.log(mean_weights + 1e-300), 1)
            if self.item_order is None:
                log_saturated = saturated_model.fit_saturated(
                    codes[first_rows], observed, level_counts
                )
            else:
                log_saturated = saturated_model.fit_sequential(
                    codes[first_rows], observed, self.item_order
                )
            tables.append((first_rows, observed, observed * np.exp(log_fitted - log_saturated)))
        return PatternTable(*map(np.concatenate, zip(*tables)))

    def get_groups(self, bound_model: BoundMixture) -> np.ndarray:
        """Return the index of the table to which each pattern belongs."""
        if self.by_group:
            return bound_model.mixing.groups  # type: ignore[attr-defined]
        return np.zeros(len(bound_model.counts), int)

    def compute_pair_residuals(
        self, bound_model: BoundMixture, parameters: np.ndarray
    ) -> np.ndarray:
        """Return Pearson's χ² over its degrees of freedom, for each pair's table of all rows.

        A missing answer is distributed over its levels as the model predicts from the rest of the
        row, which is unbiased if it is missing at random. Such a row adds no residual, so χ² is
        scaled to the rows that answer both items.
        """
        items = bound_model.family.items
        row_weights = bound_model.row_weights
        starts = items.bounds[:-1]
        is_answered = items.matrix.toarray() >= 0
        is_complete = is_answered.all(1)
        levels = encode_levels(bound_model)[is_complete]
        observed = (levels.T * row_weights[is_complete]) @ levels
        if not is_complete.all():
            responsibilities = bound_model.e_step(parameters, rows=True).responsibilities[
                ~is_complete
            ]
            completions = self.impute_levels(bound_model, parameters, ~is_complete)
            for levels, cluster_weights in zip(
                completions, responsibilities.T * row_weights[~is_complete]
            ):
                observed += (levels.T * cluster_weights) @ levels
        weights = np.exp(bound_model.compute_log_weights(parameters))
        sizes = row_weights @ np.broadcast_to(weights, (len(row_weights), bound_model.k))
        probabilities = self.get_level_probabilities(parameters)
        expected = probabilities.T * sizes @ probabilities
        terms = (observed - expected) ** 2 / np.maximum(expected, 1e-9)
        chi_squared = np.add.reduceat(np.add.reduceat(terms, starts, 0), starts, 1)
        answered_fractions = (is_answered.T * row_weights) @ is_answered / row_weights.sum()
        free_levels = np.maximum(np.diff(items.bounds) - 1, 1)
        scales = np.outer(free_levels, free_levels) * np.maximum(answered_fractions, 1e-12)
        return np.where(answered_fractions > 0, chi_squared / scales, 0)[tuple(self.pairs)]

    def impute_levels(
        self, bound_model: BoundMixture, parameters: np.ndarray, row_mask: np.ndarray
    ) -> list[np.ndarray]:
        """Return for each cluster the expected level indicators (selected rows, levels)."""
        items = bound_model.family.items
        indicators = encode_levels(bound_model)[row_mask]
        is_missing = items.matrix[row_mask].toarray() < 0
        completions = [
            np.where(is_missing[:, items.block], probabilities, indicators)
            for probabilities in self.get_level_probabilities(parameters)
        ]
        for item in bound_model.family.dependent_items:
            rows = np.flatnonzero(is_missing[:, item])
            if len(rows):
                values = bound_model.family.matrix[row_mask][rows].toarray()
                conditional = compute_conditional_levels(bound_model, parameters, values, item)
                for cluster, levels in enumerate(completions):
                    levels[rows, slice(*items.bounds[item : item + 2])] = conditional[:, cluster]
        return completions


def encode_levels(bound_model: BoundMixture) -> np.ndarray:
    """Return the indicators (patterns, levels) of the observed answers."""
    items = bound_model.family.items
    codes = items.matrix.toarray()
    return codes[:, items.block] == np.arange(items.size) - items.bounds[items.block]
