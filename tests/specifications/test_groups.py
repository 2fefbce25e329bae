"""Groups, group effects and known labels, against PyMC and against enumeration."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from cases import (
    TINY_DATA,
    compile_pymc_logp,
    convert_fit_to_point,
    parametrize_all_families,
    simulate_separated_clusters,
)
from hypothesis import given
from hypothesis import strategies as st
from published_tables import get_tuberculin_counts
from reference.enumeration import (
    Enumeration,
    compute_max_standardized_error,
    compute_pair_indicators,
)
from scipy import stats
from scipy.special import gammaln, logsumexp
from warning_filters import ignore_iteration_limit

import urnmix as um
from urnmix.fitting.sample import sample_model_frame, validate_sampler_options
from urnmix.models.families import group_effects
from urnmix.models.mixing import hierarchical

GROUPS = list("aabbab")
KNOWN_LABELS = [0, None, None, 1, None, None]
COUNT_FAMILIES = [um.MultinomialMixture, um.DirichletMultinomialMixture]


def simulate_corpus(group_count=6, rows_per_group=25, word_count=80, seed=0, boilerplate_length=25):
    """Return a frame and labels of 3 topics, dominated by 3 boilerplate words per author."""
    rng = np.random.default_rng(seed)
    topics = rng.dirichlet(np.full(word_count, 0.5), 3)
    group = np.repeat(np.arange(group_count), rows_per_group)
    labels = np.concatenate(
        [rng.choice(3, rows_per_group, p=rng.dirichlet([3] * 3)) for _ in range(group_count)]
    )
    boilerplate = np.kron(np.eye(group_count, dtype=int), [1, 1, 1])[group]
    boilerplate = boilerplate * rng.poisson(boilerplate_length / 3, boilerplate.shape)
    frame = pd.DataFrame(np.hstack([rng.multinomial(40, topics[labels]), boilerplate])).add_prefix(
        "word"
    )
    return frame.assign(author=[f"author {n}" for n in group]), labels


def compute_ari(fit, labels):
    return um.compare_partitions(fit, labels).ari.iloc[0, 1]


@parametrize_all_families
@pytest.mark.parametrize("roles", ["groups", "known", "groups known covariates"])
def test_objective_matches_pymc_logp_and_gradient_is_zero(family, roles):
    side_information = {
        "groups": GROUPS,
        "known": KNOWN_LABELS,
        "covariates": {"age": [1, 5, 2, 8, 3, 3]},
    }
    data = um.read(TINY_DATA[family], **{role: side_information[role] for role in roles.split()})
    fit = um.fit_em(family(2, concentration=1.7), data, effort="low", seed=1)
    pymc_model = fit.model.to_pymc(data)
    point = convert_fit_to_point(pymc_model, fit)
    assert fit.log_posterior == pytest.approx(compile_pymc_logp(pymc_model)(point), abs=1e-8)
    assert np.abs(pymc_model.compile_dlogp(mode="FAST_COMPILE")(point)).max() < 1e-3
    assert np.diff(fit.trace).min() > -1e-9


@pytest.mark.parametrize("family", COUNT_FAMILIES)
def test_objective_with_group_effects_matches_pymc_logp_in_both_forms(family):
    frame, _ = simulate_corpus(2, 6, 4, boilerplate_length=12)
    data = um.read(frame, groups="author", known=[0, 1] * 5 + [None] * 2)
    fit = um.fit_em(family(2, concentration=0.8), data, effort="low", seed=1)
    marginalized_model = fit.model.to_pymc(data)
    latent_model = fit.model.to_pymc(data, marginalize=False)
    point = convert_fit_to_point(marginalized_model, fit)
    joint_logp = compile_pymc_logp(latent_model)
    assert len(fit.variables["wording"]) >= 6
    assert fit.log_posterior == pytest.approx(
        compile_pymc_logp(marginalized_model)(point), abs=1e-7
    )
    assert np.abs(marginalized_model.compile_dlogp(mode="FAST_COMPILE")(point)).max() < 2e-3
    terms = [
        joint_logp(point | {"labels": np.array(z)}) for z in itertools.product([0, 1], repeat=2)
    ]
    assert fit.log_posterior == pytest.approx(logsumexp(terms), abs=1e-7)
    assert np.diff(fit.trace).min() > -1e-8


@pytest.mark.parametrize("family", COUNT_FAMILIES)
def test_gradient_with_marginalized_concentrations_matches_finite_difference(family):
    model = family(3, "auto")
    data = um.read(simulate_corpus(3, 8, 5)[0], groups="author")
    bound_model = model.encode_data(data).estimate_priors().with_hyperpriors().bound_model
    unnormalized, direction = np.random.default_rng(0).normal(size=(2, bound_model.size, 3))

    def compute_density(step):
        return bound_model.compute_log_density(
            bound_model.normalize_parameters(unnormalized + step * direction)
        )

    finite_difference = (compute_density(1e-5)[0] - compute_density(-1e-5)[0]) / 2e-5
    assert (compute_density(0)[1] * direction).sum() == pytest.approx(finite_difference, rel=1e-6)


def compute_log_label_prior(labelings, concentrations):
    """Return log p(labels) for two clusters and groups a and b, by quadrature over the weights."""
    midpoints = (np.arange(400) + 0.5) / 400
    log_priors = []
    for concentration in concentrations:
        factor = np.clip(stats.beta.ppf(midpoints, concentration, concentration), 1e-12, 1 - 1e-12)
        first_weight = np.outer(midpoints, factor)
        second_weight = np.outer(1 - midpoints, 1 - factor)
        proportion = first_weight / (first_weight + second_weight)
        moments = np.array(
            [(proportion**n * (1 - proportion) ** (3 - n)).mean(1) for n in range(4)]
        )
        counts = [labelings[:, np.array(GROUPS) == name].sum(1) for name in "ab"]
        log_priors.append(np.log((moments[counts[0]] * moments[counts[1]]).mean(1)))
    return np.array(log_priors)


def compute_exact_group_means(family):
    enumeration = Enumeration(family, TINY_DATA[family], 0.8)
    labelings = np.indices([2] * 6).reshape(6, -1).T
    log_marginals = [
        sum(enumeration.compute_log_marginal(tuple(np.flatnonzero(z == c))) for c in (0, 1))
        for z in labelings
    ]
    concentrations = np.geomspace(0.1, 100, 61)[1::2]
    joint = compute_log_label_prior(labelings, concentrations) + log_marginals
    joint = np.exp(joint - logsumexp(joint))
    return np.append(
        joint.sum(0) @ compute_pair_indicators(labelings), joint.sum(1) @ np.log(concentrations)
    )


def compute_group_sampler_error(family, sampler):
    data = um.read(TINY_DATA[family], groups=GROUPS)
    posterior = um.sample(
        family(2, 0.8), data, sampler=sampler, draws=1500, tune=200, chains=2, seed=1
    )
    labels = posterior["labels"]["labels"]
    log_concentration = np.log(
        posterior["posterior"]["group_concentration"].sel(draw=labels["draw"]).values
    )
    series = np.dstack([compute_pair_indicators(labels.values), log_concentration])
    return compute_max_standardized_error(series, compute_exact_group_means(family))


@pytest.mark.parametrize(
    ("family", "sampler"),
    [
        (um.MultinomialMixture, "gibbs"),
        (um.CategoricalMixture, "gibbs"),
        (um.BernoulliMixture, "nuts"),
    ],
)
def test_samplers_with_groups_match_enumeration(family, sampler):
    assert compute_group_sampler_error(family, sampler) < 4


def test_enumeration_detects_biased_metropolis_acceptance(monkeypatch):
    original_metropolis = hierarchical.run_metropolis
    monkeypatch.setattr(
        hierarchical,
        "run_metropolis",
        lambda density, *arguments: original_metropolis(
            lambda log_values: density(log_values) + np.sum(log_values), *arguments
        ),
    )
    assert compute_group_sampler_error(um.MultinomialMixture, "gibbs") > 4


@pytest.mark.parametrize("sampler", ["gibbs", "nuts"])
def test_samplers_with_known_labels_match_enumeration(sampler):
    family = um.BernoulliMixture
    labelings, probabilities = Enumeration(
        family, TINY_DATA[family], 0.8
    ).compute_labeling_posterior(2)
    probabilities = probabilities * (labelings[:, 0] == 0) * (labelings[:, 3] == 1)
    data = um.read(TINY_DATA[family], known=KNOWN_LABELS)
    posterior = um.sample(family(2, 0.8), data, sampler=sampler, draws=1200, chains=2, seed=1)
    labels = posterior["labels"]["labels"].values.astype(float)
    unlabeled_rows = [1, 2, 4, 5]
    assert (labels[..., [0, 3]] == [0, 1]).all()
    assert (
        compute_max_standardized_error(
            labels[..., unlabeled_rows],
            (probabilities @ labelings / probabilities.sum())[unlabeled_rows],
        )
        < 4
    )


def compute_group_effect_sampler_error():
    """Return the largest sampler error, in Monte Carlo standard errors, with one group effect.

    Group a has a factor ρ on word 0. Given the labels, ρ and θ_0 are marginalized by quadrature.
    """
    rows = TINY_DATA[um.MultinomialMixture]
    labelings = np.indices([2] * 6).reshape(6, -1).T
    model_frame = um.MultinomialMixture(2, 0.8, group_concentration=2.0).encode_data(
        um.read(rows, groups=GROUPS)
    )
    learned = replace(model_frame.learned, group_features=[[0], []])
    options = validate_sampler_options("gibbs", 1500, 200, 2)
    posterior = sample_model_frame(replace(model_frame, learned=learned), options, 1)

    midpoints = (np.arange(300) + 0.5) / 300
    in_group_a = np.array(GROUPS) == "a"
    factor = stats.expon.ppf(midpoints)[:, None]
    theta_0 = stats.beta.ppf(midpoints, 0.8, 2.4)

    def compute_log_marginal(members):
        other_counts = rows[members, 1:].sum(0)
        count = rows[members, 0].sum()
        other_words_term = gammaln(other_counts + 0.8).sum() - gammaln(other_counts.sum() + 2.4)
        log_terms = (
            count * np.log(theta_0) + other_counts.sum() * np.log1p(-theta_0) + other_words_term
        )
        log_terms = log_terms + rows[members & in_group_a, 0].sum() * np.log(factor)
        return logsumexp(
            log_terms - rows[members & in_group_a].sum() * np.log1p(theta_0 * (factor - 1)), 1
        )

    joint = np.array(
        [compute_log_marginal(z == 0) + compute_log_marginal(z == 1) for z in labelings]
    )
    joint += compute_log_label_prior(labelings, [2.0]).T
    joint = np.exp(joint - logsumexp(joint))
    labels = posterior["labels"]["labels"]
    log_factor_draws = np.log(posterior["posterior"]["wording"].sel(draw=labels["draw"]).values)
    exact = np.append(
        joint.sum(1) @ compute_pair_indicators(labelings), joint.sum(0) @ np.log(factor)
    )
    return compute_max_standardized_error(
        np.dstack([compute_pair_indicators(labels.values), log_factor_draws]), exact
    )


def test_sampler_with_group_effects_matches_enumeration():
    assert compute_group_effect_sampler_error() < 4


def test_enumeration_detects_sampler_that_omits_exposure(monkeypatch):
    monkeypatch.setattr(
        group_effects.GroupEffects, "_compute_expected_counts", lambda self, *_: np.zeros(self.size)
    )
    assert compute_group_effect_sampler_error() > 4


@pytest.fixture(scope="module")
def corpus():
    frame, labels = simulate_corpus()
    data = um.read(frame, groups="author")
    return frame, labels, data, um.fit_em(um.MultinomialMixture(3), data, seed=1)


def test_boilerplate_dominates_clusters_without_group_effects(corpus):
    frame, labels, data, fit = corpus
    ungrouped_data = um.read(frame, exclude="author")
    ungrouped_fit = um.fit_em(um.MultinomialMixture(6), ungrouped_data, seed=1)
    fit_without_effects = um.fit_em(um.MultinomialMixture(3, wording=False), data, seed=1)
    assert compute_ari(fit, labels) > 0.95 and compute_ari(fit_without_effects, labels) < 0.6
    assert (
        "'author'" in str(ungrouped_fit)
        and "owns" in um.describe(ungrouped_fit, ungrouped_data).cautions[0]
    )
    top_effects = um.describe(fit, data).wording.groupby("group").head(3)
    assert not um.describe(fit, data).table["words"].str.contains(r"word[89]\d").any()
    assert set(top_effects[top_effects["group"] == "author 1"]["feature"]) == {
        "word83",
        "word84",
        "word85",
    }


def test_group_effects_remove_batch_effect_on_taxa():
    rng = np.random.default_rng(0)
    batch = np.arange(120) % 3
    labels = np.arange(120) // 3 % 2
    alpha = rng.gamma(2, 2, 30) * np.exp(rng.normal(0, 0.5, (2, 30)))[labels]
    alpha *= np.exp(rng.normal(0, 0.9, (3, 30)))[batch]
    rows = np.array([rng.multinomial(2000, rng.dirichlet(row_alpha)) for row_alpha in alpha])
    model = um.DirichletMultinomialMixture(2)
    assert compute_ari(um.fit_em(model, rows, effort="low", seed=1), labels) < 0.1
    fit = um.fit_em(model, um.read(rows, groups=batch), effort="low", seed=1)
    assert compute_ari(fit, labels) > 0.9


def test_new_rows_use_group_weights_or_fall_back_to_global_weights(corpus, tmp_path):
    frame, _, _, fit = corpus
    um.save(fit, tmp_path / "fit.nc")
    fit = um.load(tmp_path / "fit.nc")
    empty_rows = frame[:3].copy()
    np.testing.assert_allclose(fit.predict_proba(frame[::-1])[::-1], fit.responsibilities)
    empty_rows.iloc[:, :-1] = 0
    empty_rows["author"] = ["AUTHOR 2", "a stranger", None]
    expected = [fit.group_weights.loc["author 2"], fit.weights, fit.weights]
    np.testing.assert_allclose(fit.predict_proba(empty_rows), expected)


@pytest.mark.long
def test_selection_saving_checks_and_warm_start_support_groups(corpus, tmp_path):
    _, labels, data, fit = corpus
    sampler_options = {"draws": 150, "tune": 50, "chains": 2, "seed": 1}
    sweep = um.compare_k(um.MultinomialMixture(1), data, [2, 3, 4], bootstrap=2, **sampler_options)
    assert sweep.best_k == 3 and sweep.support().clusters["solid"].all()
    um.save(sweep.posteriors[3], tmp_path / "post.nc")
    posterior = um.load(tmp_path / "post.nc")
    assert compute_ari(posterior, labels) > 0.95 and posterior["posterior"]["group_weights"].shape[
        2:
    ] == (6, 3)
    assert um.check(posterior).table.loc["feature frequencies", "passed"]
    assert compute_ari(um.fit_em(um.MultinomialMixture(3), data, start=fit), fit.labels) == 1


def test_two_diagnostic_tests_are_identified_in_two_populations():
    data = um.read(get_tuberculin_counts(), weights="n", groups="population")
    fit = um.fit_em(um.BernoulliMixture(2), data, estimate="ml", seed=1)
    assert fit.identified and fit.n_parameters == 6
    assert fit.log_likelihood == pytest.approx(-1207.6167, abs=1e-3)
    diseased_cluster = fit.components[:, 0].argmax()
    np.testing.assert_allclose(fit.components[diseased_cluster], [0.9661, 0.9688], atol=2e-4)
    np.testing.assert_allclose(
        sorted(fit.group_weights.iloc[:, diseased_cluster]), [0.0268, 0.7168], atol=2e-4
    )


@pytest.mark.parametrize("group_concentration", [0.7, 6])
def test_group_concentration_is_recovered_from_many_small_groups(group_concentration):
    rng = np.random.default_rng(0)
    group_weights = rng.dirichlet([group_concentration] * 3, 1500) * [0.6, 0.3, 0.1]
    group = np.repeat(np.arange(1500), 5)
    labels = rng.multinomial(
        1, (group_weights / group_weights.sum(1, keepdims=True))[group]
    ).argmax(1)
    rows = rng.random((7500, 12)) < np.where(np.arange(12) % 3 == labels[:, None], 0.9, 0.1)
    fit = um.fit_em(um.BernoulliMixture(3), um.read(rows, groups=group), effort="low", seed=1)
    assert fit.model.group_concentration == pytest.approx(group_concentration, rel=0.4)
    np.testing.assert_allclose(fit.weights, np.bincount(labels) / 7500, atol=0.015)


@given(st.lists(st.integers(0, 3), min_size=8, max_size=8), st.integers(0, 99))
@ignore_iteration_limit
def test_em_with_groups_is_monotone_and_weights_sum_to_one(groups, seed):
    rows = np.random.default_rng(seed).poisson(np.exp(np.outer(groups, [0, 1, -1])) * 3)
    model = um.MultinomialMixture(2, 0.5, group_concentration=1.5)
    data = um.read(rows.repeat(3, 0), groups=np.repeat(groups, 3))
    fit = um.fit_em(model, data, search="random", restarts=1, max_iterations=30, seed=seed)
    assert np.diff(fit.trace).min(initial=0) > -1e-8
    np.testing.assert_allclose(fit.group_weights.sum(axis=1), 1)


def test_unsupported_or_invalid_groups_raise():
    rows = simulate_separated_clusters(um.MultinomialMixture, 6)[0]
    data = um.read(rows, groups=GROUPS)
    with pytest.raises(um.DataError, match="Cannot combine LDA with groups"):
        um.fit_em(um.LDA(2), data)
    with pytest.raises(um.DataError, match="Cannot combine dirichlet_process= with groups"):
        um.posterior_k(um.MultinomialMixture(2), data, dirichlet_process=1.0)
    with pytest.raises(um.DataError, match="a value for each of the 6 rows"):
        um.read(rows, groups=GROUPS[:4])
    with pytest.raises(um.DataError, match=r"missing in 1 row.*row 6.*drop_incomplete"):
        um.fit_em(um.MultinomialMixture(2), um.read(rows, groups=[*GROUPS[:5], None]))
    assert len(um.read(rows, groups=[*GROUPS[:5], None], drop_incomplete=True)) == 5


def test_numerically_equal_group_names_remain_distinct():
    names = ["1.1", "1.10", "12345678901234567", "12345678901234568"]
    rows = simulate_separated_clusters(um.BernoulliMixture, 8)[0]
    fit = um.fit_em(um.BernoulliMixture(1), um.read(rows, groups=names * 2))
    assert fit.group_weights.index.tolist() == names
    assert len(um.prevalence(fit, by=names * 2).cells) == 4
