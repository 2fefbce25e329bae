"""Validation of PyMC models that are built without `to_pymc`. None of them is sampled."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import urnmix as um
from urnmix.fitting.inference_data_groups import add_pymc_inference_groups
from urnmix.fitting.pymc_row_matching import find_additional_outcomes
from urnmix.fitting.pymc_validation import bind_pymc_model
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.pymc_backend.optimization import (
    NonFiniteDensityError,
    PositionInitializer,
    select_best_run,
)
from urnmix.results.posterior import get_convergence

MODEL = um.BernoulliMixture(2, 1.0)
ROWS = np.random.default_rng(1).integers(0, 2, (40, 3))
UNIQUE_ROWS, COUNTS = np.unique(ROWS, axis=0, return_counts=True)


def declare_default_priors():
    return pm.Dirichlet("weights", np.ones(2)), pm.Beta("components", 1, 1, shape=(2, 3))


def compute_log_likelihoods(rows, weights, probabilities):
    cluster_log_likelihoods = pm.logp(pm.Bernoulli.dist(probabilities), rows[:, None]).sum(-1)
    return pm.math.logsumexp(pt.log(weights) + cluster_log_likelihoods, -1)


def declare_likelihood(rows, weights, probabilities):
    pm.CustomDist(
        "y",
        weights,
        probabilities,
        logp=compute_log_likelihoods,
        signature="(k),(k,d)->(d)",
        observed=rows,
    )


def build_and_bind_model(declare_model, model=MODEL, data=ROWS):
    with pm.Model() as user_model:
        declare_model()
    return bind_pymc_model(model.encode_data(data), user_model)


def assert_memberships(binding, get_weights, factor=1.0):
    point = binding.graph.add_deterministics(binding.graph.test_points[0])
    probabilities = factor * point["components"]
    joint = get_weights(point) * np.where(ROWS[:, None], probabilities, 1 - probabilities).prod(-1)
    responsibilities = binding.model_frame.expand_rows(binding.run_e_step(point).responsibilities)
    np.testing.assert_allclose(responsibilities, joint / joint.sum(1, keepdims=True))


def test_memberships_use_group_prevalence_when_weights_are_its_mean():
    group = np.arange(40) % 3

    def declare_model():
        prevalence = pm.Dirichlet("prevalence", np.ones((3, 2)))
        pm.Deterministic("weights", prevalence.mean(0))
        probabilities = pm.Beta("components", 1, 1, shape=(2, 3))
        pm.Potential("rows", compute_log_likelihoods(ROWS, prevalence[group], probabilities))

    assert_memberships(
        build_and_bind_model(declare_model), lambda point: point["prevalence"][group]
    )


def test_likelihood_that_ignores_weights_has_no_memberships():
    def declare_model():
        weights, probabilities = declare_default_priors()
        declare_likelihood(ROWS, np.array([0.5, 0.5]), probabilities)
        pm.Potential("evenness", pt.log(weights).sum())

    likelihood = build_and_bind_model(declare_model).likelihood
    assert likelihood.has_scores and not likelihood.has_memberships


@pytest.mark.parametrize("step", [1, -1])
def test_a_potential_may_list_unique_rows_in_any_order(step):
    def declare_model():
        weights, probabilities = declare_default_priors()
        pm.Potential(
            "rows",
            COUNTS[::step]
            * compute_log_likelihoods(UNIQUE_ROWS[::step], weights, 0.9 * probabilities),
        )

    assert_memberships(build_and_bind_model(declare_model), lambda point: point["weights"], 0.9)


def test_a_potential_without_the_multinomial_coefficient_matches_the_builtin_likelihood():
    counts = np.random.default_rng(1).poisson(3, (12, 3))

    def declare_model():
        weights = pm.Dirichlet("weights", np.ones(2))
        log_probabilities = counts @ pt.log(pm.Dirichlet("components", np.ones((2, 3)))).T
        pm.Potential("rows", pm.math.logsumexp(pt.log(weights) + log_probabilities, 1).sum())

    assert (
        build_and_bind_model(
            declare_model, um.MultinomialMixture(2, 1.0), counts
        ).model_frame.pymc_role
        == "prior"
    )


def test_counts_of_unique_rows_may_be_the_observed_variable():
    def declare_model():
        pm.Multinomial(
            "table",
            40,
            pt.exp(compute_log_likelihoods(UNIQUE_ROWS, *declare_default_priors())),
            observed=COUNTS,
        )

    assert not build_and_bind_model(declare_model).likelihood.has_scores


def declare_ordered_variable_without_initval():
    pm.Normal("level", shape=2, transform=pm.distributions.transforms.ordered)
    declare_likelihood(ROWS, *declare_default_priors())


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Data in y contains missing")
@pytest.mark.parametrize(
    ("message", "declare_model"),
    [
        (
            "other rows",
            lambda: pm.Potential(
                "rows", compute_log_likelihoods(ROWS[::-1], *declare_default_priors())
            ),
        ),
        (
            "other rows",
            lambda: pm.Potential(
                "rows", compute_log_likelihoods(ROWS[:30], *declare_default_priors())
            ),
        ),
        ("in another order", lambda: declare_likelihood(1 - ROWS, *declare_default_priors())),
        ("no likelihood", declare_default_priors),
        ("increasing initval", declare_ordered_variable_without_initval),
        ("imputes", lambda: pm.Bernoulli("y", 0.5, observed=np.ma.masked_equal(ROWS, 1))),
    ],
)
def test_bind_raises_for_invalid_model(message, declare_model):
    with pytest.raises(um.DataError, match=message):
        build_and_bind_model(declare_model)


def test_bind_raises_for_hmm_built_on_different_sequences():
    sequences = [list("aab"), list("abb"), list("bba")] * 2
    model = um.HMM(2)
    with pytest.raises(um.DataError, match="other rows"):
        bind_pymc_model(model.encode_data(sequences[::-1]), model.to_pymc(sequences))


def test_clusters_are_exchangeable_along_the_dimension_of_the_weights():
    def declare_model():
        pm.modelcontext(None).add_coords({"class": range(2), "item": range(3)})
        weights = pm.Dirichlet("weights", np.ones(2), dims="class")
        declare_likelihood(ROWS, weights, pm.Beta("components", 1, 1, dims=("class", "item")))

    assert not build_and_bind_model(declare_model).graph.exchangeability_classes.any()


@pytest.mark.parametrize("lower_bound", [0.25, 0.999])
def test_a_constraint_on_one_cluster_prevents_relabelling(lower_bound):
    def declare_model():
        weights, probabilities = declare_default_priors()
        declare_likelihood(ROWS, weights, probabilities)
        pm.Potential("constraint", pt.switch(probabilities[0, 0] > lower_bound, 0, -np.inf))

    assert build_and_bind_model(declare_model).graph.exchangeability_classes.any()


def test_ties_between_symmetric_modes_are_broken_deterministically():
    def declare_model():
        first_weight = pm.Beta("first_weight", 1, 1)
        weights = pm.Deterministic("weights", pt.stack([first_weight, 1 - first_weight]))
        declare_likelihood(ROWS, weights, pm.Beta("components", 1, 1, shape=(2, 3)))

    graph = build_and_bind_model(declare_model).graph
    runs = [Optimum(graph.origin + offset, [-5 - 1e-6 * offset], True) for offset in (-1, 1)]
    assert select_best_run(graph, runs) is runs[1]
    with pytest.raises(NonFiniteDensityError, match="not finite at any start"):
        select_best_run(graph, [Optimum(graph.origin, [-1e100], False)])


def test_optimization_starts_at_the_em_mode_and_fixes_the_learned_concentration():
    model = um.MultinomialMixture(2)
    corpus = model.simulate(40, 200, seed=1).data
    binding = bind_pymc_model(model.encode_data(corpus), model.to_pymc(corpus))
    graph = binding.graph
    bound_model = binding.bound_model
    rng = np.random.default_rng(1)
    mode = um.fit_em(model, corpus, effort="low", seed=1)
    (start,) = PositionInitializer(graph, bound_model).build_initial_positions(mode.parameters, rng)
    variables = graph.add_deterministics(graph.to_values(start))
    np.testing.assert_allclose(variables["components"], mode.components, 1e-6)
    assert variables["concentration"] == pytest.approx(mode.concentration, 1e-3)
    assert (~graph.optimized_mask).sum() == 1


@pytest.fixture(scope="module")
def idata():
    return um.sample(MODEL, ROWS, sampler="gibbs", draws=100, tune=20, chains=2, seed=1)


def test_compare_models_raises_when_observed_variables_differ(idata):
    def declare_model():
        declare_likelihood(ROWS, *declare_default_priors())
        pm.Normal("age", pm.Normal("mean"), observed=np.linspace(-1, 1, 40))

    binding = build_and_bind_model(declare_model)
    extended_idata = idata.copy()
    (extended_idata.attrs["further_outcomes"],) = find_additional_outcomes(
        binding.model_frame, binding.likelihood
    )
    with pytest.raises(um.DataError, match="also observes age"):
        um.compare_models(idata, extended_idata)


def test_convergence_diagnostics_include_user_variables(idata):
    unmixed_idata = idata.copy()
    noise = np.random.default_rng(1).normal([[0], [9]], 1, (2, 100))
    unmixed_idata["own_variables"] = xr.Dataset({"scale": (("chain", "draw"), noise)})
    assert get_convergence(unmixed_idata.sel(draw=slice(10, None))).r_hat > 1.5


def test_complete_raises_for_a_flat_prior_before_sampling():
    with pm.Model() as user_model:
        pm.Flat("level")
        declare_likelihood(ROWS, *declare_default_priors())
    with pytest.raises(um.DataError, match="flat prior"):
        um.sample(MODEL, ROWS, pymc_model=user_model, complete=True, draws=10**8)


def test_a_model_with_an_initval_can_be_completed():
    with pm.Model() as user_model:
        level = pm.Normal("level", initval=0.5)
        pm.Normal("y", level, observed=[0.0, 1.0])
    draws = xr.Dataset({"level": (("chain", "draw"), [[0.0, 1.0]])}, {"chain": [0], "draw": [0, 1]})
    tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs={"seed": 1}), "posterior": draws})
    assert (
        "log_prior" in add_pymc_inference_groups(tree, user_model)
        and user_model.initial_point()["level"] == 0.5
    )


def test_a_series_prior_is_aligned_by_name():
    levels = {"z": 5, "x": 1, "y": 2}
    names = ["ill", "well"]
    assert um.CategoricalMixture(2, prior={"item": pd.Series(levels)}).prior == {"item": levels}
    by_name = um.BernoulliMixture(names, weight_concentration=pd.Series({"well": 9, "ill": 1}))
    assert by_name.weight_concentration == (1, 9)
    with pytest.raises(um.DataError, match="Each number in prior="):
        um.BernoulliMixture(2, prior={"item": [(9, 1), 3]})
