"""A model with estimated parameters, which can be applied to any rows and refitted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from urnmix.errors import UnsupportedCombinationError
from urnmix.inference.assessment import fisher_information, novelty_detection, resampling
from urnmix.inference.assessment.refitting import Predictor, Refitter
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.bound_model import EStepResult
from urnmix.inference.em.options import EFFORTS, is_costly
from urnmix.inference.partitions import match_clusters
from urnmix.models.family import Estimate
from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.models.mixing.multinomial_logit import MultinomialLogitMixing
from urnmix.specifications.capabilities import Trait
from urnmix.specifications.model_frame import ModelFrame
from urnmix.specifications.sequence_frame import SequenceFrame

# Numbers of refits, where they are cheap and where they are costly.
_SUPPORT_REFIT_COUNTS = 12, 6
_INTERVAL_REFIT_COUNTS = 48, 20  # these keep Monte Carlo error under a tenth of an interval
_BOOTSTRAP_REFIT_COUNTS = 24, 10
_NORMAL_DRAW_COUNT = 100
_MAX_CURVATURE_PARAMETERS = 1500

type Variables = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class FittedModel:
    """What every fit and posterior has: its parameters, and the uncertainty about them.

    The methods whose names begin with ``compute_`` may refit the model, and cache their result.

    Attributes
    ----------
    model_frame : ModelFrame
        The training rows.
    get_parameters : function
        Returns the point estimate, or the posterior mean.
    get_draws : function, optional
        Returns a posterior's draws of the parameters.
    get_pymc_variables : function, optional
        Returns the variables of a user's PyMC model: once for a fit, or for each of some draws.
    is_stopped : bool
        Whether EM was stopped early on purpose, and so must not be continued.
    refit_labels : ndarray (refits, unique rows), optional
        The labels from `stability`.
    merge_index : ndarray (K,), optional
        The cluster that each of the model's clusters became in `merge_clusters`.
    """

    model_frame: ModelFrame
    get_parameters: Callable[[], np.ndarray]
    seed: int
    estimate: Estimate = "map"
    get_draws: Callable[[], np.ndarray] | None = None
    get_pymc_variables: Callable[[], list[Variables]] | None = None
    is_stopped: bool = False
    refit_labels: np.ndarray | None = None
    merge_index: np.ndarray | None = None
    _cache: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def parameters(self) -> np.ndarray:
        """The point estimate, or the posterior mean."""
        return self.get_parameters()

    @property
    def traits(self) -> set[Trait]:
        """The properties by which the capability table knows this result."""
        traits = self.model_frame.traits
        return traits if self.merge_index is None else traits | {Trait.MERGED}

    @property
    def has_row_likelihoods(self) -> bool:
        """Whether this is a mixture whose built-in likelihood gives p(row | cluster)."""
        is_mixture = isinstance(self.model_frame.bound_model, BoundMixture)
        return is_mixture and self.model_frame.pymc_role != "likelihood"

    def merge_columns(self, values: np.ndarray) -> np.ndarray:
        """Sum the columns of ``values`` (..., K) whose clusters were merged."""
        if self.merge_index is None:
            return values
        return values @ np.eye(self.merge_index.max() + 1)[self.merge_index]

    def get_mixing_weights(self, parameters: np.ndarray) -> np.ndarray:
        """Return the proportions of the clusters, after any merging."""
        return self.merge_columns(self.model_frame.bound_model.get_mixing_weights(parameters))

    # Prediction

    def iter_e_steps(self, model_frame: ModelFrame) -> Iterator[EStepResult]:
        """Yield the unmerged E-step on these rows: once for a fit, or for each posterior draw."""
        if self.get_pymc_variables is not None and model_frame.pymc_role == "likelihood":
            assert model_frame.pymc_refitter is not None
            return map(model_frame.pymc_refitter.evaluate_variables, self.get_pymc_variables())
        points = [self.parameters] if self.get_draws is None else self.get_draws()
        return (model_frame.bound_model.e_step(point, rows=True) for point in points)

    def run_e_step(self, model_frame: ModelFrame) -> EStepResult:
        """Return the merged E-step on these rows, averaged over any posterior draws."""
        result, count = None, 0
        for count, other in enumerate(self.iter_e_steps(model_frame), 1):
            result = other if result is None else _update_mean(result, other, count)
        assert result is not None
        if self.merge_index is None:
            return result
        return result._replace(
            sizes=self.merge_columns(result.sizes),
            responsibilities=self.merge_columns(result.responsibilities),
        )

    def predict_proba(self, model_frame: ModelFrame) -> np.ndarray:
        """Return p(cluster | row) for the rows of ``model_frame``, with shape (rows, K)."""
        return model_frame.expand_rows(self.run_e_step(model_frame).responsibilities)

    def compute_smoothed_states(self, model_frame: SequenceFrame) -> list[np.ndarray]:
        """Return p(state | sequence) for each sequence, with shape (steps, K)."""
        probabilities = model_frame.bound_hmm.compute_smoothed_states(self.parameters)[0]
        return model_frame.split_steps(self.merge_columns(probabilities))

    def decode_paths(self, model_frame: SequenceFrame) -> list[np.ndarray]:
        """Return the most probable path of each sequence, by Viterbi's algorithm."""
        states = model_frame.bound_hmm.decode_paths(self.parameters)
        return model_frame.split_steps(
            states if self.merge_index is None else self.merge_index[states]
        )

    def evaluate_likelihoods(self, model_frame: ModelFrame, parameters: np.ndarray) -> np.ndarray:
        """Return p(row | cluster) with shape (unique rows, K), up to a factor for each row."""
        mixture = model_frame.bound_mixture
        log_likelihoods = mixture.compute_log_likelihoods(parameters) + mixture.label_mask
        likelihoods = np.exp(log_likelihoods - log_likelihoods.max(1, keepdims=True))
        if self.merge_index is None:
            return likelihoods
        weights = self.model_frame.bound_model.get_mixing_weights(parameters)
        return self.merge_columns(likelihoods * weights) / self.merge_columns(weights)

    def mark_typical_rows(self, model_frame: ModelFrame, unknown_counts: np.ndarray) -> np.ndarray:
        """Mark the new rows that fit some cluster, given each one's count of unknown words."""
        training = self.model_frame
        if "novelty_threshold" not in self._cache:
            self._cache["novelty_threshold"] = novelty_detection.fit_novelty_threshold(
                training.bound_mixture,
                self.parameters,
                training.data,
                training.trimmed,
                training.encoder.open_vocabulary,
            )
        if training.trimmed is None:  # there are no training counts to compare them with
            unknown_counts = np.zeros_like(unknown_counts)
        return self._cache["novelty_threshold"].is_typical(
            model_frame.bound_mixture, self.parameters, model_frame.data.index, unknown_counts
        )

    # Refits and uncertainty

    def with_refit_labels(self, labels: np.ndarray) -> FittedModel:
        """Return the model with the labels of independent refits."""
        return replace(self, refit_labels=labels)

    def compute_refit_labels(self) -> np.ndarray:
        """Return each unique row's label in independent refits, before any merging."""
        if self.refit_labels is not None:
            return self.refit_labels
        if "refit_labels" not in self._cache:
            refitter, effort = self.model_frame.refitter, EFFORTS["normal"]._replace(searches=1)
            count = _SUPPORT_REFIT_COUNTS[is_costly(refitter.bound_model)]
            rngs = resampling.create_refit_rng(self.seed, refitter.bound_model.k).spawn(count)
            self._cache["refit_labels"] = resampling.refit_labels(
                refitter, self.estimate, effort, rngs
            )
        return self._cache["refit_labels"]

    @property
    def has_parameter_draws(self) -> bool:
        """Whether `compute_parameter_draws` applies: to a posterior, or to a built-in EM fit."""
        if self.get_draws is not None:
            return self.model_frame.pymc_role != "likelihood"
        excluded = {Trait.PYMC_MODEL, Trait.LDA, Trait.KMEANS, Trait.FEW_SEQUENCES}
        return not excluded & self.traits

    def compute_parameter_draws(self) -> Any:
        """Return draws that express the uncertainty about the parameters.

        They come from the posterior, the normal approximation at the mode, or bootstrap fits.
        """
        if self.get_draws is not None:
            return self.get_draws()
        if "parameter_draws" not in self._cache:
            self._cache["parameter_draws"] = self._approximate_draws()
        return self._cache["parameter_draws"]

    def _approximate_draws(self) -> Any:
        # The generator is not seeded by the fit, so that equal fits get equal intervals.
        bound_model, rng = self.model_frame.bound_model, np.random.default_rng(8)
        start_labels = None
        if isinstance(bound_model, BoundMixture):
            if bound_model.is_high_dimensional and bound_model.k > 1:
                start_labels = self._extend_refit_labels(bound_model)
            elif self.parameters.size <= _MAX_CURVATURE_PARAMETERS and not self.is_stopped:
                return fisher_information.draw_around_mode(
                    bound_model, self.parameters, _NORMAL_DRAW_COUNT, rng
                )
        return resampling.fit_reweighted_samples(
            bound_model, self.parameters, self.estimate, start_labels, self.is_stopped, rng
        )

    def _extend_refit_labels(self, mixture: BoundMixture) -> np.ndarray:
        """Return enough refits' labels for an interval, beginning with any that already exist."""
        count = _INTERVAL_REFIT_COUNTS[is_costly(mixture)]
        existing = [] if self.refit_labels is None else list(self.refit_labels)
        if len(existing) >= count:
            return np.array(existing)
        if isinstance(mixture.mixing, MultinomialLogitMixing):  # long rows outweigh covariates
            mixture = replace(mixture, mixing=DirichletMixing(1.0))
        effort = EFFORTS["normal"]._replace(population_size_range=(4, 4))
        rngs = np.random.default_rng([mixture.k, 10]).spawn(count)[len(existing) :]
        labels = resampling.refit_labels(Refitter(mixture), self.estimate, effort, rngs)
        return np.array([*existing, *labels])

    def iter_membership_draws(self, model_frame: ModelFrame) -> Iterator[np.ndarray]:
        """Yield memberships (unique rows, K) of these rows under other plausible parameters.

        Nothing is yielded for a result that has no draws and cannot be refitted.
        """
        has_likelihood = Trait.FIXED_PYMC_LIKELIHOOD not in model_frame.traits
        if self.get_draws is not None and has_likelihood:
            memberships = (result.responsibilities for result in self.iter_e_steps(model_frame))
        elif self.has_parameter_draws:
            draws, bound_model = self.compute_parameter_draws(), model_frame.bound_model
            memberships = (bound_model.e_step(draw, rows=True).responsibilities for draw in draws)
        else:
            memberships = (
                predict_rows(model_frame.refitter).responsibilities[:, order]
                for predict_rows, order in self._compute_bootstrap_fits()
            )
        return map(self.merge_columns, memberships)

    def _compute_bootstrap_fits(self) -> list[tuple[Predictor, np.ndarray]]:
        """Return fits to bootstrap samples, each with the order that matches it to this fit."""
        if {Trait.FIXED_PYMC_MODEL, Trait.FEW_SEQUENCES} & self.traits:
            return []
        if "bootstrap_fits" not in self._cache:
            refitter = self.model_frame.refitter
            is_slow = bool(self.model_frame.pymc_role) or is_costly(refitter.bound_model)
            memberships = next(self.iter_e_steps(self.model_frame)).responsibilities
            weighted = memberships.T * refitter.bound_model.counts
            try:
                fits = resampling.fit_bootstrap_samples(refitter, _BOOTSTRAP_REFIT_COUNTS[is_slow])
            except UnsupportedCombinationError:  # a user's function that needs all of its rows
                fits = []
            self._cache["bootstrap_fits"] = [
                (fit, match_clusters(weighted @ fit(refitter).responsibilities)) for fit in fits
            ]
        return self._cache["bootstrap_fits"]


def _update_mean(mean: EStepResult, other: EStepResult, count: int) -> EStepResult:
    """Return the mean of ``count`` E-steps, from that of all but the last one, ``other``."""
    fraction = 1 / count
    with np.errstate(invalid="ignore", divide="ignore"):
        log_likelihoods = np.logaddexp(
            mean.row_log_likelihoods + np.log1p(-fraction),
            other.row_log_likelihoods + np.log(fraction),
        )
    return mean._replace(
        sizes=mean.sizes + fraction * (other.sizes - mean.sizes),
        row_log_likelihoods=log_likelihoods,
        responsibilities=mean.responsibilities
        + fraction * (other.responsibilities - mean.responsibilities),
    )
