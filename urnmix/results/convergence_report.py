"""The convergence diagnostics of a posterior, and their printed summary."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from urnmix.inference.mcmc.convergence import (
    MIN_CONCLUSIVE_DRAWS,
    MIN_ESS,
    R_HAT_LIMIT,
    Convergence,
)
from urnmix.plots.posterior import plot_chains
from urnmix.utils.formatting import Block, Heading, Printable


@dataclass(frozen=True, repr=False, eq=False)
class Diagnostics(Printable):
    """The result of `diagnose`. The fields of ``convergence`` are also available as attributes.

    Attributes
    ----------
    convergence : Convergence
        ``r_hat`` and ``ess`` after relabelling; and the label-invariant ``r_hat_log_joint``,
        ``ess_log_joint``, ``agreement``, ``same_mode`` and ``shared_clusters``. ``restarted``
        counts the chains whose search failed. Tempering adds ``round_trips`` and ``log_evidence``.
    clusters : DataFrame
        Each cluster's mean weight with its 89% interval.
    """

    title: str
    convergence: Convergence
    clusters: pd.DataFrame
    notes: list[str]
    weights: np.ndarray  # (chain, draw, K), thinned for plotting
    weights_as_sampled: np.ndarray
    log_joint: np.ndarray

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "convergence":
            raise AttributeError(name)
        return getattr(self.convergence, name)

    @property
    def trusted(self) -> bool:
        """Whether the convergence diagnostics found no problem."""
        return not self.convergence.problems

    def build_blocks(self) -> list[Block]:
        """Return the blocks of the printed summary."""
        sentences = describe_convergence(self.convergence, list(self.clusters.index))
        return [Heading(self.title), self.clusters, *sentences, *self.notes]

    def plot(self) -> Any:
        """Plot the chains before and after relabelling."""
        names = self.clusters.index
        return plot_chains(self.weights_as_sampled, self.weights, self.log_joint, names)


def describe_convergence(convergence: Convergence, names: list[str]) -> list[str]:
    """Return sentences that state whether the chains converged, and the remedy if they did not."""
    lines = []
    if convergence.restarted:
        lines.append(
            f"The chains disagree: the searches of {convergence.restarted} of them ended up to "
            f"{convergence.shortfall:,.0f} nats below the best, so they were restarted from the "
            "best mode. The draws describe that mode, but a better one may exist, and R-hat cannot "
            'show it. effort="high" may settle it, and stability shows which clusters recur.'
        )
    elif not convergence.same_mode:
        shared_names = ", ".join(names[k] for k in convergence.shared_clusters)
        overlap_text = (
            f"All share the core of cluster(s) {shared_names}"
            if shared_names
            else "They share no cluster"
        )
        lines.append(
            f"The chains disagree: they sit in different modes, up to {convergence.spread:,.1f} "
            f"nats apart, and their partitions agree only to ARI {convergence.agreement:.2f}. "
            f"{overlap_text}. "
            'Where they differ, each is one reading among several. effort="high" may settle it.'
        )
    elif convergence.missed_modes:
        lines.append(
            f"The chains agree, but the search found {convergence.missed_modes} other way(s) to "
            "group the rows that fit nearly as well, and no chain went there. The draws describe "
            "one grouping only, so their intervals are too narrow. Another K may have a single "
            "answer."
        )
    elif convergence.problems:
        problems = ", ".join(convergence.problems)
        lines.append(f"Do not trust these draws yet: {problems}. {_suggest_remedy(convergence)}")
    else:
        lines.append("The chains agree.")
    lines.append(
        f"Log joint: R-hat {convergence.r_hat_log_joint:.3f}, "
        f"ESS {convergence.ess_log_joint:,.0f}. After relabelling: R-hat at most "
        f"{convergence.r_hat:.3f}, ESS at least {convergence.ess:,.0f}. "
        f"{convergence.divergences} divergences. The standard is R-hat at most {R_HAT_LIMIT} and "
        f"ESS at least {MIN_ESS}."
    )
    return lines + _describe_tempering(convergence)


def _suggest_remedy(convergence: Convergence) -> str:
    if convergence.has_divergences:
        return "Raise target_accept."
    if convergence.has_enough_draws:
        return "The chains mix too slowly for the time allowed. Take more draws, or fewer clusters."
    if convergence.n_draws >= MIN_CONCLUSIVE_DRAWS:
        return f"Only {convergence.n_stored_draws:,} of them are stored. Raise memory=."
    return f"Take at least {MIN_CONCLUSIVE_DRAWS:,} over all chains."


def _describe_tempering(convergence: Convergence) -> list[str]:
    if not convergence.round_trips:
        return []
    round_trip_counts = ", ".join(f"{count:,}" for count in convergence.round_trips)
    line = (
        f"Tempering: the chains made {round_trip_counts} round trips between power 1 and "
        f"{convergence.hottest:.2g}."
    )
    if convergence.log_evidence is None:
        return [f"{line} The evidence needs several in each chain, down to power 0."]
    return [
        f"{line} The log evidence is {convergence.log_evidence:,.2f}, and the chains' estimates "
        f"of it span {convergence.evidence_spread:.2f}."
    ]
