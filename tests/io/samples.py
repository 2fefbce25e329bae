"""Sample tables and helper functions for the tests of `urnmix.read`."""

import numpy as np
import pandas as pd

import urnmix as um

REVIEWS = [
    "Great product",
    "The battery died after two days",
    "Arrived late and the box was torn open",
    "Would buy it again for the price",
    "The screen is bright but scratches easily",
]


def make_counts(row_count=24, column_count=3, mean=20, seed=0):
    """Return a table of Poisson counts with columns A, B, C, ..."""
    values = np.random.default_rng(seed).poisson(mean, (row_count, column_count))
    return pd.DataFrame(values, columns=[chr(65 + index) for index in range(column_count)])


def make_answers(levels, row_count=40, column_count=4, seed=0):
    """Return a table of uniform draws from `levels` with columns Q1, Q2, ..."""
    values = np.random.default_rng(seed).choice(np.array(levels, object), (row_count, column_count))
    return pd.DataFrame(values, columns=[f"Q{index + 1}" for index in range(column_count)])


def add_ids(frame):
    """Return `frame` with a leading `id` column of S0, S1, ..."""
    return frame.set_axis(
        pd.Index([f"S{index}" for index in range(len(frame))], name="id")
    ).reset_index()


def write_and_read(tmp_path, content, name="table.csv", encoding="utf-8", **read_options):
    """Write `content` (text, or a DataFrame as CSV) to a file and return it read by `um.read`."""
    text = content if isinstance(content, str) else content.to_csv(index=False)
    (tmp_path / name).write_bytes(text.encode(encoding))
    return um.read(tmp_path / name, **read_options)


def assert_data_equals(data, expected):
    """Assert that `data` has the feature names and values of the DataFrame `expected`."""
    assert data.features == list(expected.columns)
    assert data.to_frame().to_numpy().tolist() == expected.to_numpy().tolist()


def fit_one_cluster(family, data):
    """Return the maximum-likelihood fit of the model class `family` with k=1."""
    return um.fit_em(family(1), data, estimate="ml")
