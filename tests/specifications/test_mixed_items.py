"""Mixed and dependent items, against SciPy and PyMC."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from cases import compile_pymc_logp
from hypothesis import given
from hypothesis import strategies as st
from reference.enumeration import compute_max_standardized_error
from scipy import stats
from scipy.special import logsumexp

import urnmix as um

ITEMS = {"visits": "poisson", "bmi": "normal"}


def simulate_patients(row_count=300, seed=0, missing_rate=0.08):
    rng = np.random.default_rng(seed)
    labels = (rng.random(row_count) < 0.35).astype(int)
    columns = {
        "visits": rng.poisson(np.array([1.5, 6])[labels]),
        "smokes": rng.random(row_count) < np.array([0.2, 0.7])[labels],
        "bmi": rng.normal(np.array([23, 30])[labels], np.array([2, 3])[labels]),
        "mood": np.array(["bad", "fair", "good"])[rng.binomial(2, np.array([0.8, 0.3])[labels])],
        "drinks": (rng.random(row_count) < np.array([0.3, 0.6])[labels]).astype(int),
    }
    frame = pd.DataFrame(columns).astype({"smokes": int})
    return frame.mask(rng.random(frame.shape) < missing_rate), labels


def compute_scipy_scores(fit, frame):
    components = pd.DataFrame(fit.components, columns=fit.features)
    log_weights = np.log(fit.weights)
    moods = (
        components.filter(like="mood=")
        .rename(columns=lambda name: name[5:])
        .T.reindex(frame["mood"])
    )
    terms = [
        stats.poisson.logpmf(frame[["visits"]], components["visits"]),
        stats.norm.logpdf(frame[["bmi"]], components["bmi"], fit.sds[:, 0]),
        *(stats.bernoulli.logpmf(frame[[name]], components[name]) for name in ("smokes", "drinks")),
        np.log(moods),
    ]
    return logsumexp(log_weights + np.nansum(terms, 0), 1)


@pytest.fixture(scope="module")
def fitted():
    frame, labels = simulate_patients()
    return frame, labels, um.fit_em(um.MixedMixture(2, items=ITEMS), frame, seed=1)


def test_scores_match_scipy_on_new_rows_after_saving(fitted, tmp_path):
    frame, labels, fit = fitted
    um.save(fit, tmp_path / "fit.nc")
    fit = um.load(tmp_path / "fit.nc")
    new_rows = simulate_patients(40, 1, 0.3)[0]
    np.testing.assert_allclose(
        fit.score_samples(new_rows.iloc[:, ::-1]), compute_scipy_scores(fit, new_rows), atol=1e-9
    )
    assert fit.log_likelihood == pytest.approx(compute_scipy_scores(fit, frame).sum())
    assert np.mean(fit.labels == labels) > 0.95 and fit.n_parameters == 1 + 2 * 7
    np.testing.assert_allclose(fit.sds[:, 0], [2, 3], rtol=0.15)


def build_pymc_point(model, fit):
    """Return the transformed values of the free variables of `model` at `fit.parameters`."""
    family = fit.model_frame.bound_model.family
    values = {"weights": fit.weights}
    for part, log_parameters, _ in family._iter_factors(fit.parameters[1:]):
        table = np.exp(log_parameters.T)
        kind = type(part).__name__
        if kind == "Normal":
            values |= {
                "standard_means": log_parameters.T[:, :1],
                "standard_variances": table[:, 1:],
            }
        elif kind == "Categorical":
            lengths = np.diff(part.bounds)
            for level_count in set(lengths):
                columns = table[:, np.repeat(lengths, lengths) == level_count]
                values[f"items_with_{level_count}_levels"] = columns.reshape(fit.k, -1, level_count)
        else:
            values["rates" if kind == "Poisson" else "joint_0"] = table
    point = {}
    for variable in (rv for rv in model.free_RVs if rv.name != "labels"):
        value = pm.math.constant(values[variable.name])
        transform = model.rvs_to_transforms[variable]
        value = transform.forward(value, *variable.owner.inputs) if transform else value
        point[model.rvs_to_values[variable].name] = value.eval(mode="FAST_COMPILE")
    return point


@pytest.mark.parametrize("estimate", ["map", "map-simplex"])
def test_objective_matches_pymc_logp_in_both_forms(estimate):
    frame = simulate_patients(6, 3, 0.15)[0]
    jacobian = estimate == "map"
    model = um.MixedMixture(
        2, 1.5, 2.0, items=ITEMS | {"mood": "categorical"}, dependent=[("mood", "smokes")]
    )
    fit = um.fit_em(model, frame, estimate=estimate, seed=1)
    marginalized_model = model.to_pymc(frame)
    latent_model = model.to_pymc(frame, marginalize=False)
    point = build_pymc_point(marginalized_model, fit)
    joint_logp = compile_pymc_logp(latent_model, jacobian)
    assert fit.log_posterior == pytest.approx(
        compile_pymc_logp(marginalized_model, jacobian)(point), abs=1e-7
    )
    terms = [
        joint_logp(point | {"labels": np.array(z)}) for z in itertools.product([0, 1], repeat=6)
    ]
    assert fit.log_posterior == pytest.approx(logsumexp(terms), abs=1e-6)


def test_gradient_is_zero_at_optimum_and_matches_finite_difference():
    model = um.MixedMixture(3, items=ITEMS, dependent=[("mood", "smokes")])
    fit = um.fit_em(model, simulate_patients()[0], effort="low", seed=1)
    bound_model = fit.model_frame.bound_model
    unnormalized, direction = np.random.default_rng(0).normal(size=(2, bound_model.size, 3))

    def compute_density(step):
        return bound_model.compute_log_density(
            bound_model.normalize_parameters(unnormalized + step * direction)
        )

    finite_difference = (compute_density(1e-5)[0] - compute_density(-1e-5)[0]) / 2e-5
    assert (compute_density(0)[1] * direction).sum() == pytest.approx(finite_difference, rel=1e-6)
    assert np.abs(bound_model.compute_log_density(fit.parameters)[1]).max() < 1e-2
    np.testing.assert_allclose(
        bound_model.pack_parameters(fit.variables), fit.parameters, atol=1e-9
    )


@given(st.floats(-8, 8), st.floats(-1e3, 1e3))
def test_fit_is_invariant_to_shift_and_scale(fitted, power, shift):
    frame, _, fit = fitted
    rescaled = frame.assign(bmi=(frame["bmi"] + shift) * 10**power)
    rescaled_fit = um.fit_em(fit.model, rescaled, start=fit.responsibilities)
    np.testing.assert_allclose(rescaled_fit.responsibilities, fit.responsibilities, atol=1e-4)
    np.testing.assert_allclose(rescaled_fit.sds / 10**power, fit.sds, rtol=1e-4)


@pytest.mark.parametrize("estimate", ["map", "ml"])
def test_tied_values_do_not_collapse_variance(estimate):
    frame = simulate_patients()[0]
    frame["bmi"] = frame["bmi"].round().where(np.arange(300) % 3 > 0, 25)
    fit = um.fit_em(um.MixedMixture(4, items=ITEMS), frame, estimate=estimate, effort="low", seed=1)
    assert fit.sds.min() > 0.28 and np.diff(fit.trace).min() > -1e-8


def test_single_cluster_posterior_matches_conjugate_posterior():
    frame = simulate_patients(25, missing_rate=0)[0]
    posterior = um.sample(
        um.MixedMixture(1, items=ITEMS), frame, draws=600, tune=200, chains=2, seed=1
    )
    draws = posterior["posterior"]
    visits = frame["visits"]
    variance = (25 + 0.04) / 25 * frame["bmi"].var(ddof=0)  # the mean of InverseGamma(13.5, 12.52)
    exact = [(visits.sum() + 1) / (25 + 1 / visits.mean()), frame["bmi"].mean(), variance]
    series = [draws["components"].sel(feature=name) for name in ITEMS] + [draws["sds"][..., 0] ** 2]

    assert (
        compute_max_standardized_error(np.dstack([variable.values for variable in series]), exact)
        < 4
    )
    assert (
        compute_max_standardized_error(
            np.dstack([variable.values for variable in series]), np.multiply(exact, 1.05)
        )
        > 4
    )


@pytest.mark.long
def test_comparison_checks_and_report_support_mixed_items(fitted, tmp_path):
    frame, _, fit = fitted
    one_cluster, two_clusters = (
        um.sample(fit.model.with_k(k), frame, draws=200, tune=150, chains=2, seed=1) for k in (1, 2)
    )
    assert um.compare_models(one=one_cluster, two=two_clusters).index[0] == "two"
    assert um.check(two_clusters).passed and not um.check(one_cluster).passed
    description = um.describe(two_clusters, frame)
    np.testing.assert_allclose(description.means["bmi"], [23, 30], atol=0.7)
    assert "bmi=over" in description.top(1)[0] + description.top(1)[1] and "bmi (sd)" in str(
        description
    )
    assert "visits=" in um.report(fit, frame, tmp_path / "page.html").read_text()
    assert um.goodness_of_fit(fit, replicates=20).bivariate_residuals["p_any"].min() > 0.05


def test_invalid_mixed_items_raise_with_hint():
    frame = simulate_patients(missing_rate=0)[0]
    for items, table, message in [
        (ITEMS | {"bmi": "poisson"}, frame, "'bmi', row 1.*whole numbers"),
        ({"visits": "binary"}, frame, "binary item 'visits' has the values"),
        ({}, frame.assign(bmi=frame["bmi"].round(), visits=0), "'bmi' has .* whole numbers"),
        (ITEMS, frame.assign(bmi=20.5), "fewer than two values"),
    ]:
        with pytest.raises(um.DataError, match=message):
            um.fit_em(um.MixedMixture(2, items=items), um.read(table, include=list(table)))
    with pytest.raises(um.DataError, match="binary and categorical items only"):
        um.fit_em(um.MixedMixture(2, items=ITEMS, dependent=[("bmi", "mood")]), frame)


def test_dependent_pair_matches_joint_item_and_marginalizes_missing_values():
    frame = simulate_patients(missing_rate=0)[0][["smokes", "drinks"]].astype(int)
    frame[["a", "b", "c"]] = (
        simulate_patients(missing_rate=0)[1][:, None]
        + np.random.default_rng(1).normal(size=(300, 3)) / 2
        > 0.5
    ) * 1
    joined = frame.assign(smokes=2 * frame["smokes"] + frame["drinks"]).drop(columns="drinks")
    fit = um.fit_em(um.BernoulliMixture(2, dependent=[("smokes", "drinks")]), frame, seed=1)
    categorical_fit = um.fit_em(um.CategoricalMixture(2, 1.0), joined, seed=1)
    assert (
        fit.log_posterior == pytest.approx(categorical_fit.log_posterior) and fit.n_parameters == 13
    )
    np.testing.assert_allclose(
        fit.components[:, 0], categorical_fit.components[:, 2:4].sum(1), atol=1e-5
    )
    completed_scores = [fit.score_samples(frame[:9].assign(smokes=value)) for value in (0, 1)]
    np.testing.assert_allclose(
        fit.score_samples(frame[:9].assign(smokes=np.nan)), logsumexp(completed_scores, 0)
    )
