"""Results for a user-defined PyMC model match those of PyMC and ArviZ."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from cases import parametrize_all_families, simulate_separated_clusters
from published_tables import get_tuberculin_counts
from scipy import stats
from warning_filters import ignore_pareto_k

import urnmix as um

pytestmark = pytest.mark.filterwarnings("ignore:Numba will use object mode")
FAST_OPTIONS = {"draws": 300, "tune": 300, "chains": 2, "seed": 1}
COMPONENT_DIMS = ("cluster", "feature")
QUADRATURE_NODES, QUADRATURE_WEIGHTS = np.polynomial.hermite_e.hermegauss(15)
MODEL = um.BernoulliMixture(2, 1.0)
ROWS = MODEL.simulate(120, weights=[0.6, 0.4], components=[[0.85] * 5, [0.2] * 5], seed=1).data


def build_random_effect():
    """Return probit item probabilities at each quadrature node, and the nodes' weights."""
    level = pm.Normal("level", 0, 2, dims=COMPONENT_DIMS)
    effect_sd = pm.HalfNormal("random_effect_sd", 1)
    probabilities = pm.math.invprobit(level + effect_sd * QUADRATURE_NODES[:, None, None])
    return probabilities * (1 - 2e-12) + 1e-12, QUADRATURE_WEIGHTS


@pytest.fixture(scope="module")
def random_effect_results(dentistry):
    user_model = MODEL.to_pymc(dentistry, components=build_random_effect)
    fit = um.fit_em(MODEL, dentistry, pymc_model=user_model, effort="low", seed=1)
    idata = um.sample(MODEL, dentistry, pymc_model=user_model, **FAST_OPTIONS)
    return fit, idata


@pytest.mark.long
def test_the_random_effect_ranks_first_on_dentistry(dentistry, random_effect_results):
    table = um.compare_models(
        effect=random_effect_results[1], baseline=um.sample(MODEL, dentistry, **FAST_OPTIONS)
    )
    assert list(table.index) == ["effect", "baseline"]
    np.testing.assert_allclose(table["elpd"], [-7437.2, -7476.6], atol=2)
    assert um.loo(random_effect_results[1]).elpd == pytest.approx(
        az.loo(random_effect_results[1]).elpd
    )


@pytest.mark.long
def test_memberships_and_checks_use_the_user_likelihood(dentistry, random_effect_results, tmp_path):
    fit, idata = random_effect_results
    probabilities = stats.norm.cdf(
        fit.variables["level"] + fit.variables["random_effect_sd"] * QUADRATURE_NODES[:, None, None]
    )
    rows = dentistry.matrix.toarray()[:, None, None]
    joint = np.einsum(
        "iqk,q,k->ik",
        stats.bernoulli.pmf(rows, probabilities).prod(-1),
        QUADRATURE_WEIGHTS / QUADRATURE_WEIGHTS.sum(),
        fit.weights,
    )
    np.testing.assert_allclose(fit.responsibilities, joint / joint.sum(1, keepdims=True), atol=1e-6)
    assert fit.log_likelihood == pytest.approx(dentistry.weights @ np.log(joint.sum(1)))
    assert um.compare_em_mcmc(fit, idata).agreement > 0.8 and "random_effect_sd" in str(fit)
    assert (
        um.check(idata).passed and not um.check(um.sample(MODEL, dentistry, **FAST_OPTIONS)).passed
    )
    for name, result in {"fit": fit, "posterior": idata}.items():
        um.save(result, tmp_path / name)
        assert str(um.describe(um.load(tmp_path / name))) == str(um.describe(result))


@pytest.mark.long
def test_unsupported_operations_raise_an_error_that_names_pymc_model(
    dentistry, random_effect_results, tmp_path
):
    fit, idata = random_effect_results
    assert (fit.predict(dentistry) == fit.labels).all()
    # A saved result does not keep the function that rebuilds the model.
    um.save(fit, tmp_path / "fit.nc")
    um.save(idata, tmp_path / "posterior.nc")
    for operation in (
        lambda: um.load(tmp_path / "fit.nc").predict(dentistry),
        lambda: um.stability(um.load(tmp_path / "posterior.nc")),
        lambda: um.check_prior(fit),
        lambda: fit.bic,
    ):
        with pytest.raises(um.DataError, match="pymc_model"):
            operation()


@pytest.mark.long
def test_em_with_a_user_prior_matches_find_map():
    def build_hierarchical_prior():
        mean = pm.Normal("mean", [1.0, -1.0], 1, dims="cluster")
        return pm.math.sigmoid(pm.Normal("odds", mean[:, None], 0.5, dims=COMPONENT_DIMS))

    user_model = MODEL.to_pymc(ROWS, components=build_hierarchical_prior)
    fit = um.fit_em(
        MODEL, ROWS, pymc_model=user_model, estimate="map-simplex", effort="low", seed=1
    )
    mode = pm.find_MAP(model=user_model, progressbar=False)
    for name in ("weights", "components", "mean"):
        np.testing.assert_allclose(fit.variables[name], mode[name], atol=2e-3)
    assert (np.diff(fit.trace) > -1e-8).all() and (fit.predict(ROWS) == fit.labels).all()


def build_custom_model(rows, a, b):
    """Return a mixture built without `to_pymc`, whose likelihood has an extra error rate."""
    with pm.Model() as model:
        weights = pm.Dirichlet("weights", np.ones(2))
        probabilities = pm.Beta("components", a, b, shape=(2, rows.shape[1]))
        error_rate = pm.Beta("error_rate", 2, 20)
        pm.Deterministic("first", probabilities[0, 0])

        def compute_logp(value, weights, probabilities):
            cluster_log_likelihoods = pm.logp(pm.Bernoulli.dist(probabilities), value[:, None]).sum(
                -1
            )
            return pm.math.logsumexp(pm.math.log(weights) + cluster_log_likelihoods, -1)

        pm.CustomDist(
            "y",
            weights,
            probabilities * (1 - error_rate),
            logp=compute_logp,
            signature="(k),(k,d)->(d)",
            observed=rows,
        )
    return model


@pytest.mark.long
@ignore_pareto_k
def test_loo_of_a_custom_likelihood_matches_pymc_sample():
    user_model = build_custom_model(ROWS.matrix.toarray(), 1, 1)
    idata = um.sample(MODEL, ROWS, pymc_model=user_model, seed=1)
    pymc_idata = pm.sample(
        model=user_model,
        chains=2,
        random_seed=1,
        progressbar=False,
        compute_convergence_checks=False,
    )
    actual = um.loo(idata)
    expected = az.loo(pm.compute_log_likelihood(pymc_idata, model=user_model, progressbar=False))
    assert (actual.elpd, actual.p) == pytest.approx((expected.elpd, expected.p), abs=0.6)
    assert float(az.rhat(idata)["components"].max()) < 1.02
    np.testing.assert_array_equal(
        idata.posterior["first"], idata.posterior["components"][:, :, 0, 0]
    )
    with pytest.raises(um.DataError, match="gave none"):
        um.check(idata)


@pytest.mark.long
@pytest.mark.parametrize("positive_cluster", [0, 1])
def test_clusters_with_different_priors_are_not_relabelled(positive_cluster):
    data = um.read(get_tuberculin_counts(), weights="n", exclude="population")
    a = np.where(np.arange(2) == positive_cluster, 9, 1)[:, None]
    user_model = MODEL.to_pymc(
        data, components=lambda: pm.Beta("components", a, 10 - a, dims=COMPONENT_DIMS)
    )
    idata = um.sample(MODEL, data, pymc_model=user_model, **FAST_OPTIONS | {"chains": 4})
    np.testing.assert_allclose(
        idata.posterior["components"][:, :, positive_cluster].mean("draw"), 0.97, atol=0.02
    )


def test_sample_raises_for_invalid_pymc_models():
    rows = ROWS.matrix.toarray()
    invalid_models = {
        "discrete variable.*'labels'": MODEL.to_pymc(rows, marginalize=False),
        "built on other rows": MODEL.to_pymc(rows[::-1]),
        "other rows": build_custom_model(rows[:100], 1, 1),
        "on other rows": build_custom_model(rows[::-1], 1, 1),
        "must have the shape": MODEL.with_k(3).to_pymc(rows),
    }
    for message, user_model in invalid_models.items():
        with pytest.raises(um.DataError, match=message):
            um.sample(MODEL, rows, pymc_model=user_model)
    with pytest.raises(um.DataError, match=r"\(cluster, feature\)"):
        MODEL.to_pymc(rows, components=lambda: pm.Beta("one", 1, 1))


@pytest.mark.long
def test_compare_k_uses_the_user_model():
    def build_user_model(k):
        return MODEL.with_k(k).to_pymc(
            ROWS, components=lambda: pm.Beta("components", 2, 2, dims=COMPONENT_DIMS)
        )

    sweep = um.compare_k(MODEL, ROWS, pymc_model=build_user_model, effort="low", **FAST_OPTIONS)
    assert sweep.best_k == 2 and list(sweep.table.index) == [1, 2, 3] and "K=2" in str(sweep)
    expected = um.loo(um.sample(um.BernoulliMixture(2, 2.0), ROWS, **FAST_OPTIONS))
    assert sweep.table.loc[2, "elpd"] == pytest.approx(expected.elpd, abs=1)


@parametrize_all_families
def test_pymc_workflow_runs_on_the_marginalized_model(family):
    data = simulate_separated_clusters(family, 30)[0]
    model = family(2).to_pymc(data)
    compile_options = {"compile_kwargs": {"mode": "FAST_COMPILE"}}
    prior = pm.sample_prior_predictive(20, model=model, random_seed=1, **compile_options)
    assert prior.prior_predictive["observed"].shape == (1, 20, *data.shape)
    tree = az.from_dict(
        {"posterior": {name: variable.values for name, variable in prior.prior.items()}}
    )
    log_likelihood = pm.compute_log_likelihood(
        tree, model=model, progressbar=False, **compile_options
    ).log_likelihood
    model_frame = family(2).encode_data(data)
    first_draw = {name: variable.values[0, 0] for name, variable in prior.prior.items()}
    bound_model = model_frame.bound_model
    state = bound_model.e_step(bound_model.pack_parameters(first_draw), rows=True)
    expected = model_frame.expand_rows(state.row_log_likelihoods)
    np.testing.assert_allclose(log_likelihood["observed"][0, 0], expected, rtol=1e-6)
    predictive = pm.sample_posterior_predictive(
        tree, model=model, progressbar=False, **compile_options
    ).posterior_predictive
    if family.kind == "counts":
        assert (predictive["observed"].sum("feature") == data.sum(1)).all()


def test_to_pymc_warns_that_a_large_corpus_has_no_observed_variable():
    corpus = um.MultinomialMixture(2).simulate(600, 10_000, seed=1).data
    with pytest.warns(
        um.DataWarning, match="predictive sampling and compute_log_likelihood do not"
    ):
        assert not um.MultinomialMixture(2, 0.1).to_pymc(corpus).observed_RVs
