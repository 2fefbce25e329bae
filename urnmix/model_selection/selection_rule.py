"""The rules that turn the scores of several K into one recommendation. See docs/choosing-k.md."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from urnmix.diagnostics.score_errors import compute_difference_errors
from urnmix.results.recommendation import Recommendation

_MIN_GAIN = 4.0  # nats; Sivula et al. (2025) find a smaller difference in elpd to be negligible
_CLEAR_ERRORS = 2  # standard errors
_DECISIVE_ERRORS = 4
_TAPER_FRACTION = 0.25  # a cluster that adds less than this part of the average gain only tapers
# The remaining constants apply to text alone.
_MIN_GAIN_RATIO = 3.0  # of the last useful cluster's gain to the next one's, at a sharp stop
_MAX_OVERLAPPING_K = 8  # up to this K, a small vocabulary settles K even if clusters overlap
_MIN_RECURRENCE = 0.85
_LOG_K_PENALTY = 0.15  # doubling K must increase the gain by 10%, at equal recurrence
_MIN_ROWS_PER_CLUSTER = 25  # clusters with fewer rows on average are too small to interpret


def _find_improvements(pointwise: pd.DataFrame, error_count: float) -> np.ndarray:
    """Mark the pairs (K, larger K) whose gain exceeds ``error_count`` errors and a margin.

    The margin is 4 nats for the first additional cluster and 8 for each further one, since every
    larger K is another comparison that noise could win.
    """
    ks, totals = pointwise.columns.to_numpy(int), pointwise.sum().to_numpy()
    added_counts = ks - ks[:, None]
    margins = _MIN_GAIN * (2 * added_counts - 1)
    thresholds = np.maximum(error_count * compute_difference_errors(pointwise), margins)
    return (added_counts > 0) & (totals - totals[:, None] > thresholds)


def find_predictive_k(pointwise: pd.DataFrame) -> int:
    """Return the smallest K that no larger K outscores by two standard errors and a margin."""
    is_outscored = _find_improvements(pointwise, _CLEAR_ERRORS).any(1)
    return int(pointwise.columns[is_outscored.argmin()])


def list_candidate_ks(pointwise: pd.DataFrame, baseline: float, min_k: int) -> list[int]:
    """Return the K up to `find_predictive_k` that no larger K outscores decisively.

    A decisive gain exceeds four standard errors, and each of its clusters adds at least a quarter
    of what the earlier ones added on average. ``baseline`` is the total score at ``min_k``.
    """
    ks, totals = pointwise.columns.to_numpy(int), pointwise.sum().to_numpy()
    average_gains = (totals - baseline) / np.maximum(ks - min_k, 1)
    min_gains = _TAPER_FRACTION * average_gains[:, None] * (ks - ks[:, None])
    is_decisive = _find_improvements(pointwise, _DECISIVE_ERRORS)
    is_decisive &= totals - totals[:, None] >= min_gains
    return ks[~is_decisive.any(1) & (ks <= find_predictive_k(pointwise))].tolist()


def get_criterion_column(table: pd.DataFrame) -> str | None:
    """Return the field's criterion for the model: the Laplace evidence, or else BIC, if any."""
    return next(
        (name for name in ("laplace", "bic") if name in table and table[name].notna().all()), None
    )


def recommend_table_k(
    pointwise: pd.DataFrame, table: pd.DataFrame, baseline: float, min_k: int = 1
) -> Recommendation:
    """Return the K with the best criterion among `list_candidate_ks`.

    ``table`` has ``identified``, and ``effective_k`` and the criteria where they are known.
    """
    peak_k = find_predictive_k(pointwise)
    criterion = get_criterion_column(table.loc[pointwise.columns])
    identified_ks = [k for k in pointwise if table.loc[k, "identified"]]
    if pointwise.shape[1] == 1 or not identified_ks:
        return Recommendation(peak_k, "given", peak_k)

    def choose_k(ks: list[int]) -> tuple[int, str]:
        candidates = list_candidate_ks(pointwise[ks], baseline, min_k)
        k = int(table.loc[candidates, criterion].idxmin()) if criterion else candidates[-1]
        return k, criterion if criterion and k < candidates[-1] else "elpd"

    k, decider = choose_k(list(pointwise))
    if k not in identified_ks:
        k, decider = choose_k(identified_ks)
        return Recommendation(k, "unidentified", peak_k, criterion=decider)
    if k < peak_k:
        return Recommendation(k, "tapering", peak_k, criterion=decider)
    return _recommend_settled_k(peak_k, table, identified_ks)


def _recommend_settled_k(
    peak_k: int, table: pd.DataFrame, identified_ks: list[int]
) -> Recommendation:
    """Return ``peak_k``, or the number of its clusters that hold rows if that K was scored."""
    effective_k = table.get("effective_k", {}).get(peak_k)
    k = int(effective_k) if effective_k in identified_ks else peak_k
    return Recommendation(k, "settled", peak_k, criterion="elpd")


def tabulate_gains(pointwise: pd.DataFrame) -> pd.DataFrame:
    """Return each K's gain in elpd over the K before it, with its standard error."""
    errors = np.append(np.nan, compute_difference_errors(pointwise).diagonal(1))
    return pd.DataFrame({"gain": pointwise.sum().diff(), "gain_se": errors})


def is_settled(pointwise: pd.DataFrame, recurrence: pd.Series, is_high_dimensional: bool) -> bool:
    """Return whether the gain stops sharply inside the range, at a K whose clusters recur."""
    totals = pointwise.sum()
    k = find_predictive_k(pointwise)
    if k == totals.index[0] or k == totals.index[-1]:
        return k == totals.index[0]
    gains_per_cluster = ((totals - totals[k]) / (totals.index.to_series() - k)).drop(k)
    gains_below = gains_per_cluster[gains_per_cluster.index < k]
    max_gain_above = gains_per_cluster[gains_per_cluster.index > k].max()
    if max_gain_above > max(_MIN_GAIN, gains_below.iloc[-1] / _MIN_GAIN_RATIO):
        return False
    if np.isnan(recurrence[k]):
        return bool(gains_below.index[-1] == k - 1)
    return bool(
        recurrence[k] >= _MIN_RECURRENCE or (k <= _MAX_OVERLAPPING_K and not is_high_dimensional)
    )


def compute_utilities(
    pointwise: pd.DataFrame, recurrence: pd.Series, baseline: np.ndarray
) -> pd.Series:
    """Return log(gain over ``baseline``) + recurrence − 0.15 log K, for each K.

    The rows' gains are clipped to their 5th and 95th percentiles, so that a few very long rows do
    not dominate. If any recurrence is NaN, the recurrence term is omitted for all K.
    """
    gains = pointwise.sub(baseline, axis=0)
    totals = gains.clip(gains.quantile(0.05), gains.quantile(0.95), axis=1).sum()
    # If a few rows account for all of the gain, clipping removes it, so use the unclipped gains.
    totals = totals if totals.max() > 0 else gains.sum()
    recurrence_term = recurrence[totals.index] if recurrence[totals.index].notna().all() else 0.0
    return np.log(totals.clip(lower=1e-9)) + recurrence_term - _LOG_K_PENALTY * np.log(totals.index)


def recommend_resolution(pointwise: pd.DataFrame, utilities: pd.Series) -> Recommendation:
    """Return the highest-utility K with enough rows per cluster, and a coarser and a finer K."""
    peak_k = find_predictive_k(pointwise)
    ks = utilities.index
    max_k = max(min(max(len(pointwise) / _MIN_ROWS_PER_CLUSTER, 6), peak_k), ks[0])
    k = int(utilities[ks <= max_k].idxmax())

    def select_alternative(
        candidate_mask: np.ndarray, fallback_ks: pd.Index, fallback_index: int
    ) -> int | None:
        if candidate_mask.any():
            return int(utilities[candidate_mask].idxmax())
        return int(fallback_ks[fallback_index]) if len(fallback_ks) else None

    coarser = select_alternative((ks >= k / 3) & (ks <= k / 1.5), ks[ks < k], 0)
    finer = select_alternative((ks >= k * 1.5) & (ks <= k * 2.5), ks[ks > k], -1)
    return Recommendation(k, "resolution", peak_k, coarser, finer, "utility")


def recommend_text_k(
    pointwise: pd.DataFrame,
    table: pd.DataFrame,
    is_k_settled: bool,
    compute_baseline: Callable[[], np.ndarray],
    min_k: int = 1,
) -> tuple[Recommendation, pd.Series | None]:
    """Return the choice among the columns of ``pointwise``, and any utilities that decided it.

    ``table`` has ``identified`` and ``recurrence`` by K, and ``effective_k`` where it is known.
    ``compute_baseline`` scores the rows at ``min_k``, and is called only if that is needed.
    """
    peak_k = find_predictive_k(pointwise)
    identified_ks = [k for k in pointwise if table.loc[k, "identified"]]
    if pointwise.shape[1] == 1 or not identified_ks:
        return Recommendation(peak_k, "given", peak_k), None
    if peak_k not in identified_ks:
        k = find_predictive_k(pointwise[identified_ks])
        return Recommendation(k, "unidentified", peak_k, criterion="elpd"), None
    if is_k_settled:
        return _recommend_settled_k(peak_k, table, identified_ks), None
    baseline = pointwise[min_k].to_numpy() if min_k in pointwise else compute_baseline()
    candidate_scores = pointwise[identified_ks].drop(columns=min_k, errors="ignore")
    utilities = compute_utilities(candidate_scores, table["recurrence"], baseline)
    return recommend_resolution(pointwise, utilities), utilities
