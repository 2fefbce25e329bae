"""Hidden Markov models, against enumeration, PyMC and published results."""

import itertools

import numpy as np
import pandas as pd
import pytest
from cases import compile_pymc_logp, convert_fit_to_point
from pages import read_page_data
from reference.enumeration import compute_max_standardized_error, compute_row_log_probabilities
from scipy.special import gammaln, logsumexp
from warning_filters import ignore_iteration_limit

import urnmix as um
from urnmix.inference.partitions import match_clusters

NAN = np.nan
SYMBOLS = [["a", "b", None, "c"], ["c", "c"], ["b", "a", "a"], ["c", "c"]]
STEPS = {
    "categorical": np.array([[0], [1], [NAN], [2], [2], [0], [1]]),
    "bernoulli": np.array([[0, 1], [1, NAN], [NAN, NAN], [1, 1], [0, 0], [1, 0], [1, 0]]),
    "multinomial": np.array([[3, 0], [1, 1], [0, 0], [0, 4], [2, 1], [0, 1], [5, 1.0]]),
}
FAMILIES = dict(zip(STEPS, [um.CategoricalMixture, um.BernoulliMixture, um.MultinomialMixture]))
TRUE_PARAMETERS = {
    "initial": [0.5, 0.3, 0.2],
    "transitions": [[0.85, 0.1, 0.05], [0.1, 0.8, 0.1], [0.2, 0.05, 0.75]],
    "components": np.kron(np.eye(3), [0.4, 0.42]) + 0.03,
}


@pytest.mark.parametrize("emission", STEPS)
@pytest.mark.parametrize("k", [1, 3, 9])
@ignore_iteration_limit
def test_likelihood_states_and_viterbi_match_enumeration(emission, k):
    sequences = np.split(STEPS[emission], [4])
    fit = um.fit_em(
        um.HMM(k, 0.5, emission=emission), sequences, search="random", max_iterations=1, seed=1
    )
    log_emissions_by_sequence = np.split(
        compute_row_log_probabilities(FAMILIES[emission], STEPS[emission], fit.components), [4]
    )
    for row, log_emissions in enumerate(log_emissions_by_sequence):
        paths = np.array(list(itertools.product(range(k), repeat=len(log_emissions))))
        joint = np.log(fit.initial[paths[:, 0]]) + log_emissions[
            np.arange(len(log_emissions)), paths
        ].sum(1)
        joint += np.log(fit.transitions[paths[:, :-1], paths[:, 1:]]).sum(1)
        smoothed = np.tensordot(
            np.exp(joint - logsumexp(joint)), paths[..., None] == np.arange(k), 1
        )
        assert fit.score_samples(sequences)[row] == pytest.approx(logsumexp(joint))
        np.testing.assert_allclose(fit.smoothed[row], smoothed, atol=1e-10)
        np.testing.assert_array_equal(fit.predict(sequences)[row], paths[joint.argmax()])
    assert fit.log_likelihood == pytest.approx(fit.score_samples(sequences).sum())
    state_marginals = [
        fit.initial @ np.linalg.matrix_power(fit.transitions, step) for step in range(4)
    ]
    np.testing.assert_allclose(fit.weights, np.mean(state_marginals, 0))


@ignore_iteration_limit
def test_batched_scores_of_unequal_length_sequences_match_individual_scores():
    rng = np.random.default_rng(0)
    sequences = [
        rng.integers(3, size=(length, 1)) for length in (9, 1, 4, 30, 2, 2, 17, 1, 5, 12, 3)
    ]
    fit = um.fit_em(um.HMM(3, 0.5), sequences, search="random", max_iterations=3, seed=1)
    bound_model = fit.model_frame.bound_model
    individual_scores = [fit.score_samples([sequence])[0] for sequence in sequences]
    np.testing.assert_allclose(fit.score_samples(sequences), individual_scores)
    direction = rng.normal(size=fit.parameters.shape)
    low, high = (
        bound_model.compute_log_density(
            bound_model.normalize_parameters(fit.parameters + step * direction)
        )[0]
        for step in (-1e-5, 1e-5)
    )
    directional_derivative = (bound_model.compute_log_density(fit.parameters)[1] * direction).sum()
    assert directional_derivative == pytest.approx((high - low) / 2e-5, rel=1e-5)


def test_log_posterior_matches_pymc_logp_in_both_forms():
    model = um.HMM(2, 0.7, 1.5)
    data = SYMBOLS[:2]
    fit = um.fit_em(model, data, seed=1)
    marginalized_model = model.to_pymc(data)
    point = convert_fit_to_point(marginalized_model, fit)
    joint_logp = compile_pymc_logp(model.to_pymc(data, marginalize=False))
    assert (np.diff(fit.trace) > -1e-9).all()
    assert np.abs(fit.model_frame.bound_model.compute_log_density(fit.parameters)[1]).max() < 1e-4
    assert fit.log_posterior == pytest.approx(compile_pymc_logp(marginalized_model)(point))
    terms = [
        joint_logp(point | {"labels": np.array(z)}) for z in itertools.product([0, 1], repeat=6)
    ]
    assert fit.log_posterior == pytest.approx(logsumexp(terms))


def compute_exact_posterior(sequences, emission_prior, transition_prior):
    """Return log p(data) and posterior means for two states, by enumerating the state paths.

    The means are of the transition matrix's trace and of the first symbol's probabilities.
    """
    symbols = [symbol for sequence in sequences for symbol in sequence]
    is_first_step = [n == 0 for sequence in sequences for n in range(len(sequence))]
    log_joints = []
    means = []
    for states in itertools.product([0, 1], repeat=len(symbols)):
        transitions = np.full((3, 2), transition_prior)
        emissions = np.full((2, 3), emission_prior)
        for step, state in enumerate(states):
            transitions[0 if is_first_step[step] else states[step - 1] + 1, state] += 1
            if symbols[step]:
                emissions[state, "abc".index(symbols[step])] += 1
        log_joints.append(
            sum(
                (gammaln(table) - gammaln(prior)).sum()
                - (gammaln(table.sum(1)) - gammaln(prior * table.shape[1])).sum()
                for table, prior in [(transitions, transition_prior), (emissions, emission_prior)]
            )
        )
        transitions, emissions = (
            table / table.sum(1, keepdims=True) for table in (transitions, emissions)
        )
        means.append([np.trace(transitions[1:]), *(transitions[0] @ emissions)])
    return logsumexp(log_joints), np.average(means, 0, np.exp(log_joints))


@pytest.mark.parametrize("sampler", ["gibbs", "nuts"])
def test_posterior_and_loo_match_enumeration(sampler):
    data = [*SYMBOLS, ["a"]]
    log_evidence, exact = compute_exact_posterior(data, 0.8, 1.0)

    def compute_error(model):
        posterior = um.sample(model, data, sampler=sampler, draws=1500, chains=2, seed=1)
        draws = posterior.posterior
        transition_trace = np.trace(draws["transitions"].values, axis1=2, axis2=3)[..., None]
        first_symbol_probabilities = (draws["initial"] * draws["components"]).sum("cluster").values
        return compute_max_standardized_error(
            np.concatenate([transition_trace, first_symbol_probabilities], 2), exact
        ), posterior

    error, posterior = compute_error(um.HMM(2, 0.8, 1.0))
    assert error < 4.5 < compute_error(um.HMM(2, 3.0, 1.0))[0]
    expected = [
        log_evidence - compute_exact_posterior(data[:n] + data[n + 1 :], 0.8, 1.0)[0]
        for n in range(5)
    ]
    np.testing.assert_allclose(um.loo(posterior).elpd_i, expected, atol=0.25)


@pytest.mark.parametrize("emission", STEPS)
def test_recovers_simulated_parameters(emission):
    truth = um.HMM(3, emission=emission).simulate(
        300, length=30 + np.arange(300) % 20, tokens=3, seed=1, **TRUE_PARAMETERS
    )
    fit = um.fit_em(um.HMM(3, emission=emission), truth.data, effort="low", seed=1)
    order = match_clusters(truth.components @ fit.components.T)
    np.testing.assert_allclose(fit.components[order], truth.components, atol=0.04)
    np.testing.assert_allclose(fit.transitions[np.ix_(order, order)], truth.transitions, atol=0.04)


@pytest.mark.long
@pytest.mark.parametrize(("rows", "length", "method"), [(80, 20, "LOO"), (1, 2000, "forecasting")])
def test_compare_k_selects_simulated_k(rows, length, method, tmp_path):
    data = um.HMM(3).simulate(rows, length=length, seed=1, **TRUE_PARAMETERS).data
    sweep = um.compare_k(
        um.HMM(1), data, [2, 3, 4], draws=400, tune=100, chains=2, effort="low", seed=1
    )
    assert sweep.best_k == sweep.table["bic"].idxmin() == 3 and sweep.method == method
    assert len(sweep.pointwise) == (rows if rows > 1 else 500)
    um.save(sweep, tmp_path / "sweep.nc")
    loaded = um.load(tmp_path / "sweep.nc")
    np.testing.assert_array_equal(loaded.fits[3].predict(data)[0], sweep.fits[3].paths[0])
    assert len(um.describe(loaded, data).top(0)) >= 2
    page = read_page_data(um.report(loaded, data, tmp_path / "report.html"))
    assert len(page["levels"]["3"]["clusters"]) == 3


def test_wide_long_and_list_formats_give_same_fit(tmp_path):
    wide = pd.DataFrame(
        [dict(enumerate(sequence)) for sequence in SYMBOLS], index=list("wxyz")
    ).add_prefix("t")
    long = wide.rename(columns=lambda name: 2000 + int(name[1])).melt(ignore_index=False).dropna()
    long.sort_values("variable", ascending=False, kind="stable").sort_index(kind="stable").to_csv(
        tmp_path / "l.csv", index_label="who"
    )
    inputs = [SYMBOLS, wide, um.read(tmp_path / "l.csv", sequence="who", time="variable")]
    fits = [um.fit_em(um.HMM(2), data, seed=1) for data in inputs]
    for fit in fits[1:]:
        assert fit.log_posterior == pytest.approx(fits[0].log_posterior)
        assert list(fit.ids) == list("wxyz") and list(map(len, fit.paths)) == [4, 2, 3, 2]
    weighted = um.fit_em(um.HMM(2), SYMBOLS[:3], weights=[1, 2, 1], seed=1)
    assert (weighted.log_likelihood, weighted.bic) == pytest.approx(
        (fits[0].log_likelihood, fits[0].bic)
    )


@pytest.mark.parametrize("estimate", ["map", "ml"])
def test_degenerate_sequences_give_finite_fit(estimate):
    fit = um.fit_em(um.HMM(4), [["a"] * 9, [], [None], ["b"]], estimate=estimate, seed=1)
    assert np.isfinite([*fit.transitions.ravel(), *fit.responsibilities.ravel(), fit.bic]).all()
    assert np.isfinite(fit.score_samples([["a", "b", "a"]])).all()
    assert um.fit_em(um.HMM(2), [7] * 50, estimate=estimate).log_likelihood == pytest.approx(0)
    with pytest.raises(um.DataError, match="'z', which the model has not seen"):
        fit.predict([["a", "z"]])
    with pytest.raises(um.DataError, match="list of symbols"):
        fit.predict(["aab", "ba"])


def test_biofam_matches_published_log_likelihood(real):
    data = um.read(real / "biofam/sequences.csv")
    directory = real / "biofam"
    fit = um.fit_em(um.HMM(5), data, estimate="ml", seed=1)
    names = {"initial": "initial", "transitions": "transition", "components": "emission"}
    published = {
        parameter: pd.read_csv(directory / f"reference_{name}.csv").to_numpy().squeeze()
        for parameter, name in names.items()
    }
    model = fit.model_frame.bound_model
    assert model.e_step(model.pack_parameters(published)).log_likelihood == pytest.approx(
        -16781.99, abs=0.01
    )
    assert fit.log_likelihood >= -16781.99


def test_skipped_month_is_missing_step():
    frame = pd.DataFrame(
        {"who": 1, "when": [f"2024-0{n}-01" for n in (1, 2, 3, 5)], "state": list("abab")}
    )
    assert len(um.fit_em(um.HMM(1), um.read(frame, sequence="who", time="when")).paths[0]) == 5


def test_steps_can_be_documents():
    frame = pd.DataFrame(
        {"speech": np.repeat([1, 2], 12), "text": np.repeat(["tax debt", "river park"] * 2, 6)}
    )
    data = um.read(frame, sequence="speech")
    fit = um.fit_em(um.HMM(2, emission="multinomial"), data, seed=1)
    assert [np.abs(np.diff(path)).sum() for path in fit.predict(frame)] == [1, 1]
    assert set(um.describe(fit, data).top(0)) in ({"tax", "debt"}, {"river", "park"})


def test_checks_pass_for_true_model_and_fail_for_one_state():
    parameters = {
        "transitions": [[0.9, 0.1], [0.1, 0.9]],
        "components": [[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]],
    }
    data = um.HMM(2).simulate(60, length=20, seed=1, **parameters).data
    sampler_options = {"draws": 200, "tune": 100, "chains": 2, "seed": 1}
    assert um.check(um.sample(um.HMM(2), data, **sampler_options)).passed
    assert "persistence" in um.check(um.sample(um.HMM(1), data, **sampler_options)).failed
