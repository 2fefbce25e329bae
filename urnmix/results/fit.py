"""The base classes of point estimates."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from urnmix.data.dataset import Data
from urnmix.inference.assessment.information_criteria import Criteria, compute_information_criteria
from urnmix.inference.bound_model import EStepResult
from urnmix.inference.em.optima import SearchResult, count_at_best
from urnmix.inference.lda.bound_lda import BoundLDA
from urnmix.models.family import Estimate
from urnmix.plots.posterior import plot_em_runs
from urnmix.postestimation.description_result import build_description
from urnmix.results.cluster_result import (
    ClusterResult,
    build_cluster_result,
    build_membership_table,
    get_cluster_names,
    validate_names,
)
from urnmix.results.fitted_model import FittedModel
from urnmix.results.input_notes import describe_identification, describe_inputs
from urnmix.results.keyword_coverage import report_rare_keywords
from urnmix.results.predictions import Predictions
from urnmix.specifications.model_frame import ModelFrame
from urnmix.specifications.sequence_frame import SequenceFrame
from urnmix.utils.formatting import Block, Heading, Printable


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Fit(Printable):
    """A point estimate, from `fit_em`. Clusters are numbered from 0 by weight, largest first.

    Each kind of model has its own subclass, which adds what applies to it: see `MixtureFit`,
    `HMMFit`, `TopicFit`, `KMeansFit` and `ShardedFit` in ``urnmix.results``.

    Attributes
    ----------
    trace : ndarray (steps,)
        The objective after each step of the best run.
    converged : bool
        Whether the best run converged within ``max_iterations``.
    restarts : ndarray (runs,)
        The objective that each run reached.
    seed : int
        The seed of the search.
    names : tuple of str
        See `name_clusters`.
    drift : tuple
        Empty, unless EM diverged from the known labels and was stopped early. In that case, the
        leave-out accuracies on the known labels of the converged EM and of this fit.

    Examples
    --------
    >>> fit = um.fit_em(um.MultinomialMixture(2), [[9, 0], [8, 1], [0, 9]], seed=1)
    >>> fit.components.shape, fit.predict([[0, 7]]).tolist()
    ((2, 2), [1])
    """

    model_frame: ModelFrame
    parameters: np.ndarray
    trace: np.ndarray
    converged: bool
    restarts: np.ndarray
    seed: int
    seconds: float = 0.0
    options: dict[str, Any] = field(default_factory=dict)  # of the search
    names: tuple[str, ...] = ()
    drift: tuple[float, ...] = ()
    # These messages quote other columns of the data, so they are never saved.
    cautions: Sequence[str] = field(default=(), metadata={"saved": False})

    @classmethod
    def from_search_result(
        cls, model_frame: ModelFrame, search_result: SearchResult, seed: int, **extra_fields: Any
    ) -> Self:
        """Build a fit from ``search_result``. ``extra_fields`` add or override fields."""
        parameters, trace, converged = search_result.best
        if search_result.drift:
            extra_fields["drift"] = tuple(search_result.drift)
        default_fields: dict[str, Any] = {
            "trace": np.array(trace),
            "converged": converged,
            "restarts": search_result.objectives,
            "names": model_frame.model.cluster_names,
        }
        return cls(
            model_frame=model_frame,
            parameters=parameters,
            seed=seed,
            **default_fields | extra_fields,
        )

    @cached_property
    def variables(self) -> dict[str, np.ndarray]:
        """All parameters by name."""
        return self.model_frame.bound_model.unpack_parameters(self.parameters)

    @property
    def model(self) -> Any:
        """The model, with the concentration that was used."""
        return self.model_frame.model

    @property
    def k(self) -> int:
        """The number of clusters."""
        return self.model.k

    @property
    def features(self) -> list[str]:
        """The name of each column of `components`."""
        return self.model_frame.encoder.names

    @property
    def levels(self) -> dict[str, list[str]]:
        """The levels of each item. In a binary item, the second counts as 1."""
        encoder = self.model_frame.encoder
        return {
            name: item_levels
            for name, item_levels in zip(encoder.features, encoder.levels)
            if name not in encoder.numeric
        }

    @property
    def weights(self) -> np.ndarray:
        """The mixing weight of each cluster, with shape (K,)."""
        return self.variables["weights"]

    @property
    def components(self) -> np.ndarray:
        """The feature probabilities of each cluster, with shape (K, features)."""
        return self.variables["components"]

    @property
    def n_best(self) -> int:
        """The number of runs that reached the best optimum."""
        return count_at_best(self.restarts)

    @property
    def group_weights(self) -> pd.DataFrame:
        """The mixing weights of each group, with shape (groups, K), for a fit with ``groups=``."""
        if not self.model_frame.encoder.group_names:
            raise AttributeError("group_weights needs a fit with groups=. Use prevalence.")
        group_names = self.model_frame.encoder.group_names
        cluster_names = get_cluster_names(self.names, self.k)
        table = pd.DataFrame(self.variables["group_weights"], group_names, cluster_names)
        return table.rename_axis(index="group", columns="cluster")

    @cached_property
    def fitted_model(self) -> FittedModel:
        """The model with this estimate, which predicts and refits."""
        estimate: Estimate = getattr(self, "estimate", "map")
        return FittedModel(
            self.model_frame, self.parameters.copy, self.seed, estimate, is_stopped=bool(self.drift)
        )

    def predict(self, data: Data, covariates: Any = None) -> Any:
        """Return the most probable cluster of each new row, or path of each new sequence.

        For rows, the result is a `Predictions`, whose ``table`` has ids, names and probabilities.
        """
        dataset = self.model_frame.read_new_rows(data, covariates)
        model_frame = self.model_frame.encode_new_rows(dataset, source=data)
        if isinstance(model_frame, SequenceFrame):
            return self.fitted_model.decode_paths(model_frame)
        memberships = self.fitted_model.predict_proba(model_frame)
        return Predictions(
            memberships.argmax(1),
            lambda: self.tabulate_predictions(model_frame, memberships, dataset),
        )

    def tabulate_paths(self, model_frame: SequenceFrame) -> pd.DataFrame:
        """Return the most probable paths of encoded sequences, with a row for each step."""
        paths = self.fitted_model.decode_paths(model_frame)
        names = np.array(get_cluster_names(self.names, self.k), object)
        ids = np.repeat(model_frame.ids, list(map(len, paths)))
        steps = np.concatenate([np.arange(len(path)) for path in paths])
        return pd.DataFrame({"id": ids, "step": steps, "state": names[np.concatenate(paths)]})

    def tabulate_predictions(
        self, model_frame: ModelFrame, memberships: np.ndarray, dataset: Any
    ) -> pd.DataFrame:
        """Return `Predictions.table` for encoded rows and their ``memberships``."""
        table = build_membership_table(
            model_frame.ids, memberships, get_cluster_names(self.names, self.k)
        )
        if len(self.model_frame.ids) and self.fitted_model.has_row_likelihoods:
            unknown_counts = model_frame.encoder.count_unknown_words(dataset)
            return table.assign(
                fits=self.fitted_model.mark_typical_rows(model_frame, unknown_counts)
            )
        if model_frame.encoder.open_vocabulary:
            return table.assign(fits=model_frame.count_occurrences().sum(1) > 0)
        return table

    def score_samples(self, data: Data, covariates: Any = None) -> np.ndarray:
        """Return the log probability of each new row."""
        return self.score_encoded_rows(self.model_frame.encode_new_rows(data, covariates))

    def with_names(self, names: Sequence[str] | dict[int, str], k: int | None = None) -> Self:
        """Return a copy with cluster ``names``, from a list or a dict by index. Ignore ``k``."""
        return replace(self, names=validate_names(names, get_cluster_names(self.names, self.k)))

    def predict_proba(self, data: Data, covariates: Any = None) -> Any:
        """Return p(cluster | row) for new rows, with shape (rows, K). Columns are matched by name.

        For an HMM, return the smoothed state probabilities (steps, K) of each new sequence.
        """
        model_frame = self.model_frame.encode_new_rows(data, covariates)
        if isinstance(model_frame, SequenceFrame):
            return self.fitted_model.compute_smoothed_states(model_frame)
        return self.fitted_model.predict_proba(model_frame)

    @cached_property
    def e_step_result(self) -> EStepResult:
        """The last E-step, by unique row."""
        return self.fitted_model.run_e_step(self.model_frame)

    def score_encoded_rows(self, model_frame: ModelFrame) -> np.ndarray:
        """Return `score_samples` for encoded rows."""
        if isinstance(model_frame.bound_model, BoundLDA):  # its E-step has no likelihood
            return model_frame.expand_rows(
                model_frame.bound_model.estimate_row_log_likelihoods(self.parameters)
            )
        return model_frame.expand_rows(
            self.fitted_model.run_e_step(model_frame).row_log_likelihoods
        )

    def plot_runs(self) -> Any:
        """Plot the trace of the best run, and the final objective of every run."""
        return plot_em_runs(self.trace, self.restarts, self.n_best)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class LocalFit(Fit):
    """A fit that has all its training rows in memory, and so has per-row results."""

    @cached_property
    def responsibilities(self) -> np.ndarray:
        """p(cluster | row), with shape (rows, K)."""
        return self.model_frame.expand_rows(self.e_step_result.responsibilities)

    @cached_property
    def labels(self) -> np.ndarray:
        """The most probable cluster of each row, with shape (rows,)."""
        return self.model_frame.expand_rows(self.e_step_result.responsibilities.argmax(1))

    def as_cluster_result(self, k: int | None = None) -> ClusterResult:
        """Return the fit through the interface that it memberships with a posterior."""
        names = get_cluster_names(self.names, self.k)
        return build_cluster_result(self.fitted_model, names, self.variables, self.responsibilities)

    @cached_property
    def _redundant_clusters(self) -> tuple[list[int], list[int]]:
        return self.as_cluster_result().list_redundant_clusters()

    @property
    def ids(self) -> np.ndarray:
        """Each row's id. Rows without one are numbered from 0."""
        return self.model_frame.ids

    @property
    def empty_clusters(self) -> list[int]:
        """Clusters that are not the most probable cluster of any row."""
        return self._redundant_clusters[0]

    @property
    def duplicate_clusters(self) -> list[int]:
        """Clusters that are indistinguishable from a larger one on every row."""
        return self._redundant_clusters[1]

    @property
    def effective_k(self) -> int:
        """The number of clusters that are neither empty nor duplicates."""
        return self.k - len(self.empty_clusters) - len(self.duplicate_clusters)

    def build_summary(self) -> list[Block]:
        """Return the heading and the summary statistics of the printed output."""
        raise NotImplementedError

    def tabulate_clusters(self) -> pd.DataFrame:
        """Return a table of each cluster's weight, size and most distinguishing features."""
        return self.as_cluster_result().tabulate_clusters()

    def build_blocks(self) -> list[Block]:
        """Return the printed output: summary, notes, cluster table and warnings."""
        return [
            *self.build_summary(),
            *self.build_notes(),
            *describe_inputs(self.model_frame),
            self.tabulate_clusters(),
            *self.cautions,
        ]

    def build_notes(self) -> list[str]:
        """Return notes on convergence, identification, rare keywords and redundant clusters."""
        state = "converged" if self.converged else "DID NOT CONVERGE: raise max_iterations"
        lines = [f"{self.n_best} of {len(self.restarts)} runs reached this optimum; {state}."]
        if self.drift:
            lines = [
                "EM was stopped after one step from a guess at the other rows' labels. Run to its "
                f"end, it placed {self.drift[0]:.0%} of the known rows rightly when they were left "
                f"out, against {self.drift[1]:.0%} for this fit. A large class probably has "
                "several themes, which draw the other clusters away."
            ]
        elif self.model_frame.unidentified_parameter_count:
            lines = [*describe_identification(self.model_frame), f"EM {state}."]
        elif self.n_best == 1 and len(self.restarts) > 1:
            lines.append(
                "The others ended elsewhere, so other groupings may fit nearly as well, and the "
                "memberships look surer than they are."
            )
        lines += report_rare_keywords(self.as_cluster_result())
        if self.effective_k < self.k:
            lines.append(
                f"The effective K is {self.effective_k}: {len(self.empty_clusters)} cluster(s) are "
                f"empty and {len(self.duplicate_clusters)} duplicate another."
            )
        return lines

    def plot(self) -> Any:
        """Plot each cluster's top words, or its item profile."""
        return build_description(self.as_cluster_result(), None, (), 10, 0, 0).plot()


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class LikelihoodFit(Fit):
    """A fit by exact EM, whose ``trace`` is non-decreasing. ``estimate`` is as in `fit_em`."""

    estimate: Estimate

    @property
    def log_likelihood(self) -> float:
        """The log probability of the data, multinomial coefficients included."""
        return self.e_step_result.log_likelihood

    @property
    def concentration(self) -> Any:
        """The prior's concentration, specified or learned; None for maximum likelihood."""
        return None if self.estimate == "ml" else self.model.concentration

    @property
    def log_posterior(self) -> float:
        """The objective: PyMC's logp, with its Jacobian for "map"; the likelihood for "ml"."""
        return float(self.trace[-1])

    @property
    def n_parameters(self) -> int:
        """The number p of free parameters."""
        return self.model_frame.bound_model.n_free

    @cached_property
    def criteria(self) -> Criteria:
        """AIC, BIC, ICL, CAIC and SABIC. The maximum likelihood is fitted on first use."""
        return compute_information_criteria(
            self.model_frame.bound_model, self.parameters, self.estimate
        )

    @property
    def aic(self) -> float:
        """−2 log L + 2p, at the maximum likelihood L. Lower is better."""
        return self.criteria.aic

    @property
    def bic(self) -> float:
        """−2 log L + p log n, at the maximum likelihood L of n rows. Lower is better."""
        return self.criteria.bic

    def compute_comparison_metrics(self) -> dict[str, Any]:
        """Return the information criteria by name, as this fit's columns in `compare_k`."""
        criteria = self.criteria._asdict()
        criteria["log_likelihood"] = criteria.pop("max_log_likelihood")
        return criteria | {"parameters": self.n_parameters}

    def build_summary(self) -> list[Block]:
        """Return the heading and the summary statistics of the printed output."""
        prior = "" if self.concentration is None else f"concentration {self.concentration}; "
        return [
            Heading(f"{type(self.model).__name__}, K={self.k}, fitted by EM ({self.estimate})"),
            f"{self.model_frame.data.frequency.sum():,} rows, "
            f"{len(self.model_frame.encoder.features):,} features; {prior}log-likelihood "
            f"{self.log_likelihood:,.3f}.",
        ]
