"""Coverage of the intervals, and size of the tests, of a latent class study."""

import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from scipy.special import expit

import urnmix as um
from urnmix.inference.partitions import match_clusters
from urnmix.report.intervals import compute_fit_intervals

_DATA_SET_COUNT = 300
_ROW_COUNT = 1200
_TRUE_PROPORTION = 0.35
_MODEL = um.BernoulliMixture(2)


def _simulate_answers(labels, rng):
    return rng.random((len(labels), 6)) < np.where(labels, 0.75, 0.25)[:, None]


def _fit_two_classes(data):
    """Return the fit and the index of the class with the higher response probabilities."""
    fit = um.fit_em(_MODEL, data, effort="low", seed=1, jobs=1)
    return fit, int(fit.components.mean(1).argmax())


def _compute_coverage(table, truth):
    return float(np.mean((table["low"] <= truth) & (truth <= table["high"])))


def _evaluate_unweighted(seed):
    rng = np.random.default_rng(seed)
    age = rng.normal(size=_ROW_COUNT)
    labels = rng.random(_ROW_COUNT) < expit(age - 0.7)
    rows = _simulate_answers(labels, rng)
    fit, high_class = _fit_two_classes(rows)
    is_high_class = np.arange(2) == high_class
    income = rng.lognormal(labels * 0.5, 0.5)
    owner = rng.random(_ROW_COUNT) < np.where(labels, 0.8, 0.3)
    age_effect = um.covariate_effects(fit, rows, {"age": age}).table.iloc[1:]
    return {
        "`outcomes`: a skewed mean": _compute_coverage(
            um.outcomes(fit, None, income).table, np.exp(is_high_class * 0.5 + 0.125)
        ),
        "`outcomes`: a rate": _compute_coverage(
            um.outcomes(fit, None, owner).table, np.where(is_high_class, 0.8, 0.3)
        ),
        "`covariate_effects` after the fit": _compute_coverage(age_effect, 2 * high_class - 1),
        "`outcomes`: no false difference at 5%": um.outcomes(
            fit, None, rng.normal(size=_ROW_COUNT)
        ).p_value
        > 0.05,
    }


def _evaluate_profiles(seed):
    """Return coverage for 500 rows, 3 classes and 10 items, with probabilities near 0 or 1."""
    rng = np.random.default_rng(seed)
    weights = np.array([0.55, 0.3, 0.15])
    probabilities = rng.beta(0.7, 0.7, (3, 10))
    rows = rng.random((500, 10)) < probabilities[rng.choice(3, 500, p=weights)]
    fit = um.fit_em(um.BernoulliMixture(3), rows, seed=1, jobs=1)
    order = match_clusters(-np.abs(fit.components[:, None] - probabilities).sum(2))
    low, high = compute_fit_intervals(fit.as_cluster_result())
    truth = np.column_stack([weights, probabilities])[order]
    is_covered = (low <= truth) & (truth <= high)
    return {
        "A fit's report: shares": is_covered[:, 0].mean(),
        "A fit's report: profiles": is_covered[:, 1:].mean(),
    }


def _evaluate_weighted(seed, unit_count):
    """Return coverage when inclusion probabilities depend on the class and on a random factor."""
    rng = np.random.default_rng(seed)
    population_size = 4 * _ROW_COUNT
    unit_indices = np.arange(population_size) % (unit_count or population_size)
    proportions = (
        rng.beta(_TRUE_PROPORTION * 8, (1 - _TRUE_PROPORTION) * 8, population_size)[unit_indices]
        if unit_count
        else _TRUE_PROPORTION
    )
    labels = rng.random(population_size) < proportions
    inclusion_probabilities = np.where(labels, 0.4, 0.17) * rng.uniform(0.4, 1.6, population_size)
    is_sampled = rng.random(population_size) < inclusion_probabilities
    design = {
        "survey_weights": 1 / inclusion_probabilities[is_sampled],
        "sampling_units": unit_indices[is_sampled] if unit_count else None,
    }
    data = um.read(_simulate_answers(labels[is_sampled], rng), **design)
    fit, high_class = _fit_two_classes(data)
    posterior = um.sample(_MODEL, data, draws=200, tune=150, chains=1, seed=1, jobs=1)["posterior"]
    weight_draws = posterior["weights"].values[
        0, :, posterior["components"].values.mean((0, 1, 3)).argmax()
    ]
    class_weight = um.goodness_of_fit(fit, replicates=0).weights.iloc[high_class]
    income = um.outcomes(fit, None, rng.normal(labels[is_sampled])).table
    prefix = f"Informative weights, {unit_count} units: " if unit_count else "Informative weights: "
    return {
        prefix + "`prevalence`": _compute_coverage(
            um.prevalence(fit).table.iloc[high_class], _TRUE_PROPORTION
        ),
        prefix + "the posterior's weights": np.quantile(weight_draws, 0.055)
        <= _TRUE_PROPORTION
        <= np.quantile(weight_draws, 0.945),
        prefix + "1.6 standard errors": abs(class_weight["estimate"] - _TRUE_PROPORTION)
        < 1.598 * class_weight["se"],
        prefix + "`outcomes`": _compute_coverage(income, np.arange(2) == high_class),
    }


def _evaluate_all(seed):
    warnings.simplefilter("ignore")
    return (
        _evaluate_unweighted(seed)
        | _evaluate_profiles(seed)
        | _evaluate_weighted(seed, 0)
        | _evaluate_weighted(seed, 40)
    )


def measure_survey_coverage():
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(_evaluate_all, range(_DATA_SET_COUNT)))
    for name in results[0]:
        yield {
            "Interval or test": name,
            "Right": f"{np.mean([result[name] for result in results]):.0%}",
        }
