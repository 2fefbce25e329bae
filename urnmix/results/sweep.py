"""The comparison of several K: its table, its fits and its recommendation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from urnmix.errors import InvalidArgumentError
from urnmix.plots.model_selection import plot_criteria, plot_splits
from urnmix.results.cluster_result import ClusterResult, validate_names
from urnmix.results.k_posterior import KPosterior
from urnmix.results.naming import as_cluster_result, name_clusters
from urnmix.results.recommendation import Recommendation
from urnmix.results.recommendation_text import RecommendationText
from urnmix.results.stability import Stability
from urnmix.utils.formatting import Block, Heading, Printable

# The columns of `Sweep.overview`, with their short names.
_OVERVIEW_COLUMNS = {
    "log_likelihood": "log L",
    "parameters": "params",
    "bic": "BIC",
    "icl": "ICL",
    "laplace": "Laplace",
    "entropy": "entropy",
    "smallest": "smallest",
    "elpd": "elpd",
    "gain": "gain",
    "gain_se": "se",
    "held_out": "scan",
    "per_token": "a token",
    "utility": "utility",
    "log_evidence": "evidence",
    "p_k": "P(K)",
    "kfold": "K-fold",
    "lrt_p": "LRT p",
    "ordering": "ordering",
    "recurrence": "recurs",
    "solid": "solid",
    "trusted": "trusted",
}
_LIKELIHOOD_COLUMNS = ["log_likelihood", "parameters", "bic", "icl", "laplace", "entropy"]


@dataclass(frozen=True, repr=False, eq=False)
class Sweep(Printable):
    """The result of `compare_k`. The columns of ``table`` are explained in docs/choosing-k.md.

    Attributes
    ----------
    table : DataFrame
        One row for each K that was scanned or fitted.
    fits : dict of Fit
    posteriors : dict of DataTree
    pointwise : DataFrame (observations, K values)
        The elpd of each observation.
    stability : dict of ndarray
        For each K that was refitted, each cluster's recurrence. See `support` for more.
    k_posterior : KPosterior or None
    recommendation : Recommendation
        ``k``, the ``situation`` and the ``criterion`` that decided; for "resolution", also a
        ``coarser`` and a ``finer`` K.
    """

    table: pd.DataFrame
    fits: dict[int, Any]
    posteriors: dict[int, xr.DataTree]
    pointwise: pd.DataFrame
    stability: dict[int, np.ndarray]
    k_posterior: KPosterior | None
    method: str  # how elpd was estimated
    settings: dict[str, Any]
    recommendation: Recommendation
    refits: dict[int, np.ndarray]  # see `Stability`

    def __post_init__(self) -> None:
        """Set ``trusted`` and ``identified`` to NA for each K at which they were not tested."""
        table = self.table.astype({"trusted": "boolean", "identified": "boolean"})
        table.loc[~table.index.isin(list(self.fits)), "trusted"] = pd.NA
        if not self.fits[self.best_k].model_frame.has_identification_test:
            table.loc[table.index > 1, "identified"] = pd.NA
        object.__setattr__(self, "table", table)

    @property
    def best_k(self) -> int:
        """The recommended number of clusters. It is always one of `fits`."""
        return self.recommendation.k

    @property
    def still_rising(self) -> bool:
        """Whether the largest K tried predicts clearly better than the smaller ones."""
        return self._recommendation_text.still_rising

    @property
    def confidence(self) -> str:
        """The confidence in `best_k`: "high", "moderate" or "low".

        It is "high" if the data determine K and its clusters are solid, and otherwise "moderate".
        It is one level lower if the fit is not trusted or not identified, and always "low" if most
        of its clusters are unstable or the best K may lie beyond the range.
        """
        return self._recommendation_text.confidence

    def result(self, k: int | None = None) -> Any:
        """Return the posterior at ``k`` (default `best_k`) if it is trusted, or else the fit."""
        k = k or self.best_k
        if k not in self.fits:
            raise InvalidArgumentError(
                f"This sweep has fits for K={', '.join(map(str, self.fits))} only. Pick one of "
                f"them, or fit K={k} with fit_em (urnmix fit)."
            )
        is_trusted = k in self.posteriors and self.table.loc[k, "trusted"]
        return self.posteriors[k] if is_trusted else self.fits[k]

    def support(self, k: int | None = None) -> Stability:
        """Return the result of `stability` at ``k`` (default `best_k`)."""
        k = k or self.best_k
        result = self.result(k)
        if k not in self.refits:
            raise InvalidArgumentError(f"K={k} was not refitted. Call stability(sweep.fits[{k}]).")
        return Stability(result, self.refits[k])

    def as_cluster_result(self, k: int | None = None) -> ClusterResult:
        """Return the `ClusterResult` at ``k``, for `describe` and `report`."""
        has_refits = (k or self.best_k) in self.refits
        return as_cluster_result(self.support(k) if has_refits else self.result(k))

    def with_names(self, names: Sequence[str] | dict[int, str], k: int | None = None) -> Self:
        """Return a copy in which the clusters at ``k`` are named ``names``."""
        k = k or (self.best_k if isinstance(names, dict) else len(names))
        cluster_names = validate_names(names, self.as_cluster_result(k).names)
        posterior = (
            {k: name_clusters(self.posteriors[k], cluster_names)} if k in self.posteriors else {}
        )
        fits = self.fits | {k: self.fits[k].with_names(cluster_names)}
        return replace(self, fits=fits, posteriors=self.posteriors | posterior)

    @property
    def _recommendation_text(self) -> RecommendationText:
        fit = self.fits[self.best_k]
        model_frame = fit.model_frame
        return RecommendationText(
            recommendation=self.recommendation,
            table=self.table,
            recurrence=self.stability.get(self.best_k, np.zeros(0)),
            names=list(fit.names or map(str, range(fit.k))),
            pinned_count=model_frame.model.count_pinned_clusters(model_frame),
            noun=model_frame.noun,
            method=self.method,
            settings=self.settings,
        )

    def advice(self) -> list[str]:
        """Return the first sentences of `verdict`: the recommended K and the next step."""
        return self._recommendation_text.format_advice()

    def reasons(self) -> list[str]:
        """Return the rest of `verdict`: the method, other criteria, and untrusted fits."""
        sentences = self._recommendation_text.format_reasons()
        if self.k_posterior is not None:
            sentences += self.k_posterior.describe_limits(list(self.table.index))
        return sentences

    @property
    def verdict(self) -> str:
        """The advice, followed by the reasons."""
        return " ".join([*self.advice(), *self.reasons()])

    @property
    def _relevant_table(self) -> pd.DataFrame:
        """``table``, without the information criteria if K is a choice of resolution."""
        if self.recommendation.situation != "resolution":
            return self.table
        return self.table.drop(columns=_LIKELIHOOD_COLUMNS, errors="ignore")

    def overview(self) -> pd.DataFrame:
        """Return the main columns of ``table``, with short names."""
        table = self._relevant_table.filter(list(_OVERVIEW_COLUMNS)).dropna(axis=1, how="all")
        table["trusted"] = self.table["trusted"].map({True: "yes", False: "no"}).fillna("")
        if not self.posteriors and self.table["trusted"].all():
            table = table.drop(columns=["trusted"])
        return table.rename(columns=_OVERVIEW_COLUMNS)

    def build_blocks(self) -> list[Block]:
        """Return the blocks of the printed summary."""
        model_name = type(self.fits[self.best_k].model).__name__
        title = Heading(f"Choosing K for {model_name}")
        return [title, *self.advice(), self.overview(), " ".join(self.reasons())]

    def plot(self) -> Any:
        """Plot the criteria against K."""
        return plot_criteria(self._relevant_table, self.best_k)

    def plot_splits(self) -> Any:
        """Plot how the clusters split as K increases."""
        clusterings = [self.as_cluster_result(k) for k in self.fits]
        frequency = clusterings[0].model_frame.data.frequency
        levels = [(result.labels, result.weights, result.names) for result in clusterings]
        return plot_splits(levels, frequency / frequency.sum())
