"""Row support and cluster recurrence under refitting."""

import numpy as np
import pandas as pd
import pytest
from cases import parametrize_all_families, simulate_separated_clusters
from matplotlib import pyplot
from pages import read_page_data
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score

import urnmix as um
from urnmix.inference.partitions import compute_recurrence


def test_compute_recurrence_matches_a_worked_example():
    labels = np.array([0, 0, 0, 1, 1, 1])
    refit_labels = np.array([[1, 1, 1, 0, 0, 0], [2, 2, 0, 0, 0, 0]])
    result = compute_recurrence(labels, refit_labels, 3, np.ones(6))
    np.testing.assert_allclose(result.support, [1, 1, 0.5, 1, 1, 1])
    np.testing.assert_array_equal(result.runner_up, [-1, -1, 1, -1, -1, -1])
    np.testing.assert_allclose(result.by_cluster, [(1 + 2 / 3) / 2, (1 + 3 / 4) / 2, np.nan])
    assert result.agreement == pytest.approx((1 + adjusted_rand_score(labels, refit_labels[1])) / 2)


@parametrize_all_families
@pytest.mark.parametrize(
    "covariates", [None, np.arange(150) % 7], ids=["no_covariates", "covariates"]
)
def test_separated_clusters_recur_in_refits(family, covariates):
    data = simulate_separated_clusters(family)[0]
    fit = um.fit_em(family(3), data, covariates=covariates, effort="low", seed=1)
    result = um.stability(fit, data, refits=4)
    assert result.rows["support"].mean() > 0.97 and result.clusters["recurrence"].min() > 0.9
    assert result.clusters["solid"].all() and list(result.rows["id"]) == list(fit.ids)


def test_support_is_low_for_an_arbitrary_partition_with_high_memberships(tmp_path):
    """With four equal groups and K=2, memberships are near 1 but all pairings fit equally."""
    data = np.kron(np.eye(4), np.full((25, 20), 2))
    fit = um.name_clusters(um.fit_em(um.MultinomialMixture(2), data, seed=1), ["one", "other"])
    result = um.stability(fit)
    assert result.rows["membership"].min() > 0.999 and result.rows["support"].mean() < 0.85
    assert not result.clusters["solid"].any() and list(result.clusters.index) == ["one", "other"]
    description = um.describe(result, data)
    rows = description.rows.query("cluster == 'one' and kind == 'borderline'")
    assert rows["support"].min() == result.rows.query("cluster == 'one'")["support"].min()
    assert (rows["runner_up"] == "other").all() and "support" in str(description)
    pd.testing.assert_series_equal(
        description.clusters["recurrence"], result.clusters["recurrence"]
    )
    page = read_page_data(um.report(result, data, tmp_path / "report.html"))
    clusters = page["levels"][str(page["chosen"])]["clusters"]
    assert min(cluster["recurrence"] for cluster in clusters) < page["solid"]
    figure = result.plot()
    assert all(axis.has_data() for axis in figure.axes)
    pyplot.close(figure)


def test_refits_are_independent_of_the_original_fit():
    data, truth = simulate_separated_clusters(um.MultinomialMixture, k=4, feature_count=80)
    model = um.MultinomialMixture(4)
    good_fit = um.fit_em(model, data, seed=1)
    poor_fit = um.fit_em(
        model, data, start=np.where(truth.labels == 3, np.arange(150) % 2 * 3, 1), seed=1
    )
    good_stability, poor_stability = (um.stability(fit, refits=3) for fit in (good_fit, poor_fit))
    np.testing.assert_array_equal(good_stability.refits, poor_stability.refits)
    assert good_stability.agreement > 0.95 and poor_stability.agreement < 0.8


def test_stability_accepts_frequency_weights_and_posteriors():
    data = simulate_separated_clusters(um.BernoulliMixture, 40)[0]
    weights = 1 + np.arange(40) % 3
    datasets = um.read(data, weights=weights), np.repeat(data, weights, 0)
    weighted, expanded = (
        um.stability(um.fit_em(um.BernoulliMixture(3), dataset, seed=1), refits=3)
        for dataset in datasets
    )
    pd.testing.assert_frame_equal(weighted.clusters, expanded.clusters)
    idata = um.sample(um.BernoulliMixture(3), datasets[0], draws=200, seed=1)
    assert um.stability(idata, refits=3).agreement > 0.9


def test_stability_raises_for_too_few_sequences_or_different_data():
    data = simulate_separated_clusters(um.MultinomialMixture, 30)[0]
    with pytest.raises(um.DataError, match="fewer than five sequences"):
        um.stability(um.fit_em(um.HMM(2), [list("aaabbb" * 5)]))
    with pytest.raises(um.DataError, match="not the data"):
        um.stability(um.fit_em(um.MultinomialMixture(2), data), data[::-1])


@pytest.mark.long
def test_support_and_stability_match_independent_fits_of_press_releases(real):
    data = um.read(real / "lautenberg/docs.jsonl.gz")
    model = um.MultinomialMixture(8)
    sweep = um.compare_k(model, data, [8], sampler="none", folds=2, bootstrap=6, seed=0)
    labels = sweep.fits[8].labels
    support = sweep.support().rows["support"]
    label_matches = []
    agreements = []
    for seed in range(1, 5):
        subset_indices = np.random.default_rng(seed).permutation(len(data))[: len(data) * 4 // 5]
        refit_labels = (
            um.fit_em(model, data.take(np.sort(subset_indices)), seed=seed)
            .predict(data)
            .table["cluster"]
        )
        refit_labels = np.asarray(refit_labels, int)
        label_mapping = linear_sum_assignment(pd.crosstab(labels, refit_labels), maximize=True)[1]
        label_matches.append(label_mapping[labels] == refit_labels)
        agreements.append(adjusted_rand_score(labels, refit_labels))
    assert support.mean() == pytest.approx(np.mean(label_matches), abs=0.1)
    assert sweep.table.loc[8, "stability"] == pytest.approx(np.mean(agreements), abs=0.1)
