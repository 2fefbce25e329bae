"""Fit statistics, outcomes and survey weights."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from published_tables import get_responses
from scipy import stats
from scipy.special import expit
from warning_filters import ignore_short_chains

import urnmix as um
from urnmix.cli import main


def simulate_survey(row_count=1500, seed=0, probability=0.75, item_count=5):
    """Simulate two overlapping classes. The second is oversampled, with higher age and income."""
    rng = np.random.default_rng(seed)
    age = rng.normal(0, 1, row_count)
    labels = rng.random(row_count) < expit(age - 0.5)
    answers = (
        rng.random((row_count, item_count))
        < np.where(labels, probability, 1 - probability)[:, None]
    )
    frame = pd.DataFrame(answers * 1).add_prefix("q")
    extra_columns = {
        "age": age,
        "income": rng.normal(30 + 10 * labels, 8),
        "owner": np.where(rng.random(row_count) < np.where(labels, 0.8, 0.3), "yes", "no"),
        "wt": np.where(labels, 1, 3) * rng.gamma(8, 1, row_count),
    }
    return frame.assign(**extra_columns), labels


def read_items(frame, **roles):
    return um.read(frame, columns=list(frame.filter(regex=r"^q\d")), **roles)


@pytest.mark.parametrize(
    ("name", "k", "g_squared", "chi_squared", "degrees_of_freedom", "standard_error"),
    [
        ("carcinoma", 3, 15.26171, 20.50335, 95, 0.048),
        ("cheating", 2, 7.76424, 8.3234, 6, 0.0792),
        ("gss82", 2, 79.33723, 93.2533, 22, 0.0365),
    ],
)
def test_fit_statistics_match_polca(
    real, name, k, g_squared, chi_squared, degrees_of_freedom, standard_error
):
    frame = pd.read_csv(real / name / f"{name}.csv").drop(columns="GPA", errors="ignore")
    result = um.goodness_of_fit(um.fit_em(um.CategoricalMixture(k), frame, seed=1), replicates=0)
    assert result.degrees_of_freedom == degrees_of_freedom
    np.testing.assert_allclose(
        [result.g_squared, result.chi_squared], [g_squared, chi_squared], atol=1e-3
    )
    assert result.weights["se"].iloc[0] == pytest.approx(standard_error, abs=3e-4)


def test_adjusted_bic_matches_mplus():
    fit = um.fit_em(um.CategoricalMixture(1), get_responses("gss82"))
    assert fit.criteria.sabic == pytest.approx(5767.951, abs=2e-3)
    assert fit.criteria.caic == pytest.approx(5787.010 + 6, abs=2e-3)


def test_dentistry_dependent_pair_is_detected_and_modelling_it_improves_fit(dentistry):
    result = um.goodness_of_fit(um.fit_em(um.BernoulliMixture(2), dentistry, seed=1), replicates=40)
    assert (round(result.g_squared, 1), result.degrees_of_freedom) == (129.8, 20)
    assert result.p_value < 1e-6 and result.patterns["expected"].sum() == pytest.approx(3869)
    pair = result.bivariate_residuals.index[0]
    posterior = um.sample(um.BernoulliMixture(2), dentistry, draws=200, chains=2, seed=1)
    assert f"dependent=[{pair}]" in " ".join(um.check(posterior).table["advice"])
    dependent_fit = um.fit_em(um.BernoulliMixture(2, dependent=[pair]), dentistry, seed=1)
    assert um.goodness_of_fit(dependent_fit, replicates=0).g_squared < result.g_squared - 30


def test_one_class_fit_matches_scipy_independence_test():
    frame = simulate_survey(400)[0].iloc[:, :2]
    result = um.goodness_of_fit(um.fit_em(um.BernoulliMixture(1), frame), replicates=0)
    expected = stats.chi2_contingency(pd.crosstab(frame["q0"], frame["q1"]), correction=False)
    assert result.chi_squared == pytest.approx(expected.statistic)
    assert result.bivariate_residuals["residual"].item() == pytest.approx(expected.statistic)
    assert result.tests.loc["Pearson's χ²", "p"] == pytest.approx(expected.pvalue)


def test_fit_and_posterior_standard_errors_agree_after_save_and_load(tmp_path):
    data = read_items(simulate_survey(probability=0.8)[0])
    results = (
        um.fit_em(um.BernoulliMixture(2), data, seed=1),
        um.sample(um.BernoulliMixture(2), data, draws=400, seed=1),
    )
    um.save([um.goodness_of_fit(result, replicates=20) for result in results], tmp_path / "both.nc")
    fit, posterior = um.load(tmp_path / "both.nc")
    np.testing.assert_allclose(fit.components["se"], posterior.components["se"], rtol=0.15)
    assert 0.02 < posterior.tests["p_posterior"].iloc[0] < 0.98 and "consistent with" in str(fit)
    np.testing.assert_allclose(fit.classification.sum(axis=1), 1)


def test_invariance_tests_detect_differential_item_functioning():
    frame = simulate_survey(2000, probability=0.85)[0]
    group = np.arange(2000) % 2
    frame["q3"] |= group & (np.random.default_rng(1).random(2000) < 0.4)
    fit = um.fit_em(um.BernoulliMixture(2), read_items(frame, groups=group), effort="low", seed=1)
    tests = um.goodness_of_fit(fit, replicates=0).invariance
    assert tests.index[tests["p"] < 0.01].tolist() == ["all items alike", "q3"]
    assert tests["df"].tolist() == [1, 10, 2, 2, 2, 2, 2]


@pytest.fixture(scope="module")
def large_survey():
    frame, labels = simulate_survey(20_000, probability=0.7)
    return (
        frame,
        labels,
        read_items(frame),
        um.fit_em(um.BernoulliMixture(2), read_items(frame), seed=1),
    )


def test_outcomes_are_not_attenuated(large_survey, tmp_path):
    frame, _, data, fit = large_survey
    assert frame["income"][fit.labels == 1].mean() < 39
    um.save(um.outcomes(fit, data, "income"), tmp_path / "income.nc")
    income = um.load(tmp_path / "income.nc")
    owner = um.outcomes(fit, data, "owner")
    assert (np.abs(income.table["estimate"] - [30, 40]) < 3 * income.table["se"]).all()
    rates = owner.table.xs("yes", level="level")
    assert (np.abs(rates["estimate"] - [0.3, 0.8]) < 3 * rates["se"]).all()
    assert rates["se"].max() < 0.02
    assert income.p_value < 1e-6 < 0.01 < um.outcomes(fit, None, np.arange(20_000) % 7).p_value
    assert len(owner.plot().axes) == 1
    with pytest.raises(um.DataError, match="one of the features"):
        um.outcomes(fit, data, "q1")


def test_covariates_after_the_fit_are_not_attenuated(large_survey):
    *_, data, fit = large_survey
    table = um.covariate_effects(fit, data, ["age"]).table
    assert (np.abs(table["estimate"] - [-0.5, 1]) < 3 * table["sd"]).all()
    assert table["sd"].max() < 0.15


def test_outcomes_match_student_t_interval_for_certain_labels():
    rows = [[9, 0]] * 12 + [[0, 9]] * 8
    values = np.random.default_rng(0).normal(size=20)
    table = um.outcomes(um.fit_em(um.MultinomialMixture(2, 0.01), rows), rows, values).table
    expected = stats.ttest_1samp(values[:12], 0).confidence_interval(0.89)
    np.testing.assert_allclose(table.loc["0", ["low", "high"]], expected, atol=1e-4)


def test_integer_survey_weights_match_frequency_fit_with_larger_errors():
    frame = simulate_survey(600, probability=0.85)[0].assign(
        wt=lambda table: table["wt"].round() + 1
    )
    settings = {"estimate": "ml", "seed": 1, "effort": "low"}
    weighted = um.fit_em(um.BernoulliMixture(2), read_items(frame, survey_weights="wt"), **settings)
    expanded = um.fit_em(
        um.BernoulliMixture(2),
        read_items(frame.loc[frame.index.repeat(frame["wt"].astype(int))]),
        **settings,
    )
    np.testing.assert_allclose(weighted.components, expanded.components, atol=1e-4)
    assert weighted.log_likelihood * frame["wt"].mean() == pytest.approx(expanded.log_likelihood)
    errors = [
        um.goodness_of_fit(fit, replicates=0).weights["se"].iloc[0] for fit in (weighted, expanded)
    ]
    assert errors[0] > 3 * errors[1]


@pytest.mark.parametrize("unit_count", [None, 30])
def test_one_class_standard_errors_match_weighted_mean(unit_count):
    frame = simulate_survey(600)[0]
    unit_indices = (
        np.arange(600)
        if unit_count is None
        else np.argsort(np.argsort(frame["age"])) * unit_count // 600
    )
    data = read_items(
        frame, survey_weights="wt", sampling_units=unit_indices if unit_count else None
    )
    mean = np.average(frame["q0"], weights=frame["wt"])
    totals = np.bincount(unit_indices, frame["wt"] * (frame["q0"] - mean)) / frame["wt"].sum()
    expected = np.sqrt(totals @ totals * (unit_count / (unit_count - 1) if unit_count else 1))
    fit = um.fit_em(um.BernoulliMixture(1), data)
    result = um.goodness_of_fit(fit, replicates=0).components.loc[("0", "q0")]
    np.testing.assert_allclose(result, [mean, expected], rtol=1e-4)
    posterior = um.sample(um.BernoulliMixture(1), data, draws=600, seed=1)
    assert posterior["posterior"]["components"][..., 0, 0].std() == pytest.approx(
        expected, rel=0.07
    )


@given(st.floats(-6, 9))
def test_fit_is_invariant_to_survey_weight_scale(power):
    frame = simulate_survey(60)[0]
    fits = [
        um.fit_em(
            um.BernoulliMixture(2, 1.0),
            read_items(frame, survey_weights=frame["wt"] * scale),
            search="random",
            restarts=1,
            seed=1,
        )
        for scale in (1, 10**power)
    ]
    np.testing.assert_allclose(*(fit.components for fit in fits), atol=1e-7)


@ignore_short_chains
def test_survey_weights_support_compare_k_and_raise_for_unsupported_uses():
    frame, labels = simulate_survey(800, probability=0.85)
    data = read_items(frame, survey_weights="wt", sampling_units=np.arange(800) // 10)
    sweep = um.compare_k(um.BernoulliMixture(1), data, [1, 2, 3], bootstrap=2, seed=1)
    assert sweep.best_k == 2 and "cross-validation" in sweep.method and "caic" in sweep.table
    proportion = um.prevalence(sweep).table.loc["1"]
    assert (
        proportion["low"]
        < np.average(labels, weights=frame["wt"])
        < proportion["high"]
        < labels.mean()
    )
    posterior = um.sample(um.BernoulliMixture(2), data, draws=50, tune=50, chains=1, seed=1)
    for unsupported_function in (
        um.loo,
        um.check,
        lambda _: um.posterior_k(um.BernoulliMixture(2), data),
    ):
        with pytest.raises(um.DataError, match=r"Cannot combine .* with survey weights"):
            unsupported_function(posterior)
    with pytest.raises(um.DataError, match="KMeans with survey weights"):
        um.fit_em(um.KMeans(2), read_items(frame, survey_weights="wt"))
    with pytest.raises(um.DataError, match="of row 1 is '-1"):
        read_items(frame, survey_weights=[-1] + [1] * 799)


def test_read_raises_for_expansion_weights_unless_exact_weights():
    frame = simulate_survey(319, item_count=4)[0].assign(
        wt=lambda table: (100 * table["wt"]).round()
    )
    with pytest.raises(um.DataError, match=r"319 rows as .* survey_weights="):
        read_items(frame, weights="wt")
    assert read_items(frame, weights="wt", exact_weights=True).weights.sum() == frame["wt"].sum()


def test_cli_runs_latent_class_study(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    simulate_survey(400, probability=0.85)[0].to_csv("answers.csv", index=False)

    def run_cli(command):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            main(command.split())
        return capsys.readouterr().out

    options = "--exclude owner --exclude age --survey-weights wt --effort low --seed 1"
    assert "Model: mixed" in run_cli(
        f"fit answers.csv -k 2 {options} --dependent q0,q1 --out mixed"
    )
    assert "income (sd)" in (tmp_path / "mixed/components.csv").read_text()
    run_cli(f"fit answers.csv -k 2 {options} --exclude income --out two")
    assert "survey's design" in run_cli("goodness-of-fit two --replicates 5 --out two")
    assert len(pd.read_csv("two/bivariate-residuals.csv")) == 10
    assert json.loads(run_cli("outcomes two answers.csv income --json --out two"))["p_value"] < 1e-4
    assert json.loads(run_cli("effects two answers.csv age --json"))["table"][1]["low"] > 0
