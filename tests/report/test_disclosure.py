"""Tests that a report contains no data that urnmix reported as excluded or suppressed."""

import numpy as np
import pandas as pd
import pytest
from pages import read_full_text, read_page_data
from survey_cases import ITEMS, simulate_items

import urnmix as um

WRITE_IN = "Other: call me on 555-0142"


@pytest.fixture(scope="module")
def survey():
    frame = simulate_items(np.random.default_rng(0), 200).map({0: "no", 1: "yes"}.get)
    frame["name"] = [f"Respondent {index}" for index in range(200)]
    frame["town"] = ["Tinyville"] * 4 + ["Leeds", "York"] * 98
    frame.loc[7, "A"] = WRITE_IN
    return frame


def write_report(model, data, path, **report_options):
    return um.report(um.fit_em(model, data, effort="low", seed=1), data, path, **report_options)


@pytest.mark.parametrize("model", [um.CategoricalMixture(2), um.MixedMixture(2)])
def test_rare_levels_and_cells_are_suppressed(survey, model, tmp_path):
    data = um.read(survey, columns=ITEMS)
    columns = ["town", "name"]
    full_text = read_full_text(write_report(model, data, tmp_path / "full.html", by=columns))
    path = write_report(model, data, tmp_path / "public.html", by=columns, documents=False)
    for private_text in ("555-0142", "Tinyville", "Respondent 7"):
        assert private_text in full_text and private_text not in read_full_text(path)
    towns, names = read_page_data(path)["columns"]
    assert towns["values"] == ["Leeds", "York"] and names["values"] == ["(rare values)"]
    assert read_page_data(path)["levels"]["2"]["shares"][0]["rows"] == [98, 98]


def test_rare_positive_level_is_suppressed(survey, tmp_path):
    frame = survey.assign(A=np.where(survey["A"] == WRITE_IN, WRITE_IN, "No"))
    data = um.read(frame, columns=ITEMS)
    path = write_report(um.BernoulliMixture(2), data, tmp_path / "report.html", documents=False)
    assert "555-0142" not in read_full_text(path)


def test_rare_words_and_tiny_clusters_are_suppressed(tmp_path):
    texts = [f"budget deficit audit {'tax ' * index}" for index in range(30)]
    texts += [f"whistleblower zanzibar audit {'zanzibar ' * index}" for index in range(4)]
    data = um.read(texts)
    path = write_report(um.MultinomialMixture(2), data, tmp_path / "report.html", documents=False)
    assert "zanzibar" not in read_full_text(path) and "budget" in read_full_text(path)
    level = read_page_data(path)["levels"]["2"]
    assert level["clusters"][1]["suppressed"] and not level["clusters"][1]["features"]
    assert all(row["cells"][1] is None for row in level["table"])


def test_column_reported_as_excluded_is_not_fitted(tmp_path):
    rng = np.random.default_rng(1)
    frame = simulate_items(rng, 200)
    frame["hiv_status"] = rng.choice(["reactive", "clear"], 200)
    with pytest.warns(um.DataWarning, match="Set aside column 'hiv_status'"):
        data = um.read(frame)
    fit = um.fit_em(um.MixedMixture(2), data, effort="low", seed=1)
    assert fit.model_frame.encoder.features == data.features
    assert "hiv_status" not in read_full_text(um.report(fit, data, tmp_path / "report.html"))
    requested = um.MixedMixture(2, items={"hiv_status": "binary"})
    assert "hiv_status" in um.fit_em(requested, data, effort="low", seed=1).features


def test_fit_can_be_saved_without_row_data(survey, tmp_path):
    data = um.read(survey, id="name", columns=ITEMS[1:], groups="town")
    fit = um.fit_em(um.BernoulliMixture(2), data, effort="low", seed=1)
    um.save(fit, tmp_path / "fit.nc", include_data=False)
    assert b"Respondent" not in (tmp_path / "fit.nc").read_bytes()
    np.testing.assert_allclose(
        um.load(tmp_path / "fit.nc").predict_proba(data), fit.responsibilities
    )


def test_report_uses_ids_of_its_data_argument(survey, tmp_path):
    frame = survey.assign(code=[f"P{index}x" for index in range(200)])
    fit = um.fit_em(um.BernoulliMixture(2), um.read(frame, id="name", columns=ITEMS[1:]), seed=1)
    data = um.read(frame, id="code", columns=ITEMS[1:])
    page = read_full_text(um.report(fit, data, tmp_path / "report.html"))
    assert "P7x" in page and "Respondent 7" not in page


def test_item_with_rare_zero_or_few_answers_is_suppressed(tmp_path):
    frame = simulate_items(np.random.default_rng(0), 200)
    frame["negative"] = (frame.index != 7) * 1
    data = um.read(frame, columns=list(frame))
    path = write_report(um.BernoulliMixture(2), data, tmp_path / "binary.html", documents=False)
    assert [row["item"] for row in read_page_data(path)["levels"]["2"]["table"]] == ITEMS
    frame["salary"] = [91_000.5, 23_000.5] + [np.nan] * 198
    data = um.read(frame, columns=[*ITEMS, "salary"])
    path = write_report(um.MixedMixture(2), data, tmp_path / "mixed.html", documents=False)
    assert read_page_data(path)["levels"]["2"]["table"][-1]["means"] == [None, None]


def test_prevalence_by_column_omits_suppressed_cluster(tmp_path):
    counts = np.random.default_rng(0).poisson(20, (60, 8))
    counts[3, 0] = 900
    data = um.read(pd.DataFrame(counts).assign(site=list("abcd") * 15), exclude="site")
    model = um.MultinomialMixture(2)
    path = write_report(model, data, tmp_path / "report.html", by="site", documents=False)
    prevalence = read_page_data(path)["levels"]["2"]["shares"][0]
    assert max(estimate[0] for estimate in prevalence["shares"][1]) < 0.005
