"""The text of a recommendation of K: the advice, followed by the reasons.

Every statement is computed from the table of the sweep, or from the recurrence of each cluster.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from urnmix.results.recommendation import Recommendation
from urnmix.results.stability import MIN_SOLID_RECURRENCE

_MIN_PROBABILITY = 0.05  # of the recommended K, for high confidence
_MIN_ORDERING = 0.95  # from which the clusters could be the levels of one continuous trait
_MIN_LRT_REPLICATES = 19  # with fewer, p cannot reach 0.05
_MINIMIZED_CRITERIA = {"bic": "BIC", "icl": "ICL", "laplace": "the Laplace evidence"}
_MAXIMIZED_CRITERIA = {"p_k": "P(K | data)", "kfold": "K-fold cross-validation"}


@dataclass(frozen=True, eq=False)
class RecommendationText:
    """The results of a comparison of K, with methods that format the recommendation.

    Attributes
    ----------
    recurrence : ndarray (K,)
        The recurrence of each cluster at the recommended K; empty if there were no refits.
    names : list of str
        The names of those clusters.
    pinned_count : int
        The number of clusters that are tied to a name, and so are in every model.
    noun : str
        What the rows are called.
    """

    recommendation: Recommendation
    table: pd.DataFrame
    recurrence: np.ndarray
    names: list[str]
    pinned_count: int
    noun: str
    method: str
    settings: dict[str, Any]

    @property
    def _k(self) -> int:
        return self.recommendation.k

    @property
    def _scored_ks(self) -> list[int]:
        return list(self.table["elpd"].dropna().index)

    def _get_value(self, column: str) -> Any:
        """Return the recommended K's entry in ``column``, or NaN if there is none."""
        value = self.table.loc[self._k, column] if column in self.table else np.nan
        return np.nan if pd.isna(value) else value

    @property
    def still_rising(self) -> bool:
        """Whether the largest scored K predicts clearly better than the smaller ones."""
        return len(self._scored_ks) > 1 and self.recommendation.predictive_k == self._scored_ks[-1]

    @property
    def _is_at_range_end(self) -> bool:
        return self.still_rising and self._k == self._scored_ks[-1]

    @property
    def _is_bracketed(self) -> bool:
        """Whether both neighbours of the recommended K were tried, and no cluster is empty."""
        neighbours = {max(self._k - 1, self.pinned_count, 1), self._k + 1}
        return neighbours <= set(self.table.index) and self._get_value("effective_k") == self._k

    @property
    def _is_ordered(self) -> bool:
        return bool(self._get_value("ordering") >= _MIN_ORDERING)

    @property
    def _solid_mask(self) -> np.ndarray:
        return self.recurrence >= MIN_SOLID_RECURRENCE

    @property
    def confidence(self) -> str:
        """The confidence in the recommended K: "low", "moderate" or "high"."""
        if self._is_at_range_end or 2 * self._solid_mask.sum() < len(self.recurrence):
            return "low"
        is_determined = (
            self.recommendation.situation == "settled"
            and self._is_bracketed
            and not self._get_value("p_k") < _MIN_PROBABILITY
            and not self._is_ordered
            and bool(self._solid_mask.all())
        )
        is_reliable = self.table.loc[[self._k], ["trusted", "identified"]].all(axis=None)
        return ("low", "moderate", "high")[int(is_determined) + int(is_reliable)]

    def format_advice(self) -> list[str]:
        """Return sentences on the recommended K, its clusters' stability, and the next step."""
        k = self._k
        if k > 1 and len(self.recurrence) and not self._solid_mask.any():
            return [
                f"There is no reliable grouping: K={k} scores best under this model, but with "
                "low confidence, as none of its clusters is solid.",
                *self._describe_stability(),
                f"Treat the clusters as a rough summary, or try more {self.noun} or longer ones."
                if self.noun == "documents"
                else "Treat the clusters as a rough summary, or try more rows or features.",
            ]
        opening = f"Start with {k} {'clusters' if k > 1 else 'cluster'}"
        return [
            f"{opening} (K={k}, {self.confidence} confidence){self._describe_basis()}",
            *self._describe_stability(),
            self._describe_next_step(),
        ]

    def _describe_basis(self) -> str:
        """Return the clause that completes the opening sentence with the basis for K."""
        k, situation, predictive_k, *_ = self.recommendation
        better = f"predict new {self.noun} better"
        if situation == "given" and len(self._scored_ks) == 1:
            return ", as there was no other to compare it with."
        if situation == "resolution":
            basis = "gain in prediction against the number of clusters"
            if not np.isnan(self._get_value("recurrence")):
                basis += " and their recurrence"
            return f", as a choice of resolution and not a true number: it best balances {basis}."
        if situation == "settled":
            return self._describe_settled_basis()
        return {
            "given": ", though there are too few features to identify any of the numbers tried.",
            "earlier": ", which is what an earlier release chose when it saved this result.",
            "unidentified": ": another number scores better, but too few features tell so many "
            "clusters apart.",
            "tapering": f": more clusters, up to {predictive_k}, {better}, but the gain tapers "
            f"off, and under this model {k} best balances fit against the number of parameters.",
        }[situation]

    def _describe_settled_basis(self) -> str:
        """Return the clause of `_describe_basis` for the situation "settled"."""
        k, _, predictive_k, *_ = self.recommendation
        better = f"new {self.noun} clearly better"
        if k < predictive_k:
            return (
                f": the gain in prediction ends at {predictive_k}, but only {k} of those are used."
            )
        if k == self.pinned_count:
            return f": no free cluster beside the named ones predicts {better}."
        if k == 1:
            return f": the data show no clear groups, as no split predicts {better}."
        if self._is_at_range_end:
            return (
                ": it is the largest that was tried and not a true number, since the gain goes on."
            )
        scope = "under this model" if self._is_bracketed else "of those tried"
        return f": {scope}, it is the smallest number beyond which none predicts {better}."

    def _describe_stability(self) -> list[str]:
        k = self._k
        if k == 1 or not len(self.recurrence):
            return []
        masks = {
            "solid": self._solid_mask,
            "shaky": self.recurrence < MIN_SOLID_RECURRENCE,
            "empty": np.isnan(self.recurrence),
        }
        refit_clause = f"when the model is fitted afresh to part of the {self.noun}"
        subject = "Both" if k == 2 else f"All {k}"
        if masks["solid"].all():
            return [f"{subject} are solid: they come back {refit_clause}."]
        if masks["shaky"].all():
            return [f"{subject} are shaky: their members change {refit_clause}."]
        parts = [
            _describe_clusters(np.array(self.names)[mask], quality)
            for quality, mask in masks.items()
            if mask.any()
        ]
        return [
            _capitalize_sentence(
                f"{'; '.join(parts)} (a solid one keeps its members {refit_clause})."
            )
        ]

    def _describe_next_step(self) -> str:
        k, situation, _, coarser, finer, _ = self.recommendation
        if situation == "unidentified" or not self._get_value("identified"):
            return "Next, add features if you can, since more rows would not help."
        if k == 1 and situation == "settled":
            probabilities = self.table.get("p_k", pd.Series({1: 1.0}))
            if self._get_value("p_k") < _MIN_PROBABILITY <= probabilities.max():
                return (
                    f"A few rows may still stand apart, so look at K={probabilities.idxmax()} too."
                )
            return "If you expected groups, try more rows, or features on which the groups differ."
        suggestions = []
        if (occupied_count := self._get_value("effective_k")) < k:
            suggestions.append(f"K={int(occupied_count)}, since only so many hold rows")
        if coarser:
            suggestions.append(f"K={coarser} for a coarser view")
        if finer:
            suggestions.append(f"K={finer} for a finer view")
        is_range_narrow = self.still_rising if situation == "resolution" else not self._is_bracketed
        if is_range_narrow and self.settings["ks"]:
            suggestions.append("no range at all, which lets the data set it")
        step = f"try {_join_items(suggestions, 'or')}" if suggestions else "name them"
        return f"Next, read the clusters, and then {step}."

    def format_reasons(self) -> list[str]:
        """Return sentences on what decided K, which criteria differ, and untrusted fits."""
        table = self.table
        lines = [f"Prediction (elpd) was scored by {self.method}.", *self._describe_decision()]
        if self.recommendation.situation not in ("resolution", "given"):
            lines += self._describe_other_criteria()
        if self._is_ordered:
            lines.append(
                "The clusters lie in one order on nearly every item (ordering "
                f"{self._get_value('ordering'):.2f}), as the levels of one continuous trait would."
            )
        if self._k > 1:
            lines.append("A best K under this model does not show that distinct groups exist.")
        if table["trusted"].isna().any() and table["recurrence"].notna().any():
            lines.append("The recurrence is that of quick fits; solid counts are from full ones.")
        unidentified_ks = table.index[~table["identified"].fillna(True)]
        if len(unidentified_ks):
            lines.append(
                f"The data do not identify K={_join_items(unidentified_ks)}, "
                "where other weights fit as well."
            )
        untrusted_rows = table[~table["trusted"].fillna(True)]
        for failure_message, ks in untrusted_rows.groupby("problem").groups.items():
            effect = ", which lowers the confidence" if self._k in ks else ""
            lines.append(
                f"Cannot be trusted: the fit at K={_join_items(ks)} ({failure_message}){effect}."
            )
        return lines

    def _describe_decision(self) -> list[str]:
        """Return sentences on where the gain in elpd ends, and on the criterion that decided."""
        k, _, predictive_k, _, _, criterion = self.recommendation
        if len(self._scored_ks) == 1:
            return []
        if self.still_rising:
            trend = f"It is still improving at K={predictive_k}, the end of the range"
        else:
            trend = f"No K above {predictive_k} improves it clearly"
        if criterion == "elpd":
            return [f"{trend}, and that decided." if k == predictive_k else f"{trend}."]
        if criterion == "utility":
            limit = ""
            if self.table["utility"].idxmax() != k:
                limit = f" up to K={k}, above which clusters are too small or gain nothing clear"
            return [f"{trend}.", f"K={k} has the highest utility{limit}."]
        if criterion in _MINIMIZED_CRITERIA:
            name = _MINIMIZED_CRITERIA[criterion]
            return [f"{trend}.", f"No gain beyond K={k} is decisive, so {name} decided."]
        return [f"{trend}."]

    def _find_preferred_ks(self) -> dict[str, int]:
        """Return the best K in the table under each criterion, by the criterion's name."""
        table = self.table
        preferred_ks = {
            name: (table[column].round(6) * (1 if column in _MAXIMIZED_CRITERIA else -1)).idxmax()
            for column, name in (_MINIMIZED_CRITERIA | _MAXIMIZED_CRITERIA).items()
            if column in table and table[column].notna().sum() > 1
        }
        if "p_k" in table and not table["p_k"].max() > max(1 - table["p_k"].sum(), 0) / 2:
            preferred_ks.pop("P(K | data)", None)  # its mode may be outside the table
        if self.settings.get("lrt", 0) >= _MIN_LRT_REPLICATES:
            # The smallest K has no test.
            is_significant = (table.loc[self._scored_ks, "lrt_p"].fillna(0) <= 0.05).cummin()
            if is_significant.sum() > 1 or self._scored_ks[0] == 1:
                preferred_ks["the likelihood-ratio test"] = is_significant.index[is_significant][-1]
        return preferred_ks

    def _describe_other_criteria(self) -> list[str]:
        preferred_ks = self._find_preferred_ks()
        decider = _MINIMIZED_CRITERIA.get(self.recommendation.criterion)
        agreeing = [name for name, k in preferred_ks.items() if k == self._k and name != decider]
        lines = [f"K={self._k} is also the choice of {_join_items(agreeing)}."] if agreeing else []
        names_by_k: dict[int, list[str]] = {}
        for name, k in preferred_ks.items():
            if k != self._k:
                names_by_k.setdefault(k, []).append(f"{name} alone" if name == decider else name)
        clauses = [
            f"{_join_items(names)} {'prefer' if len(names) > 1 else 'prefers'} K={k}"
            for k, names in names_by_k.items()
        ]
        if clauses:
            lines.append(_capitalize_sentence(f"{'; '.join(clauses)}."))
        return lines


def _capitalize_sentence(sentence: str) -> str:
    return sentence[0].upper() + sentence[1:]


def _describe_clusters(names: np.ndarray, quality: str) -> str:
    if len(names) == 1:
        return f"cluster {names[0]} is {quality}"
    subject = f"{len(names)} clusters" if len(names) > 12 else f"clusters {_join_items(names)}"
    return f"{subject} are {quality}"


def _join_items(items: Iterable[Any], conjunction: str = "and") -> str:
    *leading, last = map(str, items)
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last
