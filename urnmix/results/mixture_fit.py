"""The point estimate of a mixture, on rows in one process or in shards."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import xlogy

from urnmix.errors import InvalidArgumentError
from urnmix.inference.assessment import information_criteria
from urnmix.inference.assessment.information_criteria import Criteria
from urnmix.results.fit import LikelihoodFit, LocalFit
from urnmix.specifications.capabilities import Trait
from urnmix.utils.formatting import Block


def compute_ordering(means: np.ndarray) -> float:
    """Return 1 if one order of the clusters makes every item monotone, and less otherwise.

    ``means`` has shape (K, items). The clusters are sorted along their first principal component,
    and the items' net change is divided by their total change.
    """
    centered = means - means.mean(0)
    if not centered.any():
        return np.nan
    steps = np.diff(means[np.linalg.svd(centered, full_matrices=False)[0][:, 0].argsort()], axis=0)
    return float(np.abs(steps.sum(0)).sum() / np.abs(steps).sum())


class Bound(NamedTuple):
    """The log-likelihood, decomposed into EM's lower bound and a KL divergence."""

    lower_bound: float
    kl_gap: float
    log_likelihood: float


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class MixtureFit(LikelihoodFit, LocalFit):
    """A fitted mixture."""

    @property
    def precision(self) -> np.ndarray | None:
        """Σ_j α_kj of a Dirichlet-multinomial, with shape (K,)."""
        return self.variables.get("precision")

    @property
    def sds(self) -> np.ndarray | None:
        """The standard deviations of normal items, with shape (K, normal items)."""
        return self.variables.get("sds")

    @property
    def coefficients(self) -> np.ndarray | None:
        """Log-odds against cluster 0, with shape (K, terms); see `covariate_effects`."""
        return self.variables.get("coefficients")

    @property
    def identified(self) -> bool | None:
        """Whether these features can determine all the parameters; None for a ``pymc_model``."""
        if not self.model_frame.has_identification_test:
            return None
        return not self.model_frame.unidentified_parameter_count

    @property
    def icl(self) -> float:
        """BIC with an entropy penalty for clusters that overlap. Lower is better."""
        return self.criteria.icl

    @cached_property
    def log_evidence(self) -> float:
        """Laplace's approximation to log p(data), at a Dirichlet-multinomial's MAP; else NaN."""
        if self.estimate != "map":
            return np.nan
        return information_criteria.compute_laplace_evidence(
            self.model_frame.bound_mixture, self.parameters
        )

    def bound(self, responsibilities: Any = None) -> Bound:
        """Decompose the log-likelihood as EM does, for any distribution q over each row's label.

        ::

            log p(x) = Σ q log p(x, z) / q  +  KL(q ‖ p(z | x))

        The E-step sets q to the responsibilities, the default, which makes the KL term 0. The
        M-step raises the lower bound, after which the KL term is positive again.
        """
        self.model_frame.require_support("bound")
        q = self.responsibilities if responsibilities is None else np.asarray(responsibilities)
        if q.shape != self.responsibilities.shape or not np.allclose(q.sum(1), 1):
            shape = self.responsibilities.shape
            raise InvalidArgumentError(
                f"responsibilities must have shape {shape} and sum to 1 in each row."
            )
        log_joint = self.model_frame.expand_rows(
            self.model_frame.bound_mixture.compute_log_joint(self.parameters)
        )
        log_posterior = log_joint - np.logaddexp.reduce(log_joint, 1, keepdims=True)
        row_weights = self.model_frame.data.frequency * self.model_frame.survey_weights
        q_log_q = xlogy(q, q)
        lower_bound = float(row_weights @ (q * log_joint - q_log_q).sum(1))
        kl_divergence = float(row_weights @ (q_log_q - q * log_posterior).sum(1))
        return Bound(lower_bound, kl_divergence, self.log_likelihood)

    def tabulate_clusters(self) -> pd.DataFrame:
        """Return the cluster table, with any precisions and the means of up to 5 numeric items."""
        table = super().tabulate_clusters()
        if self.precision is not None:
            table.insert(2, "precision", self.precision)
        for index, name in enumerate(list(self.model_frame.encoder.numeric)[:5], 2):
            table.insert(index, f"mean {name}", self.components[:, self.features.index(name)])
        return table

    def compute_comparison_metrics(self) -> dict[str, Any]:
        """Return the information criteria, and the clusters' size, separation and ordering."""
        bound_model = self.model_frame.bound_mixture
        metrics = super().compute_comparison_metrics()
        if np.isfinite(self.log_evidence):
            metrics["laplace"] = -self.log_evidence
        metrics["smallest"] = int(self.as_cluster_result().sizes.min())
        metrics["entropy"] = information_criteria.compute_separation(
            bound_model, self.e_step_result.responsibilities
        )
        if self.k > 2 and Trait.ITEMS in self.model_frame.traits:
            metrics["ordering"] = compute_ordering(self._compute_item_means())
        return metrics

    def _compute_item_means(self) -> np.ndarray:
        """Return each cluster's mean on each binary or categorical item, on a scale of 0 to 1."""
        encoder = self.model_frame.encoder
        if encoder.kind == "binary":
            return self.components
        if encoder.kind == "mixed":
            return np.zeros((self.k, 0))
        level_counts = [len(levels) for levels in encoder.levels]
        scores = np.concatenate([np.linspace(0, 1, count) for count in level_counts])
        return np.add.reduceat(self.components * scores, np.cumsum([0, *level_counts[:-1]]), 1)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ShardedFit(LikelihoodFit):
    """A fit to shards. It has no per-row results: see `write_memberships`.

    Attributes
    ----------
    n_observations : int
        The number of observations in all shards.
    seconds_per_iteration : float
        The wall-clock time of one EM iteration.
    traffic : int
        The approximate number of bytes transferred in one iteration.
    """

    n_observations: int
    total_log_likelihood: float
    seconds_per_iteration: float
    traffic: int
    n_blank: int = 0  # rows in which nothing was observed, which BIC does not count

    @cached_property
    def on_sample(self) -> MixtureFit:
        """The same parameters on the rows that the search used, for `describe` and `report`."""
        return MixtureFit(**{field.name: getattr(self, field.name) for field in fields(MixtureFit)})

    @property
    def log_likelihood(self) -> float:
        """The log probability of the rows of all shards."""
        return self.total_log_likelihood

    @cached_property
    def criteria(self) -> Criteria:
        """The information criteria, which are NaN unless ``estimate="ml"``."""
        max_log_likelihood = self.log_likelihood if self.estimate == "ml" else np.nan
        row_count = max(self.n_observations - self.n_blank, 1)
        return information_criteria.build_criteria(
            max_log_likelihood, self.n_parameters, row_count, np.nan
        )

    def build_blocks(self) -> list[Block]:
        """Return the printed output of `on_sample`, with the totals over all shards."""
        heading, _, *other_blocks = self.on_sample.build_blocks()
        totals = (
            f"{self.n_observations:,} rows in shards; log-likelihood {self.log_likelihood:,.1f}."
        )
        sample_note = f"The table counts a sample of {len(self.model_frame.ids):,} rows."
        return [heading, totals, sample_note, *other_blocks]
