"""Strata and sampling units, and their interaction with groups."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from survey_cases import ITEMS, simulate_clustered_items, simulate_items

import urnmix as um
from urnmix.inference.sampling_design import SamplingDesign

MODEL = um.BernoulliMixture(2)


def compute_linearized_error(values, frame, mask=1):
    """Return the textbook standard error of a weighted mean in the domain ``mask``."""
    weights = frame["wt"] * mask
    influence = weights * (values - np.average(values, weights=weights)) / weights.sum()
    totals = influence.groupby([frame["stratum"], frame["unit"]]).sum().groupby("stratum")
    return np.sqrt((totals.var() * totals.size()).sum())


@pytest.fixture(scope="module")
def survey():
    """Separable classes with proportions that vary by stratum and unit. Unit codes are reused."""
    rng = np.random.default_rng(0)
    strata, units = np.divmod(np.arange(3000) // 50, 3)
    labels = rng.random(3000) < 0.15 + 0.025 * strata + rng.normal(0, 0.06, 60).repeat(50)
    frame = pd.DataFrame(dict.fromkeys(ITEMS, labels * 1)).assign(stratum=strata, unit=units)
    frame = frame.assign(wt=rng.uniform(1, 3, 3000), sex=rng.choice(["f", "m"], 3000))
    frame["income"] = rng.normal(strata + 5 * labels + rng.normal(0, 2, 60).repeat(50))
    design = {"survey_weights": "wt", "strata": "stratum", "sampling_units": "unit"}
    data = um.read(frame, columns=ITEMS, **design)
    return frame, data, um.fit_em(MODEL, data, seed=1)


@pytest.mark.parametrize(
    ("has_strata", "expected"),
    [(False, [0.0295, 0.0183, 0.0335]), (True, [0.0308, 0.0183, 0.0350])],
)
def test_nhanes_has_the_linearized_errors(real, has_strata, expected):
    frame = pd.read_csv(real / "nhanes/nhanes.csv")
    design = {"sampling_units": 10 * frame["SDMVSTRA"] + frame["SDMVPSU"]}
    if has_strata:
        design = {"sampling_units": "SDMVPSU", "strata": "SDMVSTRA"}
    data = um.read(frame, columns=list(frame)[:7], survey_weights="WTMEC2YR", **design)
    weights = um.goodness_of_fit(um.fit_em(um.BernoulliMixture(3), data, seed=1)).weights
    np.testing.assert_allclose(weights["estimate"], [0.449, 0.299, 0.253], atol=6e-4)
    np.testing.assert_allclose(weights["se"], expected, atol=6e-5)


def test_every_standard_error_follows_the_design(survey):
    frame, data, fit = survey
    expected = compute_linearized_error(frame["A"], frame)
    assert um.goodness_of_fit(fit).weights["se"].iloc[1] == pytest.approx(expected, rel=1e-3)
    proportion = um.prevalence(fit).table.iloc[1]
    half_width = stats.t.ppf(0.945, 40) * expected
    assert (proportion["high"] - proportion["low"]) / 2 == pytest.approx(half_width, rel=0.03)
    posterior = um.sample(MODEL, data, draws=500, seed=1)
    assert posterior["posterior"]["weights"][..., 1].std() == pytest.approx(expected, rel=0.08)
    expected = compute_linearized_error(frame["income"], frame, frame["A"])
    assert um.outcomes(fit, data, "income").table["se"].iloc[1] == pytest.approx(expected, rel=0.03)


def test_contrasts_and_coefficients_follow_the_design(survey):
    frame, data, fit = survey
    influence, logit_influence = 0, 0
    for sign, mask in [(1, frame["sex"] == "m"), (-1, frame["sex"] == "f")]:
        proportion = np.average(frame["A"], weights=frame["wt"] * mask)
        term = sign * mask * (frame["A"] - proportion) * frame["wt"].sum() / frame["wt"][mask].sum()
        influence = influence + term
        logit_influence = logit_influence + term / (proportion - proportion**2)
    contrast = um.prevalence(fit, data, by="sex").contrast("m", "f").iloc[1]
    half_width = stats.t.ppf(0.945, 40) * compute_linearized_error(influence, frame)
    assert (contrast["high"] - contrast["low"]) / 2 == pytest.approx(half_width, rel=0.05)
    expected = compute_linearized_error(logit_influence, frame)
    joint_fit = um.fit_em(MODEL, data, covariates=["sex"], seed=1)
    for effects in (um.covariate_effects(fit, data, ["sex"]), um.covariate_effects(joint_fit)):
        assert effects.table["sd"].iloc[1] == pytest.approx(expected, rel=0.05)


def test_strata_without_units_reduce_the_error(survey):
    frame = survey[0].assign(unit=np.arange(3000))
    fit = um.fit_em(MODEL, um.read(frame, columns=ITEMS, survey_weights="wt", strata="stratum"))
    expected = compute_linearized_error(frame["A"], frame)
    assert um.goodness_of_fit(fit).weights["se"].iloc[1] == pytest.approx(expected, rel=1e-3)
    proportion = um.prevalence(fit).table.iloc[1]
    assert (proportion["high"] - proportion["low"]) / 2 == pytest.approx(1.598 * expected, rel=0.01)


def test_errors_of_elpd_differences_follow_the_design(tmp_path):
    frame = simulate_clustered_items(np.random.default_rng(1), 60, 20, 0.4)
    frame = frame.assign(stratum=frame["unit"] // 4, wt=1.0)
    data = um.read(frame, columns=ITEMS, strata="stratum", sampling_units="unit")
    um.save(um.compare_k(MODEL, data, [1, 2], bootstrap=2, seed=1), tmp_path / "sweep.nc")
    sweep = um.load(tmp_path / "sweep.nc")
    elpd_differences = (sweep.pointwise[2] - sweep.pointwise[1]).to_numpy()
    expected = len(frame) * compute_linearized_error(elpd_differences, frame)
    assert sweep.table.loc[1, "dse"] == pytest.approx(expected)
    assert expected > 2 * np.sqrt(len(elpd_differences) * elpd_differences.var())


@given(st.integers(0, 1000), st.integers(2, 5))
def test_folds_do_not_split_units_and_balance_strata(seed, fold_count):
    rng = np.random.default_rng(seed)
    units = rng.integers(30, size=200)
    folds = SamplingDesign(units, units % 4).assign_folds(np.arange(200), fold_count, rng)
    table = pd.DataFrame({"unit": units, "stratum": units % 4, "fold": folds}).drop_duplicates()
    assert table["unit"].is_unique
    assert np.ptp(pd.crosstab(table["stratum"], table["fold"]), axis=1).max() <= 1


def test_the_bootstrap_has_the_variance_of_the_design():
    rng = np.random.default_rng(2)
    units = np.arange(120) // 4
    counts = np.ones(120)
    design = SamplingDesign(units, units // 2)
    values = rng.normal(units // 2)
    totals = [design.draw_bootstrap_counts(counts, rng) @ values for _ in range(3000)]
    expected = design.compute_total_covariance([(slice(None), values[:, None])], counts).item()
    assert np.var(totals) == pytest.approx(expected, rel=4 * np.sqrt(2 / 3000))


def test_constant_survey_weights_do_not_change_group_weights():
    rng = np.random.default_rng(3)
    groups = np.arange(900) % 3
    frame = simulate_items(rng, labels=rng.random(900) < 0.2 + 0.2 * groups).assign(site=groups)
    unweighted = um.fit_em(MODEL, um.read(frame, groups="site"), seed=1)
    data = um.read(frame, groups="site", survey_weights=np.full(900, 7), sampling_units=False)
    weighted = um.fit_em(MODEL, data, seed=1)
    np.testing.assert_allclose(weighted.group_weights, unweighted.group_weights, atol=1e-5)
    tests = um.goodness_of_fit(weighted).invariance["p"]
    assert tests["same shares"] < 0.001 and tests.iloc[1:].min() > 0.05


@pytest.mark.parametrize("group_column", ["stratum", "village"])
def test_groups_may_be_strata_or_units_without_narrowing_the_error(survey, group_column):
    frame = survey[0].assign(village=np.arange(3000) // 50)
    design = {"survey_weights": "wt", "strata": "stratum", "sampling_units": "village"}
    fit = um.fit_em(MODEL, um.read(frame, columns=ITEMS, groups=group_column, **design), seed=1)
    expected = compute_linearized_error(frame["A"], frame)
    assert um.goodness_of_fit(fit).weights["se"].iloc[1] == pytest.approx(expected, rel=0.03)
    assert fit.weights[1] == pytest.approx(np.average(frame["A"], weights=frame["wt"]), abs=0.003)


def test_group_tests_allow_for_units_within_groups():
    p_values = []
    for rng in np.random.default_rng(4).spawn(12):
        frame = simulate_clustered_items(rng, 80, 15, 0.3)
        data = um.read(frame, groups=frame["unit"] % 2, sampling_units="unit")
        p_values.append(um.goodness_of_fit(um.fit_em(MODEL, data, seed=1)).invariance["p"][:2])
    assert (np.array(p_values) <= 0.05).mean() <= 0.125


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"survey_weights": "wt", "groups": "unit"}, "sampling_units='unit'.*sampling_units=False"),
        ({"sampling_units": "unit"}, "3 sampling unit.*numbered within strata"),
        ({"sampling_units": "stratum", "strata": "stratum"}, "20 sampling unit.* in 20 stratum"),
        ({"sampling_units": [np.nan, *range(2999)]}, "sampling unit .* is missing in 1 row"),
        ({"survey_weights": [1e9, *[1] * 2999]}, "row 1 alone has 100% of the total weight"),
    ],
)
def test_an_unusable_design_raises(survey, arguments, message):
    with pytest.raises(um.DataError, match=message):
        um.read(survey[0], columns=ITEMS, **arguments)


@pytest.mark.parametrize("model", [um.KMeans(2), um.LDA(2), um.HMM(2)])
def test_models_without_design_support_raise(survey, model):
    data = um.read(survey[0], columns=ITEMS, strata="stratum")
    with pytest.raises(um.DataError, match="with survey weights, strata or sampling units"):
        um.fit_em(model, data)


@pytest.mark.parametrize("scale", [1e-9, 1e-3, 1])
def test_subgroup_prevalence_is_invariant_to_subgroup_weight_scale(scale):
    labels = np.arange(120) % 3 == 0
    regions = np.repeat(["north", "south"], 60)
    labels[:60] = np.arange(60) % 10 > 0
    weights = np.where(regions == "north", 1, scale)
    data = um.read(np.tile(labels[:, None] * 1, 8), survey_weights=weights)
    fit = um.fit_em(MODEL, data, seed=1)
    proportion = um.prevalence(fit, by=regions).table.loc["south", str(fit.labels[1])]
    assert proportion["estimate"] == pytest.approx(1 / 3, abs=0.01)
    assert proportion["low"] < 0.26 and proportion["high"] > 0.42


def test_dominant_row_weight_widens_subgroup_interval():
    labels = np.arange(6000) % 3 == 0
    weights = np.where(np.arange(6000) == 0, 300, 1)
    fit = um.fit_em(MODEL, um.read(np.tile(labels[:, None] * 1, 8), survey_weights=weights), seed=1)
    proportion = um.prevalence(fit, by=np.arange(6000) < 30).table.iloc[-1]
    assert proportion["estimate"] > 0.9 and proportion["low"] < 0.45


def test_new_rows_keep_the_design_of_the_fit(survey):
    frame, _, fit = survey
    new_rows = frame.iloc[:1500].assign(wt=np.where(frame["A"][:1500], 4, 1))
    result = um.prevalence(fit, new_rows)
    expected = np.average(new_rows["A"], weights=new_rows["wt"])
    assert result.table["estimate"].iloc[1] == pytest.approx(expected, abs=1e-3)
    assert "which units were sampled in each stratum" in result.notes[0]


@pytest.mark.parametrize("stratum_size", [1000, 1], ids=["nested", "crossed"])
def test_strata_do_not_remove_the_variance_between_groups(stratum_size):
    rng = np.random.default_rng(0)
    frame = simulate_items(rng, labels=rng.random(2000) < rng.beta(3, 6, 20).repeat(100))
    groups = np.arange(2000) // 100
    widths = []
    for design in ({}, {"strata": np.arange(2000) // stratum_size % 2}):
        fit = um.fit_em(MODEL, um.read(frame, groups=groups, **design), effort="low", seed=1)
        widths.append(um.prevalence(fit).table.eval("high - low").iloc[0])
    assert widths[1] == pytest.approx(widths[0], rel=0.15)


def test_goodness_of_fit_raises_for_design_absent_from_fit():
    frame = simulate_clustered_items(np.random.default_rng(0))
    data = um.read(frame, sampling_units="unit")
    fit = um.fit_em(MODEL, frame[ITEMS], effort="low", seed=1)
    with pytest.raises(um.DataError, match="another survey design"):
        um.goodness_of_fit(fit, data)
    assert um.goodness_of_fit(um.fit_em(MODEL, data, effort="low", seed=1), data).is_design_based
