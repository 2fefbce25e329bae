"""The search for K on text, which scans a grid and then fits only the K near its choice."""

import pandas as pd

from urnmix.inference.em.options import is_costly
from urnmix.model_selection.coarse_search import ScanResult, compute_max_k, scan_k
from urnmix.model_selection.comparison import Comparison
from urnmix.model_selection.selection_rule import find_predictive_k, is_settled, recommend_text_k
from urnmix.model_selection.table_search import SECONDARY_REFIT_COUNT
from urnmix.results.recommendation import Recommendation
from urnmix.results.sweep import Sweep

_SMALL_K = 8  # up to this K, a small corpus is sampled at every smaller K too
_MAX_EXTENSIONS = 6  # the times that the range around the scan's recommendation may grow


def search_text(comparison: Comparison, ks: list[int] | None) -> Sweep:
    """Compare ``ks``, or scan K if it is None."""
    if ks:
        comparison.choose_scoring_method([])
        comparison.add_fits(ks)
        comparison.score_fits()
        comparison.add_refits(ks, SECONDARY_REFIT_COUNT)
        return comparison.build_sweep(*_recommend_k(comparison))
    scan = scan_k(comparison.model_frame, comparison.checkpoint.run_step)
    initial, utilities = recommend_text_k(
        scan.pointwise, scan.table, scan.is_k_settled, lambda: comparison.baseline, comparison.min_k
    )
    if initial.situation != "resolution":
        _score_neighborhood(comparison, scan, initial)
        return comparison.build_sweep(*_recommend_k(comparison), scan)
    comparison.add_fits(
        sorted({initial.k, initial.coarser or initial.k, initial.finer or initial.k})
    )
    sampler_options = comparison.options.sampler_options
    if sampler_options is not None and sampler_options.sampler != "auto":
        comparison.score_fits(initial.k)
    comparison.complete_k(initial.k)
    recommendation = _drop_redundant_alternatives(comparison, initial)
    return comparison.build_sweep(recommendation, utilities, scan, is_decided_by_scan=True)


def _score_neighborhood(comparison: Comparison, scan: ScanResult, initial: Recommendation) -> None:
    """Fit and score the K around ``initial``, until the best of them has both neighbors."""
    min_k = comparison.min_k
    unidentified_ks = scan.table.index[~scan.table["identified"]]
    max_k = max(min([*unidentified_ks, compute_max_k(len(scan.pointwise))]), min_k)
    is_small = initial.predictive_k <= _SMALL_K and not is_costly(comparison.bind_model(initial.k))
    first_k = min_k if is_small else max(initial.k - 1, min_k)
    ks = list(range(first_k, min(initial.k + (2 if is_small else 1), max_k) + 1))
    comparison.choose_scoring_method(ks)
    for _ in range(_MAX_EXTENSIONS + 1):
        comparison.add_fits(ks)
        comparison.score_fits(initial.k)
        peak_k = find_predictive_k(comparison.pointwise)
        ks = [k for k in (peak_k - 1, peak_k + 1) if min_k <= k <= max_k]
        ks = [k for k in ks if k not in comparison.fits]
        if not ks:
            break
    comparison.add_refits(list(comparison.fits), SECONDARY_REFIT_COUNT if is_small else 0)


def _recommend_k(comparison: Comparison) -> tuple[Recommendation, pd.Series | None]:
    """Choose among the scored K, and repeat until the chosen K has all its refits."""
    is_high_dimensional = comparison.bind_model(comparison.min_k).is_high_dimensional
    chosen_k = find_predictive_k(comparison.pointwise)
    completed_ks = set[int]()
    while chosen_k not in completed_ks:
        comparison.complete_k(chosen_k)
        completed_ks.add(chosen_k)
        table, pointwise = comparison.build_table(), comparison.pointwise
        is_k_settled = is_settled(pointwise, table["recurrence"], is_high_dimensional)
        recommendation, utilities = recommend_text_k(
            pointwise, table, is_k_settled, lambda: comparison.baseline, comparison.min_k
        )
        chosen_k = recommendation.k
    return _drop_redundant_alternatives(comparison, recommendation), utilities


def _drop_redundant_alternatives(
    comparison: Comparison, recommendation: Recommendation
) -> Recommendation:
    """Remove a coarser or a finer K whose fit has an empty or a duplicate cluster."""
    effective_ks = comparison.build_table()["effective_k"]
    coarser, finer = (
        k if k is not None and effective_ks[k] == k else None
        for k in (recommendation.coarser, recommendation.finer)
    )
    return recommendation._replace(coarser=coarser, finer=finer)
