"""Log densities and gradients match those of PyMC and SciPy."""

import itertools

import numpy as np
import pymc as pm
import pytest
from cases import (
    TINY_DATA,
    as_kernel,
    compile_pymc_logp,
    convert_fit_to_point,
    parametrize_all_families,
    parametrize_conjugate_families,
    simulate_separated_clusters,
)
from reference.enumeration import compute_row_log_probabilities
from scipy.special import logsumexp
from warning_filters import ignore_iteration_limit, ignore_unidentified

import urnmix as um
from urnmix.inference.mcmc import compiled_logp, compiled_overdispersed_logp
from urnmix.inference.mcmc.reparameterization import TailTransform, apply_tail_transform


@parametrize_all_families
@pytest.mark.parametrize("estimate", ["map", "map-simplex"])
def test_log_posterior_matches_pymc_logp_and_its_gradient_is_zero(family, estimate):
    model = family(2, concentration=1.7, weight_concentration=2.5)
    data = TINY_DATA[family]
    fit = um.fit_em(model, data, estimate=estimate, seed=1)
    pymc_model = model.to_pymc(data)
    point = convert_fit_to_point(pymc_model, fit)
    jacobian = estimate == "map"
    assert fit.log_posterior == pytest.approx(
        compile_pymc_logp(pymc_model, jacobian)(point), abs=1e-8
    )
    gradient = pymc_model.compile_dlogp(jacobian=jacobian, mode="FAST_COMPILE")(point)
    assert np.abs(gradient).max() < 1e-4


def test_log_posterior_with_covariates_and_an_asymmetric_beta_matches_pymc_logp():
    data = simulate_separated_clusters(um.BernoulliMixture, 40)[0]
    covariates = np.random.default_rng(0).normal(5, 3, (40, 2))
    data = um.read(data, covariates=covariates)
    model = um.BernoulliMixture(3, concentration=(0.5, 2))
    fit = um.fit_em(model, data, seed=1)
    pymc_model = model.to_pymc(data)
    point = convert_fit_to_point(pymc_model, fit)
    assert fit.log_posterior == pytest.approx(compile_pymc_logp(pymc_model)(point), abs=1e-8)
    assert np.abs(pymc_model.compile_dlogp(mode="FAST_COMPILE")(point)).max() < 1e-3


@parametrize_all_families
@ignore_iteration_limit
def test_marginalized_logp_equals_the_sum_over_labelings(family):
    model = family(2, concentration=0.8)
    data = TINY_DATA[family]
    marginalized = model.to_pymc(data)
    labelled = model.to_pymc(data, marginalize=False)
    point = convert_fit_to_point(
        marginalized, um.fit_em(model, data, seed=1, search="random", max_iterations=1)
    )
    joint_logp = compile_pymc_logp(labelled)
    terms = [
        joint_logp(point | {"labels": np.array(z)}) for z in itertools.product([0, 1], repeat=6)
    ]
    assert compile_pymc_logp(marginalized)(point) == pytest.approx(logsumexp(terms), abs=1e-8)


@parametrize_all_families
def test_unmarginalized_model_supports_prior_sampling_and_graphviz(family):
    pymc_model = family(2, concentration=1.0).to_pymc(TINY_DATA[family], marginalize=False)
    prior = pm.sample_prior_predictive(
        5, pymc_model, random_seed=1, compile_kwargs={"mode": "FAST_COMPILE"}
    )
    assert prior.prior["labels"].shape == (1, 5, 6)
    assert prior.prior_predictive["observed"].shape[2:] == prior.observed_data["observed"].shape
    assert "labels -> observed" in pm.model_to_graphviz(pymc_model).source


@parametrize_all_families
@pytest.mark.parametrize("k", [1, 3, 11])
def test_scores_and_responsibilities_match_scipy(family, k):
    if k == 11:  # The row, cluster and feature counts are all equal.
        data = simulate_separated_clusters(family, 12, feature_count=11)[0][:11]
    else:
        data = simulate_separated_clusters(family, 60, feature_count=11)[0]
    fit = um.fit_em(family(k), data, seed=1, effort="low")
    log_joint = np.log(fit.weights) + compute_row_log_probabilities(
        family, data, fit.components, fit.precision
    )
    scores = logsumexp(log_joint, 1)
    np.testing.assert_allclose(fit.score_samples(data), scores, atol=1e-8)
    np.testing.assert_allclose(fit.responsibilities, np.exp(log_joint - scores[:, None]), atol=1e-9)
    assert fit.log_likelihood == pytest.approx(scores.sum(), abs=1e-7)


@parametrize_all_families
@ignore_unidentified
def test_nuts_gradient_matches_finite_differences(family):
    bound_model = um.fit_em(
        family(3, concentration=0.7), TINY_DATA[family], seed=1
    ).model_frame.bound_model
    parameters, direction = np.random.default_rng(0).normal(size=(2, bound_model.size, 3))

    def evaluate_log_density(step):
        return bound_model.compute_log_density(
            bound_model.normalize_parameters(parameters + step * direction)
        )

    derivative = (evaluate_log_density(1e-5)[0] - evaluate_log_density(-1e-5)[0]) / 2e-5
    assert (evaluate_log_density(0)[1] * direction).sum() == pytest.approx(derivative, rel=1e-6)


@parametrize_conjugate_families
@pytest.mark.parametrize("row_count", [60, 3000])  # 3000 rows use lookup tables
def test_compiled_logp_matches_python(family, row_count):
    data = simulate_separated_clusters(family, row_count, feature_count=24)[0]
    rng = np.random.default_rng(0)
    data = np.where(rng.random(data.shape) < 0.05, 0 if family.kind == "counts" else np.nan, data)
    fit = um.fit_em(family(3, concentration=0.7), data, effort="low", seed=1)
    bound_model = fit.model_frame.bound_model
    parameters = fit.parameters.copy()
    free_indices = np.flatnonzero(~bound_model.get_reference_mask(parameters))
    position = rng.normal(size=len(free_indices))
    axes = rng.normal(0, 0.1, (len(free_indices), len(free_indices)))
    parameters.flat[free_indices] += axes @ position
    gradient = np.empty(len(free_indices))
    buffer = compiled_logp.pack_model(
        bound_model,
        fit.parameters,
        free_indices,
        axes,
        compiled_logp.build_contrast_sections(bound_model.family),
    )
    value, expected = bound_model.compute_log_density(bound_model.normalize_parameters(parameters))
    assert len(free_indices) == fit.n_parameters
    assert as_kernel(compiled_logp.evaluate_log_density)(
        buffer, position, gradient
    ) == pytest.approx(value, rel=1e-12)
    np.testing.assert_allclose(gradient, expected.take(free_indices) @ axes, atol=1e-8)


@pytest.mark.parametrize("k", [1, 3, 9])
@pytest.mark.parametrize("prior", [{}, {"concentration": 0.3, "rate": 2}])
def test_compiled_overdispersed_logp_matches_python_after_the_tail_transform(k, prior):
    model = um.DirichletMultinomialMixture(k, **prior)
    rng = np.random.default_rng(0)
    data = um.DirichletMultinomialMixture(3, 0.3, rate=1).simulate(80, 12, length=150, seed=1).data
    fit = um.fit_em(model, data, effort="low", seed=1)
    bound_model = fit.model_frame.bound_model
    parameters = fit.parameters.copy()
    free_indices = np.flatnonzero(~bound_model.get_reference_mask(parameters))
    transform = TailTransform.from_mode(bound_model, parameters, free_indices)
    position = rng.normal(size=len(free_indices))
    axes = rng.normal(0, 0.1, (len(free_indices), len(free_indices)))
    buffer = compiled_overdispersed_logp.pack_model(
        bound_model, parameters, free_indices, axes, transform
    )
    gradient = np.empty(len(free_indices))
    parameters.flat[free_indices], derivative, second_derivative = apply_tail_transform(
        transform, transform.origin + axes @ position
    )
    value, expected = bound_model.compute_log_density(bound_model.normalize_parameters(parameters))
    assert transform.stretch.any() or k == 1
    actual = as_kernel(compiled_overdispersed_logp.evaluate_log_density)(buffer, position, gradient)
    assert actual == pytest.approx(value + np.log(derivative).sum(), rel=1e-12)
    expected = (expected.take(free_indices) * derivative + second_derivative / derivative) @ axes
    np.testing.assert_allclose(gradient, expected, atol=1e-8)


@parametrize_all_families
def test_simulation_is_reproducible_and_has_the_specified_means(family):
    data, truth = simulate_separated_clusters(family, 6000, seed=3)
    np.testing.assert_array_equal(data, simulate_separated_clusters(family, 6000, seed=3)[0])
    if family is um.CategoricalMixture:
        data = (data[..., None] == np.arange(3)).reshape(6000, -1)
    scale = 30 if family.kind == "counts" else 1
    for cluster, expected in enumerate(truth.components):
        members = data[truth.labels == cluster] / scale
        assert (
            np.abs(members.mean(0) - expected) < 4.5 * members.std(0) / np.sqrt(len(members))
        ).all()
    standard_errors = np.sqrt(truth.weights * (1 - truth.weights) / 6000)
    assert (np.abs(np.bincount(truth.labels) / 6000 - truth.weights) < 4.5 * standard_errors).all()


@pytest.mark.parametrize("length", [6, 500])  # sampled per token at 6, per feature at 500
def test_simulated_variance_matches_the_dirichlet_multinomial(length):
    model = um.DirichletMultinomialMixture(1)
    truth = model.simulate(20_000, components=[[0.3, 0.7]], precision=4, length=length, seed=1)
    expected = length * 0.21 * (length + 4) / 5
    assert truth.data.matrix.toarray()[:, 0].var() == pytest.approx(expected, rel=0.04)
