"""Likelihood-ratio tests of equal mixing weights and equal item parameters across groups."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import chdtrc

from urnmix.diagnostics.goodness_of_fit.contingency_tables import TableStatistics
from urnmix.diagnostics.goodness_of_fit.design_tests import DesignTester, ScoredTable
from urnmix.inference.assessment.identification import count_unidentified_directions
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.em.initialization import initialize_from_responsibilities
from urnmix.inference.em.options import EMOptions
from urnmix.models.families.categorical import Categorical
from urnmix.models.families.items import ItemFamily
from urnmix.models.family import as_kernel_csr
from urnmix.models.mixing.hierarchical import HierarchicalMixing
from urnmix.specifications.model_frame import ModelFrame

MAX_TESTED_GROUPS = 30  # beyond this, groups are too many or too small for the χ² distribution
_ML_OPTIONS = EMOptions("ml", tolerance=1e-10)


def run_invariance_tests(
    model_frame: ModelFrame, parameters: np.ndarray, statistics: TableStatistics
) -> pd.DataFrame:
    """Return the invariance tests at the maximum-likelihood ``parameters``.

    The p-values of single items have Holm's correction.
    """
    bound_model = model_frame.bound_mixture
    groups = model_frame.data.group_index
    group_count = len(model_frame.encoder.group_names)
    state = bound_model.e_step(parameters, rows=True)

    def maximize_log_likelihood(
        model: BoundMixture, rows: np.ndarray | slice = slice(None)
    ) -> float:
        """Return NaN if ``model`` has more parameters than the fit and is not identified."""
        initial_parameters = initialize_from_responsibilities(model, state.responsibilities[rows])
        log_likelihood = _ML_OPTIONS.run_em(model, initial_parameters).objective
        if model.n_free > bound_model.n_free and count_unidentified_directions(model):
            return np.nan
        return log_likelihood

    assert isinstance(bound_model.mixing, HierarchicalMixing)
    pooled = replace(bound_model, mixing=bound_model.mixing.shared)
    # Each test has a gain in log-likelihood and its degrees of freedom.
    gain = state.log_likelihood - maximize_log_likelihood(pooled)
    tests = {"same shares": (gain, (group_count - 1) * (bound_model.k - 1))}
    separate_log_likelihood = 0.0
    for group in range(group_count):
        counts = bound_model.counts * (groups == group)
        group_model = pooled.subsample_rows(counts)
        if count_unidentified_directions(group_model):
            separate_log_likelihood += np.nan
        elif counts.any():
            separate_log_likelihood += maximize_log_likelihood(group_model, counts > 0)
    degrees_of_freedom = (group_count - 1) * (
        bound_model.k * bound_model.family.n_free + (bound_model.k - 1) * (pooled.mixing.size - 1)
    )
    tests["all items alike"] = separate_log_likelihood - state.log_likelihood, degrees_of_freedom
    family = bound_model.family
    if isinstance(family, ItemFamily):
        codes = family.matrix.toarray()
        level_counts = np.diff(family.bounds)
        for item, name in enumerate(model_frame.encoder.features):
            # Replace the item by one copy for each group, which is missing in the other groups.
            in_group = groups[:, None] == np.arange(group_count)  # type: ignore[index]
            copies = np.where(in_group, codes[:, [item]], -1)
            matrix = as_kernel_csr(sparse.csr_array(np.hstack([np.delete(codes, item, 1), copies])))
            relaxed_family = Categorical(
                matrix,
                np.append(np.delete(level_counts, item), [level_counts[item]] * group_count),
                1.0,
            )
            gain = (
                maximize_log_likelihood(replace(bound_model, family=relaxed_family))
                - state.log_likelihood
            )
            # A trailing space distinguishes an item that has the name of another test.
            test_name = f"{name} " if name in tests else f"{name}"
            tests[test_name] = gain, (group_count - 1) * bound_model.k * (level_counts[item] - 1)
    table = pd.DataFrame.from_dict(tests, "index", columns=["statistic", "df"]).rename_axis("test")
    table["statistic"] = 2 * table["statistic"].clip(lower=0)
    p_values = np.where(table["df"] > 0, chdtrc(table["df"], table["statistic"]), np.nan)
    if bound_model.data.survey_weights is not None:
        pooled_parameters = _ML_OPTIONS.run_em(
            pooled, initialize_from_responsibilities(pooled, state.responsibilities)
        ).parameters
        design_p_values = _test_under_design(bound_model, parameters, pooled_parameters, statistics)
        p_values = np.where(np.isnan(p_values), np.nan, design_p_values)
    order = 2 + np.argsort(p_values[2:])
    p_values[order] = np.minimum(
        np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)), 1
    )
    return table.assign(p=p_values)


def _test_under_design(
    bound_model: Any,
    parameters: np.ndarray,
    pooled_parameters: np.ndarray,
    statistics: TableStatistics,
) -> list[float]:
    """Return each test's p-value, from its null model's scores within each group."""
    group_count = len(bound_model.mixing.sizes)
    offset = bound_model.mixing.size
    shared_size = bound_model.mixing.shared.size
    equal_factors = np.full((group_count, bound_model.k), -np.log(bound_model.k))
    null_parameters = np.insert(pooled_parameters, [shared_size], equal_factors, axis=0)
    pooled = DesignTester(bound_model, null_parameters, statistics, range(shared_size, offset))
    grouped = DesignTester(bound_model, parameters, statistics)

    def test_parameters(tester: DesignTester, start: int, stop: int) -> float:
        def build_functions(table: ScoredTable) -> np.ndarray:
            scores = table.scores[:, start * bound_model.k : stop * bound_model.k]
            in_group = np.eye(group_count)[table.bound_model.mixing.groups]  # type: ignore[attr-defined]
            return (in_group[:, :, None] * scores[:, None]).reshape(len(scores), -1)

        return tester.run_test(build_functions).compute_p_value()

    p_values = [test_parameters(pooled, 0, 1), test_parameters(grouped, offset, bound_model.size)]
    if isinstance(bound_model.family, ItemFamily):
        spans = pairwise(offset + bound_model.family.bounds)
        p_values += [test_parameters(grouped, *span) for span in spans]
    return p_values
