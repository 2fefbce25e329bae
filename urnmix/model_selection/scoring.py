"""Scoring of the fit at one K, which gives one row of the `compare_k` table."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np

from urnmix.diagnostics.loo import estimate_loo, with_stored_loo
from urnmix.fitting.pymc_inference import sample_pymc_model
from urnmix.fitting.sample import sample_model_frame
from urnmix.inference.assessment import resampling
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.em.options import EFFORTS, EMOptions
from urnmix.inference.mcmc.chains import SamplerOptions
from urnmix.inference.partitions import compute_pairwise_recurrence
from urnmix.model_selection.document_completion import compute_completion_scores
from urnmix.model_selection.k_evidence import can_estimate_evidence, estimate_posterior_evidence
from urnmix.results.naming import as_cluster_result
from urnmix.results.posterior import get_convergence, thin_posterior
from urnmix.specifications.capabilities import Trait
from urnmix.specifications.family_model import FamilyModel
from urnmix.specifications.lda import LDA
from urnmix.specifications.model import Model
from urnmix.specifications.model_frame import ModelFrame

_THINNED_POSTERIOR_BYTES = 3_000_000  # of the draws at each K, unless the user passes memory=
_MAX_SCANNED_ROWS = 50_000  # scanning more rows is slower and finds the same range of K
_DIAGNOSTICS = ("r_hat", "ess", "r_hat_log_joint", "agreement", "divergences")


@dataclass(frozen=True)
class ScoringOptions:
    """What to compute for each K.

    If ``sampler_options`` is None and ``folds`` is 0, no predictive score is computed.
    """

    sampler_options: SamplerOptions | None
    folds: int
    lrt: int
    effort: str
    should_thin: bool  # whether to thin the draws after scoring them
    seed: int
    bind_pymc_model: Callable[[int], Any] | None = None  # maps K to the user's PyMC model
    needs_evidence: bool = False  # whether P(K | data) needs the evidence from each posterior


class Score(NamedTuple):
    """One K's row of the table, its posterior, each observation's elpd, and any evidence."""

    row: dict[str, Any]
    posterior: Any
    pointwise: np.ndarray | None
    evidence: dict[str, float] | None


def is_text(model_frame: ModelFrame) -> bool:
    """Return whether the rows are documents: text, or wide counts under a conjugate model."""
    traits = model_frame.traits
    if Trait.LDA in traits:
        return True
    if Trait.HMM in traits or Trait.PYMC_MODEL in traits:
        return False
    if model_frame.encoder.schema.text is not None:
        return True
    is_multinomial = not traits & {Trait.ITEMS, Trait.NONCONJUGATE}
    return is_multinomial and model_frame.bound_model.is_high_dimensional


def select_scanned_rows(model_frame: ModelFrame) -> np.ndarray:
    """Return the unique-row index of each observation that a scan scores."""
    observations = model_frame.data.observations
    if len(observations) <= _MAX_SCANNED_ROWS:
        return observations
    return np.sort(np.random.default_rng(0).choice(observations, _MAX_SCANNED_ROWS, replace=False))


@singledispatch
def compute_held_out_scores(
    model: Model, model_frame: ModelFrame, folds: int, effort: str, seed: int
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return each observation's cross-validated score, and additional columns for the table.

    ``effort="scan"`` uses fast EM options and at most 50,000 observations.
    """
    bound_model = model_frame.bound_model
    observations = (
        select_scanned_rows(model_frame) if effort == "scan" else model_frame.data.observations
    )
    fold_indices = bound_model.sampling_design.assign_folds(
        observations, folds, np.random.default_rng(seed)
    )
    rng = np.random.default_rng([seed, model.k])
    em_options = resampling.QUICK_EM_OPTIONS
    if effort != "scan":
        em_options = EMOptions(effort=EFFORTS[effort].with_one_search(), tolerance=1e-8)
    scores, labels = resampling.cross_validate(
        bound_model, model_frame.refitter, observations, fold_indices, em_options, rng
    )
    if effort != "scan" or not isinstance(bound_model, BoundMixture):
        return scores, {}
    return scores, {
        "recurrence": compute_pairwise_recurrence(labels, model.k, bound_model.informative_counts)
    }


@compute_held_out_scores.register
def _compute_lda_held_out_scores(
    model: LDA, model_frame: ModelFrame, folds: int, effort: str, seed: int
) -> tuple[np.ndarray, dict[str, Any]]:
    scores, token_count = compute_completion_scores(
        model_frame, folds, effort.replace("scan", "low"), seed
    )
    return scores, {"per_token": scores.sum() / max(token_count, 1)}


def score_fit(
    model_frame: ModelFrame, fit: Any, previous_fit: Any, options: ScoringOptions
) -> Score:
    """Score ``fit``, and sample its posterior if ``options`` has sampler options.

    ``model_frame`` has the priors as the user specified them, because LDA learns them in each
    fold. ``previous_fit`` is the null model of the likelihood-ratio test, or None.
    """
    model_frame = model_frame.with_k(fit.k)
    effective_k = fit.effective_k
    if options.bind_pymc_model is not None:
        model_frame = fit.model_frame
    pointwise = None
    posterior = None
    evidence = None
    row: dict[str, Any] = {}
    problems = [] if fit.converged else ["the fit did not converge"]
    if options.folds:
        pointwise, row = compute_held_out_scores(
            model_frame.model, model_frame, options.folds, options.effort, options.seed
        )
    if options.sampler_options is not None:
        posterior = _sample_posterior(fit, options.sampler_options, options)
        convergence = get_convergence(posterior)
        problems += convergence.problems[:1]
        effective_k = fit.k - len(as_cluster_result(posterior).list_redundant_clusters()[0])
        if isinstance(fit.model, FamilyModel):
            if pointwise is not None:
                row["kfold"] = pointwise.sum()
            posterior = with_stored_loo(posterior)
            loo = estimate_loo(posterior)
            pointwise = loo.elpd_i.values
            if loo.warning:
                problems.append("LOO is unreliable for some rows")
            row |= {"p_loo": loo.p, "pareto_k": loo.largest_pareto_k, "refitted": loo.n_refitted}
        row |= {name: getattr(convergence, name) for name in _DIAGNOSTICS}
        if convergence.round_trips:
            row["log_evidence"] = convergence.log_evidence or np.nan
        if options.needs_evidence and can_estimate_evidence(
            fit.model_frame.bound_model, options.sampler_options
        ):
            evidence = estimate_posterior_evidence(fit.model_frame.with_hyperpriors(), posterior)
        if options.should_thin:
            posterior = thin_posterior(posterior, _THINNED_POSTERIOR_BYTES)
    if options.lrt and previous_fit:
        null_model = previous_fit.model_frame.bound_model
        rng = np.random.default_rng([options.seed, fit.k, 2])
        row["lrt_p"] = resampling.run_likelihood_ratio_test(null_model, fit.k, options.lrt, rng)
    elif options.lrt:
        row["lrt_p"] = np.nan
    row |= {"effective_k": effective_k, "trusted": not problems, "problem": "; ".join(problems)}
    return Score(row, posterior, pointwise, evidence)


def compute_fit_metrics(fit: Any) -> dict[str, Any]:
    """Return the columns of the table that need only ``fit``."""
    is_identified = not fit.model_frame.unidentified_parameter_count
    return dict(fit.compute_comparison_metrics()) | {"identified": is_identified}


def _sample_posterior(fit: Any, sampler_options: SamplerOptions, options: ScoringOptions) -> Any:
    if options.bind_pymc_model is not None:
        return sample_pymc_model(options.bind_pymc_model(fit.k), sampler_options, options.seed)
    model_frame = fit.model_frame.with_hyperpriors()
    return sample_model_frame(model_frame, sampler_options, options.seed, fit)
