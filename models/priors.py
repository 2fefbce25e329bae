"""Priors as tables, with a row for each parameter and a column for each cluster.

A table with a single column applies to every cluster, for any K.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

CONCENTRATION_RANGE = (1e-3, 1e3)  # the range in which LDA's concentrations are learned


def as_prior_table(values: ArrayLike, size: int) -> np.ndarray:
    """Return 2-D ``values`` as a table; repeat other values down one column of ``size`` rows."""
    table = np.asarray(values, float)
    return np.ascontiguousarray(table if table.ndim == 2 else np.resize(table, size)[:, None])


def broadcast_by_cluster(table: Any, k: int) -> Any:
    """Return the prior with shape (K, size), as PyMC takes it. ``table`` may be a PyMC variable."""
    return (table * np.ones(k)).T


def compute_exchangeability_classes(k: int, *tables: np.ndarray) -> np.ndarray:
    """Return an integer for each cluster, equal for clusters whose columns agree in all tables."""
    cluster_specific_tables = [table for table in tables if table.shape[1] > 1]
    if not cluster_specific_tables:
        return np.zeros(k, int)
    return np.unique(np.vstack(cluster_specific_tables), axis=1, return_inverse=True)[1]
