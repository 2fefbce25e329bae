"""The HMM and LDA against other packages."""

import tempfile
from functools import partial

import numpy as np
from scipy import sparse

import urnmix as um
from benchmarks import datasets
from benchmarks.harness import (
    build_comparison_row,
    format_package_version,
    run_peer,
    time_call,
    time_warm_call,
)


def benchmark_hmm():
    table = um.read(datasets.get_path("biofam/sequences.csv")).matrix.toarray().astype(int)
    for k in (3, 5):
        seconds, fit = time_warm_call(partial(um.fit_em, um.HMM(k), table, estimate="ml", seed=1))
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            np.save(file.name, table)
            peer_seconds, peer_log_likelihood, starts, release = run_peer(
                "dynamax", file.name, k, fit.log_likelihood, 20
            )
        peer = f"dynamax {release}, {starts} start(s)"
        qualities = f"{float(peer_log_likelihood):,.0f}", f"{fit.log_likelihood:,.0f}"
        yield build_comparison_row(f"biofam, K={k}", peer, float(peer_seconds), seconds, *qualities)


def score_document_completion(topics, alpha, observed, held_out):
    """Return the log-likelihood per token of `held_out`, after folding in `observed` by EM.

    Both packages are scored by this function.
    """
    topics = np.maximum(topics, 1e-12) / np.maximum(topics, 1e-12).sum(1, keepdims=True)
    proportions = np.ones((observed.shape[0], len(topics)))
    observed_coo = observed.tocoo()
    held_out_coo = held_out.tocoo()
    for _ in range(60):
        probabilities = np.einsum(
            "nk,nk->n", proportions[observed_coo.row], topics.T[observed_coo.col]
        )
        proportions = (
            proportions
            * (
                sparse.csr_array(
                    (observed_coo.data / probabilities, observed_coo.coords), observed.shape
                )
                @ topics.T
            )
            + alpha
        )
    proportions /= proportions.sum(1, keepdims=True)
    return (
        held_out_coo.data
        @ np.log(np.einsum("nk,nk->n", proportions[held_out_coo.row], topics.T[held_out_coo.col]))
        / held_out_coo.sum()
    )


def _time_tomotopy(training, k, score_topics):
    """Train until 300 sweeps improve the score by less than 0.002.

    Return the seconds until the score was first within 0.002 of its final value, and that value.
    """
    import tomotopy

    model = tomotopy.LDAModel(k=k, seed=1, eta=0.02)
    history = []
    seconds = 0.0
    for row in training:
        model.add_doc(np.repeat(row.indices, row.data).astype(str).tolist())
    while len(history) < 4 or history[-1][1] - history[-4][1] > 0.002:
        seconds += time_call(lambda: model.train(100, workers=2))[0]
        topics = np.zeros((k, training.shape[1]))
        topics[:, list(map(int, model.used_vocabs))] = [
            model.get_topic_word_dist(n) for n in range(k)
        ]
        history.append((seconds, score_topics(topics, np.array(model.alpha))))
    final_score = np.mean([value for _, value in history[-3:]])
    return next(seconds for seconds, value in history if value >= final_score - 0.002), final_score


def benchmark_lda():
    counts = um.read(datasets.get_path("ap/ap.dat")).matrix
    rng = np.random.default_rng(0)
    is_test_row = rng.random(counts.shape[0]) < 0.1
    counts = counts[:, np.flatnonzero(counts[~is_test_row].sum(0))]
    training = counts[~is_test_row]
    observed = counts[is_test_row].copy()
    observed.data = rng.binomial(observed.data, 0.5)
    held_out = counts[is_test_row] - observed

    def score_topics(topics, alpha):
        return score_document_completion(topics, alpha, observed, held_out)

    for k in (20, 100):
        peer_seconds, peer_score = _time_tomotopy(training, k, score_topics)
        for case, effort in [(f"ap, K={k}", "normal"), ('The same, at `effort="low"`', "low")]:
            seconds, fit = time_warm_call(
                partial(um.fit_em, um.LDA(k), training, effort=effort, seed=1)
            )
            urnmix_score = score_topics(fit.components, fit.model.weight_concentration)
            yield build_comparison_row(
                case,
                format_package_version("tomotopy"),
                peer_seconds,
                seconds,
                f"{peer_score:.3f}",
                f"{urnmix_score:.3f}",
            )
