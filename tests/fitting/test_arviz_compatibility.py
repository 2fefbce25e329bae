"""ArviZ functions give the same results for `um.sample` and `pm.sample` output."""

from datetime import date

import arviz as az
import numpy as np
import pymc as pm
import pytest
from matplotlib import pyplot
from scipy import stats
from warning_filters import ignore_pareto_k

import urnmix as um

pytestmark = pytest.mark.filterwarnings("ignore:Numba will use object mode")
# The priors differ by cluster, so that `pm.sample` and `um.sample` label the clusters identically.
PRIOR = {str(item): {"high": (8, 2), "low": (2, 8)} for item in range(5)}
MODEL = um.BernoulliMixture(["high", "low"], weight_concentration=2, prior=PRIOR)
DATA = (
    um.BernoulliMixture(2)
    .simulate(60, weights=[0.6, 0.4], components=[[0.85] * 5, [0.2] * 5], seed=1)
    .data
)


@pytest.fixture(scope="module")
def trees():
    """Return the posteriors from `um.sample` and `pm.sample`, in that order."""
    with MODEL.to_pymc(DATA):
        pymc_idata = pm.sample(random_seed=1, chains=4, progressbar=False)
        pm.compute_log_likelihood(pymc_idata, progressbar=False)
        pm.stats.compute_log_prior(pymc_idata, progressbar=False)
        pm.sample_posterior_predictive(
            pymc_idata, extend_inferencedata=True, progressbar=False, random_seed=1
        )
        pymc_idata.update(pm.sample_prior_predictive(random_seed=1))
    return um.sample(MODEL, DATA, sampler="nuts", complete=True, seed=1), pymc_idata


STATISTICS = {
    "summary": (lambda tree: az.summary(tree, kind="stats", round_to="none"), 0.015),
    "hdi": (lambda tree: az.hdi(tree)["components"], 0.03),
    "rhat": (lambda tree: az.rhat(tree)["components"], 0.01),
    "ess": (lambda tree: np.log(az.ess(tree)["weights"]), 1.5),
    "mcse": (lambda tree: az.mcse(tree)["weights"], 0.001),
    "bfmi": (lambda tree: az.bfmi(tree)["energy"].mean(), 0.3),
    "loo": (lambda tree: [az.loo(tree).elpd, az.loo(tree).p], 0.3),
    "psense": (lambda tree: az.psense_summary(tree, round_to=5)[["prior", "likelihood"]], 0.04),
    "prior": (lambda tree: tree["prior"]["components"].mean(("chain", "draw")), 0.03),
    "log_prior": (lambda tree: [tree["log_prior"][name].mean() for name in ("weights",)], 0.05),
    "predictive": (
        lambda tree: tree["posterior_predictive"]["observed"].mean(("chain", "draw", "row")),
        0.01,
    ),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_statistics_match_pymc_sample(trees, name):
    statistic, tolerance = STATISTICS[name]
    np.testing.assert_allclose(
        *(np.asarray(statistic(tree), float) for tree in trees), atol=tolerance
    )


@pytest.mark.parametrize(
    "name",
    [
        "trace",
        "dist",
        "trace_dist",
        "rank",
        "forest",
        "ess",
        "autocorr",
        "prior_posterior",
        "psense_dist",
        "pair",
    ],
)
def test_arviz_parameter_plots_accept_the_posterior(trees, name):
    assert getattr(az, f"plot_{name}")(trees[0], var_names="weights") is not None
    pyplot.close("all")


@pytest.mark.parametrize("name", ["energy", "ppc_dist", "ppc_tstat"])
def test_arviz_fit_plots_accept_the_posterior(trees, name):
    assert getattr(az, f"plot_{name}")(trees[0]) is not None
    pyplot.close("all")


def test_loo_pit_is_uniform_for_the_true_model(trees):
    values = az.loo_pit(trees[0]["by_row"])["observed"]
    assert stats.kstest(values, "uniform").pvalue > 0.01
    assert az.plot_loo_pit(trees[0]["by_row"]) is not None


def test_loo_matches_arviz_and_is_accepted_by_its_plots(trees):
    actual = um.loo(trees[0])
    expected = az.loo(trees[1])
    assert (actual.elpd, actual.p) == pytest.approx((expected.elpd, expected.p), abs=0.4)
    assert az.plot_khat(actual) is not None
    assert az.plot_compare(az.compare({"urnmix": trees[0], "pymc": trees[1]})) is not None
    pyplot.close("all")


def test_intervals_use_arviz_ci_prob(trees):
    with az.rc_context({"stats.ci_prob": 0.95}):
        actual = um.diagnose(trees[0]).clusters
        expected = az.eti(trees[0])["weights"]
        np.testing.assert_allclose(actual[["2.5%", "97.5%"]], expected)
        np.testing.assert_allclose(um.describe(trees[0]).clusters["weight_low"], expected[:, 0])


@ignore_pareto_k
def test_diagnose_and_loo_use_only_the_draws_of_a_slice():
    idata = um.sample(
        um.DirichletMultinomialMixture(1), [[5, 1, 0], [2, 2, 2], [0, 4, 1]] * 10, seed=1
    )
    sliced = idata.sel(draw=slice(0, 19))
    assert (
        um.diagnose(sliced).n_draws == 80 and um.diagnose(sliced).ess < 200 < um.diagnose(idata).ess
    )
    actual = um.loo(sliced, refit=False)
    expected = az.loo(sliced)
    assert actual.good_k == pytest.approx(expected.good_k) and actual.good_k < 0.7
    assert actual.elpd == pytest.approx(expected.elpd, abs=0.02)


def test_sample_ignores_arviz_sample_dims():
    with az.rc_context({"data.sample_dims": ["sample"]}):
        idata = um.sample(MODEL, DATA, sampler="nuts", complete=True, seed=1)
        assert um.loo(idata).elpd < 0 and list(az.rcParams["data.sample_dims"]) == ["sample"]
    assert idata["posterior"]["weights"].dims == ("chain", "draw", "cluster")


def test_a_pymc_model_may_have_tuples_and_dates_as_coordinates(tmp_path):
    coords = {"pair": [(1, 2), (3, 4)], "day": [date(2020, 1, 1), date(2020, 1, 2)]}
    with MODEL.to_pymc(DATA) as pymc_model:
        for name, labels in coords.items():
            pymc_model.add_coord(name, labels)
            pm.Normal(f"{name}_effect", dims=name)
    idata = um.sample(MODEL, DATA, pymc_model=pymc_model, complete=True, chains=2, seed=1)
    for group in ("posterior", "prior"):
        assert {name: idata[group][name].values.tolist() for name in coords} == coords
    um.save(idata, tmp_path / "posterior.nc")
    loaded = um.load(tmp_path / "posterior.nc")["posterior"]
    assert loaded["pair"].values.tolist() == coords["pair"] == list(pymc_model.coords["pair"])
    assert loaded["day"].values.tolist() == ["2020-01-01", "2020-01-02"]
