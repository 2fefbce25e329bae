"""Every claim of a verdict follows from its table, for random tables of scores."""

import re

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from urnmix.model_selection.selection_rule import recommend_table_k, tabulate_gains
from urnmix.results.recommendation_text import RecommendationText

ROW_COUNT = 300
CRITERIA = {"BIC": "bic", "ICL": "icl", "the Laplace evidence": "laplace"}


def build_pointwise(gains, errors, rng):
    """Return scores for K = 1, 2, … whose successive totals differ by `gains` ± `errors`."""
    noise = rng.normal(size=(ROW_COUNT, len(gains)))
    noise = (noise - noise.mean(0)) / noise.std(0, ddof=1) * np.asarray(errors) / ROW_COUNT**0.5
    steps = np.pad(noise + np.asarray(gains) / ROW_COUNT, ((0, 0), (1, 0)))
    return pd.DataFrame(steps.cumsum(1) - 5, columns=range(1, len(gains) + 2))


def build_table(pointwise, penalty):
    totals = pointwise.sum()
    columns = {"elpd": totals, "bic": -2 * (totals - penalty * totals.index), "identified": True}
    return pd.DataFrame(columns).join(tabulate_gains(pointwise)).assign(effective_k=totals.index)


def recommend(pointwise, table):
    return recommend_table_k(pointwise, table, pointwise[1].sum())


def is_clearly_better(pointwise, larger, smaller):
    differences = pointwise[larger] - pointwise[smaller]
    error = differences.std() * ROW_COUNT**0.5
    return differences.sum() > max(2 * error, 8 * (larger - smaller) - 4)


def build_random_verdict(seed, step_count):
    """Return random pointwise scores, and the `RecommendationText` of a table built from them."""
    rng = np.random.default_rng(seed)
    gains = np.sort(rng.lognormal(2.5, 2, step_count))[::-1] - rng.exponential(3, step_count)
    pointwise = build_pointwise(gains, np.sqrt(np.abs(gains)) * rng.uniform(0.5, 3), rng)
    table = build_table(pointwise, rng.lognormal(2.5, 1))
    ks = table.index
    table["icl"] = table["bic"] + rng.exponential(20, len(ks))
    table["p_k"] = rng.dirichlet(np.full(len(ks), 0.4))
    table["ordering"] = rng.uniform(0.8, 1, len(ks))
    table["trusted"] = rng.random(len(ks)) < 0.8
    table["problem"] = np.where(table["trusted"], "", "divergences")
    if rng.random() < 0.3:
        table["laplace"] = table["bic"] / 2 + rng.normal(0, 10, len(ks))
    recommendation = recommend(pointwise, table)
    k = recommendation.k
    recurrence = rng.beta(*rng.choice([[8, 1], [2, 2]]), k) if k > 1 else np.ones(1)
    names = list(map(str, range(k)))
    text = RecommendationText(
        recommendation, table, recurrence, names, 0, "rows", "LOO", {"ks": None}
    )
    return pointwise, text


def format_verdict(text):
    return " ".join(text.format_advice() + text.format_reasons())


def for_random_tables(test):
    return settings(max_examples=100, derandomize=True, deadline=None)(
        given(st.integers(0, 10**6), st.integers(1, 8))(test)
    )


@for_random_tables
def test_each_claim_about_a_criterion_holds_in_the_table(seed, step_count):
    text = build_random_verdict(seed, step_count)[1]
    table, k, verdict = text.table, text.recommendation.k, format_verdict(text)

    def find_best_k(name):
        if name == "P(K | data)":
            return table["p_k"].idxmax()
        return table[CRITERIA[name]].idxmin()

    name_pattern = r"BIC|ICL|the Laplace evidence|P\(K \| data\)"
    reasons = verdict.replace("The Laplace", "the Laplace")
    for subject, preferred_k in re.findall(r"([^.;]*) prefers? K=(\d+)", reasons):
        assert (
            {find_best_k(name) for name in re.findall(name_pattern, subject)}
            == {int(preferred_k)}
            != {k}
        )
    for subject in re.findall(r"is also the choice of ([^.]*)", reasons):
        assert {find_best_k(name) for name in re.findall(name_pattern, subject)} == {k}
    for name in re.findall(r"so (BIC|the Laplace evidence) decided", reasons):
        assert name == ("the Laplace evidence" if "laplace" in table else "BIC")
        assert find_best_k(name) == k or f"{name} alone" in reasons


@for_random_tables
def test_each_claim_about_prediction_and_confidence_holds_in_the_table(seed, step_count):
    pointwise, text = build_random_verdict(seed, step_count)
    table, k, verdict = text.table, text.recommendation.k, format_verdict(text)
    ks, recurrence = table.index, text.recurrence

    def is_outscored(smaller):
        return any(is_clearly_better(pointwise, larger, smaller) for larger in ks[ks > smaller])

    for limit in re.findall(r"No K above (\d+) improves it clearly", verdict):
        assert not is_outscored(int(limit))
    if "smallest number beyond which" in verdict or "no clear groups" in verdict:
        assert not is_outscored(k) and all(is_outscored(smaller) for smaller in range(1, k))
    for limit in re.findall(r"more clusters, up to (\d+), predict", verdict):
        assert table.loc[int(limit), "elpd"] > table.loc[k, "elpd"] and int(limit) > k
    if "still improving" in verdict:
        assert is_outscored(ks[-2])
    solid_count = (recurrence >= 0.75).sum()
    assert ("no reliable grouping" in verdict) == (solid_count == 0)
    assert bool(re.search(r"(Both|All \d+) are solid", verdict)) == (solid_count == k > 1)
    assert ("continuous trait" in verdict) == (table.loc[k, "ordering"] >= 0.95)
    untrusted = re.findall(r"\d+", "".join(re.findall(r"the fit at K=([^(]*)", verdict)))
    assert list(map(int, untrusted)) == list(ks[~table["trusted"]])
    assert f"{text.confidence} confidence" in verdict
    if solid_count < k / 2:
        assert text.confidence == "low"
    if text.confidence == "high":
        assert solid_count == k and table.loc[k, "trusted"] and table.loc[k, "p_k"] >= 0.05
        assert not is_outscored(k) and k < ks[-1]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(0, 10**6))
def test_a_small_change_in_diminishing_gains_moves_k_by_at_most_one(seed):
    rng = np.random.default_rng(seed)
    gains = rng.lognormal(5.5, 1) * rng.uniform(0.3, 0.7) ** np.arange(9) - rng.uniform(1, 10)
    errors, penalty = np.sqrt(2 * np.abs(gains)), rng.lognormal(3, 1)
    chosen_ks = []
    for change in (0, rng.normal(0, 0.3, len(gains))):
        pointwise = build_pointwise(gains + change, errors, np.random.default_rng(seed))
        chosen_ks.append(recommend(pointwise, build_table(pointwise, penalty)).k)
    assert np.ptp(chosen_ks) <= 1


def test_loo_overrules_bic_only_where_the_gain_is_decisive_or_has_ended():
    def choose(gains, penalty):
        pointwise = build_pointwise(gains, np.sqrt(2 * np.abs(gains)), np.random.default_rng(0))
        recommendation = recommend(pointwise, build_table(pointwise, penalty))
        return recommendation.k, recommendation.situation, recommendation.criterion

    assert choose([120, 80, -3, -3], penalty=200) == (3, "settled", "elpd")
    assert choose([120, 3, 3, -3], penalty=1) == (2, "settled", "elpd")
    assert choose([1500, 300, 70, 60, 50, -3], penalty=65) == (4, "tapering", "bic")
