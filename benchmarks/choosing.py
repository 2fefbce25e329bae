"""The recommended K on real data, the time to enumerate K, and the support of rows."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import normalized_mutual_info_score

import urnmix as um
from benchmarks import datasets
from benchmarks.harness import (
    build_comparison_row,
    format_duration,
    format_package_version,
    time_call,
    time_warm_call,
)


def benchmark_recommended_k():
    for name in ("20newsgroups", "reuters_r8", "searchsnippets", "tweet", "googlenews_t"):
        counts, classes = datasets.load_corpus(name)
        seconds, sweep = time_call(partial(um.compare_k, um.MultinomialMixture(1), counts, seed=1))
        true_k_fit = um.fit_em(um.MultinomialMixture(len(set(classes))), counts, seed=1)
        recommended_nmi, true_k_nmi = (
            normalized_mutual_info_score(classes, fit.labels)
            for fit in (sweep.fits[sweep.best_k], true_k_fit)
        )
        yield {
            "Corpus": name,
            "Classes": true_k_fit.k,
            "Recommended K": sweep.best_k,
            "NMI there": f"{recommended_nmi:.3f}",
            "NMI at the number of classes": f"{true_k_nmi:.3f}",
            "Ratio": f"{recommended_nmi / true_k_nmi:.0%}",
            "Time": format_duration(seconds),
        }


def benchmark_class_enumeration():
    from stepmix.stepmix import StepMix

    for name, label_columns in {"carcinoma": [], "housevotes84": ["party"]}.items():
        frame = pd.read_csv(datasets.get_path(f"{name}/{name}.csv")).drop(columns=label_columns)
        table = frame.apply(lambda column: pd.factorize(column)[0]).replace(-1, np.nan).to_numpy()
        seconds, sweep = time_warm_call(
            partial(um.compare_k, um.BernoulliMixture(1), table, seed=1)
        )

        def fit_peer(table=table, ks=sweep.table.index):
            settings = {"measurement": "binary_nan", "random_state": 1, "progress_bar": 0}
            fits = {k: StepMix(k, n_init=20, **settings).fit(table) for k in ks}
            return min(fits, key=lambda k: fits[k].bic(table))

        peer_seconds, peer_k = time_warm_call(fit_peer)
        case = f"{name}, K=1–{sweep.table.index[-1]}"
        peer = f"{format_package_version('stepmix')}, 20 starts"
        yield build_comparison_row(
            case, peer, peer_seconds, seconds, f"K={peer_k}", f"K={sweep.best_k}"
        )


def benchmark_row_support():
    for name, k in [("lautenberg", 8), ("senate", 30), ("reuters_r8", 8), ("tweet", 70)]:
        data = um.read(datasets.get_path(f"{name}/docs.jsonl.gz"))
        model = um.MultinomialMixture(k)
        fit = um.fit_em(model, data, seed=0)
        agreements = []
        for seed in range(1, 6):
            subset_indices = np.sort(
                np.random.default_rng(seed).permutation(len(data))[: len(data) * 4 // 5]
            )
            refit_labels = (
                um.fit_em(model, data.take(subset_indices), seed=seed)
                .predict(data)
                .table["cluster"]
            )
            refit_labels = np.asarray(refit_labels, int)
            table = np.bincount(fit.labels * k + refit_labels, minlength=k * k).reshape(k, k)
            agreements.append(
                linear_sum_assignment(table, maximize=True)[1][fit.labels] == refit_labels
            )
        rows = um.stability(fit).rows.assign(agreement=np.mean(agreements, 0))
        ranked = rows.sample(frac=1, random_state=0).sort_values("support", kind="stable")
        halves = {"Lower half": ranked[: len(rows) // 2], "Upper half": ranked[len(rows) // 2 :]}
        yield {"Corpus, K": f"{name}, {k}", "Membership": f"{rows['membership'].mean():.2f}"} | {
            title: f"{half['support'].mean():.2f} against {half['agreement'].mean():.2f}"
            for title, half in halves.items()
        }
