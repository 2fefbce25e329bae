"""Priors that differ by feature and by cluster match enumeration and PyMC."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
from cases import TINY_DATA, compile_pymc_logp, convert_fit_to_point
from reference.enumeration import compute_max_standardized_error
from scipy.special import betaln, gammaln, softmax
from warning_filters import ignore_unidentified

import urnmix as um
from urnmix.models.families.bernoulli import Bernoulli
from urnmix.models.families.multinomial import Multinomial

# Clusters 1 and 2 are exchangeable, and cluster 0 is not.
PRIOR_ALPHA = np.array([[3.0, 0.6, 0.6], [2.0, 0.9, 0.9], [0.5, 1.5, 1.5], [0.7, 0.8, 0.8]])
PRIOR_BETA = PRIOR_ALPHA[::-1] + 0.3


@dataclass(frozen=True)
class PriorTableMultinomial(um.MixtureModel):
    """A multinomial mixture with one Dirichlet parameter per feature and cluster."""

    kind = "counts"

    def family(self, matrix, encoder):
        return Multinomial(matrix, PRIOR_ALPHA * self.concentration)

    @staticmethod
    def compute_log_marginal(rows, cluster):
        prior = PRIOR_ALPHA[:, cluster]
        updated_prior = prior + rows.sum(0)
        return (
            (gammaln(updated_prior) - gammaln(prior)).sum()
            - gammaln(updated_prior.sum())
            + gammaln(prior.sum())
        )


@dataclass(frozen=True)
class PriorTableBernoulli(um.MixtureModel):
    """A Bernoulli mixture with one Beta prior per feature and cluster."""

    kind = "binary"

    def family(self, matrix, encoder):
        return Bernoulli(matrix, PRIOR_ALPHA * self.concentration, PRIOR_BETA * self.concentration)

    @staticmethod
    def compute_log_marginal(rows, cluster):
        a, b = PRIOR_ALPHA[:, cluster], PRIOR_BETA[:, cluster]
        return (betaln(a + (rows == 1).sum(0), b + (rows == 0).sum(0)) - betaln(a, b)).sum()


parametrize_prior_tables = pytest.mark.parametrize(
    ("model", "data"),
    [
        (PriorTableMultinomial(3, 1.0), TINY_DATA[um.MultinomialMixture]),
        (PriorTableBernoulli(3, 1.0), TINY_DATA[um.BernoulliMixture]),
    ],
    ids=["words", "items"],
)


@parametrize_prior_tables
@pytest.mark.parametrize("sampler", ["gibbs", "nuts"])
def test_cluster_with_a_distinct_prior_keeps_its_label_and_matches_enumeration(
    model, data, sampler
):
    labelings = np.array(list(itertools.product(range(3), repeat=len(data))))
    log_probabilities = [
        sum(
            model.compute_log_marginal(data[z == c], c) + gammaln((z == c).sum() + 1)
            for c in range(3)
        )
        for z in labelings
    ]
    exact = softmax(log_probabilities) @ (labelings == 0)

    def compute_error(sampled_model):
        idata = um.sample(sampled_model, data, sampler=sampler, draws=3000, seed=1)
        return compute_max_standardized_error(
            (idata["labels"]["labels"].values == 0).astype(float), exact
        )

    assert compute_error(model) < 4.5 < compute_error(replace(model, concentration=4.0))


@parametrize_prior_tables
@ignore_unidentified
def test_em_converges_to_a_mode_of_the_pymc_model(model, data):
    fit = um.fit_em(model, data, seed=1)
    pymc_model = model.to_pymc(data)
    point = convert_fit_to_point(pymc_model, fit)
    assert fit.log_posterior == pytest.approx(compile_pymc_logp(pymc_model)(point))
    assert np.abs(pymc_model.compile_dlogp(mode="FAST_COMPILE")(point)).max() < 1e-4
    assert fit.weights[1] >= fit.weights[2]
