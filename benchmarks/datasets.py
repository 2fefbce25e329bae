"""Loaders of the real data sets in the directory URNMIX_DATA, and simulated tables."""

import gzip
import json
import os
from functools import cache
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

import urnmix as um

VECTORIZER = {"stop_words": "english", "min_df": 5, "max_df": 0.5}


def get_path(name):
    if "URNMIX_DATA" not in os.environ:
        raise SystemExit(
            "Set URNMIX_DATA to the directory of the real data sets; see docs/benchmarks.md."
        )
    return Path(os.environ["URNMIX_DATA"], name)


def load_documents(name):
    with gzip.open(get_path(f"{name}/docs.jsonl.gz")) as file:
        return [json.loads(line) for line in file]


@cache
def load_corpus(name):
    """Return the sparse count matrix of corpus `name` and its class labels, or None if absent."""
    if name == "flake":
        stop_words = get_path("flake/course_stopwords.txt").read_text().split()
        return um.read(get_path("flake/counts.mtx.gz"), exclude=stop_words).matrix[:602], None
    if name in ("lautenberg", "senate"):
        return um.read(get_path(f"{name}/docs.jsonl.gz")).matrix, None
    if name in ("reuters_r8", "20newsgroups"):
        rows = load_documents(name)
        counts = CountVectorizer(**VECTORIZER).fit_transform([row["text"] for row in rows])
        return um.read(counts).matrix, [row["label"] for row in rows]
    labels = get_path(f"{name}/labels.txt").read_text().splitlines()
    return um.read(get_path(f"{name}/counts.mtx.gz")).matrix, labels


def load_flake_top_words(word_count=300):
    counts = load_corpus("flake")[0]
    return counts[:, np.sort(np.argsort(-counts.sum(0), kind="stable")[:word_count])].toarray()


def simulate_binary_table(row_count, item_count, k):
    weights = np.arange(k, 0, -1) / np.arange(k + 1).sum()
    truth = um.BernoulliMixture(k, 0.5).simulate(row_count, item_count, weights=weights, seed=1)
    return truth.data.matrix.toarray()


def count_unique_rows(table, weights=None):
    """Return the unique rows and their counts. Integer codes are fastest but need few columns."""
    codes = table @ (table.max() + 1) ** np.arange(table.shape[1])
    _, first_indices, row_indices = np.unique(codes, return_index=True, return_inverse=True)
    return table[first_indices], np.bincount(row_indices, weights)
