"""Block moves and cluster merges against enumeration, and the partition search that uses them."""

from itertools import combinations

import numpy as np
import pytest
from cases import (
    TINY_DATA,
    build_model_frame,
    parametrize_conjugate_families,
    simulate_separated_clusters,
)
from hypothesis import given
from hypothesis import strategies as st
from reference.enumeration import Enumeration
from scipy.special import gammaln
from sklearn.metrics import adjusted_rand_score

import urnmix as um
from urnmix.inference.collapsed import block_moves, chain_state
from urnmix.inference.collapsed.partition_crossover import PartitionCrossover
from urnmix.inference.em import initialization

labelings = st.lists(st.integers(0, 3), min_size=6, max_size=6).map(np.array)


def build_chain(family, labels):
    """Return the bound family, a chain on tiny data, and a reference log joint function."""
    data = TINY_DATA[family] * (np.array([1, 1, 20, 4]) if family is um.MultinomialMixture else 1)
    model_frame = build_model_frame(family(4, 0.3, 0.7), data)
    enumeration = Enumeration(family, data, 0.3)
    chain = chain_state.start_model_chain(
        model_frame.bound_model, model_frame.data.index.astype(np.int32), labels
    )

    def compute_log_joint(labels):
        members = [tuple(np.flatnonzero(labels == cluster)) for cluster in range(4)]
        return sum(
            enumeration.compute_log_marginal(rows) + gammaln(len(rows) + 0.7) for rows in members
        )

    return model_frame.bound_model.family, chain, compute_log_joint


@parametrize_conjugate_families
@given(labelings)
def test_merge_selects_pair_that_maximizes_log_joint(family, labels):
    bound_family, chain, compute_log_joint = build_chain(family, labels)
    for _ in range(len(set(labels)) - 1):
        merges = [np.where(labels == b, a, labels) for a, b in combinations(set(labels), 2)]
        labels = block_moves.merge_clusters(bound_family, chain, len(set(labels)) - 1)
        assert compute_log_joint(labels) == pytest.approx(max(map(compute_log_joint, merges)))


@parametrize_conjugate_families
@given(labelings, st.integers(0, 5), st.integers(0, 5))
def test_block_moves_to_best_cluster(family, labels, first_row, second_row):
    labels[second_row] = labels[first_row]
    block_mask = np.isin(np.arange(6), [first_row, second_row])
    bound_family, chain, compute_log_joint = build_chain(family, labels)
    block_moves.move_cells(bound_family, chain, block_mask - 1)
    expected = max(compute_log_joint(np.where(block_mask, cluster, labels)) for cluster in range(4))
    assert compute_log_joint(chain.labels) == pytest.approx(expected)
    rebuilt_chain = chain_state.start_chain(bound_family, chain.prior, chain.patterns, chain.labels)
    np.testing.assert_array_equal(chain.urn.counts, rebuilt_chain.urn.counts)


def simulate_nested_topics(seed):
    """Return counts of six topics with five subtopics each; subtopic words link their documents."""
    rng = np.random.default_rng(seed)
    topics = rng.dirichlet(np.full(1500, 0.1), 6)
    subtopics = rng.dirichlet(np.full(1500, 0.01), 30)
    subtopic_labels = rng.integers(30, size=300)
    probabilities = (
        0.3 * topics[subtopic_labels // 5] + 0.4 * subtopics[subtopic_labels] + 0.3 * topics.mean(0)
    )
    return rng.multinomial(150, probabilities)


def test_search_agrees_across_seeds_where_single_starts_do_not():
    data = simulate_nested_topics(0)
    model = um.MultinomialMixture(6, 0.2)

    def compare_seeds(effort):
        fits = [um.fit_em(model, data, effort=effort, seed=seed) for seed in range(3)]
        pairs = combinations([fit.labels for fit in fits], 2)
        min_ari = min(adjusted_rand_score(*pair) for pair in pairs)
        return min_ari, [fit.log_posterior for fit in fits]

    low_effort_ari, low_effort_log_posteriors = compare_seeds("low")
    normal_effort_ari, normal_effort_log_posteriors = compare_seeds("normal")
    assert (
        low_effort_ari < 0.8
        and normal_effort_ari > 0.9
        and min(normal_effort_log_posteriors) > max(low_effort_log_posteriors)
    )


def test_search_on_separated_data_stops_without_crossover(monkeypatch):
    monkeypatch.delattr(PartitionCrossover, "cross_parents")
    data, truth = simulate_separated_clusters(um.MultinomialMixture, feature_count=90)
    fit = um.fit_em(um.MultinomialMixture(3), data, seed=1)
    assert adjusted_rand_score(fit.labels, truth.labels) == 1
    assert "2 of 2 runs reached this optimum" in str(fit)


def test_search_is_independent_of_thread_count():
    fits = [
        um.fit_em(um.MultinomialMixture(6, 0.2), simulate_nested_topics(1), seed=1, jobs=jobs)
        for jobs in (1, 2)
    ]
    np.testing.assert_array_equal(*(fit.restarts for fit in fits))


def test_cluster_token_counts_may_exceed_32_bits():
    rng = np.random.default_rng(0)
    truth = np.arange(40) % 2
    counts = rng.multinomial(10**9, rng.dirichlet(np.full(100, 50), 2)[truth])
    assert (
        adjusted_rand_score(truth, um.fit_em(um.MultinomialMixture(2), counts, seed=1).labels) == 1
    )


def test_only_largest_item_blocks_move_when_memory_is_limited(monkeypatch):
    labels = np.array([0, 0, 1, 1, 2, 3])
    block_indices = np.array([-1, 0, 1, 1, -1, 2])
    bound_family, chain, compute_log_joint = build_chain(um.BernoulliMixture, labels.copy())
    monkeypatch.setattr(block_moves, "_DENSE_ENTRIES", bound_family.size)
    block_moves.move_cells(bound_family, chain, block_indices)
    expected = max(
        compute_log_joint(np.where(block_indices == 1, cluster, labels)) for cluster in range(4)
    )
    assert compute_log_joint(chain.labels) == pytest.approx(expected)
    np.testing.assert_array_equal(chain.labels[block_indices != 1], labels[block_indices != 1])


@pytest.mark.parametrize("restarts", [1, 3])
def test_high_dimensional_data_runs_requested_restarts(restarts):
    counts = np.random.default_rng(0).poisson(0.5, (80, 100))
    fit = um.fit_em(um.MultinomialMixture(4), counts, restarts=restarts, seed=1)
    assert len(fit.restarts) == restarts


def test_search_samples_rows_in_proportion_to_survey_weights():
    rng = np.random.default_rng(0)
    table = (rng.random((1000, 10)) < 0.2) * 1
    weights = rng.lognormal(0, 1, 1000)
    bound_model = build_model_frame(
        um.BernoulliMixture(2, 1.0), um.read(table, survey_weights=weights)
    ).bound_model
    search_model = initialization.subsample_for_search(bound_model, rng)
    sampled_rows = search_model.family.matrix[
        np.hstack([initialization.sample_search_observations(search_model, rng) for _ in range(50)])
    ]
    assert search_model is not bound_model and sampled_rows.shape[0] / 50 == pytest.approx(
        1000, abs=5
    )
    np.testing.assert_allclose(sampled_rows.mean(0), np.average(table, 0, weights), atol=0.004)
