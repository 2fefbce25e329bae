"""The posterior probability of each number of clusters."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from urnmix.inference.mcmc.convergence import MIN_CONCLUSIVE_DRAWS, R_HAT_LIMIT, TOO_FEW_DRAWS
from urnmix.plots.model_selection import plot_k_posterior
from urnmix.specifications.mixture_model import MixtureModel
from urnmix.utils.formatting import Block, Heading, Printable

_MAX_PROBABILITY_AT_LIMIT = 0.05  # above this P(K = max_k | data), max_k affects the result
_MAX_EVIDENCE_MCSE = 0.5  # nats; a larger error means that the estimate may be biased too


@dataclass(frozen=True, repr=False, eq=False)
class KPosterior(Printable):
    """The posterior distribution of the number of clusters, P(K | data).

    Attributes
    ----------
    table : DataFrame
        By k: ``prior``, ``probability``, its Monte Carlo error ``mcse``, and ``occupied``: the
        probability that the observed rows use k clusters. K counts the population's clusters,
        some of which may have no observed row. Bridge sampling adds ``log_evidence`` and
        ``evidence_mcse`` at each K that was sampled.
    r_hat : float
        The larger R-hat of the number of occupied clusters and of the log joint. With bridge
        sampling, that of the log joint at the K that have a probability of 1% or more.
    model : MixtureModel
        The model, with the concentration that was used for every K.
    """

    table: pd.DataFrame
    r_hat: float
    model: MixtureModel
    dirichlet_process: float | None
    seed: int
    n_draws: int | None = None  # over all chains

    @property
    def probabilities(self) -> pd.Series:
        """P(K = k | data), indexed by k."""
        return self.table["probability"]

    @property
    def mcse(self) -> pd.Series:
        """The Monte Carlo standard error of `probabilities`."""
        return self.table["mcse"]

    @property
    def occupied(self) -> pd.Series:
        """The probability that the observed rows occupy k clusters, indexed by k."""
        return self.table["occupied"]

    @property
    def mode(self) -> int:
        """The most probable K."""
        return int(self.probabilities.idxmax())

    @property
    def converged(self) -> bool:
        """Whether ``r_hat`` is within the convergence limit."""
        return self.r_hat <= R_HAT_LIMIT

    @property
    def sampled_probabilities(self) -> pd.Series:
        """The probability that each sampled K accounts for; under collapsed Gibbs, every K's."""
        if "log_evidence" not in self.table:
            return self.probabilities
        return self.occupied.fillna(self.probabilities)[self.table["log_evidence"].notna()]

    @property
    def at_limit(self) -> bool:
        """Whether the largest K has over 5% of the mass, so a larger one would change it."""
        last_probability = float(self.sampled_probabilities.iloc[-1])
        return len(self.table) > 1 and last_probability > _MAX_PROBABILITY_AT_LIMIT

    def _describe_imprecision(self) -> list[str]:
        """Return a sentence on any imprecise evidence near the probable K."""
        if "evidence_mcse" not in self.table:
            return []
        errors = self.table["evidence_mcse"].dropna()
        is_probable = self.sampled_probabilities.rolling(3, 1, center=True).max() > 0.05
        errors = errors[is_probable & (errors > _MAX_EVIDENCE_MCSE)]
        if errors.empty:
            return []
        return [
            f"The log evidence at K={', '.join(map(str, errors.index))} has a Monte Carlo error of "
            f"up to {errors.max():.1f}, so close values of K may be ranked wrongly."
        ]

    def cautions(self) -> list[str]:
        """Return the warning messages about the ``max_k`` limit and about convergence."""
        messages = []
        last_k = self.sampled_probabilities.index[-1]
        mass = f"{self.sampled_probabilities.iloc[-1]:.0%} of the mass is at"
        if self.at_limit and last_k < len(self.table):
            messages.append(f"{mass} K={last_k}, the largest whose evidence could be estimated.")
        elif self.at_limit:
            messages.append(
                f"{mass} max_k={last_k}. Raise it; if the mass follows, the data hold more "
                "structure than any K a person would use."
            )
        if not self.converged and (self.n_draws or MIN_CONCLUSIVE_DRAWS) < MIN_CONCLUSIVE_DRAWS:
            messages.append(
                f"Do not trust these draws yet: {TOO_FEW_DRAWS} (R-hat {self.r_hat:.3f}). Take at "
                f"least {MIN_CONCLUSIVE_DRAWS:,} over all chains."
            )
        elif not self.converged:
            messages.append(
                f"The chains disagree about K (R-hat {self.r_hat:.3f}), so P(K | data) is rough."
            )
        return messages

    def describe_limits(self, ks: list[int]) -> list[str]:
        """Return sentences on what the probabilities of ``ks`` omit, and on convergence."""
        sentences = []
        outside = float(self.probabilities.drop(ks, errors="ignore").sum())
        sampled = self.sampled_probabilities
        is_cut_below = sampled.index[0] > self.table["prior"].gt(0).idxmax()
        if self.at_limit:
            sentences.append(
                f"P(K | data) is cut off above K={sampled.index[-1]}, which accounts for "
                f"{sampled.iloc[-1]:.0%} of it."
            )
        if is_cut_below and sampled.iloc[0] > _MAX_PROBABILITY_AT_LIMIT:
            sentences.append(f"P(K | data) is cut off below K={sampled.index[0]}.")
        if outside > _MAX_PROBABILITY_AT_LIMIT:
            sentences.append(
                f"{outside:.0%} of P(K | data) is on K that are not in the table, and its mode is "
                f"K={self.mode}."
            )
        if not self.converged:
            sentences.append(f"P(K | data) is rough: its R-hat is {self.r_hat:.3f}.")
        return sentences + self._describe_imprecision()

    def build_blocks(self) -> list[Block]:
        """Return the blocks of the printed summary."""
        displayed_rows = self.table[self.table[["probability", "occupied"]].max(axis=1) >= 0.0005]
        legend = '"occupied" is the number of clusters that these rows use, which K may exceed.'
        if self.dirichlet_process is not None:
            legend = "Under a Dirichlet process K is infinite; these are the occupied clusters."
        elif self.occupied.isna().all():
            legend = "The evidence is estimated by bridge sampling."
        title = f"P(K | data): most probable K={self.mode} ({self.probabilities.max():.0%})"
        settings = f"Concentration {self.model.concentration}; R-hat {self.r_hat:.3f}."
        if "log_evidence" in self.table:
            settings = f"R-hat {self.r_hat:.3f}."
        return [
            Heading(title),
            displayed_rows.dropna(axis=1, how="all"),
            legend,
            settings,
            *self._describe_imprecision(),
            *self.cautions(),
        ]

    def plot(self) -> Any:
        """Plot P(K | data) as bars, with the occupied clusters and the prior."""
        return plot_k_posterior(self.table)
