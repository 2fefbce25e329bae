"""Timings on large and unusually shaped data, and a roofline analysis of the E-step."""

import tempfile
import tracemalloc
from functools import partial

import numba
import numpy as np
from scipy import sparse

import urnmix as um
from benchmarks.harness import format_duration, get_peak_memory, time_call, time_warm_call
from urnmix.inference.parallel import executor
from urnmix.kernels import simd


def _simulate_documents(row_count, seed, word_count=50_000, k=50):
    model = um.MultinomialMixture(k, 0.05)
    topics = model.simulate(1, word_count, seed=0).components
    return model.simulate(
        row_count, components=topics, weights=np.full(k, 1 / k), seed=seed
    ).data.matrix


def _time_iteration(fit):
    bound_model = fit.model_frame.bound_model
    return time_warm_call(
        lambda: bound_model.m_step(bound_model.e_step(fit.parameters), fit.parameters, "map")
    )[0]


def benchmark_one_process():
    for row_count in (100_000, 1_000_000):
        counts = _simulate_documents(row_count, 1)
        matrix_bytes = counts.data.nbytes + counts.indices.nbytes + counts.indptr.nbytes
        tracemalloc.start()
        seconds, fit = time_call(partial(um.fit_em, um.MultinomialMixture(50), counts, seed=1))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield {
            "Documents": f"{row_count:,}",
            "Matrix": f"{matrix_bytes / 1e6:,.0f} MB",
            "Peak beyond it": f"{peak_bytes / 1e6:,.0f} MB",
            "Fit": format_duration(seconds),
            "An iteration": format_duration(_time_iteration(fit)),
        }


def benchmark_shards():
    from distributed import Client, LocalCluster

    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalCluster(**settings) as cluster,
        Client(cluster) as client,
    ):
        for shard_index in range(40):
            sparse.save_npz(
                f"{directory}/{shard_index:02}.npz",
                _simulate_documents(125_000, shard_index),
                compressed=False,
            )
        fit_shards = partial(
            um.fit_em, um.MultinomialMixture(50), um.read_shards(directory), client=client, seed=1
        )
        seconds, fit = time_call(fit_shards)
        peak_bytes = max(client.run(get_peak_memory).values())
        local_fit = um.fit_em(
            um.MultinomialMixture(50), _simulate_documents(1_000_000, 1), start=fit
        )
        slowdown = fit.seconds_per_iteration / (5 * _time_iteration(local_fit))
        yield {
            "Case": f"{fit.n_observations:,} documents on 2 workers",
            "Fit": f"{format_duration(seconds)}, {len(fit.trace)} iterations",
            "An iteration": format_duration(fit.seconds_per_iteration),
            "Its cost a row, against one process": f"{slowdown:.2f}×",
            "Its traffic": f"{fit.traffic / 1e6:.0f} MB",
            "A worker's peak": f"{peak_bytes / 1e9:.2f} GB",
        }


@numba.njit(nogil=True)
def _multiply_add(table, repeats):
    a = b = c = d = e = f = g = h = simd.load(table, 0, 0)
    for _ in range(repeats):
        a, b, c, d = a * 0.9 + 1.0, b * 0.8 + 1.0, c * 0.7 + 1.0, d * 0.6 + 1.0
        e, f, g, h = e * 0.5 + 1.0, f * 0.4 + 1.0, g * 0.3 + 1.0, h * 0.2 + 1.0
    return simd.reduce_sum(a + b + c + d + e + f + g + h)


@numba.njit(nogil=True)
def _sum_rows(table, repeats):
    first_sum = second_sum = simd.fill(0.0)
    for _ in range(repeats):
        for row in range(len(table)):
            first_sum, second_sum = second_sum + simd.load(table, row, 0), first_sum
    return simd.reduce_sum(first_sum + second_sum)


def benchmark_roofline():
    peak_flops = 128 * 10**7 / time_warm_call(partial(_multiply_add, simd.zeros(1, 8), 10**7))[0]
    for word_count, k in [(500, 8), (5000, 16), (50_000, 48)]:
        counts = _simulate_documents(200_000, 1, word_count, k)
        table = simd.zeros(word_count * k // 8, 8) + 1
        repeats = 10**9 // table.nbytes
        bandwidth = repeats * table.nbytes / time_warm_call(partial(_sum_rows, table, repeats))[0]
        fit = um.fit_em(um.MultinomialMixture(k, 0.1), counts, effort="low", seed=1)
        with executor.limit_threads(1):
            seconds = time_warm_call(partial(fit.model_frame.bound_model.e_step, fit.parameters))[0]
        # An entry reads K coefficients, and reads and writes one SIMD vector of statistics.
        bytes_per_second = counts.nnz * (8 * k + 128 + 8) / seconds
        flops = counts.nnz * 2 * (k + 8) / seconds
        yield {
            "Words, K": f"{word_count:,}, {k}",
            "An entry": f"{seconds / counts.nnz * 1e9:.1f} ns",
            "Bytes a second": f"{bytes_per_second / 1e9:.0f} GB of {bandwidth / 1e9:.0f} "
            f"({bytes_per_second / bandwidth:.0%})",
            "Operations a second": f"{flops / 1e9:.0f} G of {peak_flops / 1e9:.0f} "
            f"({flops / peak_flops:.0%})",
        }


def benchmark_data_shapes():
    """Time the main functions on data shapes that were not used for tuning."""
    multinomial = um.MultinomialMixture
    bernoulli = um.BernoulliMixture
    rng = np.random.default_rng(0)
    complete_table = bernoulli(5).simulate(5000, 40, seed=1).data.matrix.toarray()
    dirichlet_multinomial = um.DirichletMultinomialMixture(3)
    categorical = um.CategoricalMixture(4)
    hmm = um.HMM(4, 0.5, 0.5)
    cases = {
        "tiny: 30 × 5 items": (bernoulli(2), bernoulli(2).simulate(30, 5, seed=1).data),
        "many rows: 300,000 × 16 items": (
            bernoulli(4),
            bernoulli(4).simulate(300_000, 16, seed=1).data,
        ),
        "half missing: 5,000 × 40 items": (
            bernoulli(5),
            np.where(rng.random(complete_table.shape) < 0.5, np.nan, complete_table),
        ),
        "3,000 × 20 five-level items": (
            categorical,
            categorical.simulate(3000, [5] * 20, seed=1).data,
        ),
        "wide: 2,000 × 100,000 words": (
            multinomial(5),
            multinomial(5, 0.01).simulate(2000, 100_000, length=100, seed=1).data,
        ),
        "long: 200 rows of 100,000 tokens": (
            multinomial(4),
            multinomial(4, 0.5).simulate(200, 3000, length=100_000, seed=1).data,
        ),
        "K=200: 5,000 × 2,000 words": (
            multinomial(200),
            multinomial(200, 0.05).simulate(5000, 2000, length=30, seed=1).data,
        ),
        "bursty: 500 × 60 taxa": (
            dirichlet_multinomial,
            um.DirichletMultinomialMixture(3, 0.5, rate=1)
            .simulate(500, 60, length=2000, seed=1)
            .data,
        ),
        "LDA: 2,000 × 3,000 words": (
            um.LDA(10),
            um.LDA(10).simulate(2000, 3000, length=100, seed=1).data,
        ),
        "HMM: 500 × 40 steps": (hmm, hmm.simulate(500, 8, length=40, seed=1).data),
    }
    for title, (model, data) in cases.items():
        um.fit_em(model.with_k(2), data, effort="low", max_iterations=2, seed=1)
        fit_seconds, fit = time_call(partial(um.fit_em, model, data, seed=1))
        sample_seconds, posterior = time_call(
            partial(um.sample, model, data, draws=200, tune=200, chains=2, seed=1)
        )
        calls = {
            "`predict`": partial(fit.predict, data),
            "`loo`": None if isinstance(model, um.LDA) else partial(um.loo, posterior),
            "`check`": partial(um.check, posterior) if isinstance(model, um.MixtureModel) else None,
            "`describe`": partial(um.describe, posterior, data),
        }
        times = {
            name: format_duration(time_call(call)[0]) if call else ""
            for name, call in calls.items()
        }
        yield {
            "Data": title,
            "K": model.k,
            "`fit_em`": format_duration(fit_seconds),
            "`sample`": format_duration(sample_seconds),
        } | times
