"""Simulated surveys with known parameters."""

import numpy as np
import pandas as pd

ITEMS = list("ABCDEF")


def simulate_items(rng, row_count=1000, labels=None):
    """Return six binary items from two classes with response probabilities 0.8 and 0.2."""
    if labels is None:
        labels = rng.random(row_count) < 0.4
    answers = rng.random((len(labels), len(ITEMS))) < np.where(labels, 0.8, 0.2)[:, None]
    return pd.DataFrame(answers.astype(float), columns=ITEMS)


def simulate_clustered_items(rng, unit_count=100, unit_size=10, correlation=0.1):
    """Return items and a ``unit`` column; each pattern has intraclass `correlation` in a unit."""
    units = np.arange(unit_count * unit_size) // unit_size
    frame = simulate_items(rng, len(units))
    prototypes = simulate_items(rng, unit_count)
    is_copy = rng.random(len(units)) < correlation**0.5
    frame[is_copy] = prototypes.to_numpy()[units[is_copy]]
    return frame.assign(unit=units)


def add_dependence(frame, rng, rate=0.35):
    """Return a copy in which F is set to E with probability `rate` where both are observed."""
    is_copy = (rng.random(len(frame)) < rate) & frame["E"].notna() & frame["F"].notna()
    return frame.assign(F=frame["F"].mask(is_copy, frame["E"]))
