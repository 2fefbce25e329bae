"""Known labels, keywords and merging."""

import numpy as np
import pandas as pd
import pytest
from cases import parametrize_all_families, simulate_separated_clusters
from sklearn.naive_bayes import MultinomialNB
from sklearn.semi_supervised import SelfTrainingClassifier

import urnmix as um

NAMES = np.array(["tax", "park", "army"], object)
TEXTS = ["taxes budget debt deficit"] * 9 + ["rivers park tree lake"] * 6 + ["troops army war"] * 3


def test_fully_labeled_fit_matches_naive_bayes():
    rows, truth = simulate_separated_clusters(um.MultinomialMixture, 60)
    labels = np.where(np.arange(60) % 7, truth.labels, 2)  # some labels contradict the counts
    fit = um.fit_em(um.MultinomialMixture(3, 0.5), um.read(rows, known=labels), seed=1)
    class_prior = (np.bincount(labels) + 1) / 63
    reference = MultinomialNB(alpha=0.5, class_prior=class_prior).fit(rows, labels)
    np.testing.assert_array_equal(fit.labels, labels)
    np.testing.assert_allclose(fit.components, np.exp(reference.feature_log_prob_))
    np.testing.assert_allclose(fit.predict_proba(rows), reference.predict_proba(rows), atol=1e-9)


@parametrize_all_families
@pytest.mark.parametrize("width", [12, 72])
def test_partial_labels_name_clusters_and_leave_one_unlabeled(family, width):
    rows, truth = simulate_separated_clusters(family, feature_count=width)
    known_labels = np.where((np.arange(150) < 20) & (truth.labels > 0), NAMES[truth.labels], None)
    fit = um.fit_em(family(3), um.read(rows, known=known_labels), effort="low", seed=1)
    assert fit.names == ("army", "park", "2")
    assert np.mean(fit.labels == 2 - truth.labels) > 0.93


def test_predict_ignores_known_labels_of_new_rows():
    frame = pd.DataFrame({"text": TEXTS, "code": ["tax", *[""] * 8, "park", *[""] * 8]})
    fit = um.fit_em(um.MultinomialMixture(["park", "tax", "rest"]), um.read(frame, known="code"))
    table = fit.predict(frame.assign(code="park")).table
    assert table["cluster"].tolist() == ["tax"] * 9 + ["park"] * 6 + ["rest"] * 3
    with pytest.raises(um.DataError, match="only 1 of the 1 clusters are free"):
        um.fit_em(um.MultinomialMixture(1), um.read(frame, known="code"))


def test_known_labels_outperform_self_training_when_class_has_several_topics(real):
    data = um.read(real / "reuters_r8/docs.jsonl.gz")
    labels = pd.factorize(data.other["label"])[0]
    known = np.where(np.random.default_rng(20).random(len(labels)) < 0.025, labels, -1)
    fit = um.fit_em(um.MultinomialMixture(8), um.read(data.matrix, known=known), seed=1)
    reference = SelfTrainingClassifier(MultinomialNB()).fit(data.matrix, known).predict(data.matrix)
    assert np.mean(fit.labels == labels) > np.mean(reference == labels)
    assert "stopped after one step" in str(fit)


@pytest.mark.parametrize("family", [um.MultinomialMixture, um.BernoulliMixture])
def test_keywords_seed_clusters_and_unknown_keywords_are_reported(family, tmp_path):
    model = family(3, keywords={"War": ["Troop", "zeppelin"], "Nature": "river"})
    with pytest.warns(um.DataWarning, match="'zeppelin' of 'War'"):
        fit = um.fit_em(model, um.read(TEXTS, stem="english"), seed=1)
    um.save(fit, tmp_path / "fit.nc")
    assert um.load(tmp_path / "fit.nc").names == ("War", "Nature", "2")
    assert fit.labels.tolist() == [2] * 9 + [1] * 6 + [0] * 3
    with pytest.raises(um.DataError, match="No keyword of 'War'"):
        um.fit_em(family(2, keywords={"War": ["zeppelin"]}), TEXTS)


def test_keywords_seed_clusters_of_high_dimensional_data():
    rows, truth = simulate_separated_clusters(um.MultinomialMixture, feature_count=90)
    keywords = {"second": ["1", "4", "7"], "third": ["2", "5", "8"]}
    fit = um.fit_em(um.MultinomialMixture(3, keywords=keywords), rows, seed=1)
    assert np.mean(fit.labels == (truth.labels + 2) % 3) > 0.97


def test_merge_clusters_sums_weights_and_preserves_other_names(tmp_path):
    rows, _ = simulate_separated_clusters(um.BernoulliMixture, 200, k=4)
    fit = um.name_clusters(um.fit_em(um.BernoulliMixture(4), rows, seed=1), {2: "kept"})
    um.save(um.merge_clusters(fit, rows, {"both": [3, 1]}), tmp_path / "merged.nc")
    merged = um.load(tmp_path / "merged.nc")
    merge_matrix = np.eye(3)[[0, 1, 2, 1]]
    assert merged.names == ("0", "both", "kept") and merged.k == 3
    np.testing.assert_allclose(merged.weights, fit.weights @ merge_matrix)
    np.testing.assert_allclose(merged.predict_proba(rows), fit.responsibilities @ merge_matrix)
    np.testing.assert_allclose(merged.weights @ merged.components, fit.weights @ fit.components)
    np.testing.assert_allclose(um.prevalence(merged).table["estimate"], merged.weights, atol=0.02)
    assert um.stability(merged, refits=3).clusters["support"].min() > 0.9
    assert um.merge_clusters(merged, None, {"all": ["both", "kept"]}).names == ("0", "all")
    for merges, message in [({"a": [0, 1], "b": [1, 2]}, "two merges"), ({"a": [0, 9]}, "'9'")]:
        with pytest.raises(um.DataError, match=message):
            um.merge_clusters(fit, rows, merges)
