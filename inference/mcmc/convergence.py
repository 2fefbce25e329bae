"""Convergence diagnostics for relabelled parameters and for label-invariant quantities."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from urnmix.inference.partitions import (
    build_contingency_table,
    compute_adjusted_rand,
    compute_max_jaccard,
)

# The standard of Vehtari et al. (2021), which ArviZ applies.
R_HAT_LIMIT = 1.01
MIN_ESS = 400
MIN_CONCLUSIVE_DRAWS = 4 * MIN_ESS  # with fewer, even independent draws often miss that standard
TOO_FEW_DRAWS = "too few draws to show convergence"
_MAX_DIVERGENT_FRACTION = 0.001
_NEGLIGIBLE_DIVERGENCES = 2
_MONITORED_ENTRY_COUNT = 60  # component entries whose R-hat and ESS are computed
_MIN_PARTITION_AGREEMENT = 0.95  # adjusted Rand index
_MIN_CLUSTER_OVERLAP = 0.8  # Jaccard overlap
_MAX_COMPARED_ROWS = 5000


class Convergence(NamedTuple):
    """Between-chain convergence diagnostics, and statistics that the samplers reported."""

    r_hat: float  # the largest, after relabelling
    ess: float  # the smallest bulk ESS, after relabelling
    r_hat_log_joint: float
    ess_log_joint: float
    r_hat_partition: float
    agreement: float  # the smallest ARI between two chains' modal partitions
    spread: float  # the range of the chains' mean log joints
    divergences: int
    n_draws: int
    overlap: list[float]  # for each cluster, the smallest Jaccard index between two chains
    missed_modes: int = 0  # optima nearly as high as the best, which no chain visited
    restarted: int = 0  # chains whose mode search failed, restarted from the best chain's start
    shortfall: float = 0.0  # the largest deficit of a restarted chain, in nats
    round_trips: Sequence[int] = ()  # per chain, if parallel tempering was used
    hottest: float = 1.0  # the smallest inverse temperature β that every chain reached
    log_evidence: float | None = None  # log p(rows | K), if tempering provides an estimate
    evidence_spread: float | None = None  # between the chains' estimates of log_evidence
    n_stored_draws: int | None = None  # of the parameters, after thinning

    @property
    def sampler_diagnostics(self) -> dict[str, Any]:
        """The fields that the samplers report, which cannot be recomputed from the draws."""
        return {name: getattr(self, name) for name in self._field_defaults}

    @property
    def same_mode(self) -> bool:
        """Whether all chains are in the same mode.

        Borderline rows alone can lower ``agreement``, so different modes also require a high
        ``r_hat_partition``.
        """
        partitions_agree = self.agreement >= _MIN_PARTITION_AGREEMENT or self.r_hat_partition <= 1.3
        return partitions_agree and not self.restarted

    @property
    def shared_clusters(self) -> list[int]:
        """The clusters that every chain found."""
        return [k for k, overlap in enumerate(self.overlap) if overlap >= _MIN_CLUSTER_OVERLAP]

    @property
    def is_unimodal(self) -> bool:
        """Whether the chains are in one mode, and the search found no unvisited rival to it."""
        return self.same_mode and not self.missed_modes

    @property
    def has_divergences(self) -> bool:
        """Whether the number of divergences is material."""
        limit = max(_MAX_DIVERGENT_FRACTION * self.n_draws, _NEGLIGIBLE_DIVERGENCES)
        return self.divergences > limit

    @property
    def has_enough_draws(self) -> bool:
        """Whether enough draws are stored for a well-mixed sampler to meet the standard."""
        return (self.n_stored_draws or self.n_draws) >= MIN_CONCLUSIVE_DRAWS

    @property
    def mixing_problems(self) -> list[str]:
        """A short description of each failed check of R-hat and ESS."""
        checks = {
            "log joint not converged": self.r_hat_log_joint <= R_HAT_LIMIT,
            "parameters not converged": self.r_hat <= R_HAT_LIMIT,
            "too few effective draws": self.ess >= MIN_ESS and self.ess_log_joint >= MIN_ESS,
        }
        return [problem for problem, has_passed in checks.items() if not has_passed]

    @property
    def problems(self) -> list[str]:
        """A short description of each failed convergence check."""
        checks = {
            "chains in different modes": not self.same_mode,
            "a rival mode not visited": self.missed_modes > 0,
            "divergences": self.has_divergences,
        }
        problems = [problem for problem, has_failed in checks.items() if has_failed]
        if self.mixing_problems and not self.has_enough_draws:
            return [*problems, TOO_FEW_DRAWS]
        return problems + self.mixing_problems


def compute_r_hat_and_ess(series: np.ndarray, ess: bool = True) -> tuple[float, float]:
    """Return the largest rank R-hat and smallest bulk ESS of ``series`` (chain, draw, quantity).

    Both come from ArviZ, and ignore constant quantities. If ``ess`` is false, the ESS is not
    computed.
    """
    from arviz_stats.base import array_stats

    chain_count, draw_count, _ = series.shape
    if draw_count < 8 or not np.isfinite(series).all():
        return np.nan, np.nan
    series = series[..., np.ptp(series, axis=(0, 1)) > 0]
    if not series.size:
        return 1.0, float(chain_count * draw_count)
    if chain_count == 1:  # treat the two halves as separate chains
        series = series[:, : draw_count // 2 * 2].reshape(2, draw_count // 2, -1)
    # ArviZ splits each chain in two, and omits the middle draw of an odd number.
    half = series.shape[1] // 2
    series = np.moveaxis(np.concatenate([series[:, :half], series[:, -half:]], 1), 2, 0).copy()
    bulk_scores = _normalize_ranks(series)
    tail_scores = _normalize_ranks(np.abs(series - np.median(series, (1, 2), keepdims=True)))
    axes = {"chain_axis": 1, "draw_axis": 2}
    with np.errstate(all="ignore"):
        # Folding a two-valued series can leave a constant, whose R-hat is undefined.
        r_hat = np.fmax(
            array_stats.rhat(bulk_scores, method="split", **axes),
            array_stats.rhat(tail_scores, method="split", **axes),
        )
        effective_sizes = array_stats.ess(bulk_scores, method="mean", **axes) if ess else np.nan
    largest_r_hat = np.nan_to_num(r_hat, nan=np.inf, posinf=np.inf).max()
    return float(largest_r_hat), float(np.min(effective_sizes))


def _normalize_ranks(series: np.ndarray) -> np.ndarray:
    """Return the normal scores of the average ranks in each of ``series`` (quantity, chain, draw).

    ArviZ's rank methods compute the same scores, one quantity at a time and ten times as slowly.
    """
    values = series.reshape(len(series), -1)
    count = values.shape[1]
    # The average rank of tied values is a multiple of a half.
    score_table = ndtri((np.arange(2 * count) / 2 + 1 - 3 / 8) / (count + 1 / 4))
    scores = np.empty(values.shape)
    for row_values, row_scores in zip(values, scores):
        order = row_values.argsort()
        run_starts = np.flatnonzero(np.diff(row_values[order], prepend=-np.inf, append=np.inf))
        run_scores = score_table[run_starts[:-1] + run_starts[1:] - 1]
        row_scores[order] = np.repeat(run_scores, np.diff(run_starts))
    return scores.reshape(series.shape)


def diagnose_convergence(
    variables: dict[str, np.ndarray],
    statistics: dict[str, np.ndarray],
    labels: np.ndarray,
    modal_labels: np.ndarray,
    sampler_diagnostics: Mapping[str, Any],
) -> Convergence:
    """Compute the convergence diagnostics of the relabelled draws in ``variables``.

    ``labels`` has shape (chain, draw, row), and ``modal_labels`` has shape (chain, row).
    ``sampler_diagnostics`` holds the optional fields of `Convergence`.
    """
    chain_count, draw_count, k = variables["weights"].shape
    components = variables["components"]
    means = components[:, :: math.ceil(draw_count / 20)].mean((0, 1))
    top_features = np.argsort(-means, 1)[:, : math.ceil(_MONITORED_ENTRY_COUNT / k)]
    monitored_entries = components[:, :, np.arange(k)[:, None], top_features].reshape(
        chain_count, draw_count, -1
    )
    other_series = [
        values.reshape(chain_count, draw_count, -1)
        for name, values in variables.items()
        if name != "components"
    ]
    max_entries = max(2 * _MONITORED_ENTRY_COUNT, k)
    other_series = [
        values[..., :: math.ceil(values.shape[2] / max_entries)] for values in other_series
    ]
    tables = [
        build_contingency_table(first, second, k) for first, second in combinations(modal_labels, 2)
    ]
    # If the chains share a mode, the ARI of a draw with any chain's modal partition has the same
    # distribution in every chain.
    row_subset = slice(None, None, math.ceil(labels.shape[2] / _MAX_COMPARED_ROWS))
    agreement = min(map(compute_adjusted_rand, tables), default=1.0)
    similarities = np.zeros((chain_count, labels.shape[1], 1))
    if agreement < _MIN_PARTITION_AGREEMENT:
        similarities = np.apply_along_axis(
            lambda draw: [
                compute_adjusted_rand(build_contingency_table(draw, partition[row_subset], k))
                for partition in modal_labels
            ],
            2,
            labels[:, :: math.ceil(labels.shape[1] / 100), row_subset],
        )
    overlap = np.fmin.reduce([np.ones(k), *(compute_max_jaccard(table) for table in tables)])
    overlap[[not (modal_labels == cluster).any(1).all() for cluster in range(k)]] = 0
    return Convergence(
        *compute_r_hat_and_ess(np.concatenate([monitored_entries, *other_series], 2)),
        *compute_r_hat_and_ess(statistics["lp"][..., None]),
        compute_r_hat_and_ess(similarities, ess=False)[0],
        agreement,
        float(np.ptp(statistics["lp"].mean(1))),
        int(np.sum(statistics.get("diverging", 0))),
        statistics["lp"].size,
        overlap.tolist(),
        **{**sampler_diagnostics, "n_stored_draws": chain_count * draw_count},
    )
