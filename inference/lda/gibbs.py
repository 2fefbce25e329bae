"""A sparse collapsed Gibbs sampler for the topic assignments of all tokens.

As in Yao, Mimno and McCallum (2009), a token's unnormalized conditional is split into a sparse term
over the few topics that contain its word, and a smoothing term. The sum of the smoothing term is
updated incrementally, and that term is rarely sampled.
"""

import numpy as np
from scipy import sparse

from urnmix.inference.collapsed.marginal_likelihood import (
    sample_concentration,
    sum_log_rising_factorials,
)
from urnmix.inference.lda.fold_in import infer_topic_proportions
from urnmix.inference.parallel import executor
from urnmix.inference.unique_rows import expand_counts
from urnmix.kernels.jit_cache import kernel
from urnmix.models.priors import CONCENTRATION_RANGE


class TopicChain:
    """The state of one chain, initialized with topics drawn given ``components`` (words, K).

    Attributes
    ----------
    word_topic_counts, document_topic_counts : ndarray (words, K) and (observations, K)
        The token counts in each topic.
    row_indices : ndarray (observations,)
        The row of ``matrix`` for each document. A row is repeated ``row_counts`` times.
    initial_proportions : ndarray (rows, K)
        The expected topic proportions of each row under ``components``.
    tokens, topics : ndarray (tokens,)
        The word index and the topic of each token.
    token_indptr : ndarray (observations + 1,)
        The offset of each document in ``tokens``.
    """

    def __init__(
        self,
        matrix: sparse.csr_array,
        row_counts: np.ndarray,
        components: np.ndarray,
        priors: tuple[float, float],
        rng: np.random.Generator,
    ) -> None:
        self.alpha, self.beta = priors
        self.row_indices = expand_counts(row_counts)
        self.rng = rng
        corpus = matrix[self.row_indices]
        word_count, k = components.shape
        self.initial_proportions = infer_topic_proportions(matrix, components.T, self.alpha)
        self.tokens = np.repeat(corpus.indices, corpus.data)
        self.lengths = corpus.sum(1)
        self.token_indptr = np.cumsum([0, *self.lengths]).astype(np.int64)
        self.topics = np.empty(len(self.tokens), np.int32)
        self.word_topic_counts = np.zeros((word_count, k))
        self.document_topic_counts = np.zeros((len(self.row_indices), k))
        self._state = (
            self.token_indptr,
            self.tokens,
            self.topics,
            self.word_topic_counts,
            self.document_topic_counts,
            np.zeros((word_count, k + 1), np.int32),
        )
        _initialize_topics(
            *self._state,
            np.ascontiguousarray(components),
            self.initial_proportions[self.row_indices],
            rng.random(len(self.tokens)),
        )

    def run_sweep(self) -> None:
        """Resample the topic of every token once."""
        executor.check_cancelled()
        _run_gibbs_sweep(*self._state, self.alpha, self.beta, self.rng.random(len(self.tokens)))

    def compute_topic_log_prior(self, alpha: float) -> float:
        """Return log p(topics | α)."""
        return _compute_log_marginal(self.document_topic_counts.T, alpha)

    def compute_token_log_likelihood(self, beta: float) -> float:
        """Return log p(tokens | topics, β)."""
        return _compute_log_marginal(self.word_topic_counts, beta)

    def resample_priors(self, is_sampled: tuple[bool, bool]) -> None:
        """Update α and β, where ``is_sampled`` is true, under log-uniform hyperpriors."""
        log_bounds = np.log(CONCENTRATION_RANGE)
        if is_sampled[0]:
            nonzero_count = int(np.count_nonzero(self.document_topic_counts))
            self.alpha = sample_concentration(
                self.compute_topic_log_prior, self.alpha, log_bounds, nonzero_count, self.rng
            )
        if is_sampled[1]:
            nonzero_count = int(np.count_nonzero(self.word_topic_counts))
            self.beta = sample_concentration(
                self.compute_token_log_likelihood, self.beta, log_bounds, nonzero_count, self.rng
            )


def _compute_log_marginal(counts: np.ndarray, prior: float) -> float:
    """Return the log marginal likelihood of the columns of ``counts`` under Dirichlet(prior)."""
    total_concentration = len(counts) * prior
    cell_term = sum_log_rising_factorials(counts.ravel("K")[:, None], np.full((1, 1), prior))
    total_term = sum_log_rising_factorials(
        counts.sum(0)[:, None], np.full((1, 1), total_concentration)
    )
    return cell_term - total_term


@kernel
def _initialize_topics(
    indptr: np.ndarray,
    tokens: np.ndarray,
    topics: np.ndarray,
    word_topics: np.ndarray,
    document_topics: np.ndarray,
    active_topics: np.ndarray,
    components: np.ndarray,
    proportions: np.ndarray,
    uniforms: np.ndarray,
) -> None:
    """Draw the initial ``topics``, and fill the count tables in place.

    ``active_topics[word]`` holds the number of topics that contain the word, then their indices.
    """
    cumulative = np.empty(word_topics.shape[1])
    for document in range(len(document_topics)):
        for token in range(indptr[document], indptr[document + 1]):
            word, weight_sum, topic = tokens[token], 0.0, 0
            for candidate in range(len(cumulative)):
                weight_sum += components[word, candidate] * proportions[document, candidate]
                cumulative[candidate] = weight_sum
            while topic < len(cumulative) - 1 and cumulative[topic] <= uniforms[token] * weight_sum:
                topic += 1
            if not word_topics[word, topic]:
                active_topics[word, 0] += 1
                active_topics[word, active_topics[word, 0]] = topic
            topics[token] = topic
            word_topics[word, topic] += 1
            document_topics[document, topic] += 1


@kernel
def _run_gibbs_sweep(  # noqa: C901
    indptr: np.ndarray,
    tokens: np.ndarray,
    topics: np.ndarray,
    word_topics: np.ndarray,
    document_topics: np.ndarray,
    active_topics: np.ndarray,
    alpha: float,
    beta: float,
    uniforms: np.ndarray,
) -> None:
    """Resample ``topics`` in place. Each token is removed (change -1), then reassigned (+1)."""
    k = word_topics.shape[1]
    topic_sizes, factors, cumulative = np.full(k, len(word_topics) * beta), np.empty(k), np.empty(k)
    for document in range(len(document_topics)):
        for topic in range(k):
            topic_sizes[topic] += document_topics[document, topic]
    for document in range(len(document_topics)):
        factor_sum = 0.0
        for topic in range(k):
            factors[topic] = (document_topics[document, topic] + alpha) / topic_sizes[topic]
            factor_sum += factors[topic]
        for token in range(indptr[document], indptr[document + 1]):
            word, topic = np.uint32(tokens[token]), np.uint32(topics[token])
            for change in (-1.0, 1.0):
                if change > 0:
                    weight_sum, active_count = 0.0, active_topics[word, 0]
                    for index in range(active_count):
                        candidate = np.uint32(active_topics[word, index + 1])
                        weight_sum += word_topics[word, candidate] * factors[candidate]
                        cumulative[index] = weight_sum
                    threshold, selected = uniforms[token] * (weight_sum + beta * factor_sum), 0
                    if threshold < weight_sum:
                        for index in range(active_count - 1):
                            selected += cumulative[index] <= threshold
                        topic = np.uint32(active_topics[word, selected + 1])
                    else:
                        threshold = (threshold - weight_sum) / beta - factors[0]
                        while threshold >= 0 and selected < k - 1:
                            selected += 1
                            threshold -= factors[selected]
                        topic = np.uint32(selected)
                    if not word_topics[word, topic]:
                        active_topics[word, 0], active_topics[word, active_count + 1] = (
                            active_count + 1,
                            topic,
                        )
                word_topics[word, topic] += change
                document_topics[document, topic] += change
                topic_sizes[topic] += change
                factor_sum -= factors[topic]
                factors[topic] = (document_topics[document, topic] + alpha) / topic_sizes[topic]
                factor_sum += factors[topic]
                if not word_topics[word, topic]:
                    index = 1
                    while active_topics[word, index] != topic:
                        index += 1
                    active_topics[word, index] = active_topics[word, active_topics[word, 0]]
                    active_topics[word, 0] -= 1
            topics[token] = topic
