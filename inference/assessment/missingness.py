"""An estimated missing-at-random mechanism, for simulating the missing cells of a table of items.

Items are ordered by their missing rate. Whether an item is missing is predicted by a
classification tree from the covariates and from the items before it, as they were observed. The
mechanism is thus missing at random by construction, and it reproduces skip patterns exactly.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

_MAX_DEPTH = 6
_MAX_THRESHOLDS = 8  # for a numeric covariate


class Split(NamedTuple):
    """A tree node that tests ``value == threshold`` for an item, and ``<=`` for a covariate."""

    column: int
    threshold: float
    if_true: Split | float  # a leaf holds the probability that the item is missing
    if_false: Split | float


class MissingnessModel(NamedTuple):
    """A tree for each item that has missing cells, in the order in which they are applied."""

    item_count: int
    trees: dict[int, Split | float]

    def compute_probabilities(self, item: int, predictors: np.ndarray) -> np.ndarray:
        """Return P(item is missing) for rows of level codes followed by covariates."""

        def evaluate_node(node: Split | float) -> np.ndarray:
            if not isinstance(node, Split):
                return np.full(len(predictors), node)
            matches = _apply_split(predictors, node.column, node.threshold, self.item_count)
            return np.where(matches, evaluate_node(node.if_true), evaluate_node(node.if_false))

        return evaluate_node(self.trees[item])

    def delete_cells(
        self,
        codes: np.ndarray,
        covariates: np.ndarray,
        counts: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draw the missing cells of complete rows, each of which occurs ``counts`` times.

        Returns the source row of each resulting row, its missing mask, and its count.
        """
        source_rows = np.arange(len(codes))
        predictors = np.column_stack([codes, covariates])
        for item in self.trees:
            missing_counts = rng.binomial(counts, self.compute_probabilities(item, predictors))
            counts = np.concatenate([counts - missing_counts, missing_counts])
            is_missing, rows = np.divmod(np.flatnonzero(counts), len(predictors))
            source_rows = source_rows[rows]
            predictors = predictors[rows]
            counts = counts[counts > 0]
            predictors[is_missing > 0, item] = -1
        return source_rows, predictors[:, : self.item_count] < 0, counts


def order_by_missing_rate(codes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the item indices, beginning with the most completely observed."""
    return np.argsort(counts @ (codes < 0), kind="stable")


def fit_missingness(
    codes: np.ndarray, covariates: np.ndarray, counts: np.ndarray
) -> MissingnessModel:
    """Estimate the mechanism from level codes (rows, items), in which -1 is missing."""
    item_count = codes.shape[1]
    predictors = np.column_stack([codes, covariates])
    tests: list[tuple[int, float]] = []
    for column in range(item_count, predictors.shape[1]):
        quantiles = np.linspace(0, 1, _MAX_THRESHOLDS + 2)[1:-1]
        thresholds = np.quantile(predictors[:, column], quantiles, method="lower")
        tests += [(column, threshold) for threshold in np.unique(thresholds)]
    outcomes = [_apply_split(predictors, *test, item_count) for test in tests]
    trees = {}
    for item in order_by_missing_rate(codes, counts).tolist():
        is_missing = codes[:, item] < 0
        if is_missing.any():
            outcome_table = np.array(outcomes, bool).reshape(len(tests), len(codes))
            trees[item] = _fit_tree(tests, outcome_table, is_missing, counts, _MAX_DEPTH)
        for level in np.unique(codes[:, item]):
            tests.append((item, level))
            outcomes.append(codes[:, item] == level)
    return MissingnessModel(item_count, trees)


def _apply_split(
    predictors: np.ndarray, column: int, threshold: float, item_count: int
) -> np.ndarray:
    values = predictors[:, column]
    return values == threshold if column < item_count else values <= threshold


def _fit_tree(
    tests: list[tuple[int, float]],
    outcomes: np.ndarray,
    is_missing: np.ndarray,
    counts: np.ndarray,
    max_depth: int,
) -> Split | float:
    """Split on the best of ``tests`` while its likelihood-ratio statistic exceeds a BIC penalty."""
    total, missing_total = counts.sum(), counts @ is_missing
    if not max_depth or not tests or missing_total in (0, total):
        return float(missing_total / total)
    sizes, missing_sizes = outcomes @ counts, outcomes @ (counts * is_missing)
    gains = (
        _compute_log_likelihood(missing_sizes, sizes)
        + _compute_log_likelihood(missing_total - missing_sizes, total - sizes)
        - _compute_log_likelihood(missing_total, total)
    )
    best = int(gains.argmax())
    if 2 * gains[best] < np.log(total) + 2 * np.log(len(tests)):
        return float(missing_total / total)
    children = [
        _fit_tree(tests, outcomes[:, rows], is_missing[rows], counts[rows], max_depth - 1)
        for rows in (outcomes[best], ~outcomes[best])
    ]
    return Split(*tests[best], *children)


def _compute_log_likelihood(successes: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Return the maximum of a binomial log-likelihood."""
    failures = trials - successes
    return xlogy(successes, successes) + xlogy(failures, failures) - xlogy(trials, trials)
