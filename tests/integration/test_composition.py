"""Features in combination, checked against planted truths and against PyMC."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from cases import simulate_separated_clusters
from scipy import stats
from warning_filters import ignore_short_chains

import urnmix as um

SHORT_RUN = {"draws": 200, "tune": 150, "chains": 2, "seed": 1}


@pytest.fixture(scope="module")
def four_clusters():
    matrix, truth = simulate_separated_clusters(um.BernoulliMixture, 240, 4, feature_count=16)
    return pd.DataFrame(matrix).add_prefix("q"), truth.labels


@pytest.mark.parametrize("side_information", ["keywords", "known", "prior"])
def test_compare_k_varies_the_free_clusters_and_keeps_the_named_one(
    four_clusters, side_information
):
    frame, labels = four_clusters
    model, data = um.BernoulliMixture(1, keywords={"last": ["q3", "q7"]}), frame
    if side_information == "known":
        is_known = (labels == 3) & (np.arange(len(labels)) % 4 == 0)
        data = um.read(frame.assign(code=np.where(is_known, "last", "")), known="code")
        model = um.BernoulliMixture(1)
    elif side_information == "prior":
        model = um.BernoulliMixture(["last"], prior={q: {"last": (18, 2)} for q in ("q3", "q7")})
    sweep = um.compare_k(model, data, range(2, 7), sampler="none", bootstrap=0, seed=1)
    assert sweep.best_k == 4
    assert all("last" in fit.names for fit in sweep.fits.values())
    fit = sweep.fits[4]
    assert np.mean((fit.labels == fit.names.index("last")) == (labels == 3)) > 0.98


def test_stated_poisson_and_normal_priors_give_the_conjugate_posterior():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"visits": rng.poisson(2, 12), "bmi": rng.normal(25, 3, 12).round(2)})
    model = um.MixedMixture(
        1, items={"visits": "poisson", "bmi": "normal"}, prior={"visits": (30, 5), "bmi": (30, 8)}
    )
    expected = [(30 + frame["visits"].sum()) / (5 + 12), (30 * 8 + frame["bmi"].sum()) / (8 + 12)]
    np.testing.assert_allclose(um.fit_em(model, frame, seed=1).components[0], expected, rtol=1e-6)
    rates = um.sample(model, frame, draws=2000, chains=2, seed=1).posterior["components"][..., 0, 0]
    exact = stats.gamma(30 + frame["visits"].sum(), scale=1 / 17)
    assert stats.kstest(rates.values.ravel()[::8], exact.cdf).pvalue > 0.001


def test_prior_on_a_dependent_item_is_its_marginal_prior():
    frame = pd.DataFrame({"a": [1, 0, 0, 0], "b": [1, 1, 0, 0], "c": [0, 1, 0, 1]})
    model = um.BernoulliMixture(1, dependent=[("a", "b")], prior={"a": (9, 3)})
    assert um.fit_em(model, frame, seed=1).components[0, 0] == pytest.approx((9 + 1) / (12 + 4))


def test_simulated_mixed_items_have_the_specified_moments():
    model = um.MixedMixture(2, items={"visits": "poisson", "smokes": "binary", "bmi": "normal"})
    means, sds = np.array([[1, 0.2, 22], [6, 0.7, 30]]), np.array([[2.0], [3.0]])
    truth = model.simulate(8000, weights=[0.5, 0.5], components=means, sds=sds, seed=1)
    by_cluster = truth.data.to_frame().astype(float).groupby(truth.labels)
    assert (abs(by_cluster.mean() - means) < 4 * by_cluster.sem()).all(axis=None)
    np.testing.assert_allclose(by_cluster.std()["bmi"], sds[:, 0], rtol=4 / np.sqrt(8000))


@ignore_short_chains
def test_check_prior_of_a_posterior_detects_a_dominant_prior():
    matrix = simulate_separated_clusters(um.BernoulliMixture, 90)[0]
    posterior = um.sample(um.BernoulliMixture(3, 1), matrix, **SHORT_RUN)
    agreement = um.check_prior(posterior, [2, 500]).table.loc["concentration", "ari"]
    assert agreement.iloc[0] > 0.95 and agreement.iloc[1] < 0.5


@pytest.mark.long
def test_pymc_function_with_the_builtin_prior_gives_the_builtin_refits():
    matrix = simulate_separated_clusters(um.BernoulliMixture, 90, 2)[0]
    model = um.BernoulliMixture(2, (2, 2))
    row_counts = []

    def build_model(k, data):
        row_counts.append(len(data))
        with pm.Model() as pymc_model:
            weights = pm.Dirichlet("weights", np.ones(k))
            components = pm.Beta("components", 2, 2, shape=(k, data.shape[1]))
            terms = pm.logp(pm.Bernoulli.dist(components), data[:, None]).sum(-1) + weights.log()
            pm.Potential("likelihood", pm.math.logsumexp(terms, axis=1))
        return pymc_model

    actual = um.fit_em(model, matrix, pymc_model=build_model, seed=1)
    expected = um.fit_em(model, matrix, seed=1)
    np.testing.assert_allclose(
        actual.predict_proba(matrix[:9]), expected.predict_proba(matrix[:9]), atol=1e-4
    )
    actual_support, expected_support = (
        um.stability(fit, refits=2).rows["support"] for fit in (actual, expected)
    )
    np.testing.assert_allclose(actual_support, expected_support, atol=0.01)
    assert row_counts[0] == 90 and max(row_counts[-2:]) < 90


@pytest.mark.parametrize(
    ("error_type", "call"),
    [
        (um.InvalidDataError, lambda: um.fit_em(um.MultinomialMixture(2), [[1, -2], [0, 1]])),
        (um.InvalidArgumentError, lambda: um.BernoulliMixture(0)),
        (um.UnsupportedCombinationError, lambda: um.sample(um.KMeans(2), [[1, 2], [0, 1], [3, 0]])),
        (
            um.InsufficientMemoryError,
            lambda: um.sample(um.BernoulliMixture(1), np.eye(900), draws=10**8, memory=1e15),
        ),
    ],
)
def test_each_kind_of_failure_has_its_own_subclass_of_data_error(error_type, call):
    with pytest.raises(um.DataError) as error:
        call()
    assert type(error.value) is error_type
