"""Each model × side information × function gives a sound result or the capability table's error."""

import itertools
import re
import warnings
from functools import cache, cached_property

import numpy as np
import pandas as pd
import pytest
from generate_capabilities import (
    FUNCTIONS,
    MODELS,
    PAGE,
    SIDE_INFORMATION,
    build_page,
    is_expressible,
)
from sklearn.metrics import adjusted_rand_score

import urnmix as um
from urnmix.specifications.capabilities import RESTRICTIONS, find_restriction

ROW_COUNT = 60
LABELS = (np.arange(ROW_COUNT) % 5 < 2).astype(int)
FEATURES = list("abcdefgh")
SAMPLING = {"draws": 60, "tune": 80, "chains": 1, "effort": "low", "seed": 1}
ALL_SIDE_INFORMATION = {"None": set()} | SIDE_INFORMATION


def simulate_table(model_name):
    """Return two well-separated clusters: cluster 0 favors the even features, and 1 the odd."""
    rng = np.random.default_rng(0)
    is_favored = np.arange(len(FEATURES)) % 2 == LABELS[:, None]
    if model_name in ("Multinomial", "Dirichlet-multinomial", "LDA", "k-means"):
        return pd.DataFrame(rng.poisson(np.where(is_favored, 5, 0.3)), columns=FEATURES)
    table = pd.DataFrame(1 * (is_favored ^ (rng.random(is_favored.shape) < 0.07)), columns=FEATURES)
    if model_name == "Categorical":
        return table * rng.integers(1, 3, table.shape)
    if model_name == "Mixed":
        return table.assign(g=rng.poisson(1 + 6 * LABELS), h=rng.normal(3 * LABELS - 1).round(2))
    return table


class Case:
    """One model with one kind of side information, and the results that several functions share."""

    def __init__(self, model_name, side_name):
        self.model_name, self.side_name = model_name, side_name
        rng, rows = np.random.default_rng(1), np.arange(ROW_COUNT)
        self.outcome = rng.normal(5 * LABELS)
        self.predictor = rng.normal(1.5 * LABELS)
        self.columns, self.roles = {
            "Frequency weights": ({"n": 1 + rows % 2}, {"weights": "n"}),
            "Covariates": ({"x": self.predictor}, {"covariates": ["x"]}),
            "Groups": ({"site": [f"s{row % 3}" for row in rows]}, {"groups": "site"}),
            "Known labels": (
                {"code": np.where(rows < 12, np.array(["even", "odd"])[LABELS], "")},
                {"known": "code"},
            ),
            "Survey design": (
                {"w": rng.uniform(0.5, 2, ROW_COUNT), "psu": rows // 3},
                {"survey_weights": "w", "sampling_units": "psu"},
            ),
        }.get(side_name, ({}, {}))

    @cached_property
    def data(self):
        if self.model_name != "HMM":
            table = simulate_table(self.model_name).assign(**self.columns, z=self.predictor)
            return um.read(table, columns=FEATURES, **self.roles)
        symbols = simulate_table("Bernoulli").to_numpy() ^ (np.arange(len(FEATURES)) % 2)
        table = pd.DataFrame({"who": np.arange(ROW_COUNT), "z": self.predictor, **self.columns})
        table = table.loc[table.index.repeat(len(FEATURES))].reset_index(drop=True)
        table["symbol"] = np.array(["no", "yes"])[symbols.ravel()]
        return um.read(table, columns=["symbol"], sequence="who", **self.roles)

    @cached_property
    def model(self):
        name, arguments = self.model_name, {}
        if self.side_name == "Keywords":
            arguments["keywords"] = {"even": ["c", "e"]}
        if self.side_name == "Priors by cluster":
            is_binary = name not in ("Multinomial", "Dirichlet-multinomial", "Categorical")
            arguments["prior"] = {"c": {0: (6, 1) if is_binary else 3}}
        if name == "Dependent":
            arguments["dependent"] = [("a", "b")]
        if name == "Mixed":
            arguments["items"] = {"g": "poisson", "h": "normal"}
        model_class = {
            "Multinomial": um.MultinomialMixture,
            "Dirichlet-multinomial": um.DirichletMultinomialMixture,
            "Categorical": um.CategoricalMixture,
            "Mixed": um.MixedMixture,
            "HMM": um.HMM,
            "LDA": um.LDA,
            "k-means": um.KMeans,
        }.get(name, um.BernoulliMixture)
        return model_class(2, **arguments)

    def build_pymc_model(self, k, data):
        import pymc as pm

        def declare_components():
            return pm.Beta("components", 1.5, 1.5, dims=("cluster", "feature"))

        model = self.model.with_k(k).to_pymc(data, components=declare_components)
        with model:  # urnmix cannot rebuild a finished model that has an added variable
            pm.Deterministic("mean_probability", model["components"].mean())
        return model

    @cached_property
    def options(self):
        if self.model_name == "PyMC function":
            return {"pymc_model": self.build_pymc_model}
        if self.model_name == "PyMC model":
            return {"pymc_model": lambda k: self.build_pymc_model(k, self.data)}
        return {}

    @cached_property
    def fit(self):
        return um.fit_em(self.model, self.data, effort="low", seed=1, **self.options)

    @cached_property
    def posterior(self):
        return um.sample(self.model, self.data, **SAMPLING, **self.options)


get_case = cache(Case)


def assert_recovers_clusters(labels):
    assert adjusted_rand_score(LABELS, labels) > 0.75


def predict_labels(fit, case):
    probabilities = fit.predict_proba(case.data)
    if case.model_name == "HMM":
        probabilities = np.array([steps.mean(0) for steps in probabilities])
    np.testing.assert_allclose(probabilities.sum(1), 1)
    return probabilities.argmax(1)


def check_fit_em(case, directory):
    assert_recovers_clusters(case.fit.labels)
    assert "nan" not in str(case.fit).split()


def check_predict(case, directory):
    assert_recovers_clusters(predict_labels(case.fit, case))


def check_sample(case, directory):
    assert_recovers_clusters(case.posterior["memberships"]["probability"].values.argmax(1))


def check_complete_sample(case, directory):
    options = SAMPLING | case.options | {"draws": 20}
    posterior = um.sample(case.model, case.data, complete=True, **options)
    observed, simulated = (
        posterior[name]["observed"] for name in ("observed_data", "posterior_predictive")
    )
    assert simulated.shape[2:] == observed.shape
    assert float(simulated.mean()) == pytest.approx(float(observed.mean()), rel=0.25)


def check_loo(case, directory):
    scores = um.loo(case.posterior).elpd_i.values
    assert np.isfinite(scores).all() and (scores < 0).all()


def check_predictive_checks(case, directory):
    assert len(um.check(case.posterior).table)


def check_compare_k(case, directory):
    options = SAMPLING | case.options | {"bootstrap": 0 if case.options else 2}
    sweep = um.compare_k(case.model, case.data, [2] if case.options else [1, 2], **options)
    assert sweep.best_k == 2 and np.isfinite(sweep.table["elpd"]).all()


def check_posterior_k(case, directory):
    result = um.posterior_k(case.model, case.data, max_k=5, draws=200, tune=50, chains=1, seed=1)
    assert result.probabilities[1] < 0.01 and result.probabilities.sum() == pytest.approx(1)


def check_compare_completion(case, directory):
    models = {"two": case.model, "three": case.model.with_k(3)}
    table = um.compare_completion(models, case.data, folds=2, effort="low", seed=1)
    assert ((table["per_token"] < 0) & (table["per_token"] > -np.log(len(FEATURES)))).all()


def check_compare_em_mcmc(case, directory):
    assert "nan" not in str(um.compare_em_mcmc(case.fit, case.posterior, folds=2)).split()


def check_stability(case, directory):
    result = um.stability(case.fit, refits=2)
    assert result.agreement > 0.75 and result.rows["support"].mean() > 0.9


def check_prior_sensitivity(case, directory):
    for result in (case.fit, case.posterior):
        assert (um.check_prior(result, [2]).table["ari"] > 0.75).all()


def check_goodness_of_fit(case, directory):
    result = um.goodness_of_fit(case.fit, replicates=3)
    assert "nan" not in str(result).split() and len(result.weights) == 2


def check_describe(case, directory):
    assert um.describe(case.fit, case.data).clusters["weight"].sum() == pytest.approx(1)


def check_name_clusters(case, directory):
    named = um.name_clusters(case.fit, ["first", "second"])
    assert list(um.describe(named).clusters.index) == ["first", "second"]


def check_merge_clusters(case, directory):
    merged = um.merge_clusters(case.fit, case.data, {"all": [0, 1]})
    um.save(merged, directory / "merged.nc")
    for result in (merged, um.load(directory / "merged.nc")):
        np.testing.assert_allclose(result.responsibilities, 1)
        assert not predict_labels(result, case).any() and "all" in str(result)


def check_prevalence(case, directory):
    table = um.prevalence(case.fit, by=LABELS).table
    assert (
        (table["low"] <= table["estimate"] + 1e-9) & (table["estimate"] <= table["high"] + 1e-9)
    ).all()
    assert table["estimate"].max() > 0.85 and table["estimate"].min() < 0.15


def check_outcomes(case, directory):
    means = um.outcomes(case.fit, case.data, case.outcome).table["estimate"]
    assert np.ptp(means) == pytest.approx(5, abs=1)


def check_covariate_effects(case, directory):
    shares = um.covariate_effects(case.fit, case.data, ["z"]).shares({"z": [-1, 2.5]})
    assert np.ptp(shares["share"]) > 0.5


def check_report(case, directory):
    path = um.report(case.fit, case.data, directory / "report.html")
    assert path.stat().st_size > 10_000


def check_save(case, directory, **options):
    um.save(case.fit, directory / "fit.nc", **options)
    loaded = um.load(directory / "fit.nc")
    np.testing.assert_allclose(loaded.components, case.fit.components)
    np.testing.assert_array_equal(predict_labels(loaded, case), predict_labels(case.fit, case))
    assert "nan" not in str(loaded).split()
    return loaded


def check_save_without_data(case, directory):
    assert not len(check_save(case, directory, include_data=False).model_frame.ids)


CHECKS = {
    "fit_em": check_fit_em,
    "predict": check_predict,
    "sample": check_sample,
    "sample(complete=True)": check_complete_sample,
    "loo": check_loo,
    "check": check_predictive_checks,
    "compare_k": check_compare_k,
    "posterior_k": check_posterior_k,
    "compare_completion": check_compare_completion,
    "compare_em_mcmc": check_compare_em_mcmc,
    "stability": check_stability,
    "check_prior": check_prior_sensitivity,
    "goodness_of_fit": check_goodness_of_fit,
    "describe": check_describe,
    "name_clusters": check_name_clusters,
    "merge_clusters": check_merge_clusters,
    "prevalence": check_prevalence,
    "outcomes": check_outcomes,
    "covariate_effects": check_covariate_effects,
    "report": check_report,
    "save": check_save,
    "save(include_data=False)": check_save_without_data,
}


def build_cell(model_name, side_name, function_name):
    """Return the parameters of one cell. Those that compile many PyMC models are exhaustive."""
    is_quick = side_name == "None" or (
        model_name == "PyMC function" and function_name in ("fit_em", "predict", "describe")
    )
    is_exhaustive = model_name.startswith("PyMC") and not is_quick
    marks = [pytest.mark.exhaustive] if is_exhaustive else []
    return pytest.param(model_name, side_name, function_name, marks=marks)


CELLS = [
    build_cell(model, side, function)
    for model, side, function in itertools.product(MODELS, ALL_SIDE_INFORMATION, FUNCTIONS)
    if is_expressible(MODELS[model] | ALL_SIDE_INFORMATION[side] | FUNCTIONS[function])
]


@pytest.mark.long
@pytest.mark.parametrize(("model_name", "side_name", "function_name"), CELLS)
def test_cell_gives_a_sound_result_or_the_tables_error(
    model_name, side_name, function_name, tmp_path
):
    features = MODELS[model_name] | ALL_SIDE_INFORMATION[side_name] | FUNCTIONS[function_name]
    case = get_case(model_name, side_name)
    # The chains are short on purpose, and some values of K have no room for the named clusters.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        if find_restriction(features) is None:
            CHECKS[function_name](case, tmp_path)
            return
        reasons = [
            restriction.reason
            for restriction in RESTRICTIONS
            if features & set(restriction.subjects) and features & set(restriction.conflicts)
        ]
        with pytest.raises(um.UnsupportedCombinationError, match="|".join(map(re.escape, reasons))):
            CHECKS[function_name](case, tmp_path)


def test_manual_matrix_is_generated_from_the_table():
    assert PAGE.read_text() == build_page()
