"""Group effects and semi-supervised fits on real corpora."""

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import normalized_mutual_info_score
from sklearn.naive_bayes import MultinomialNB
from sklearn.semi_supervised import SelfTrainingClassifier

import urnmix as um
from benchmarks.datasets import get_path, load_corpus
from benchmarks.harness import format_duration, time_call

# A model chose these among each class's most frequent words.
KEYWORDS = {
    "1": "business market trade",
    "2": "computer software programming",
    "3": "movie music art",
    "4": "education science research",
    "5": "engine electrical car",
    "6": "health cancer medical",
    "7": "political democracy party",
    "8": "sports football soccer",
}


def benchmark_senator_groups():
    for groups in (None, "senator"):
        data = um.read(get_path("senate/docs.jsonl.gz"), groups=groups)
        um.fit_em(um.MultinomialMixture(3), data.take(slice(300)), seed=1)
        senator_names = data.column("senator")
        rng = np.random.default_rng(0)
        seed_results = []
        for seed in range(3):
            seconds, fit = time_call(lambda: um.fit_em(um.MultinomialMixture(30), data, seed=seed))  # noqa: B023
            max_senator_proportions = pd.crosstab(fit.labels, senator_names, normalize="index").max(
                axis=1
            )
            seed_results.append(
                [
                    normalized_mutual_info_score(fit.labels, senator_names),
                    (max_senator_proportions > 0.5).sum(),
                    seconds,
                ]
            )
        halves = (
            senator_names.isin(rng.choice(senator_names.unique(), 6, False)) for _ in range(100)
        )
        contrasts = pd.concat(
            um.prevalence(fit, data, by=in_half).contrast(True, False) for in_half in halves
        )
        nmi, single_senator_count, seconds = np.mean(seed_results, 0)
        yield {
            "`groups=`": groups or "none",
            "NMI with the senator": f"{nmi:.3f}",
            "Clusters over half one senator's": f"{single_senator_count:.1f}",
            "Fit": format_duration(seconds),
            "Contrasts of random halves that exclude 0": (
                f"{contrasts.eval('low > 0 or high < 0').mean():.0%}"
            ),
        }


def benchmark_known_labels():
    for name, draws in [("reuters_r8", 20), ("20newsgroups", 3)]:
        counts, classes = load_corpus(name)
        labels = pd.factorize(np.array(classes))[0]
        scores = []
        for draw in range(draws):
            is_labelled = np.random.default_rng(100 + draw).random(len(labels)) < 0.025
            known = np.where(is_labelled, labels, -1)
            model = um.MultinomialMixture(int(labels.max()) + 1)
            predictions = [
                MultinomialNB().fit(counts[is_labelled], labels[is_labelled]).predict(counts),
                SelfTrainingClassifier(MultinomialNB()).fit(counts, known).predict(counts),
                um.fit_em(model, um.read(counts, known=known), seed=1).labels,
            ]
            scores.append((np.array(predictions) == labels)[:, ~is_labelled].mean(1))
        means = (f"{accuracy:.3f}" for accuracy in np.mean(scores, 0))
        scores = np.array(scores)
        win_count = (scores[:, 2] > scores[:, :2].max(1)).sum()
        columns = dict(zip(["Naive Bayes", "Self-training", "urnmix"], means))
        yield (
            {"Corpus": name} | columns | {"Draws in which it beat both": f"{win_count} of {draws}"}
        )


def benchmark_keywords():
    data = um.read(get_path("searchsnippets/counts.mtx.gz"))
    classes = load_corpus("searchsnippets")[1]
    for has_keywords in (False, True):
        class_keywords = (
            {f"class {name}": text.split() for name, text in KEYWORDS.items()}
            if has_keywords
            else None
        )
        scores = []
        for seed in range(5):
            fit = um.fit_em(um.MultinomialMixture(8, keywords=class_keywords), data, seed=seed)
            table = pd.crosstab(fit.labels, np.array(classes)).to_numpy()
            correct_counts = (
                table.diagonal() if has_keywords else table[linear_sum_assignment(-table)]
            )
            scores.append(correct_counts.sum() / table.sum())
        description = (
            "Three a class, matched by name"
            if has_keywords
            else "None, matched as well as possible"
        )
        yield {"Keywords": description, "Accuracy": f"{np.mean(scores):.3f}"}
