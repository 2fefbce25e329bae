"""Blocked Gibbs sampling. Each test must also detect a sampler of another posterior."""

import numpy as np
import pandas as pd
import pytest
from cases import build_model_frame, simulate_separated_clusters
from hypothesis import given
from hypothesis import strategies as st
from reference.enumeration import compute_max_standardized_error, compute_mcse
from scipy import stats
from scipy.special import softmax
from warning_filters import ignore_short_chains

import urnmix as um
from urnmix.inference.mcmc import blocked_gibbs
from urnmix.inference.mcmc.convergence import compute_r_hat_and_ess
from urnmix.inference.parallel.progress import ignore_progress

MAX_Z_SCORE = 4.5  # Monte Carlo standard errors


def run_chain(chain_class, bound_model, draw_count, seed=0):
    rng = np.random.default_rng(seed)
    chain = chain_class(bound_model, bound_model.draw_prior(rng), rng)
    draws, log_densities = chain.draw_parameters(draw_count + 100, 1, ignore_progress)
    return draws[100:], log_densities[100:]


@pytest.mark.parametrize(
    "chain_class", [blocked_gibbs.BlockedChain, blocked_gibbs.CompiledBlockedChain]
)
def test_large_pattern_counts_give_the_posterior_on_a_grid(chain_class):
    """One item in two clusters with different priors: three parameters, and counts of 70 and 30."""
    data = um.read({"item": [1, 0], "n": [70, 30]}, weights="n")
    points = (np.arange(90) + 0.5) / 90
    weight, first, second = np.meshgrid(points, points, points, indexing="ij")
    probability = weight * first + (1 - weight) * second
    log_density = stats.beta.logpdf(first, 12, 3) + stats.beta.logpdf(second, 3, 6)
    masses = softmax(log_density + 70 * np.log(probability) + 30 * np.log1p(-probability))
    expected = [(masses * values).sum() for values in (weight, first, second)]

    def compute_error(first_prior):
        model = um.BernoulliMixture(2, prior={"item": {0: first_prior, 1: (3, 6)}})
        draws = np.exp(run_chain(chain_class, build_model_frame(model, data).bound_model, 8000)[0])
        return compute_max_standardized_error(draws[None, :, [0, 2, 2], [0, 0, 1]], expected)

    assert compute_error((12, 3)) < MAX_Z_SCORE < compute_error((12, 5))


@pytest.mark.parametrize("row_count", [60, 3000])  # 3000 rows use lookup tables
def test_compiled_log_density_is_that_of_nuts(row_count):
    matrix = simulate_separated_clusters(um.BernoulliMixture, row_count, feature_count=24)[0]
    bound_model = build_model_frame(um.BernoulliMixture(3), matrix).with_hyperpriors().bound_model
    assert bound_model.family.samples_concentration
    draws, log_densities = run_chain(blocked_gibbs.CompiledBlockedChain, bound_model, 3)
    expected = [bound_model.compute_log_density(draw)[0] for draw in draws]
    np.testing.assert_allclose(log_densities, expected, rtol=1e-10)


def test_dirichlet_multinomial_step_gives_the_posterior_on_a_grid():
    rows = np.array([[40, 3], [17, 0], [90, 25], [0, 0], [16, 1]])
    alpha = np.exp(np.stack(np.meshgrid(*[np.linspace(-9, 6, 300)] * 2), -1).reshape(-1, 2))
    log_density = (stats.gamma.logpdf(alpha, 0.4, scale=10) + np.log(alpha)).sum(1)
    for row in rows[rows.any(1)]:
        log_density += stats.dirichlet_multinomial.logpmf(row, alpha, row.sum())
    expected = softmax(log_density) @ np.hstack([np.log(alpha), np.log(alpha) ** 2])

    def compute_error(concentration):
        model = um.DirichletMultinomialMixture(1, concentration, rate=0.1)
        bound_model = build_model_frame(model, rows).bound_model
        log_alpha = run_chain(blocked_gibbs.BlockedChain, bound_model, 6000)[0][:, 1:, 0]
        return compute_max_standardized_error(np.hstack([log_alpha, log_alpha**2])[None], expected)

    assert compute_error(0.4) < MAX_Z_SCORE < compute_error(0.6)


def simulate_case(case):
    """Return a function from a concentration to a model, and its data."""
    rng = np.random.default_rng(3)
    labels = (np.arange(40) % 3 == 0).astype(int)
    columns = {name: rng.random(40) < 0.12 + 0.76 * labels for name in "abcde"}
    frame = pd.DataFrame(columns).astype(float)
    if case == "mixed":
        frame = frame.assign(n=rng.poisson(1 + 5 * labels), x=rng.normal(4 * labels))
        settings = {"items": {"n": "poisson", "x": "normal"}, "dependent": [("a", "b")]}
        frame = frame.mask(rng.random(frame.shape) < 0.2)
        return lambda value: um.MixedMixture(2, value, **settings), frame
    if case == "groups":
        data = um.read(frame.assign(site=np.arange(40) % 4), groups="site")
    else:
        data = um.read(frame.assign(code=np.where(np.arange(40) < 9, labels, -1)), known="code")
    return lambda value: um.BernoulliMixture(2, value), data


@ignore_short_chains
@pytest.mark.parametrize("case", ["mixed", "groups", "known labels"])
def test_blocked_gibbs_agrees_with_nuts(case):
    build_model, data = simulate_case(case)

    def sample_series(sampler, concentration):
        draws = um.sample(
            build_model(concentration), data, sampler=sampler, draws=700, tune=150, chains=1, seed=1
        ).posterior
        names = [name for name in ("weights", "components", "sds") if name in draws]
        return np.concatenate([draws[name].values.reshape(1, 700, -1) for name in names], 2)

    reference = sample_series("nuts", 1.0)

    def compute_error(concentration):
        series = sample_series("blocked", concentration)
        errors = np.hypot(compute_mcse(series), compute_mcse(reference))
        return (np.abs(series.mean((0, 1)) - reference.mean((0, 1))) / errors).max()

    assert compute_error(1.0) < MAX_Z_SCORE < compute_error(2.0)


@given(st.integers(1, 4), st.integers(8, 41), st.sampled_from([0, 1, 8]))
def test_r_hat_and_ess_equal_arviz_also_with_ties(chain_count, draw_count, decimals):
    from arviz_stats.base import array_stats

    steps = np.random.default_rng(draw_count).normal(size=(chain_count + 1, draw_count, 3))
    series = steps.cumsum(1).round(decimals)
    axes = {"chain_axis": 0, "draw_axis": 1}
    expected = array_stats.rhat(series, **axes).max(), array_stats.ess(series, **axes).min()
    np.testing.assert_allclose(compute_r_hat_and_ess(series), expected, rtol=1e-9)
