"""Latent Dirichlet allocation, against enumeration and simulated parameters."""

import itertools

import numpy as np
import pytest
from cases import compile_pymc_logp
from pages import read_page_data
from reference.enumeration import compute_max_standardized_error
from scipy.special import gammaln, logsumexp
from warning_filters import ignore_multimodality

import urnmix as um
from urnmix.inference.partitions import match_clusters

DOCUMENTS = np.array([[2, 1, 0], [0, 1, 2], [1, 0, 0], [0, 0, 1]])
LOG_COEFFICIENTS = gammaln(DOCUMENTS.sum(1) + 1) - gammaln(DOCUMENTS + 1).sum(1)


def compute_log_polya(posterior_counts, prior):
    return (gammaln(posterior_counts) - gammaln(prior)).sum() - (
        gammaln(posterior_counts.sum(-1)) - gammaln(prior * posterior_counts.shape[-1])
    ).sum()


def compute_exact_means(beta, alpha):
    """Return E[Σ_k φ_kw²] and E[Σ_k π_k φ_kw] for two topics, over all labelings of the tokens.

    π is the mean of the documents' topic proportions θ, weighted by document length.
    """
    document, word = (
        np.repeat(axis.ravel(), DOCUMENTS.ravel()) for axis in np.indices(DOCUMENTS.shape)
    )
    log_joints = []
    means = []
    for labels in itertools.product([0, 1], repeat=len(word)):
        document_topics = np.full((4, 2), alpha)
        topics = np.full((2, 3), beta)
        np.add.at(document_topics, (document, labels), 1)
        np.add.at(topics, (labels, word), 1)
        log_joints.append(
            compute_log_polya(document_topics, alpha) + compute_log_polya(topics, beta)
        )
        totals = topics.sum(1, keepdims=True)
        theta = document_topics / document_topics.sum(1, keepdims=True)
        squares = (topics * (topics + 1) / totals / (totals + 1)).sum(0)
        means.append([*squares, *(DOCUMENTS.sum(1) @ theta / 8 @ (topics / totals))])
    return np.average(means, 0, np.exp(log_joints))


@pytest.mark.long
@pytest.mark.parametrize("sampler", ["gibbs", "nuts"])
def test_posterior_means_match_enumeration(sampler):
    def compute_error(posterior, beta):
        topics = posterior.posterior["components"]
        series = [
            (topics**2).sum("cluster"),
            (posterior.posterior["weights"] * topics).sum("cluster"),
        ]
        return compute_max_standardized_error(
            np.concatenate(series, 2), compute_exact_means(beta, 0.6)
        )

    posterior = um.sample(um.LDA(2, 0.7, 0.6), DOCUMENTS, sampler=sampler, draws=2000, seed=1)
    # The draws must match the exact means for beta=0.7, and must not match those for beta=1.0.
    assert compute_error(posterior, 0.7) < 4.5 < compute_error(posterior, 1.0)


def test_likelihood_and_topic_proportions_match_enumeration():
    fit = um.fit_em(um.LDA(3, 0.3, 0.4), DOCUMENTS, seed=1)
    for row, counts in enumerate(DOCUMENTS):
        words = np.repeat(np.arange(3), counts)
        labelings = np.array(list(itertools.product(range(3), repeat=len(words))))
        posterior_counts = (labelings[..., None] == np.arange(3)).sum(1) + 0.4
        joint = np.log(fit.components[labelings, words]).sum(1) + [
            compute_log_polya(topic_counts, 0.4) for topic_counts in posterior_counts
        ]
        assert fit.score_samples(DOCUMENTS)[row] == pytest.approx(
            logsumexp(joint) + LOG_COEFFICIENTS[row], abs=0.005
        )
        proportions = np.average(
            posterior_counts / posterior_counts.sum(1, keepdims=True), 0, np.exp(joint)
        )
        np.testing.assert_allclose(
            fit.responsibilities[row], proportions, atol=0.04 if len(words) > 1 else 1e-9
        )
    assert fit.score_samples(DOCUMENTS[1:2])[0] == fit.score_samples(DOCUMENTS)[1]


def test_marginalized_logp_equals_joint_logp_summed_over_labels():
    model = um.LDA(2, 0.7, 0.6)
    marginalized_model = model.to_pymc(DOCUMENTS)
    joint_logp = compile_pymc_logp(model.to_pymc(DOCUMENTS, marginalize=False))
    rng = np.random.default_rng(0)
    point = {
        name: rng.normal(size=value.shape)
        for name, value in marginalized_model.initial_point().items()
    }
    terms = [
        joint_logp(point | {"labels": np.array(z)}) for z in itertools.product([0, 1], repeat=8)
    ]
    assert compile_pymc_logp(marginalized_model)(point) == pytest.approx(
        logsumexp(terms) + LOG_COEFFICIENTS.sum()
    )


def test_recovers_topics_proportions_and_concentrations():
    truth = um.LDA(5, 0.08, 0.3).simulate(600, 400, length=80, seed=1)
    fit = um.fit_em(um.LDA(5), truth.data, seed=1)
    order = match_clusters(np.sqrt(truth.components) @ np.sqrt(fit.components).T)
    assert np.abs(fit.components[order] - truth.components).sum(1).max() < 0.2
    assert np.abs(fit.responsibilities[:, order] - truth.shares).mean() < 0.03
    assert fit.model.weight_concentration == pytest.approx(0.3, rel=0.2)
    assert fit.concentration == pytest.approx(0.08, rel=0.2)
    posterior = um.sample(um.LDA(5), truth.data, draws=200, tune=50, chains=2, seed=1)
    assert (
        posterior.attrs["concentration"] == pytest.approx(0.08, rel=0.2)
        and um.diagnose(posterior).same_mode
    )
    assert um.compare_partitions(fit, posterior).ari.iloc[0, 1] > 0.9


def test_loo_by_document_matches_enumeration():
    def compute_log_evidence(documents):
        document, word = (
            np.repeat(axis.ravel(), documents.ravel()) for axis in np.indices(documents.shape)
        )
        log_joints = []
        for labels in itertools.product([0, 1], repeat=len(word)):
            document_topics = np.full((len(documents), 2), 0.6)
            topics = np.full((2, 3), 0.3)
            np.add.at(document_topics, (document, labels), 1)
            np.add.at(topics, (labels, word), 1)
            log_joints.append(
                compute_log_polya(document_topics, 0.6) + compute_log_polya(topics, 0.3)
            )
        return logsumexp(log_joints)

    exact = [
        compute_log_evidence(DOCUMENTS) - compute_log_evidence(np.delete(DOCUMENTS, row, 0))
        for row in range(4)
    ]
    correct_prior_elpd, wrong_prior_elpd = (
        um.loo(um.sample(um.LDA(2, beta, 0.6), DOCUMENTS, draws=200, seed=1)).elpd_i
        - LOG_COEFFICIENTS
        for beta in (0.3, 1.0)
    )
    assert np.abs(correct_prior_elpd - exact).max() < 0.06 < np.abs(wrong_prior_elpd - exact).max()


@ignore_multimodality
def test_checks_pass_for_topics_and_fail_for_bursty_words():
    sampler_options = {"draws": 100, "tune": 100, "chains": 2, "seed": 1}
    assert um.check(
        um.sample(um.LDA(3), um.LDA(3, 0.1, 0.5).simulate(150, 100, seed=1).data, **sampler_options)
    ).passed
    bursty = um.DirichletMultinomialMixture(2).simulate(150, 100, precision=10, seed=1).data
    assert "burstiness" in um.check(um.sample(um.LDA(3), bursty, **sampler_options)).failed


@pytest.mark.long
def test_compare_k_selects_simulated_k_and_round_trips(tmp_path):
    data = um.LDA(4, 0.1, 0.3).simulate(300, 200, length=60, seed=1).data
    sweep = um.compare_k(um.LDA(1), data, range(1, 7), seed=1)
    assert sweep.best_k == 4 and sweep.method == "document completion"
    um.save(sweep, tmp_path / "sweep.nc")
    loaded = um.load(tmp_path / "sweep.nc")
    np.testing.assert_array_equal(
        loaded.fits[4].predict_proba(data), sweep.fits[4].responsibilities
    )
    page = read_page_data(um.report(loaded, data, tmp_path / "report.html"))
    assert page["divided"] and len(page["levels"]["4"]["clusters"]) == 4


def test_completion_distinguishes_mixed_from_single_topic_documents():
    models = {"lda": um.LDA(3), "mixture": um.MultinomialMixture(3)}
    mixed_table = um.compare_completion(
        models, um.LDA(3, 0.1, 0.5).simulate(200, 100, seed=1).data, seed=1
    )
    assert mixed_table.loc["mixture", "elpd_diff"] < -5 * mixed_table.loc["mixture", "dse"]
    truth = um.MultinomialMixture(3, 0.1).simulate(200, 100, weights=[0.4, 0.3, 0.3], seed=1)
    single_topic_table = um.compare_completion(models, truth.data, seed=1)
    negative_entropy = (truth.weights @ (truth.components * np.log(truth.components))).sum()
    assert single_topic_table.index[0] == "mixture" and single_topic_table["per_token"].iloc[
        0
    ] == pytest.approx(negative_entropy, abs=0.08)


@pytest.mark.parametrize("data", [["word"], ["word", "", "other word"], np.zeros((3, 2))], ids=str)
def test_degenerate_documents_give_finite_results(data):
    fit = um.fit_em(um.LDA(3), data, seed=1)
    posterior = um.sample(um.LDA(3), data, draws=20, tune=5, seed=1)
    np.testing.assert_allclose(fit.responsibilities.sum(1), 1)
    assert np.isfinite(fit.log_likelihood) and np.isfinite(posterior.posterior["components"]).all()


def test_compare_completion_includes_models_that_differ_only_in_prior():
    data = um.MultinomialMixture(2).simulate(60, 30, seed=1).data
    models = [um.MultinomialMixture(2, 0.1), um.MultinomialMixture(2, 50.0)]
    table = um.compare_completion(models, data, folds=2, effort="low", seed=1)
    assert [name[0] for name in table.index] == ["1", "2"]


@pytest.mark.parametrize(
    ("document_count", "effort"),
    [(3000, "low"), pytest.param(18_000, "normal", marks=pytest.mark.long)],
)
def test_word_concentration_is_unbiased_at_any_effort_and_size(document_count, effort):
    data = um.LDA(10, 0.02, 0.2).simulate(document_count, 3000, length=60, seed=1).data
    fit = um.fit_em(um.LDA(10), data, effort=effort, seed=1)
    assert fit.concentration == pytest.approx(0.02, rel=0.1)
