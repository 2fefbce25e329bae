"""Tests of saving and loading results, older file formats and checkpoints."""

import json
import os
import re
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from cases import FAMILIES, simulate_separated_clusters
from fixtures.write_results import build_inputs, compute_figures
from warning_filters import ignore_pareto_k, ignore_short_chains, ignore_unidentified

import urnmix as um
from urnmix.model_selection import comparison

SHORT_RUN = {"draws": 60, "tune": 60, "chains": 2, "seed": 1}
FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXTS = ["Taxes and budgets", "taxing the budget", "rivers of forests", "A forest river", ""]


def save_and_load(result, tmp_path):
    um.save(result, tmp_path / "result.nc", overwrite=True)
    return um.load(tmp_path / "result.nc")


@pytest.mark.parametrize("family", [*FAMILIES, um.KMeans])
def test_loaded_fit_equals_saved_fit(family, tmp_path):
    frame = pd.DataFrame(
        simulate_separated_clusters(um.MultinomialMixture if family is um.KMeans else family, 60)[0]
    )
    frame = frame.add_prefix("é=").set_axis([f"{n:03}" for n in range(60)])
    covariates = None if family is um.KMeans else {"g": ["x", "y", "z"] * 20}
    fit = um.name_clusters(um.fit_em(family(2), frame, covariates=covariates, seed=1), ["A", "<b>"])
    loaded = save_and_load(fit, tmp_path)
    assert (loaded.model, loaded.seed, str(loaded)) == (fit.model, 1, str(fit))
    for name in ("components", "responsibilities", "trace", "ids", "restarts"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(fit, name))
    assert getattr(loaded, "bic", None) == getattr(fit, "bic", None)
    np.testing.assert_array_equal(
        loaded.score_samples(frame, covariates), fit.score_samples(frame, covariates)
    )


def test_loaded_fit_preserves_text_preprocessing(tmp_path):
    fit = um.fit_em(um.MultinomialMixture(2), um.read(TEXTS, stem="english", ngrams=2), seed=1)
    np.testing.assert_array_equal(
        save_and_load(fit, tmp_path).predict_proba(TEXTS), fit.responsibilities
    )


@pytest.mark.parametrize("family", FAMILIES)
@ignore_pareto_k
@ignore_short_chains
def test_saved_posterior_loads_in_urnmix_and_arviz(family, tmp_path):
    posterior = um.name_clusters(
        um.sample(family(2), simulate_separated_clusters(family, 40, k=2)[0], **SHORT_RUN),
        ["a", "b"],
    )
    loaded = save_and_load(posterior, tmp_path)
    assert loaded.equals(posterior) and str(um.diagnose(loaded)) == str(um.diagnose(posterior))
    assert um.loo(loaded, refit=False).elpd == um.loo(posterior, refit=False).elpd
    assert (
        "weights[a]"
        in az.summary(az.from_netcdf(tmp_path / "result.nc"), var_names="weights").index
    )


def test_other_result_types_round_trip(tmp_path):
    data = simulate_separated_clusters(um.BernoulliMixture, 80)[0]
    model = um.BernoulliMixture(3, (1, 2))
    sweep = um.compare_k(model, data, [1, 3], sampler="gibbs", bootstrap=2, **SHORT_RUN)
    fit, posterior = sweep.fits[3], sweep.posteriors[3]
    results = [
        sweep,
        sweep.k_posterior,
        um.loo(posterior),
        um.diagnose(posterior),
        um.check(posterior),
        um.stability(fit, refits=2),
        um.check_prior(fit, [2]),
        um.compare_em_mcmc(fit, posterior),
        um.describe(posterior, data),
        um.compare_partitions(fit, posterior),
        um.compare_models(*sweep.posteriors.values()),
        um.covariate_effects(um.fit_em(model, data, covariates=np.arange(80), seed=1)),
    ]
    for result in results:
        loaded = save_and_load(result, tmp_path)
        assert type(loaded) is type(result) and str(loaded) == str(result)
    loaded = save_and_load(sweep, tmp_path)
    pd.testing.assert_frame_equal(loaded.table, sweep.table, check_index_type=False)
    assert loaded.posteriors[3].equals(posterior)
    assert um.check(loaded.posteriors[3]).table.equals(results[4].table)


def test_format_one_sweep_loads():
    sweep = um.load(FIXTURES / "sweep-format-1.nc")
    expected = pd.read_csv(FIXTURES / "sweep-format-1.csv")
    np.testing.assert_allclose(
        sweep.fits[2].predict_proba(TEXTS), expected[["p0", "p1"]], atol=1e-12
    )
    np.testing.assert_allclose(sweep.fits[2].score_samples(TEXTS), expected["score"], atol=1e-12)
    np.testing.assert_allclose(um.loo(sweep.posteriors[2], refit=False).elpd_i, expected["elpd"])
    assert "Choosing K" in str(sweep) and sweep.fits[2].names == ("money", "nature")


def is_subsequence(actual, expected):
    remaining = iter(expected)
    return all(any(np.isclose(a, b, 1e-9, 1e-12) for b in remaining) for a in actual)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_older_formats_load_and_reproduce_stored_values(tmp_path, version):
    with tarfile.open(FIXTURES / f"format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    data = build_inputs()
    for name, expected in json.loads((tmp_path / "expected.json").read_text()).items():
        loaded = um.load(tmp_path / f"{name}.nc")
        for result in (loaded, save_and_load(loaded, tmp_path)):
            assert expected["type"] in [base_class.__name__ for base_class in type(result).__mro__]
            assert str(result)
            assert getattr(result, "best_k", None) == expected["best_k"]
            if expected["printed"]:  # every number in the stored output is still printed
                numbers = re.findall(r"\d[\d,]*\.\d+", expected["printed"])
                assert numbers and [n for n in numbers if n not in str(result)] == [], name
                continue
            actual = compute_figures(result, data[expected["data"]])
            expected_figures = list(expected["figures"])
            if not isinstance(result, um.Fit):
                # The stored list includes the separating ranking, which is computed, not saved.
                features = um.describe(result).features.query("ranking != 'separating'")
                assert is_subsequence(features["probability"], expected_figures.pop(1)), name
                del actual[1]
            for actual_values, expected_values in zip(actual, expected_figures):
                np.testing.assert_allclose(
                    np.ravel(actual_values), expected_values, 1e-9, 1e-12, err_msg=name
                )


def test_format_three_survey_groups_load_as_sampling_units(tmp_path):
    with tarfile.open(FIXTURES / "format-3.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    fit, goodness = (um.load(tmp_path / name) for name in ("fit-survey.nc", "goodness.nc"))
    for result in (fit, save_and_load(fit, tmp_path)):
        assert "12 sampling units" in str(result) and not hasattr(result, "group_weights")
        np.testing.assert_allclose(um.goodness_of_fit(result).weights, goodness.weights, rtol=1e-4)
        assert len(um.prevalence(result, by="village").cells) == 12


def test_ids_with_nul_character_round_trip_through_checkpoint_and_save(tmp_path):
    ids = [f"row\0{index}" for index in range(60)]
    data = um.read(simulate_separated_clusters(um.MultinomialMixture, 60)[0], ids=ids)
    for _ in range(2):  # the second call resumes
        sweep = um.compare_k(um.MultinomialMixture(1), data, [3], checkpoint=tmp_path, seed=1)
        assert save_and_load(sweep, tmp_path).fits[3].ids.tolist() == ids


def test_format_two_description_and_fit_load():
    description, fit = um.load(FIXTURES / "results-format-2.nc")
    np.testing.assert_allclose(
        description.memberships, fit.predict_proba(build_inputs()["ages"]), atol=1e-9
    )
    assert description.crosstab("age")["rows"].sum() == pytest.approx(36) and "Cluster 1" in str(
        description
    )
    assert description.table["rows"].sum() == 36 and len(um.prevalence(fit).table) == 2


@ignore_unidentified
def test_load_raises_for_corrupt_foreign_and_newer_files(tmp_path):
    path = tmp_path / "result.nc"
    um.save(um.fit_em(um.MultinomialMixture(2), TEXTS, seed=1), path)
    valid_bytes = path.read_bytes()
    for content in (
        b"",
        b"a,b\n1,2\n",
        valid_bytes[:100],
        valid_bytes[: len(valid_bytes) // 2],
        valid_bytes[:-10],
    ):
        path.write_bytes(content)
        with pytest.raises(um.DataError, match="cut short"):
            um.load(path)
    for attrs, message in [({}, "not a result"), ({"urnmix_format": 99}, "newer urnmix")]:
        xr.Dataset({"x": ("n", [1])}, attrs=attrs).to_netcdf(path, engine="h5netcdf")
        with pytest.raises(um.DataError, match=message):
            um.load(path)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@ignore_unidentified
def test_existing_file_is_unchanged_after_overwrite_error_and_sigkill(tmp_path):
    path = tmp_path / "result.nc"
    fit = um.fit_em(um.MultinomialMixture(2), TEXTS, seed=1)
    um.save(fit, path)
    original_bytes = path.read_bytes()
    with pytest.raises(um.DataError, match="overwrite"):
        um.save(fit, path)
    script = (
        "import os, sys, h5netcdf, urnmix as um\n"
        "fit = um.load(sys.argv[1])\n"
        "h5netcdf.Group.create_variable = lambda *a, **k: os.kill(os.getpid(), 9)\n"
        "um.save(fit, sys.argv[1], overwrite=True)\n"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == original_bytes


@ignore_short_chains
def test_sweep_resumes_only_from_matching_checkpoint(tmp_path, monkeypatch):
    data = simulate_separated_clusters(um.MultinomialMixture, 60)[0]
    model = um.MultinomialMixture(1)
    settings = SHORT_RUN | {"sampler": "gibbs", "bootstrap": 2, "checkpoint": tmp_path}
    original_score = comparison.score_fit
    scored_ks = []

    def score_with_one_interrupt(model_frame, fit, *args):
        scored_ks.append(fit.k)
        if scored_ks == [1, 2, 3]:
            raise KeyboardInterrupt
        return original_score(model_frame, fit, *args)

    monkeypatch.setattr(comparison, "score_fit", score_with_one_interrupt)
    with pytest.raises(KeyboardInterrupt):
        um.compare_k(model, data, [1, 2, 3], **settings)
    for other_data, change in [(data[::-1], {}), (data, {"seed": 2}), (data, {"draws": 70})]:
        with pytest.raises(um.DataError, match="cannot be resumed"):
            um.compare_k(model, other_data, [1, 2, 3], **settings | change)
    resumed = um.compare_k(model, data, [1, 2, 3], **settings | {"seed": None})
    assert scored_ks == [1, 2, 3, 3]
    uninterrupted = um.compare_k(model, data, [1, 2, 3], **settings | {"checkpoint": None})
    pd.testing.assert_frame_equal(resumed.table, uninterrupted.table, check_exact=True)


@pytest.mark.xfail(strict=True, reason="the ranking of separating features has changed")
@pytest.mark.parametrize("name", ["bursty", "bernoulli", "categorical"])
def test_older_posterior_lists_same_separating_features(tmp_path, name):
    with tarfile.open(FIXTURES / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())[f"posterior-{name}"]
    features = um.describe(um.load(tmp_path / f"posterior-{name}.nc")).features
    np.testing.assert_allclose(features["probability"], expected["figures"][1], 1e-9, 1e-12)


@ignore_short_chains
@pytest.mark.parametrize("model", [um.BernoulliMixture(2), um.HMM(2)], ids=["mixture", "HMM"])
def test_posterior_saved_without_data_keeps_its_means_and_predicts(tmp_path, model):
    data = build_inputs()["sequences" if isinstance(model, um.HMM) else "binary"]
    posterior = um.sample(model, data, **SHORT_RUN)
    um.save(posterior, tmp_path / "model.nc", include_data=False)
    loaded = um.load(tmp_path / "model.nc")
    expected = posterior.posterior["components"].mean(("chain", "draw"))
    np.testing.assert_allclose(loaded.components, expected, atol=1e-6)
    assert len(loaded.predict_proba(data)) == len(data) and not len(loaded.model_frame.ids)
