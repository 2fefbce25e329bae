"""Tests of degenerate, extreme and invalid inputs."""

import tracemalloc

import arviz as az
import numpy as np
import pandas as pd
import pytest
from cases import (
    FAMILIES,
    TINY_DATA,
    parametrize_all_families,
    parametrize_conjugate_families,
    simulate_separated_clusters,
)
from reference.enumeration import compute_max_standardized_error
from scipy import sparse
from warning_filters import (
    ignore_multimodality,
    ignore_pareto_k,
    ignore_short_chains,
    ignore_unidentified,
)

import urnmix as um

SHORT_RUN = {"draws": 100, "tune": 100, "chains": 2, "seed": 1}
parametrize_item_families = pytest.mark.parametrize(
    "family", [um.BernoulliMixture, um.CategoricalMixture]
)
parametrize_count_families = pytest.mark.parametrize(
    "family", [um.MultinomialMixture, um.DirichletMultinomialMixture, um.KMeans]
)


def simulate_frame(family, row_count=80):
    return pd.DataFrame(simulate_separated_clusters(family, row_count)[0]).add_prefix("q")


@parametrize_item_families
@pytest.mark.parametrize(
    ("no", "yes"),
    [([1], [2]), ([False], [True]), (["no", "No "], ["yes", "YES"]), (["N", "n"], ["Y", "y"])],
)
def test_binary_codings_give_equal_fits(family, no, yes):
    zero_one_frame = simulate_frame(um.BernoulliMixture).assign(never=0, always=1)
    recoded_frame = zero_one_frame.apply(
        lambda column: [(yes if value else no)[row % len(no)] for row, value in enumerate(column)]
    )
    fit = um.fit_em(family(3), recoded_frame, seed=1)
    expected = um.fit_em(family(3), zero_one_frame, seed=1)
    np.testing.assert_allclose(fit.components, expected.components)
    assert fit.levels["q0"][1].lower() == str(yes[0]).lower().replace("true", "1")
    if family is um.BernoulliMixture and yes[0] is not True:
        assert "counts as 1" in str(fit)


def test_bernoulli_raises_for_third_level():
    frame = simulate_frame(um.BernoulliMixture)
    frame.loc[5, "q3"] = 9
    with pytest.raises(um.DataError, match=r"'q3'.*'0', '1', '9'.*row 6.*CategoricalMixture"):
        um.fit_em(um.BernoulliMixture(2), frame)


@parametrize_count_families
@pytest.mark.parametrize("value", [0.25, -1, np.inf, 1e12, np.nan])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, sparse.coo_array, pd.DataFrame])
def test_count_models_raise_for_non_count_value(family, value, convert):
    data = TINY_DATA[um.MultinomialMixture].copy()
    assert um.fit_em(family(1), convert(data)).converged
    data[2, 1] = value
    with pytest.raises(um.DataError, match=r"Column '1', row 3.*count"):
        um.fit_em(family(2), convert(data))


@parametrize_all_families
@ignore_pareto_k
@ignore_short_chains
def test_blank_and_partial_rows_are_retained(family):
    frame = simulate_frame(family, 40).set_axis([f"r{n}" for n in range(40)])
    if family.kind != "counts":
        frame = frame.mask(np.arange(40)[:, None] % 12 == np.arange(12))  # no complete row
    frame.iloc[7] = np.nan
    fit = um.fit_em(family(3), frame, seed=1)
    posterior = um.sample(family(3), frame, **SHORT_RUN)
    assert list(fit.ids) == list(posterior.memberships["row"].values) == list(frame.index)
    np.testing.assert_allclose(fit.responsibilities[7], fit.weights)
    scores = um.loo(posterior, refit=False).elpd_i
    assert np.isfinite(scores).all() and abs(scores.sel(row="r7")) < 1e-9


@pytest.mark.long
@pytest.mark.parametrize("family", [um.MultinomialMixture, um.BernoulliMixture])
@ignore_short_chains
def test_very_long_rows_do_not_underflow(family):
    width = 5000 if family is um.BernoulliMixture else 3000
    data = family(2, 1.0).simulate(30, width, length=100_000, weights=[0.5, 0.5], seed=1).data
    sweep = um.compare_k(family(1), data, [1, 2], bootstrap=2, effort="low", **SHORT_RUN)
    assert sweep.pointwise.to_numpy().max() < -745 and sweep.table.loc[2, "weight"] > 0.99
    np.testing.assert_allclose(sweep.fits[2].responsibilities.sum(1), 1)


@parametrize_all_families
@pytest.mark.parametrize("estimate", ["map", "ml"])
def test_unseen_value_has_finite_score_or_raises_for_categorical(family, estimate):
    frame = simulate_frame(family).assign(q0=0)
    fit = um.fit_em(family(2), frame, estimate=estimate, seed=1)
    new_rows = frame[:3].assign(q0=1)
    if family is um.CategoricalMixture:
        with pytest.raises(
            um.DataError, match="'q0', row 1, holds '1', which the model has not seen"
        ):
            fit.predict(new_rows)
    else:
        assert np.isfinite(fit.score_samples(new_rows)).all()


@pytest.mark.parametrize("family", [um.MultinomialMixture, um.BernoulliMixture, um.KMeans])
@ignore_unidentified
def test_unknown_words_are_counted(family):
    fit = um.fit_em(family(2), ["red apple", "red cherry", "blue sea", "blue sky"], seed=1)
    with pytest.warns(um.DataWarning, match="3 counts of 2 unknown"):
        scores = fit.score_samples(["red zebra zebra", "quokka", ""])
    np.testing.assert_allclose(scores, fit.score_samples(["red", "", ""]))
    with pytest.raises(um.DataError, match="single string"):
        fit.predict("red apple")
    with pytest.raises(um.DataError, match="single string"):
        um.fit_em(family(2), "red apple")


@pytest.mark.parametrize("family", [*FAMILIES, um.KMeans])
def test_prediction_ignores_column_order_and_batch(family):
    frame = simulate_frame(um.MultinomialMixture if family is um.KMeans else family)
    if family.kind == "binary":
        frame += 1  # in a 1/2 table, a single row does not determine the coding
    fit = um.fit_em(family(3), frame, seed=1)
    for rows in (slice(4, 5), slice(20)):
        np.testing.assert_allclose(
            fit.predict_proba(frame.iloc[rows, ::-1]), fit.responsibilities[rows]
        )
        np.testing.assert_allclose(
            fit.predict_proba(frame.to_numpy()[rows]), fit.responsibilities[rows]
        )


@parametrize_all_families
@pytest.mark.parametrize("estimate", ["map", "ml"])
@ignore_unidentified
def test_fit_is_finite_with_more_clusters_than_unique_rows(family, estimate):
    data = np.array([[1, 0, 1], [0, 1, 1]] * 10) * (5 if family.kind == "counts" else 1)
    fit = um.fit_em(family(5), data, estimate=estimate, seed=1)
    assert np.isfinite([*fit.components.ravel(), *fit.weights, fit.bic]).all()
    assert fit.effective_k <= 2 and "effective K" in str(fit)


@parametrize_all_families
@pytest.mark.parametrize("data", [np.zeros((4, 3)), np.ones((1, 1))], ids=["zeros", "one cell"])
@ignore_short_chains
def test_criteria_are_finite_for_constant_data(family, data):
    sweep = um.compare_k(
        family(1), data, [1, 2], bootstrap=2, **SHORT_RUN | {"tune": 30, "draws": 30}
    )
    assert np.isfinite(sweep.table[["elpd", "bic"]]).all(axis=None)


@parametrize_all_families
@ignore_multimodality
@ignore_short_chains
@ignore_unidentified
def test_results_are_finite_for_tiny_concentration(family):
    model = family(3, 0.001, 0.001)
    truth = model.simulate(40, [3] * 6 if family.kind == "levels" else 6, seed=1)
    assert np.isfinite(np.log(truth.components)).all()
    assert np.isfinite(um.fit_em(model, truth.data, seed=1).trace).all()
    samplers = ["nuts"] if family is um.DirichletMultinomialMixture else ["nuts", "gibbs"]
    for sampler in samplers:
        posterior = um.sample(
            model, truth.data, sampler=sampler, draws=20, tune=20, chains=1, seed=1
        )
        assert all(
            np.isfinite(np.log(draws)).all() for draws in posterior.posterior.data_vars.values()
        )


@parametrize_all_families
@ignore_short_chains
def test_frequency_weights_equal_expanded_rows(family):
    data = TINY_DATA[family]
    weights = np.array([5, 1, 3, 2, 4, 7])
    weighted = um.read(data, weights=weights)
    expanded = np.repeat(data, weights, 0)
    actual, expected = (um.fit_em(family(2), dataset, seed=1) for dataset in (weighted, expanded))
    assert (actual.log_likelihood, actual.bic) == pytest.approx(
        (expected.log_likelihood, expected.bic)
    )
    actual, expected = (
        um.sample(family(2), dataset, **SHORT_RUN) for dataset in (weighted, expanded)
    )
    np.testing.assert_allclose(actual.posterior["components"], expected.posterior["components"])
    np.testing.assert_allclose(um.loo(actual).elpd_i, um.loo(expected).elpd_i, atol=0.1)
    assert actual.log_likelihood.sizes["row"] == 22


@parametrize_conjugate_families
@ignore_short_chains
def test_zero_weight_row_is_predicted_but_not_fitted(family):
    data = simulate_separated_clusters(family, 60)[0]
    weighted = um.read(data, weights=(np.arange(60) > 0).astype(int))
    fit = um.fit_em(family(3, 1.0), weighted, seed=1)
    subset_fit = um.fit_em(family(3, 1.0), data[1:], seed=1)
    np.testing.assert_allclose(
        fit.responsibilities[:1], subset_fit.predict_proba(data[:1]), atol=1e-5
    )
    for sampler in ("nuts", "gibbs"):
        assert (
            um.loo(um.sample(family(3), weighted, sampler=sampler, **SHORT_RUN)).n_data_points == 59
        )


def test_categorical_free_parameter_count():
    data = um.CategoricalMixture(3).simulate(400, [2, 3, 5], seed=1).data
    assert um.fit_em(um.CategoricalMixture(3), data, seed=1, effort="low").n_parameters == 23


@pytest.mark.long
@pytest.mark.parametrize(("rows", "width", "sampler"), [(200, 8, "nuts"), (25_000, 150, "gibbs")])
@ignore_short_chains
def test_seeded_results_are_equal_for_one_and_two_workers(rows, width, sampler):
    model = um.MultinomialMixture(3)
    data = um.MultinomialMixture(3, 1.0).simulate(rows, width, seed=1).data
    fits = [um.fit_em(model, data, seed=1, jobs=jobs) for jobs in (1, 2)]
    np.testing.assert_array_equal(fits[0].components, fits[1].components)
    settings = {
        "sampler": sampler,
        "draws": 20,
        "tune": 20,
        "chains": 2,
        "seed": 1,
        "effort": "low",
    }
    posteriors = [um.sample(model, data, jobs=jobs, **settings) for jobs in (1, 2)]
    assert posteriors[0].posterior.equals(posteriors[1].posterior)


def test_unconverged_sweep_warns_and_reports_low_confidence():
    data = simulate_separated_clusters(um.BernoulliMixture)[0]
    with pytest.warns(um.ConvergenceWarning, match="Cannot be trusted"):
        sweep = um.compare_k(
            um.BernoulliMixture(1), data, [1, 2, 3], draws=10, tune=2, chains=2, seed=1
        )
    assert not sweep.table.loc[2:, "trusted"].any()
    assert sweep.best_k == 3 and "low confidence" in sweep.advice()[0]


@pytest.mark.parametrize("sampler", ["nuts", "gibbs"])
def test_equal_clusters_are_relabelled(sampler):
    probabilities = np.kron(np.eye(3), np.ones(4)) * 0.8 + 0.1
    data = np.vstack([np.random.default_rng(0).random((60, 12)) < row for row in probabilities])
    posterior = um.sample(um.BernoulliMixture(3), data, sampler=sampler, seed=1)
    assert float(az.rhat(posterior)["components"].max()) < 1.01


FOUR_GROUPS = np.kron(np.eye(4), np.full((25, 3), 5))


def test_gibbs_visits_three_pairings_of_four_groups_equally():
    posterior = um.sample(
        um.MultinomialMixture(2, 1.0), FOUR_GROUPS, sampler="gibbs", chains=8, seed=1
    )
    labels = posterior["labels"]["labels"].values
    is_paired = labels[..., [25, 50, 75]] == labels[..., :1]
    assert compute_max_standardized_error(is_paired.astype(float), np.full(3, 1 / 3)) < 4.5
    assert is_paired.any(1).all() and (is_paired.sum(2) == 1).all()  # each chain visits all three


@ignore_multimodality
def test_diagnose_reports_nuts_chains_in_different_pairings():
    posterior = um.sample(
        um.MultinomialMixture(2, 1.0), FOUR_GROUPS, sampler="nuts", chains=8, seed=1
    )
    diagnostics = um.diagnose(posterior)
    assert not diagnostics.same_mode and "chains disagree" in str(diagnostics)


@pytest.mark.long
@pytest.mark.parametrize("family", [um.MultinomialMixture, um.BernoulliMixture])
@ignore_short_chains
def test_sparse_data_is_never_made_dense(family):
    counts = um.MultinomialMixture(2).simulate(20_000, 50_000, length=50, seed=1).data.matrix
    data = counts if family.kind == "counts" else (counts > 0)
    tracemalloc.start()
    model = family(2, 0.1)
    fit = um.fit_em(model, data, effort="low", seed=1)
    posterior = um.sample(model, data, draws=10, tune=2, chains=2, effort="low", seed=1)
    assert len(fit.predict(data)) == len(um.loo(posterior, refit=False).elpd_i) == 20_000
    um.compare_em_mcmc(fit, posterior, folds=0)
    um.describe(fit, data)
    model.to_pymc(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5e8  # there are 1e6 entries; a dense table of bytes would be 1e9


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("id", np.random.default_rng(0).permutation(80) * 7),
        ("n", np.arange(80) + 1),
        ("who", [f"p{n}" for n in range(80)]),
        ("party", ["left", "right"] * 40),
        ("label", [0, 1] * 40),
    ],
)
@parametrize_all_families
def test_id_and_label_columns_are_excluded_with_warning(family, name, values):
    frame = simulate_frame(family)
    with pytest.warns(um.DataWarning, match=f"Set aside column '{name}'"):
        fit = um.fit_em(family(1), frame.assign(**{name: values}))
    assert fit.log_likelihood == um.fit_em(family(1), frame).log_likelihood
