"""Samplers against hand-written PyMC, and LOO against refits."""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

import urnmix as um
from benchmarks import datasets
from benchmarks.harness import (
    PEERS,
    format_duration,
    format_package_version,
    format_ratio,
    run_python,
    time_call,
)
from urnmix.inference.assessment.influential_observations import (
    compute_bridged_scores,
    remove_row_copies,
)
from urnmix.inference.mcmc.initialization import find_starts
from urnmix.inference.mcmc.sampler_selection import select_sampler
from urnmix.inference.parallel import executor
from urnmix.results.posterior import load_model_frame


def _compute_median_ess(draws):
    return float(np.nanmedian(az.ess(draws.to_dataset(name="values"))["values"]))


def _compute_peer_ess(draws):
    """Return the larger of the pooled and summed per-chain ESS, since peers do not relabel."""
    per_chain_sum = sum(_compute_median_ess(draws[[chain]]) for chain in range(len(draws)))
    return max(_compute_median_ess(draws), per_chain_sum)


def _measure_ess_rate(function, get_draws, repeats=3, ess=_compute_peer_ess):
    """Return the median ESS per second and the median seconds over `repeats` seeds."""
    runs = [time_call(partial(function, seed=seed)) for seed in range(1, repeats + 1)]
    ess_rates = [ess(get_draws(result)) / seconds for seconds, result in runs]
    return np.median(ess_rates), np.median([seconds for seconds, _ in runs])


def _get_components(tree):
    return tree.posterior["components"]


def _measure_nutpie(model, start, adaptations, repeats=3, **settings):
    """Return the best ESS rate among `adaptations`. Starting at a mode avoids label switching."""
    import nutpie

    points = {model[name]: value for name, value in start.items()}
    compiled = nutpie.compile_pymc_model(model, initial_points=points, **settings)
    sample = partial(nutpie.sample, compiled, chains=4, tune=400, progress_bar=False)
    return max(
        _measure_ess_rate(partial(sample, adaptation=adaptation), _get_components, repeats)
        for adaptation in adaptations
    )


def _measure_stan(unique_rows, counts, fit):
    import cmdstanpy

    prefix = PEERS / "stan"
    cmdstanpy.set_cmdstan_path(str(prefix / "bin/cmdstan"))
    cmdstanpy.utils.get_logger().disabled = True
    is_missing = unique_rows < 0
    missing = is_missing.astype(int) if is_missing.any() else np.zeros((len(unique_rows), 0))
    data = {"answers": unique_rows.clip(0), "missing": missing, "counts": counts, "K": fit.k}
    data |= dict(zip("PJM", (*unique_rows.shape, missing.shape[1])))
    start = {"weights": fit.weights, "components": fit.components.T}

    def get_draws(stan_fit):
        values = stan_fit.stan_variable("components")
        return xr.DataArray(values.reshape(4, 1000, -1), dims=("chain", "draw", "entry"))

    with tempfile.TemporaryDirectory() as directory:
        source = shutil.copy(Path(__file__).parent / "peers/classes.stan", directory)
        build = ["make", "-C", prefix / "bin/cmdstan", "STANCFLAGS=--O1", "STAN_CPP_OPTIMS=true"]
        program = f"{directory}/classes"
        command = ["micromamba", "run", "-p", prefix, *build, "STAN_NO_RANGE_CHECKS=true", program]
        subprocess.run(command, check=True, capture_output=True)
        model = cmdstanpy.CmdStanModel(stan_file=source, exe_file=program)
        sample = partial(
            model.sample, data, chains=4, inits=start, iter_warmup=400, show_progress=False
        )
        ess_rate = max(
            _measure_ess_rate(partial(sample, metric=metric), get_draws)
            for metric in ("diag_e", "dense_e")
        )
    return ".".join(map(str, cmdstanpy.cmdstan_version())), ess_rate


def _iter_ess_rows(case, peers, sample_urnmix):
    posterior = sample_urnmix(seed=0)
    ess_rate, seconds = _measure_ess_rate(sample_urnmix, _get_components, ess=_compute_median_ess)
    for name, (peer_ess_rate, peer_seconds) in peers.items():
        yield {
            "Case": case,
            "Peer": name,
            "Peer's pace": f"{peer_ess_rate:,.0f} ({format_duration(peer_seconds)})",
            "urnmix": f"{ess_rate:,.0f} ({format_duration(seconds)}, {posterior.attrs['sampler']})",
            "Ratio": format_ratio(ess_rate, peer_ess_rate),
        }


def _compare_on_table(case, table, k):
    """Yield the rows for a binary `table`, in which NaN is a missing answer."""
    import pymc as pm

    model = um.BernoulliMixture(k)
    unique_rows, counts = np.unique(np.nan_to_num(table, nan=-1), axis=0, return_counts=True)
    fit = um.fit_em(model, table, seed=1)
    with pm.Model() as peer:
        weights = pm.Dirichlet("weights", np.ones(k))
        probabilities = pm.Beta("components", 1, 1, shape=(k, table.shape[1]))
        log_complements = pm.math.log1p(-probabilities)
        intercepts = weights.log() + log_complements.sum(1)
        row_terms = pm.math.dot(1.0 * (unique_rows > 0), pm.math.logit(probabilities).T)
        if (unique_rows < 0).any():
            row_terms -= pm.math.dot(1.0 * (unique_rows < 0), log_complements.T)
        # So few items cannot underflow, so the sum over classes needs no logsumexp.
        pm.Potential(
            "likelihood", (pm.math.dot(row_terms.exp(), intercepts.exp()).log() * counts).sum()
        )
    start = {"weights": fit.weights, "components": fit.components}
    release, stan_result = _measure_stan(unique_rows, counts, fit)
    peers = {
        format_package_version("pymc"): _measure_nutpie(peer, start, ["diag", "low_rank"]),
        f"Stan {release}": stan_result,
    }
    yield from _iter_ess_rows(f"{case}, K={k}", peers, partial(um.sample, model, table))


def _load_votes():
    path = datasets.get_path("housevotes84/housevotes84.csv")
    return pd.read_csv(path).drop(columns="party").to_numpy(float)


def benchmark_table_sampler():
    table = datasets.simulate_binary_table(10_000, 10, 4)
    yield from _compare_on_table("10,000 × 10 binary", table, 4)
    for k in (3, 7):
        yield from _compare_on_table("housevotes84", _load_votes(), k)


def benchmark_text_sampler():
    import pymc as pm
    from pytensor.sparse import as_sparse_variable, structured_dot

    counts = datasets.load_flake_top_words()
    model = um.MultinomialMixture(3, 0.1)
    fit = um.fit_em(model, counts, seed=1)
    with pm.Model() as peer:
        weights = pm.Dirichlet("weights", np.ones(3))
        log_gammas = pm.Flat("log_gammas", shape=(3, 300))  # of Gamma(0.1, 1) variables
        pm.Potential("prior", (0.1 * log_gammas - log_gammas.exp()).sum())
        log_probabilities = log_gammas - pm.math.logsumexp(log_gammas, axis=1, keepdims=True)
        pm.Deterministic("components", log_probabilities.exp())
        log_likelihoods = structured_dot(
            as_sparse_variable(sparse.csr_matrix(counts, dtype=float)), log_probabilities.T
        )
        pm.Potential("likelihood", pm.math.logsumexp(weights.log() + log_likelihoods, axis=1).sum())
    start = {"weights": fit.weights, "log_gammas": np.log(30 * fit.components)}
    # A jittered start can leave a chain in a poor mode, where it takes several times as long.
    peers = {
        format_package_version("pymc"): _measure_nutpie(peer, start, ["diag"], 1, jitter_rvs=set())
    }
    case = "flake's 300 commonest words, K=3"
    yield from _iter_ess_rows(case, peers, partial(um.sample, model, counts))


def _iter_crossover_cases():
    for row_count, item_count, k in [(300, 8, 3), (3000, 8, 3), (3000, 25, 4), (3000, 50, 6)]:
        model = um.BernoulliMixture(k, 2.0)
        table = model.simulate(row_count, item_count, weights=np.full(k, 1 / k), seed=1).data
        yield f"{row_count:,} × {item_count}, {k}", um.BernoulliMixture(k), table
    yield "housevotes84, 5", um.BernoulliMixture(5), _load_votes()
    for name, item_count, k in [("gss82", 4, 3), ("election", 12, 3), ("election", 12, 6)]:
        items = pd.read_csv(datasets.get_path(f"{name}/{name}.csv")).iloc[:, :item_count]
        yield f"{name}, {k}", um.CategoricalMixture(k), items
    dentistry = um.read(datasets.get_path("dentistry/dentistry.csv"), weights="n")
    yield from ((f"dentistry, {k}", um.BernoulliMixture(k), dentistry) for k in (2, 3))


def benchmark_sampler_crossover():
    samplers = "nuts", "blocked", "gibbs"
    for sampler in samplers:  # loads the compiled code
        um.sample(um.BernoulliMixture(2), _load_votes(), sampler=sampler, draws=20, tune=20)
    for case, model, table in _iter_crossover_cases():
        row = {"Rows × items, K": case}
        for sampler in samplers:
            seconds, posterior = time_call(
                partial(um.sample, model, table, sampler=sampler, seed=1)
            )
            row[sampler] = f"{_compute_median_ess(_get_components(posterior)) / seconds:,.0f}"
        bound_model = load_model_frame(posterior).bound_model
        yield row | {"auto takes": select_sampler(bound_model, np.random.default_rng(0))}


def benchmark_multimodal_sampling():
    for name, ks in [("flake", (6, 12, 20)), ("lautenberg", (2, 3, 4, 8, 12))]:
        for k in ks:
            sample = partial(um.sample, um.MultinomialMixture(k), datasets.load_corpus(name)[0])
            runs = [time_call(partial(sample, seed=seed)) for seed in (11, 12)]
            diagnoses = [um.diagnose(posterior) for _, posterior in runs]
            max_r_hat = max(diagnosis.r_hat_log_joint for diagnosis in diagnoses)
            mean_log_joints = [diagnosis.log_joint.mean() for diagnosis in diagnoses]
            yield {
                "Corpus, K": f"{name}, {k}",
                "Trusted": f"{sum(diagnosis.trusted for diagnosis in diagnoses)} of 2",
                "Tempered": sum(bool(diagnosis.round_trips) for diagnosis in diagnoses),
                "R-hat of the log joint": f"{max_r_hat:.3f}",
                "Nats between the runs": f"{np.ptp(mean_log_joints):.1f}",
                "Longest time": format_duration(max(seconds for seconds, _ in runs)),
            }


def benchmark_loo_against_refits():
    counts = datasets.load_corpus("flake")[0]
    rows = np.random.default_rng(0).choice(602, 40, replace=False)
    rows = np.union1d(rows, np.random.default_rng(1).choice(602, 60, replace=False)[:20])
    for k in (3, 6, 12):
        posterior = um.sample(um.MultinomialMixture(k), counts, seed=1)
        model_frame = load_model_frame(posterior)
        bound_model, index = model_frame.bound_model, model_frame.data.index
        order = np.argsort(index, kind="stable")
        modal_labels = posterior["memberships"]["probability"].values.argmax(1)[order]

        def score_by_refit(
            row, bound_model=bound_model, index=index, order=order, modal_labels=modal_labels
        ):
            rng = np.random.default_rng(row)
            pattern = index[[row]]
            starts = find_starts(
                remove_row_copies(bound_model, pattern), True, "normal", rng.spawn(2)
            )[0]
            start = max(starts, key=lambda candidate: candidate.log_density)
            remaining_labels = modal_labels[order != row]
            bridged = compute_bridged_scores(
                bound_model, pattern, start, remaining_labels, 300, rng
            )
            # Bridging to the refit's own mode reduces to the unbridged mean.
            refit_labels = start.best_partitions[0].value
            return bridged[0], compute_bridged_scores(
                bound_model, pattern, start, refit_labels, 300, rng
            )[0]

        refit_scores, unbridged_scores = np.array(executor.parallel_map(score_by_refit, rows)).T
        loo_scores = um.loo(posterior, refit=True).elpd_i.values[rows]
        no_refit_scores = um.loo(posterior, refit=False).elpd_i.values[rows]
        unbridged_error = np.abs(loo_scores - unbridged_scores).mean()
        yield {
            "K": k,
            "Mean error": f"{np.abs(loo_scores - refit_scores).mean():.2f}",
            "Largest": f"{np.abs(loo_scores - refit_scores).max():.1f}",
            "Mean error with `refit=False`": f"{np.abs(no_refit_scores - refit_scores).mean():.2f}",
            "Mean gap from refits without the bridge": f"{unbridged_error:.2f}",
        }


def benchmark_sampling_memory():
    script = (
        "import urnmix as um; from benchmarks.datasets import load_corpus;"
        "print(um.sample(um.MultinomialMixture(20), load_corpus('20newsgroups')[0], "
        "seed=1).attrs['thinning']);"
        "from benchmarks.harness import get_peak_memory; print(get_peak_memory())"
    )
    seconds, output = run_python("-W", "ignore", "-c", script)
    thinning, peak_bytes = output.splitlines()
    yield {
        "Case": "20newsgroups, K=20",
        "Time": format_duration(seconds),
        "Peak": f"{int(peak_bytes) / 1e9:.2f} GB",
        "Thinning": thinning,
    }
