"""Timings of the analysis steps of a study, as functions and as commands, at two data sizes."""

import tempfile
from functools import partial

import numpy as np
import pandas as pd

import urnmix as um
from benchmarks import datasets
from benchmarks.harness import format_duration, run_python, time_call
from benchmarks.surveys import simulate_survey


def _iter_survey_steps(row_count, directory):
    frame, weights, outcome = simulate_survey(row_count)
    items = frame.filter(like="b").assign(income=outcome, site=np.arange(row_count) % 7, wt=weights)
    source = f"{directory}/items.csv"
    items.to_csv(source, index=False)
    excluded_columns = ["income", "site", "wt"]
    model = um.BernoulliMixture(3)
    data = um.read(source, exclude=excluded_columns)
    fit = um.fit_em(model, data, seed=1)
    weighted_data = um.read(items, exclude=excluded_columns[:2], survey_weights="wt")
    fit_arguments = ["fit", source, "-k", 3]
    for column in excluded_columns:
        fit_arguments += ["--exclude", column]
    yield (
        "A fit",
        partial(um.fit_em, model, data, seed=1),
        [*fit_arguments, "--out", directory + "/fit"],
    )
    yield "A fit with survey weights", partial(um.fit_em, model, weighted_data, seed=1), None
    yield "A fit of mixed items", partial(um.fit_em, um.MixedMixture(3), frame, seed=1), None
    input_paths = [directory + "/fit", source]
    yield "`goodness_of_fit`", partial(um.goodness_of_fit, fit), None
    yield "`outcomes`", partial(um.outcomes, fit, data, "income"), None
    yield "`covariate_effects`", partial(um.covariate_effects, fit, data, ["income"]), None
    write_report = partial(um.report, fit, data, directory + "/function.html")
    yield "`report`", write_report, ["report", *input_paths, "--out", directory + "/command.html"]


def _iter_text_steps(row_count, directory):
    texts = pd.DataFrame(datasets.load_documents("20newsgroups")).sample(row_count, random_state=1)
    texts = texts[["text"]].assign(author=[f"a{row % 12}" for row in range(row_count)])
    source = f"{directory}/texts.csv"
    texts.to_csv(source, index=False)
    read_texts = partial(um.read, source, text="text")
    model = um.MultinomialMixture(8)
    data = read_texts()
    grouped_data = read_texts(groups="author")
    fit = um.fit_em(model, data, seed=1)
    input_paths = [directory + "/fit", source]
    fit_arguments = ["fit", source, "-k", 8, "--text", "text", "--out", input_paths[0]]
    yield "`read`", read_texts, None
    yield "A fit", partial(um.fit_em, model, data, seed=1), fit_arguments
    yield "A fit with groups", partial(um.fit_em, model, grouped_data, seed=1), None
    yield "`stability`", partial(um.stability, fit, seed=1), None
    compute_prevalence = partial(um.prevalence, fit, data, by="author")
    yield "`prevalence`", compute_prevalence, ["prevalence", *input_paths, "--by", "author"]
    yield "`describe`", partial(um.describe, fit, data), ["describe", *input_paths]


def benchmark_analysis_steps():
    for title, iter_steps, base_size in [
        ("Survey", _iter_survey_steps, 2000),
        ("Texts", _iter_text_steps, 500),
    ]:
        rows = {}
        # The first size is a warm-up that compiles the kernels.
        for size, is_reported in [
            (base_size // 5, False),
            (base_size, True),
            (10 * base_size, True),
        ]:
            with tempfile.TemporaryDirectory() as directory:
                for name, function, arguments in iter_steps(size, directory):
                    cell = format_duration(time_call(function)[0])
                    if arguments and is_reported:
                        cell += (
                            f" ({format_duration(run_python('-m', 'urnmix', *arguments, '-q')[0])})"
                        )
                    row = rows.setdefault(
                        name, {"Data": f"{title}, {base_size:,} rows", "Step": name}
                    )
                    if is_reported:
                        row["Usual" if size == base_size else "Ten times"] = cell
        yield from rows.values()
