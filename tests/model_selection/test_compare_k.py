"""The posterior of K, LOO, and the table that `compare_k` returns."""

import arviz as az
import numpy as np
import pytest
from cases import (
    TINY_DATA,
    build_model_frame,
    parametrize_all_families,
    parametrize_conjugate_families,
    simulate_separated_clusters,
)
from reference.enumeration import Enumeration
from scipy import stats
from scipy.special import gammaln
from warning_filters import ignore_mass_at_max_k, ignore_short_chains

import urnmix as um

FAST_OPTIONS = {"draws": 300, "tune": 200, "bootstrap": 5, "seed": 1}


def build_enumerable_data(family):
    """Return the family's six-row data set, with two more rows unless it is categorical."""
    data = TINY_DATA[family]
    if family.kind == "levels":
        return data
    return np.vstack([data, data[[0, 2], ::-1]])


@parametrize_conjugate_families
@pytest.mark.parametrize("prior", [None, stats.geom(0.4)], ids=["uniform", "geometric"])
@ignore_mass_at_max_k
def test_posterior_of_k_matches_enumeration(family, prior):
    data = build_enumerable_data(family)
    prior_weights = np.ones(10) if prior is None else prior.pmf(np.arange(1, 11))
    exact, occupied = Enumeration(family, data, 0.4, 0.7).compute_k_and_occupied_posteriors(
        prior_weights
    )

    def compute_errors(weight_concentration):
        result = um.posterior_k(
            family(1, 0.4, weight_concentration), data, max_k=10, prior=prior, seed=1
        )
        differences = np.abs(result.probabilities - exact)
        return max(differences.max(), np.abs(result.occupied - occupied).max()), (
            differences / result.mcse
        ).max()

    absolute_error, standardized_error = compute_errors(0.7)
    assert absolute_error < 0.01 and standardized_error < 4.5 < compute_errors(2.0)[1]


def test_dirichlet_process_matches_enumeration():
    family = um.MultinomialMixture
    data = build_enumerable_data(family)
    exact = Enumeration(family, data, 0.4).sum_partition_weights(
        lambda size: np.log(1.5) + gammaln(size)
    )
    result = um.posterior_k(family(1, 0.4), data, max_k=8, dirichlet_process=1.5, seed=1)
    np.testing.assert_allclose(result.occupied, exact / exact.sum(), atol=0.01)


def test_posterior_k_warns_for_mass_at_max_k():
    data = simulate_separated_clusters(um.MultinomialMixture, k=4)[0]
    with pytest.warns(um.ConvergenceWarning, match="max_k=3"):
        assert um.posterior_k(um.MultinomialMixture(1), data, max_k=3, seed=1).at_limit


@parametrize_conjugate_families
@pytest.mark.parametrize("sampler", ["nuts", "gibbs"])
def test_loo_is_exact_for_one_cluster_and_arviz_agrees(family, sampler):
    data = np.vstack([TINY_DATA[family], np.full(TINY_DATA[family].shape[1], np.nan)])
    idata = um.sample(family(1, 0.6), data, sampler=sampler, draws=500, seed=1)
    exact = Enumeration(family, TINY_DATA[family], 0.6).compute_pointwise_loo(1)
    np.testing.assert_allclose(um.loo(idata).elpd_i, [*exact, 0], atol=1e-9)
    # Here ArviZ gets the likelihood given the parameters, so its estimate has Monte Carlo error.
    ratios = np.exp(-idata["log_likelihood"]["observed"].isel(row=slice(-1)))
    errors = az.mcse(ratios.to_dataset())["observed"] / ratios.mean(("chain", "draw"))
    assert (np.abs(az.loo(idata).elpd_i[:-1].values - exact) < 4 * errors.values).all()


@pytest.mark.parametrize("sampler", ["nuts", "gibbs"])
def test_arviz_loo_is_exact_for_one_cluster_with_more_parameters_than_rows(sampler):
    counts = np.random.default_rng(0).poisson(0.4, (8, 70))
    idata = um.sample(um.MultinomialMixture(1, 0.6), counts, sampler=sampler, draws=500, seed=1)
    exact = stats.dirichlet_multinomial.logpmf(counts, 0.6 + counts.sum(0) - counts, counts.sum(1))
    assert az.loo(idata).elpd == pytest.approx(exact.sum(), abs=1e-6)


@pytest.mark.parametrize("model", [um.MultinomialMixture(3), um.BernoulliMixture(2)])
@pytest.mark.parametrize("seed", [1, 2])
@ignore_short_chains
def test_loo_matches_arviz_under_the_empirical_prior(model, seed):
    idata = um.sample(model, model.simulate(60, 200, seed=seed).data, seed=seed)
    np.testing.assert_allclose(az.loo(idata).elpd_i, um.loo(idata).elpd_i, atol=0.01)


@pytest.mark.parametrize("variant", ["groups", "priors", "many rows"])
@ignore_short_chains
def test_loo_warns_where_it_cannot_check_influential_rows(variant, monkeypatch):
    counts = um.MultinomialMixture(2, 1.0).simulate(40, 150, length=300, seed=1).data.matrix
    data = um.read(counts, groups=np.arange(40) % 2 if variant == "groups" else None)
    model = um.MultinomialMixture(2, weight_concentration=[2, 1] if variant == "priors" else 1)
    idata = um.sample(model, data, draws=300, chains=2, seed=1)
    if variant == "many rows":
        monkeypatch.setattr(
            "urnmix.inference.mcmc.initialization.get_search_sample_size", lambda k: 10
        )
    with pytest.warns(um.ConvergenceWarning, match="A long row can decide"):
        assert um.loo(idata).warning


def test_a_held_out_row_does_not_select_group_specific_words():
    counts = np.random.default_rng(0).poisson(2, (40, 12))
    counts[:, 0] = 0
    groups = np.arange(40) % 4
    counts[[0, 4, 8, 12], 0] = 3  # the minimum row count that makes a word group-specific
    bound_model = build_model_frame(
        um.MultinomialMixture(1, 1.0), um.read(counts, groups=groups)
    ).bound_model
    assert 0 in bound_model.group_effects.effect_features
    training_counts = (np.arange(40) > 0).astype(float)
    training_model = bound_model.spec.bind_data(bound_model.data.select_by_count(training_counts))
    assert 0 not in getattr(training_model.group_effects, "effect_features", ())


def test_untested_flags_are_missing(tmp_path):
    data = um.MultinomialMixture(8).simulate(300, 200, seed=1).data
    um.save(um.compare_k(um.MultinomialMixture(1), data, sampler="none", seed=1), tmp_path / "k.nc")
    sweep = um.load(tmp_path / "k.nc")
    assert sweep.table["trusted"].dropna().index.tolist() == list(sweep.fits)
    assert sweep.table["trusted"].isna().any() and sweep.table["identified"].all(skipna=False)
    assert sweep.plot() and "Start with" in str(sweep)
    sequences = [list("aabbb"), list("bbbaa"), list("aaaab")] * 4
    hmm_sweep = um.compare_k(um.HMM(1), sequences, [1, 2, 3], sampler="none", seed=1)
    assert hmm_sweep.table["identified"].isna().tolist() == [False, True, True]
    assert "Start with" in str(hmm_sweep)


def test_refits_match_enumeration(monkeypatch):
    family = um.MultinomialMixture
    data = TINY_DATA[family]
    idata = um.sample(family(2, 0.3), data, sampler="gibbs", seed=1)
    monkeypatch.setattr("urnmix.inference.assessment.loo._MIN_RELATIVE_ESS", 2.0)
    result = um.loo(idata)
    assert result.n_refitted == 5 and not result.warning
    np.testing.assert_allclose(
        result.elpd_i, Enumeration(family, data, 0.3).compute_pointwise_loo(2), atol=0.2
    )
    with pytest.warns(um.ConvergenceWarning, match="unreliable"):
        um.loo(idata, refit=False)


def test_loo_selects_the_true_k_with_a_large_vocabulary():
    data = um.MultinomialMixture(2, 0.2).simulate(80, 1500, length=80, seed=1).data
    loo_by_k = {
        str(k): um.loo(um.sample(um.MultinomialMixture(k, 0.2), data, draws=300, seed=1))
        for k in (1, 2, 6)
    }
    assert loo_by_k["2"].elpd > loo_by_k["1"].elpd + 100 and loo_by_k["2"].elpd > loo_by_k["6"].elpd
    assert az.compare(loo_by_k).index[0] == "2"


@pytest.mark.long
@parametrize_all_families
def test_sweep_finds_the_true_k(family):
    data = simulate_separated_clusters(family)[0]
    options = FAST_OPTIONS | {"chains": 2}
    sweep = um.compare_k(family(1), data, range(1, 5), **options)
    assert sweep.best_k == sweep.table["bic"].idxmin() == 3
    assert list(sweep.table.index) == list(sweep.fits) == list(sweep.posteriors) == [1, 2, 3, 4]
    assert sweep.table.loc[3, "stability"] > 0.9 and sweep.stability[3].min() > 0.9
    assert sweep.table.loc[3, "smallest"] == np.bincount(sweep.fits[3].labels).min()
    assert sweep.verdict.startswith("Start with 3 clusters") and "<table" in sweep._repr_html_()
    expected = az.compare(
        {str(k): um.loo(idata) for k, idata in sweep.posteriors.items()}, round_to="none"
    )
    for column in ("elpd", "se", "elpd_diff", "dse"):
        np.testing.assert_allclose(sweep.table[column], expected.sort_index()[column], atol=1e-6)
    if family is um.DirichletMultinomialMixture:
        assert sweep.table["laplace"].idxmin() == 3
    else:
        assert sweep.table["p_k"].idxmax() == 3


@pytest.mark.long
def test_compare_k_computes_kfold_and_likelihood_ratio_on_request():
    data = simulate_separated_clusters(um.BernoulliMixture, k=2, feature_count=6)[0]
    sweep = um.compare_k(
        um.BernoulliMixture(1, 1.0), data, [1, 2, 3], folds=5, lrt=39, **FAST_OPTIONS
    )
    assert sweep.table.loc[2, "lrt_p"] == 1 / 40 and sweep.table.loc[3, "lrt_p"] > 0.05
    np.testing.assert_allclose(sweep.table["kfold"], sweep.table["elpd"], rtol=0.02)
    unsampled = um.compare_k(um.BernoulliMixture(1), data, [1, 2, 3], sampler="none", seed=1)
    assert unsampled.best_k == 2 and not unsampled.posteriors


@ignore_short_chains
def test_the_largest_k_in_the_range_is_not_reported_as_the_true_k():
    data = simulate_separated_clusters(um.MultinomialMixture, k=6)[0]
    sweep = um.compare_k(um.MultinomialMixture(1), data, [1, 2, 3], sampler="gibbs", **FAST_OPTIONS)
    assert sweep.still_rising
    assert "end of the range" in sweep.verdict and "not a true number" in sweep.verdict


def test_laplace_evidence_matches_numerical_integration():
    data = (
        um.DirichletMultinomialMixture(1)
        .simulate(150, components=[[0.3, 0.7]], precision=5, length=20, seed=1)
        .data.matrix.toarray()
    )
    fit = um.fit_em(um.DirichletMultinomialMixture(1, 2.0, rate=0.5), data)
    offsets = np.linspace(-1.2, 1.2, 60)
    log_alpha = fit.parameters[1:, 0] + np.stack(np.meshgrid(offsets, offsets), -1).reshape(-1, 2)
    log_density = (stats.gamma.logpdf(np.exp(log_alpha), 2, scale=2) + log_alpha).sum(1)
    log_density += sum(
        stats.dirichlet_multinomial.logpmf(row, np.exp(log_alpha), 20) for row in data
    )
    log_integral = np.logaddexp.reduce(log_density) + 2 * np.log(offsets[1] - offsets[0])
    assert fit.log_evidence == pytest.approx(log_integral, abs=0.05)


@ignore_short_chains
def test_sweep_fit_and_posterior_order_equal_sized_clusters_identically():
    data = np.kron(np.eye(5), np.full((10, 3), 4))
    sweep = um.compare_k(um.MultinomialMixture(1), data, [5], sampler="gibbs", **FAST_OPTIONS)
    fit, idata = sweep.fits[5], sweep.posteriors[5]
    np.testing.assert_array_equal(idata.memberships["probability"].argmax("cluster"), fit.labels)
    np.testing.assert_array_equal(idata["labels"]["labels"][0, -1], fit.labels)
    np.testing.assert_allclose(
        idata.posterior["components"].mean(("chain", "draw")), fit.components, atol=0.01
    )
