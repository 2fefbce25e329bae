"""Invariances, intervals and computational cost of outcomes, covariate effects and prevalence."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from survey_cases import simulate_items

import urnmix as um
from urnmix.data.missing_codes import find_missing_codes
from urnmix.inference.mcmc.hamiltonian import sample_whitened
from urnmix.postestimation.coefficient_draws import ConditionalModel

MODEL = um.BernoulliMixture(2)


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    labels = rng.random(1000) < 0.4
    frame = simulate_items(rng, labels=labels)
    return frame, rng.normal(40 + 10 * labels, 8), um.fit_em(MODEL, frame, seed=1)


def get_widths(table):
    return (table["high"] - table["low"]).to_numpy()


@given(st.sampled_from([0, 1.7e9, -3e6]), st.sampled_from([1e-13, 1e-4, 1, 1e7]))
def test_outcomes_are_invariant_to_shift_and_scale(study, shift, scale):
    _, income, fit = study
    expected, actual = (um.outcomes(fit, None, y) for y in (income, (income + shift) * scale))
    assert actual.statistic == pytest.approx(expected.statistic, rel=1e-5)
    np.testing.assert_allclose(actual.errors / scale, expected.errors, rtol=1e-5)
    np.testing.assert_allclose(actual.means / scale - shift, expected.means, atol=1e-4)
    printed_rows = [line.replace(",", "").split() for line in str(actual).splitlines()[4:6]]
    printed = np.array(printed_rows, float)[:, 1:]
    assert (np.abs(printed - actual.table.to_numpy()) < 0.5 * actual.errors).all()


def test_a_small_coefficient_is_printed_with_significant_digits(study):
    frame, income, fit = study
    effects = um.covariate_effects(fit, frame, {"cents": income * 1e8})
    printed = next(line for line in str(effects).splitlines() if "cents" in line).split()[2]
    assert float(printed) == pytest.approx(effects.table["estimate"].iloc[1], rel=0.05)


@pytest.mark.parametrize(("code", "center"), [(-999, 0), (-999, 45), (9999, 0), (-9, 0), (999, 45)])
def test_a_suspected_missing_code_in_an_outcome_or_covariate_raises(study, code, center):
    frame, income, fit = study
    is_coded = np.arange(1000) % 20 == 0
    frame = frame.assign(income=np.where(is_coded, code, income - center))
    data = um.read(frame, exclude="income")
    for call in (
        lambda: um.outcomes(fit, data, "income"),
        lambda: um.outcomes(fit, None, frame["income"].to_numpy()),
        lambda: um.covariate_effects(fit, data, ["income"]),
        lambda: um.prevalence(fit, data, by="income"),
        lambda: um.fit_em(MODEL, data, covariates=["income"]),
        lambda: um.fit_em(um.MixedMixture(2, items={"income": "normal"}), data),
    ):
        with pytest.raises(um.DataError, match=f"missing={code}.*not_missing={code}"):
            call()
    means = um.outcomes(fit, um.read(frame, exclude="income", missing=code), "income").table
    assert (np.abs(means["estimate"] + center - [40, 50]) < 3 * means["se"]).all()
    confirmed = um.read(frame, exclude="income", not_missing=code)
    assert um.outcomes(fit, confirmed, "income").table["se"].min() > means["se"].max()


@given(st.integers(0, 10_000), st.sampled_from([12, 60, 2000]))
@example(seed=401, size=60)  # a scale from -3 to 3 in which nobody chose 0
def test_find_missing_codes_has_no_false_positives(seed, size):
    rng = np.random.default_rng(seed)
    columns = [
        rng.poisson(3, size),
        rng.integers(18, 100, size),
        rng.integers(-3, 4, size),
        rng.integers(1, 10, size),
        rng.normal(0, 30, size).round(),
        rng.lognormal(3, 1, size).round(),
    ]
    assert [find_missing_codes(column * 1.0) for column in columns] == [[]] * len(columns)


def simulate_panel(rng, person_count=1500):
    """Return a long table of two waves, in which one state's proportion rises from 0.3 to 0.5."""
    initial_states = rng.random(person_count) < 0.3
    states = np.concatenate([initial_states, initial_states | (rng.random(person_count) < 2 / 7)])
    person_ids = np.tile(np.arange(person_count), 2)
    waves = np.repeat([1, 2], person_count)
    return simulate_items(rng, labels=states).assign(
        person=person_ids, wave=waves, arm=person_ids % 2
    )


def test_hmm_prevalence_by_a_column_that_varies_within_sequences():
    frame = simulate_panel(np.random.default_rng(1)).sample(frac=1, random_state=1)
    data = um.read(frame, sequence="person", time="wave", exclude="arm")
    fit = um.fit_em(um.HMM(2, emission="bernoulli"), data, seed=1)
    by_wave = um.prevalence(fit, data, by="wave")
    np.testing.assert_allclose(by_wave.shares, np.mean(fit.smoothed, 0))
    np.testing.assert_allclose(by_wave.shares[:, 1], [0.3, 0.5], atol=0.04)
    np.testing.assert_allclose(um.prevalence(fit, data, over="wave").shares, by_wave.shares)
    assert um.prevalence(fit, data, by=["arm", "wave"]).cells["rows"].tolist() == [750] * 4
    changes = np.diff(fit.smoothed, axis=1)[:, 0, 1]
    paired_width = 2 * 1.598 * stats.sem(changes)
    assert get_widths(by_wave.contrast(2, 1))[1] == pytest.approx(paired_width, rel=0.05)
    with pytest.raises(um.DataError, match="varies within sequences"):
        um.describe(fit, data, by="wave")


def test_addhealth_prevalence_by_wave_matches_published_values(real):
    wide = pd.read_csv(real / "addhealth/addhealth.csv").drop(columns=["GRADE", "SEX"])
    stubs = [name[:2] for name in wide.columns[:8]]
    long = pd.wide_to_long(wide.reset_index(), stubs, "index", "wave", sep="w").reset_index()
    data = um.read(long, sequence="index", time="wave")
    fit = um.fit_em(um.HMM(5, emission="bernoulli"), data, estimate="ml", seed=1)
    proportions = um.prevalence(fit, data, by="wave").shares
    np.testing.assert_allclose(proportions[:, 0], [0.363, 0.402], atol=1e-3)


@pytest.mark.long
def test_monte_carlo_error_is_under_a_tenth_of_an_interval_on_text(real):
    data = um.read(real / "gadarian/gadarian.csv", text="text", stem="english")
    fit = um.fit_em(um.MultinomialMixture(3), data, seed=1)
    results = [fit, *(um.stability(fit, refits=48, seed=seed) for seed in range(3))]
    tables = [um.prevalence(result, data, by="treatment").contrast(1, 0) for result in results]
    for endpoint in ("low", "high"):
        errors = np.std([table[endpoint] for table in tables], axis=0, ddof=1)
        assert (errors < 0.1 * get_widths(tables[0])).all()


def test_equal_fits_have_equal_intervals():
    data = um.MultinomialMixture(2, 1.0).simulate(120, 80, length=25, seed=1).data
    fits = [um.fit_em(um.MultinomialMixture(2), data, seed=seed) for seed in (1, 3)]
    tables = [um.prevalence(fit, by=np.arange(120) % 2).table for fit in fits]
    np.testing.assert_allclose(*tables, atol=1e-3)


def test_em_and_mcmc_interval_widths_match_on_election_data(real):
    frame = pd.read_csv(real / "election/election.csv")
    data = um.read(frame, columns=list(frame)[:12])
    model = um.CategoricalMixture(3)
    results = um.fit_em(model, data, seed=1), um.sample(model, data, seed=1)
    widths = [get_widths(um.prevalence(result, data, by="PARTY").table) for result in results]
    np.testing.assert_allclose(*widths, rtol=0.2, atol=0.005)


@pytest.mark.filterwarnings("ignore::urnmix.ConvergenceWarning")
@pytest.mark.parametrize("k", [4, 8])
def test_near_zero_prevalence_has_a_small_upper_bound(real, k):
    data = um.read(real / "housevotes84/housevotes84.csv", exclude="party")
    model = um.BernoulliMixture(k)
    for result in (um.fit_em(model, data, seed=1), um.sample(model, data, draws=400, seed=1)):
        table = um.prevalence(result, data, by="party").table.loc["republican"]
        assert (table["high"][table["estimate"] < 0.01] < 0.12).all()


def test_a_loaded_description_omits_intervals_for_a_new_column(study, tmp_path):
    frame, income, fit = study
    data = um.read(frame.assign(rich=income > 45), exclude="rich")
    um.save(um.describe(fit, data, by="rich"), tmp_path / "description.nc")
    loaded = um.load(tmp_path / "description.nc")
    np.testing.assert_allclose(
        loaded.crosstab("rich").iloc[:, 1:], um.prevalence(fit, data, by="rich").table
    )
    assert loaded.crosstab(np.arange(1000) % 2)[["low", "high"]].isna().all(axis=None)


@pytest.mark.parametrize("model", [um.LDA(2), um.KMeans(2), um.HMM(2)])
def test_prevalence_includes_cluster_uncertainty(model):
    rng = np.random.default_rng(2)
    is_hmm = isinstance(model, um.HMM)
    data = list(rng.integers(3, size=(80, 6))) if is_hmm else rng.poisson(1, (80, 10))
    result = um.prevalence(um.fit_em(model, data, seed=1), by=np.arange(80) % 2)
    assert len(result.shifts) and result.shifts.std() > 0


def test_hamiltonian_monte_carlo_matches_a_skewed_density():
    def compute_log_density(position):
        return float((position - np.exp(position)).sum()), 1 - np.exp(position)

    draws = sample_whitened(compute_log_density, 5, 100, 4000, np.random.default_rng(0))
    assert stats.kstest(np.exp(draws[::8]).ravel(), "expon").pvalue > 0.001


def test_gradient_evaluations_are_bounded_under_complete_separation(monkeypatch):
    rng = np.random.default_rng(3)
    labels = rng.integers(8, size=510)
    levels = rng.choice(list("abc"), 510)
    levels[(labels == 3) & (rng.random(510) < 0.6)] = "d"
    counts = np.kron(np.eye(8, dtype=int), np.ones(10, int))[labels]
    fit = um.fit_em(um.MultinomialMixture(8), counts, covariates={"level": levels}, seed=1)
    call_count = 0
    compute_objective = ConditionalModel.compute_objective

    def count_call(*args):
        nonlocal call_count
        call_count += 1
        return compute_objective(*args)

    monkeypatch.setattr(ConditionalModel, "compute_objective", count_call)
    proportions = um.covariate_effects(fit).shares({"level": ["d"]})
    assert 1000 < call_count < 70_000
    assert proportions["low"].max() > 0.9 and np.sort(proportions["high"])[-2] < 0.03


def test_skewed_coefficients_match_the_posterior():
    rng = np.random.default_rng(4)
    exposed = np.arange(400) < 40
    frame = simulate_items(rng, labels=exposed | (rng.random(400) < 0.3))
    settings = {"covariates": {"exposed": exposed * 1}, "seed": 1}
    results = um.fit_em(MODEL, frame, **settings), um.sample(MODEL, frame, **settings)
    actual, expected = (um.covariate_effects(result).table for result in results)
    errors = np.abs(actual[["low", "high"]] - expected[["low", "high"]]).max(axis=1)
    assert (errors < 0.1 * get_widths(expected)).all()


@pytest.mark.long
def test_coefficient_intervals_have_nominal_coverage_above_the_joint_hessian_limit():
    components = np.random.default_rng(0).dirichlet(np.full(900, 0.5), 2)
    components = 0.55 * components + 0.45 * components[::-1] * [[0.8], [0.8]]
    components /= components.sum(1, keepdims=True)
    covered = []
    for rng in np.random.default_rng(5).spawn(40):
        age = rng.normal(size=400)
        labels = (rng.random(400) < expit(age)).astype(int)
        counts = rng.multinomial(300, components[labels])
        fit = um.fit_em(um.MultinomialMixture(2), counts, covariates={"age": age}, seed=1)
        coefficient = um.covariate_effects(fit).table.iloc[1]
        covered.append(
            coefficient["low"] <= np.sign(coefficient["estimate"]) <= coefficient["high"]
        )
    assert np.sum(covered) >= stats.binom.ppf(0.01, 40, 0.89)
