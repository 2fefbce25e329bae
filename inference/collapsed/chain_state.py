"""Construction and scoring of the state of a collapsed sampler."""

from collections.abc import Sequence

import numpy as np
from scipy.special import gammaln

from urnmix.inference.bound_mixture import ConjugateMixture
from urnmix.inference.collapsed.marginal_likelihood import compute_log_marginal
from urnmix.inference.collapsed.polya_urn import add_patterns, build_empty_urn, extract_level_counts
from urnmix.inference.collapsed.transition_kernels import Chain, PartitionPrior, run_sweep
from urnmix.inference.parallel import executor
from urnmix.kernels.simd import pad_columns, zeros
from urnmix.models.families.conjugate import ConjugateFamily


def build_partition_prior(
    pseudocounts: float | np.ndarray,
    log_new_cluster_factors: np.ndarray,
    exchangeability_classes: np.ndarray | None = None,
) -> PartitionPrior:
    """Return a prior that limits split-merge moves to the largest exchangeability class."""
    k = len(log_new_cluster_factors)
    if exchangeability_classes is None:
        exchangeability_classes = np.zeros(k, int)
    largest_class = np.bincount(exchangeability_classes).argmax()
    return PartitionPrior(
        pad_columns(np.full((1, k), pseudocounts, float)),
        log_new_cluster_factors,
        exchangeability_classes == largest_class,
    )


def build_fixed_k_prior(
    k: int, concentration: float | np.ndarray, exchangeability_classes: np.ndarray | None = None
) -> PartitionPrior:
    """Return the prior on labels under Dirichlet weights on ``k`` clusters, which may be empty."""
    return build_partition_prior(concentration, np.zeros(k), exchangeability_classes)


def start_model_chain(
    bound_model: ConjugateMixture, patterns: np.ndarray, labels: np.ndarray | None = None
) -> Chain:
    """Call `start_chain` with the family and the priors of ``bound_model``."""
    prior = build_fixed_k_prior(
        bound_model.k, bound_model.mixing.prior, bound_model.exchangeability_classes
    )
    return start_chain(bound_model.family, prior, patterns, labels)


def start_chain(
    family: ConjugateFamily,
    prior: PartitionPrior,
    patterns: np.ndarray,
    labels: np.ndarray | None = None,
) -> Chain:
    """Return a chain with the observations ``patterns`` assigned to the clusters ``labels``.

    If ``labels`` is None, every observation is unassigned (label -1).
    """
    k = len(prior.log_new_cluster_factors)
    labels = np.full(len(patterns), -1, np.int32) if labels is None else labels.astype(np.int32)
    chain = Chain(build_empty_urn(family, k, len(patterns)), prior, patterns, labels, zeros(2, k))
    add_patterns(chain.urn, patterns, labels, 1)
    return chain


def compute_level_counts(family: ConjugateFamily, chain: Chain) -> np.ndarray:
    """Return the level counts of ``chain``, with shape (size, K)."""
    return extract_level_counts(family, chain.urn, len(chain.prior.log_new_cluster_factors))


def compute_log_joint(family: ConjugateFamily, chain: Chain) -> float:
    """Return log p(rows, labels), without the family's constant or the prior's normalizer."""
    is_occupied = chain.urn.sizes > 0
    sizes = chain.urn.sizes[is_occupied]
    pseudocounts = chain.prior.pseudocounts[is_occupied]
    log_prior_terms = (
        gammaln(sizes + pseudocounts)
        - gammaln(pseudocounts + (pseudocounts == 0))
        + chain.prior.log_new_cluster_factors[: len(sizes)]
    )
    return compute_log_marginal(family, compute_level_counts(family, chain)) + log_prior_terms.sum()


def anneal_chain(
    chain: Chain,
    inverse_temperatures: np.ndarray | list[float],
    rng: np.random.Generator,
    rows: np.ndarray | Sequence[int] | None = None,
) -> float:
    """Run one Gibbs sweep at each of ``inverse_temperatures``; return the gain in log joint.

    Every sweep visits ``rows`` (by default, all rows) in the same random order.
    """
    order = rng.permutation(len(chain.labels) if rows is None else rows)
    unused_normalizers = np.empty(len(chain.urn.indptr))
    gain = 0.0
    for inverse_temperature in inverse_temperatures:
        executor.check_cancelled()
        uniforms = rng.random(len(order))
        gain += run_sweep(chain, order, float(inverse_temperature), uniforms, unused_normalizers)
    return gain
