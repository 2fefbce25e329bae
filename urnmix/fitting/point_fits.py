"""The point estimate of each kind of model, on encoded data."""

from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np

from urnmix.errors import InvalidArgumentError
from urnmix.fitting.initial_values import build_initial_parameters, get_inherited_names
from urnmix.inference.em.multistart import search_optimum
from urnmix.inference.em.optima import SearchResult
from urnmix.inference.em.options import EMOptions
from urnmix.models.family import Estimate
from urnmix.results.fit import LocalFit
from urnmix.results.hmm_fit import HMMFit
from urnmix.results.kmeans_fit import KMeansFit
from urnmix.results.mixture_fit import MixtureFit
from urnmix.results.topic_fit import TopicFit
from urnmix.specifications.kmeans import KMeans
from urnmix.specifications.lda import LDA
from urnmix.specifications.model import Model
from urnmix.specifications.model_frame import ModelFrame
from urnmix.specifications.sequence_frame import SequenceFrame


def fit_model_frame(model_frame: ModelFrame, options: EMOptions, seed: int) -> LocalFit:
    """Learn the frame's "auto" priors, and search for the best optimum under them."""
    return _fit_model(model_frame.model, model_frame, options, seed)


@singledispatch
def _fit_model(model: Model, model_frame: ModelFrame, options: EMOptions, seed: int) -> LocalFit:
    model_frame = prepare_priors(model_frame, options.estimate)
    result = search_optimum(model_frame.bound_model, options, np.random.default_rng(seed))
    return build_em_fit(model_frame, result, options.estimate, seed)


@_fit_model.register
def _fit_kmeans(model: KMeans, model_frame: ModelFrame, options: EMOptions, seed: int) -> LocalFit:
    result = search_optimum(model_frame.bound_model, options, np.random.default_rng(seed))
    return KMeansFit.from_search_result(model_frame, result, seed)


@_fit_model.register
def _fit_lda(model: LDA, model_frame: ModelFrame, options: EMOptions, seed: int) -> LocalFit:
    return TopicFit.from_search_result(*model.fit_frame(model_frame, options, seed), seed)


def fit_from_start(model_frame: ModelFrame, options: EMOptions, seed: int, start: Any) -> LocalFit:
    """Run EM once from ``start``: a fit, labels or responsibilities."""
    model_frame = prepare_priors(model_frame, options.estimate)
    bound_model = model_frame.bound_model
    optimum = options.run_em(bound_model, build_initial_parameters(model_frame, start))
    result = SearchResult.from_runs(bound_model, optimum, np.array([optimum.objective]))
    fit = build_em_fit(model_frame, result, options.estimate, seed)
    return replace(
        fit, names=fit.names or get_inherited_names(start, bound_model, optimum.parameters)
    )


def encode_for_estimate(model: Model, estimate: Estimate, *arguments: Any) -> ModelFrame:
    """Return ``model.encode_data(*arguments)``, with the default prior that suits ``estimate``."""
    model_frame = model.encode_data(*arguments)
    if estimate == "map-simplex" and getattr(model, "concentration", 1) is None:
        # The mode on the simplex needs a concentration of at least 1, as the flat prior has.
        weight_prior = getattr(model, "weight_concentration", None) or 1.0
        model_frame = model_frame.with_priors(weight_concentration=weight_prior)
        return replace(model_frame, auto_priors=frozenset())
    return model_frame


def prepare_priors(model_frame: ModelFrame, estimate: Estimate) -> ModelFrame:
    """Learn the "auto" priors, and check that ``estimate`` exists under them."""
    if estimate == "ml":  # the prior only smooths the initial values, so the default suffices
        return model_frame
    model_frame = model_frame.estimate_priors()
    if estimate == "map-simplex":
        model = model_frame.generative_model
        min_concentration = min(
            model_frame.bound_model.family.prior.min(),
            np.min(model.weight_concentration),
            getattr(model, "group_concentration", None) or 1,
        )
        if min_concentration < 1:
            raise InvalidArgumentError(
                f'estimate="map-simplex" has no mode under a concentration of '
                f"{min_concentration:g}. Set the concentrations to 1 or more, or use "
                'estimate="map".'
            )
    return model_frame


def build_em_fit(
    model_frame: ModelFrame, result: SearchResult, estimate: Estimate, seed: int
) -> LocalFit:
    """Return the fit for the ``result`` of EM's search."""
    fit_class = HMMFit if isinstance(model_frame, SequenceFrame) else MixtureFit
    return fit_class.from_search_result(model_frame, result, seed, estimate=estimate)
