"""Statistics of the observed data, and of replicates that are simulated from the model."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from urnmix.inference.assessment.imputation import impute_missing, remove_missing, to_sparse
from urnmix.inference.bound_mixture import BoundMixture, draw_labels
from urnmix.inference.bound_model import BoundModel, EStepResult
from urnmix.inference.parallel import executor
from urnmix.inference.unique_rows import expand_counts
from urnmix.kernels.jit_cache import kernel
from urnmix.models.families.conjugate import ConjugateFamily

_MAX_SHUFFLED_TOKENS = 5e6  # with more tokens, the prior's smoothing is negligible


class Replicates(NamedTuple):
    """Test statistics. Where an array has 1 + replicates rows, the first is the observed data's."""

    frequencies: np.ndarray  # (1 + replicates, features)
    covariances: np.ndarray  # (1 + replicates, pairs): rows with both, in excess of independence
    variances: np.ndarray  # (1 + replicates, features), also in rows; 0 for a feature in no pair
    repeats: np.ndarray  # (1 + replicates,): the repeat rate of tokens within a row, or of steps
    pairs: np.ndarray  # (2, pairs): feature indices
    # The remaining fields have no row for the observed data.
    pattern_excess: np.ndarray  # G² of the data minus G² of the replicate, under the same draw
    row_scores: np.ndarray  # (replicates, unique rows): log-likelihood under the mean parameters
    imputed_scores: (
        np.ndarray
    )  # like `estimate_row_log_likelihoods`: what imputed cells add to the data's; or empty

    def compute_correlations(self, pair_indices: np.ndarray) -> np.ndarray:
        """Return the correlations (1 + replicates, len(pair_indices)) of the selected pairs."""
        first, second = (self.variances[:, features[pair_indices]] for features in self.pairs)
        return self.covariances[:, pair_indices] / (np.sqrt(first * second) + 1e-9)


class DataSummary(NamedTuple):
    """The occurrence matrix and statistics of the observed data, or of one replicate."""

    occurrences: sparse.csr_array  # (rows, features)
    counts: np.ndarray  # (rows,)
    repeats: float
    scores: np.ndarray = np.empty(0)  # (unique rows,): log-likelihood under the mean parameters
    excess: float = np.nan  # see `Replicates.pattern_excess`
    # If cells are missing: the complete replicate, and the data with those cells imputed.
    completed: tuple[DataSummary, DataSummary] | None = None
    imputed_scores: np.ndarray = np.empty(0)  # see `Replicates`

    @classmethod
    def from_occurrences(
        cls, occurrences: sparse.csr_array, counts: np.ndarray, *other_fields: Any
    ) -> DataSummary:
        """Return an instance whose ``repeats`` is the fraction of tokens repeated within a row."""
        token_count = max(counts @ occurrences.sum(1), 1)
        repeat_rate = 1 - counts @ np.diff(occurrences.indptr) / token_count
        return cls(occurrences, counts, repeat_rate, *other_fields)


# The observed data, and a function of a draw's index and a generator that returns a replicate.
type Simulator = tuple[DataSummary, Callable[[int, np.random.Generator], DataSummary]]


def compute_mean_parameters(bound_model: BoundModel, draws: np.ndarray) -> np.ndarray:
    """Return the normalized log of the mean of ``exp(draws)``."""
    return bound_model.normalize_parameters(np.logaddexp.reduce(draws) - np.log(len(draws)))


def find_first_observations(counts: np.ndarray) -> np.ndarray:
    """Return the index of each unique row's first observation; any valid index if it has none."""
    return np.minimum(np.cumsum(counts) - counts, counts.sum() - 1).astype(int)


@singledispatch
def build_simulator(bound_model: Any, draws: np.ndarray, is_posterior: bool) -> Simulator:
    """Return the data, and a function that simulates it from one of ``draws`` (draws, size, K).

    If ``is_posterior``, labels are drawn given the data, so that each row is compared with a
    replicate from the same cluster.
    """
    rows = expand_counts(bound_model.counts)
    first_indices = find_first_observations(bound_model.counts)
    mean_parameters = compute_mean_parameters(bound_model, draws)
    family = bound_model.family
    token_count = bound_model.counts @ family.matrix.sum(1)
    simulate_incomplete = None
    if is_posterior and (family.matrix.data < 0).any():
        simulate_incomplete = _build_incomplete_simulator(bound_model, mean_parameters)

    def simulate_replicate(draw: int, rng: np.random.Generator) -> DataSummary:
        parameters = draws[draw]
        state = bound_model.e_step(parameters, rows=True)
        labels = draw_labels(state.responsibilities, rows, rng) if is_posterior else None
        if labels is not None and simulate_incomplete is not None:
            return simulate_incomplete(parameters, labels, rng)
        replicate, replicate_index = bound_model.simulate_replicate(parameters, rows, rng, labels)
        log_likelihoods = replicate.e_step(mean_parameters, rows=True).row_log_likelihoods
        scores = log_likelihoods[replicate_index[first_indices]]
        observed_deviance = _compute_deviance(bound_model, state)
        excess = observed_deviance - _compute_deviance(replicate, replicate.e_step(parameters))
        summary = DataSummary.from_occurrences(
            replicate.family.count_occurrences()[0], replicate.counts, scores, excess
        )
        if (
            labels is None
            or not isinstance(family, ConjugateFamily)
            or family.has_implicit_first_level
            or bound_model.group_effects
            or token_count > _MAX_SHUFFLED_TOKENS
        ):
            return summary
        # Shuffling the observed tokens within each cluster tests the likelihood independently of
        # the prior's smoothing.
        csr_arrays = family.matrix.indptr, family.matrix.indices, family.matrix.data
        repeat_rate = _compute_shuffled_repeat_rate(*csr_arrays, rows, labels, family.size, rng)
        return summary._replace(repeats=repeat_rate)

    observed = DataSummary.from_occurrences(
        bound_model.family.count_occurrences()[0], bound_model.counts
    )
    return observed, simulate_replicate


def _build_incomplete_simulator(
    bound_model: BoundMixture, mean_parameters: np.ndarray
) -> Callable[[np.ndarray, np.ndarray, np.random.Generator], DataSummary]:
    """Return a simulator of a table with missing cells, which also imputes the data at each draw.

    Which cells are missing may depend on the observed answers. Dependence between items and
    the fit of rows are therefore compared between completed tables.
    """
    rows = expand_counts(bound_model.counts)
    first_indices = find_first_observations(bound_model.counts)
    complete_model = remove_missing(bound_model)
    values = bound_model.family.matrix.toarray()[rows]
    observed_scores = bound_model.e_step(mean_parameters, rows=True).row_log_likelihoods

    def score_rows(table: BoundMixture, row_indices: np.ndarray) -> np.ndarray:
        log_likelihoods = table.e_step(mean_parameters, rows=True).row_log_likelihoods
        return log_likelihoods[row_indices[first_indices]]

    def simulate_table(
        parameters: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> DataSummary:
        simulated = complete_model.draw_rows(parameters, rows, labels, rng).toarray()
        imputed = impute_missing(bound_model, parameters, values, simulated, labels, rng)
        (masked, _), (replicate, replicate_index), (completed, completed_index) = (
            bound_model.bind_rows(to_sparse(table, bound_model), rows)
            for table in (np.where(values < 0, -1, simulated), simulated, imputed)
        )
        scores = score_rows(replicate, replicate_index)
        completed_scores = score_rows(completed, completed_index)
        completed_deviance, replicate_deviance = (
            _compute_deviance(table, table.e_step(parameters)) for table in (completed, replicate)
        )
        masked_summary, replicate_summary, completed_summary = (
            DataSummary.from_occurrences(table.family.count_occurrences()[0], table.counts)
            for table in (masked, replicate, completed)
        )
        return masked_summary._replace(
            scores=scores,
            excess=completed_deviance - replicate_deviance,
            completed=(replicate_summary, completed_summary),
            imputed_scores=completed_scores - observed_scores,
        )

    return simulate_table


@kernel
def _compute_shuffled_repeat_rate(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    labels: np.ndarray,
    word_count: int,
    rng: np.random.Generator,
) -> float:
    """Return the fraction of repeated tokens, after shuffling tokens among each cluster's rows."""
    last_row_by_word, repeat_count, token_count = np.full(word_count, -1), 0, 0
    for cluster in range(labels.max() + 1):
        members = np.flatnonzero(labels == cluster)
        lengths = np.array([values[indptr[row] : indptr[row + 1]].sum() for row in rows[members]])
        tokens, pool_size = np.empty(lengths.sum(), np.int32), 0
        for row in rows[members]:
            for entry in range(indptr[row], indptr[row + 1]):
                tokens[pool_size : pool_size + values[entry]] = indices[entry]
                pool_size += values[entry]
        token_count += pool_size
        for position in range(len(members)):
            for _ in range(lengths[position]):
                token_index = int(rng.random() * pool_size)
                word, pool_size = tokens[token_index], pool_size - 1
                tokens[token_index] = tokens[pool_size]
                repeat_count += last_row_by_word[word] == members[position]
                last_row_by_word[word] = members[position]
    return repeat_count / max(token_count, 1)


def compute_replicate_statistics(
    source: Simulator,
    replicate_count: int,
    item_by_feature: np.ndarray,
    paired_feature_count: int,
    rng: np.random.Generator,
) -> Replicates:
    """Return the statistics of the data and of ``replicate_count`` simulations from ``source``.

    Covariances are computed for all pairs of the ``paired_feature_count`` most variable features
    that belong to different items, according to ``item_by_feature``.
    """
    observed, simulate = source
    proportions = observed.counts @ (observed.occurrences > 0) / observed.counts.sum()
    variance_order = np.argsort(-proportions * (1 - proportions), kind="stable")
    features = np.sort(variance_order[:paired_feature_count])
    first, second = np.triu_indices(len(features), 1)
    # The levels of one item are mutually exclusive, so their pairs are dropped.
    is_between_items = item_by_feature[features[first]] != item_by_feature[features[second]]
    first, second = first[is_between_items], second[is_between_items]

    covariances = np.empty((1 + replicate_count, len(first)), np.float32)

    def tabulate_covariances(summary: DataSummary) -> np.ndarray:
        return _compute_covariances(summary.occurrences[:, features] > 0, summary.counts)

    observed_covariances = tabulate_covariances(observed)

    def compute_statistics(summary: DataSummary, output_row: int) -> tuple:
        """Fill ``covariances[output_row]``, and return the other statistics."""
        variances = np.zeros(summary.occurrences.shape[1], np.float32)
        if summary.completed is None:
            table = tabulate_covariances(summary)
        else:  # the data's covariances, plus the difference between the completed tables
            replicate, completed = map(tabulate_covariances, summary.completed)
            table = observed_covariances + replicate - completed
        covariances[output_row] = table[first, second]
        variances[features] = np.maximum(table.diagonal(), 0)
        return (
            summary.counts @ summary.occurrences,
            variances,
            summary.repeats,
            summary.excess,
            summary.scores,
            summary.imputed_scores,
        )

    def run_replicate(draw: int, replicate_rng: np.random.Generator) -> tuple:
        return compute_statistics(simulate(draw, replicate_rng), 1 + draw)

    tasks = enumerate(rng.spawn(replicate_count))
    results = executor.map_with_progress(
        "Simulating from the model", run_replicate, tasks, remote=False
    )
    simulated_statistics = list(zip(*results))
    observed_statistics = compute_statistics(observed, 0)[:3]
    frequencies, variances, repeats = (
        np.array([observed_value, *simulated_values])
        for observed_value, simulated_values in zip(observed_statistics, simulated_statistics)
    )
    pairs = np.array([features[first], features[second]])
    replicate_only_fields = map(np.array, simulated_statistics[3:])
    return Replicates(frequencies, covariances, variances, repeats, pairs, *replicate_only_fields)


def _compute_deviance(bound_model: BoundMixture, state: EStepResult) -> float:
    """Return G², up to a term that is equal for the data and its replicates."""
    return 2 * (xlogy(bound_model.counts, bound_model.counts).sum() - state.log_likelihood)


def _compute_covariances(indicators: sparse.csr_array, counts: np.ndarray) -> np.ndarray:
    """Return the co-occurrence counts of features minus their expectation under independence."""
    weighted = indicators.multiply(np.sqrt(counts)[:, None])
    totals = counts @ indicators
    if indicators.nnz < 0.03 * np.prod(indicators.shape):
        cooccurrences = (weighted.T @ weighted).toarray()
    else:
        dense = weighted.toarray()
        cooccurrences = dense.T @ dense
    return cooccurrences - np.outer(totals, totals / counts.sum())


def standardize_columns(values: np.ndarray, variance_offset: float) -> np.ndarray:
    """Return z-scores within columns, with ``variance_offset`` added to each variance.

    The data and the replicates are pooled, which keeps them exchangeable.
    """
    scores = values - values.mean(0)
    scores /= np.sqrt(np.einsum("rc,rc->c", scores, scores) / len(values) + variance_offset)
    return scores


def compute_upper_tail(statistic: np.ndarray) -> float:
    """Return the fraction of entries of ``statistic`` that are at least as large as the first."""
    return float((statistic >= statistic[0]).mean())
