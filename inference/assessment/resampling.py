"""Assessment of a fit by refitting: on resamples, on folds, and on data simulated from it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatch

import numpy as np

from urnmix.inference.assessment.refitting import Predictor, Refitter
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em.algorithm import run_em
from urnmix.inference.em.initialization import initialize_from_responsibilities
from urnmix.inference.em.multistart import initialize_from_neighbor, search_optimum
from urnmix.inference.em.options import EFFORTS, Effort, EMOptions, should_use_threads
from urnmix.inference.parallel import executor, progress
from urnmix.inference.partitions import build_contingency_table, match_clusters
from urnmix.inference.unique_rows import expand_counts
from urnmix.models.family import Estimate

_LOW_EFFORT = EFFORTS["low"]
QUICK_EM_OPTIONS = EMOptions(
    effort=_LOW_EFFORT._replace(
        restarts=3, split_merge_trials=1, population_size_range=(1, 3), always_anneal=False
    ),
    tolerance=1e-5,
)
THOROUGH_EM_OPTIONS = EMOptions(
    effort=_LOW_EFFORT._replace(restarts=8, population_size_range=(1, 4)), tolerance=1e-8
)
_SUBSAMPLE_FRACTION = 0.8
_REWEIGHTED_FIT_COUNT = 48


def refit_labels(
    refitter: Refitter,
    estimate: Estimate,
    effort: Effort,
    rngs: Sequence[np.random.Generator],
) -> np.ndarray:
    """Return the labels of all rows, or all steps, under independent fits to 80% of the units."""
    bound_model = refitter.bound_model
    counts = bound_model.counts.astype(np.int64)
    label_dtype = np.min_scalar_type(bound_model.k)
    subsample_size = math.ceil(_SUBSAMPLE_FRACTION * counts.sum())
    options = EMOptions(estimate, effort.with_one_search(), tolerance=1e-7)

    def fit_subsample(rng: np.random.Generator) -> np.ndarray:
        if bound_model.data.sampling_unit_index is not None:
            fold_labels = bound_model.sampling_design.assign_folds(np.arange(len(counts)), 5, rng)
            subsample_counts = counts * (fold_labels != rng.integers(5))
        elif counts.sum() < 1e9:  # NumPy's limit for this distribution
            subsample_counts = rng.multivariate_hypergeometric(counts, subsample_size)
        else:
            subsample_counts = rng.binomial(counts, _SUBSAMPLE_FRACTION)
        state = refitter.refit_rows(subsample_counts, options, rng)(refitter)
        return state.compute_labels().astype(label_dtype)

    title = f"Fitting K={bound_model.k} afresh"
    return np.array(refitter.run_refits(title, fit_subsample, zip(rngs)))


def fit_bootstrap_samples(refitter: Refitter, count: int) -> list[Predictor]:
    """Fit the model independently to ``count`` bootstrap samples of its observations."""
    counts = refitter.bound_model.counts
    options = EMOptions(effort=_LOW_EFFORT._replace(restarts=5), tolerance=1e-7)

    def fit_sample(rng: np.random.Generator) -> Predictor:
        sample_counts = rng.multinomial(round(counts.sum()), counts / counts.sum())
        return refitter.refit_rows(sample_counts, options, rng)

    rngs = np.random.default_rng(8).spawn(count)  # a fixed seed gives equal fits equal intervals
    return refitter.run_refits("Fitting bootstrap samples", fit_sample, zip(rngs))


def create_refit_rng(seed: int, k: int) -> np.random.Generator:
    """Return the parent generator for refits, which is independent of those that the fit used."""
    return np.random.default_rng([seed, k, 6])


def fit_reweighted_samples(
    bound_model: BoundModel,
    parameters: np.ndarray,
    estimate: Estimate,
    initial_labels: np.ndarray | None,
    is_stopped: bool,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Return fits under random row weights (Newton and Raftery, 1994), aligned to ``parameters``.

    EM never reassigns a long row, so for such data each fit starts from one row of
    ``initial_labels`` (refits, unique rows). It then runs up to 20 iterations, or one if the
    original fit ``is_stopped`` before convergence.
    """
    state = bound_model.e_step(parameters, rows=True)
    k = bound_model.k
    tolerance = 0.01 / max(abs(state.log_likelihood), 1e4)

    def fit_reweighted(fit_index: int, fit_rng: np.random.Generator) -> np.ndarray:
        counts = bound_model.sampling_design.draw_bootstrap_counts(bound_model.counts, fit_rng)
        reweighted_model = bound_model.with_counts(counts)
        if initial_labels is None:
            return run_em(reweighted_model, parameters, estimate, tolerance).parameters
        assert isinstance(reweighted_model, BoundMixture)
        labels = initial_labels[fit_index]
        table = build_contingency_table(
            labels, state.responsibilities.argmax(1), k, bound_model.counts
        )
        aligned_labels = match_clusters(table, bound_model.exchangeability_classes)[labels]
        start = initialize_from_responsibilities(reweighted_model, np.eye(k)[aligned_labels])
        max_iterations = 1 if is_stopped else 20
        return run_em(reweighted_model, start, estimate, tolerance, max_iterations).parameters

    fit_count = _REWEIGHTED_FIT_COUNT if initial_labels is None else len(initial_labels)
    tasks = enumerate(rng.spawn(fit_count))
    return executor.map_with_progress(
        "Reweighting the rows", fit_reweighted, tasks, should_use_threads(bound_model)
    )


def merge_fold_values(fold_values: list[np.ndarray], fold_labels: np.ndarray) -> np.ndarray:
    """Return the concatenated ``fold_values`` in the order of the observations."""
    return np.concatenate(fold_values)[np.argsort(np.argsort(fold_labels, kind="stable"))]


@singledispatch
def cross_validate(
    bound_model: BoundModel,
    refitter: Refitter,
    observations: np.ndarray,
    fold_labels: np.ndarray,
    options: EMOptions,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each observation's held-out log probability, and the labels under each fold's fit."""

    def score_fold(fold: int, fold_rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        counts = np.bincount(observations[fold_labels != fold], minlength=len(bound_model.counts))
        state = refitter.refit_rows(counts, options, fold_rng)(refitter)
        scores = state.row_log_likelihoods
        if bound_model.data.survey_weights is not None:
            scores = scores * bound_model.data.survey_weights
        return scores[observations[fold_labels == fold]], state.responsibilities.argmax(1)

    tasks = enumerate(rng.spawn(int(fold_labels.max()) + 1))
    results = refitter.run_refits(f"Cross-validating K={bound_model.k}", score_fold, tasks)
    observation_scores = merge_fold_values([scores for scores, _ in results], fold_labels)
    return observation_scores, np.array([labels for _, labels in results])


def run_likelihood_ratio_test(
    null_model: BoundMixture, larger_k: int, replicate_count: int, rng: np.random.Generator
) -> float:
    """Return the parametric bootstrap p-value of ``null_model`` against ``larger_k`` clusters.

    The data and its replicates get the same search, so that a missed optimum biases neither.
    """
    options = replace(THOROUGH_EM_OPTIONS, estimate="ml")

    def compute_log_ratio(
        bound_model: BoundMixture, search_rng: np.random.Generator
    ) -> tuple[float, np.ndarray]:
        """Return the log-likelihood ratio, and the parameters under the null hypothesis."""
        with progress.suppress_progress():
            null_fit = search_optimum(bound_model, options, search_rng).best
            larger_model = replace(bound_model, k=larger_k)
            responsibilities = bound_model.e_step(null_fit.parameters, rows=True).responsibilities
            start = initialize_from_neighbor(larger_model, responsibilities, search_rng)
            larger_fit = search_optimum(larger_model, options, search_rng, [start]).best
        return max(larger_fit.objective - null_fit.objective, 0.0), null_fit.parameters

    observed_ratio, null_parameters = compute_log_ratio(null_model, rng)
    with progress.track_stage(f"Likelihood-ratio test, K={larger_k}", replicate_count) as advance:

        def is_replicate_extreme(replicate_rng: np.random.Generator) -> bool:
            advance(1)
            rows = expand_counts(null_model.counts)
            replicate = null_model.simulate_replicate(null_parameters, rows, replicate_rng)[0]
            return compute_log_ratio(replicate, replicate_rng)[0] >= observed_ratio - 1e-6

        is_extreme = executor.parallel_map(
            is_replicate_extreme,
            rng.spawn(replicate_count),
            should_use_threads(null_model),
            remote=True,
        )
    return (1 + sum(is_extreme)) / (1 + replicate_count)
