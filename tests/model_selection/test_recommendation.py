"""`compare_k` returns one recommended K and reports how well the data determine it."""

import numpy as np
import pandas as pd
import pytest
from cases import parametrize_all_families, simulate_separated_clusters
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from pages import read_page_data
from warning_filters import ignore_short_chains

import urnmix as um
from urnmix.model_selection.selection_rule import find_predictive_k, is_settled, recommend_text_k

FAST_OPTIONS = {"draws": 300, "tune": 150, "chains": 2, "seed": 1}


def build_pointwise_scores(totals, noise_sd=0.0, row_count=2000):
    """Return pointwise scores, one column per K, whose column sums are `totals`."""
    deviations = np.random.default_rng(0).normal(0, noise_sd, (row_count, len(totals)))
    return pd.DataFrame(
        deviations - deviations.mean(0) + np.array(list(totals.values())) / row_count,
        columns=list(totals),
    )


def test_a_gain_must_exceed_both_its_standard_error_and_a_fixed_margin():
    assert find_predictive_k(build_pointwise_scores({1: 0, 2: 50, 3: 53.9, 5: 69.9})) == 2
    assert find_predictive_k(build_pointwise_scores({1: 0, 2: 50, 3: 53.9, 5: 70.1})) == 5
    assert (
        find_predictive_k(build_pointwise_scores({1: 0, 2: 50, 3: 70}, noise_sd=0.25)) == 2
    )  # SE is about 16


@given(
    st.dictionaries(st.integers(1, 60), st.floats(-500, 500), min_size=1, max_size=8),
    st.floats(0, 1) | st.just(np.nan),
    st.integers(1, 60),
)
def test_the_recommendation_is_always_an_evaluated_k(totals, recurrence, max_identified_k):
    pointwise = build_pointwise_scores(dict(sorted(totals.items())), 0.01, 200)
    ks = pointwise.columns
    table = pd.DataFrame({"identified": ks <= max_identified_k, "recurrence": recurrence}, ks)
    settled = is_settled(pointwise, table["recurrence"], True)
    recommendation = recommend_text_k(pointwise, table, settled, lambda: np.full(200, -3.0))[0]
    assert recommendation.k in ks and (
        recommendation.k <= max_identified_k or ks[0] > max_identified_k
    )
    assert recommendation.coarser is None or (
        recommendation.coarser in ks and recommendation.coarser < recommendation.k
    )
    assert recommendation.finer is None or (
        recommendation.finer in ks and recommendation.finer > recommendation.k
    )


@pytest.mark.long
@parametrize_all_families
def test_automatic_range_selects_and_samples_the_true_k(family):
    sweep = um.compare_k(family(1), simulate_separated_clusters(family)[0], seed=1)
    assert sweep.recommendation[:2] == (3, "settled") and sweep.confidence == "high"
    assert list(sweep.posteriors) == [1, 2, 3, 4, 5] and sweep.method == "LOO"
    assert sweep.table["concentration"].nunique() == 1
    assert len(sweep.advice()) == 3 and "All 3 are solid" in sweep.advice()[1]
    assert not any(word in " ".join(sweep.advice()) for word in ("LOO", "elpd", "BIC", "text"))


@pytest.mark.long
@ignore_short_chains
def test_automatic_range_finds_a_k_between_grid_points():
    truth = um.MultinomialMixture(23, 0.2).simulate(900, 200, weights=[1 / 23] * 23, seed=1)
    sweep = um.compare_k(um.MultinomialMixture(1), truth.data, **FAST_OPTIONS)
    assert sweep.recommendation[:2] == (23, "settled") and min(sweep.fits) == 22
    assert sweep.fits[23].concentration == pytest.approx(0.2, rel=0.1)


@pytest.mark.parametrize("ks", [None, range(1, 5)])
@pytest.mark.parametrize(
    ("family", "features"),
    [(um.BernoulliMixture, 10), (um.CategoricalMixture, [4] * 8), (um.MultinomialMixture, 400)],
)
@pytest.mark.long
@ignore_short_chains
def test_unclustered_data_selects_one_cluster(family, features, ks):
    sweep = um.compare_k(
        family(1), family(1, 1.0).simulate(300, features, seed=1).data, ks, **FAST_OPTIONS
    )
    assert sweep.best_k == 1 and "no clear groups" in sweep.verdict


@pytest.fixture(scope="module")
def nested_study():
    """Return counts, labels and a sweep for four clusters with continuous variation in each."""
    rng = np.random.default_rng(0)
    cluster_means = rng.normal(0, 1.0, (4, 300))
    loadings = rng.normal(0, 0.45, (4, 3, 300))
    labels = np.arange(800) % 4
    logits = cluster_means[labels] + np.einsum(
        "dn,dnw->dw", rng.normal(size=(800, 3)), loadings[labels]
    )
    counts = rng.multinomial(60, np.exp(logits) / np.exp(logits).sum(1, keepdims=True))
    return counts, labels, um.compare_k(um.MultinomialMixture(1), counts, seed=1)


def test_a_resolution_is_recommended_when_prediction_keeps_improving(nested_study):
    _, labels, sweep = nested_study
    k, situation, peak, coarser, finer, _ = sweep.recommendation
    assert (k, situation) == (4, "resolution") and peak > 8 and not sweep.posteriors
    assert list(sweep.fits) == [coarser, k, finer]
    assert um.compare_partitions(sweep.fits[k], labels).ari.iloc[0, 1] > 0.95
    assert "not a true number" in sweep.advice()[0] and f"K={finer} for a finer" in sweep.verdict
    assert "prefers" not in sweep.verdict
    with pytest.raises(um.DataError, match="fit_em"):
        um.describe(sweep, k=peak)


def test_the_report_opens_on_the_recommendation_and_the_plot_is_linear(nested_study, tmp_path):
    counts, _, sweep = nested_study
    page = read_page_data(um.report(sweep, counts, tmp_path / "report.html"))
    assert page["chosen"] == 4 and page["levels"]["4"]["clusters"][0]["recurrence"] > page["solid"]
    figure = sweep.plot()
    assert {(axis.get_xscale(), axis.get_yscale()) for axis in figure.axes} == {("linear",) * 2}
    pyplot.close(figure)
    um.save(sweep, tmp_path / "sweep.nc")
    assert str(um.load(tmp_path / "sweep.nc")) == str(sweep)


@pytest.mark.long
def test_a_resolution_is_recommended_for_a_range_that_excludes_k_1(nested_study):
    sweep = um.compare_k(
        um.MultinomialMixture(1), nested_study[0], [2, 4, 12], sampler="none", seed=1
    )
    assert sweep.best_k == 4 and sweep.still_rising and "end of the range" in sweep.verdict


def test_compare_k_resumes_from_a_checkpoint(tmp_path, monkeypatch):
    model = um.BernoulliMixture(1)
    data = simulate_separated_clusters(um.BernoulliMixture)[0]
    initial = um.compare_k(model, data, sampler="none", checkpoint=tmp_path)
    monkeypatch.setattr("urnmix.inference.assessment.refitting.Refitter.refit_rows", None)
    resumed = um.compare_k(model, data, sampler="none", checkpoint=tmp_path)
    pd.testing.assert_frame_equal(resumed.table, initial.table)


@pytest.mark.long
def test_automatic_range_selects_the_true_k_for_lda_and_hmm():
    corpus = um.LDA(4, 0.1, 0.3).simulate(200, 100, length=60, seed=1).data
    assert um.compare_k(um.LDA(1), corpus, effort="low", seed=1).best_k == 4
    hmm_parameters = {
        "transitions": [[0.9, 0.1], [0.1, 0.9]],
        "components": [[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]],
    }
    sequences = um.HMM(2).simulate(40, length=20, seed=1, **hmm_parameters).data
    assert um.compare_k(um.HMM(1), sequences, effort="low", **FAST_OPTIONS).best_k == 2


@pytest.mark.parametrize("ks", [None, range(1, 5)])
def test_a_k_that_is_not_identified_is_never_recommended(ks):
    probabilities = [[0.95] * 4, [0.05] * 4, [0.95, 0.95, 0.05, 0.05]]
    data = (
        um.BernoulliMixture(3)
        .simulate(600, components=probabilities, weights=[1 / 3] * 3, seed=1)
        .data
    )
    sweep = um.compare_k(um.BernoulliMixture(1), data, ks, **FAST_OPTIONS)
    assert sweep.recommendation[:3] == (2, "unidentified", 3)
    assert "do not identify K=3" in sweep.verdict and "add features" in sweep.verdict


def test_every_k_uses_one_prior_and_effective_k_excludes_empty_clusters():
    rng = np.random.default_rng(0)
    word_weights = np.exp(rng.normal(0, 0.7, (3, 1000))) / np.arange(1, 1001)
    probabilities = word_weights / word_weights.sum(1, keepdims=True)
    data = (
        um.MultinomialMixture(3)
        .simulate(200, components=probabilities, weights=[1 / 3] * 3, length=60, seed=0)
        .data
    )
    sweep = um.compare_k(um.MultinomialMixture(1), data, range(1, 6), **FAST_OPTIONS)
    assert len({fit.concentration for fit in sweep.fits.values()}) == 1 and sweep.best_k == 3
    for k, idata in sweep.posteriors.items():
        occupied_count = (idata.posterior["weights"].mean(("chain", "draw")) > 0.02).sum()
        assert sweep.table.loc[k, "effective_k"] == occupied_count
    assert sweep.table.loc[sweep.best_k, "effective_k"] == sweep.best_k


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "family", "exclude", "k"),
    [
        ("carcinoma", um.BernoulliMixture, [], 3),
        ("gss82", um.CategoricalMixture, [], 3),
        ("cheating", um.BernoulliMixture, ["GPA"], 2),
    ],
)
def test_recommendation_matches_the_published_class_count(real, name, family, exclude, k):
    data = um.read(real / name / f"{name}.csv", exclude=exclude)
    assert um.compare_k(family(1), data, **FAST_OPTIONS).recommendation[:2] == (k, "settled")


@pytest.mark.long
def test_seeds_and_ranges_agree_on_the_house_votes(real):
    data = um.read(real / "housevotes84/housevotes84.csv", exclude="party")
    for seed, ks in enumerate([None, range(1, 9), range(3, 8)]):
        sweep = um.compare_k(um.BernoulliMixture(1), data, ks, seed=seed, k_posterior=False)
        assert (sweep.best_k, sweep.recommendation.criterion) == (5, "bic")
        assert sweep.verdict.startswith("Start with 5 clusters") and "BIC decided" in sweep.verdict


@pytest.mark.long
def test_a_table_is_enumerated_past_the_choice_with_every_column(carcinoma):
    sweep = um.compare_k(um.BernoulliMixture(1), carcinoma, seed=1)
    columns = ["log_likelihood", "parameters", "bic", "icl", "entropy", "smallest", "elpd", "p_k"]
    assert list(sweep.table.index) == [1, 2, 3, 4, 5] and sweep.table[columns].notna().all(
        axis=None
    )
    assert sweep.table.loc[3, "parameters"] == 23
    assert sweep.table.loc[3, "entropy"] == pytest.approx(
        um.goodness_of_fit(sweep.fits[3], replicates=0).criteria["entropy"], abs=0.05
    )
    probabilities = um.posterior_k(um.BernoulliMixture(1), carcinoma, seed=2).probabilities
    np.testing.assert_allclose(sweep.table["p_k"], probabilities[:5], atol=0.04)


@pytest.mark.long
def test_one_continuous_trait_does_not_get_high_confidence():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(600, 1)) + np.linspace(-1.5, 1.5, 8)
    sweep = um.compare_k(um.BernoulliMixture(1), rng.logistic(size=logits.shape) < logits, seed=1)
    assert sweep.best_k > 2 and sweep.confidence != "high"
    assert "one continuous trait" in sweep.verdict


@pytest.mark.long
def test_a_saved_sweep_of_a_survey_is_small_and_keeps_its_loo(real, tmp_path):
    data = pd.read_csv(real / "election/election.csv").iloc[:, :12]
    options = {"sampler": "gibbs", "effort": "low", "bootstrap": 0, "k_posterior": False}
    sweep = um.compare_k(
        um.CategoricalMixture(1), data, [7, 8], draws=500, tune=50, seed=1, **options
    )
    um.save(sweep, tmp_path / "sweep.nc")
    assert (tmp_path / "sweep.nc").stat().st_size < 2 * 40e6 / 8
    idata = um.load(tmp_path / "sweep.nc").posteriors[8]
    assert um.loo(idata).elpd == sweep.table.loc[8, "elpd"]
    assert "keeps 1 draw in" in idata.attrs["thinning"]


@pytest.mark.long
@ignore_short_chains
def test_eight_clusters_with_a_small_vocabulary_are_settled():
    data = um.MultinomialMixture(8).simulate(400, 60, seed=1).data
    sweep = um.compare_k(um.MultinomialMixture(1), data, **FAST_OPTIONS)
    assert sweep.recommendation[:2] == (8, "settled")


def test_a_noncontiguous_range_is_not_reported_as_settled():
    sweep = um.compare_k(
        um.BernoulliMixture(1),
        simulate_separated_clusters(um.BernoulliMixture)[0],
        [1, 5, 9],
        **FAST_OPTIONS,
    )
    assert sweep.confidence != "high" and "the data settle" not in sweep.verdict
    assert "no range at all" in sweep.advice()[-1]


@pytest.mark.parametrize("row_count", [1, 2, 3])
@ignore_short_chains
def test_up_to_three_rows_select_one_cluster(row_count):
    data = [[9, 0, 1], [8, 1, 1], [7, 1, 2]][:row_count]
    assert um.compare_k(um.MultinomialMixture(1), data, **FAST_OPTIONS).best_k == 1
