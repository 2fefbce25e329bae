"""Each compiled arithmetic kernel matches its NumPy reference."""

import numpy as np
import pytest
from cases import as_kernel
from hypothesis import given
from hypothesis import strategies as st
from reference import block_arithmetic as reference
from scipy import sparse
from scipy.special import logsumexp, softmax

import urnmix as um
from urnmix.inference.unique_rows import find_unique_rows
from urnmix.kernels import block_arithmetic, log_rising_factorial, row_simulation

KERNELS = vars(block_arithmetic) | vars(log_rising_factorial)
REFERENCE_NAMES = [
    name
    for name, function in vars(reference).items()
    if getattr(function, "__module__", "") == reference.__name__ and not name.startswith("_")
]


def build_arguments(lengths, k, is_prior_shared, rng):
    bounds = np.concatenate([[0], np.cumsum(lengths)])
    size = bounds[-1]
    block_count = len(lengths)
    table, second_table = rng.gamma(1, 3, (2, size, k))
    prior = rng.gamma(1, 1, (size, 1 if is_prior_shared else k))
    rows = sparse.csr_array(rng.poisson(rng.gamma(0.5, 40, (5, size))).astype(np.int32))
    counts = np.concatenate([np.sort(rng.choice(90, n, False)) + 1 for n in lengths]).astype(float)
    concentrations = rng.gamma(1, 3, (block_count, k)) + 1e-3
    return {
        "compute_block_softmax": (30 * (table - second_table), bounds),
        "compute_count_residuals": (table, second_table, prior, bounds),
        "compute_weighted_sum": (table, prior),
        "compute_lengths_and_log_coefficients": (rows.indptr, rows.data),
        "compute_log_rising": (concentrations, bounds, counts),
        "compute_log_rising_derivatives": (concentrations, bounds, counts, second_table),
    }


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("name", REFERENCE_NAMES)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(1, 19), st.booleans())
def test_kernel_matches_numpy_reference(name, lengths, k, is_prior_shared):
    actual, expected = (
        function(*build_arguments(lengths, k, is_prior_shared, np.random.default_rng(k))[name])
        for function in (as_kernel(KERNELS[name]), getattr(reference, name))
    )
    for actual_array, expected_array in zip(as_tuple(actual), as_tuple(expected)):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("length", [3, 400])
@pytest.mark.parametrize("precision", [None, np.array([2.0, 30.0])])
@pytest.mark.parametrize("function_name", ["draw_counts", "draw_dense_counts"])
def test_simulated_counts_have_the_expected_means_and_variances(function_name, precision, length):
    probabilities = np.array([[0.1, 0.5], [0.3, 0.3], [0.6, 0.2]])
    row_count = 20_000
    labels = np.arange(row_count, dtype=np.int32) % 2
    lengths = np.full(row_count, length)
    counts = getattr(row_simulation, function_name)(
        probabilities, lengths, labels, np.random.default_rng(0), precision
    )
    counts = counts.toarray().reshape(-1, 2, 3)
    inflation = 1 if precision is None else (length + precision) / (1 + precision)
    variance = (length * probabilities * (1 - probabilities) * inflation).T
    assert (
        np.abs(counts.mean(0) - length * probabilities.T) < 4.5 * np.sqrt(variance / len(counts))
    ).all()
    np.testing.assert_allclose(counts.var(0), variance, rtol=0.1)


@pytest.mark.parametrize("lengths", [[2, 2, 2], [3, 1, 4, 2]])
@pytest.mark.parametrize("function_name", ["draw_levels", "draw_sparse_levels"])
def test_simulated_levels_are_independent_with_the_expected_frequencies(function_name, lengths):
    rng = np.random.default_rng(0)
    bounds = np.cumsum([0, *lengths])
    row_count = 100_000
    probabilities = np.vstack([rng.dirichlet(np.ones(level_count), 2).T for level_count in lengths])
    labels = np.arange(row_count) % 2
    codes = getattr(row_simulation, function_name)(probabilities, bounds, labels, rng).toarray()
    for cluster in range(2):
        first, last = codes[labels == cluster][:, [0, -1]].T
        observed = np.bincount(first * lengths[-1] + last, minlength=lengths[0] * lengths[-1])
        expected = (
            np.outer(probabilities[: bounds[1], cluster], probabilities[bounds[-2] :, cluster])
            * row_count
            / 2
        )
        assert (np.abs(observed - expected.ravel()) < 4.5 * np.sqrt(expected.ravel()) + 1).all()


@pytest.mark.parametrize("k", [3, 11])
@pytest.mark.parametrize("levels, missing_rate", [(2, 0), (2, 0.1), (4, 0.1)])
@pytest.mark.parametrize("logit_scale", [1, 12, 100])  # at 100, probability products underflow
def test_e_step_with_lookup_tables_matches_direct_computation(levels, missing_rate, k, logit_scale):
    rng = np.random.default_rng(0)
    table = rng.integers(levels, size=(9000, 21)).astype(float)
    table[rng.random(table.shape) < missing_rate] = np.nan
    model = um.CategoricalMixture(k, 1.0)
    bound_model = model.encode_data(table).estimate_priors().bound_model
    assert len(bound_model.factored_design.combination_indices)
    parameters = bound_model.normalize_parameters(logit_scale * bound_model.draw_prior(rng))
    state = bound_model.e_step(parameters, rows=True)
    log_joint = bound_model.compute_log_joint(parameters)
    np.testing.assert_allclose(state.row_log_likelihoods, logsumexp(log_joint, 1), atol=1e-10)
    np.testing.assert_allclose(state.responsibilities, softmax(log_joint, 1), atol=1e-10)
    expected = bound_model.compute_statistics(softmax(log_joint, 1)).statistics
    np.testing.assert_allclose(state.statistics, expected, atol=1e-20)


@given(st.integers(1, 70), st.integers(-1, 0), st.integers(1, 5), st.booleans())
def test_find_unique_rows_matches_numpy(column_count, min_value, max_value, is_float):
    rng = np.random.default_rng(column_count)
    table = rng.integers(min_value, max_value + 1, (30, column_count))[rng.integers(30, size=200)]
    table[rng.random(200) < 0.3, -1] = 0
    groups = rng.integers(3, size=200)
    row_indices, first_indices = find_unique_rows(
        sparse.csr_array(table / 3 if is_float else table), [groups]
    )
    keys = np.column_stack([table, groups])
    np.testing.assert_array_equal(first_indices, np.sort(np.unique(keys, True, axis=0)[1]))
    np.testing.assert_array_equal(keys[first_indices][row_indices], keys)
