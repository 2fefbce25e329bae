"""The SIMD kernels against reference formulas."""

import numba
import numpy as np
import pytest
from cases import build_model_frame
from hypothesis import given
from hypothesis import strategies as st
from reference.enumeration import Enumeration
from scipy.special import gammaln

import urnmix as um
from urnmix.inference.collapsed import chain_state
from urnmix.inference.collapsed.conditionals import compute_log_normalizers
from urnmix.kernels import simd


@numba.njit
def apply_functions(table):
    simd.store(table, 0, 0, simd.exp(simd.load(table, 0, 0)))
    simd.store(table, 1, 0, simd.log(simd.load(table, 1, 0), simd.fill(0.0)))
    values = simd.load(table, 2, 0)
    simd.store(table, 2, 0, simd.compute_stirling_series(values + 10) + np.log(2 * np.pi) / 2)


@given(st.lists(st.floats(-600, 600), min_size=8, max_size=8))
def test_simd_functions_match_numpy_and_scipy(values):
    values = np.array(values)
    table = np.array([values, np.exp(values), np.exp(values / 30)])
    apply_functions(table)
    np.testing.assert_allclose(table[0], np.exp(values), rtol=2e-15)
    np.testing.assert_allclose(table[1], values, rtol=1e-15, atol=1e-15)
    np.testing.assert_allclose(table[2], gammaln(10 + np.exp(values / 30)), rtol=1e-13, atol=1e-11)


@pytest.mark.parametrize("concentration", [1e-6, 0.3, 1e6])
@pytest.mark.parametrize(
    ("family", "values"),
    [
        (um.MultinomialMixture, [0, 0, 1, 1, 2, 3, 9, 30, 4000]),
        (um.BernoulliMixture, [0, 1, 1, np.nan]),
        (um.BernoulliMixture, [0, 0, 1]),
        (um.CategoricalMixture, [0, 1, 2, np.nan]),
    ],
)
def test_predictive_of_long_rows_equals_ratio_of_marginals(
    family, values, concentration, monkeypatch
):
    monkeypatch.setattr("urnmix.inference.collapsed.polya_urn.MAX_SEPARATELY_POOLED_ITEMS", 50)
    rng = np.random.default_rng(0)
    k = 10
    data = rng.choice(values, (40, 70)).astype(float)
    labels = rng.integers(k - 1, size=40)
    bound_family = build_model_frame(family(k, concentration), data).bound_model.family
    enumeration = Enumeration(family, data, concentration)
    chain = chain_state.start_chain(
        bound_family, chain_state.build_fixed_k_prior(k, 1.0), np.arange(40, dtype=np.int32), labels
    )
    actual = compute_log_normalizers(chain, np.arange(3), labels[:3]) + bound_family.constant[:3]
    for row in range(3):
        other_members = [
            tuple(np.setdiff1d(np.flatnonzero(labels == cluster), row)) for cluster in range(k)
        ]
        terms = [
            np.log(len(members) + 1)
            + enumeration.compute_log_marginal((*members, row))
            - enumeration.compute_log_marginal(members)
            for members in other_members
        ]
        assert actual[row] == pytest.approx(np.logaddexp.reduce(terms), abs=1e-4)
