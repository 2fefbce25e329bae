"""`report`, which writes an interactive report as a single HTML file."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import xarray as xr

from urnmix.data.dataset import Data
from urnmix.fitting.execution_context import use_execution_context
from urnmix.plots.style import COLOURS
from urnmix.report import cluster_tracking
from urnmix.report.clusters import build_cluster_section
from urnmix.report.diagnostics import (
    build_diagnostics_section,
    build_k_selection_section,
    build_settings_section,
)
from urnmix.report.disclosure import find_disclosable_features
from urnmix.report.names import hash_labels
from urnmix.report.rows import pack_rows
from urnmix.report.shares import build_prevalence_tables, select_grouping_columns
from urnmix.results.cluster_result import ClusterResult, LabelClusterResult
from urnmix.results.fit import LocalFit
from urnmix.results.naming import as_cluster_result
from urnmix.results.stability import MIN_SOLID_RECURRENCE, Stability
from urnmix.results.sweep import Sweep
from urnmix.utils.atomic_write import require_writable, write_text
from urnmix.utils.intervals import format_percent


def report(
    result: LocalFit | xr.DataTree | Sweep | Stability,
    data: Data | None,
    path: str | os.PathLike[str],
    *,
    by: Sequence[str] | str = (),
    documents: bool = True,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: bool | None = None,
) -> Path:
    """Write a self-contained HTML report for browsing, searching and naming the clusters.

    The report works offline. If the clustering on which it opens has no refits, a few are run to
    distinguish stable clusters from unstable ones.

    Parameters
    ----------
    result : Fit, DataTree, Sweep or Stability
        The result to display. For a `Sweep`, the report includes every K.
    data : Dataset, DataFrame, array, sparse matrix or None
        The training data, which provides the documents and the other columns.
    path : path
        The HTML file to write.
    by : list of str, optional
        Columns by which to show the clusters' prevalence, in addition to the groups and covariates.
        No other column is included in the report. A date column gives trends.
    documents : bool
        If false, the report contains no document, row or id, and no word, level, cell or cluster
        profile of fewer than five rows. It then shows only the columns in ``by``.
    overwrite : bool
        Whether to replace an existing file.
    jobs, progress
        As in `fit_em`.

    Returns
    -------
    Path
        The path of the written file.

    Examples
    --------
    >>> texts = ["tax budget debt deficit bank loan", "river park tree lake trail forest"] * 10
    >>> fit = um.fit_em(um.MultinomialMixture(2), texts, seed=1)
    >>> um.report(fit, texts, "clusters.html").name
    'clusters.html'
    """
    import jinja2

    require_writable([Path(path)], overwrite)
    with use_execution_context(jobs, progress):
        page, rows = _build_page_data(result, data, by, documents)
    environment = jinja2.Environment(loader=jinja2.PackageLoader("urnmix.report"), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    text = environment.get_template("report.html").render(page=page, rows=rows)
    write_text(text, path, overwrite)
    return Path(path)


def _describe_encoding(clustering: ClusterResult, documents: bool) -> list[str]:
    """Return the notes on the feature encoding, unless they could name a suppressed level."""
    can_name_levels = documents or find_disclosable_features(clustering).all()
    return clustering.model_frame.encoder.describe_encoding() if can_name_levels else []


def _build_page_data(
    result: Any, data: Data | None, by: Sequence[str] | str, documents: bool
) -> tuple[dict[str, Any], str]:
    """Return the data for the report's JavaScript: the page object, and the packed rows."""
    sweep = result if isinstance(result, Sweep) else None
    clustering_list = [
        as_cluster_result(result, k) for k in (sorted(sweep.fits) if sweep else [None])
    ]
    clusterings = {len(clustering.names): clustering for clustering in clustering_list}
    selected_k = sweep.best_k if sweep else next(iter(clusterings))
    if isinstance(result, Stability):
        result = result.result
    model_frame = clusterings[selected_k].model_frame
    dataset = clusterings[selected_k].match_dataset(data)
    columns = select_grouping_columns(clusterings[selected_k], dataset, by, documents)
    axes = [axis for axis, _ in columns]
    cluster_ids = cluster_tracking.assign_cluster_ids(clusterings, selected_k)
    # Prevalence intervals for high-dimensional data require refits, so every K then needs them.
    refit_ks = set(
        clusterings if axes and model_frame.encoder.open_vocabulary else [selected_k]
    ) - {1}
    clusterings |= {k: clusterings[k].ensure_refits() for k in refit_ks}
    flows = {
        k: cluster_tracking.compute_flows(clusterings[k], clusterings[next_k])
        for k, next_k in pairwise(clusterings)
    }
    sections_by_k: dict[int, Any] = {
        k: {
            "digest": hash_labels(clustering),
            "identities": cluster_ids[k],
            "flows": flows.get(k, []),
            "shares": build_prevalence_tables(clustering, dataset, axes, documents),
            "notes": _describe_encoding(clustering, documents),
        }
        | build_cluster_section(clustering, documents)
        | build_diagnostics_section(result, clustering, k == selected_k, documents)
        for k, clustering in clusterings.items()
    }
    page = {
        "count": int(model_frame.data.frequency.sum()),
        "noun": model_frame.noun,
        "words": model_frame.encoder.open_vocabulary,
        "rates": model_frame.encoder.kind == "counts",
        "divided": not isinstance(clusterings[selected_k], LabelClusterResult),
        "documents": documents,
        "chosen": selected_k,
        "solid": MIN_SOLID_RECURRENCE,
        "interval": format_percent(),
        "colours": COLOURS,
        "columns": [
            {"name": str(axis.name or ""), "values": axis.labels, "timed": is_date}
            for axis, is_date in columns
        ],
        "levels": sections_by_k,
        "choice": build_k_selection_section(sweep) if sweep else None,
        "settings": build_settings_section(result, clusterings[selected_k]),
    }
    cards = [card for section in sections_by_k.values() for card in section["clusters"]]
    example_rows = [row for card in cards for row in card["typical"] + card["borderline"]]
    packed_rows = pack_rows(clusterings, dataset, axes, example_rows) if documents else ""
    return page, packed_rows
