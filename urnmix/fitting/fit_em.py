"""`fit_em`: point estimation by expectation-maximization."""

import time
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from urnmix.data.dataset import Data, Dataset
from urnmix.errors import (
    ConvergenceWarning,
    UnsupportedCombinationError,
    validate_choice,
    validate_integer,
    validate_number,
)
from urnmix.fitting.execution_context import resolve_seed, use_execution_context
from urnmix.fitting.point_fits import encode_for_estimate, fit_from_start, fit_model_frame
from urnmix.fitting.pymc_inference import fit_pymc_model
from urnmix.fitting.pymc_spec import bind_pymc_argument
from urnmix.fitting.shards import fit_shards
from urnmix.inference.em.algorithm import MAX_ITERATIONS, TOLERANCE
from urnmix.inference.em.options import EFFORTS, EMOptions
from urnmix.io.shards import Shards, as_shards
from urnmix.models.family import Estimate
from urnmix.results.fit import Fit
from urnmix.results.group_confounding import report_confounded_clusters
from urnmix.results.hmm_fit import HMMFit
from urnmix.results.input_notes import describe_identification
from urnmix.results.kmeans_fit import KMeansFit
from urnmix.results.mixture_fit import MixtureFit, ShardedFit
from urnmix.results.topic_fit import TopicFit
from urnmix.specifications.hmm import HMM
from urnmix.specifications.kmeans import KMeans
from urnmix.specifications.lda import LDA
from urnmix.specifications.mixture_model import MixtureModel
from urnmix.specifications.model import Model, require_model

if TYPE_CHECKING:
    from distributed import Client


class FitSettings(TypedDict, total=False):
    """The keyword arguments of `fit_em`, for editors and type checkers."""

    estimate: Estimate
    effort: str
    search: str
    restarts: int | None
    start: Any
    pymc_model: Any
    tolerance: float
    max_iterations: int
    weights: Any
    covariates: Any
    seed: int | None
    jobs: int | None
    client: Any
    progress: bool | None


@overload
def fit_em(model: MixtureModel, data: Data, **settings: Unpack[FitSettings]) -> MixtureFit: ...
@overload
def fit_em(model: MixtureModel, data: Shards, **settings: Unpack[FitSettings]) -> ShardedFit: ...
@overload
def fit_em(model: HMM, data: Data, **settings: Unpack[FitSettings]) -> HMMFit: ...
@overload
def fit_em(model: LDA, data: Data, **settings: Unpack[FitSettings]) -> TopicFit: ...
@overload
def fit_em(model: KMeans, data: Data, **settings: Unpack[FitSettings]) -> KMeansFit: ...
def fit_em(
    model: Model,
    data: Data | Shards,
    *,
    estimate: Estimate = "map",
    effort: str = "normal",
    search: str = "global",
    restarts: int | None = None,
    start: Any = None,
    pymc_model: Any = None,
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_ITERATIONS,
    weights: Any = None,
    covariates: Any = None,
    seed: int | None = None,
    jobs: int | None = None,
    client: "Client | None" = None,  # noqa: UP037 (inspect.signature evaluates annotations)
    progress: bool | None = None,
) -> Fit:
    """Fit a model by EM, searching for its best optimum.

    Parameters
    ----------
    model : Model
    data : Dataset, DataFrame, array or sparse matrix
    estimate : {"map", "map-simplex", "ml"}
        The M-step makes probabilities proportional to expected counts c plus a pseudo-count:
        c + a (the mode on the log-odds scale), c + a − 1 (the textbook mode), or c.
    effort : {"low", "normal", "high"}
        The computational budget of the search for the global optimum.
    search : {"global", "random"}
        "random" is standard EM from random initial values.
    restarts : int, optional
        The number of independent runs, which overrides the number that ``effort`` sets.
    start : Fit, labels (rows,) or responsibilities (rows, K), optional
        Run EM once from these initial values, without a search. A fit may have different rows or
        covariates, and the result inherits its cluster names.
    pymc_model : function of (k, data) or pymc.Model, optional
        A custom model; see `sample`. If only its prior differs from ``model``, the M-step
        optimizes under that prior. If its likelihood differs, its joint density is optimized
        directly. "map-simplex" then uses the same scale as ``pymc.find_MAP``.
    tolerance : float
        EM stops when a cycle of steps improves the objective by less than this fraction.
    max_iterations : int
    weights : array (rows,) or column name, optional
        Frequency weights.
    covariates : column names, or a table (rows, covariates), optional
        Predictors of cluster membership. See `covariate_effects`.
    seed : int, optional
        The same seed gives the same result for every value of ``jobs``.
    jobs : int, optional
        The number of threads; by default, the number of cores.
    client : distributed.Client, optional
        A Dask cluster, which runs the restarts; with `read_shards`, it also holds the rows.
    progress : bool, optional
        By default, a long computation shows a progress bar in a terminal or a notebook.

    Returns
    -------
    Fit

    References
    ----------
    Dempster, Laird and Rubin (1977), Maximum likelihood from incomplete data via the EM algorithm.

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> fit = um.fit_em(um.MultinomialMixture(2), rows, seed=1)
    >>> fit.weights.round(2).tolist(), fit.components.shape, fit.responsibilities.shape
    ([0.5, 0.5], (2, 3), (40, 2))
    """
    start_time = time.perf_counter()
    seed = resolve_seed(seed)
    search_effort = EFFORTS[validate_choice("effort", effort, EFFORTS)]
    if restarts is not None:
        search_effort = search_effort._replace(
            restarts=validate_integer("restarts", restarts),
            searches=restarts,
            max_rounds=1,
            early_stop_restarts=0,
        )
    options = EMOptions(
        validate_choice("estimate", estimate, ["map", "map-simplex", "ml"]),
        search_effort,
        validate_choice("search", search, ["global", "random"]) == "random",
        validate_number("tolerance", tolerance, 0, 1),
        validate_integer("max_iterations", max_iterations, 0) + 1,
    )
    operations = {"estimate=": estimate != "map", "start=": start is not None}
    model = require_model(model, *(name for name, is_used in operations.items() if is_used))
    with use_execution_context(jobs, progress, client):
        shards = as_shards(data)
        if pymc_model is not None:
            spec, model_frame = bind_pymc_argument(model, pymc_model, data, weights, covariates)
            fit: Fit = fit_pymc_model(spec.bind_data(model_frame), options, seed, start)
        elif shards is not None and client is not None:
            if weights is not None or covariates is not None:
                raise UnsupportedCombinationError(
                    "Shards do not support covariates=, and accept weights only from read_shards."
                )
            fit = fit_shards(model, shards, options, start, seed, client)
        else:
            model_frame = encode_for_estimate(model, estimate, data, weights, covariates)
            if start is None:
                fit = fit_model_frame(model_frame, options, seed)
            else:
                fit = fit_from_start(model_frame, options, seed, start)
    recorded_options = {
        "effort": effort,
        "search": search if start is None else "given start",
        "restarts": restarts,
    }
    fit = replace(fit, options=recorded_options, seconds=time.perf_counter() - start_time)
    if isinstance(fit, MixtureFit) and isinstance(data, Dataset) and data.other.size:
        fit = replace(fit, cautions=report_confounded_clusters(fit.as_cluster_result(), data))
    if not fit.converged:
        message = f"EM did not converge in {max_iterations:,} iterations. Raise max_iterations."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    for message in describe_identification(fit.model_frame):
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return fit
