"""Predictive checks, prior sensitivity, and the comparison of EM with MCMC."""

import itertools

import arviz as az
import numpy as np
import pytest
from cases import TINY_DATA, parametrize_all_families, simulate_separated_clusters
from reference.enumeration import Enumeration
from sklearn.metrics import mutual_info_score
from warning_filters import ignore_short_chains

import urnmix as um

FAST_OPTIONS = {"draws": 200, "tune": 200, "chains": 2, "seed": 1}


@parametrize_all_families
def test_check_passes_for_data_simulated_from_the_model(family):
    data = simulate_separated_clusters(family, 300)[0]
    checks = um.check(um.sample(family(3), data, **FAST_OPTIONS), data)
    assert checks.passed and not checks.worst_rows["flagged"].any()


def test_check_identifies_dependent_items():
    data = simulate_separated_clusters(um.BernoulliMixture, 500)[0]
    data[:, 7] = np.where(np.arange(500) % 5, data[:, 4], data[:, 7])
    checks = um.check(um.sample(um.BernoulliMixture(3), data, **FAST_OPTIONS))
    assert "pairwise dependence" in checks.failed and checks.pairs.index[0] == "4 & 7"
    assert "larger K" in str(checks)
    assert az.plot_ppc_dist(checks.tree, var_names="pair_correlation").viz["figure"].item().axes


def test_twins_are_overdispersed_under_a_multinomial(twins):
    checks = um.check(
        um.sample(um.MultinomialMixture(4), twins, effort="low", **FAST_OPTIONS), twins
    )
    assert "burstiness" in checks.failed
    assert "DirichletMultinomialMixture" in checks.table.loc["burstiness", "advice"]


@pytest.mark.parametrize("k", [3, 6])
@pytest.mark.long
def test_the_last_two_rows_of_flake_fit_worst(real, k):
    full_data = um.read(real / "flake/counts.mtx.gz")
    worst_rows = um.check(
        um.sample(um.MultinomialMixture(k), full_data, effort="low", **FAST_OPTIONS), full_data
    ).worst_rows
    assert set(worst_rows.index[:2]) == {602, 603} and worst_rows["flagged"].iloc[:2].all()


@ignore_short_chains
def test_check_raises_for_different_data():
    data = TINY_DATA[um.MultinomialMixture]
    with pytest.raises(um.DataError, match="not the data"):
        um.check(um.sample(um.MultinomialMixture(2), data, **FAST_OPTIONS), data[::-1])


def test_prior_predictive_check_detects_prior_data_conflict():
    rare_items = (np.random.default_rng(0).random((200, 10)) < 0.03).astype(int)
    assert (
        "feature frequencies" in um.check(um.BernoulliMixture(2, 50.0), rare_items, seed=1).failed
    )
    compatible_checks = um.check(um.BernoulliMixture(2, (0.3, 9.0)), rare_items, seed=1)
    assert compatible_checks.passed and "prior_predictive" in compatible_checks.tree


def test_check_prior_distinguishes_robust_from_sensitive_fits():
    robust_fit = um.fit_em(
        um.MultinomialMixture(3), simulate_separated_clusters(um.MultinomialMixture)[0], seed=1
    )
    assert um.check_prior(robust_fit).robust
    sensitive_fit = um.fit_em(um.BernoulliMixture(2, 0.3), TINY_DATA[um.BernoulliMixture], seed=1)
    assert not um.check_prior(sensitive_fit, [100]).robust


@parametrize_all_families
def test_em_and_mcmc_agree_on_separated_clusters(family):
    data = simulate_separated_clusters(family, 240)[0]
    fit = um.fit_em(family(3), data, seed=1)
    idata = um.sample(family(3), data, **FAST_OPTIONS)
    comparison = um.compare_em_mcmc(fit, idata, folds=2, max_rows=50)
    assert comparison.agreement > 0.97 and comparison.coclustering.shape == (50, 50)
    assert (comparison.weights["low"] < comparison.weights["map"]).all()
    assert (comparison.weights["map"] < comparison.weights["high"]).all()
    np.testing.assert_allclose(
        comparison.components["map"], comparison.components["mean"], atol=0.03
    )
    np.testing.assert_allclose(comparison.methods["held_out"], um.loo(idata).elpd / 240, rtol=0.04)


def test_em_is_overconfident_on_sparse_text():
    data = um.MultinomialMixture(3, 1.0).simulate(120, 400, length=15, seed=1).data
    model = um.MultinomialMixture(3, 0.3)
    comparison = um.compare_em_mcmc(
        um.fit_em(model, data, seed=1), um.sample(model, data, **FAST_OPTIONS)
    )
    assert len(comparison.overconfident) > 10
    assert comparison.methods.loc["MCMC", "held_out"] > comparison.methods.loc["EM", "held_out"]


def test_coclustering_and_consensus_match_enumeration():
    family = um.MultinomialMixture
    data = TINY_DATA[family]
    model = family(2, 0.3)
    exact = Enumeration(family, data, 0.3)
    idata = um.sample(model, data, sampler="gibbs", draws=4000, seed=1)
    comparison = um.compare_em_mcmc(um.fit_em(model, data, seed=1), idata, folds=0)
    coclustering = comparison.coclustering.sort_index().sort_index(axis=1).to_numpy()
    np.testing.assert_allclose(
        coclustering[np.triu_indices(6, 1)], exact.compute_coclustering(2), atol=0.04
    )

    def compute_expected_vi(labels):
        entropy = mutual_info_score(labels, labels)
        return sum(
            probability * (entropy + mutual_info_score(z, z) - 2 * mutual_info_score(labels, z))
            for z, probability in zip(*exact.compute_labeling_posterior(2))
        )

    min_expected_vi = min(
        compute_expected_vi((0, *labels)) for labels in itertools.product([0, 1], repeat=5)
    )
    assert compute_expected_vi(comparison.consensus) == pytest.approx(min_expected_vi)
    assert comparison.expected_vi == pytest.approx(min_expected_vi, abs=0.06)
