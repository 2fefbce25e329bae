"""The report's sections on the choice of K, convergence, predictive checks and settings."""

import json
from typing import Any

import numpy as np

from urnmix import __version__
from urnmix.data.schema import ALL_COLUMNS
from urnmix.diagnostics.check import check
from urnmix.errors import DataError
from urnmix.inference.em.options import is_costly
from urnmix.inference.partitions import compute_adjusted_rand, match_clusters
from urnmix.postestimation.describe import diagnose
from urnmix.report.cluster_tracking import compute_overlap
from urnmix.report.numbers import to_json_numbers
from urnmix.results.cluster_result import ClusterResult
from urnmix.results.convergence_report import describe_convergence
from urnmix.results.fit import Fit, LocalFit
from urnmix.results.naming import as_cluster_result
from urnmix.results.sweep import Sweep
from urnmix.utils.formatting import format_table_cells
from urnmix.utils.intervals import get_interval_quantiles

_INTERNAL_SETTINGS = (
    "max_temperatures",
    "tempering_budget",
    "extension_budget",
    "rungs",
    "patience",
)


def build_k_selection_section(sweep: Sweep) -> dict[str, Any]:
    """Return the recommendation and the table of scores by K.

    The size of the smallest cluster is omitted, so that each size appears only on its card.
    """
    table = sweep.table
    formatted_table = format_table_cells(sweep.overview().drop(columns="smallest", errors="ignore"))
    scores = table.filter(["elpd", "held_out"])
    scores = scores[scores.count().idxmax()]
    return {
        "advice": sweep.advice(),
        "reasons": sweep.reasons(),
        "columns": list(formatted_table.columns),
        "rows": formatted_table.to_numpy().tolist(),
        "ks": table.index.tolist(),
        "gain": to_json_numbers(scores - scores.min()),
        "recurrence": to_json_numbers(table.get("recurrence", scores * np.nan)),
    }


def build_diagnostics_section(
    result: Any, clustering: ClusterResult, should_run_checks: bool, documents: bool
) -> dict[str, Any]:
    """Return the convergence diagnostics of ``result`` at the K of ``clustering``.

    If there is a posterior, the section also compares EM with MCMC and, with
    ``should_run_checks``, includes posterior predictive checks.
    """
    k = len(clustering.names)
    if isinstance(result, Sweep):
        fit, posterior = result.fits[k], result.posteriors.get(k)
    else:
        fit, posterior = (result, None) if isinstance(result, LocalFit) else (None, result)
    section: dict[str, Any] = {"trusted": fit is None or bool(fit.converged), "diagnostics": []}
    if fit is not None:
        section["diagnostics"] += fit.build_notes()
    if posterior is None:
        return section
    diagnosis = diagnose(posterior)
    section["diagnostics"] += describe_convergence(
        diagnosis.convergence, list(diagnosis.clusters.index)
    )
    section["trusted"] &= bool(diagnosis.trusted)
    if fit is not None and k > 1:
        section["methods"] = _compare_em_with_mcmc(
            clustering, as_cluster_result(fit), as_cluster_result(posterior)
        )
    if should_run_checks and not is_costly(clustering.model_frame.bound_model):
        section |= _run_predictive_checks(posterior, documents)
    return section


def _compare_em_with_mcmc(
    displayed: ClusterResult, em: ClusterResult, mcmc: ClusterResult
) -> dict[str, Any]:
    """Return both methods' mixing weights in the cluster order of ``displayed``, and their ARI."""
    em_order = match_clusters(compute_overlap(displayed, em))
    mcmc_order = match_clusters(compute_overlap(displayed, mcmc))
    bounds = np.quantile(mcmc.get_thinned_draws("weights", 4000), get_interval_quantiles(), 0)
    return {
        "em": to_json_numbers(em.weights[em_order, None]),
        "mcmc": to_json_numbers(np.array([mcmc.weights, *bounds]).T[mcmc_order]),
        "agreement": compute_adjusted_rand(compute_overlap(em, mcmc) * em.sizes.sum()),
    }


def _run_predictive_checks(posterior: Any, documents: bool) -> dict[str, Any]:
    try:
        table = check(posterior, seed=0, progress=False).table
    except DataError as error:
        return {"unchecked": str(error)}
    # The advice may name a row, or a word that occurs in one document, so it requires `documents`.
    advice = table["advice"].where(~table["passed"] & documents, "")
    return {
        "checks": list(
            zip(table.index, to_json_numbers(table["p"]), table["passed"].tolist(), advice)
        )
    }


def build_settings_section(result: Any, clustering: ClusterResult) -> dict[str, str]:
    """Return the settings that are needed to reproduce ``result``, as text under headings."""
    if isinstance(result, Sweep):
        run_settings = dict(result.settings)
        model_settings = run_settings.pop("model")
    elif isinstance(result, Fit):
        run_settings = {
            "estimate": getattr(result, "estimate", None),
            "seed": result.seed,
        } | result.options
        model_settings = result.model.to_settings()
    else:
        run_settings = json.loads(result.attrs["plan"]) | {"seed": result.attrs["seed"]}
        run_settings = {
            name: value for name, value in run_settings.items() if name not in _INTERNAL_SETTINGS
        }
        model_settings = clustering.model_frame.model.to_settings()
    schema = clustering.model_frame.encoder.schema
    read_settings: dict[str, Any] = {
        "id": schema.get_column("id"),
        "long": schema.long,
        "missing": schema.cells.missing.get(ALL_COLUMNS),
        "transpose": True if schema.transposed is not None else None,
    }
    if schema.text:
        read_settings = {
            "stop_words": f"{len(schema.text.stop_words)} words",
            "stem": schema.text.stem,
            "ngrams": schema.text.ngrams,
        } | read_settings
    section = {
        "Model": _format_settings(model_settings),
        "Run": _format_settings(run_settings),
        "Reading": _format_settings(read_settings),
        "Data": f"SHA-256 of the coded rows: {clustering.model_frame.fingerprint[:16]}…",
        "Version": f"urnmix {__version__}",
    }
    return {heading: text for heading, text in section.items() if text}


def _format_settings(settings: dict[str, Any]) -> str:
    """Join ``settings`` as name=value pairs, omitting None and empty sequences."""
    return ", ".join(
        f"{name}={value}"
        for name, value in settings.items()
        if str(value) not in ("None", "()", "[]")
    )
