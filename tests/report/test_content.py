"""Tests of the data embedded in an HTML report."""

import json

import numpy as np
import pandas as pd
import pytest
from pages import read_full_text, read_page_data, read_page_rows

import urnmix as um
from urnmix.cli.demo import simulate_demo_corpus
from urnmix.report import rows
from urnmix.report.intervals import compute_fit_intervals
from urnmix.report.names import apply_exported_names


@pytest.fixture(scope="module")
def clinic():
    frame = pd.DataFrame(
        {"text": simulate_demo_corpus(60), "id": [f"secret{n}" for n in range(60)]}
    )
    data = um.read(frame.assign(clinic=["northside", "southside"] * 30), groups="clinic")
    return frame, data, um.fit_em(um.MultinomialMixture(2), data, seed=1)


def test_documents_false_omits_texts_ids_and_groups(clinic, tmp_path):
    frame, data, fit = clinic
    with_documents = read_full_text(um.report(fit, data, tmp_path / "with.html"))
    without_documents = read_full_text(
        um.report(fit, data, tmp_path / "without.html", documents=False)
    )
    for private_text in (frame["text"][0], "secret7", "southside", "contains the documents"):
        assert private_text in with_documents and private_text not in without_documents


def test_report_proportions_match_prevalence(clinic, tmp_path):
    _, data, fit = clinic
    prevalence = read_page_data(um.report(fit, data, tmp_path / "r.html"))["levels"]["2"]["shares"][
        0
    ]
    expected = um.prevalence(fit, data, by="clinic").table.to_numpy().reshape(2, 2, 3)
    np.testing.assert_allclose(np.swapaxes(prevalence["shares"], 0, 1), expected, atol=1e-5)


def test_text_limit_drops_texts_without_truncating_them(clinic, tmp_path, monkeypatch):
    frame, data, fit = clinic
    monkeypatch.setattr(rows, "MAX_TEXTS", 20)
    row_data = read_page_rows(um.report(fit, data, tmp_path / "r.html"))
    embedded_texts = pd.Series(row_data["texts"]).dropna()
    assert (
        len(embedded_texts) == 20 and (embedded_texts == frame["text"][embedded_texts.index]).all()
    )
    assert row_data["places"]["2"]["cluster"] == fit.labels.tolist()


def test_well_separated_fit_has_binomial_intervals():
    rng = np.random.default_rng(0)
    labels = np.arange(1000) < 300
    answers = np.column_stack([*[labels] * 6, rng.random(1000) < 0.4])
    fit = um.fit_em(um.BernoulliMixture(2), answers, seed=1)
    lower, upper = compute_fit_intervals(fit.as_cluster_result())
    weight_half_width = 1.598 * np.sqrt(0.21 / 1000)
    np.testing.assert_allclose((upper - lower)[:, 0] / 2, weight_half_width, rtol=0.03)
    probability_half_width = 1.598 * np.sqrt(0.24 / np.array([700, 300]))
    np.testing.assert_allclose((upper - lower)[:, -1] / 2, probability_half_width, rtol=0.05)
    assert (upper - lower)[:, 1].max() < 0.02


@pytest.mark.parametrize(
    ("entries", "message"),
    [([{"k": 2, "clusters": "0", "names": ["a", "b"]}], "other clusters"), ({"a": 1}, "cannot be")],
)
def test_names_file_raises_for_other_clusters_or_invalid_format(clinic, tmp_path, entries, message):
    path = tmp_path / "names.json"
    path.write_text(json.dumps(entries))
    with pytest.raises(um.DataError, match=message):
        apply_exported_names(path, clinic[2])


@pytest.mark.filterwarnings("ignore::urnmix.ConvergenceWarning")
def test_report_of_loaded_posterior_flags_empty_cluster(tmp_path):
    answers = np.random.default_rng(0).random((300, 6)) < 0.3
    model = um.BernoulliMixture(2, weight_concentration=[50, 0.1])
    posterior = um.sample(model, answers, sampler="gibbs", draws=100, tune=50, chains=2, seed=1)
    um.save(posterior, tmp_path / "posterior.nc")
    page = read_page_data(um.report(um.load(tmp_path / "posterior.nc"), None, tmp_path / "r.html"))
    assert "seed=1" in page["settings"]["Run"] and page["levels"]["2"]["clusters"][1]["empty"]
    assert "No row belongs to cluster(s) 1" in " ".join(um.diagnose(posterior).notes)


def test_single_cluster_has_prevalence_one(clinic):
    fit = um.fit_em(um.MultinomialMixture(1), clinic[1], seed=1)
    np.testing.assert_allclose(um.prevalence(fit, by="clinic").table, 1)
