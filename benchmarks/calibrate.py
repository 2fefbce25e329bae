"""`make calibrate`: recovery of the true K, interval coverage and simulation-based calibration."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
from scipy import optimize, stats

import urnmix as um
from benchmarks.fit_test_sizes import measure_fit_test_sizes
from benchmarks.harness import run_all
from benchmarks.k_recovery import measure_k_on_noise, measure_k_recovery, measure_skewed_recovery
from benchmarks.share_intervals import measure_prevalence_coverage
from benchmarks.simulation import get_fast_options, map_seeds
from benchmarks.survey_intervals import measure_survey_coverage
from urnmix.models.empirical_prior import PooledPrior


def _compute_ranks(family, sampler, seed):
    """Return the fraction of draws below the true value of each label-invariant quantity."""
    model = family(3, 0.8, 1.5)
    truth = model.simulate(60, 6, length=8, seed=seed)
    posterior = um.sample(
        model, truth.data, sampler=sampler, draws=500, tune=200, chains=1, seed=seed, jobs=1
    )

    def compute_quantities(weights, components):
        first, second = components[..., 0], components[..., 1]
        means = [(weights * factor).sum(-1) for factor in (first, first * second, weights)]
        return np.array([*means, weights.min(-1), second.max(-1)])

    sampled_quantities = compute_quantities(
        posterior.posterior["weights"].values[0], posterior.posterior["components"].values[0]
    )
    return (sampled_quantities < compute_quantities(truth.weights, truth.components)[:, None]).mean(
        1
    )


def measure_calibration():
    for family in (um.MultinomialMixture, um.BernoulliMixture):
        for sampler in ("nuts", "blocked", "gibbs"):
            ranks = map_seeds(partial(_compute_ranks, family, sampler), 200)
            uniformity_p_value = min(
                stats.chisquare(np.histogram(quantity_ranks, 10, (0, 1))[0]).pvalue
                for quantity_ranks in ranks.T
            )
            covered_counts = ((ranks > 0.055) & (ranks < 0.945)).sum(0)
            coverage_p_value = min(
                stats.binomtest(int(count), len(ranks), 0.89).pvalue for count in covered_counts
            )
            passed = min(uniformity_p_value, coverage_p_value) > 0.001  # 60 tests in all
            yield {
                "Model": family.__name__,
                "Sampler": sampler,
                "Least p of uniform ranks": f"{uniformity_p_value:.3f}",
                "Coverage of 89% intervals": f"{covered_counts.min() / 200:.1%} to "
                f"{covered_counts.max() / 200:.1%}",
                "Passed": "yes" if passed else "NO",
            }


_OVERLAPPING = {"components": [[0.38] * 6, [0.62] * 6], "weights": [0.5, 0.5], "rows": 300}
_SEPARATED_COMPONENTS = [[0.2] * 8, [0.8] * 8, [0.9, 0.1] * 4]
# The fitted model, the simulating model (None if the same), and the arguments of `simulate`.
LABELLED_DESIGNS = {
    "Three classes from the prior": (
        um.BernoulliMixture(3, 1.0),
        None,
        {"rows": 150, "features": 8},
    ),
    "Three topics from the prior": (
        um.MultinomialMixture(3, 1.0),
        None,
        {"rows": 100, "features": 8, "length": 10},
    ),
    "From a prior that leaves clusters nearly empty": (
        um.BernoulliMixture(4, 0.7, 0.5),
        None,
        {"rows": 150, "features": 10},
    ),
    "Two equal classes at 0.38 and 0.62": (um.BernoulliMixture(2), None, _OVERLAPPING),
    "A third class of 2%": (
        um.BernoulliMixture(3),
        None,
        {"components": _SEPARATED_COMPONENTS, "weights": [0.6, 0.38, 0.02], "rows": 200},
    ),
    "Two classes fitted with three": (
        um.BernoulliMixture(3),
        um.BernoulliMixture(2),
        {"components": _SEPARATED_COMPONENTS[:2], "weights": [0.6, 0.4], "rows": 300},
    ),
}


def _compute_cluster_coverage(name, seed):
    """Return the interval coverage of each true cluster's weight and of its components."""
    model, simulating_model, arguments = LABELLED_DESIGNS[name]
    truth = (simulating_model or model).simulate(**arguments, seed=seed)
    sampler = ("gibbs", "nuts")[seed % 2]
    draws = um.sample(
        model, truth.data, sampler=sampler, **get_fast_options(seed) | {"tune": 200}
    ).posterior
    means = draws["components"].mean(("chain", "draw")).values
    distances = np.square(truth.components[:, None] - means).sum(2) * truth.weights[:, None]
    matched_clusters = optimize.linear_sum_assignment(distances)[1]
    coverages = []
    for variable, true_values in [("weights", truth.weights), ("components", truth.components)]:
        low, high = np.quantile(
            draws[variable].values[:, :, matched_clusters], (0.055, 0.945), (0, 1)
        )
        coverage = (
            ((low <= true_values) & (true_values <= high)).reshape(len(true_values), -1).mean(1)
        )
        coverages.append(coverage[np.argsort(-truth.weights, kind="stable")])
    return coverages


def measure_labelled_coverage():
    for name in LABELLED_DESIGNS:
        weights, components = map_seeds(partial(_compute_cluster_coverage, name), 200).mean(0)
        # A fixed truth need not be covered at the nominal rate, but must not be far below it.
        has_default_prior = LABELLED_DESIGNS[name][0].concentration is None
        passed = min(*weights, *components) >= (0.85 if has_default_prior else 0.75)
        yield {
            "Data": name,
            "Each weight, largest first": ", ".join(f"{coverage:.0%}" for coverage in weights),
            "Each cluster's components": ", ".join(f"{coverage:.0%}" for coverage in components),
            "Passed": "yes" if passed else "NO",
        }


# The model, the shape of each block of the true prior, and the range of its concentration.
DEFAULT_DESIGNS = {
    "Words": (um.MultinomialMixture(3), 1 / np.arange(1, 31)[None] ** 0.65, (0.3, 5)),
    "Balanced items": (um.BernoulliMixture(3), np.ones((12, 2)), (0.7, 1)),
    "Rare items": (um.BernoulliMixture(3), np.tile([0.92, 0.08], (30, 1)), (1, 5)),
}


def _compute_default_prior_coverage(name, is_shape_known, seed):
    """Return the coverage of 89% intervals for the components and the prior's concentration."""
    rng = np.random.default_rng(seed)
    model, shape, concentration_range = DEFAULT_DESIGNS.get(name, (um.LDA(3), None, (0.03, 0.5)))
    concentration = np.exp(rng.uniform(*np.log(concentration_range)))
    sampler = ("gibbs", "nuts")[seed % 2]
    with ExitStack() as patches:
        if name == "LDA":
            truth = um.LDA(3, concentration, 0.5).simulate(150, 60, seed=seed)
            sampler = "gibbs"
        else:
            shape = shape / shape.mean(1, keepdims=True)
            sampled_blocks = np.array(
                [[rng.dirichlet(concentration * block) for block in shape] for _ in range(3)]
            )
            components = sampled_blocks[:, 0] if name == "Words" else sampled_blocks[..., 1]
            truth = model.simulate(150, components=components, length=20, seed=seed)
        if is_shape_known and name != "LDA":  # fit with the prior that generated the data
            model = replace(model, weight_concentration=1.0)
            prior_fields = {"shape": shape.reshape(-1, 1), "limits": np.log(concentration_range)}
            patches.enter_context(
                patch.object(
                    PooledPrior, "with_totals", lambda prior, _: replace(prior, **prior_fields)
                )
            )
        options = get_fast_options(seed) | {"chains": 1, "tune": 200}
        draws = um.sample(model, truth.data, sampler=sampler, **options).posterior
    low, high = np.quantile(np.sort(draws["components"].values[0], 1), (0.055, 0.945), 0)
    true_components = np.sort(truth.components, 0)
    interval = np.quantile(draws["concentration"], (0.055, 0.945))
    return ((low <= true_components) & (true_components <= high)).mean(), interval[
        0
    ] <= concentration <= interval[1]


def measure_default_prior_coverage():
    for name in [*DEFAULT_DESIGNS, "LDA"]:
        component_coverage, concentration_coverage = map_seeds(
            partial(_compute_default_prior_coverage, name, True), 100
        ).mean(0)
        empirical_prior_coverage = component_coverage
        if name != "LDA":
            empirical_prior_coverage = map_seeds(
                partial(_compute_default_prior_coverage, name, False), 100
            )[:, 0].mean()
        is_calibrated = (
            component_coverage > 0.86
            and empirical_prior_coverage >= 0.85
            and stats.binomtest(round(100 * concentration_coverage), 100, 0.89).pvalue > 0.01
        )
        yield {
            "Data": name,
            "Shape known: components": f"{component_coverage:.0%}",
            "Shape known: strength": f"{concentration_coverage:.0%}",
            "Passed": "yes" if is_calibrated else "NO",
            "Shape from the data: components": f"{empirical_prior_coverage:.0%}",
        }


def _is_proportion_covered(rate, seed):
    """Return whether a fit's interval covers ``rate``, a group's true cluster proportion."""
    rng = np.random.default_rng(seed)
    labels = rng.random(400) < np.repeat([rate, 0.5], 200)
    data = rng.random((400, 10)) < np.where(labels, 0.85, 0.15)[:, None]
    groups = {"group": np.repeat(["one", "other"], 200)}
    fit = um.fit_em(um.BernoulliMixture(2), data, covariates=groups, effort="low", seed=1, jobs=1)
    interval = (
        um.covariate_effects(fit).shares({"group": ["one"]}).iloc[fit.components[:, 0].argmax()]
    )
    return interval["low"] <= rate <= interval["high"]


def measure_proportion_coverage():
    for rate in (0.7, 0.97, 0.995):
        covered = map_seeds(partial(_is_proportion_covered, rate), 100)
        yield {"True share in a group of 200": rate, "Coverage": f"{covered.mean():.0%}"}


if __name__ == "__main__":
    run_all(
        {
            "recovery": measure_k_recovery,
            "noise": measure_k_on_noise,
            "skewed_recovery": measure_skewed_recovery,
            "calibration": measure_calibration,
            "default_prior_coverage": measure_default_prior_coverage,
            "labelled_coverage": measure_labelled_coverage,
            "share_coverage": measure_proportion_coverage,
            "prevalence_coverage": measure_prevalence_coverage,
            "survey_coverage": measure_survey_coverage,
            "fit_test_sizes": measure_fit_test_sizes,
        }
    )
