"""The log density of a mixture with `Family.get_log_rising_terms`, as a C callback."""

from typing import Any

import numba
import numpy as np

from urnmix.inference.mcmc import compiled_logp
from urnmix.inference.mcmc.compiled_logp import (
    FAMILY_SECTIONS,
    FREE_INDICES,
    get_float_section,
    get_integer_section,
)
from urnmix.inference.mcmc.reparameterization import TailTransform, apply_tail_transform
from urnmix.kernels.jit_cache import subroutine
from urnmix.kernels.log_rising_factorial import (
    MIN_DIRICHLET_PARAMETER,
    compute_log_rising,
    compute_log_rising_derivatives,
)


def pack_model(
    bound_model: Any,
    start: np.ndarray,
    free_indices: np.ndarray,
    whitening: np.ndarray,
    transform: TailTransform,
) -> np.ndarray:
    """Pack the model into one buffer, with its rising-factorial terms and ``transform``."""
    starts, counts, rate = bound_model.family.get_log_rising_terms()
    family_sections = starts, counts, np.array(transform), np.array([rate], float)
    return compiled_logp.pack_model(bound_model, start, free_indices, whitening, family_sections)


@subroutine
def evaluate_log_density(buffer: np.ndarray, position: np.ndarray, gradient: np.ndarray) -> float:
    """Return the log density at ``position``, and write its ``gradient``.

    The free parameters are the tail transform of ``origin + whitening @ position``.
    """
    unnormalized = get_float_section(buffer, compiled_logp.START).copy()
    free_indices = get_integer_section(buffer, FREE_INDICES)
    displacement = position.copy()
    starts = get_integer_section(buffer, FAMILY_SECTIONS)
    counts = get_float_section(buffer, FAMILY_SECTIONS + 1)
    transform_fields = get_float_section(buffer, FAMILY_SECTIONS + 2).reshape((3, -1))
    rate = get_float_section(buffer, FAMILY_SECTIONS + 3)[0]
    k = int(get_float_section(buffer, compiled_logp.SCALARS)[0])
    word_count = len(starts) - 2
    compiled_logp.multiply_inplace(
        get_float_section(buffer, compiled_logp.WHITENING_TRANSPOSE), displacement
    )
    free_values, derivative, second_derivative = apply_tail_transform(
        TailTransform(transform_fields[0], transform_fields[1], transform_fields[2]),
        transform_fields[2] + displacement,
    )
    for entry in range(len(free_indices)):
        unnormalized[free_indices[entry]] = free_values[entry]
    log_alphas = unnormalized[k:].reshape((word_count, k))
    alphas = np.zeros((word_count + 1, k))  # the last row holds each cluster's total
    value, prior = compiled_logp.compute_prior_terms(buffer, log_alphas)
    for word in range(word_count):
        for cluster in range(k):
            alpha = max(np.exp(log_alphas[word, cluster]), MIN_DIRICHLET_PARAMETER)
            alphas[word, cluster] = alpha
            alphas[word_count, cluster] += alpha
            value -= rate * (alpha - 1)  # the buffer's constant is the log prior at α = 1
    log_rising = compute_log_rising(alphas, starts, counts)
    mixture_value, _, statistics, weight_gradient = compiled_logp.compute_mixture_terms(
        buffer, unnormalized, np.zeros(k), log_rising
    )
    cluster_gradient = compute_log_rising_derivatives(alphas, starts, counts, statistics)[0]
    for cluster in range(k):
        shared_term = cluster_gradient[word_count, cluster] / alphas[word_count, cluster] + rate
        for word in range(word_count):
            cluster_gradient[word, cluster] += (
                prior[word, cluster] - alphas[word, cluster] * shared_term
            )
    compiled_logp.gather_free_entries(buffer, weight_gradient, cluster_gradient, gradient)
    for entry in range(len(free_indices)):
        value += np.log(derivative[entry])
        gradient[entry] = (
            gradient[entry] * derivative[entry] + second_derivative[entry] / derivative[entry]
        )
    compiled_logp.multiply_inplace(get_float_section(buffer, compiled_logp.WHITENING), gradient)
    return mixture_value + value


def write_log_density(size: int, position: Any, gradient: Any, value: Any, pointer: Any) -> int:
    """Write the log density to ``value`` and its gradient to ``gradient``; return a status code.

    This is the body of the C callback. All arguments except ``size`` are pointers.
    """
    vectors = numba.carray(position, size), numba.carray(gradient, size)
    value[0] = evaluate_log_density(compiled_logp.get_buffer(pointer), *vectors)
    return compiled_logp.get_status_code(value[0])
