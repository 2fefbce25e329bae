"""Conversion of any result to a `ClusterResult`, and naming of its clusters."""

import json
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import xarray as xr

from urnmix.errors import InvalidArgumentError
from urnmix.results.cluster_result import ClusterResult, validate_names
from urnmix.results.posterior import adapt_posterior
from urnmix.utils.formatting import Printable


def as_cluster_result(result: Any, k: int | None = None) -> ClusterResult:
    """Return the `ClusterResult` of a fit, a posterior, or a sweep at ``k``.

    For a sweep, the posterior is used if it is trusted, and otherwise the fit.
    """
    if isinstance(result, xr.DataTree):
        return adapt_posterior(result)
    if not isinstance(result, Printable) or not hasattr(result, "as_cluster_result"):
        type_name = type(result).__name__
        if type_name == "DatalessFit":
            hint = " A result that was saved with include_data=False only predicts."
        elif hasattr(result, "on_sample"):
            hint = " Pass its on_sample."
        else:
            hint = ""
        raise InvalidArgumentError(
            f"This needs a fit, a posterior or a sweep, not {type_name}.{hint}"
        )
    return result.as_cluster_result(k)


def name_clusters[Result](
    result: Result, names: Sequence[str] | dict[int, str], k: int | None = None
) -> Result:
    """Return a copy of a fit, a posterior or a sweep with named clusters.

    The names are saved with the result, and appear in all its tables and plots.

    Parameters
    ----------
    result : Fit, DataTree, Sweep or Stability
        The result whose clusters to name. It is not modified.
    names : list of str (K,), or dict from cluster numbers to str
        Distinct names. Clusters that a dict omits keep their current names.
    k : int, optional
        For a sweep, the K to name; by default the length of the list, or else ``best_k``.

    Returns
    -------
    Fit, DataTree, Sweep or Stability
        A copy of ``result``, of the same type.

    Examples
    --------
    >>> fit = um.fit_em(um.MultinomialMixture(2), [[9, 0], [8, 1], [0, 9]], seed=1)
    >>> um.name_clusters(fit, {1: "rare"}).names
    ('0', 'rare')
    """
    if hasattr(result, "with_names"):
        return result.with_names(names, k)
    cluster_names = validate_names(names, as_cluster_result(result).names)
    tree = cast(Any, result).copy()
    tree.attrs["names"] = json.dumps(cluster_names)
    for group in ("posterior", "memberships"):
        tree[group] = (
            tree[group].to_dataset().assign_coords(cluster=np.array(cluster_names, object))
        )
    return tree
