"""Published fits of real data: poLCA's (Linzer and Lewis, 2011) and Holmes et al.'s (2012)."""

import numpy as np
import pandas as pd
import pytest
from published_tables import get_responses
from scipy import stats

import urnmix as um


@pytest.mark.parametrize(
    ("name", "k", "expected"),
    [
        ("carcinoma", 2, -317.2568),
        ("carcinoma", 3, -293.705),
        ("carcinoma", 4, -289.2858),
        ("cheating", 2, -440.0271),
    ],
)
def test_binary_tables_reach_published_log_likelihood(name, k, expected):
    for seed in range(5):
        fit = um.fit_em(um.BernoulliMixture(k), get_responses(name), estimate="ml", seed=seed)
        assert fit.log_likelihood == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize(("k", "expected"), [(1, -4407.7735), (2, -3104.6978)])
def test_house_votes_reach_reference_log_likelihood(real, k, expected):
    data = um.read(real / "housevotes84/housevotes84.csv", exclude="party")
    for seed in range(5):
        fit = um.fit_em(um.BernoulliMixture(k), data, estimate="ml", seed=seed)
        assert fit.log_likelihood == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize(("k", "expected"), [(2, -2783.268), (3, -2754.545), (4, -2746.621)])
def test_gss82_reaches_published_log_likelihood_from_ten_seeds(k, expected):
    for seed in range(10):
        fit = um.fit_em(um.CategoricalMixture(k), get_responses("gss82"), estimate="ml", seed=seed)
        assert fit.log_likelihood == pytest.approx(expected, abs=0.01)


@pytest.mark.long
def test_bic_picks_three_for_carcinoma(carcinoma):
    table = um.compare_k(um.BernoulliMixture(1), carcinoma, range(1, 5), seed=1).table
    assert table["bic"].idxmin() == 3
    assert table.loc[3, "bic"] == pytest.approx(697.1357, abs=0.001)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "items", "covariates", "complete", "k", "expected"),
    [
        ("election", 12, [], True, 1, -18647.31),
        ("election", 12, [], True, 2, -17344.92),
        ("election", 12, [], True, 3, -16714.66),
        ("election", 12, [], False, 3, -21311.536),
        ("election", 12, ["PARTY"], True, 3, -16222.32),
        ("cheating", 4, [], True, 2, -440.0271),
        ("cheating", 4, ["GPA"], True, 2, -429.6384),
    ],
)
def test_latent_classes_over_ten_seeds(real, name, items, covariates, complete, k, expected):
    frame = pd.read_csv(real / name / f"{name}.csv")
    frame = frame[[*frame.columns[:items], *covariates]]
    frame = frame.dropna() if complete else frame
    for seed in range(10):
        fit = um.fit_em(
            um.CategoricalMixture(k), frame, covariates=covariates, estimate="ml", seed=seed
        )
        assert fit.log_likelihood == pytest.approx(expected, abs=0.01)


@pytest.mark.long
def test_twins_has_four_clusters_and_a_higher_density_than_published(real, twins):
    fits = {k: um.fit_em(um.DirichletMultinomialMixture(k), twins, seed=1) for k in range(1, 8)}
    assert max(fits, key=lambda k: fits[k].log_evidence) == 4
    assert fits[1].log_evidence == pytest.approx(-39227.36, abs=0.05)

    def compute_density(weights, alpha):
        counts = twins.matrix.toarray()
        rows = np.array(
            [stats.dirichlet_multinomial.logpmf(counts, a, counts.sum(1)) for a in alpha]
        )
        prior = (stats.gamma.logpdf(alpha, 0.1, scale=10) + np.log(alpha)).sum()
        return np.logaddexp.reduce(rows + np.log(weights)[:, None]).sum() + prior

    weights = pd.read_csv(real / "twins/reference_weights.csv").query("k == 4")["pi"].to_numpy()
    alpha = pd.read_csv(real / "twins/reference_k4_alpha.csv", index_col=0).to_numpy().T
    actual = compute_density(fits[4].weights, fits[4].components * fits[4].precision[:, None])
    assert actual > compute_density(weights, alpha)


@pytest.mark.filterwarnings("ignore::urnmix.ConvergenceWarning")
@pytest.mark.long
def test_loo_prefers_overdispersion_on_twins(twins):
    quick = {"draws": 150, "tune": 150, "chains": 1, "effort": "low", "seed": 1}
    table = um.compare_models(
        plain=um.sample(um.MultinomialMixture(4), twins, **quick),
        bursty=um.sample(um.DirichletMultinomialMixture(1), twins, **quick),
    )
    assert table.index[0] == "bursty"
    assert table.loc["plain", "elpd_diff"] < -5 * table.loc["plain", "dse"]
