"""End-to-end tests of the command-line interface."""

import csv
import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from cases import simulate_separated_clusters
from pages import read_full_text, read_page_data
from warning_filters import ignore_unidentified

import urnmix as um
from urnmix.cli import commands
from urnmix.cli.demo import simulate_demo_corpus

FAST_OPTIONS = "--draws 150 --tune 100 --chains 2 --seed 1"


@pytest.fixture
def answers(tmp_path):
    frame = pd.DataFrame(simulate_separated_clusters(um.BernoulliMixture, 90)[0]).add_prefix("q")
    frame.iloc[4] = np.nan
    frame.iloc[9, 2] = np.nan
    frame = frame.replace({0: "No", 1: "yes"}).assign(id=[f"p{n}" for n in range(90)])
    frame.assign(site=["north", "south"] * 45).to_csv(tmp_path / "answers.csv", index=False)
    return frame


def test_fit_matches_python_api_and_prints_inferred_schema(run_cli, answers):
    output = run_cli("fit answers.csv -k 3 --seed 1")
    for expected_text in (
        "90 rows × 12",
        "13 missing",
        "Set aside 'site'",
        "bernoulli",
        "'yes' counts as 1",
    ):
        assert expected_text in output
    summary = run_cli("fit answers.csv -k 3 --seed 1 --json --out three --jobs 1")
    fit = um.fit_em(um.BernoulliMixture(3), answers.set_index("id"), seed=1)
    assert (summary["n_rows"], summary["n_features"]) == (90, 12)
    assert (summary["log_likelihood"], summary["labels"]) == (
        fit.log_likelihood,
        fit.labels.tolist(),
    )
    table = pd.read_csv("three/memberships.csv", index_col="id")
    np.testing.assert_allclose(table.loc["p4"].iloc[1:], summary["weights"])
    answers.iloc[10:30, ::-1].rename(columns=str.upper).to_excel("new.xlsx", index=False)
    predicted = run_cli("predict three new.xlsx --json --out new")
    np.testing.assert_allclose(predicted["probabilities"], fit.responsibilities[10:30])
    assert predicted["ids"][0] == pd.read_csv("new/predictions.csv")["id"][0] == "p10"
    assert "--overwrite" in run_cli("fit answers.csv -k 2 --out three", 2)
    assert um.load("three/fit.nc").k == 3


@pytest.mark.long
def test_every_analysis_has_a_working_command(run_cli, answers, tmp_path):
    assert (
        run_cli(f"choose-k answers.csv -k 1-4 --bootstrap 2 {FAST_OPTIONS} --out all --json")[
            "best_k"
        ]
        == 3
    )
    file_names = {path.name for path in (tmp_path / "all").iterdir()}
    assert file_names == {"sweep.nc", "k.csv", "report.html", "memberships.csv", "components.csv"}
    assert pd.read_csv("all/memberships.csv")["support"].mean() > 0.95
    assert run_cli("stability all -k 2 --refits 2 --out stable --json")["clusters"][0]["rows"] > 40
    assert "recurrence" in run_cli("describe stable") and "support" in pd.read_csv(
        "stable/memberships.csv"
    )
    summary = run_cli(f"sample answers.csv -k 2 {FAST_OPTIONS} --sampler nuts --out two --json")
    assert summary["sampler"] == "nuts"
    # The probabilities of K=3 and K=4 differ by only about 0.01, so the mode needs many draws.
    assert run_cli("posterior-k answers.csv --max-k 6 --draws 60000 --seed 1 --json")["mode"] == 3
    assert run_cli("check all --json")["passed"] and not run_cli("check two --json")["passed"]
    assert len(run_cli("check-prior all --json")["sensitivity"]) == 8
    assert run_cli("em-vs-mcmc all --json")["agreement"] > 0.9
    assert run_cli("compare all two --loo --json")["table"][0]["model"] == "all"
    assert abs(run_cli("compare all --labels answers.csv site --json")["ari"][0][1]) < 0.1
    run_cli("name all ill well other --out named.nc")
    assert "Cluster well" in run_cli("describe named.nc answers.csv --by site")
    run_cli("report named.nc answers.csv -o named.html")
    assert read_page_data(tmp_path / "named.html")["levels"]["3"]["clusters"][1]["name"] == "well"
    assert run_cli("export-tasks all --out sheets --json")["key"].endswith("sheets-key.csv")
    assert "no answers" in run_cli("score-tasks sheets --key sheets-key.csv", 2)
    assert (
        run_cli("fit answers.csv -k 2 --covariate site --json")["coefficients"][1]["term"]
        == "site=south"
    )


@pytest.mark.long
def test_report_accepts_directory_of_texts(run_cli, tmp_path):
    (tmp_path / "texts").mkdir()
    for index, text in enumerate(simulate_demo_corpus(60)):
        (tmp_path / "texts" / f"{index}.txt").write_text(text)
    assert run_cli("report texts --seed 1 --json")["best_k"] > 1
    assert "17.txt" in read_full_text(tmp_path / "report.html")


@pytest.mark.parametrize(
    ("values", "model"),
    [
        ([1, 2], "BernoulliMixture"),
        ([1, 2, 3, 4], "CategoricalMixture"),
        (["agree", "neutral", "disagree"], "CategoricalMixture"),
        ([0, 1, 5, 80], "MultinomialMixture"),
        ([0, 1, 2, 3], None),
    ],
)
def test_model_is_inferred_or_required_when_ambiguous(run_cli, values, model):
    pd.DataFrame(np.random.default_rng(0).choice(values, (40, 5))).add_prefix("v").to_csv(
        "t.csv", index=False
    )
    if model is None:
        assert "--model" in run_cli("fit t.csv -k 1", 2)
    else:
        assert run_cli("fit t.csv -k 1 --json")["model"] == model


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\n1,0\n0,1\n1,9\n", "--model bernoulli", "CategoricalMixture"),
        ("a,b\n0.2,0.8\n0.5,0.5\n", "", "raw counts"),
        ("a,b\n-2,40\n5,70\n", "", "raw counts"),
        ("a,b\n1,0\n0,1\n", "--exclude c", "no column 'c'"),
        ("a,b\n1,0\n0,1\n", "--concentration big", "concentration"),
        ("a,b\n1,0\n0,1\n", "--tfidf", "does not apply"),
        ("a,b\n1,0\n0,1\n", "--out t.csv/x", "Cannot write"),
        ("a,b\n1,0\n0,1\n", "-k 99999", "k must be"),
        ("text\nthe\nand\n", "", "No word is left"),
    ],
)
def test_invalid_input_exits_with_one_error_message(run_cli, tmp_path, content, options, message):
    (tmp_path / "t.csv").write_text(content)
    assert message in run_cli(f"fit t.csv -k 2 {options}", 2)


@ignore_unidentified
def test_weights_match_expanded_rows(run_cli, tmp_path):
    (tmp_path / "w.csv").write_text("a,b,n\n1,0,3\n0,1,2\n1,1,1\n")
    (tmp_path / "e.csv").write_text("a,b\n" + "1,0\n" * 3 + "0,1\n" * 2 + "1,1\n")
    weighted = run_cli("fit w.csv -k 2 --weights n --seed 1 --json")
    expanded = run_cli("fit e.csv -k 2 --seed 1 --json")
    assert (weighted["log_likelihood"], weighted["bic"]) == (
        expanded["log_likelihood"],
        expanded["bic"],
    )


def test_user_text_is_escaped_in_terminal_and_csv(run_cli, tmp_path):
    rows = ["id,=1+1,[bold red]x[/],\x1b[2J", "@cmd,1,0,0", "-2+3,0,1,1", "-5,1,0,0", "ok,0,1,1"]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    output = run_cli("fit t.csv -k 2 --seed 1 --out out")
    assert "[bold red]x[/]" in output and "\x1b" not in output

    def read_first_column(name):
        return [row[0] for row in csv.reader((tmp_path / "out" / name).read_text().splitlines())]

    assert read_first_column("memberships.csv") == ["id", "'@cmd", "'-2+3", "-5", "ok"]
    assert read_first_column("components.csv")[1] == "'=1+1"


def test_em_imports_neither_pymc_nor_arviz(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,0\n0,1\n")
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "urnmix",
        "fit",
        tmp_path / "t.csv",
        "-k",
        "2",
        "--json",
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(process.stdout)["n_rows"] == 2
    packages = set(re.findall(r"\| +(\w+)[\w.]*$", process.stderr, re.MULTILINE))
    assert "numpy" in packages
    assert not [name for name in packages if name.startswith(("pymc", "arviz"))]


@pytest.mark.parametrize("name", sorted(set(commands.commands) - {"demo"}))
def test_help_has_an_example(run_cli, name):
    assert f"urnmix {name} " in run_cli(f"{name} --help").split("Example")[1]


def test_hmm_and_lda_commands(run_cli, tmp_path):
    rows = [
        (subject, year, "abb"[(year + subject) % 3]) for subject in range(6) for year in range(9)
    ]
    pd.DataFrame(rows, columns=["who", "year", "job"]).to_csv("long.csv", index=False)
    summary = run_cli("fit long.csv -k 2 --sequence who --time year --seed 1 --out hmm --json")
    assert (
        summary["model"] == "HMM"
        and run_cli("predict hmm long.csv --json")["paths"] == summary["paths"]
    )
    assert len(pd.read_csv("hmm/paths.csv")) == 54
    pd.DataFrame({"text": simulate_demo_corpus(80)}).to_csv("texts.csv", index=False)
    summary = run_cli("fit texts.csv -k 4 --model lda --seed 1 --out lda --json")
    assert run_cli("predict lda texts.csv --json")["labels"] == summary["labels"]
    assert len(run_cli("compare-completion texts.csv -k 4 --folds 2 --json")["table"]) == 3


@ignore_unidentified
def test_fit_accepts_cluster_names_and_priors(run_cli, tmp_path):
    (tmp_path / "t.csv").write_text("stool,serology,n\n1,1,40\n1,0,3\n0,1,80\n0,0,30\n")
    (tmp_path / "p.json").write_text('{"stool": {"well": [1, 99]}, "serology": {"ill": [9, 1]}}')
    run_cli("fit t.csv -k well,ill --priors p.json --weight-concentration 1,3 --seed 1 --out named")
    assert pd.read_csv("named/memberships.csv")["cluster"].tolist()[::3] == ["ill", "well"]


def test_exported_model_predicts_like_its_fit_and_holds_no_ids(run_cli, answers, tmp_path):
    run_cli("fit answers.csv -k 3 --seed 1 --out three")
    run_cli("export-model three --out model.nc")
    actual, expected = (
        run_cli(f"predict {name} answers.csv --json") for name in ("model.nc", "three")
    )
    np.testing.assert_allclose(actual["probabilities"], expected["probabilities"])
    assert b"p89" in (tmp_path / "three/fit.nc").read_bytes()
    assert b"p89" not in (tmp_path / "model.nc").read_bytes()


def test_check_prior_takes_a_posterior(run_cli, answers):
    run_cli(f"sample answers.csv -k 3 {FAST_OPTIONS} --out three")
    assert "weight_concentration" in run_cli("check-prior three/posterior.nc")
