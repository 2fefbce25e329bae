"""Tests that two inputs that both have ids are aligned by id."""

import numpy as np
import pandas as pd
import pytest
from samples import add_ids, make_answers, write_and_read

import urnmix as um

pytestmark = pytest.mark.filterwarnings("ignore::urnmix.DataWarning")
ITEMS = make_answers([0, 1], 60).astype(int)
VALUES = pd.DataFrame({"x": np.arange(60.0) % 7, "w": 1 + np.arange(60) % 5})


def shuffle_rows(values):
    return values.sample(frac=1, random_state=0)


@pytest.mark.parametrize("index", [range(60), range(500, 440, -1), [f"p{n}" for n in range(60)]])
@pytest.mark.parametrize("frame", [ITEMS, add_ids(ITEMS)])
def test_covariates_and_weights_are_aligned_by_index(frame, index):
    values = shuffle_rows(VALUES.set_axis(index))
    data = um.read(frame.set_axis(index), covariates=values[["x"]], weights=values["w"])
    assert list(data.column("x")) == list(VALUES.x) and list(data.weights) == list(VALUES.w)


def test_file_ids_are_aligned_with_index_or_id_column(tmp_path):
    data = write_and_read(tmp_path, add_ids(ITEMS))
    values = shuffle_rows(add_ids(VALUES[["x"]]))
    model = um.BernoulliMixture(2)
    expected = um.fit_em(model, data, covariates=VALUES[["x"]].to_numpy(), seed=1).log_likelihood
    for covariates in (values, values.set_index("id"), values["x"]):
        assert um.fit_em(model, data, covariates=covariates, seed=1).log_likelihood == expected
    with pytest.raises(um.DataError, match=r"lack the id\(s\) 'S3'"):
        um.fit_em(model, data, covariates=values.set_index("id").rename({"S3": "S99"}))


def test_input_without_ids_is_aligned_by_position():
    weights = shuffle_rows(VALUES["w"])
    for source in (ITEMS.to_numpy(), ITEMS.to_numpy().tolist(), ["tax debt"] * 60):
        assert list(um.read(source, weights=weights).weights) == list(weights)


def test_results_are_aligned_with_labels_and_data_by_id():
    frame = add_ids(ITEMS).set_index("id")
    fit = um.fit_em(um.BernoulliMixture(2), frame, seed=1)
    labels = shuffle_rows(pd.Series(fit.labels, frame.index))
    shuffled_fit = um.fit_em(um.BernoulliMixture(2), shuffle_rows(frame), start=fit)
    assert (um.compare_partitions(fit, labels, shuffled_fit).ari == 1).all(axis=None)
    fit_from_labels = um.fit_em(um.BernoulliMixture(2), frame, start=labels)
    assert (
        fit_from_labels.trace[0]
        == um.fit_em(um.BernoulliMixture(2), frame, start=fit.labels).trace[0]
    )
    description = um.describe(fit, shuffle_rows(frame.assign(side=np.where(fit.labels, "b", "a"))))
    expected = um.describe(fit).crosstab(fit.labels).to_numpy()
    np.testing.assert_allclose(description.crosstab("side").to_numpy(), expected)
    np.testing.assert_allclose(description.crosstab(labels).to_numpy(), expected)


def test_time_steps_of_wide_table_are_aligned_by_name():
    frame = pd.DataFrame(np.sort(np.random.default_rng(0).integers(0, 3, (30, 6)))).add_prefix("t")
    fit = um.fit_em(um.HMM(2), frame, seed=1, effort="low")
    for variant in (frame.iloc[:, ::-1], frame.assign(sex=1)):
        np.testing.assert_allclose(fit.score_samples(variant), fit.score_samples(frame))


def test_single_column_of_symbols_is_one_sequence():
    symbols = np.repeat([0, 1, 0, 1], 50)
    fit = um.fit_em(um.HMM(2), symbols[:, None], seed=1, effort="low")
    assert [len(path) for path in fit.paths] == [200]


def test_months_are_consecutive_across_year_boundary():
    months = [202310, 202311, 202312, 202401, 202402, 202404]
    frame = pd.DataFrame({"who": np.repeat(list("ab"), 6), "month": months * 2, "y": [0, 1] * 6})
    fit = um.fit_em(um.HMM(1), um.read(frame, sequence="who", time="month"))
    assert [len(path) for path in fit.paths] == [7, 7]
