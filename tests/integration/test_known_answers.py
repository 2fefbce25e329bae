"""Tests on small inputs with known answers, where an incorrect result would raise no warning."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from cases import parametrize_all_families, simulate_separated_clusters
from scipy import stats
from scipy.special import betaln, softmax
from warning_filters import ignore_multimodality, ignore_short_chains, ignore_unidentified

import urnmix as um

SHORT_RUN = {"draws": 300, "tune": 150, "chains": 2, "seed": 1}


def sample_weight_intervals(model, data, seed):
    posterior = um.sample(model, data, sampler="gibbs", **SHORT_RUN | {"seed": seed})
    return um.diagnose(posterior).clusters[["5.5%", "94.5%"]].to_numpy()


@ignore_short_chains
def test_overlapping_clusters_are_not_sorted_by_size():
    model = um.BernoulliMixture(2)
    coverage_count = 0
    for seed in range(16):
        truth = model.simulate(
            300, components=[[0.38] * 6, [0.62] * 6], weights=[0.5] * 2, seed=seed
        )
        low, high = sample_weight_intervals(model, truth.data, seed)[0]
        coverage_count += low <= 0.5 <= high
    assert coverage_count >= 12  # sorted draws cover in about 2


def test_nearly_empty_cluster_does_not_displace_occupied_cluster():
    probabilities = [[0.15] * 10, [0.85] * 10]
    truth = um.BernoulliMixture(2).simulate(
        400, components=probabilities, weights=[0.6, 0.4], seed=1
    )
    intervals = sample_weight_intervals(um.BernoulliMixture(4), truth.data, 1)
    proportions = np.bincount(truth.labels) / 400
    assert ((intervals[:2, 0] < proportions) & (proportions < intervals[:2, 1])).all()
    assert (np.diff(intervals[:2]) < 0.2).all() and (intervals[2:, 1] < 0.15).all()


def compute_log_joint(data, labels):
    parts = data[labels], data[~labels]
    items = sum(betaln(1 + part.sum(0), 1 + (~part).sum(0)).sum() for part in parts)
    return items + betaln(1 + labels.sum(), 1 + (~labels).sum())


def simulate_three_groups():
    """Return data whose three modes at K=2 have comparable evidence, and their probabilities."""
    probabilities = np.kron(np.eye(3), np.ones(6)) * 0.8 + 0.1
    groups = np.repeat(np.arange(3), 40)
    for seed in itertools.count():
        data = np.random.default_rng(seed).random((120, 18)) < probabilities[groups]
        log_probabilities = []
        for labels in groups == np.arange(3)[:, None]:  # each mode, with its single-row label flips
            flipped_log_joints = np.array(
                [compute_log_joint(data, labels ^ flip) for flip in np.eye(120, dtype=bool)]
            )
            log_probabilities.append(
                compute_log_joint(data, labels)
                + np.logaddexp(0, flipped_log_joints - compute_log_joint(data, labels)).sum()
            )
        mode_probabilities = softmax(log_probabilities)
        if mode_probabilities.min() > 0.1:
            return data, mode_probabilities


@pytest.mark.parametrize("chains", [1, 4])
@ignore_multimodality
def test_nuts_in_one_mode_of_three_is_not_trusted(chains):
    data = simulate_three_groups()[0]
    for seed in range(3):
        settings = SHORT_RUN | {"chains": chains, "seed": seed}
        diagnostics = um.diagnose(
            um.sample(um.BernoulliMixture(2), data, sampler="nuts", **settings)
        )
        assert not diagnostics.trusted and (diagnostics.missed_modes or not diagnostics.same_mode)


def test_default_sampler_matches_probabilities_of_three_modes():
    data, mode_probabilities = simulate_three_groups()
    posterior = um.sample(um.BernoulliMixture(2, 1.0), data, seed=1)
    labels = posterior["labels"]["labels"].values.reshape(-1, 3, 40).mean(2).round()
    mode_frequencies = [(labels[:, n] != np.median(labels, 1)).mean() for n in range(3)]
    np.testing.assert_allclose(mode_frequencies, mode_probabilities, atol=0.1)


@ignore_multimodality
def test_multimodal_nuts_only_model_is_not_trusted():
    covariates = np.random.default_rng(0).normal(size=120)
    posterior = um.sample(
        um.BernoulliMixture(2), simulate_three_groups()[0], covariates=covariates, **SHORT_RUN
    )
    assert not um.diagnose(posterior).trusted


@pytest.mark.parametrize(
    ("family", "pair"), [(um.BernoulliMixture, "38 & 39"), (um.CategoricalMixture, "38=. & 39=.")]
)
def test_check_detects_duplicated_item_among_all_pairs(family, pair):
    rng = np.random.default_rng(0)
    probabilities = np.column_stack([rng.uniform(0.2, 0.8, (2, 38)), np.full((2, 2), 0.1)])
    data = (
        um.BernoulliMixture(2)
        .simulate(400, components=probabilities, weights=[0.5] * 2, seed=1)
        .data
    )
    data = data.matrix.toarray()
    assert um.check(um.sample(family(2), data, **SHORT_RUN)).passed
    data[:, 39] = data[:, 38]
    checks = um.check(um.sample(family(2), data, **SHORT_RUN))
    assert "pairwise dependence" in checks.failed and checks.pairs.index.str.fullmatch(pair)[0]
    pair_count = 780 * (1 if family is um.BernoulliMixture else 4)
    assert checks.n_pairs == pair_count and f"All {pair_count:,} pairs" in str(checks)


def test_check_reports_number_of_tested_pairs():
    data = um.MultinomialMixture(2).simulate(60, 150, seed=1).data
    assert "4,950 of the 11,175 pairs" in str(um.check(um.MultinomialMixture(2), data, seed=1))


@pytest.mark.parametrize(("items", "estimate"), [(12, "map"), (12, "ml"), (800, "map")])
def test_group_entirely_in_one_cluster_has_binomial_interval(items, estimate):
    labels = np.concatenate([np.zeros(200, int), np.arange(200) % 2])
    data = np.random.default_rng(0).random((400, items)) < np.where(labels, 0.95, 0.05)[:, None]
    groups = {"group": ["all"] * 200 + ["half"] * 200}
    fit = um.fit_em(um.BernoulliMixture(2), data, covariates=groups, estimate=estimate, seed=1)
    proportions = um.covariate_effects(fit).shares({"group": ["all", "half"]})
    assert proportions.eval("low <= share <= high").all()
    assert proportions.loc[(0, "0"), "low"] > stats.beta.ppf(0.055, 200, 1)  # Clopper and Pearson's
    assert proportions.loc[(0, "1"), "high"] < stats.beta.ppf(0.945, 1, 200)
    expected = stats.beta.ppf([0.055, 0.945], 100.5, 100.5)
    np.testing.assert_allclose(proportions.loc[(1, "0"), ["low", "high"]], expected, atol=0.012)


@pytest.mark.parametrize(
    ("levels", "k", "rank"),
    [
        ([2, 2], 2, 3),
        ([2, 2, 2], 2, 7),
        ([2, 2, 2], 3, 7),
        ([2] * 4, 3, 13),  # the count allows 15, but the Jacobian's rank is 13 (Goodman, 1974)
        ([2] * 4, 4, 15),
        ([2] * 5, 4, 23),
        ([6, 6], 2, 19),  # the matrices of rank 2
        ([3, 2, 2, 3], 4, 27),
    ],
)
@ignore_unidentified
def test_identification_matches_known_ranks(levels, k, rank):
    data = um.CategoricalMixture(2, 3.0).simulate(2000, levels, seed=1).data
    fit = um.fit_em(um.CategoricalMixture(k), data, effort="low", seed=1)
    assert fit.identified == (rank == fit.n_parameters)
    assert ("reached this optimum" in str(fit)) == fit.identified
    if not fit.identified:
        assert f"can determine only {rank}." in " ".join(str(fit).split())


@ignore_unidentified
def test_identification_depends_on_observed_data():
    def is_identified(model, data, **settings):
        return um.fit_em(model, data, effort="low", seed=1, **settings).identified

    items = simulate_separated_clusters(um.BernoulliMixture, 200, k=2, feature_count=3)[0]
    model = um.BernoulliMixture(2)
    assert is_identified(model, items) and not is_identified(model, items * [1, 1, 0])
    assert is_identified(model, np.column_stack([items, np.full(200, np.nan)]))
    assert not is_identified(
        model, np.where(np.arange(200)[:, None] % 3 == np.arange(3), np.nan, items)
    )
    # Two tests in two populations (Hui and Walter, 1980).
    assert is_identified(model, items[:, :2], covariates=items[:, 2])
    for tokens in (4, 5):  # K binomials need 2K - 1 trials (Teicher, 1963)
        counts = um.MultinomialMixture(3, 1.0).simulate(200, 2, length=tokens, seed=1).data
        assert is_identified(um.MultinomialMixture(3), counts) == (tokens == 5)
    with pytest.warns(um.ConvergenceWarning, match="do not identify 2 clusters"):
        um.fit_em(model, items[:, :2])


@parametrize_all_families
def test_blank_rows_change_no_criterion(family):
    data = simulate_separated_clusters(family, 60)[0]
    padded = np.vstack([data, np.full((100, 12), np.nan)])
    unpadded_fit, padded_fit = (
        um.fit_em(family(2), rows, estimate="ml", seed=1) for rows in (data, padded)
    )
    np.testing.assert_allclose(padded_fit.criteria, unpadded_fit.criteria, atol=0.01)


def test_blank_rows_do_not_change_carcinoma_bic(carcinoma):
    padded = pd.concat([carcinoma.to_frame(), pd.DataFrame(np.nan, range(118), carcinoma.features)])
    fit = um.fit_em(um.BernoulliMixture(3), padded.reset_index(drop=True), seed=1)
    assert fit.bic == pytest.approx(697.1357, abs=0.001)


@parametrize_all_families
def test_warm_start_preserves_names_with_covariates_or_other_rows(family):
    data, truth = simulate_separated_clusters(family)
    frame = pd.DataFrame(data).add_prefix("q")
    start = um.name_clusters(um.fit_em(family(3), frame, seed=1), ["a", "b", "c"])
    row_names = np.array(start.names)[start.labels]
    age = {"age": np.random.default_rng(0).normal(truth.labels)}
    fit = um.fit_em(family(3), frame, covariates=age, start=start)
    cold_start_fit = um.fit_em(family(3), frame, covariates=age, seed=1)
    assert fit.log_posterior == pytest.approx(cold_start_fit.log_posterior)
    assert (np.array(fit.names)[fit.labels] == row_names).mean() > 0.97
    refit = um.fit_em(family(3), frame, start=fit)
    assert refit.log_posterior == pytest.approx(start.log_posterior)
    # With most of the first cluster dropped and the columns reversed, rows keep their names.
    is_retained = (start.labels > 0) | (np.arange(150) % 4 == 0)
    subset_fit = um.fit_em(family(3), frame.loc[is_retained, ::-1], start=start)
    assert subset_fit.names[-1] == "a"
    assert (np.array(subset_fit.names)[subset_fit.labels] == row_names[is_retained]).mean() > 0.97
    with pytest.raises(um.DataError, match="K=3, not 2"):
        um.fit_em(replace(start.model, k=2), frame, start=start)
