"""EM: monotonicity, point estimates, the search over starts, and argument validation."""

import numpy as np
import pytest
from cases import FAMILIES, TINY_DATA, parametrize_all_families, simulate_separated_clusters
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import optimize, stats
from sklearn.metrics import adjusted_rand_score
from warning_filters import ignore_short_chains

import urnmix as um

ignore_convergence_warning = pytest.mark.filterwarnings("ignore::urnmix.ConvergenceWarning")
count_tables = arrays(
    np.int64, st.tuples(st.integers(1, 12), st.integers(1, 5)), elements=st.integers(0, 4)
)


@ignore_convergence_warning
@given(count_tables, st.sampled_from(FAMILIES), st.integers(1, 4), st.sampled_from(["map", "ml"]))
def test_em_is_monotone_and_responsibilities_sum_to_one(table, family, k, estimate):
    table = table % 2 if family is um.BernoulliMixture else table
    settings = {"search": "random", "restarts": 1, "max_iterations": 300}
    fit = um.fit_em(family(k), table, estimate=estimate, seed=1, **settings)
    assert (np.diff(fit.trace) >= -1e-7).all()
    assert np.isfinite(fit.trace).all()
    assert (np.diff(fit.weights) <= 0).all()
    np.testing.assert_allclose(fit.responsibilities.sum(1), 1)


@parametrize_all_families
def test_recovers_simulated_clusters(family):
    data, truth = simulate_separated_clusters(family, 900)
    fit = um.fit_em(family(3), data, seed=1)
    assert adjusted_rand_score(truth.labels, fit.labels) > 0.97
    np.testing.assert_allclose(fit.components, truth.components, atol=0.09)
    assert fit.converged
    assert fit.n_best > len(fit.restarts) / 2


@pytest.mark.parametrize(("estimate", "pseudo_count"), [("map", 2), ("map-simplex", 1), ("ml", 0)])
def test_estimate_determines_pseudo_count(estimate, pseudo_count):
    data = TINY_DATA[um.MultinomialMixture]
    fit = um.fit_em(um.MultinomialMixture(1, concentration=2), data, estimate=estimate)
    smoothed_counts = data.sum(0) + pseudo_count
    np.testing.assert_allclose(fit.components[0], smoothed_counts / smoothed_counts.sum())


def test_map_simplex_raises_when_posterior_has_no_mode():
    with pytest.raises(um.DataError, match="no mode"):
        um.fit_em(
            um.BernoulliMixture(2, 0.5), TINY_DATA[um.BernoulliMixture], estimate="map-simplex"
        )


@ignore_convergence_warning
@parametrize_all_families
def test_lower_bound_and_kl_divergence_sum_to_log_likelihood(family):
    data = simulate_separated_clusters(family, 60)[0]
    initial_fit = um.fit_em(family(3), data, search="random", restarts=1, max_iterations=0, seed=1)
    final_fit = um.fit_em(family(3), data, start=initial_fit, max_iterations=30)
    assert final_fit.bound().kl_gap == pytest.approx(0, abs=1e-8)
    stale_bound = final_fit.bound(initial_fit.responsibilities)
    expected = stats.entropy(initial_fit.responsibilities, final_fit.responsibilities, axis=1).sum()
    assert stale_bound.kl_gap == pytest.approx(expected) and expected > 1
    assert stale_bound.lower_bound + stale_bound.kl_gap == pytest.approx(final_fit.log_likelihood)


def test_search_escapes_local_optima_of_long_documents():
    truth = um.MultinomialMixture(12, concentration=1.0).simulate(600, 1500, length=80, seed=1)
    model = um.MultinomialMixture(12, concentration=1.0)
    fit = um.fit_em(model, truth.data, seed=1)
    assert fit.log_posterior > um.fit_em(model, truth.data, search="random", seed=1).log_posterior
    assert (
        fit.log_posterior >= um.fit_em(model, truth.data, start=truth.labels).log_posterior - 1e-3
    )


def test_no_cluster_is_empty_when_using_it_improves_objective():
    data = np.kron(np.eye(10, dtype=int), np.full((3, 8), 20))
    for effort in ("low", "normal"):
        fit = um.fit_em(um.MultinomialMixture(10, 0.1), data, seed=1, effort=effort)
        assert len(set(fit.labels)) == fit.effective_k == 10


def test_search_on_subsample_reaches_full_data_optimum():
    truth = um.MultinomialMixture(4, 0.3).simulate(70_000, 200, length=12, seed=1)
    model = um.MultinomialMixture(4, 0.3)
    expected = um.fit_em(model, truth.data, start=truth.labels).log_posterior
    assert um.fit_em(model, truth.data, seed=1).log_posterior == pytest.approx(expected, abs=0.01)


@ignore_short_chains
def test_learned_concentration_maximizes_marginal_likelihood():
    truth = um.MultinomialMixture(3, concentration=0.25).simulate(200, 400, length=80, seed=2)
    counts = (truth.labels == np.arange(3)[:, None]) @ truth.data.matrix.toarray()

    model = um.MultinomialMixture(3)
    fit = um.fit_em(model, truth.data, seed=1)
    assert 0.2 <= fit.model.pooling < 0.65
    base_measure = (counts.sum(0) + 1.0) ** fit.model.pooling

    def compute_loss(concentration):
        return -stats.dirichlet_multinomial.logpmf(
            counts, concentration * base_measure / base_measure.mean(), counts.sum(1)
        ).sum()

    expected = optimize.minimize_scalar(compute_loss, bounds=(0.01, 5)).x
    assert fit.concentration == pytest.approx(expected, rel=0.01)
    posterior = um.sample(model, truth.data, seed=2, draws=100, tune=10)
    assert float(posterior.posterior["concentration"].mean()) == pytest.approx(expected, rel=0.05)


def test_information_criteria_of_map_fit_use_maximum_likelihood():
    data = simulate_separated_clusters(um.BernoulliMixture, 80, feature_count=6)[0]
    ml_fit = um.fit_em(um.BernoulliMixture(3), data, estimate="ml", seed=1)
    fit = um.fit_em(um.BernoulliMixture(3), data, seed=1)
    assert fit.bic == pytest.approx(-2 * ml_fit.log_likelihood + 20 * np.log(80), abs=1e-3)
    assert fit.aic == pytest.approx(-2 * ml_fit.log_likelihood + 40, abs=1e-3)
    entropy = stats.entropy(ml_fit.responsibilities, axis=1).sum()
    assert fit.icl == pytest.approx(fit.bic + 2 * entropy, abs=0.05)


@pytest.mark.parametrize(
    "call",
    [
        lambda: um.MultinomialMixture(0),
        lambda: um.MultinomialMixture(2.5),
        lambda: um.MultinomialMixture(2, concentration=0),
        lambda: um.MultinomialMixture(2, concentration=(1, 2)),
        lambda: um.BernoulliMixture(2, weight_concentration=float("nan")),
        lambda: um.fit_em(um.BernoulliMixture, np.eye(3)),
        lambda: um.fit_em(um.BernoulliMixture(2), np.eye(3), estimate="mle"),
        lambda: um.fit_em(um.BernoulliMixture(2), np.eye(3), seed=-1),
        lambda: um.fit_em(um.BernoulliMixture(2), np.ones(3)),
        lambda: um.fit_em(um.BernoulliMixture(2), np.ones((0, 3))),
        lambda: um.fit_em(um.BernoulliMixture(2), np.eye(3), weights=[1, 0.5, 1]),
        lambda: um.sample(um.DirichletMultinomialMixture(2), np.eye(3), sampler="gibbs"),
        lambda: um.compare_k(um.BernoulliMixture(2), np.eye(3), []),
    ],
)
def test_invalid_arguments_raise_data_error(call):
    with pytest.raises(um.DataError):
        call()


@pytest.mark.parametrize("seed", range(4))
def test_search_recovers_many_clusters_in_low_dimensional_data(seed):
    model = um.MultinomialMixture(12, 0.1)
    truth = model.simulate(600, 50, weights=np.ones(12) / 12, seed=seed)
    fit_from_truth = um.fit_em(model, truth.data, start=truth.labels)
    assert (
        um.fit_em(model, truth.data, seed=seed).log_posterior > fit_from_truth.log_posterior - 0.01
    )
