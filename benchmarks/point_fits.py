"""EM against other packages, and urnmix's search against EM from random starts."""

import tempfile
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

import urnmix as um
from benchmarks import datasets
from benchmarks.harness import (
    build_comparison_row,
    format_duration,
    format_package_version,
    run_peer,
    run_r,
    time_call,
    time_warm_call,
)
from urnmix.inference.em.optima import count_at_best


def _compare_with_stepmix(case, table, model, measurement, starts, deduplicate=True, **settings):
    from stepmix.stepmix import StepMix

    def fit_peer():
        rows, weights = datasets.count_unique_rows(table) if deduplicate else (table, None)
        common_options = {"random_state": 1, "progress_bar": 0}
        estimator = StepMix(
            model.k, measurement=measurement, n_init=starts, **common_options, **settings
        )
        return estimator.fit(rows, sample_weight=weights)

    peer_seconds, peer_fit = time_warm_call(fit_peer)
    seconds, fit = time_warm_call(partial(um.fit_em, model, table, estimate="ml", seed=1), 5)
    qualities = f"{peer_fit.score(table) * len(table):,.2f}", f"{fit.log_likelihood:,.2f}"
    name = f"{format_package_version('stepmix')}, {starts} {'starts' if starts > 1 else 'start'}"
    if deduplicate:
        name += ", on patterns"
    if settings:
        name += ", from k-means"
    return build_comparison_row(case, name, peer_seconds, seconds, *qualities)


def benchmark_latent_classes():
    bernoulli = um.BernoulliMixture
    digits = datasets.load_corpus("mnist5k")[0].toarray()
    yield _compare_with_stepmix(
        "mnist5k, K=10", digits, bernoulli(10), "binary", 5, deduplicate=False
    )
    yield _compare_with_stepmix(
        "200,000 × 12, K=5",
        datasets.simulate_binary_table(200_000, 12, 5),
        bernoulli(5),
        "binary",
        5,
    )
    separable_table = datasets.simulate_binary_table(20_000, 60, 7)
    yield _compare_with_stepmix(
        "20,000 × 60, K=7", separable_table, bernoulli(7), "binary", 5, deduplicate=False
    )
    yield _compare_with_stepmix(
        "The same",
        separable_table,
        bernoulli(7),
        "binary",
        1,
        deduplicate=False,
        init_params="kmeans",
    )
    is_class_item = np.arange(15) % 3 == np.arange(3)[:, None]
    separated = bernoulli(3).simulate(
        2000, components=np.where(is_class_item, 0.9, 0.1), weights=[0.5, 0.3, 0.2], seed=1
    )
    yield _compare_with_stepmix(
        "2,000 × 15, well separated, K=3",
        separated.data.matrix.toarray(),
        bernoulli(3),
        "binary",
        5,
    )
    votes = (
        pd.read_csv(datasets.get_path("election/election.csv")).iloc[:, :12].dropna().astype(int)
    )
    case = "election, K=3"
    model = um.CategoricalMixture(3)
    yield _compare_with_stepmix(case, votes.to_numpy() - 1, model, "categorical", 10)
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        votes.to_csv(file.name, index=False)
        peer_seconds, peer_log_likelihood, release = run_peer("polca", file.name, model.k, 10)
    seconds, fit = time_warm_call(partial(um.fit_em, model, votes, estimate="ml", seed=1), 5)
    qualities = f"{float(peer_log_likelihood):,.2f}", f"{fit.log_likelihood:,.2f}"
    yield build_comparison_row(
        case, f"polca {release}, 10 starts", float(peer_seconds), seconds, *qualities
    )


def _run_r_on_counts(counts, script):
    with tempfile.NamedTemporaryFile(suffix=".txt") as file:
        np.savetxt(file.name, counts, "%d")
        return run_r(f'x <- as.matrix(read.table("{file.name}")); set.seed(1); {script}')


def benchmark_r_packages():
    counts = datasets.load_corpus("flake")[0]
    release, peer_seconds, peer_quality = _run_r_on_counts(
        counts.toarray(),
        "library(mixtools); t <- system.time(l <- replicate(3, multmixEM(x, k=3)$loglik))[3];"
        'cat("\\n", format(packageVersion("mixtools")), t / 3, format(max(l), nsmall=2), "\\n")',
    )
    model = um.MultinomialMixture(3)
    for case, effort in [("flake, K=3", "normal"), ('The same, at `effort="low"`', "low")]:
        seconds, fit = time_warm_call(
            partial(um.fit_em, model, counts, estimate="ml", effort=effort, seed=1), 5
        )
        qualities = f"{float(peer_quality):,.0f} (best of 3)", f"{fit.log_likelihood:,.0f}"
        yield build_comparison_row(
            case, f"mixtools {release}, one start", float(peer_seconds), seconds, *qualities
        )

    twins = um.read(datasets.get_path("twins/twins.csv"), id="sample", exclude="phenotype")
    release, peer_seconds, *parameter_fields = _run_r_on_counts(
        twins.matrix.toarray(),
        "library(DirichletMultinomial); t <- system.time(f <- parallel::mclapply(7:1, "
        "dmn, count=x, mc.cores=2, mc.preschedule=FALSE))[3]; "
        "cat(format(packageVersion('DirichletMultinomial')), t, unlist(lapply(rev(f), "
        "function(g) c(mixturewt(g)$pi, fitted(g)))), '\\n')",
    )
    peer_parameters = np.array(parameter_fields, float)
    dense = twins.matrix.toarray()
    peer_quality = 0.0

    def compute_log_posterior(weights, alpha):
        log_likelihoods = [
            stats.dirichlet_multinomial.logpmf(dense, cluster_alpha, dense.sum(1))
            for cluster_alpha in alpha
        ]
        log_prior = (stats.gamma.logpdf(alpha, 0.1, scale=10) + np.log(alpha)).sum()
        return (
            np.logaddexp.reduce(np.array(log_likelihoods) + np.log(weights)[:, None]).sum()
            + log_prior
        )

    for k in range(1, 8):
        peer_quality += compute_log_posterior(
            peer_parameters[:k], peer_parameters[k : k * 131].reshape(k, 130)
        )
        peer_parameters = peer_parameters[k * 131 :]

    def fit_urnmix():
        fits = [um.fit_em(um.DirichletMultinomialMixture(k), twins, seed=1) for k in range(1, 8)]
        return fits, [fit.log_evidence for fit in fits]

    seconds, (fits, _) = time_warm_call(fit_urnmix, 1)
    urnmix_quality = sum(
        compute_log_posterior(fit.weights, fit.components * fit.precision[:, None]) for fit in fits
    )
    case = "twins, K=1–7; summed log posterior"
    peer = f"DirichletMultinomial {release}, 2 cores"
    yield build_comparison_row(
        case, peer, float(peer_seconds), seconds, f"{peer_quality:,.0f}", f"{urnmix_quality:,.0f}"
    )


def _compute_log_posterior(fit):
    constant = fit.model_frame.bound_model.constant
    return (
        fit.log_likelihood
        - constant
        + 0.1 * np.log(fit.components).sum()
        + np.log(fit.weights).sum()
    )


def _measure_median_score_and_time(model, counts, measure, **settings):
    runs = [
        time_call(partial(um.fit_em, model, counts, seed=seed, **settings)) for seed in range(3)
    ]
    return np.median([[measure(fit), seconds] for seconds, fit in runs], 0)


def benchmark_search():
    for name, k in [("flake", 3), ("reuters_r8", 8), ("searchsnippets", 8), ("20newsgroups", 20)]:
        counts = datasets.load_corpus(name)[0]
        model = um.MultinomialMixture(k, 0.1)
        seconds, random_start_fit = time_call(
            partial(um.fit_em, model, counts, search="random", restarts=10, seed=1)
        )
        results = [
            (_compute_log_posterior(random_start_fit), seconds),
            *(
                _measure_median_score_and_time(model, counts, _compute_log_posterior, effort=effort)
                for effort in ("low", "normal")
            ),
        ]
        cells = [f"{score:,.0f} in {format_duration(seconds)}" for score, seconds in results]
        yield dict(
            zip(
                ["Corpus, K", "Best of 10 random starts", "Low effort", "Default"],
                [f"{name}, {k}", *cells],
            )
        )


def benchmark_seed_agreement():
    twins = um.read(datasets.get_path("twins/twins.csv"), id="sample", exclude="phenotype")
    for name, k in [("lautenberg", 8), ("senate", 30), ("flake", 12), ("twins", 4)]:
        model = (um.DirichletMultinomialMixture if name == "twins" else um.MultinomialMixture)(k)
        data = twins if name == "twins" else datasets.load_corpus(name)[0]
        fits = [um.fit_em(model, data, seed=seed) for seed in range(20, 26)]
        log_posteriors = [fit.log_posterior for fit in fits]
        pairs = combinations([fit.labels for fit in fits], 2)
        agreement = np.mean([adjusted_rand_score(*pair) for pair in pairs])
        yield {
            "Data, K": f"{name}, {k}",
            "Mean ARI between seeds": f"{agreement:.2f}",
            "Seeds at the best optimum": f"{count_at_best(log_posteriors)} of 6",
            "Nats from best to worst": f"{np.ptp(log_posteriors):,.1f}",
            "Time": format_duration(np.median([fit.seconds for fit in fits])),
        }


def benchmark_agreement_with_classes():
    for name, k, prior in [
        ("20newsgroups", 20, ()),
        ("reuters_r8", 8, ()),
        ("searchsnippets", 8, ()),
        ("googlenews_t", 500, (0.1, 0.1)),
        ("tweet", 500, (0.1, 0.1)),
    ]:
        counts, classes = datasets.load_corpus(name)

        def compute_nmi(fit, classes=classes):
            return normalized_mutual_info_score(classes, fit.labels)

        score, seconds = _measure_median_score_and_time(
            um.MultinomialMixture(k, *prior), counts, compute_nmi
        )
        baseline = um.fit_em(um.KMeans(len(set(classes)), tfidf=True), counts, seed=1)
        yield {
            "Corpus, K": f"{name}, {k}",
            "Prior": "both concentrations 0.1" if prior else "defaults",
            "NMI": f"{score:.3f}",
            "Time": format_duration(seconds),
            "k-means on tf-idf, at the true K": f"{compute_nmi(baseline):.3f}",
        }
