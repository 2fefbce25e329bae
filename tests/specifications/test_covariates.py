"""Covariates on the mixing weights, against logistic regression."""

import numpy as np
import pandas as pd
import pytest
from cases import parametrize_all_families, simulate_separated_clusters
from scipy import optimize
from scipy.special import expit

import urnmix as um


def simulate_with_covariate(family, row_count=400):
    """Return a frame and labels of two separated clusters; `age` is higher in the second."""
    data, truth = simulate_separated_clusters(family, row_count, k=2, feature_count=30)
    frame = pd.DataFrame(data).add_prefix("item ")
    frame["age"] = np.random.default_rng(1).normal(40 + 10 * truth.labels, 10)
    return frame, truth.labels


@parametrize_all_families
def test_separated_clusters_match_logistic_regression(family):
    frame, labels = simulate_with_covariate(family)
    fit = um.fit_em(family(2), frame, covariates="age", estimate="ml", seed=1)
    design = np.column_stack([np.ones(400), frame["age"]])

    def compute_loss(beta):
        return (np.logaddexp(0, design @ beta) - labels * (design @ beta)).sum()

    expected = optimize.minimize(compute_loss, np.zeros(2), method="Nelder-Mead", tol=1e-9).x
    effects = um.covariate_effects(fit)
    np.testing.assert_allclose(effects.table["estimate"], expected, rtol=0.02)
    probability = expit(design @ expected)
    standard_errors = np.sqrt(
        np.diag(np.linalg.inv((design.T * probability * (1 - probability)) @ design))
    )
    np.testing.assert_allclose(effects.table["sd"], standard_errors, rtol=0.05)
    mixing_weights = effects.shares({"age": [60]}).loc[0]
    assert mixing_weights.loc["1", "share"] == pytest.approx(expit(expected @ [1, 60]), abs=0.01)
    np.testing.assert_allclose(fit.predict_proba(frame.iloc[:5, ::-1]), fit.responsibilities[:5])


def test_nuts_agrees_with_the_normal_approximation():
    frame, _ = simulate_with_covariate(um.BernoulliMixture)
    model = um.BernoulliMixture(2, covariates=["age"])
    posterior = um.sample(model, frame, draws=500, chains=2, seed=1)
    fit = um.fit_em(model, frame, seed=1)
    nuts_effects = um.covariate_effects(posterior).table
    em_effects = um.covariate_effects(fit).table
    assert (
        np.abs(nuts_effects["estimate"] - em_effects["estimate"]) < 0.3 * em_effects["sd"]
    ).all()
    np.testing.assert_allclose(nuts_effects["sd"], em_effects["sd"], rtol=0.15)
    base_posterior = um.sample(um.BernoulliMixture(2), frame.drop(columns="age"), draws=500, seed=1)
    assert um.compare_models(age=posterior, base=base_posterior).index[0] == "age"
    assert um.check(posterior, frame).passed


def test_strings_become_indicators_and_all_missing_row_gets_predicted_weights():
    frame, labels = simulate_with_covariate(um.BernoulliMixture)
    frame["region"] = np.where(np.arange(400) % 3, np.where(labels, "south", "north"), "east")
    frame.iloc[0, :30] = np.nan
    fit = um.fit_em(um.BernoulliMixture(2), um.read(frame, covariates=["age", "region"]), seed=1)
    effects = um.covariate_effects(fit)
    assert list(effects.table.loc["1"].index) == [
        "intercept",
        "age",
        "region=north",
        "region=south",
    ]
    np.testing.assert_allclose(fit.responsibilities[0], effects.shares(frame[:1])["share"])


def test_invalid_covariates_raise_with_hint():
    frame, _ = simulate_with_covariate(um.BernoulliMixture, 50)
    frame["twice"] = 2 * frame["age"]
    model = um.BernoulliMixture(2)
    with pytest.raises(um.DataError, match="'twice' is constant, or follows"):
        um.fit_em(model, frame, covariates=["age", "twice"])
    frame = frame.drop(columns="twice")
    frame.loc[3, "age"] = np.nan
    with pytest.raises(um.DataError, match=r"'age' is missing .* row 4.*drop_incomplete"):
        um.fit_em(model, frame, covariates="age")
    fit = um.fit_em(model, um.read(frame, covariates="age", drop_incomplete=True), seed=1)
    assert list(fit.ids) == [0, 1, 2, *range(4, 50)]
    with pytest.raises(um.DataError, match="needs the covariate 'age'"):
        fit.predict(frame.drop(columns="age"))
