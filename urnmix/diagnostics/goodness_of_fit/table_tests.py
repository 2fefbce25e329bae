"""Tests of a mixture against its table of items: by bootstrap, or by a survey's design."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from urnmix.diagnostics.goodness_of_fit.contingency_tables import TableStatistics
from urnmix.diagnostics.goodness_of_fit.design_tests import (
    DesignTester,
    ScoredTable,
    smooth_design_effects,
)
from urnmix.diagnostics.goodness_of_fit.table_bootstrap import TableSimulator
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.em.multistart import search_optimum
from urnmix.inference.em.options import EFFORTS, EMOptions, should_use_threads
from urnmix.inference.parallel import executor, progress

_REFIT_OPTIONS = EMOptions(
    "ml",
    EFFORTS["low"]._replace(restarts=1),
    random_starts_only=True,
    tolerance=1e-8,
    max_iterations=1000,
)


class TableTests(NamedTuple):
    """Tests whose statistics are G², Pearson's χ², and then the residual of each pair."""

    statistics: TableStatistics
    simulator: TableSimulator

    def compute_statistics(self, bound_model: BoundMixture, parameters: np.ndarray) -> np.ndarray:
        """Return the statistics of a table. The first two are 0 if some items are numeric."""
        overall = np.zeros(2)
        if self.statistics.has_cells:
            overall = self.statistics.tabulate_patterns(bound_model, parameters).statistics
        return np.concatenate(
            [overall, self.statistics.compute_pair_residuals(bound_model, parameters)]
        )

    def compute_p_values(
        self, parameters: np.ndarray, replicate_count: int, rng: np.random.Generator
    ) -> pd.DataFrame:
        """Return each ``statistic``, its ``p``, and for a pair the corrected ``p_any``."""
        bound_model = self.simulator.bound_model
        observed = self.compute_statistics(bound_model, parameters)
        if bound_model.data.survey_weights is None:
            simulated = self._simulate_statistics(parameters, replicate_count, rng)
            p_values = _compute_tail_probabilities(simulated, observed)
            max_residuals = simulated[:, 2:].max(1, initial=0)
            p_any = _compute_tail_probabilities(max_residuals[:, None], observed)
        else:
            p_values = self._test_under_design(parameters)
            p_any = 1 - (1 - p_values) ** max(len(observed) - 2, 1)  # Šidák's correction
        return pd.DataFrame({"statistic": observed, "p": p_values, "p_any": p_any})

    def _simulate_statistics(
        self, parameters: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        def run_replicate(replicate_rng: np.random.Generator) -> np.ndarray:
            replicate = self.simulator.simulate(parameters, replicate_rng)
            with progress.suppress_progress():
                refit = search_optimum(replicate, _REFIT_OPTIONS, replicate_rng, [parameters]).best
            return self.compute_statistics(replicate, refit.parameters)

        tasks = zip(rng.spawn(count))
        use_threads = should_use_threads(self.simulator.bound_model)
        draws = executor.map_with_progress(
            "Bootstrapping the table", run_replicate, tasks, use_threads
        )
        return np.reshape(draws, (count, 2 + self.statistics.pairs.shape[1]))

    def _test_under_design(self, parameters: np.ndarray) -> np.ndarray:
        """Return score tests' p-values. G² and χ² share one, to which both are equivalent."""
        tester = DesignTester(self.simulator.bound_model, parameters, self.statistics)
        overall = tester.run_test(ScoredTable.build_table_functions).compute_p_value()
        pair_tests = [
            tester.run_test(partial(ScoredTable.build_pair_functions, pair=pair))
            for pair in self.statistics.pairs.T
        ]
        pair_p_values = [test.compute_p_value() for test in smooth_design_effects(pair_tests)]
        return np.array([overall, overall, *pair_p_values])

    def compute_predictive_p_values(
        self, draws: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return posterior predictive p-values of the statistics, from parameter ``draws``."""

        def compare_replicate(parameters: np.ndarray, draw_rng: np.random.Generator) -> np.ndarray:
            replicate = self.simulator.simulate(parameters, draw_rng)
            observed = self.compute_statistics(self.simulator.bound_model, parameters)
            return self.compute_statistics(replicate, parameters) >= observed

        return np.mean(
            executor.map_with_progress(
                "Simulating", compare_replicate, zip(draws, rng.spawn(len(draws)))
            ),
            0,
        )


def _compute_tail_probabilities(simulated: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return Monte Carlo p-values, or NaN if there are no ``simulated`` (draws, statistics)."""
    if not len(simulated):
        return np.full(len(observed), np.nan)
    return (1 + (simulated >= observed - 1e-9).sum(0)) / (1 + len(simulated))
