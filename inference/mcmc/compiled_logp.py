"""The log density of a mixture as a C callback, which nutpie calls without the GIL.

It equals `BoundModel.compute_log_density`, whose calls from Python cost more than their arithmetic
for a small model.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types
from scipy import sparse

from urnmix.inference.concentration_grid import marginalize_concentration
from urnmix.inference.e_step_kernel import run_e_step_kernel
from urnmix.inference.lookup_tables import FactoredDesign
from urnmix.inference.mcmc.nutpie_adapter import wrap_c_density
from urnmix.kernels.block_arithmetic import (
    compute_block_softmax,
    compute_count_residuals,
    compute_weighted_sum,
)
from urnmix.kernels.jit_cache import compile_c_callback, subroutine
from urnmix.kernels.simd import pad_columns
from urnmix.models.families.conjugate import ConjugateFamily
from urnmix.models.priors import broadcast_by_cluster

# The buffer's header holds the offset of each section, and then the buffer's length.
# Sections 0 to 4 hold the fields of the `FactoredDesign`. The others have these indices:
ROW_WEIGHTS = 5
BOUNDS = 6
PRIORS = 7
SCALARS = 8
START = 9
FREE_INDICES = 10
PRIOR_SHAPE = 11
CONCENTRATION_GRID = 12
WHITENING = 13
WHITENING_TRANSPOSE = 14
FAMILY_SECTIONS = 15  # the first of four family-specific sections
_HEADER_LENGTH = 20

_DOUBLE_POINTER = types.CPointer(types.double)


def pack_model(
    bound_model: Any,
    start: np.ndarray,
    free_indices: np.ndarray,
    whitening: np.ndarray,
    family_sections: Sequence[np.ndarray],
) -> np.ndarray:
    """Pack the model into one int64 buffer, since nutpie passes a single pointer."""
    family = bound_model.family
    design = bound_model.factored_design
    constant = bound_model.constant + bound_model.log_prior(np.zeros(start.shape), "map")
    scalars = np.array([bound_model.k, constant, len(design.combination_indptr)], float)
    priors = np.append(
        bound_model.mixing.get_concentrations(bound_model.k),
        broadcast_by_cluster(family.prior, bound_model.k).T,
    )
    samples_concentration = family.pooled and family.pooled.sampled
    prior_shape = family.pooled.shape if samples_concentration else np.zeros((0, 1))
    sections = [
        # Pad the int32 arrays to an even length, so that they can be viewed as int64.
        *(np.resize(array, len(array) + len(array) % 2) for array in design),
        bound_model.row_weights,
        family.bounds,
        priors,
        scalars,
        start,
        free_indices,
        prior_shape * np.ones(bound_model.k),
        np.concatenate(bound_model.concentration_grid),
        whitening,
        whitening.T,
        *family_sections,
    ]
    sections = [np.ravel(section).view(np.int64) for section in sections]
    offsets = np.cumsum([_HEADER_LENGTH, *map(len, sections)])
    return np.concatenate([offsets, *sections])


def build_contrast_sections(family: ConjugateFamily) -> list[np.ndarray]:
    """Return the four family sections of a conjugate family: the entries of its ``contrasts``."""
    contrasts = sparse.eye_array(family.size) if family.contrasts is None else family.contrasts
    entries = sparse.coo_array(contrasts)
    return [*(indices.astype(np.int64) for indices in entries.coords), entries.data, np.zeros(0)]


@subroutine
def multiply_by_contrasts(
    buffer: np.ndarray, table: np.ndarray, row_count: int, transpose: int
) -> np.ndarray:
    """Return ``contrasts @ table`` with ``row_count`` rows. If ``transpose`` is 1, transpose it."""
    rows = get_integer_section(buffer, FAMILY_SECTIONS + transpose)
    columns = get_integer_section(buffer, FAMILY_SECTIONS + 1 - transpose)
    values = get_float_section(buffer, FAMILY_SECTIONS + 2)
    result = np.zeros((row_count, table.shape[1]))
    for entry in range(len(values)):
        for cluster in range(table.shape[1]):
            result[rows[entry], cluster] += values[entry] * table[columns[entry], cluster]
    return result


@subroutine
def multiply_inplace(matrix: np.ndarray, vector: np.ndarray) -> None:
    """Replace ``vector`` by ``vector @ matrix``, where ``matrix`` is flattened.

    An empty ``matrix`` stands for the identity.
    """
    size, result = len(vector), np.zeros(len(vector))
    for row in range(size if len(matrix) else 0):
        matrix_row, factor = matrix[row * size : (row + 1) * size], vector[row]
        for column in range(size):
            result[column] += factor * matrix_row[column]
    for column in range(size if len(matrix) else 0):
        vector[column] = result[column]


@subroutine
def get_float_section(buffer: np.ndarray, section: int) -> np.ndarray:
    """Return a float64 view of the section with the index ``section``."""
    return buffer[buffer[section] : buffer[section + 1]].view(np.float64)


@subroutine
def get_integer_section(buffer: np.ndarray, section: int) -> np.ndarray:
    """Return an int64 view of the section with the index ``section``."""
    return buffer[buffer[section] : buffer[section + 1]]


@subroutine
def get_design(buffer: np.ndarray) -> FactoredDesign:
    """Return a view of the packed design."""
    return FactoredDesign(
        get_integer_section(buffer, 0).view(np.int32),
        get_integer_section(buffer, 1).view(np.int32),
        get_integer_section(buffer, 2).view(np.int32),
        get_integer_section(buffer, 3).view(np.int32)[: int(get_float_section(buffer, SCALARS)[2])],
        get_integer_section(buffer, 4).view(np.int32),
    )


@subroutine
def compute_prior_terms(buffer: np.ndarray, log_values: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the log prior's terms in ``log_values``, and the prior at the mean concentration.

    The terms are linear in ``log_values``, plus a correction if the concentration is marginalized.
    """
    k = log_values.shape[1]
    prior = get_float_section(buffer, PRIORS)[k:].reshape(log_values.shape)
    shape = get_float_section(buffer, PRIOR_SHAPE).reshape((-1, k))
    correction = 0.0
    mean_prior = prior
    if len(shape):
        grid = get_float_section(buffer, CONCENTRATION_GRID).reshape((2, -1))
        correction, shift = marginalize_concentration(
            compute_weighted_sum(log_values, shape), grid[0], grid[1]
        )
        mean_prior = prior + shift * shape
    return correction + compute_weighted_sum(log_values, prior), mean_prior


@subroutine
def compute_mixture_terms(
    buffer: np.ndarray, unnormalized: np.ndarray, offset: np.ndarray, coefficients: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """Run the E-step and evaluate the prior of the mixing weights.

    Return their total log density, the cluster sizes, the sufficient statistics, and the gradient
    with respect to the weights. The log weights are added to ``offset`` in place.
    """
    k = len(offset)
    scalars = get_float_section(buffer, SCALARS)
    row_weights = get_float_section(buffer, ROW_WEIGHTS)
    # As a column vector, the mixing weights are one more Dirichlet block.
    bounds = np.array([0, k])
    prior = get_float_section(buffer, PRIORS)[:k].reshape((k, 1))
    log_weights, weights = compute_block_softmax(unnormalized[:k].reshape((k, 1)), bounds)
    for cluster in range(k):
        offset[cluster] += log_weights[cluster, 0]
    log_likelihood, sizes, statistics = run_e_step_kernel(
        get_design(buffer),
        row_weights,
        offset.reshape((1, k)),
        pad_columns(coefficients),
        0,
        len(row_weights),
        np.empty(0),
        np.empty((0, k)),
    )
    gradient = compute_count_residuals(weights, sizes.reshape((k, 1)), prior, bounds)
    return (
        log_likelihood + scalars[1] + compute_weighted_sum(log_weights, prior),
        sizes,
        statistics,
        gradient,
    )


@subroutine
def gather_free_entries(
    buffer: np.ndarray, weights: np.ndarray, clusters: np.ndarray, out: np.ndarray
) -> None:
    """Write the free entries of ``weights`` (K, 1) and ``clusters`` (size - 1, K) to ``out``."""
    free_indices, k = get_integer_section(buffer, FREE_INDICES), len(weights)
    for entry in range(len(free_indices)):
        row, cluster = divmod(free_indices[entry], k)
        out[entry] = clusters[row - 1, cluster] if row else weights[cluster, 0]


@subroutine
def evaluate_log_density(buffer: np.ndarray, position: np.ndarray, gradient: np.ndarray) -> float:
    """Return the log density at ``start + whitening @ position``, and write its ``gradient``."""
    unnormalized = get_float_section(buffer, START).copy()
    free_indices = get_integer_section(buffer, FREE_INDICES)
    displacement = position.copy()
    scalars = get_float_section(buffer, SCALARS)
    bounds = get_integer_section(buffer, BOUNDS)
    k, size = int(scalars[0]), bounds[-1]
    multiply_inplace(get_float_section(buffer, WHITENING_TRANSPOSE), displacement)
    for entry in range(len(free_indices)):
        unnormalized[free_indices[entry]] += displacement[entry]
    log_probabilities, probabilities = compute_block_softmax(
        unnormalized[k:].reshape((size, k)), bounds
    )
    log_prior, prior = compute_prior_terms(buffer, log_probabilities)
    terms = multiply_by_contrasts(buffer, log_probabilities, size + 1, 0)
    mixture_value, sizes, statistics, weight_gradient = compute_mixture_terms(
        buffer, unnormalized, terms[size], terms[:size]
    )
    for cluster in range(k):  # the statistics that multiply the coefficients and the offset
        terms[size, cluster] = sizes[cluster]
        for level in range(size):
            terms[level, cluster] = statistics[level, cluster]
    level_counts = multiply_by_contrasts(buffer, terms, size, 1)
    cluster_gradient = compute_count_residuals(probabilities, level_counts, prior, bounds)
    gather_free_entries(buffer, weight_gradient, cluster_gradient, gradient)
    multiply_inplace(get_float_section(buffer, WHITENING), gradient)
    return mixture_value + log_prior


@subroutine
def get_buffer(pointer: Any) -> np.ndarray:
    """Return a view of the buffer at ``pointer``, whose length is the last entry of its header."""
    length = numba.carray(pointer, _HEADER_LENGTH, np.int64)[_HEADER_LENGTH - 1]
    return numba.carray(pointer, length, np.int64)


@subroutine
def get_status_code(log_density: float) -> int:
    """Return the callback's status: 0, or a positive code that nutpie treats as a divergence."""
    return 0 if np.isfinite(log_density) else 4


def _write_log_density(size: int, position: Any, gradient: Any, value: Any, pointer: Any) -> int:
    vectors = numba.carray(position, size), numba.carray(gradient, size)
    value[0] = evaluate_log_density(get_buffer(pointer), *vectors)
    return get_status_code(value[0])


@cache
def _compile_density_callback(density: Callable[..., int]) -> Any:
    argument_types = (types.uint64, *[_DOUBLE_POINTER] * 3, types.voidptr)
    return compile_c_callback(density, argument_types, types.int64)


def _copy_position(size: int, output_size: int, position: Any, out: Any, pointer: Any) -> int:
    for entry in range(size):
        out[entry] = position[entry]
    return 0


@cache
def _compile_copy_callback() -> Any:
    argument_types = (types.uint64, types.uint64, _DOUBLE_POINTER, _DOUBLE_POINTER, types.voidptr)
    return compile_c_callback(_copy_position, argument_types, types.int64)


def build_nutpie_model(
    buffer: np.ndarray,
    initial_position: np.ndarray,
    density: Callable[..., int] = _write_log_density,
) -> Any:
    """Return the nutpie model that evaluates the callback ``density`` on the packed ``buffer``."""
    callback = _compile_density_callback(density)
    return wrap_c_density(callback, _compile_copy_callback(), buffer, initial_position)
