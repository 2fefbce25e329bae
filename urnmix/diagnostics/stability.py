"""`stability`: reproducibility of row labels and clusters across independent refits."""

from typing import Any

import xarray as xr

from urnmix.data.dataset import Data
from urnmix.errors import InvalidArgumentError, validate_integer
from urnmix.fitting.execution_context import resolve_seed, use_execution_context
from urnmix.inference.assessment import resampling
from urnmix.inference.em.options import EFFORTS
from urnmix.results.fit import Fit
from urnmix.results.naming import as_cluster_result
from urnmix.results.stability import Stability

DEFAULT_REFIT_COUNT = 20


def stability(
    result: Fit | xr.DataTree,
    data: Data | None = None,
    *,
    refits: int = DEFAULT_REFIT_COUNT,
    seed: int | None = None,
    jobs: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Stability:
    """Refit the model to random subsets of its rows, and measure which clusters recur.

    On text, nearly every membership is above 0.99, although another seed moves many documents.
    Support measures that uncertainty. Each refit uses 80% of the rows, runs a search that is
    independent of ``result``, and then labels all rows.

    Parameters
    ----------
    result : Fit or DataTree
        A fit or a posterior of any model. LDA is compared by the leading topic of each document,
        and an HMM by the most probable state of each step.
    data : optional
        A result stores its data, and ``data`` must match it.
    refits : int
        The number of refits.
    seed, jobs, client, progress
        As in `fit_em`. The seed defaults to the result's.

    Returns
    -------
    Stability

    References
    ----------
    Hennig (2007), Cluster-wise assessment of cluster stability.

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> fit = um.fit_em(um.MultinomialMixture(2), rows, seed=1)
    >>> result = um.stability(fit)
    >>> result.rows["support"].shape, result.clusters["recurrence"].tolist()
    ((40,), [1.0, 1.0])
    """
    if not isinstance(result, Fit | xr.DataTree):
        raise InvalidArgumentError(
            f"stability needs a fit or a posterior, not {type(result).__name__}. A sweep has it "
            "already, in sweep.support()."
        )
    result = getattr(result, "on_sample", result)
    clustering = as_cluster_result(result)
    clustering.require_support("stability")
    if data is not None:
        clustering.model_frame.match_dataset(data)
    effort = EFFORTS[
        result.options.get("effort", "normal") if isinstance(result, Fit) else "normal"
    ]
    seed = resolve_seed(clustering.fitted_model.seed if seed is None else seed)
    rng = resampling.create_refit_rng(seed, clustering.model_frame.model.k)
    refit_count = validate_integer("refits", refits, 1, 10_000)
    with use_execution_context(jobs, progress, client):
        return Stability(result, clustering.refit_rows(refit_count, effort, rng))
