"""How often `compare_k` finds the true K in simulated data."""

from functools import partial

import numpy as np

import urnmix as um
from benchmarks.simulation import get_fast_options, map_seeds

_MIXED_ITEMS = {
    **{f"answer{index}": "binary" for index in range(14)},
    **{f"count{index}": "poisson" for index in range(2)},
    **{f"size{index}": "normal" for index in range(2)},
}
_FAMILIES = {
    "multinomial": um.MultinomialMixture,
    "Bernoulli": um.BernoulliMixture,
    "categorical": um.CategoricalMixture,
    "Dirichlet-multinomial": um.DirichletMultinomialMixture,
    "mixed": partial(um.MixedMixture, items=_MIXED_ITEMS),
    "Bernoulli, hard": um.BernoulliMixture,
}
# Rows, features, tokens per row, and the concentration from which the clusters are drawn.
_DESIGNS = {
    "multinomial": [(300, 50, 30, 0.3), (300, 50, 20, 1.0), (400, 100, 20, 1.0)],
    "Bernoulli": [(400, 25, 0, 0.4), (500, 20, 0, 0.7), (600, 24, 0, 1.0)],
    "categorical": [(400, [3] * 14, 0, 0.5), (500, [4] * 12, 0, 1.0)],
    "Dirichlet-multinomial": [(300, 30, 200, 0.3)],
    "mixed": [(400, None, 0, 0.5)],
    "Bernoulli, hard": [(150, 8, 0, 1.0)],
}
_DATA_SET_COUNTS = {"multinomial": 36, "Bernoulli": 36, "categorical": 24}
_DEFAULT_DATA_SET_COUNT = 18
_MIN_FOUND_FRACTION = 0.9


def _compute_k_errors(name, seed):
    k = seed % 6 + 1
    row_count, features, length, prior = _DESIGNS[name][seed // 6 % len(_DESIGNS[name])]
    family = _FAMILIES[name]
    weights = np.linspace(3, 1, k) / np.linspace(3, 1, k).sum()
    data = (
        family(k, prior)
        .simulate(row_count, features, length=length, weights=weights, seed=seed)
        .data
    )
    options = get_fast_options(seed) | {"bootstrap": 0}
    sweep = um.compare_k(family(1), data, range(1, 9), effort="low", **options)
    automatic_sweep = um.compare_k(family(1), data, k_posterior=False, **options)
    chosen = [
        sweep.best_k,
        automatic_sweep.best_k,
        sweep.k_posterior.mode,
        sweep.table["bic"].idxmin(),
    ]
    return np.array(chosen) - k


def measure_k_recovery():
    titles = ["`best_k`, K=1–8", "`best_k`, no range", "Mode of P(K)", "BIC"]
    for name in _DESIGNS:
        count = _DATA_SET_COUNTS.get(name, _DEFAULT_DATA_SET_COUNT)
        errors = map_seeds(partial(_compute_k_errors, name), count)
        cells = {
            title: f"{(column == 0).sum()} ({(column < 0).sum()} low, {(column > 0).sum()} high)"
            for title, column in zip(titles, errors.T)
        }
        has_passed = (errors[:, :2] == 0).mean(0).min() >= _MIN_FOUND_FRACTION
        verdict = "" if "hard" in name else "yes" if has_passed else "NO"
        yield {"Family": name, "Data sets": count, **cells, "Passed": verdict}


def _choose_k_for_noise(family, seed):
    row_count = (60, 300, 1500)[seed % 3]
    features = {
        um.BernoulliMixture: 12,
        um.CategoricalMixture: [4] * 8,
        um.DirichletMultinomialMixture: 30,
    }.get(family, 1000)
    data = family(1, 0.5).simulate(row_count, features, seed=seed).data
    options = get_fast_options(seed) | {"k_posterior": False, "bootstrap": 0}
    return um.compare_k(family(1), data, **options).best_k


def measure_k_on_noise():
    for name in ("multinomial", "Bernoulli", "categorical", "Dirichlet-multinomial"):
        chosen = map_seeds(partial(_choose_k_for_noise, _FAMILIES[name]), 30)
        yield {
            "Family": name,
            "Data sets": len(chosen),
            "Given K=1": (chosen == 1).sum(),
            "Passed": "yes" if (chosen == 1).mean() >= _MIN_FOUND_FRACTION else "NO",
        }


def _check_skewed_recovery(name, seed):
    rng = np.random.default_rng([seed, 15])
    if name == "200 rows of 60 Zipf words":
        unnormalized_probabilities = np.exp(rng.normal(0, 0.7, (3, 1000))) / np.arange(1, 1001)
        family = um.MultinomialMixture
        probabilities = unnormalized_probabilities / unnormalized_probabilities.sum(
            1, keepdims=True
        )
        data = rng.multinomial(60, probabilities[rng.integers(3, size=200)])
    else:
        block_probabilities = np.where(np.arange(60) // 6 == np.arange(3)[:, None], 0.3, 0.02)
        probabilities = block_probabilities if "six" in name else rng.beta(0.1, 4.9, (3, 60))
        family = um.BernoulliMixture
        data = rng.random((500, 60)) < probabilities[rng.integers(3, size=500)]
    options = get_fast_options(seed) | {"draws": 250}
    sweep = um.compare_k(
        family(1), data, range(1, 6), sampler="gibbs", effort="low", bootstrap=0, **options
    )
    return sweep.best_k == 3, sweep.k_posterior.mode == 3


def measure_skewed_recovery():
    prefix = "500 rows of 60 items at 2%, "
    for name in ["200 rows of 60 Zipf words", prefix + "six a class at 30%", prefix + "on average"]:
        loo_correct_count, mode_correct_count = map_seeds(
            partial(_check_skewed_recovery, name), 20
        ).sum(0)
        yield {
            "Data": name,
            "Data sets": 20,
            "`best_k` is 3": loo_correct_count,
            "Mode of P(K) is 3": mode_correct_count,
        }
