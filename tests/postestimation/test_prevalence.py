"""Prevalence by column and over time, and prediction for new rows."""

import json

import numpy as np
import pandas as pd
import pytest
from cases import simulate_separated_clusters
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import urnmix as um
from urnmix.cli import main

THEMES = ["tax budget debt deficit audit", "river park tree lake forest"]


@pytest.fixture(scope="module")
def releases():
    """Simulate 40 releases by each of 12 authors. Theme 1 is more probable later and in party R."""
    rng = np.random.default_rng(0)
    author = np.repeat(np.arange(12), 40)
    day = rng.integers(0, 1460, 480)
    log_odds = rng.normal(0, 0.7, 12)[author] + 2 * (author % 2) + day / 500 - 2.5
    theme = (rng.logistic(size=480) < log_odds).astype(int)
    columns = {
        "text": [" ".join(rng.choice(THEMES[index].split(), 12)) for index in theme],
        "author": [f"author {index}" for index in author],
        "party": np.array(["D", "R"])[author % 2],
        "date": (pd.Timestamp("2005-01-01") + pd.to_timedelta(day, "D")).strftime("%d %b %Y"),
    }
    frame = pd.DataFrame(columns)
    model = um.MultinomialMixture(2, keywords={"Tax": ["tax"], "Parks": ["park"]})
    data = um.read(frame, text="text", groups="author")
    return frame, theme, data, um.fit_em(model, data, seed=1)


def test_certain_memberships_give_the_wilson_interval(releases):
    frame, theme, _, fit = releases
    table = um.prevalence(fit, by="author").table.xs("Parks", level="cluster")
    for name, author_themes in pd.Series(theme).groupby(frame["author"]):
        interval = stats.binomtest(author_themes.sum(), 40).proportion_ci(0.89, "wilson")
        np.testing.assert_allclose(table.loc[name], [author_themes.mean(), *interval], atol=1e-3)


def test_grouped_contrast_approximates_the_welch_interval_of_group_proportions(releases):
    _, theme, data, fit = releases
    proportions = theme.reshape(12, 40).mean(1)
    interval = stats.ttest_ind(
        proportions[1::2], proportions[::2], equal_var=False
    ).confidence_interval(0.89)
    contrast = um.prevalence(fit, data, by="party").contrast("r", "D").loc["Parks"]
    assert contrast["estimate"] == pytest.approx(np.mean(interval), abs=1e-3)
    assert contrast["high"] - contrast["low"] == pytest.approx(np.ptp(interval), rel=0.1)
    crosstab = um.describe(fit, data).crosstab("party")
    np.testing.assert_array_equal(crosstab.iloc[:, 1:], um.prevalence(fit, data, by="party").table)


def test_prevalence_over_time_for_new_rows_survives_save_and_load(releases, tmp_path):
    frame, theme, _, fit = releases
    result = um.prevalence(fit, frame[:400], by="party", over="date", period="year")
    um.save(result, tmp_path / "shares.nc")
    table = um.load(tmp_path / "shares.nc").table.xs("Parks", level="cluster")
    expected = pd.Series(theme[:400]).groupby([frame["party"], frame["date"].str[-4:]]).mean()
    assert table.index.tolist() == expected.index.tolist()
    np.testing.assert_allclose(table["estimate"], expected, atol=1e-3)
    assert result.contrast("D", "R").index.names == ["date", "cluster"]
    assert len(result.plot().axes) == 2 and len(result.plot_contrast("D", "R").axes) == 4
    with pytest.raises(um.DataError, match="no value of party 'X'"):
        result.contrast("D", "X")
    with pytest.raises(um.DataError, match="needs dates or numbers"):
        um.prevalence(fit, frame, over="party")


def test_overlapping_classes_do_not_attenuate_prevalence():
    rng = np.random.default_rng(0)
    groups = np.arange(20_000) % 2
    labels = rng.random(20_000) < np.where(groups, 0.8, 0.2)
    rows = rng.random((20_000, 5)) < np.where(labels, 0.7, 0.3)[:, None]
    fit = um.fit_em(um.BernoulliMixture(2), rows, seed=1)
    high_cluster = fit.components[:, 0].argmax()
    assert fit.responsibilities[groups == 1, high_cluster].mean() < 0.7
    estimate = um.prevalence(fit, by=groups).table.loc[("1", str(high_cluster))]
    assert estimate["low"] < 0.8 < estimate["high"] and estimate["high"] - estimate["low"] < 0.1


def test_frequency_weights_match_expanded_rows():
    rows = simulate_separated_clusters(um.BernoulliMixture, 30)[0]
    groups = np.arange(30) % 2
    counts = np.arange(30) % 4
    tables = [
        um.prevalence(um.fit_em(um.BernoulliMixture(3), data, seed=1), by=by).table
        for data, by in [
            (um.read(rows, weights=counts), groups),
            (rows.repeat(counts, 0), groups.repeat(counts)),
        ]
    ]
    np.testing.assert_allclose(*tables, atol=0.01)


@given(st.lists(st.integers(0, 4), min_size=12, max_size=12))
def test_any_partition_of_groups_gives_ordered_nondegenerate_intervals(releases, group_levels):
    table = um.prevalence(releases[3], by=np.repeat(group_levels, 40)).table
    np.testing.assert_allclose(table["estimate"].groupby(level=0).sum(), 1)
    assert table.eval("0 <= low <= estimate <= high <= 1 and high - low > 0.01").all()


def test_covariates_accept_dates_interactions_and_group_level_columns(releases):
    frame, *_ = releases
    data = um.read(frame, text="text", groups="author", covariates="party * date")
    fit = um.fit_em(um.MultinomialMixture(2, keywords={"Tax": ["tax"]}), data, effort="low", seed=1)
    effects = um.covariate_effects(fit)
    assert len(effects.table) == 10 and "party=R:date (curve 4)" in effects.table.loc["1"].index
    cases = {"party": list("DDR"), "date": ["2005-06-01", "2008-06-01", "2008-06-01"]}
    proportions = effects.shares(cases).xs("1", level="cluster")
    assert (
        proportions.eval("low < share < high").all() and np.diff(proportions["share"]).min() > 0.1
    )
    np.testing.assert_allclose(fit.predict_proba(frame), fit.responsibilities)
    with pytest.raises(um.DataError, match="cannot hold"):
        um.read(frame, text="text", covariates="party + print(date)")


def test_new_rows_are_labelled_described_and_flagged(releases):
    *_, data, fit = releases
    new_rows = pd.DataFrame(
        {"text": [THEMES[1], "tax with flour sugar butter eggs", ""]}, list("xyz")
    )
    with pytest.warns(um.DataWarning, match="unknown words"):
        prediction = fit.predict(new_rows)
        description = um.describe(fit, new_rows)
    assert (
        prediction[:2].tolist() == [1, 0]
        and "Parks" in str(prediction)
        and type(prediction + 1) is np.ndarray
    )
    assert prediction.table[["id", "fits"]].to_numpy().tolist() == [
        ["x", True],
        ["y", False],
        ["z", False],
    ]
    assert set(description.rows["id"]) == set("xyz") and "rows are new" in str(description)
    assert not fit.predict([" ".join(THEMES * 3)]).table["fits"].any()  # half of each theme
    table = um.describe(fit, data).table
    assert table["name"].tolist() == ["Tax", "Parks"] and (table["support"] == 1).all()


def test_prevalence_workflow_runs_from_the_command_line(releases, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    releases[0].to_csv("releases.csv", index=False)

    def run_command(command_line):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            main(command_line.split())
        return capsys.readouterr().out

    run_command("fit releases.csv -k 3 --groups author --keywords Tax=tax,debt --seed 1 --out fit")
    assert "Rest" in run_command("merge fit Rest=1,2 --out two.nc")
    output = run_command("prevalence two.nc releases.csv --by party --contrast R D --out shares")
    assert "R less D" in output and "which groups were sampled" in output
    contrast = pd.read_csv("shares/contrast.csv", index_col="cluster")
    assert contrast.loc["Rest", "low"] > 0 and (tmp_path / "shares/contrast.png").is_file()
    assert "by party" in run_command("describe two.nc releases.csv --by party --out paper")
    assert pd.read_csv("paper/clusters.csv")["name"].tolist() == ["Tax", "Rest"]
    assert set(json.loads(run_command("predict two.nc releases.csv --json"))["names"]) == {
        "Tax",
        "Rest",
    }


@pytest.mark.filterwarnings("ignore::urnmix.DataWarning")
@pytest.mark.parametrize("read_options", [{}, {"max_features": 300}])
def test_predict_flags_only_out_of_domain_documents(real, read_options):
    texts = um.read(real / "lautenberg/docs.jsonl.gz").documents
    fit = um.fit_em(
        um.MultinomialMixture(4), um.read(texts[::2], **read_options), effort="low", seed=1
    )
    recipe_text = (
        "Preheat the oven. Mix flour, sugar, butter and eggs, pour into a pan and bake the cake."
    )
    *in_domain_fits, recipe_fits = fit.predict([*texts[1::2], recipe_text]).table["fits"]
    assert np.mean(in_domain_fits) > 0.94 and not recipe_fits
