"""The size of the tests of `goodness_of_fit`, and their power to detect a dependent pair."""

import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from scipy.special import ndtr

import urnmix as um

_DATA_SET_COUNT = 300
_REPLICATE_COUNT = 39
_UNIT_SIZE = 10


def simulate_answers(rng, row_count=1000, item_count=6, uniforms=None):
    """Return binary answers from two classes with response probabilities 0.8 and 0.2."""
    if uniforms is None:
        uniforms = rng.random((row_count, item_count + 1))
    probabilities = np.where(uniforms[:, :1] < 0.4, 0.8, 0.2)
    return (uniforms[:, 1:] < probabilities).astype(float)


def simulate_complete(rng, **shape):
    return simulate_answers(rng, **shape), {}


def simulate_random_deletion(rng, **shape):
    answers = simulate_answers(rng, **shape)
    return np.where(rng.random(answers.shape) < 0.2, np.nan, answers), {}


def simulate_skip_pattern(rng, **shape):
    answers = simulate_answers(rng, **shape)
    answers[answers[:, 0] == 0, 1] = np.nan
    return answers, {}


def simulate_dependent_deletion(rng, **shape):
    answers = simulate_answers(rng, **shape)
    rates = 0.05 + 0.25 * answers[:, :1] + 0.2 * answers[:, 1:2]
    answers[:, 2:][rng.random(answers[:, 2:].shape) < rates] = np.nan
    return answers, {}


def simulate_copies(rng, unit_size=_UNIT_SIZE, **shape):
    """Rows of one unit are copies with probability 0.1, so every cell has that correlation."""
    answers, prototypes = simulate_answers(rng, **shape), simulate_answers(rng, **shape)
    units = np.arange(len(answers)) // unit_size
    is_copy = rng.random((len(answers), 1)) < 0.1**0.5
    return np.where(is_copy, prototypes[units], answers), {"sampling_units": units}


def simulate_rare_answers(rng):
    """Clustered rows of seven items, some so rare that most patterns are never observed."""
    profiles = np.array(
        [[0.8, 0.8, 0.5, 0.3, 0.2, 0.6, 0.7], [0.2, 0.1, 0.03, 0.02, 0.02, 0.1, 0.3]]
    )
    answers, prototypes = rng.random((2, 1000, 7)) < profiles[rng.binomial(1, 0.6, (2, 1000))]
    units = np.arange(1000) // _UNIT_SIZE
    is_copy = rng.random((1000, 1)) < 0.1**0.5
    return np.where(is_copy, prototypes[units], answers) * 1.0, {"sampling_units": units}


def simulate_unit_effects(rng):
    """A Gaussian copula correlates each latent draw within units, and keeps its distribution."""
    units = np.arange(1000) // 25
    latent = 0.3**0.5 * rng.normal(size=(40, 7))[units] + 0.7**0.5 * rng.normal(size=(1000, 7))
    return simulate_answers(rng, uniforms=ndtr(latent)), {"sampling_units": units}


def simulate_complex_survey(rng):
    """Clustered rows with a skip pattern, sampled at rates that depend on their answers."""
    answers, design = simulate_copies(rng, unit_size=50, row_count=3000)
    rates = (0.25 + 0.25 * answers[:, 2] + 0.2 * answers[:, 3]) * rng.uniform(0.6, 1.4, 3000)
    answers[answers[:, 0] == 0, 1] = np.nan
    sampled = rng.random(3000) < rates
    strata, units = np.divmod(design["sampling_units"][sampled], 3)
    design = {"survey_weights": 1 / rates[sampled], "strata": strata, "sampling_units": units}
    return answers[sampled], design


SCENARIOS = {
    "Complete rows": simulate_complete,
    "Complete rows, 10 items": partial(simulate_complete, item_count=10),
    "20% of cells deleted at random": simulate_random_deletion,
    "A skip pattern": simulate_skip_pattern,
    "Deletion that depends on two items": simulate_dependent_deletion,
    "100 units of 10 rows, correlation 0.1": simulate_copies,
    "The same, 10 items": partial(simulate_copies, item_count=10),
    "The same, 7 items with rare answers": simulate_rare_answers,
    "40 units of 25 rows, latent correlation 0.3": simulate_unit_effects,
    "Informative weights, 20 strata of 3 units, a skip pattern": simulate_complex_survey,
}


def run_tests(scenario, has_dependent_pair, seed):
    """Return whether G², χ² and the pairs reject at 5%, and whether the last pair ranks first."""
    rng = np.random.default_rng(seed)
    answers, design = SCENARIOS[scenario](rng)
    if has_dependent_pair:
        is_copy = (rng.random(len(answers)) < 0.3) & ~np.isnan(answers[:, -2:]).any(1)
        answers[is_copy, -1] = answers[is_copy, -2]
    fit = um.fit_em(
        um.BernoulliMixture(2), um.read(answers, **design), effort="low", seed=1, jobs=1
    )
    result = um.goodness_of_fit(fit, replicates=_REPLICATE_COUNT, seed=seed, jobs=1)
    pairs = result.bivariate_residuals
    rejections = [*(result.tests["p"] <= 0.05), pairs["p_any"].iloc[0] <= 0.05]
    return [*rejections, rejections[-1] and list(pairs.index[0]) == fit.features[-2:]]


def measure_fit_test_sizes():
    with ProcessPoolExecutor(initializer=warnings.simplefilter, initargs=("ignore",)) as pool:
        for scenario in SCENARIOS:
            seeds = range(_DATA_SET_COUNT)
            sizes = np.mean(list(pool.map(partial(run_tests, scenario, False), seeds)), 0)
            power = np.mean(list(pool.map(partial(run_tests, scenario, True), seeds[:20])), 0)
            yield {
                "Data": scenario,
                "G²": f"{sizes[0]:.1%}",
                "χ²": f"{sizes[1]:.1%}",
                "Any pair": f"{sizes[2]:.1%}",
                "Planted pair found": f"{power[3]:.0%}",
            }
