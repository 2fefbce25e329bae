"""`merge_clusters`: combining several clusters of a fit into one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from urnmix.data.dataset import Data
from urnmix.errors import InvalidArgumentError, format_names
from urnmix.results.cluster_result import find_cluster, get_cluster_names
from urnmix.results.fit import LocalFit
from urnmix.results.merged_fit import MergedFit
from urnmix.results.stability import Stability
from urnmix.results.sweep import Sweep


def merge_clusters(
    fit: LocalFit | Sweep | Stability,
    data: Data | None,
    merges: Mapping[str, Sequence[int | str]],
) -> Any:
    """Merge clusters under new names by summing their weights and memberships, without refitting.

    Parameters
    ----------
    fit : Fit, Sweep or Stability
        A result of any model. For a sweep, the fit at its ``best_k`` is used.
    data : Dataset, DataFrame, array, sparse matrix or None
        The training data. A fit stores its data, so ``data`` must be the same or None.
    merges : dict
        For each new name, the clusters to merge, by their names or numbers in the fit.

    Returns
    -------
    Fit or Stability
        A merged cluster takes the position of its first member. The other clusters keep their
        order and any names, and are renumbered from 0.

    Examples
    --------
    >>> rows = [[9, 0, 0]] * 4 + [[0, 9, 0]] * 3 + [[0, 0, 9]] * 2
    >>> fit = um.fit_em(um.MultinomialMixture(3), rows, seed=1)
    >>> merged = um.merge_clusters(fit, rows, {"outer": [0, 2]})
    >>> merged.names, merged.labels.tolist()
    (('outer', '1'), [0, 0, 0, 0, 1, 1, 1, 0, 0])
    """
    if isinstance(fit, Stability):
        return Stability(merge_clusters(fit.result, data, merges), fit.refits)
    if isinstance(fit, Sweep):
        fit = fit.fits[fit.best_k]
    if not isinstance(fit, LocalFit):
        raise InvalidArgumentError(
            f"merge_clusters needs a fit, not {type(fit).__name__}. Pass the result of fit_em."
        )
    if data is not None:
        fit.model_frame.match_dataset(data)
    old_names = get_cluster_names(fit.names, fit.k)
    representatives = np.arange(fit.k)
    user_names = {index: name for index, name in enumerate(old_names) if name != str(index)}
    for name, members in _resolve_merges(merges, old_names).items():
        representatives[members] = min(members)
        user_names[min(members)] = name
    retained, new_indices = np.unique(representatives, return_inverse=True)
    names = [user_names.get(old, str(new)) for new, old in enumerate(retained.tolist())]
    duplicate_names = {name for name in names if names.count(name) > 1}
    if duplicate_names:
        raise InvalidArgumentError(
            f"Another cluster is already named {format_names(duplicate_names)}. Include it in the "
            "merge, or choose another name."
        )
    if isinstance(fit, MergedFit):
        return MergedFit.from_fields(fit.source, new_indices[fit.joined], tuple(names))
    return MergedFit.from_fields(fit, new_indices, tuple(names))


def _resolve_merges(merges: Any, names: list[str]) -> dict[str, list[int]]:
    """Validate ``merges`` and return the sorted cluster indices for each new name."""
    is_valid = isinstance(merges, Mapping) and all(
        np.ndim(members) == 1 and len(members) for members in merges.values()
    )
    if not is_valid:
        raise InvalidArgumentError(
            'merges must map each new name to a list of clusters, as in {"Immigration": [3, 7]}.'
        )

    indices_by_name = {
        str(name): sorted({find_cluster(member, names) for member in members})
        for name, members in merges.items()
    }
    merged = [cluster for indices in indices_by_name.values() for cluster in indices]
    duplicate_names = {names[cluster] for cluster in merged if merged.count(cluster) > 1}
    if duplicate_names:
        raise InvalidArgumentError(
            f"Cluster {format_names(duplicate_names)} is in two merges. List each cluster once."
        )
    return indices_by_name
