"""Repeats a simulation over seeds, in one process for each core."""

import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np


def map_seeds(function, count):
    with ProcessPoolExecutor(initializer=warnings.simplefilter, initargs=("ignore",)) as pool:
        return np.array(list(pool.map(function, range(count))))


def get_fast_options(seed):
    return {"draws": 400, "tune": 100, "chains": 2, "seed": seed, "jobs": 1}
