"""Score tests of fit under a survey design (after Rao and Scott, 1981).

A test checks whether some functions of a row have the mean that the model implies. Its statistic is
the squared length of their weighted total, in the metric in which it would be χ² under simple
random sampling. The design's covariance of that total gives the second-order correction.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from urnmix.diagnostics.goodness_of_fit.contingency_tables import TableStatistics
from urnmix.diagnostics.goodness_of_fit.table_bootstrap import TableSimulator
from urnmix.inference.assessment.fisher_information import compute_row_scores
from urnmix.inference.bound_mixture import BoundMixture

_REFERENCE_ROWS = 10_000, 50_000  # simulated from the model, to fix the metric
# A direction is tested only if its variance exceeds that of a cell with this expected count.
_MIN_SAMPLE_ROWS = 1.0
_MIN_REFERENCE_ROWS = 8.0
_TABLE_FUNCTION_COUNT = 128
_MAX_INTERACTION_ORDER = 4  # of the functions of a table that has more cells than functions


class ScoreTest(NamedTuple):
    """A statistic divided by its dimension, and the mean and dispersion of its design effects."""

    mean_square: float
    design_effect: float  # NaN if nothing is left to test
    numerator_df: float
    design_df: float

    def compute_p_value(self) -> float:
        """Return the p-value. An empty cell has no sample variance, so the effect is at least 1."""
        ratio = self.mean_square / np.fmax(self.design_effect, 1)
        return float(fdtrc(self.numerator_df, self.numerator_df * self.design_df, ratio))


def smooth_design_effects(tests: list[ScoreTest]) -> list[ScoreTest]:
    """Move each design effect halfway to the tests' mean, but lower none by over a quarter.

    The estimate for one pair of items is noisy, and it is lowest just when the residual is
    negative. Averaging quarters its variance.
    """
    effects = [test.design_effect for test in tests if not np.isnan(test.design_effect)]
    mean_effect = float(np.mean(effects or 1.0))
    return [
        test._replace(
            design_effect=max((test.design_effect + mean_effect) / 2, 0.75 * test.design_effect),
            design_df=test.design_df * min(len(effects) or 1, 4),
        )
        for test in tests
    ]


class ScoredTable:
    """A table with the model's scores at ``parameters``, and the functions of its rows to test."""

    def __init__(
        self, bound_model: BoundMixture, parameters: np.ndarray, statistics: TableStatistics
    ) -> None:
        self.bound_model = bound_model
        self.parameters = parameters
        self.statistics = statistics
        self.fractions = bound_model.row_weights / bound_model.row_weights.sum()
        self.scores = np.vstack(
            [scores for _, scores in compute_row_scores(bound_model, parameters)]
        )

    def compute_whitening(self, functions: np.ndarray, min_variance: float) -> np.ndarray:
        """Return the map to orthonormal functions, without directions of negligible variance."""
        variances, eigenvectors = np.linalg.eigh((functions.T * self.fractions) @ functions)
        retained = variances > min_variance
        return eigenvectors[:, retained] / np.sqrt(variances[retained])

    @cached_property
    def _terms(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Weights and level probabilities of a signed mixture of independent items.

        It is a row's distribution given its answers, minus that given only its covariates. The
        mean of any function under it has expectation 0 if answers are missing at random.
        """
        bound_model = self.bound_model
        row_mask = np.ones(len(self.fractions), bool)
        completions = self.statistics.impute_levels(bound_model, self.parameters, row_mask)
        responsibilities = bound_model.e_step(self.parameters, rows=True).responsibilities
        priors = np.exp(bound_model.compute_log_weights(self.parameters))
        probabilities = self.statistics.get_level_probabilities(self.parameters)[:, None]
        return [*zip(responsibilities.T, completions), *zip(-priors.T, probabilities)]

    def build_pair_functions(self, pair: np.ndarray) -> np.ndarray:
        """Return the centered indicators of the cells of two items' table."""
        bounds = self.bound_model.family.items.bounds
        rows, columns = (slice(bounds[item], bounds[item + 1]) for item in pair)
        functions = sum(
            weights[:, None, None] * levels[:, rows, None] * levels[:, None, columns]
            for weights, levels in self._terms
        )
        return np.reshape(functions, (len(self.fractions), -1))

    def build_table_functions(self) -> np.ndarray:
        """Return centered random Fourier functions of the row, which span a small table's cells."""
        rng = np.random.default_rng(0)
        items = self.bound_model.family.items
        frequency_count = _TABLE_FUNCTION_COUNT // 2
        item_count = len(items.bounds) - 1
        angles = 2 * np.pi * rng.random((items.size, frequency_count))
        if np.log(np.diff(items.bounds)).sum() > np.log(_TABLE_FUNCTION_COUNT) + 1e-9:
            ranks = rng.random((item_count, frequency_count)).argsort(0)
            angles *= (ranks < _MAX_INTERACTION_ORDER)[items.block]
        phases = np.exp(1j * angles)
        functions = np.zeros((len(self.fractions), frequency_count), complex)
        for weights, levels in self._terms:
            product = weights[:, None].astype(complex)
            for start, stop in pairwise(items.bounds):
                product = product * (levels[:, start:stop] @ phases[start:stop])
            functions += product
        groups = self.statistics.get_groups(self.bound_model)
        functions *= np.exp(2j * np.pi * rng.random((groups.max() + 1, frequency_count)))[groups]
        return np.hstack([functions.real, functions.imag]) / math.sqrt(frequency_count)


class DesignTester:
    """Tests the maximum likelihood fit ``parameters`` of a survey's table.

    The rows ``fixed_rows`` of the parameters were set by the null hypothesis, and not estimated.
    """

    def __init__(
        self,
        bound_model: BoundMixture,
        parameters: np.ndarray,
        statistics: TableStatistics,
        fixed_rows: range = range(0),
    ) -> None:
        row_count = bound_model.n_observations
        copy_count = math.ceil(np.clip(10 * row_count, *_REFERENCE_ROWS) / row_count)
        min_reference_variance = _MIN_REFERENCE_ROWS / (copy_count * row_count)
        self._min_variance = max(_MIN_SAMPLE_ROWS / row_count, min_reference_variance)
        data = bound_model.data.with_columns(
            survey_weights=None, sampling_unit_index=None, stratum_index=None
        )
        unweighted_model = replace(bound_model, data=data.with_counts(data.counts * copy_count))
        simulator = TableSimulator(unweighted_model, statistics.has_cells)
        reference = simulator.simulate(parameters, np.random.default_rng(0))
        self.sample = ScoredTable(bound_model, parameters, statistics)
        self.reference = ScoredTable(reference, parameters, statistics)
        is_estimated = np.repeat(
            [row not in fixed_rows for row in range(bound_model.size)], bound_model.k
        )
        whitening = self.reference.compute_whitening(
            self.reference.scores[:, is_estimated], min_reference_variance / 4
        )
        self._sample_scores = self.sample.scores[:, is_estimated] @ whitening
        self._reference_scores = self.reference.scores[:, is_estimated] @ whitening

    def run_test(self, build_functions: Callable[[ScoredTable], np.ndarray]) -> ScoreTest:
        """Test functions (patterns, functions) that have mean 0 and a norm of about 1 in a row."""
        sample, reference = self.sample, self.reference
        bound_model = sample.bound_model
        assert bound_model.data.survey_weights is not None
        # The regression on the scores is fitted to the reference; it would overfit the sample.
        functions = build_functions(reference)
        regression_coefficients = (self._reference_scores.T * reference.fractions) @ functions
        whitening = reference.compute_whitening(
            functions - self._reference_scores @ regression_coefficients, self._min_variance
        )
        design = bound_model.sampling_design
        total_weight = bound_model.row_weights.sum()
        design_df = design.estimate_degrees_of_freedom(
            bound_model.counts, bound_model.data.survey_weights
        )
        dimension = whitening.shape[1]
        if not dimension:
            return ScoreTest(0.0, np.nan, 1.0, design_df)
        functions = (
            build_functions(sample) - self._sample_scores @ regression_coefficients
        ) @ whitening
        means = sample.fractions @ functions
        deviations = (functions - means) * bound_model.data.survey_weights[:, None]
        effects = design.compute_total_covariance([(slice(None), deviations)], bound_model.counts)
        effects /= total_weight
        trace = np.trace(effects)
        # Each unit's product with itself inflates the sum of the squared eigenvalues.
        self_products = trace**2 * design.measure_concentration(deviations, bound_model.counts)
        squares = (np.square(effects).sum() - self_products) * design_df / max(design_df - 1, 1)
        numerator_df = np.clip(trace**2 / max(squares, 1e-300), 1, dimension)
        mean_square = total_weight * (means @ means) / dimension
        return ScoreTest(mean_square, trace / dimension, float(numerator_df), design_df)
