"""Cluster descriptions, plots, and the export and scoring of rating tasks."""

import numpy as np
import pandas as pd
import pytest
from cases import parametrize_all_families, simulate_separated_clusters
from matplotlib import pyplot
from scipy import stats

import urnmix as um
from urnmix.cli.demo import simulate_demo_corpus

FAST_OPTIONS = {"draws": 100, "tune": 100, "chains": 2, "seed": 1}


@pytest.fixture(scope="module")
def corpus():
    texts = simulate_demo_corpus(200)
    return um.read(pd.DataFrame({"body": texts, "taxed": ["tax " in text for text in texts]}))


@pytest.fixture(scope="module")
def fit(corpus):
    return um.fit_em(um.MultinomialMixture(4), corpus, seed=1)


def test_describe_reports_top_words_example_rows_and_coherence(corpus, fit):
    description = um.describe(um.name_clusters(fit, {0: "Money"}), corpus)
    assert {"budget", "tax"} <= set(description.top("Money")) & set(description.top(0, "frex"))
    assert "today" in description.top(0, "probable") and "today" not in description.top(0)
    cluster_rows = description.rows[description.rows["cluster"] == "Money"].set_index("kind")
    assert (fit.labels[cluster_rows["row"]] == 0).all()
    assert cluster_rows["text"].iloc[0] == corpus.texts[cluster_rows["row"].iloc[0]]
    assert (
        cluster_rows.loc["borderline", "membership"].min()
        == fit.responsibilities[fit.labels == 0, 0].min()
    )
    assert description.rows.equals(um.describe(um.name_clusters(fit, {0: "Money"}), corpus).rows)
    top_indices = np.argsort(-fit.components[0])[:10]
    has_word = corpus.matrix.toarray()[:, top_indices] > 0
    joint = (has_word[:, :, None] & has_word[:, None]).mean(0)
    first_indices, second_indices = np.triu_indices(10, 1)
    npmi = np.log(joint / np.outer(np.diag(joint), np.diag(joint))) / -np.log(joint)
    assert description.clusters["coherence"].iloc[0] == pytest.approx(
        npmi[first_indices, second_indices].mean()
    )
    exclusivity = (fit.components[0] / fit.components.sum(0))[top_indices].mean()
    assert description.clusters["exclusivity"].iloc[0] == pytest.approx(exclusivity)


def test_crosstab_intervals_include_membership_uncertainty():
    data = np.vstack(
        [simulate_separated_clusters(um.BernoulliMixture, 100, k=2)[0], np.full((50, 12), np.nan)]
    )
    fit = um.fit_em(um.BernoulliMixture(2), data, seed=1)
    table = um.describe(fit).crosstab(["asked"] * 100 + ["blank"] * 50)
    asked, blank = (table.loc[(name, "0")] for name in ("asked", "blank"))
    assert asked["rows"] == pytest.approx(fit.responsibilities[:100, 0].sum(), abs=0.1)
    interval = stats.binomtest(round(asked["rows"]), 100).proportion_ci(0.89, "wilson")
    np.testing.assert_allclose(asked[["low", "high"]], interval, atol=0.005)
    assert blank["low"] < 0.05 and blank["high"] > 0.95  # all-missing rows are uninformative


@parametrize_all_families
def test_intervals_are_ordered_and_every_plot_has_data(family):
    data = simulate_separated_clusters(family, 90)[0]
    sweep = um.compare_k(family(1), data, [1, 3], bootstrap=2, **FAST_OPTIONS)
    sweep = um.name_clusters(sweep, ["$a^$", "b" * 80, "c"])
    fit, idata = sweep.fits[3], sweep.posteriors[3]
    description = um.describe(idata, data)
    comparison = um.compare_em_mcmc(fit, idata, folds=0)
    assert description.features.eval(
        "low <= probability <= high and log_odds_low < log_odds_high"
    ).all()
    assert fit.names == tuple(idata.posterior["cluster"].values)
    plot_methods = [description.plot, um.check(idata).plot]
    if family is um.BernoulliMixture:
        plot_methods += [
            fit.plot,
            fit.plot_runs,
            sweep.plot,
            sweep.plot_splits,
            sweep.k_posterior.plot,
        ]
        plot_methods += [comparison.plot, comparison.plot_coclustering, um.diagnose(idata).plot]
        plot_methods += [um.check_prior(fit, [3]).plot, um.compare_partitions(fit, idata).plot]
        plot_methods += [
            um.covariate_effects(um.fit_em(fit.model, data, covariates=np.arange(90))).plot
        ]
    for plot_method in plot_methods:
        figure = plot_method()
        figure.canvas.draw()
        assert all(axis.has_data() for axis in figure.axes)
        pyplot.close(figure)


def test_blind_tasks_are_scored_against_their_key(corpus, fit, tmp_path):
    key = um.export_tasks(fit, corpus, tmp_path / "sheets", seed=1)
    truth = pd.read_csv(key, index_col="task")["truth"]
    words, pairs = (
        pd.read_csv(tmp_path / "sheets" / f"{name}.csv")
        for name in ("word_intrusion", "document_pairs")
    )
    assert key.parent == tmp_path and not {"cluster", "truth"} & {*words, *pairs}
    correct_answers = truth[words["task"]].to_list()
    # A rater may answer with the word or with its letter, in either case.
    responses = [
        words.loc[index, letter].upper() if index % 2 else letter.lower()
        for index, letter in enumerate(correct_answers)
    ]
    # Four wrong answers and one blank.
    responses[:5] = ["B" if letter == "A" else "A" for letter in correct_answers[:4]] + [None]
    words.assign(**{words.columns[-1]: responses}).to_csv(tmp_path / "w.csv", sep=";", index=False)
    is_within_cluster = truth[pairs["task"]].to_numpy() == "within"
    ratings = (
        np.where(is_within_cluster, 3, 1 + np.arange(40) % 2)
        - (np.arange(40) % 7 == 0) * is_within_cluster
    )
    pairs.assign(**{pairs.columns[-1]: ratings}).to_excel(tmp_path / "p.xlsx", index=False)
    scores = um.score_tasks([tmp_path / "w.csv", tmp_path / "p.xlsx"], key)
    expected = [19, 15 / 19, *stats.beta.ppf([0.055, 0.945], 15.5, 4.5)]
    np.testing.assert_allclose(scores.intrusion.loc["(all)"], expected)
    welch_interval = stats.ttest_ind(
        ratings[is_within_cluster], ratings[~is_within_cluster], equal_var=False
    ).confidence_interval(0.89)
    np.testing.assert_allclose(scores.pairs.loc["difference", ["low", "high"]], welch_interval)
    repeated = um.score_tasks([tmp_path / "w.csv", tmp_path / "p.xlsx"] * 3, key)
    for name in ("intrusion", "pairs"):  # raters who always agree add no information
        np.testing.assert_allclose(
            *(getattr(result, name)[["low", "high"]] for result in (repeated, scores))
        )
    with pytest.raises(um.DataError, match="not in this key"):
        um.score_tasks(tmp_path / "w.csv", um.export_tasks(fit, corpus, tmp_path / "other", seed=2))
