"""Printed statements about clusters agree with the numerical results."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pages import read_page_data
from survey_cases import simulate_items

import urnmix as um

FOUR_CLUSTERS = np.repeat(9 * np.eye(4, dtype=int), [8, 6, 4, 2], axis=0)
THEMES = ["clinic doctor ruling court life", "budget deficit audit spending life"]


def build_texts_with_rare_word(word):
    """Return 60 texts on alternating themes, with ``word`` appended to three of the first theme."""
    texts = [THEMES[index % 2] for index in range(60)]
    for index in (0, 2, 4):
        texts[index] += f" {word}"
    return texts


@pytest.fixture(scope="module")
def four_clusters():
    return um.fit_em(um.MultinomialMixture(4), FOUR_CLUSTERS, seed=1)


@given(st.sets(st.integers(0, 3), min_size=2, max_size=3))
def test_merged_fit_numbers_clusters_consistently(four_clusters, parts):
    merged = um.merge_clusters(four_clusters, None, {"joined": sorted(parts)})
    predictions = merged.predict(FOUR_CLUSTERS)
    for number, displayed in zip(predictions, predictions.table["cluster"]):
        assert displayed in ("joined", str(number))
    for number in set(range(merged.k)) - {min(parts)}:
        renamed = um.name_clusters(merged, {number: "War"}).predict(FOUR_CLUSTERS).table["cluster"]
        assert (renamed == "War").equals(predictions.table["cluster"] == str(number))


def test_cluster_number_resolves_to_displayed_name(four_clusters):
    relabelled = um.name_clusters(four_clusters, ["1", "2", "3", "4"])
    assert um.name_clusters(relabelled, {1: "first"}).names == ("first", "2", "3", "4")
    assert um.describe(relabelled).top(1) == um.describe(four_clusters).top(0)
    with pytest.raises(um.DataError, match="no cluster '0'"):
        um.name_clusters(relabelled, {0: "first"})


def test_low_probability_class_features_are_labelled_low(tmp_path):
    fit = um.fit_em(um.BernoulliMixture(2), simulate_items(np.random.default_rng(0)), seed=1)
    page_data = read_page_data(um.report(fit, None, tmp_path / "report.html"))
    cards = page_data["levels"]["2"]["clusters"]
    description = um.describe(fit)
    for cluster, direction in enumerate(["(low)", "(high)"]):
        printed = fit.tabulate_clusters()["stands out in"].iloc[cluster].split(", ")
        labels = [*printed, *cards[cluster]["separating"], *description.format_separating(cluster)]
        assert len(labels) == 4 + 6 + 6 and all(label.endswith(direction) for label in labels)


@pytest.mark.parametrize("model", [um.DirichletMultinomialMixture(3), um.MultinomialMixture(3)])
def test_feature_ranking_agrees_across_summary_description_and_report(real, model, tmp_path):
    data = um.read(real / "dietswap/dietswap.csv", id="sample_id")
    fit = um.fit_em(model, data, effort="low", seed=1)
    page_data = read_page_data(um.report(fit, None, tmp_path / "report.html"))
    cards = page_data["levels"]["3"]["clusters"]
    totals = pd.Series(data.matrix.sum(0), data.features)
    description = um.describe(fit)
    for cluster, printed in enumerate(fit.tabulate_clusters()["stands out in"]):
        top = description.top(cluster)[:6]
        assert printed == ", ".join(top) and cards[cluster]["features"][:6] == top
        assert totals[top].min() > 100
        assert (pd.DataFrame(fit.components, columns=fit.features)[top].idxmin() != cluster).all()


@pytest.mark.filterwarnings("ignore::urnmix.DataWarning")
@pytest.mark.parametrize(
    "model",
    [um.MultinomialMixture, um.DirichletMultinomialMixture, um.BernoulliMixture, um.LDA, um.KMeans],
)
def test_a_text_with_no_known_word_fits_no_cluster(real, model):
    texts = pd.read_csv(real / "banking77/banking77.csv")["text"].tolist()
    fit = um.fit_em(model(2), texts[:200], effort="low", seed=1)
    unknown = ["zzzz", "zzzz qqqq", "zzzz qqqq " * 30, "the and", ""]
    assert not fit.predict(unknown).table["fits"].any()


@pytest.mark.filterwarnings("ignore::urnmix.DataWarning")
def test_short_texts_on_unseen_topics_are_flagged_more_often(real):
    frame = pd.read_csv(real / "banking77/banking77.csv").sample(frac=1, random_state=0)
    is_known = frame["category"].isin(sorted(set(frame["category"]))[::8])
    known_texts = frame["text"][is_known].tolist()
    fit = um.fit_em(um.MultinomialMixture(10), known_texts[:280], effort="low", seed=1)
    assert fit.predict(known_texts[280:]).table["fits"].mean() > 0.92
    assert fit.predict(frame["text"][~is_known].tolist()).table["fits"].mean() < 0.8


def test_keyword_is_not_replaced_by_one_of_its_tokens():
    texts = build_texts_with_rare_word("abort")
    model = um.MultinomialMixture(2, keywords={"Abortion": ["abort", "pro-life"]})
    with pytest.warns(um.DataWarning, match="'pro-life' of 'Abortion' are not in the vocabulary"):
        fit = um.fit_em(model, texts, seed=1)
    assert list(fit.model_frame.learned.keyword_priors["Abortion"]) == ["abort"]
    assert "Only 10% of the rows of 'Abortion'" in str(fit)


def test_split_or_stemmed_keyword_warns_and_counts_as_one_keyword():
    texts = build_texts_with_rare_word("pro")
    model = um.MultinomialMixture(2, keywords={"Abortion": ["pro-life"]})
    with pytest.warns(um.DataWarning, match="'pro-life' of 'Abortion' is matched as 'life', 'pro'"):
        posterior = um.sample(model, texts, draws=200, seed=1)
    assert any(
        "of the rows of 'Abortion' have one" in note for note in um.diagnose(posterior).notes
    )
    model = um.MultinomialMixture(2, keywords={"Courts": ["courts"]})
    with pytest.warns(um.DataWarning, match="'courts' of 'Courts' is matched as 'court'"):
        um.fit_em(model, um.read(texts, stem="english"), seed=1)


@pytest.mark.parametrize("is_declared_in_read", [False, True])
def test_a_covariate_or_a_copy_of_it_is_never_suggested_as_groups(is_declared_in_read):
    treatment = np.arange(80) % 2
    frame = pd.DataFrame({"text": np.array(THEMES)[treatment], "treatment": treatment})
    frame["condition"] = np.where(treatment, "anxiety", "control")
    data = um.read(frame, text="text")
    model = um.MultinomialMixture(2)
    assert "groups=" in str(um.fit_em(model, data, seed=1))
    if is_declared_in_read:
        fit = um.fit_em(model, um.read(frame, text="text", covariates="treatment"), seed=1)
    else:
        fit = um.fit_em(model, data, covariates=["treatment"], seed=1)
    assert "groups=" not in str(fit) + str(um.describe(fit, data))


@pytest.mark.parametrize(
    "model",
    [
        um.DirichletMultinomialMixture(3),
        pytest.param(
            um.MultinomialMixture(3),
            marks=pytest.mark.xfail(strict=True, reason="a taxon of 503 reads has a z-score of 10"),
        ),
    ],
)
def test_the_leading_taxa_have_over_a_thousand_reads(real, model):
    data = um.read(real / "dietswap/dietswap.csv", id="sample_id")
    description = um.describe(um.fit_em(model, data, effort="low", seed=1))
    totals = pd.Series(data.matrix.sum(0), data.features)
    assert min(totals[description.top(cluster)[:6]].min() for cluster in range(3)) > 1000
