"""Coverage of the intervals of `prevalence`."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import urnmix as um

# The base mixing weights in each of two conditions.
BASE_WEIGHTS = np.array([[0.5, 0.3, 0.15, 0.05], [0.3, 0.3, 0.25, 0.15]])
# Group count, rows per group (if negative, minus the mean of a geometric distribution), κ, and
# the probability of an item in its associated class (None for word counts).
DESIGNS = {
    "12 groups of 100 documents": (12, 100, 3.0, None),
    "12 alike groups of 100 documents": (12, 100, 1e4, None),
    "40 unequal groups of about 25 documents": (40, -25, 1.5, None),
    "300 groups of 4, overlapping classes": (300, 4, 2.0, 0.75),
    "30 groups of 40, overlapping classes": (30, 40, 3.0, 0.75),
    "1,200 rows without groups, overlapping classes": (1200, 1, 1e4, 0.75),
}


def _draw_group_weights(conditions, concentration, rng):
    unnormalized_weights = BASE_WEIGHTS[conditions] * rng.gamma(
        concentration, size=(len(conditions), 4)
    )
    return unnormalized_weights / unnormalized_weights.sum(1, keepdims=True)


def _compute_coverage(design, seed):
    group_count, group_size, concentration, probability = DESIGNS[design]
    rng = np.random.default_rng(seed)
    truth = np.array(
        [
            _draw_group_weights(np.full(20_000, condition), concentration, rng).mean(0)
            for condition in (0, 1)
        ]
    )
    conditions = np.arange(group_count) % 2
    group_indices = np.repeat(
        np.arange(group_count),
        group_size if group_size > 0 else rng.geometric(-1 / group_size, group_count),
    )
    labels = rng.multinomial(
        1, _draw_group_weights(conditions, concentration, rng)[group_indices]
    ).argmax(1)
    if probability is None:
        model = um.MultinomialMixture(4)
        components = rng.dirichlet(np.full(100, 0.3), 4)
        rows = rng.multinomial(40, components[labels])
    else:
        is_class_item = np.arange(16) % 4 == np.arange(4)[:, None]
        model = um.BernoulliMixture(4)
        components = np.where(is_class_item, probability, 1 - probability)
        rows = rng.random((len(labels), 16)) < components[labels]
    data = um.read(rows, groups=group_indices if group_size != 1 else None)
    fit = um.fit_em(model, data, effort="low", seed=1, jobs=1)
    order = ((fit.components[None] - components[:, None]) ** 2).sum(2).argmin(1)
    result = um.prevalence(fit, by=conditions[group_indices], jobs=1)
    low, high = result.table[["low", "high"]].to_numpy().T.reshape(2, 2, 4)[..., order]
    contrast_low, contrast_high = result.contrast(0, 1)[["low", "high"]].to_numpy().T[:, order]
    differences = truth[0] - truth[1]
    return ((low <= truth) & (truth <= high)).mean(), (
        (contrast_low <= differences) & (differences <= contrast_high)
    ).mean()


def measure_prevalence_coverage():
    for design in DESIGNS:
        with ProcessPoolExecutor() as pool:
            proportion_coverage, contrast_coverage = np.mean(
                list(pool.map(partial(_compute_coverage, design), range(100))), 0
            )
        yield {
            "Data": design,
            "Shares": f"{proportion_coverage:.0%}",
            "Contrasts": f"{contrast_coverage:.0%}",
        }
