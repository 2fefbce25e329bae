"""Mixed items, survey weights and corrected outcomes, against StepMix."""

import numpy as np
import pandas as pd

import urnmix as um
from benchmarks.datasets import count_unique_rows
from benchmarks.harness import build_comparison_row, format_package_version, time_warm_call

_START_COUNT = 5


def simulate_survey(row_count, k=3):
    rng = np.random.default_rng(1)
    labels = rng.choice(k, row_count, p=[0.5, 0.3, 0.2])
    binary = rng.random((row_count, 8)) < rng.beta(1.5, 1.5, (k, 8))[labels]
    levels = rng.multinomial(1, rng.dirichlet([2] * 4, (k, 3))[labels]).argmax(2)
    normal = rng.normal(rng.normal(0, 1, (k, 3))[labels], rng.uniform(0.7, 1.5, (k, 3))[labels])
    parts = {"b": binary * 1, "c": levels, "n": normal}
    frame = pd.concat(
        [pd.DataFrame(values).add_prefix(prefix) for prefix, values in parts.items()], axis=1
    )
    return frame, rng.gamma(3, 1 / 3, row_count) * (1 + labels), rng.normal(labels, 1)


def _build_stepmix(measurement, **settings):
    from stepmix.stepmix import StepMix

    common_options = {"random_state": 1, "progress_bar": 0, "verbose": 0}
    return StepMix(3, measurement=measurement, n_init=_START_COUNT, **common_options, **settings)


def benchmark_survey_models():
    from stepmix.utils import get_mixed_descriptor

    frame, weights, outcome = simulate_survey(10_000)
    binary = frame.filter(like="b")
    peer_name = format_package_version("stepmix")

    def fit_urnmix(model, data):
        return um.fit_em(model, data, estimate="ml", seed=1)

    kinds = {"binary": "b", "categorical": "c", "gaussian_diag": "n"}
    columns = {kind: list(frame.filter(like=letter)) for kind, letter in kinds.items()}
    table, descriptor = get_mixed_descriptor(frame, **columns)
    peer_seconds, peer = time_warm_call(lambda: _build_stepmix(descriptor).fit(table))
    seconds, fit = time_warm_call(lambda: fit_urnmix(um.MixedMixture(3), frame))
    scores = f"{peer.score(table) * len(frame):,.2f}", f"{fit.log_likelihood:,.2f}"
    yield build_comparison_row(
        "8 binary, 3 categorical and 3 normal items", peer_name, peer_seconds, seconds, *scores
    )

    def fit_weighted_peer():
        unique_rows, row_weights = count_unique_rows(binary.to_numpy(), weights)
        return _build_stepmix("binary").fit(unique_rows, sample_weight=row_weights)

    peer_seconds, peer = time_warm_call(fit_weighted_peer)
    seconds, fit = time_warm_call(
        lambda: fit_urnmix(um.BernoulliMixture(3), um.read(binary, survey_weights=weights))
    )
    scores = (
        f"{peer.score(binary, sample_weight=weights) * len(frame):,.2f}",
        f"{fit.log_likelihood:,.2f}",
    )
    yield build_comparison_row(
        "8 binary items with survey weights", peer_name, peer_seconds, seconds, *scores
    )

    correction_options = {"structural": "gaussian_unit", "n_steps": 3, "correction": "BCH"}
    peer_seconds, peer = time_warm_call(
        lambda: _build_stepmix("binary", **correction_options).fit(binary, outcome[:, None]), 1
    )
    seconds, result = time_warm_call(
        lambda: um.outcomes(fit_urnmix(um.BernoulliMixture(3), binary), None, outcome)
    )
    means = peer.get_parameters()["structural"]["means"].ravel(), result.table["estimate"]
    scores = (", ".join(f"{mean:.3f}" for mean in sorted(class_means)) for class_means in means)
    yield build_comparison_row(
        "The fit and an outcome's means; ours with intervals",
        peer_name,
        peer_seconds,
        seconds,
        *scores,
    )
