"""Tempering against enumeration on modes that trap Gibbs sweeps, and restarts of failed chains."""

import numba
import numpy as np
import pytest
from cases import (
    TINY_DATA,
    build_model_frame,
    parametrize_conjugate_families,
    simulate_separated_clusters,
)
from reference.enumeration import (
    Enumeration,
    compute_max_standardized_error,
    compute_pair_indicators,
)
from scipy.special import logsumexp

import urnmix as um
from urnmix.inference.collapsed import chain_state, parallel_tempering
from urnmix.inference.em.optima import SearchResult
from urnmix.inference.em.options import EMOptions
from urnmix.inference.mcmc import initialization

MAX_Z_SCORE = 4.5  # Monte Carlo standard errors
# Four groups of three rows can be paired into two clusters in three ways, which gives three modes.
# Words shared between groups make the probabilities of the modes unequal.
MULTIMODAL_COUNTS = np.hstack(
    [np.kron(np.eye(4), np.full((3, 2), 9)), np.eye(12)[:, [0]] + np.eye(12)[:, [3]] * 2]
)
MULTIMODAL_COUNTS[[0, 6], -1] += 1
INITIAL_LABELS = np.repeat([0, 1, 1, 0], 3)


def sample_tempered_labels(concentration, ladder_concentration, draws=3000):
    """Return the labels of a Gibbs-only chain that swaps states with a temperature ladder.

    If `ladder_concentration` is None, no swaps are proposed.
    """
    model_frame = build_model_frame(um.MultinomialMixture(2, concentration), MULTIMODAL_COUNTS)
    rng = np.random.default_rng(1)
    family = model_frame.bound_model.family
    row_indices = model_frame.data.index.astype(np.int32)
    chain = chain_state.start_model_chain(model_frame.bound_model, row_indices, INITIAL_LABELS)
    history = []
    ladder = parallel_tempering.TemperatureLadder(
        family.with_prior(ladder_concentration or concentration), chain, 20, rng
    )
    for scan_count in (50, 200):
        ladder.run_scans(scan_count)
        ladder.adapt_temperatures()
    for _ in range(draws):
        chain_state.anneal_chain(chain, [1.0], rng)
        if ladder_concentration:
            ladder.run_scans(8)
            ladder.propose_chain_swap(family, chain)
        history.append(chain.labels.copy())
    return np.array(history)[None]


def compute_error(labels, concentration):
    representative_rows = [0, 3, 6, 9]
    labelings, probabilities = Enumeration(
        um.MultinomialMixture, MULTIMODAL_COUNTS, concentration
    ).compute_labeling_posterior(2)
    exact = probabilities @ compute_pair_indicators(labelings[:, representative_rows])
    # The modes have non-negligible and unequal probabilities.
    assert 0.05 < exact.min() < exact.max() - 0.2
    return compute_max_standardized_error(
        compute_pair_indicators(labels[..., representative_rows]), exact
    )


def test_swaps_give_separated_modes_correct_probabilities(monkeypatch):
    # Without swaps, the chain stays in its initial mode.
    assert (sample_tempered_labels(0.5, None, 500)[0, :, ::3] == INITIAL_LABELS[::3]).all()
    assert compute_error(sample_tempered_labels(0.5, 0.5), 0.5) < MAX_Z_SCORE
    monkeypatch.setattr(
        parallel_tempering,
        "compute_swap_log_odds",
        numba.njit(lambda step, difference: step * difference / 8),
    )
    monkeypatch.setattr(
        parallel_tempering, "_run_scans", numba.njit(parallel_tempering._run_scans.py_func)
    )
    assert compute_error(sample_tempered_labels(0.5, 0.5), 0.5) > MAX_Z_SCORE


def test_chain_is_exact_when_ladder_uses_different_concentration(monkeypatch):
    assert compute_error(sample_tempered_labels(0.5, 3.0), 0.5) < MAX_Z_SCORE
    monkeypatch.setattr(parallel_tempering, "should_accept", lambda *_: True)
    assert compute_error(sample_tempered_labels(0.5, 3.0), 0.5) > MAX_Z_SCORE


@parametrize_conjugate_families
def test_tempered_posterior_and_evidence_match_enumeration(family):
    data = TINY_DATA[family]
    enumeration = Enumeration(family, TINY_DATA[family], 0.8, 1.5)
    posterior = um.sample(family(3, 0.8, 1.5), data, sampler="tempered", seed=1)
    diagnostics = um.diagnose(posterior)
    assert (
        compute_max_standardized_error(
            compute_pair_indicators(posterior["labels"]["labels"].values),
            enumeration.compute_coclustering(3),
        )
        < MAX_Z_SCORE
    )
    assert diagnostics.log_evidence == pytest.approx(
        logsumexp(enumeration.compute_log_joint(3)[1]), abs=0.03
    )
    assert (
        diagnostics.trusted
        and min(diagnostics.round_trips) > 100
        and "round trips" in str(diagnostics)
    )


def test_compare_k_reports_evidence_of_separated_modes():
    options = {"draws": 400, "tune": 200, "bootstrap": 0, "k_posterior": False, "seed": 1}
    sweep = um.compare_k(
        um.MultinomialMixture(1, 0.5), MULTIMODAL_COUNTS, [1, 2], sampler="tempered", **options
    )
    enumeration = Enumeration(um.MultinomialMixture, MULTIMODAL_COUNTS, 0.5)
    expected = [logsumexp(enumeration.compute_log_joint(k)[1]) for k in (1, 2)]
    np.testing.assert_allclose(sweep.table["log_evidence"], expected, atol=0.3)
    assert "evidence" in str(sweep)


@pytest.mark.filterwarnings("ignore::urnmix.ConvergenceWarning")
def test_ladder_without_round_trips_gives_no_evidence():
    data = simulate_separated_clusters(um.MultinomialMixture, 400)[0]
    posterior = um.sample(
        um.MultinomialMixture(3), data, sampler="tempered", draws=8, tune=8, seed=1
    )
    assert um.diagnose(posterior).log_evidence is None


@pytest.mark.parametrize("model", [um.DirichletMultinomialMixture(2), um.LDA(2)])
def test_tempering_raises_for_unsupported_models(model):
    with pytest.raises(um.DataError, match="Tempering suits"):
        um.sample(model, MULTIMODAL_COUNTS, sampler="tempered")


@pytest.mark.parametrize("sampler", ["nuts", "gibbs"])
def test_chain_with_failed_search_is_restarted_and_flagged(sampler, monkeypatch, tmp_path):
    data, truth = simulate_separated_clusters(um.BernoulliMixture, 300)
    original_search = initialization.search_chain_start

    def search_with_first_chain_failure(bound_model, rng, chains):
        if rng.bit_generator.seed_seq.spawn_key[0]:
            return original_search(bound_model, rng, chains)
        # Identical clusters are a saddle point, equivalent to a single cluster.
        identical_clusters = bound_model.normalize_parameters(
            np.zeros((bound_model.size, bound_model.k))
        )
        return SearchResult(EMOptions().run_em(bound_model, identical_clusters), np.zeros(1))

    monkeypatch.setattr(initialization, "search_chain_start", search_with_first_chain_failure)
    with pytest.warns(um.ConvergenceWarning, match="restarted from the best"):
        posterior = um.sample(um.BernoulliMixture(3), data, sampler=sampler, draws=200, seed=1)
    um.save(posterior, tmp_path / "post.nc")
    diagnostics = um.diagnose(um.load(tmp_path / "post.nc"))
    assert diagnostics.restarted == 1 and diagnostics.shortfall > 200 and not diagnostics.trusted
    assert not um.diagnose(posterior.isel(draw=slice(100), missing_dims="ignore")).trusted
    chain_means = posterior.posterior["weights"].mean("draw").values
    np.testing.assert_allclose(chain_means, np.tile(truth.weights, (4, 1)), atol=0.06)
