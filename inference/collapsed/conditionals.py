"""Conditional distributions of a conjugate mixture given its labels: parameters and new rows."""

import numpy as np

from urnmix.inference.bound_mixture import ConjugateMixture, draw_labels
from urnmix.inference.collapsed.chain_state import start_model_chain
from urnmix.inference.collapsed.polya_urn import add_pattern, set_prior
from urnmix.inference.collapsed.transition_kernels import (
    Chain,
    compute_label_log_weights,
    count_occupied_clusters,
)
from urnmix.kernels.jit_cache import kernel
from urnmix.kernels.simd import apply_softmax

_CHUNK_SIZE = 100_000  # parameter values drawn at once, few enough to stay in the CPU cache


def draw_parameters(
    bound_model: ConjugateMixture,
    patterns: np.ndarray,
    labels: np.ndarray,
    out: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Fill ``out`` (draws, size, K) with parameters given ``labels`` (draws, observations)."""
    family, mixing, k = bound_model.family, bound_model.mixing, bound_model.k
    design = family.design
    draws_per_chunk = max(_CHUNK_SIZE // (family.size * k), 1)
    running_counts = np.zeros((family.size + 1, k))
    previous_labels = np.full(len(patterns), -1, np.int32)
    for start in range(0, len(labels), draws_per_chunk):
        chunk = slice(start, start + draws_per_chunk)
        chunk_labels = np.ascontiguousarray(labels[chunk])
        # The draws are concatenated along the cluster axis and sampled as additional clusters.
        counts = accumulate_label_statistics(
            design.indptr,
            design.indices,
            design.data,
            patterns,
            chunk_labels,
            previous_labels,
            running_counts,
        )
        cluster_parameters = family.draw_posterior(
            family.count_levels(counts[:-1], counts[-1]), rng
        )
        out[chunk, 1:] = cluster_parameters.reshape(-1, len(chunk_labels), k).swapaxes(0, 1)
        out[chunk, 0] = mixing.draw_log_weights(counts[-1].reshape(-1, k), rng)


@kernel
def accumulate_label_statistics(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    patterns: np.ndarray,
    labels: np.ndarray,
    previous_labels: np.ndarray,
    running_counts: np.ndarray,
) -> np.ndarray:
    """Return the sufficient statistics of each draw of ``labels``, shape (size + 1, draws × K).

    The last row holds the cluster sizes. Each draw is an incremental update of the previous one,
    whose state is in ``previous_labels`` and ``running_counts``; both are updated in place.
    """
    k = running_counts.shape[1]
    counts = np.empty((len(running_counts), len(labels) * k))
    for draw in range(len(labels)):
        for row in range(len(patterns)):
            if labels[draw, row] != previous_labels[row]:
                for cluster, sign in ((labels[draw, row], 1), (previous_labels[row], -1)):
                    if cluster >= 0:
                        running_counts[-1, cluster] += sign
                        for entry in range(indptr[patterns[row]], indptr[patterns[row] + 1]):
                            running_counts[indices[entry], cluster] += sign * values[entry]
                previous_labels[row] = labels[draw, row]
        for column in range(len(running_counts)):
            for cluster in range(k):
                counts[column, draw * k + cluster] = running_counts[column, cluster]
    return counts


def compute_log_predictive(
    bound_model: ConjugateMixture, normalizers: np.ndarray, other_row_count: int
) -> np.ndarray:
    """Convert the log normalizers of collapsed Gibbs steps to log predictive probabilities.

    The result is log p(pattern | ``other_row_count`` labelled rows).
    """
    total_weight = other_row_count + bound_model.mixing.get_concentrations(bound_model.k).sum()
    return normalizers + bound_model.family.constant - np.log(total_weight)


def sample_collapsed_log_likelihoods(
    bound_model: ConjugateMixture,
    responsibilities: np.ndarray,
    concentrations: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw all labels, and return log p(x_i | z_-i, x_-i) for one observation of each pattern.

    ``responsibilities`` has shape (draws, patterns, K), and the result (draws, patterns).
    ``concentrations`` is that of the pooled prior at each draw, or None if it is fixed.
    """
    pattern_counts = bound_model.counts.astype(np.int64)
    draw_count, pattern_count, k = responsibilities.shape
    # The first observation represents its pattern. Row weights may be far too large to expand.
    flat_indices = np.arange(draw_count * pattern_count)
    labels = draw_labels(responsibilities.reshape(-1, k), flat_indices, rng).reshape(draw_count, -1)
    labels = np.where(pattern_counts > 0, labels.astype(np.int64), -1)
    assignments = (labels[..., None] == np.arange(k)).astype(np.int64)
    repeated = np.flatnonzero(pattern_counts > 1)
    assignments[:, repeated] += rng.multinomial(
        pattern_counts[repeated] - 1, responsibilities[:, repeated]
    )
    chain = start_model_chain(bound_model, np.zeros(0, np.int32))
    urn = chain.urn
    # The urn's prior tables are linear in the concentration.
    shifts, prior_tables = np.zeros(draw_count), [(urn.prior.copy(), urn.block_prior.copy())] * 2
    pooled = bound_model.family.pooled
    if concentrations is not None and pooled is not None:
        shifts = concentrations - pooled.concentration
        set_prior(urn, bound_model.family.with_concentration(pooled.concentration + 1))
        prior_tables[1] = urn.prior.copy(), urn.block_prior.copy()
    (prior, block_prior), (next_prior, next_block_prior) = prior_tables
    prior_slope, block_prior_slope = next_prior - prior, next_block_prior - block_prior
    patterns = np.arange(pattern_count)
    normalizers = np.empty(labels.shape)
    for draw, changes in enumerate(np.diff(assignments, axis=0, prepend=0)):
        np.add(prior, shifts[draw] * prior_slope, out=urn.prior)
        np.add(block_prior, shifts[draw] * block_prior_slope, out=urn.block_prior)
        urn.stale[:] = True
        _add_copies(chain, changes)
        normalizers[draw] = compute_log_normalizers(chain, patterns, labels[draw])
    return compute_log_predictive(bound_model, normalizers, bound_model.n_observations - 1)


def build_scoring_chain(bound_model: ConjugateMixture, assignment_counts: np.ndarray) -> Chain:
    """Return a chain for scoring only, which has cluster counts but no per-row labels.

    ``assignment_counts`` (patterns, K) is the number of copies of each pattern in each cluster.
    """
    chain = start_model_chain(bound_model, np.zeros(0, np.int32))
    _add_copies(chain, assignment_counts)
    return chain


@kernel
def _add_copies(chain: Chain, assignment_counts: np.ndarray) -> None:
    for pattern in range(len(assignment_counts)):
        for cluster in range(assignment_counts.shape[1]):
            if assignment_counts[pattern, cluster]:
                add_pattern(chain.urn, pattern, cluster, assignment_counts[pattern, cluster])


@kernel
def compute_log_normalizers(chain: Chain, patterns: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the log normalizer of each pattern's collapsed Gibbs step; label -1 is unassigned."""
    normalizers, occupied_count = np.empty(len(patterns)), count_occupied_clusters(chain)
    for index in range(len(patterns)):
        compute_label_log_weights(chain, patterns[index], labels[index], occupied_count)
        normalizers[index] = apply_softmax(chain.scores, 1)
    return normalizers
