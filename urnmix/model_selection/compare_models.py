"""Comparison of partitions by their agreement, and of posteriors by LOO."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from urnmix.data.index_alignment import align_to_rows, as_ids
from urnmix.data.schema import Schema
from urnmix.diagnostics.loo import compare_pointwise, estimate_loo
from urnmix.errors import InvalidArgumentError, format_names
from urnmix.fitting.execution_context import use_execution_context
from urnmix.model_selection.agreement import Agreement
from urnmix.preprocessing.encoders import CountEncoder
from urnmix.results.cluster_result import ClusterResult
from urnmix.results.fit import Fit
from urnmix.results.naming import as_cluster_result
from urnmix.results.posterior import get_convergence, load_model_frame


def _collect_arguments(
    positional: tuple[Any, ...], keywords: dict[str, Any], noun: str
) -> dict[str, Any]:
    """Return all arguments by name. Positional ones are named "<noun> 1", "<noun> 2" and so on."""
    if (
        len(positional) == 1
        and isinstance(positional[0], Mapping)
        and not isinstance(positional[0], xr.DataTree)
    ):
        keywords = {str(name): value for name, value in positional[0].items()} | keywords
        positional = ()
    arguments = {f"{noun} {number}": value for number, value in enumerate(positional, 1)} | keywords
    if len(arguments) < 2:
        raise InvalidArgumentError(f"Give at least two {noun}s to compare.")
    return arguments


def compare_partitions(*partitions: Any, **named: Any) -> Agreement:
    """Measure agreement among fits, posteriors, fitted scikit-learn clusterers and label arrays.

    Results and pandas series are matched by id. Missing labels are dropped pairwise.

    Parameters
    ----------
    *partitions, **named : Fit, DataTree, fitted clusterer, Series or array
        At least two partitions of the same rows, passed by position, by keyword or as one dict.

    Returns
    -------
    Agreement

    References
    ----------
    Hubert and Arabie (1985), Comparing partitions.

    Examples
    --------
    >>> um.compare_partitions([0, 0, 1, 1], ["b", "b", "a", "a"]).ari.to_numpy().tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    """
    from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

    sources = {
        name: as_cluster_result(source) if isinstance(source, Fit | xr.DataTree) else source
        for name, source in _collect_arguments(partitions, named, "partition").items()
    }
    model_frame = next(
        (source.model_frame for source in sources.values() if isinstance(source, ClusterResult)),
        None,
    )
    first_series = next(
        (source for source in sources.values() if isinstance(source, pd.Series)), None
    )
    columns = {}
    frequency = model_frame.data.frequency if model_frame else None
    for name, source in sources.items():
        if isinstance(source, ClusterResult):
            has_ids = not source.model_frame.encoder.schema.positional
            source = pd.Series(source.labels, source.model_frame.ids) if has_ids else source.labels
        source = getattr(source, "labels_", getattr(source, "row_labels_", source))
        description = f"labels of {name!r}"
        if np.ndim(source) != 1:
            raise InvalidArgumentError(
                f"{name!r} must be a result, or contain one label for each row."
            )
        if model_frame is not None:
            source = model_frame.align_values(source, description)
        elif first_series is not None:
            source = align_to_rows(source, description, Schema(), as_ids(first_series.index))
        columns[name] = pd.Series(np.asarray(source, object)).infer_objects()
    if len({len(column) for column in columns.values()}) > 1:
        sizes = ", ".join(f"{name} has {len(column):,}" for name, column in columns.items())
        raise InvalidArgumentError(f"The partitions label different numbers of rows: {sizes}.")
    labels = pd.DataFrame(columns)
    frequency = np.ones(len(labels), int) if frequency is None else frequency
    codes = [np.repeat(pd.factorize(labels[name])[0], frequency) for name in labels]

    def compute_matrix(metric: Callable[[np.ndarray, np.ndarray], float]) -> pd.DataFrame:
        def score_pair(first: np.ndarray, second: np.ndarray) -> float:
            is_labelled = (first >= 0) & (second >= 0)
            return metric(first[is_labelled], second[is_labelled])

        values = [[score_pair(first, second) for second in codes] for first in codes]
        return pd.DataFrame(values, labels.columns, labels.columns)

    return Agreement(
        compute_matrix(adjusted_rand_score),
        compute_matrix(normalized_mutual_info_score),
        labels,
        frequency,
    )


def compare_models(*posteriors: Any, **named: Any) -> pd.DataFrame:
    """Rank posteriors of the same data by LOO, best first.

    Parameters
    ----------
    *posteriors, **named : DataTree
        At least two posteriors, passed by position, by keyword or as one dict.

    Returns
    -------
    DataFrame
        ArviZ's ``elpd``, ``se``, ``elpd_diff``, ``dse`` and stacking ``weight``, and whether each
        fit is ``trusted``.

    Raises
    ------
    InvalidArgumentError
        If the posteriors do not model the same outcomes, as when one models counts and another
        their presence.

    References
    ----------
    Yao, Vehtari, Simpson and Gelman (2018), Using stacking to average Bayesian predictive
    distributions.

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> one, two = (um.sample(um.MultinomialMixture(k), rows, seed=1) for k in (1, 2))
    >>> um.compare_models(one=one, two=two).index.tolist()
    ['two', 'one']
    """
    trees = _collect_arguments(posteriors, named, "model")
    frames = {name: load_model_frame(tree) for name, tree in trees.items()}
    # A PyMC model may expand weights into rows, which changes the fingerprint of the same data.
    should_expand = len({frame.fingerprint for frame in frames.values()}) > 1
    outcomes = {
        name: (
            isinstance(frame.encoder, CountEncoder),
            (frame.expand_observations() if should_expand else frame).fingerprint,
        )
        for name, frame in frames.items()
    }
    first_name = next(iter(outcomes))
    mismatched_names = [name for name in outcomes if outcomes[name] != outcomes[first_name]]
    if mismatched_names:
        raise InvalidArgumentError(
            f"{format_names(mismatched_names)} and {first_name!r} do not model the same data, "
            "so their elpd cannot be compared. They need the same rows and features, and all "
            "counts or all items. compare_partitions can still compare their clusters."
        )
    extra_outcomes = {name: tree.attrs.get("further_outcomes", "") for name, tree in trees.items()}
    if len(set(extra_outcomes.values())) > 1:
        name = max(extra_outcomes, key=lambda name: len(extra_outcomes[name]))
        raise InvalidArgumentError(
            f"The pymc_model of {name!r} also observes {extra_outcomes[name]}, so its elpd covers "
            "more data than another model's. Give all the models the same observed variables."
        )
    with use_execution_context(None, None):
        loos = {name: estimate_loo(tree) for name, tree in trees.items()}
    table = compare_pointwise(pd.DataFrame({name: loo.elpd_i.values for name, loo in loos.items()}))
    table["trusted"] = [
        not get_convergence(trees[name]).problems and not loos[name].warning for name in trees
    ]
    return table.sort_values("elpd", ascending=False).rename_axis("model")
