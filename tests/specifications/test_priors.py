"""User-specified and default priors, against enumeration and published values."""

import itertools

import numpy as np
import pandas as pd
import pytest
from cases import FAMILIES, TINY_DATA
from published_tables import get_pattern_counts, get_tuberculin_counts
from reference.enumeration import compute_max_standardized_error
from scipy.special import gammaln, logsumexp, softmax
from warning_filters import ignore_mass_at_max_k, ignore_unidentified

import urnmix as um

pytestmark = pytest.mark.filterwarnings("ignore::urnmix.DataWarning")
MAX_Z_SCORE = 4.5  # Monte Carlo standard errors
STRONGYLOIDES_PRIOR = {
    "stool": {"ill": (4.44, 13.31), "well": (3.75, 71.25)},
    "serology": {"ill": (21.96, 5.49), "well": (1.76, 4.1)},
}


@pytest.mark.parametrize("sampler", ["nuts", "gibbs"])
def test_strongyloides_matches_enumerated_means(sampler):
    data = um.read(get_pattern_counts("strongyloides"), weights="n")

    def compute_error(prior):
        posterior = um.sample(
            um.BernoulliMixture(["ill", "well"], prior=prior), data, sampler=sampler, seed=1
        )
        prevalence = posterior.posterior["weights"].sel(cluster=["ill"]).values
        draws = np.concatenate(
            [prevalence, posterior.posterior["components"].values.reshape(4, -1, 4)], 2
        )
        return compute_max_standardized_error(
            draws, np.array([0.7590, 0.3103, 0.8839, 1 - 0.9571, 1 - 0.6878])
        )

    assert (
        compute_error(STRONGYLOIDES_PRIOR)
        < MAX_Z_SCORE
        < compute_error(STRONGYLOIDES_PRIOR | {"stool": {"ill": (8, 13), "well": (3.75, 71.25)}})
    )


@pytest.mark.parametrize("names", [["ill", "well"], ["well", "ill"]])
@pytest.mark.parametrize("sampler", ["nuts", "gibbs"])
@ignore_unidentified
def test_tuberculin_avoids_label_switched_mode(names, sampler):
    data = um.read(get_tuberculin_counts(), weights="n", exclude="population")
    model = um.BernoulliMixture(
        names, prior={name: {"ill": (9, 1), "well": (1, 9)} for name in data.features}
    )
    fit = um.fit_em(model, data, effort="low", seed=1)
    posterior = um.sample(model, data, sampler=sampler, draws=200, tune=200, seed=1)
    sampled = posterior.posterior["components"].sel(cluster="ill").mean("draw")
    assert fit.names == tuple(names) and list(um.describe(posterior).clusters.index) == names
    np.testing.assert_allclose(
        [fit.components[names.index("ill")], *sampled.values], 0.97, atol=0.02
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("k", [3, 6])
def test_rows_are_assigned_to_cluster_with_matching_prior(family, k):
    rng = np.random.default_rng(k)
    labels = np.arange(30 * k) % k
    signal_mask = np.eye(k)[labels].repeat(3, 1)
    if family.kind == "counts":
        cells = rng.poisson(6 * signal_mask + 0.2)
    else:
        cells = (rng.random(signal_mask.shape) < 0.85 * signal_mask + 0.05) * 1
    frame = pd.DataFrame(cells).add_prefix("f")
    names = [f"c{n}" for n in rng.permutation(k)]
    informative_prior = {"counts": 5, "binary": (5, 1), "levels": {"0": 1, "1": 5}}[family.kind]
    model = family(names, prior={f"f{3 * n}": {f"c{n}": informative_prior} for n in range(k)})
    for seed in range(3):
        fit = um.fit_em(model, frame, seed=seed)
        assert (np.array(names)[fit.labels] == np.char.add("c", labels.astype(str))).mean() > 0.85


def test_prior_by_cluster_name_round_trips_and_affects_weights(tmp_path):
    model = um.MultinomialMixture(["a", "b"], 1.0, {"b": 500}, prior={"0": {"a": 3}})
    fit = um.fit_em(model, TINY_DATA[um.MultinomialMixture], seed=1)
    um.save(fit, tmp_path / "fit.nc")
    assert um.load(tmp_path / "fit.nc").model == model and fit.weights[1] > 0.98


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prior": {"stol": (1, 2)}}, "no feature 'stol'. Did you mean 'stool'"),
        ({"prior": {"stool": {"sick": (1, 2)}}}, "no cluster 'sick'"),
        ({"prior": {"stool": (1, 2, 3)}}, "needs a pair"),
        ({"prior": {"stool": (1, -2)}}, "must be a number"),
        ({"prior": [1, 2]}, "dict by feature"),
        ({"weight_concentration": [1, 2, 3]}, "one number, or 2"),
    ],
)
def test_invalid_prior_raises(settings, message):
    with pytest.raises(um.DataError, match=message):
        um.fit_em(
            um.BernoulliMixture(["ill", "well"], **settings), {"stool": [0, 1], "serology": [1, 1]}
        )


def enumerate_log_joint(data, k, is_binary):
    """Return a log-concentration grid, all labelings and log p(labels, log concentration, data)."""
    cells = np.stack([data == 0, data == 1], -1) if is_binary else data[:, None]
    base_measure = (cells.sum(0) + 1.0) ** (0.4 if is_binary else 0.65)
    base_measure /= base_measure.mean(1, keepdims=True)
    edges = np.linspace(
        *np.log([0.7, 1.0] if is_binary else [0.4 / base_measure.shape[1], 1000]), 201
    )
    log_concentrations = (edges[1:] + edges[:-1]) / 2
    labelings = np.array(list(itertools.product(range(k), repeat=len(data))))
    prior = np.exp(log_concentrations)[:, None, None, None, None] * base_measure
    memberships = np.eye(k)[labelings]
    counts = np.einsum("zik,ijl->zkjl", memberships, cells)
    feature_terms = (gammaln(prior + counts) - gammaln(prior)).sum(-1)
    total_terms = gammaln(prior.sum(-1) + counts.sum(-1)) - gammaln(prior.sum(-1))
    log_label_prior = gammaln(memberships.sum(1) + 1).sum(1) + gammaln(k) - gammaln(k + len(data))
    return (
        log_concentrations,
        labelings,
        (feature_terms - total_terms).sum((2, 3)) + log_label_prior,
    )


@pytest.mark.parametrize("family", [um.MultinomialMixture, um.BernoulliMixture])
@pytest.mark.parametrize("sampler", ["nuts", "gibbs"])
def test_default_prior_concentration_matches_enumeration(family, sampler, monkeypatch):
    data = TINY_DATA[family]
    log_concentrations, labelings, joint = enumerate_log_joint(
        data, 2, family is um.BernoulliMixture
    )
    probabilities = softmax(joint)
    exact = [
        probabilities.sum(1) @ log_concentrations,
        probabilities.sum(0) @ (labelings[:, 0] == labelings[:, 1]),
    ]

    def compute_error():
        pooling = 0.4 if family is um.BernoulliMixture else 0.65
        model = family(2, weight_concentration=1, pooling=pooling)
        posterior = um.sample(model, data, sampler=sampler, draws=3000, target_accept=0.95, seed=1)
        labels = posterior["labels"]["labels"]
        log_concentration_draws = np.log(
            posterior.posterior["concentration"].sel(draw=labels["draw"]).values
        )
        return compute_max_standardized_error(
            np.stack([log_concentration_draws, labels.values[..., 0] == labels.values[..., 1]], -1),
            np.array(exact),
        )

    assert compute_error() < MAX_Z_SCORE
    monkeypatch.setattr(
        "urnmix.specifications.family_model.compute_hyperprior_limits",
        lambda *_: np.log([0.5, 0.8]),
    )
    assert compute_error() > MAX_Z_SCORE


@ignore_mass_at_max_k
def test_posterior_k_marginalizes_concentration():
    data = TINY_DATA[um.MultinomialMixture]
    exact = softmax([logsumexp(enumerate_log_joint(data, k, False)[2]) for k in (1, 2, 3)])
    sampled, fixed = (
        um.posterior_k(um.MultinomialMixture(1, prior), data, max_k=3, draws=4000, seed=1).table
        for prior in (None, 20.0)
    )
    errors = [
        (abs(table["probability"] - exact) / table["mcse"]).max() for table in (sampled, fixed)
    ]
    assert errors[0] < MAX_Z_SCORE < errors[1]


def test_zipf_words_recover_true_k_and_pass_checks():
    rng = np.random.default_rng(0)
    probabilities = softmax(rng.normal(0, 0.7, (3, 1000)) - np.log(np.arange(1, 1001)), 1)
    data = rng.multinomial(60, probabilities[rng.integers(3, size=200)])
    sampler_options = {"draws": 300, "tune": 100, "chains": 2, "seed": 1}
    assert um.posterior_k(um.MultinomialMixture(1), data, max_k=6, **sampler_options).mode == 3
    assert um.check(um.sample(um.MultinomialMixture(3), data, **sampler_options)).passed


def test_rare_items_recover_true_k():
    rng = np.random.default_rng(0)
    data = rng.random((600, 60)) < rng.beta(0.1, 4.9, (3, 60))[rng.integers(3, size=600)]
    assert (
        um.posterior_k(um.BernoulliMixture(1), data, max_k=6, draws=400, chains=2, seed=1).mode == 3
    )


def test_loo_excludes_row_from_empirical_prior():
    data = um.MultinomialMixture(1, 0.05).simulate(40, 400, length=20, seed=1).data.matrix.toarray()
    model = um.MultinomialMixture(1, 0.3, pooling=0.65)
    other_counts = data.sum(0) - data
    alpha = other_counts + 0.3 * (other_counts + 1.0) ** 0.65 / ((other_counts + 1.0) ** 0.65).mean(
        1, keepdims=True
    )
    exact = (gammaln(alpha + data) - gammaln(alpha) - gammaln(data + 1)).sum(1) + gammaln(21)
    exact -= gammaln(alpha.sum(1) + 20) - gammaln(alpha.sum(1))
    np.testing.assert_allclose(
        um.loo(um.sample(model, data, draws=20, tune=5, seed=1)).elpd_i, exact
    )


def test_check_does_not_recommend_model_already_in_use():
    data = np.random.default_rng(0).random((150, 30)) < 0.3  # no word ever repeats
    posterior = um.sample(
        um.DirichletMultinomialMixture(1), data, draws=100, tune=100, chains=2, seed=1
    )
    result = um.check(posterior)
    assert "burstiness" in result.failed and "DirichletMultinomial" not in str(result)
