"""Tests that reports, saved files and printed output are intact and hold only requested data."""

import io
import json
import sys

import numpy as np
import pandas as pd
import pytest
from pages import read_full_text
from samples import add_ids, make_answers
from sklearn.model_selection import GridSearchCV
from warning_filters import ignore_unidentified

import urnmix as um
from urnmix.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::urnmix.DataWarning")
SURVEY = add_ids(make_answers([0, 1], 60, 6)).assign(
    hiv=["reactive", "clear"] * 30, email=[f"person{n}@example.org" for n in range(60)]
)
FAST_OPTIONS = ["--seed", "1", "--effort", "low", "--quiet"]


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    um.BernoulliMixture(3, 0.1).simulate(150, 12, seed=1).data.to_frame().add_prefix("q").pipe(
        add_ids
    ).to_csv("a.csv", index=False)

    def run_command(command, *extra_arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([*command.split(), *extra_arguments])
        output = capsys.readouterr()
        assert exit_info.value.code == 0, output.err
        return output

    return run_command


def test_report_contains_only_requested_columns(tmp_path):
    data = um.read(SURVEY, exclude=["hiv", "email"])
    fit = um.fit_em(um.BernoulliMixture(2), data, seed=1)
    page = read_full_text(um.report(fit, data, tmp_path / "default.html"))
    assert "reactive" not in page and '"hiv"' not in page and "example.org" not in page
    assert "reactive" in um.report(fit, data, tmp_path / "by.html", by="HIV").read_text()


def test_saved_description_contains_only_requested_columns(tmp_path):
    data = um.read(SURVEY, exclude=["hiv", "email"])
    description = um.describe(um.fit_em(um.BernoulliMixture(2), data, seed=1), data, by="hiv")
    um.save(description, tmp_path / "d.nc")
    assert b"example.org" not in (tmp_path / "d.nc").read_bytes()
    assert list(um.load(tmp_path / "d.nc").columns) == ["hiv"]
    assert um.load(tmp_path / "d.nc").crosstab("hiv").equals(description.crosstab("hiv"))


def test_report_without_documents_omits_identifying_words(tmp_path):
    texts = ["tax budget debt", "tax budget", "river park lake", "river park"] * 7 + [
        "tax zebulon zebulon x5550100"
    ] * 2
    fit = um.fit_em(um.MultinomialMixture(3), texts, seed=1)
    page = read_full_text(um.report(fit, texts, tmp_path / "r.html", documents=False))
    assert "budget" in page and "zebulon" not in page and "x5550100" not in page


def test_output_directory_resolves_to_most_recent_result(run_cli, tmp_path):
    run_cli("choose-k a.csv -k 1-4 --sampler none --out r", *FAST_OPTIONS)
    original_bytes = (tmp_path / "r/memberships.csv").read_bytes()
    run_cli("fit a.csv -k 5 --out r --overwrite", *FAST_OPTIONS)
    assert len(json.loads(run_cli("predict r a.csv --json").out)["probabilities"][0]) == 5
    assert (tmp_path / "r/sweep-memberships.csv").read_bytes() == original_bytes


def test_fit_and_sample_share_output_directory_without_data_loss(run_cli, tmp_path):
    run_cli("fit a.csv -k 3 --out three", *FAST_OPTIONS)
    original_bytes = (tmp_path / "three/memberships.csv").read_bytes()
    run_cli("sample a.csv -k 3 --draws 100 --tune 100 --out three", *FAST_OPTIONS)
    assert (tmp_path / "three/fit-memberships.csv").read_bytes() == original_bytes
    run_cli("em-vs-mcmc three --folds 0")
    with pytest.raises(AssertionError, match="exists"):
        run_cli("fit a.csv -k 3 --out three", *FAST_OPTIONS)


def test_run_interrupted_before_report_resumes(run_cli, tmp_path, monkeypatch):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(um, "report", raise_interrupt)
        run_cli("choose-k a.csv -k 1-3 --sampler none --out r", *FAST_OPTIONS)
    assert (tmp_path / "r/sweep.nc").exists()
    run_cli("choose-k a.csv -k 1-3 --sampler none --out r", *FAST_OPTIONS)
    assert (tmp_path / "r/report.html").exists() and not (tmp_path / "r/unfinished").exists()


def test_components_csv_has_level_names_and_utf8_bom(run_cli, tmp_path):
    make_answers(["süß", "herb", -9]).to_csv("w.csv", index=False)
    run_cli("fit w.csv -k 1 --missing=-9 --positive herb --positive Q2=süß --out w", *FAST_OPTIONS)
    assert (tmp_path / "w/components.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert list(pd.read_csv("w/components.csv")["level"]) == ["herb", "süß", "herb", "herb"]


def test_external_labels_are_aligned_by_id(run_cli):
    run_cli("fit a.csv -k 3 --out three", *FAST_OPTIONS)
    pd.read_csv("three/memberships.csv")[::-1].to_csv("labels.csv", index=False)
    assert (
        json.loads(run_cli("compare three --json --labels labels.csv cluster").out)["ari"][0][1]
        == 1
    )


@ignore_unidentified
def test_print_to_cp1252_stdout(monkeypatch):
    fit = um.fit_em(um.MultinomialMixture(2), ["налоги бюджет", "wörter park"] * 5, seed=1)
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", stdout)
    print(fit, um.describe(fit), flush=True)
    assert "wörter" in stdout.buffer.getvalue().decode("cp1252")


def test_progress_is_hidden_when_stderr_is_not_a_terminal(run_cli, monkeypatch):
    monkeypatch.setattr("urnmix.utils.progress_bars._DISPLAY_DELAY_SECONDS", 0)
    assert run_cli("fit a.csv -k 3").err == ""


def test_grid_search_handles_rare_level():
    frame = make_answers(list("abc"), 60)
    frame.iloc[0, 0] = "rare"
    estimator = um.MixtureEstimator(um.CategoricalMixture(1), effort="low", random_state=0)
    search = GridSearchCV(estimator, {"k": [1, 2]}, cv=3, error_score="raise").fit(frame)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    assert len(search.best_estimator_.get_feature_names_out()) == search.best_params_["k"]
