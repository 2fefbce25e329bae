"""The evidence from bridge sampling, and P(K | data) for mixtures that are not conjugate."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from warning_filters import ignore_mass_at_max_k

import urnmix as um
from urnmix.model_selection import k_evidence
from urnmix.results.posterior import load_model_frame

COUNTS = np.array([[9, 1], [8, 1], [1, 8], [0, 7], [5, 4], [10, 0]])
SHAPE, RATE = 3.0, 0.6


def integrate_cluster(rows):
    """Return the Dirichlet-multinomial evidence of ``rows`` in one cluster, by quadrature."""
    log_alpha = np.linspace(-5, 4.5, 120)
    alpha = np.exp(np.stack(np.meshgrid(log_alpha, log_alpha), -1).reshape(-1, 2))
    log_density = (stats.gamma.logpdf(alpha, SHAPE, scale=1 / RATE) + np.log(alpha)).sum(1)
    for row in rows:
        log_density += stats.dirichlet_multinomial.logpmf(row, alpha, row.sum())
    return special.logsumexp(log_density) + 2 * np.log(log_alpha[1] - log_alpha[0])


@pytest.fixture(scope="module")
def exact_log_evidences():
    """Return log p(COUNTS | K) for K = 1 to 4, as a sum over all labellings."""
    masks = itertools.product([False, True], repeat=len(COUNTS))
    by_members = {mask: integrate_cluster(COUNTS[list(mask)]) for mask in masks}
    evidences = []
    for k in range(1, 5):
        terms = []
        for labels in itertools.product(range(k), repeat=len(COUNTS)):
            members = np.array(labels) == np.arange(k)[:, None]
            log_prior = special.gammaln(members.sum(1) + 1).sum()
            log_prior += special.gammaln(k) - special.gammaln(k + len(COUNTS))
            terms.append(log_prior + sum(by_members[tuple(mask)] for mask in members))
        evidences.append(special.logsumexp(terms))
    return np.array(evidences)


@ignore_mass_at_max_k
def test_posterior_of_k_matches_quadrature_for_a_dirichlet_multinomial(exact_log_evidences):
    def compute_posterior(rate):
        model = um.DirichletMultinomialMixture(1, SHAPE, 1.0, rate=rate)
        return um.posterior_k(model, COUNTS, max_k=4, seed=1)

    result = compute_posterior(RATE)
    errors = np.abs(result.table["log_evidence"] - exact_log_evidences)
    assert (errors < 4 * result.table["evidence_mcse"] + 0.005).all() and errors.max() < 0.15
    np.testing.assert_allclose(
        result.probabilities, special.softmax(exact_log_evidences), atol=0.02
    )
    assert result.at_limit and result.occupied.sum() == pytest.approx(1)
    wrong_evidences = compute_posterior(4 * RATE).table["log_evidence"]
    assert np.abs(wrong_evidences - exact_log_evidences).max() > 0.5


ITEMS = pd.DataFrame(
    {"a": [1, 1, 0, 0, 1, 0], "b": [1, 1, 0, 1, 1, 0], "c": [1, 0, 0, 0, 1, 0]},
)
SIDE_VALUES = [0.5, 1.0, -1.0, 0.0, 2.0, -0.5]
PRIOR_CASES = {
    "categorical": (um.CategoricalMixture(3, 1.0), um.read(ITEMS.assign(c=[2, 1, 0, 0, 2, 0]))),
    "dependent": (um.BernoulliMixture(2, dependent=[("a", "b")]), um.read(ITEMS)),
    "mixed": (
        um.MixedMixture(2, items={"visits": "poisson"}),
        um.read(ITEMS[["a"]].assign(c=list("xyzzxz"), visits=[3, 2, 0, 1, 4, 0])),
    ),
    "covariates": (um.BernoulliMixture(3, 1.0), um.read(ITEMS, covariates={"x": SIDE_VALUES})),
    "groups": (
        um.BernoulliMixture(3, 1.0, group_concentration=2.0),
        um.read(ITEMS, groups=[0, 0, 1, 1, 0, 1]),
    ),
    "known labels": (
        um.BernoulliMixture(3, 1.0),
        um.read(ITEMS, known=["ill", None, None, None, None, None]),
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", PRIOR_CASES)
def test_evidence_matches_the_mean_likelihood_under_the_prior(name):
    idata = um.sample(*PRIOR_CASES[name], seed=1)
    model_frame = load_model_frame(idata)
    evidence = k_evidence.estimate_posterior_evidence(model_frame, idata)
    bound_model, rng = model_frame.bound_model, np.random.default_rng(0)
    likelihoods = np.exp(
        [bound_model.e_step(bound_model.draw_prior(rng)).log_likelihood for _ in range(30_000)]
    )
    error = np.hypot(evidence["mcse"], stats.sem(likelihoods) / likelihoods.mean())
    assert abs(evidence["log_evidence"] - np.log(likelihoods.mean())) < 4 * error < 0.6


@pytest.mark.long
@ignore_mass_at_max_k
def test_bridge_sampling_agrees_with_the_collapsed_sampler(carcinoma, monkeypatch):
    collapsed = um.posterior_k(um.BernoulliMixture(1), carcinoma, seed=1)
    monkeypatch.setattr(
        "urnmix.model_selection.posterior_k.has_collapsed_k_sampler", lambda _: False
    )
    bridged = um.posterior_k(um.BernoulliMixture(1), carcinoma, seed=1)
    assert "log_evidence" in bridged.table and collapsed.probabilities.max() < 0.9
    for column in ("probability", "occupied"):
        np.testing.assert_allclose(bridged.table[column], collapsed.table[column], atol=0.04)
