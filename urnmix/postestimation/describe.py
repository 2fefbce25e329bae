"""`describe` and `diagnose`: summary tables of the clusters and of MCMC convergence."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from urnmix.data.dataset import Data
from urnmix.data.roles import as_names
from urnmix.errors import validate_integer
from urnmix.inference.mcmc.chains import SAMPLER_NAMES
from urnmix.postestimation.description_result import Description, build_description
from urnmix.results.cluster_result import ClusterResult
from urnmix.results.convergence_report import Diagnostics
from urnmix.results.fit import LocalFit
from urnmix.results.group_confounding import report_confounded_clusters
from urnmix.results.input_notes import describe_identification, describe_inputs
from urnmix.results.keyword_coverage import report_rare_keywords
from urnmix.results.naming import as_cluster_result
from urnmix.results.posterior import adapt_posterior, get_convergence
from urnmix.results.stability import Stability
from urnmix.results.sweep import Sweep
from urnmix.utils.intervals import format_percent, get_interval_quantiles

_MAX_TRACE_LENGTH = 500  # draws per chain that are retained for trace plots


def describe(
    result: LocalFit | xr.DataTree | Sweep | Stability,
    data: Data | None = None,
    *,
    k: int | None = None,
    by: Sequence[str] | str = (),
    top: int = 10,
    rows: int = 3,
    seed: int = 0,
) -> Description:
    """Describe the clusters of a fit, a posterior, or one K of a sweep.

    Parameters
    ----------
    result : Fit, DataTree, Sweep or Stability
        The result to describe.
    data : optional
        The training data, which supplies the documents and the other columns; or new rows.
    k : int, optional
        The K to select from a sweep; ``best_k`` by default.
    by : list of str, optional
        Columns that a saved description stores for ``crosstab``, in addition to the covariates.
    top : int
        The number of features per cluster and ranking.
    rows : int
        The number of example rows per cluster and kind (typical, borderline and random).
    seed : int
        The seed for selecting the random example rows.

    Returns
    -------
    Description
        Tables of the clusters, their top features and their example rows.

    References
    ----------
    Bischof and Airoldi (2012), Summarizing topical content with word frequency and exclusivity.

    Examples
    --------
    >>> texts = ["tax budget debt deficit bank loan", "river park tree lake trail forest"] * 10
    >>> fit = um.fit_em(um.MultinomialMixture(2), texts, seed=1)
    >>> "budget" in str(um.describe(fit, texts))
    True
    """
    clustering, dataset = as_cluster_result(result, k).apply_to_data(data)
    description = build_description(
        clustering,
        dataset,
        by,
        validate_integer("top", top),
        validate_integer("rows", rows, 0),
        seed,
    )
    for name in as_names(by):
        description.crosstab(name)  # caches the table, so that it is saved with the description
    return replace(description, cautions=report_confounded_clusters(clustering, dataset))


def diagnose(post: xr.DataTree) -> Diagnostics:
    """Summarize the clusters of a posterior and the convergence of its chains.

    Parameters
    ----------
    post : DataTree
        A posterior from `sample`.

    Returns
    -------
    Diagnostics
        The convergence statistics, each cluster's weight with its interval, and thinned traces.

    References
    ----------
    Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), Rank-normalization, folding, and
    localization: an improved R-hat for assessing convergence of MCMC.

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> posterior = um.sample(um.MultinomialMixture(2), rows, seed=1)
    >>> um.diagnose(posterior).same_mode
    True
    """
    clustering = adapt_posterior(post, rows=False)
    model_frame = clustering.model_frame
    draws = clustering.draws
    table = clustering.tabulate_clusters()
    if np.isnan(clustering.memberships).any():
        table = table.drop(columns="rows")
    quantiles = get_interval_quantiles()
    low, high = draws["weights"].quantile(quantiles, ("chain", "draw")).values
    table.insert(1, format_percent(quantiles[0]), low)
    table.insert(2, format_percent(quantiles[1]), high)

    if model_frame.pymc_role:
        prior_text = f"with your own {model_frame.pymc_role}"
    else:
        prior_text = f"concentration {post.attrs['concentration']}"
    sizes = post["sample_stats"].sizes
    title = (
        f"{type(model_frame.model).__name__}, K={model_frame.model.k}: {sizes['chain']} chains of "
        f"{sizes['draw']:,} draws by {SAMPLER_NAMES[post.attrs['sampler']]}, {prior_text}"
    )

    weights = draws["weights"].values
    permutations = post["relabelling"]["sampled_as"].values
    weights_as_sampled = np.take_along_axis(weights, np.argsort(permutations), 2)
    traces = weights, weights_as_sampled, post["sample_stats"]["lp"].values
    thinned_traces = (
        trace[:, :: math.ceil(trace.shape[1] / _MAX_TRACE_LENGTH)] for trace in traces
    )
    notes = [
        *_report_empty_clusters(clustering),
        *report_rare_keywords(clustering),
        *describe_identification(model_frame),
        *describe_inputs(model_frame),
    ]
    if post.attrs["thinning"]:
        notes.append(f"Thinned: {post.attrs['thinning']}.")
    return Diagnostics(title, get_convergence(post), table, notes, *thinned_traces)


def _report_empty_clusters(clustering: ClusterResult) -> list[str]:
    """Return a note on any clusters without rows, which convergence statistics do not detect."""
    if np.isnan(clustering.memberships).any():
        return []
    empty_clusters = clustering.list_redundant_clusters()[0]
    if not empty_clusters:
        return []
    names = ", ".join(clustering.names[cluster] for cluster in empty_clusters)
    return [
        f"No row belongs to cluster(s) {names}, so the figures there mostly repeat the prior and "
        "should not be reported. This model may need fewer clusters."
    ]
