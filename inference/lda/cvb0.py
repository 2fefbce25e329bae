"""A point fit of the topics, by CVB0 (Asuncion et al., 2009).

Each token's topic probabilities are set to those of a collapsed Gibbs step, with expected counts
in place of counts::

    γ_k ∝ (N_wk − γ_k + β) (n_dk − γ_k + α) / (N_k − γ_k + Vβ)
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from urnmix.inference.collapsed.marginal_likelihood import optimize_symmetric_concentration
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.em.optima import SearchResult
from urnmix.inference.em.options import EMOptions
from urnmix.inference.lda.gibbs import TopicChain
from urnmix.inference.parallel import executor, progress
from urnmix.inference.parallel.progress import ProgressCallback
from urnmix.kernels.jit_cache import kernel
from urnmix.kernels.simd import WIDTH, fill, load, maximum, reduce_sum, store, zeros

_LEARNING_SWEEPS = range(10, 41, 5)  # the sweeps before which the concentrations are learned
_REFINEMENT_TOKEN_BUDGET = 1e7  # token updates in `_refine_concentrations`
_REFINEMENT_SWEEP_RANGE = 20, 100


class TopicFit(NamedTuple):
    """The result of one CVB0 run."""

    counts: np.ndarray  # (words, K): expected token counts
    alpha: float
    beta: float
    trace: list[float]  # CVB0's approximation of Σ log p(token | all other tokens), by sweep
    converged: bool

    @property
    def parameters(self) -> np.ndarray:
        """The corpus's log topic proportions in row 0, above the log word probabilities."""
        topic_weights = self.counts.sum(0) + self.alpha
        word_weights = self.counts + self.beta
        return np.log(
            np.vstack([topic_weights / topic_weights.sum(), word_weights / word_weights.sum(0)])
        )


def search_topics(
    matrix: sparse.csr_array,
    row_counts: np.ndarray,
    k: int,
    priors: tuple[float | None, float | None],
    options: EMOptions,
    rng: np.random.Generator,
) -> tuple[SearchResult, float, float]:
    """Run CVB0 from several random starts, and return the best result with its α and β."""
    run_count = options.effort.searches
    stopping_criteria = (
        max(options.tolerance, options.effort.topic_tolerance),
        options.max_iterations,
    )
    with progress.track_stage(f"Fitting {k} topics", 150 * run_count) as advance:
        run_cvb0 = partial(
            fit_topics, matrix, row_counts, k, priors, *stopping_criteria, advance=advance
        )
        runs = executor.parallel_map(run_cvb0, rng.spawn(run_count), remote=True)
    objectives = np.array([run.trace[-1] for run in runs])
    best_run = runs[objectives.argmax()]
    parameters = best_run.parameters.take(
        np.argsort(-best_run.counts.sum(0), kind="stable"), axis=1
    )
    return (
        SearchResult(Optimum(parameters, best_run.trace, best_run.converged), objectives),
        best_run.alpha,
        best_run.beta,
    )


def fit_topics(
    matrix: sparse.csr_array,
    row_counts: np.ndarray,
    k: int,
    priors: tuple[float | None, float | None],
    tolerance: float,
    max_iterations: int,
    rng: np.random.Generator,
    advance: ProgressCallback,
) -> TopicFit:
    """Run CVB0 from a random start.

    An element of ``priors`` (α, β) that is None is learned in the early sweeps, by maximizing the
    marginal likelihood of topics drawn from γ. Expected counts would lack the exact zeros that
    identify a concentration.
    """
    alpha = priors[0] or 0.1
    beta = priors[1] or 0.05
    word_topics = zeros(matrix.shape[1], k)
    document_topics = zeros(matrix.shape[0], k)
    gamma = np.zeros((matrix.nnz, word_topics.shape[1]), np.float32)
    state = (
        matrix.indptr,
        matrix.indices,
        matrix.data,
        row_counts,
        gamma,
        word_topics,
        document_topics,
    )
    _initialize_counts(*state, rng.integers(k, size=matrix.nnz))
    trace: list[float] = []
    warmup_sweeps = _LEARNING_SWEEPS[-1] if None in priors else 2 * _LEARNING_SWEEPS[0]
    while len(trace) < max_iterations:
        executor.check_cancelled()
        if None in priors and len(trace) in _LEARNING_SWEEPS:
            by_word, by_document = _draw_counts(*state[:5], len(word_topics), k, rng)
            alpha = priors[0] or optimize_symmetric_concentration(by_document, np.array([0, k]))
            beta = priors[1] or optimize_symmetric_concentration(
                by_word, np.array([0, len(word_topics)])
            )
        if None in priors and len(trace) == _LEARNING_SWEEPS[-1]:
            current_fit = TopicFit(np.maximum(word_topics[:, :k], 0), alpha, beta, [], False)
            token_budget = _REFINEMENT_TOKEN_BUDGET if tolerance < 1e-4 else 0
            alpha, beta = _refine_concentrations(
                matrix, row_counts, current_fit, priors, token_budget, rng
            )
        trace.append(_run_cvb0_sweep(*state, k, alpha, beta))
        advance(1)
        if len(trace) > warmup_sweeps + 4 and np.ptp(trace[-4:]) <= 3 * tolerance * abs(trace[-1]):
            return TopicFit(np.maximum(word_topics[:, :k], 0), alpha, beta, trace, True)
    return TopicFit(np.maximum(word_topics[:, :k], 0), alpha, beta, trace, False)


def _refine_concentrations(
    matrix: sparse.csr_array,
    row_counts: np.ndarray,
    topic_fit: TopicFit,
    priors: tuple[float | None, float | None],
    token_budget: float,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Return α and β from stochastic EM on an exact Gibbs chain.

    The chain updates about ``token_budget`` tokens. This corrects a bias: topics drawn
    independently for each token from γ overestimate a word's dispersion across topics.
    """
    sweep_count = int(
        np.clip(token_budget // max(row_counts @ matrix.sum(1), 1), *_REFINEMENT_SWEEP_RANGE)
    )
    chain = TopicChain(
        matrix, row_counts, np.exp(topic_fit.parameters[1:]), (topic_fit.alpha, topic_fit.beta), rng
    )
    word_count, k = chain.word_topic_counts.shape
    estimates = []
    for _ in range(sweep_count // 2):
        chain.run_sweep()
        chain.run_sweep()
        by_document = np.ascontiguousarray(chain.document_topic_counts.T)
        chain.alpha = priors[0] or optimize_symmetric_concentration(by_document, np.array([0, k]))
        chain.beta = priors[1] or optimize_symmetric_concentration(
            chain.word_topic_counts, np.array([0, word_count])
        )
        estimates.append((chain.alpha, chain.beta))
    alpha, beta = np.median(estimates[-max(len(estimates) // 4, 1) :], 0)
    return float(alpha), float(beta)


@kernel
def _initialize_counts(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    row_counts: np.ndarray,
    gamma: np.ndarray,
    word_topics: np.ndarray,
    document_topics: np.ndarray,
    topics: np.ndarray,
) -> None:
    """Assign each CSR entry to its element of ``topics``, updating γ and the counts in place."""
    for document in range(len(row_counts)):
        for entry in range(indptr[document], indptr[document + 1]):
            gamma[entry, topics[entry]] = 1
            word_topics[indices[entry], topics[entry]] += values[entry] * row_counts[document]
            document_topics[document, topics[entry]] += values[entry]


@kernel
def _draw_counts(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    row_counts: np.ndarray,
    gamma: np.ndarray,
    word_count: int,
    k: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Draw each token's topic from its γ, and return counts (words, K) and (K, documents)."""
    by_word, by_document = np.zeros((word_count, k)), np.zeros((k, len(row_counts)))
    for document in range(len(row_counts)):
        for entry in range(indptr[document], indptr[document + 1]):
            for _ in range(values[entry]):
                remainder, topic = rng.random() - gamma[entry, 0], 0
                while remainder >= 0 and topic < k - 1:
                    topic += 1
                    remainder -= gamma[entry, topic]
                by_word[indices[entry], topic] += row_counts[document]
                by_document[topic, document] += row_counts[document] > 0
    return by_word, by_document


@kernel
def _run_cvb0_sweep(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    row_counts: np.ndarray,
    gamma: np.ndarray,
    word_topics: np.ndarray,
    document_topics: np.ndarray,
    k: int,
    alpha: float,
    beta: float,
) -> float:
    """Update every entry's γ in place, and return the objective."""
    width, smoothing = word_topics.shape[1], len(word_topics) * beta
    # Rows: the topic sizes, their inverses (0 in the padding), and the unnormalized new γ.
    scratch = zeros(3, k)
    for word in range(len(word_topics)):
        for start in range(0, width, WIDTH):
            store(scratch, 0, start, load(scratch, 0, start) + load(word_topics, word, start))
    objective = 0.0
    for document in range(len(row_counts)):
        weight, length, self_weight = row_counts[document], 0.0, min(row_counts[document], 1.0)
        for topic in range(k):
            # The topic sizes are nearly constant within a document, so they are inverted once,
            # with the typical value 0.5 in place of the γ of the current token.
            scratch[1, topic] = 1 / (max(scratch[0, topic] - 0.5, 0.0) + smoothing)
            scratch[0, topic] -= weight * document_topics[document, topic]
            length += document_topics[document, topic]
        for entry in range(np.uint64(indptr[document]), np.uint64(indptr[document + 1])):
            word, count, lane_sums = np.uint32(indices[entry]), values[entry] * 1.0, fill(0.0)
            for start in range(0, width, WIDTH):
                entry_gamma = load(gamma, entry, start)
                word_term = (
                    maximum(load(word_topics, word, start) - entry_gamma * self_weight, 0.0) + beta
                )
                document_term = (
                    maximum(load(document_topics, document, start) - entry_gamma, 0.0) + alpha
                )
                product = word_term * document_term * load(scratch, 1, start)
                store(scratch, 2, start, product)
                lane_sums += product
            normalizer = reduce_sum(lane_sums)
            objective += weight * count * math.log(normalizer)
            for start in range(0, width, WIDTH):
                old_gamma = load(gamma, entry, start)
                store(gamma, entry, start, load(scratch, 2, start) * (1 / normalizer))
                change = (load(gamma, entry, start) - old_gamma) * count
                store(word_topics, word, start, load(word_topics, word, start) + change * weight)
                store(
                    document_topics,
                    document,
                    start,
                    load(document_topics, document, start) + change,
                )
        for topic in range(k):
            scratch[0, topic] += weight * document_topics[document, topic]
        if length:
            objective -= weight * length * math.log(length - 1 + k * alpha)
    return objective
