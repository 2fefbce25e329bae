"""Samplers against enumeration. Each test must also detect a deliberately incorrect sampler."""

import json
import pickle
import tracemalloc
from dataclasses import replace

import arviz as az
import numpy as np
import pytest
import xarray as xr
from cases import (
    TINY_DATA,
    build_model_frame,
    parametrize_conjugate_families,
    simulate_separated_clusters,
)
from reference.enumeration import (
    Enumeration,
    compute_max_standardized_error,
    compute_mcse,
    compute_pair_indicators,
    compute_row_log_probabilities,
)
from scipy import sparse, stats
from scipy.special import logsumexp
from warning_filters import ignore_short_chains

import urnmix as um
from urnmix.inference.assessment import posterior_draws
from urnmix.inference.collapsed import chain_state, gibbs
from urnmix.inference.collapsed.conditionals import draw_parameters
from urnmix.inference.collapsed.gibbs import ModeJumps, PartialScan, Schedule
from urnmix.inference.mcmc import relabeling
from urnmix.inference.mcmc.convergence import Convergence
from urnmix.models.family import build_csr

MAX_Z_SCORE = 4.5  # Monte Carlo standard errors
MODES = [np.array([0, 0, 1, 1, 1, 0]), np.array([0, 2, 2, 1, 2, 1]), np.array([1, 1, 0, 0, 1, 0])]
MOVES = {
    "sweep": (Schedule(splits=0), None),
    "group swap": (Schedule(swaps=20, splits=0), None),
    "jump": (Schedule(splits=0), ModeJumps.from_modes(MODES)),
    "split or merge": (Schedule(splits=20, move_type_probabilities=(1.0, 0.0, 0.0)), None),
    "reallocate": (Schedule(splits=20, move_type_probabilities=(0.0, 1.0, 0.0)), None),
    "merge and split": (Schedule(splits=60, move_type_probabilities=(0.0, 0.0, 1.0)), None),
}


def run_moves(model, data, schedule, jumps, iterations, **options):
    model_frame = build_model_frame(model, data)
    rng = np.random.default_rng(1)
    family = model_frame.bound_model.family
    prior = chain_state.build_fixed_k_prior(3, model.weight_concentration)
    chain = chain_state.start_chain(
        family, prior, model_frame.data.index.astype(np.int32), MODES[1]
    )
    batches = list(
        gibbs.iter_batches(family, chain, iterations, rng, schedule, jumps=jumps, **options)
    )
    assert batches[-1].log_joint[-1] == pytest.approx(
        chain_state.compute_log_joint(family, chain), abs=1e-3
    )
    return np.concatenate([batch.labels for batch in batches])[None]


@parametrize_conjugate_families
@pytest.mark.parametrize("move", MOVES)
def test_move_preserves_exact_posterior(family, move):
    data = TINY_DATA[family]
    schedule, jumps = MOVES[move]
    exact = Enumeration(family, data, 0.5, 0.7).compute_coclustering(3)

    def compute_error(concentration):
        labels = run_moves(family(3, concentration, 0.7), data, schedule, jumps, 30_000)
        return compute_max_standardized_error(compute_pair_indicators(labels), exact)

    assert compute_error(0.5) < MAX_Z_SCORE < compute_error(0.65)
    if move != "sweep":  # the move must also be accepted without Gibbs sweeps
        move_only_labels = run_moves(
            family(3, 0.5, 0.7), data, schedule._replace(sweeps=0), jumps, 200
        )
        assert len(np.unique(compute_pair_indicators(move_only_labels[0]), axis=0)) > 2


def test_partial_scan_preserves_exact_posterior():
    family = um.MultinomialMixture
    exact = Enumeration(family, TINY_DATA[family], 0.5, 0.7).compute_coclustering(3)
    partial_scan = PartialScan(4, np.array([1, 5]), split_period=8)

    def compute_error(concentration):
        model = family(3, concentration, 0.7)
        labels = run_moves(
            model, TINY_DATA[family], Schedule(), None, 80_000, partial_scan=partial_scan
        )
        assert (labels[0, 1::4, 0] == labels[0, ::4, 0]).all()
        return compute_max_standardized_error(compute_pair_indicators(labels), exact)

    assert compute_error(0.5) < MAX_Z_SCORE < compute_error(0.65)


@pytest.mark.filterwarnings("ignore::urnmix.ConvergenceWarning")
@pytest.mark.parametrize("k, period_increases", [(2, True), (4, False)])
def test_split_period_increases_only_if_tuning_accepts_no_split(k, period_increases, monkeypatch):
    probabilities = np.array([[0.4] * 30, [0.6] * 30])
    periods = []
    original_iter_batches = gibbs.iter_batches
    data = (
        um.BernoulliMixture(2)
        .simulate(2000 if period_increases else 60, components=probabilities, seed=1)
        .data
    )

    def record_split_period(*arguments, partial_scan, **settings):
        periods.append((partial_scan or PartialScan()).split_period)
        return original_iter_batches(*arguments, partial_scan=partial_scan, **settings)

    monkeypatch.setattr(gibbs, "iter_batches", record_split_period)
    um.sample(um.BernoulliMixture(k, 1.0), data, sampler="gibbs", draws=50, chains=1, seed=1)
    assert periods[0] == 1 and (periods[-1] > 1) == period_increases


@pytest.mark.filterwarnings("ignore::urnmix.ConvergenceWarning")
def test_log_likelihood_of_repeated_rows_is_expanded_lazily():
    data = np.tile(TINY_DATA[um.BernoulliMixture], (4000, 1))
    um.sample(um.BernoulliMixture(1), data, draws=10, chains=1, seed=1)
    tracemalloc.start()
    posterior = um.sample(um.BernoulliMixture(1), data, draws=200, chains=1, seed=1)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    values = pickle.loads(pickle.dumps(posterior)).log_likelihood["observed"].values
    probabilities = posterior.posterior["components"].values[0, -1, 0]
    assert allocated_bytes < values.nbytes / 2
    np.testing.assert_allclose(
        values[0, -1], np.nansum(stats.bernoulli.logpmf(data, probabilities), 1)
    )


def compute_label_invariant_statistics(posterior, family):
    weights = posterior.posterior["weights"].values
    components = posterior.posterior["components"].values
    profile = (weights[..., None] * components).sum(2)
    if family is um.BernoulliMixture:
        profile = np.stack([1 - profile, profile], -1).reshape(*profile.shape[:2], -1)
    return np.concatenate([profile, (weights**2).sum(2, keepdims=True)], 2)


@parametrize_conjugate_families
@pytest.mark.parametrize("sampler", ["nuts", "blocked", "gibbs"])
def test_posterior_and_loo_match_enumeration(family, sampler):
    data = TINY_DATA[family]
    enumeration = Enumeration(family, data, 0.8, 1.5)

    def compute_errors(model):
        posterior = um.sample(model, data, sampler=sampler, draws=3000, seed=1)
        unique_row_log_likelihood = posterior["pattern_log_likelihood"]["observed"].values
        inverse_likelihood = np.exp(
            -unique_row_log_likelihood[..., posterior["constant_data"]["pattern"].values]
        )
        np.testing.assert_allclose(
            um.loo(posterior).elpd_i, -np.log(inverse_likelihood.mean((0, 1))), atol=0.02
        )
        return [
            compute_max_standardized_error(
                compute_label_invariant_statistics(posterior, family),
                np.append(*enumeration.compute_label_invariant_moments(2)),
            ),
            compute_max_standardized_error(
                compute_pair_indicators(posterior["labels"]["labels"].values),
                enumeration.compute_coclustering(2),
            ),
            compute_max_standardized_error(
                inverse_likelihood, np.exp(-enumeration.compute_pointwise_loo(2))
            ),
        ]

    assert (
        max(compute_errors(family(2, 0.8, 1.5)))
        < MAX_Z_SCORE
        < min(compute_errors(family(2, 2.0, 0.5)))
    )


@pytest.mark.parametrize("sampler", ["nuts", "blocked"])
def test_dirichlet_multinomial_matches_importance_sampling(sampler):
    family = um.DirichletMultinomialMixture
    data = np.array([[3, 0, 0], [1, 2, 0]])
    rng = np.random.default_rng(0)
    alpha = rng.gamma(0.6, 2, (200_000, 2, 3)) + 1e-300
    weights = rng.dirichlet([1, 1], 200_000)
    flat_alpha = alpha.reshape(-1, 3)
    log_likelihoods = compute_row_log_probabilities(
        family, data, flat_alpha, np.ones(len(flat_alpha))
    ).reshape(2, -1, 2)
    importance_weights = np.exp(logsumexp(log_likelihoods + np.log(weights), 2).sum(0))
    expected = np.average((weights[..., None] * alpha).sum(1), 0, importance_weights)

    def compute_error(model):
        draws = um.sample(model, data, sampler=sampler, draws=1000, chains=2, seed=1).posterior
        mean_alpha = (draws["weights"] * draws["precision"] * draws["components"]).sum("cluster")
        return compute_max_standardized_error(mean_alpha.values, expected)

    assert (
        compute_error(family(2, 0.6, rate=0.5))
        < MAX_Z_SCORE
        < compute_error(family(2, 0.9, rate=0.5))
    )


@pytest.mark.parametrize("family", [um.MultinomialMixture, um.BernoulliMixture])
def test_sampler_passes_geweke_test(family):
    """Check that alternating a sampler step with data simulation leaves the prior invariant."""

    def compute_error(concentration):
        rng = np.random.default_rng(2)
        rows = np.arange(6, dtype=np.int32)
        model_frame = build_model_frame(family(2, concentration), TINY_DATA[family])
        matrix = model_frame.data.matrix[model_frame.data.index]
        labels = rows % 2
        history = []
        parameters = np.empty((1, model_frame.bound_model.size, 2))
        for _ in range(2500):
            bound_family = model_frame.bound_model.family.rebind(
                build_csr(matrix.data, matrix.indices, matrix.indptr, 4)
            )
            chain = chain_state.start_chain(
                bound_family, chain_state.build_fixed_k_prior(2, 1), rows, labels
            )
            labels = next(
                gibbs.iter_batches(bound_family, chain, 1, rng, Schedule(1, 1, 1))
            ).labels[0]
            draw_parameters(
                replace(model_frame.bound_model, family=bound_family),
                rows,
                labels[None],
                parameters,
                rng,
            )
            matrix = bound_family.simulate(parameters[0, 1:], rows, labels, rng)
            probabilities = np.exp(parameters[0])
            history.append(
                [labels[0] == labels[1], probabilities[0, 0] ** 2, (probabilities[1:] ** 2).mean()]
            )
        total = bound_family.bounds[1] * 0.7
        return compute_max_standardized_error(
            np.array(history)[None], [2 / 3, 1 / 3, 0.7 * 1.7 / total / (total + 1)]
        )

    assert compute_error(0.7) < MAX_Z_SCORE < compute_error(1.0)


def test_samplers_agree_on_carcinoma_and_converge(carcinoma):
    def sample_parameters(sampler, concentration=1.0):
        posterior = um.sample(
            um.BernoulliMixture(3, concentration), carcinoma, sampler=sampler, seed=1
        )
        assert max(float(value.max()) for value in az.rhat(posterior).data_vars.values()) <= 1.01
        arrays = [
            posterior.posterior[name].values.reshape(4, 1000, -1)
            for name in ("weights", "components")
        ]
        return np.concatenate(arrays, 2)

    def compute_max_z_score(first, second):
        return (
            np.abs(first.mean((0, 1)) - second.mean((0, 1)))
            / np.hypot(compute_mcse(first), compute_mcse(second))
        ).max()

    reference = sample_parameters("nuts")
    assert (
        compute_max_z_score(reference, sample_parameters("gibbs"))
        < MAX_Z_SCORE
        < compute_max_z_score(reference, sample_parameters("gibbs", 0.7))
    )


def test_sample_uses_user_pymc_model():
    import pymc as pm

    family = um.BernoulliMixture
    data = TINY_DATA[um.BernoulliMixture]
    model = family(2, 0.8, 1.5)
    with model.to_pymc(data) as user_model:
        # Change the Beta(0.8, 0.8) priors to Beta(2, 2).
        pm.Potential(
            "more",
            1.2 * pm.math.log(user_model["components"] * (1 - user_model["components"])).sum(),
        )
    posterior = um.sample(model, data, pymc_model=user_model, draws=2000, seed=1)
    changed, unchanged = (Enumeration(family, data, prior, 1.5) for prior in (2.0, 0.8))
    changed_error, unchanged_error = (
        compute_max_standardized_error(
            compute_label_invariant_statistics(posterior, family),
            np.append(*enumeration.compute_label_invariant_moments(2)),
        )
        for enumeration in (changed, unchanged)
    )
    assert changed_error < MAX_Z_SCORE < unchanged_error
    np.testing.assert_allclose(um.loo(posterior).elpd_i, changed.compute_pointwise_loo(2), atol=0.1)


def test_relabeling_inverts_any_permutation_of_many_clusters():
    rng = np.random.default_rng(0)
    weights = np.sort(rng.dirichlet(np.full(30, 5)))[::-1]
    clusters = np.log(rng.dirichlet(np.ones(50), 30).T) + rng.normal(0, 0.1, (200, 50, 30))
    draws = np.concatenate([np.broadcast_to(np.log(weights), (200, 1, 30)), clusters], 1)
    permutations = rng.permuted(np.tile(np.arange(30), (200, 1)), axis=1)
    shuffled = np.take_along_axis(draws, permutations[:, None], 2)
    bound_model = build_model_frame(um.MultinomialMixture(30, 1.0), np.eye(50)).bound_model
    relabeling.relabel_by_weight(bound_model, shuffled, pivot=7)
    np.testing.assert_array_equal(shuffled, draws)


@ignore_short_chains
def test_auto_selects_the_sampler_that_suits_the_posterior():
    def select_sampler(model, data):
        return um.sample(model, data, seed=1, draws=20, tune=20, chains=1).attrs["sampler"]

    probabilities = np.array([[0.3] * 8, [0.6] * 8])
    overlapping = um.BernoulliMixture(2).simulate(
        20_000, components=probabilities, weights=[0.6, 0.4], seed=1
    )
    small_table = simulate_separated_clusters(um.BernoulliMixture)[0]
    corpus = um.MultinomialMixture(3).simulate(100, 500, seed=1).data
    assert select_sampler(um.BernoulliMixture(2), overlapping.data) == "nuts"
    assert select_sampler(um.BernoulliMixture(5), small_table) == "blocked"
    assert select_sampler(um.MultinomialMixture(3), corpus) == "gibbs"
    assert select_sampler(um.DirichletMultinomialMixture(3), corpus) == "blocked"


@ignore_short_chains
def test_deferred_row_results_equal_those_computed_at_once(monkeypatch):
    data = simulate_separated_clusters(um.BernoulliMixture)[0]
    settings = {"draws": 100, "tune": 50, "chains": 2, "bootstrap": 0, "k_posterior": False}

    def sample_posterior():
        sweep = um.compare_k(um.BernoulliMixture(1), data, [4], memory=1e9, seed=1, **settings)
        return sweep.posteriors[4]

    deferred = sample_posterior()
    monkeypatch.setattr(posterior_draws, "_MAX_DEFERRED_BYTES", 0)
    immediate = sample_posterior()
    for group in ("labels", "log_likelihood", "pattern_log_likelihood", "memberships"):
        xr.testing.assert_allclose(deferred[group].to_dataset(), immediate[group].to_dataset())


def test_draws_are_thinned_to_memory_limit_and_thinning_is_reported():
    corpus = um.MultinomialMixture(3).simulate(100, 500, seed=1).data
    posterior = um.sample(um.MultinomialMixture(3), corpus, seed=1, memory=5e6)
    assert posterior.nbytes < 5e6 and posterior.sample_stats.sizes["draw"] == 1000
    assert "posterior keeps 1 draw in" in str(um.diagnose(posterior))
    assert posterior["labels"]["labels"].dtype == np.uint8


def test_nuts_raises_for_high_dimensional_data():
    data = sparse.eye_array(50, 30_000, dtype=int)
    with pytest.raises(um.DataError, match="fit_em"):
        um.sample(um.DirichletMultinomialMixture(2), data, sampler="nuts")


def test_chains_agree_on_flake(flake):
    diagnostics = um.diagnose(um.sample(um.MultinomialMixture(3), flake, seed=1))
    assert (
        diagnostics.r_hat_log_joint <= 1.01
        and diagnostics.agreement >= 0.95
        and diagnostics.trusted
    )


def test_loo_refits_when_removing_row_changes_dominant_mode():
    """Rows 8 and 9 share rare words. Without row 8, row 9 moves to the other cluster."""
    rng = np.random.default_rng(0)
    data = np.zeros((10, 80))
    data[:4, :25] = rng.poisson(3, (4, 25))
    data[4:9, 25:50] = rng.poisson(3, (5, 25))
    data[8:, 50:] = 1
    data[9, :8] = 1
    posterior = um.sample(um.MultinomialMixture(2, 0.1), data, seed=1)
    exact = Enumeration(um.MultinomialMixture, data, 0.1).compute_pointwise_loo(2)
    assert um.loo(posterior, refit=False).elpd_i[8] > exact[8] + 10
    np.testing.assert_allclose(um.loo(posterior).elpd_i, exact, atol=0.3)


def test_loo_with_deferred_integration_on_many_rows_matches_gibbs():
    data = simulate_separated_clusters(um.BernoulliMixture, 2500, feature_count=6)[0]
    settings = {"draws": 400, "tune": 200, "chains": 2, "seed": 1}
    nuts_posterior, gibbs_posterior = (
        um.sample(um.BernoulliMixture(3), data, sampler=sampler, **settings)
        for sampler in ("nuts", "gibbs")
    )
    assert nuts_posterior.attrs["likelihood"] == "conditional"
    assert um.loo(nuts_posterior).elpd == pytest.approx(um.loo(gibbs_posterior).elpd, abs=1.5)


def test_the_sampler_takes_more_steps_until_it_meets_the_standard(monkeypatch):
    model = um.BernoulliMixture(2, 1.0)
    data = model.simulate(1000, components=[[0.33] * 6, [0.6] * 6], weights=[0.6, 0.4], seed=1).data
    idata = um.sample(model, data, sampler="gibbs", seed=1)
    assert json.loads(idata.attrs["plan"])["steps_per_draw"] > 1 and um.diagnose(idata).trusted
    assert idata.posterior.sizes["draw"] == idata.sample_stats.sizes["draw"] == 1000
    for name in ("weights", "components"):
        assert az.rhat(idata)[name].max() <= 1.01 and az.ess(idata)[name].min() >= 400
    assert um.loo(idata).elpd == pytest.approx(um.loo(um.sample(model, data, seed=1)).elpd, abs=1)
    monkeypatch.setattr("urnmix.inference.mcmc.extension._MAX_STEPS_PER_DRAW", 1)
    with pytest.warns(um.ConvergenceWarning, match="mix too slowly"):
        assert not um.diagnose(um.sample(model, data, sampler="gibbs", seed=1)).trusted


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"r_hat": 1.06}, "parameters not converged"),
        ({"r_hat_log_joint": 1.02}, "log joint not converged"),
        ({"ess": 399}, "too few effective draws"),
        ({"divergences": 30}, "divergences"),
        ({"ess": 200, "n_stored_draws": 600}, "too few draws to show convergence"),
    ],
)
def test_trust_needs_the_standard_of_arviz(change, problem):
    convergence = Convergence(1.01, 400, 1.01, 400, 1.0, 1.0, 0.0, 4, 4000, [1.0])
    assert not convergence.problems and convergence._replace(**change).problems == [problem]
