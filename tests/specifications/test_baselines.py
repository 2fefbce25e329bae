"""k-means, comparisons with external clusterings, and the scikit-learn adapter."""

import numpy as np
import pytest
from cases import simulate_separated_clusters
from sklearn import cluster, metrics
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import urnmix as um


@pytest.mark.parametrize("tfidf", [False, True])
def test_kmeans_matches_scikit_learn(tfidf):
    data = simulate_separated_clusters(um.MultinomialMixture)[0]
    fit = um.fit_em(um.KMeans(3, tfidf=tfidf), data, seed=1)
    normalized_rows = TfidfTransformer(use_idf=tfidf).fit_transform(data)
    reference = cluster.KMeans(3, n_init=10, random_state=0).fit(normalized_rows)
    assert fit.objective == pytest.approx(reference.inertia_)
    assert fit.score_samples(data).sum() == pytest.approx(-fit.objective)
    assert metrics.adjusted_rand_score(fit.predict(data), reference.labels_) == 1
    assert list(fit.labels[fit.exemplars]) == [0, 1, 2] and (np.diff(fit.weights) <= 0).all()
    assert "KMeans" in str(fit)
    with pytest.raises(um.DataError, match="no posterior"):
        um.sample(fit.model, data)


def test_kmeans_with_more_clusters_than_rows():
    fit = um.fit_em(um.KMeans(5), np.array([[1, 0], [0, 1], [0, 1], [0, 0]]), seed=1)
    assert fit.effective_k == 3 and np.isfinite(fit.components).all()


def test_compare_partitions_accepts_fits_estimators_and_label_arrays():
    data, truth = simulate_separated_clusters(um.MultinomialMixture)
    fit = um.fit_em(um.MultinomialMixture(3), data, seed=1)
    ward = cluster.AgglomerativeClustering(4)
    string_labels = np.array(["a", "b", None], object)[truth.labels]
    comparison = um.compare_partitions(mixture=fit, ward=ward.fit(data), words=string_labels)
    assert comparison.ari.loc["mixture", "ward"] == metrics.adjusted_rand_score(
        fit.labels, ward.labels_
    )
    expected = metrics.normalized_mutual_info_score(fit.labels, ward.labels_)
    assert comparison.nmi.loc["ward", "mixture"] == pytest.approx(expected)
    assert (
        comparison.cross_table("mixture", "words").sum().tolist()
        == np.bincount(truth.labels)[:2].tolist()
    )
    with pytest.raises(um.DataError, match="different numbers of rows"):
        um.compare_partitions(fit, [0, 1])


def test_compare_models_raises_for_different_outcomes():
    data = simulate_separated_clusters(um.BernoulliMixture, 60)[0]
    sampler_options = {"draws": 200, "seed": 1}
    bernoulli_posterior = um.sample(um.BernoulliMixture(1, 1.0), data, **sampler_options)
    table = um.compare_models(
        bernoulli_posterior, um.sample(um.CategoricalMixture(1, 1.0), data, **sampler_options)
    )
    assert table["elpd_diff"].abs().max() < 1e-9
    with pytest.raises(um.DataError, match="do not model the same data"):
        um.compare_models(
            bernoulli_posterior, um.sample(um.MultinomialMixture(1), data, **sampler_options)
        )


EXPECTED_FAILED_CHECKS = dict.fromkeys(
    ["check_estimator_sparse_array", "check_estimator_sparse_matrix"],
    "the check treats every estimator with predict_proba as a classifier",
)


@parametrize_with_checks(
    [um.MixtureEstimator(effort="low")], expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_grid_search_finds_k_in_a_pipeline():
    counts = simulate_separated_clusters(um.MultinomialMixture)[0].astype(int)
    texts = [" ".join(f"w{word}" for word in np.repeat(np.arange(12), row)) for row in counts]
    pipeline = make_pipeline(CountVectorizer(), um.MixtureEstimator(random_state=0))
    search = GridSearchCV(pipeline, {"mixtureestimator__k": [1, 2, 3]}, cv=3).fit(texts)
    assert search.best_params_ == {"mixtureestimator__k": 3}
