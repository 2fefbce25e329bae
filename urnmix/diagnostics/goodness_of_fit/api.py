"""`goodness_of_fit`: the statistics that a latent class study reports."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import chdtrc

from urnmix.data.dataset import Data
from urnmix.diagnostics.goodness_of_fit.contingency_tables import PatternTable, TableStatistics
from urnmix.diagnostics.goodness_of_fit.measurement_invariance import (
    MAX_TESTED_GROUPS,
    run_invariance_tests,
)
from urnmix.diagnostics.goodness_of_fit.result import Goodness
from urnmix.diagnostics.goodness_of_fit.table_bootstrap import TableSimulator
from urnmix.diagnostics.goodness_of_fit.table_tests import TableTests
from urnmix.errors import UnsupportedCombinationError, validate_integer
from urnmix.fitting.execution_context import resolve_seed, use_execution_context
from urnmix.inference.assessment import fisher_information, information_criteria, saturated_model
from urnmix.inference.assessment.missingness import order_by_missing_rate
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.em.options import EMOptions
from urnmix.inference.partitions import match_clusters
from urnmix.postestimation.row_likelihoods import reject_mismatched_design
from urnmix.preprocessing.binning import MISSING_LABEL
from urnmix.results.cluster_result import ClusterResult
from urnmix.results.input_notes import describe_identification, describe_inputs
from urnmix.results.mixture_fit import MixtureFit
from urnmix.results.naming import as_cluster_result
from urnmix.results.stability import Stability
from urnmix.results.sweep import Sweep
from urnmix.specifications.model_frame import ModelFrame
from urnmix.utils.intervals import get_interval_quantiles
from urnmix.utils.memory import require_memory

_MAX_PARAMETERS = 4000
_MAX_LEVELS = 1000


def goodness_of_fit(
    result: MixtureFit | xr.DataTree | Sweep | Stability,
    data: Data | None = None,
    *,
    k: int | None = None,
    replicates: int = 200,
    seed: int | None = None,
    jobs: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Goodness:
    """Test a mixture of items against its contingency table, and compute standard errors.

    ::

        G² = 2 Σ observed × log(observed / expected)        χ² = Σ (observed − expected)² / expected

    With missing answers, the model is compared with a saturated model that is fitted to all rows,
    which is valid if they are missing at random. The p-values follow any survey design. Everything
    is computed at the maximum likelihood; a posterior adds its estimates and predictive p-values.

    Parameters
    ----------
    result : Fit, DataTree, Sweep or Stability
    data : optional
        A result stores its data, so ``data`` must be the same if it is passed.
    k : int, optional
        For a sweep; ``best_k`` by default.
    replicates : int
        The number of parametric bootstrap replicates; 0 for none. A test at the 5% level needs
        at least 19. A survey design has score tests instead.
    seed, jobs, client, progress
        As in `fit_em`. The seed defaults to the result's.

    Returns
    -------
    Goodness

    References
    ----------
    Linzer and Lewis (2011), poLCA: an R package for polytomous variable latent class analysis.
    Rao and Scott (1981), The analysis of categorical data from complex sample surveys.
    Oberski, van Kollenburg and Vermunt (2013), A Monte Carlo evaluation of three methods to detect
    local dependence in binary data latent class models.

    Examples
    --------
    >>> answers = [[1, 1, 1, 1]] * 30 + [[0, 0, 0, 0]] * 30
    >>> result = um.goodness_of_fit(um.fit_em(um.BernoulliMixture(1), answers), replicates=0)
    >>> round(result.g_squared, 1), result.degrees_of_freedom
    (249.5, 11)
    """
    clustering = _validate_result(result, k)
    reject_mismatched_design(clustering, clustering.match_dataset(data))
    model_frame = clustering.model_frame
    fitted_model = clustering.fitted_model
    replicate_count = validate_integer("replicates", replicates, 0)
    bound_model = model_frame.bound_mixture
    rng = np.random.default_rng([resolve_seed(fitted_model.seed if seed is None else seed), 9])
    with use_execution_context(jobs, progress, client):
        table_tests = _build_tests(model_frame)
        if replicate_count and bound_model.data.survey_weights is None:
            row_bytes = 200 + 40 * bound_model.family.items.size
            total_bytes = row_bytes * table_tests.simulator.row_count
            require_memory(
                total_bytes, "Bootstrapping the table", "Pass replicates=0, or use fewer rows"
            )
        ml_parameters = _find_ml_parameters(clustering)
        table = table_tests.compute_p_values(ml_parameters, replicate_count, rng)
        if (
            fitted_model.get_draws is not None
            and replicate_count
            and bound_model.data.survey_weights is None
        ):
            p_posterior = table_tests.compute_predictive_p_values(
                fitted_model.compute_parameter_draws(), rng
            )
            table.insert(2, "p_posterior", p_posterior)
        statistics = table_tests.statistics
        invariance = (
            run_invariance_tests(model_frame, ml_parameters, statistics)
            if statistics.by_group
            else pd.DataFrame()
        )
        weights, components = _tabulate_estimates(clustering, ml_parameters)
        tests, patterns, is_bootstrapped = _tabulate_overall(
            model_frame, table_tests, ml_parameters, table[:2].drop(columns="p_any")
        )
    item_names = np.array(model_frame.encoder.features, object)[table_tests.statistics.pairs]
    pair_index = pd.MultiIndex.from_arrays(item_names, names=["item", "other item"])
    pairs = table[2:].rename(columns={"statistic": "residual"}).set_axis(pair_index)
    pairs = pairs.sort_values(["p_any", "residual"], ascending=[True, False], kind="stable")
    return Goodness(
        f"Goodness of fit of {type(model_frame.model).__name__}, K={bound_model.k}",
        tests,
        is_bootstrapped,
        pairs,
        patterns,
        _tabulate_classification(clustering, ml_parameters),
        weights,
        components,
        _compute_criteria(model_frame, ml_parameters),
        invariance,
        [
            *_build_notes(clustering),
            *describe_identification(model_frame),
            *describe_inputs(model_frame),
        ],
        list(model_frame.encoder.numeric),
        replicate_count,
        bound_model.data.survey_weights is not None,
    )


def _build_tests(model_frame: ModelFrame) -> TableTests:
    bound_model = model_frame.bound_mixture
    items = bound_model.family.items
    codes = items.matrix.toarray()
    item_order = None
    if not saturated_model.is_enumerable(codes[~items.find_blank_rows()], np.diff(items.bounds)):
        item_order = order_by_missing_rate(codes, bound_model.counts)
    statistics = TableStatistics(
        partial(_compute_level_probabilities, model_frame),
        _select_tested_pairs(model_frame),
        not model_frame.encoder.numeric,
        1 < len(model_frame.encoder.group_names) <= MAX_TESTED_GROUPS,
        item_order,
    )
    return TableTests(statistics, TableSimulator(bound_model, statistics.has_cells))


def _tabulate_overall(
    model_frame: ModelFrame, table_tests: TableTests, parameters: np.ndarray, tests: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame, bool]:
    """Return the tests of the full table, its patterns, and whether p is from the bootstrap."""
    bound_model = model_frame.bound_mixture
    by_group = table_tests.statistics.by_group
    tests = tests.set_axis(pd.Index(["G²", "Pearson's χ²"], name="test"))
    if not table_tests.statistics.has_cells:
        return pd.DataFrame(columns=["statistic", "df", "p"]), pd.DataFrame(), False
    table = table_tests.statistics.tabulate_patterns(bound_model, parameters)
    group_count = len(model_frame.encoder.group_names)
    free_count = bound_model.n_free
    if group_count and not by_group:
        free_count -= (bound_model.k - 1) * (group_count - 1)
    table_count = group_count if by_group else 1
    saturated_count = table_count * table_tests.simulator.count_saturated_parameters()
    degrees_of_freedom = (
        round(min(bound_model.informative_counts.sum(), saturated_count)) - free_count
    )
    tests.insert(1, "df", degrees_of_freedom)
    has_missing = bool((bound_model.family.matrix[table.row_indices] < 0).nnz)
    is_bootstrapped = bool(
        bound_model.data.survey_weights is not None
        or (bound_model.mixing.varies_by_row and (not by_group or model_frame.encoder.covariates))
        or (table.expected >= 5).sum() < 0.8 * (saturated_count + table_count)
        or table_tests.statistics.item_order is not None
        or (has_missing and tests["p"].notna().all())
    )
    if degrees_of_freedom <= 0:
        tests["p"] = np.nan
    elif not is_bootstrapped:
        tests["p"] = chdtrc(degrees_of_freedom, tests["statistic"])
    return tests, _build_pattern_frame(model_frame, table, by_group), is_bootstrapped


def _build_notes(clustering: ClusterResult) -> list[str]:
    bound_model = clustering.model_frame.bound_mixture
    notes = []
    incomplete_count = bound_model.counts @ ((bound_model.family.matrix < 0).sum(1) > 0)
    if incomplete_count:
        notes.append(
            f"The statistics include the {incomplete_count:,.0f} rows that have missing answers, "
            "and assume that those are missing at random."
        )
    source = "the maximum likelihood's"
    if clustering.draws is not None:
        source = "the posterior's mean and standard deviation"
    if bound_model.data.survey_weights is not None:
        source += ", with errors and tests that allow for the survey's design"
    return [*notes, f"The estimates are {source}."]


def _validate_result(result: Any, k: int | None) -> ClusterResult:
    """Return ``result`` as a ClusterResult, if its model and size are supported."""
    clustering = as_cluster_result(result, k)
    clustering.require_support("goodness_of_fit")
    bound_model = clustering.model_frame.bound_mixture
    if (
        bound_model.size * bound_model.k > _MAX_PARAMETERS
        or bound_model.family.items.size > _MAX_LEVELS
    ):
        raise UnsupportedCombinationError(
            f"goodness_of_fit takes up to {_MAX_LEVELS:,} levels and {_MAX_PARAMETERS:,} "
            "parameters. Use check for a larger model."
        )
    return clustering


def _find_ml_parameters(clustering: ClusterResult) -> np.ndarray:
    """Return the maximum-likelihood parameters, with the clusters in the result's order."""
    bound_model = clustering.model_frame.bound_mixture
    initial_parameters = clustering.fitted_model.parameters
    if clustering.fitted_model.estimate == "ml":
        return initial_parameters
    ml_parameters = information_criteria.find_maximum_likelihood(bound_model, initial_parameters)
    ml_parameters = EMOptions("ml").run_em(bound_model, ml_parameters).parameters
    initial_responsibilities = bound_model.e_step(initial_parameters, rows=True).responsibilities
    ml_responsibilities = bound_model.e_step(ml_parameters, rows=True).responsibilities
    overlap = (initial_responsibilities.T * bound_model.row_weights) @ ml_responsibilities
    return bound_model.permute_clusters(ml_parameters, match_clusters(overlap))


def _compute_level_probabilities(model_frame: ModelFrame, parameters: np.ndarray) -> np.ndarray:
    """Return each cluster's probability of each level, with shape (K, levels)."""
    bound_model = model_frame.bound_mixture
    variables = bound_model.family.unpack_parameters(bound_model.split_parameters(parameters)[1])
    probabilities = model_frame.encoder.compute_occurrence_probabilities(
        variables["components"], variables.get("sds")
    )
    if probabilities.shape[1] == bound_model.family.items.size:
        return probabilities
    return np.stack([1 - probabilities, probabilities], -1).reshape(len(probabilities), -1)


def _select_tested_pairs(model_frame: ModelFrame) -> np.ndarray:
    """Return the indices (2, pairs) of the item pairs whose dependence is not modelled."""
    is_tested = np.triu(np.ones((len(model_frame.encoder.features),) * 2, bool), 1)
    get_dependent_columns = getattr(model_frame.model, "find_dependent_columns", lambda encoder: ())
    for columns in get_dependent_columns(model_frame.encoder):
        is_tested[np.ix_(columns, columns)] = False
    return np.array(np.nonzero(is_tested))


def _build_pattern_frame(
    model_frame: ModelFrame, table: PatternTable, by_group: bool
) -> pd.DataFrame:
    """Return each response pattern's counts and Pearson residual, most frequent first."""
    encoder = model_frame.encoder
    codes = model_frame.data.matrix[table.row_indices].toarray().astype(int)
    keys = [
        np.array([*levels, MISSING_LABEL], object)[column]
        for levels, column in zip(encoder.levels, codes.T)
    ]
    if by_group and model_frame.data.group_index is not None:
        group_indices = model_frame.data.group_index[table.row_indices]
        keys.insert(0, np.array(encoder.group_names, object)[group_indices])
    group_columns = [encoder.schema.get_column("group")] if by_group else []
    index = pd.MultiIndex.from_arrays(keys, names=group_columns + encoder.features)
    residual = (table.observed - table.expected) / np.sqrt(np.maximum(table.expected, 1e-300))
    patterns = pd.DataFrame(
        {"observed": table.observed, "expected": table.expected, "residual": residual}, index
    )
    return patterns.sort_values("observed", ascending=False, kind="stable")


def _tabulate_classification(clustering: ClusterResult, parameters: np.ndarray) -> pd.DataFrame:
    """Return P(assigned class | true class), with shape (K, K)."""
    bound_model = clustering.model_frame.bound_mixture
    responsibilities = bound_model.e_step(parameters, rows=True).responsibilities
    assignments = np.eye(bound_model.k)[responsibilities.argmax(1)]
    table = (responsibilities.T * bound_model.row_weights) @ assignments
    table = pd.DataFrame(
        table / np.maximum(table.sum(1, keepdims=True), 1e-300), clustering.names, clustering.names
    )
    return table.rename_axis(index="true class", columns="assigned")


def _tabulate_estimates(
    clustering: ClusterResult, parameters: np.ndarray
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the weights, and the components with any standard deviations of normal items."""
    bound_model = clustering.model_frame.bound_mixture
    coords = clustering.model_frame.coords
    k = bound_model.k
    names = [*coords["feature"], *(f"{name} (sd)" for name in coords.get("normal_item", ()))]
    probability_names = set(coords["feature"]) - set(clustering.model_frame.encoder.numeric)

    def flatten_variables(variables: Any) -> np.ndarray:
        table = np.concatenate(
            [variables[name] for name in ("components", "sds") if name in variables], -1
        )
        return np.concatenate([variables["weights"], table.reshape(*table.shape[:-2], -1)], -1)

    if clustering.draws is None:
        jacobian = fisher_information.compute_jacobian(
            lambda point: flatten_variables(bound_model.unpack_parameters(point)),
            bound_model,
            parameters,
        )
        covariance = fisher_information.compute_mle_covariance(bound_model, parameters)
        variances = ((covariance @ jacobian) * jacobian).sum(0)
        if bound_model.data.survey_weights is not None and bound_model.mixing.varies_by_row:
            variances[:k] = fisher_information.compute_weight_variances(bound_model, parameters)
        estimates = flatten_variables(bound_model.unpack_parameters(parameters))
        is_probability = np.tile([name in probability_names for name in names], k)
        adjusted_variances = _adjust_boundary_variances(estimates, variances, bound_model)
        variances[k:] = np.where(is_probability, adjusted_variances, variances[k:])
        columns = {"estimate": estimates, "se": np.sqrt(np.maximum(variances, 0))}
    else:
        draws = flatten_variables(
            {
                name: clustering.get_thinned_draws(name, 4000)
                for name in ("weights", "components", "sds")
                if name in clustering.draws
            }
        )
        low, high = np.quantile(draws, get_interval_quantiles(), 0)
        columns = {"estimate": draws.mean(0), "se": draws.std(0), "low": low, "high": high}
    table = pd.DataFrame(columns)
    weight_index = pd.Index(clustering.names, name="cluster")
    component_index = pd.MultiIndex.from_product(
        [clustering.names, names], names=["cluster", "feature"]
    )
    return table[:k].set_axis(weight_index), table[k:].set_axis(component_index)


def _adjust_boundary_variances(
    estimates: np.ndarray, variances: np.ndarray, bound_model: BoundMixture
) -> np.ndarray:
    """Return the components' variances, with Jeffreys's for a probability fitted at 0 or 1.

    ``estimates`` and ``variances`` hold the K weights and then the components. At the boundary the
    scores vanish, which would give a standard error of 0.
    """
    k = bound_model.k
    row_count = bound_model.row_weights.sum() ** 2 / (
        bound_model.row_weights**2 @ (1 / np.maximum(bound_model.counts, 1))
    )
    sizes = np.repeat(estimates[:k] * row_count, len(estimates) // k - 1)
    at_boundary = np.minimum(estimates[k:], 1 - estimates[k:]) * sizes < 0.01
    jeffreys = 0.5 * (sizes + 0.5) / ((sizes + 1) ** 2 * (sizes + 2))
    return np.where(at_boundary, np.maximum(variances[k:], jeffreys), variances[k:])


def _compute_criteria(model_frame: ModelFrame, parameters: np.ndarray) -> dict[str, float]:
    bound_model = model_frame.bound_mixture
    criteria = information_criteria.compute_information_criteria(bound_model, parameters, "ml")
    responsibilities = bound_model.e_step(parameters, rows=True).responsibilities
    values = {
        "log-likelihood": criteria.max_log_likelihood,
        "AIC": criteria.aic,
        "BIC": criteria.bic,
        "CAIC": criteria.caic,
        "adjusted BIC": criteria.sabic,
    }
    if bound_model.k > 1:
        values["entropy"] = information_criteria.compute_separation(bound_model, responsibilities)
    return values
