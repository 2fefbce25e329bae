"""A coarse search for the range of K on text, by cross-validated EM on a grid."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from urnmix.diagnostics.score_errors import build_design_index
from urnmix.errors import DataError
from urnmix.model_selection.scoring import compute_held_out_scores, select_scanned_rows
from urnmix.model_selection.selection_rule import (
    compute_utilities,
    find_predictive_k,
    is_settled,
    recommend_resolution,
)
from urnmix.results.stability import MIN_SOLID_RECURRENCE
from urnmix.specifications.model_frame import ModelFrame

SCAN_FOLD_COUNT = 4
K_GRID = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 70, 100, 150, 200, 300, 500)
_MIN_LAST_K = 15
_OVERSHOOT = 2.5  # the ratio of the last K to the recommended one, which covers the finer K


@dataclass(frozen=True, eq=False)
class ScanResult:
    """The scores of the K values that `scan_k` has tried.

    Attributes
    ----------
    pointwise : DataFrame (rows, K values)
        The held-out score of each row.
    table : DataFrame
        The columns ``recurrence`` and ``identified``, indexed by K.
    is_high_dimensional : bool
    """

    pointwise: pd.DataFrame
    table: pd.DataFrame
    is_high_dimensional: bool

    @property
    def is_k_settled(self) -> bool:
        """Whether the scores determine K, according to `is_settled`."""
        return is_settled(self.pointwise, self.table["recurrence"], self.is_high_dimensional)


def scan_k(
    model_frame: ModelFrame, run_step: Callable[[str, Callable[[], Any]], Any]
) -> ScanResult:
    """Increase K until prediction stops improving, or K is far above the highest-utility K.

    The seeds are fixed, so the result depends only on the data and the model.
    ``run_step`` computes a named step, or loads it from a checkpoint.
    """
    is_high_dimensional = model_frame.bound_model.is_high_dimensional
    min_k = model_frame.min_k
    scores: dict[int, np.ndarray] = {}
    rows: dict[int, dict[str, Any]] = {}
    index = build_design_index(model_frame.data, select_scanned_rows(model_frame))

    def extend_scan(k: int) -> ScanResult:
        scores[k], rows[k] = run_step(f"scan{k}", lambda: _score_k(model_frame.with_k(k)))
        table = pd.DataFrame.from_dict(rows, "index").sort_index()
        pointwise = pd.DataFrame(scores, index).sort_index(axis=1)
        return ScanResult(pointwise, table, is_high_dimensional)

    result = extend_scan(min_k)
    for k in (min_k - 1 + step for step in K_GRID[1:]):
        if k > compute_max_k(len(result.pointwise)) or _should_stop_scan(result):
            break
        try:
            _ = model_frame.with_k(k).bound_model
        except DataError:  # this K exceeds the available memory or the model's limit
            break
        result = extend_scan(k)
    # If the gain stops between two grid points, bisect to find the K at which it stops.
    while result.is_k_settled:
        peak_k = find_predictive_k(result.pointwise)
        if peak_k <= min_k or peak_k - 1 in scores:
            break
        previous_k = max(k for k in scores if k < peak_k)
        result = extend_scan((previous_k + peak_k) // 2)
    return result


def _should_stop_scan(result: ScanResult) -> bool:
    pointwise = result.pointwise
    last_k = result.table.index[-1]
    peak_k = find_predictive_k(pointwise)
    if not result.table["identified"].all():
        return True
    if last_k >= max(2 * peak_k + 2, _MIN_LAST_K if result.is_high_dimensional else 0):
        return True
    if last_k < _MIN_LAST_K:
        return False
    recurrence = result.table["recurrence"]
    utilities = compute_utilities(
        pointwise.iloc[:, 1:], recurrence, pointwise.iloc[:, 0].to_numpy()
    )
    recommended_k = recommend_resolution(pointwise, utilities).k
    # A K with small clusters is recommended only if the data settle it, which needs recurrence.
    may_settle = utilities.idxmax() > recommended_k and recurrence[last_k] >= MIN_SOLID_RECURRENCE
    return bool(last_k >= _OVERSHOOT * recommended_k and not may_settle)


def _score_k(model_frame: ModelFrame) -> tuple[np.ndarray, dict[str, Any]]:
    scores, row = compute_held_out_scores(
        model_frame.model, model_frame, SCAN_FOLD_COUNT, "scan", 0
    )
    recurrence = row.get("recurrence", np.nan)
    return scores, {
        "recurrence": recurrence,
        "identified": not model_frame.unidentified_parameter_count,
    }


def compute_max_k(row_count: int) -> int:
    """Return the largest K to try on ``row_count`` rows."""
    return max(row_count // 2, min(row_count, 3))
