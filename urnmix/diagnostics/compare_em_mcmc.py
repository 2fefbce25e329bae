"""`compare_em_mcmc`: comparison of a point estimate with a posterior."""

from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from urnmix.diagnostics.em_mcmc_result import EMAgainstMCMC
from urnmix.errors import InvalidArgumentError, validate_integer
from urnmix.fitting.execution_context import use_execution_context
from urnmix.inference.assessment import resampling
from urnmix.inference.assessment.loo import compute_held_out_scores
from urnmix.inference.em.multistart import search_optimum
from urnmix.inference.mcmc import consensus
from urnmix.inference.parallel import executor
from urnmix.inference.parallel import progress as progress_reporting
from urnmix.inference.partitions import (
    build_contingency_table,
    compute_adjusted_rand,
    match_clusters,
)
from urnmix.results.cluster_result import get_cluster_names
from urnmix.results.fit import LikelihoodFit, LocalFit
from urnmix.results.hmm_fit import HMMFit
from urnmix.results.mixture_fit import MixtureFit
from urnmix.results.posterior import get_convergence, get_posterior_memberships, load_model_frame
from urnmix.specifications.model_frame import ModelFrame
from urnmix.utils.intervals import get_interval_quantiles
from urnmix.utils.memory import require_memory


def compare_em_mcmc(
    fit: MixtureFit | HMMFit,
    post: xr.DataTree,
    *,
    folds: int = 5,
    max_rows: int = 2000,
    jobs: int | None = None,
    progress: bool | None = None,
) -> EMAgainstMCMC:
    """Compare a fit with a posterior of the same model and data.

    Parameters
    ----------
    fit : Fit
        From `fit_em`.
    post : DataTree
        From `sample`.
    folds : int
        The number of folds for the held-out scores, which refit both methods; 0 skips them.
    max_rows : int
        With more rows than this, the co-clustering matrix covers a seeded sample of rows.
    jobs, progress
        As in `fit_em`.

    Returns
    -------
    EMAgainstMCMC

    References
    ----------
    Wade and Ghahramani (2018), Bayesian cluster analysis: point estimation and credible balls.

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> fit = um.fit_em(um.MultinomialMixture(2), rows, seed=1)
    >>> idata = um.sample(fit.model, rows, seed=1)
    >>> um.compare_em_mcmc(fit, idata, folds=0).consensus.shape
    (40,)
    """
    if not isinstance(fit, LocalFit):
        raise InvalidArgumentError(
            f"The first argument must be a fit from fit_em, not {type(fit).__name__}."
        )
    model_frame = load_model_frame(post)
    k = fit.k
    model_frame.require_support("compare_em_mcmc")
    if model_frame.fingerprint != fit.model_frame.fingerprint:
        raise InvalidArgumentError("The fit and the posterior come from different data.")
    if (type(model_frame.model), model_frame.model.k) != (type(fit.model), k):
        raise InvalidArgumentError(
            f"The fit is of {fit.model} but the posterior is of {model_frame.model}."
        )
    frequency = model_frame.data.frequency
    names = get_cluster_names(fit.names, k)
    matching = match_clusters(
        (fit.responsibilities * frequency[:, None]).T @ get_posterior_memberships(post),
        None if model_frame.pymc_role else model_frame.bound_model.exchangeability_classes,
    )
    memberships = get_posterior_memberships(post)[:, matching]
    draws = post["posterior"]
    label_draws = post["labels"]["labels"].values
    labels = np.argsort(matching).astype(label_draws.dtype)[label_draws].reshape(-1, len(frequency))
    consensus_labels, expected_vi = consensus.find_consensus_partition(
        labels, [memberships.argmax(1), fit.labels], k
    )
    permutation = match_clusters(build_contingency_table(consensus_labels, fit.labels, k))
    consensus_labels = permutation[consensus_labels]
    row_count = len(consensus_labels)

    rng = np.random.default_rng([fit.seed, 5])
    sample_size = min(validate_integer("max_rows", max_rows), row_count)
    require_memory(12 * sample_size**2, "The co-clustering matrix", "Lower max_rows")
    sampled_rows = np.sort(rng.choice(row_count, sample_size, replace=False))
    sampled_labels = consensus_labels[sampled_rows]
    order = np.lexsort((-memberships[sampled_rows, sampled_labels], sampled_labels))
    sampled_rows = sampled_rows[order]

    pymc_role = model_frame.pymc_role or fit.model_frame.pymc_role
    held_out_scores = [np.nan, np.nan]
    with use_execution_context(jobs, progress):
        if folds and not model_frame.is_survey and not pymc_role:
            held_out_scores = _score_held_out_rows(fit, validate_integer("folds", folds, 2), rng)
    warning_messages = _collect_warnings(fit, post, model_frame, pymc_role)
    cluster_index = pd.Index(names, name="cluster")
    cell_index = pd.MultiIndex.from_product([names, fit.features], names=["cluster", "feature"])
    rows = {
        "id": fit.ids,
        "em_label": fit.labels,
        "responsibility": fit.responsibilities.max(1),
        "membership": memberships[np.arange(row_count), fit.labels],
        "mcmc_label": memberships.argmax(1),
        "consensus": consensus_labels,
    }
    methods = {"held_out": held_out_scores, "seconds": [fit.seconds, post.attrs["seconds"]]}
    return EMAgainstMCMC(
        matching,
        _tabulate_estimates(fit.weights, draws["weights"].values, matching, cluster_index),
        _tabulate_estimates(fit.components, draws["components"].values, matching, cell_index),
        pd.DataFrame(rows).rename_axis("row"),
        memberships,
        pd.DataFrame(methods, pd.Index(["EM", "MCMC"], name="method")),
        compute_adjusted_rand(
            build_contingency_table(fit.labels, memberships.argmax(1), k, frequency)
        ),
        pd.DataFrame(
            consensus.compute_coclustering(labels[:, sampled_rows]), sampled_rows, sampled_rows
        ),
        expected_vi,
        warning_messages,
    )


def _collect_warnings(
    fit: LikelihoodFit, idata: xr.DataTree, model_frame: ModelFrame, pymc_role: str | None
) -> list[str]:
    """Return `EMAgainstMCMC.cautions`. ``model_frame`` is that of ``idata``."""
    problems = get_convergence(idata).problems
    messages = [f"The posterior cannot be trusted: {problem}." for problem in problems[:1]]
    sampled_priors = {name: getattr(fit.model, name) for name in model_frame.sampled_priors}
    if pymc_role:
        messages.append(
            "There are no held-out scores, since a pymc_model would be sampled once for each fold."
        )
    if model_frame.pymc_role != fit.model_frame.pymc_role:
        messages.append(
            f"Only one of the two has your own {pymc_role}, which explains some difference."
        )
    elif not pymc_role and replace(model_frame.model, **sampled_priors) != fit.model:
        messages.append("The two use different priors, which explains some of the difference.")
    return messages


def _tabulate_estimates(
    point_estimate: np.ndarray, draws: np.ndarray, matching: np.ndarray, index: pd.Index
) -> pd.DataFrame:
    """Return a table of ``point_estimate`` with the mean and interval of the matched ``draws``."""
    draws_by_cluster = (draws[:, :, cluster] for cluster in matching)
    summaries = [
        [values.mean((0, 1)), *np.quantile(values, get_interval_quantiles(), axis=(0, 1))]
        for values in draws_by_cluster
    ]
    columns = [point_estimate.ravel(), *np.swapaxes(summaries, 0, 1).reshape(3, -1)]
    return pd.DataFrame(dict(zip(["map", "mean", "low", "high"], columns)), index)


def _score_held_out_rows(
    fit: LikelihoodFit, fold_count: int, rng: np.random.Generator
) -> list[float]:
    """Return the mean log probability of a held-out row, under the MAP and under the posterior."""
    bound_model = fit.model_frame.bound_model
    observations = fit.model_frame.data.observations
    if len(observations) < 2:
        return [np.nan, np.nan]
    fold_count = min(fold_count, len(observations))
    fold_indices = bound_model.sampling_design.assign_folds(observations, fold_count, rng)
    em_options = replace(resampling.THOROUGH_EM_OPTIONS, estimate=fit.estimate)

    def score_fold(task: tuple[int, np.random.Generator]) -> np.ndarray:
        fold_index, fold_rng = task
        test_counts = np.bincount(
            observations[fold_indices == fold_index], minlength=len(bound_model.counts)
        )
        # Both estimates must have one parameter layout, so the fold keeps the fit's structure.
        with progress_reporting.suppress_progress():
            training_model = bound_model.subsample_rows(bound_model.counts - test_counts)
            mode = search_optimum(training_model, em_options, fold_rng).best.parameters
        map_scores = bound_model.e_step(mode, rows=True).row_log_likelihoods
        posterior_scores = compute_held_out_scores(bound_model, test_counts, mode, fold_rng)
        return np.array([test_counts @ map_scores, test_counts[test_counts > 0] @ posterior_scores])

    fold_scores = executor.parallel_map(score_fold, enumerate(rng.spawn(fold_count)))
    return list(np.sum(fold_scores, 0) / len(observations))
