"""Small data sets and helpers for the tests that run on every family."""

from functools import cache

import numba
import numpy as np
import pytest

import urnmix as um

NAN = np.nan
TINY_DATA = {
    um.MultinomialMixture: np.array(
        [[3, 0, 1, 0], [2, 1, 0, 0], [0, 1, 3, 0], [0, 0, 2, 2], [0, 0, 2, 2], [1, 1, 0, 1.0]]
    ),
    um.BernoulliMixture: np.array(
        [[1, 1, 0, 0], [1, NAN, 0, 0], [0, 0, 1, 1], [0, 0, 1, 1], [NAN, 1, 1, 0], [1, 1, 0, NAN]]
    ),
    um.CategoricalMixture: np.array(
        [[0, 1, 2], [0, NAN, 2], [2, 0, 0], [1, 0, 1], [1, 0, 1], [NAN, 1, 0]]
    ),
}
CONJUGATE_FAMILIES = list(TINY_DATA)
FAMILIES = [*CONJUGATE_FAMILIES, um.DirichletMultinomialMixture]
TINY_DATA[um.DirichletMultinomialMixture] = TINY_DATA[um.MultinomialMixture] * [1, 1, 9, 1]

parametrize_all_families = pytest.mark.parametrize(
    "family", FAMILIES, ids=lambda family: family.__name__
)
parametrize_conjugate_families = pytest.mark.parametrize(
    "family", CONJUGATE_FAMILIES, ids=lambda family: family.__name__
)


def simulate_separated_clusters(family, row_count=150, k=3, seed=0, feature_count=12):
    """Return a dense array simulated from `k` well-separated clusters, and the simulation."""
    is_cluster_feature = np.arange(feature_count) % k == np.arange(k)[:, None]
    options = {"weights": np.arange(2 * k, k, -1) / np.arange(2 * k, k, -1).sum(), "seed": seed}
    if family is um.BernoulliMixture:
        truth = family(k).simulate(
            row_count, components=np.where(is_cluster_feature, 0.92, 0.08), **options
        )
    elif family is um.CategoricalMixture:
        modal_levels = (np.arange(feature_count) + np.arange(k)[:, None]) % 3
        is_modal_level = modal_levels[..., None] == np.arange(3)
        probabilities = np.where(is_modal_level, 0.8, 0.1).reshape(k, -1)
        truth = family(k).simulate(
            row_count, [3] * feature_count, components=probabilities, **options
        )
    else:
        word_weights = np.where(is_cluster_feature, 10.0, 1.0)
        if family is um.DirichletMultinomialMixture:
            options["precision"] = 25
        probabilities = word_weights / word_weights.sum(1, keepdims=True)
        truth = family(k).simulate(row_count, components=probabilities, length=30, **options)
    return truth.data.matrix.toarray().astype(float), truth


def build_model_frame(model, data):
    """Return the model frame of `model` and `data`, with empirical priors learned."""
    return model.encode_data(data).estimate_priors()


def convert_fit_to_point(model, fit):
    """Return the parameters of `fit` as a point in the transformed space of the PyMC `model`."""
    import pymc as pm

    values = dict(fit.variables)
    level_counts = np.array([len(item_levels) for item_levels in fit.levels.values()])
    if "precision" in values:
        values["alpha"] = fit.components * fit.precision[:, None]
    if fit.model.kind == "levels":
        for level_count in set(level_counts):
            columns = np.repeat(level_counts, level_counts) == level_count
            probabilities = fit.components[:, columns].reshape(fit.k, -1, level_count)
            values[f"items_with_{level_count}_levels"] = probabilities
    if "coefficients" in values:
        values["effects"] = fit.parameters[: fit.coefficients.shape[1]]
    return {
        model.rvs_to_values[rv].name: model.rvs_to_transforms[rv]
        .forward(pm.math.constant(values[rv.name]), *rv.owner.inputs)
        .eval(mode="FAST_COMPILE")
        for rv in model.free_RVs
        if rv.name != "labels"
    }


def compile_pymc_logp(model, jacobian=True):
    """Return the log density function of the PyMC `model`, compiled without optimization."""
    return model.compile_logp(jacobian=jacobian, mode="FAST_COMPILE")


@cache
def as_kernel(function):
    """Return a compiled function that Python can call, also if `function` is a subroutine."""
    return numba.njit(function.py_func, error_model="numpy")
