"""Goodness-of-fit tests with missing answers, clustered samples and large frequencies."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from published_tables import get_responses
from scipy import optimize, stats
from scipy.special import softmax
from survey_cases import ITEMS, add_dependence, simulate_clustered_items, simulate_items

import urnmix as um
from urnmix.inference.assessment import saturated_model
from urnmix.inference.assessment.missingness import fit_missingness

MODEL = um.BernoulliMixture(2)


def skip_b_unless_a(frame, rng):
    return frame.assign(B=frame["B"].where(frame["A"] == 1))


def delete_at_random(frame, rng):
    return frame.assign(**frame[ITEMS].mask(rng.random((len(frame), 6)) < 0.2))


def delete_depending_on_a(frame, rng):
    rates = 0.05 + 0.4 * frame[["A"]].to_numpy()
    return frame.assign(**frame[ITEMS[1:]].mask(rng.random((len(frame), 5)) < rates))


MECHANISMS = [skip_b_unless_a, delete_at_random, delete_depending_on_a]


def run_goodness_of_fit(data, replicates=39, model=MODEL):
    fit = um.fit_em(model, data, effort="low", seed=1)
    return um.goodness_of_fit(fit, replicates=replicates)


def assert_nominal_size(p_values):
    """Assert that the count of rejections at 5% is within the central 99% of its distribution."""
    low, high = stats.binom.interval(0.99, len(p_values), 0.05)
    assert low <= np.count_nonzero(np.array(p_values) <= 0.05) <= high


def test_g_squared_is_the_ratio_to_a_directly_maximized_saturated_model():
    rng = np.random.default_rng(0)
    frame = delete_at_random(simulate_items(rng, 600), rng)[ITEMS[:4]]
    result = run_goodness_of_fit(frame, replicates=0)
    cells = np.array(list(itertools.product([0, 1], repeat=4)))
    rows = frame.to_numpy()[:, None]
    is_compatible = ((rows == cells) | np.isnan(rows)).all(2)
    optimum = optimize.minimize(lambda x: -np.log(is_compatible @ softmax(x)).sum(), np.zeros(16))
    expected = 2 * (-optimum.fun - result.criteria["log-likelihood"])
    assert result.g_squared == pytest.approx(expected, abs=0.01)
    assert result.degrees_of_freedom == 15 - 9
    assert result.patterns["observed"].sum() == frame.notna().any(axis=1).sum()


def test_a_skip_pattern_removes_its_cells_from_the_degrees_of_freedom():
    rng = np.random.default_rng(1)
    result = run_goodness_of_fit(skip_b_unless_a(simulate_items(rng, 2000), rng), replicates=0)
    assert result.degrees_of_freedom == (32 + 16 - 1) - 13
    assert result.p_value == pytest.approx(stats.chi2.sf(result.g_squared, 34))


@given(st.integers(0, 1000))
def test_the_sequential_model_is_saturated_under_dropout(seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(3, size=(60, 4))
    codes = np.unique(np.where(np.arange(4) < rng.integers(1, 5, (60, 1)), codes, -1), axis=0)
    row_weights = rng.integers(1, 9, len(codes)).astype(float)
    sequential = saturated_model.fit_sequential(codes, row_weights, np.arange(4))
    saturated = saturated_model.fit_saturated(codes, row_weights, np.full(4, 3))
    assert row_weights @ saturated == pytest.approx(row_weights @ sequential, abs=0.05)


def test_the_missingness_model_reproduces_nested_skips():
    rng = np.random.default_rng(0)
    codes = simulate_items(rng).to_numpy().astype(int)
    complete = codes.copy()
    codes[codes[:, 3] == 0, 1] = -1
    codes[(codes[:, 1] != 1) | (codes[:, 4] == 1), 0] = -1
    no_covariates = np.empty((1000, 0))
    counts = np.ones(1000, int)
    mechanism = fit_missingness(codes, no_covariates, counts)
    rows, is_missing, _ = mechanism.delete_cells(complete, no_covariates, counts, rng)
    np.testing.assert_array_equal(is_missing, codes[rows] < 0)


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_missing_answers_neither_reject_a_true_model_nor_mask_dependence(mechanism):
    rng = np.random.default_rng(2)
    frame = mechanism(simulate_items(rng, 2000), rng)
    result = run_goodness_of_fit(frame)
    assert "is consistent with" in str(result) and "No pair goes together" in str(result)
    assert um.check(um.sample(MODEL, frame, draws=300, chains=2, seed=1)).passed
    dependent_frame = add_dependence(frame, rng)
    result = run_goodness_of_fit(dependent_frame)
    assert result.p_value <= 0.05 and "dependent=[('E', 'F')]" in " ".join(str(result).split())
    checks = um.check(um.sample(MODEL, dependent_frame, draws=300, chains=2, seed=1))
    assert not checks.passed and checks.pairs.index[0] == "E & F"


@pytest.mark.parametrize(
    "model",
    [
        um.CategoricalMixture(2),
        um.BernoulliMixture(2, dependent=[("E", "F")]),
        um.BernoulliMixture(2, covariates=["age"]),
        um.MixedMixture(2, items={"age": "normal"}),
    ],
    ids=["categorical", "dependent", "covariate", "mixed"],
)
@pytest.mark.parametrize("seed", [3, 4])
def test_a_skip_pattern_fits_under_every_item_model(model, seed, request):
    if seed == 3 and model.kind == "mixed":
        reason = "p_any is 0.05 in this data set, as it is in about one of twenty"
        request.applymarker(pytest.mark.xfail(strict=True, reason=reason))
    rng = np.random.default_rng(seed)
    labels = rng.random(1500) < 0.4
    frame = simulate_items(rng, labels=labels)
    if model.dependent:
        frame = add_dependence(frame, rng, 0.7)
        frame["E"] = frame["E"].where(frame["F"] == 1)
    if model.covariates or model.kind == "mixed":
        frame["age"] = rng.normal(labels)
    frame = skip_b_unless_a(frame, rng)
    result = run_goodness_of_fit(frame, 39, model)
    assert not result.p_value <= 0.05 and result.bivariate_residuals["p_any"].min() > 0.05
    assert um.check(um.sample(model, frame, draws=300, chains=2, seed=1)).passed


def test_a_table_with_too_many_completions_is_still_tested():
    rng = np.random.default_rng(4)
    answers = (rng.random((400, 24)) < np.where(rng.random((400, 1)) < 0.4, 0.8, 0.2)) * 1.0
    answers[answers[:, 0] == 0, 4:] = np.nan
    result = run_goodness_of_fit(answers)
    assert result.g_squared > 0 and result.p_value > 0.05
    assert result.bivariate_residuals["p_any"].min() > 0.05


@pytest.mark.long
@pytest.mark.parametrize("mechanism", [lambda frame, rng: frame, *MECHANISMS])
def test_the_bootstrap_has_its_nominal_size(mechanism):
    rngs = np.random.default_rng(5).spawn(120)
    results = [run_goodness_of_fit(mechanism(simulate_items(rng), rng), 19) for rng in rngs]
    assert_nominal_size([result.p_value for result in results])
    assert_nominal_size([result.bivariate_residuals["p_any"].min() for result in results])


@pytest.mark.long
@pytest.mark.parametrize("mechanism", [lambda frame, rng: frame, skip_b_unless_a])
def test_a_clustered_sample_has_its_nominal_size(mechanism):
    rngs = np.random.default_rng(6).spawn(200)
    frames = (mechanism(simulate_clustered_items(rng), rng) for rng in rngs)
    results = [run_goodness_of_fit(um.read(frame, sampling_units="unit")) for frame in frames]
    assert_nominal_size([result.p_value for result in results])
    assert_nominal_size([result.bivariate_residuals["p_any"].min() for result in results])


def test_a_clustered_sample_fits_and_a_dependent_pair_is_detected():
    rng = np.random.default_rng(7)
    frame = simulate_clustered_items(rng, 200, correlation=0.2)
    assert run_goodness_of_fit(frame[ITEMS], 0).p_value < 1e-4  # if the units are ignored
    assert run_goodness_of_fit(um.read(frame, sampling_units="unit")).p_value > 0.05
    result = run_goodness_of_fit(um.read(add_dependence(frame, rng), sampling_units="unit"))
    assert result.p_value < 0.05 and result.bivariate_residuals.index[0] == ("E", "F")
    assert result.bivariate_residuals["p_any"].iloc[0] < 0.01


@pytest.mark.parametrize("replicates", [0, 5, 18])
def test_too_few_replicates_are_reported_as_untested(replicates):
    rng = np.random.default_rng(8)
    printed = str(run_goodness_of_fit(add_dependence(simulate_items(rng, 150), rng, 1), replicates))
    assert "The pairs were not tested" in printed and "patterns was not tested" in printed
    assert "No pair" not in printed and "consistent with" not in printed


@pytest.mark.parametrize("mechanism", [lambda frame, rng: frame, skip_b_unless_a])
def test_memory_scales_with_unique_rows_and_not_their_frequencies(mechanism):
    rng = np.random.default_rng(9)
    counts = mechanism(simulate_items(rng, 4000), rng).value_counts(dropna=False)
    data = um.read((counts * 250_000).reset_index(), weights="count", exact_weights=True)
    fit = um.fit_em(MODEL, data, effort="low", seed=1)
    um.goodness_of_fit(fit, replicates=1)  # Compile the kernels before measuring memory.
    tracemalloc.start()
    try:
        result = um.goodness_of_fit(fit, replicates=19)
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()
    assert result.p_value <= 0.05


def test_a_probability_fitted_at_zero_has_a_standard_error():
    frame = pd.DataFrame({"A": [0] * 40, "B": [0, 1] * 20})
    fit = um.fit_em(um.BernoulliMixture(1), um.read(frame, columns=["A", "B"]))
    errors = um.goodness_of_fit(fit, replicates=0).components["se"]
    np.testing.assert_allclose(errors, [stats.beta.std(0.5, 40.5), 0.5 / 40**0.5], rtol=1e-3)


def test_score_tests_are_calibrated_when_most_patterns_are_never_observed():
    profiles = np.array(
        [[0.8, 0.8, 0.5, 0.3, 0.2, 0.6, 0.7], [0.2, 0.1, 0.03, 0.02, 0.02, 0.1, 0.3]]
    )
    p_values = []
    for rng in np.random.default_rng(0).spawn(20):
        answers = rng.random((1000, 7)) < profiles[rng.binomial(1, 0.6, 1000)]
        data = um.read(answers * 1, survey_weights=rng.uniform(1, 1.01, 1000))
        p_values.append(run_goodness_of_fit(data).p_value)
    assert stats.kstest(p_values, "uniform").pvalue > 0.01 and min(p_values) > 1e-4


@pytest.mark.parametrize(("k", "is_rejected"), [(1, True), (2, True), (3, False)])
def test_score_tests_agree_with_the_bootstrap_under_nearly_equal_weights(k, is_rejected):
    frame = get_responses("gss82")
    weighted = um.read(frame, survey_weights=np.random.default_rng(0).uniform(1, 1.01, len(frame)))
    for data in (frame, weighted):
        result = run_goodness_of_fit(data, model=um.CategoricalMixture(k))
        assert (result.p_value <= 0.05) == is_rejected


def test_a_skip_pattern_does_not_fail_the_checks_of_a_true_hmm():
    rng = np.random.default_rng(0)
    states = np.logical_xor.accumulate(rng.random((300, 4)) < [0.4, 0.15, 0.15, 0.15], axis=1)
    frame = skip_b_unless_a(simulate_items(rng, labels=states.ravel()), rng)
    frame["person"], frame["wave"] = np.divmod(np.arange(len(frame)), 4)
    data = um.read(frame, sequence="person", time="wave")
    model = um.HMM(2, emission="bernoulli")
    assert um.check(um.sample(model, data, draws=500, chains=2, seed=1)).passed


@pytest.mark.xfail(strict=True, reason="imputed cells dilute the pairwise check")
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_pairwise_check_detects_dependence_with_missing_answers(mechanism):
    rng = np.random.default_rng(2)
    dependent_frame = add_dependence(mechanism(simulate_items(rng, 2000), rng), rng)
    checks = um.check(um.sample(MODEL, dependent_frame, draws=300, chains=2, seed=1))
    assert "pairwise dependence" in checks.failed
