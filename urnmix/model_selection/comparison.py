"""The state of a running `compare_k`: the fits, scores and refits of each K, and their table."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from urnmix.diagnostics.loo import compare_pointwise
from urnmix.diagnostics.score_errors import build_design_index
from urnmix.diagnostics.stability import DEFAULT_REFIT_COUNT
from urnmix.fitting.point_fits import build_em_fit, fit_model_frame
from urnmix.fitting.pymc_inference import fit_pymc_model
from urnmix.inference.assessment import resampling
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em.options import EFFORTS, EMOptions, is_costly, should_use_threads
from urnmix.inference.em.warm_start import search_with_warm_starts
from urnmix.inference.mcmc.chains import estimate_sampling_cost
from urnmix.model_selection.checkpoint import Checkpoint
from urnmix.model_selection.coarse_search import SCAN_FOLD_COUNT, ScanResult
from urnmix.model_selection.k_evidence import combine_evidences, has_collapsed_k_sampler
from urnmix.model_selection.posterior_k import DEFAULT_MAX_K, sample_k
from urnmix.model_selection.scoring import Score, ScoringOptions, compute_fit_metrics, score_fit
from urnmix.model_selection.selection_rule import tabulate_gains
from urnmix.results.k_posterior import KPosterior
from urnmix.results.posterior import get_convergence
from urnmix.results.recommendation import Recommendation
from urnmix.results.stability import MIN_SOLID_RECURRENCE, Stability
from urnmix.results.sweep import Sweep
from urnmix.specifications.family_model import FamilyModel
from urnmix.specifications.mixture_model import estimate_group_prior
from urnmix.specifications.model_frame import ModelFrame

_MAX_SAMPLING_COST = 1.2e11  # above this cost for all K, sampler="auto" cross-validates instead
_SECONDARY_EXTENSION_BUDGET = 1.5e9  # for longer chains, at a K other than the recommended one
_DEFAULT_FOLDS = 5
_EXTRA_PRIOR_KS = 5  # the prior on K extends at least this far past the largest K that was fitted


@dataclass
class Comparison:
    """The results so far. ``model_frame`` has the prior that all K share."""

    model_frame: ModelFrame
    options: ScoringOptions
    bootstrap: int | None
    checkpoint: Checkpoint
    settings: dict[str, Any]
    fits: dict[int, Any] = field(default_factory=dict)
    metrics: dict[int, dict[str, Any]] = field(default_factory=dict)
    scores: dict[int, Score] = field(default_factory=dict)
    refits: dict[int, np.ndarray] = field(default_factory=dict)
    _fully_sampled_ks: set[int] = field(default_factory=set)
    _stabilities: dict[int, Stability] = field(default_factory=dict)

    @property
    def min_k(self) -> int:
        """The smallest K that includes all the named clusters."""
        return self.model_frame.min_k

    @property
    def pointwise(self) -> pd.DataFrame:
        """The elpd of each observation at each scored K, with shape (observations, K values)."""
        unique_rows = self.model_frame.data
        columns = {k: k_score.pointwise for k, k_score in sorted(self.scores.items())}
        return pd.DataFrame(columns, build_design_index(unique_rows, unique_rows.observations))

    @cached_property
    def baseline(self) -> np.ndarray:
        """The elpd of each observation at `min_k`."""
        if self.min_k in self.scores:
            return np.asarray(self.scores[self.min_k].pointwise)
        fit = _fit_ks(self.model_frame, [self.min_k], self.options, None)[self.min_k]
        options = replace(self.options, lrt=0, needs_evidence=False)
        return np.asarray(score_fit(self.model_frame, fit, None, options).pointwise)

    def bind_model(self, k: int) -> BoundModel:
        """Return the built-in model at ``k``."""
        return self.model_frame.with_k(k).bound_model

    def choose_scoring_method(self, ks: list[int]) -> None:
        """Switch to cross-validation if LOO is unavailable, or if sampling ``ks`` is too slow."""
        sampler_options = self.options.sampler_options
        if sampler_options is not None and sampler_options.sampler == "auto":
            cost = sum(estimate_sampling_cost(self.bind_model(k), sampler_options) for k in ks)
            if cost > _MAX_SAMPLING_COST and self.options.bind_pymc_model is None:
                self.options = replace(self.options, sampler_options=None)
        has_loo = isinstance(self.model_frame.model, FamilyModel)
        if self.options.sampler_options is None or not has_loo:
            folds = min(_DEFAULT_FOLDS, int(self.model_frame.data.frequency.sum()))
            self.options = replace(self.options, folds=self.options.folds or folds)

    def add_fits(self, ks: list[int]) -> None:
        """Fit each K in ``ks``, and compute its information criteria."""
        fit_ks = partial(_fit_ks, self.model_frame, ks, self.options, self._get_previous_fit(ks[0]))
        fits = self.checkpoint.run_step(f"em{ks[0]}", fit_ks)
        self.fits = dict(sorted((self.fits | fits).items()))
        tasks = {f"criteria{k}": fits[k] for k in ks}
        use_threads = should_use_threads(self.bind_model(ks[-1]))
        self.metrics |= zip(ks, self.checkpoint.run_steps(compute_fit_metrics, tasks, use_threads))

    def _get_previous_fit(self, k: int) -> Any:
        return self.fits.get(max((fitted_k for fitted_k in self.fits if fitted_k < k), default=0))

    def score_fits(self, likely_k: int | None = None) -> None:
        """Score each fit that has no score. ``likely_k`` gets the sampler's whole budget."""
        self._score_ks([k for k in self.fits if k not in self.scores], likely_k, "k")

    def _score_ks(self, ks: list[int], likely_k: int | None, step_name: str) -> None:
        """Score ``ks``. Each gets memory for draws in proportion to K."""
        model_frame = self.model_frame  # so that the remote function does not capture self
        tasks = {}
        for k in ks:
            sampler_options = self.options.sampler_options
            if sampler_options is not None:
                memory = sampler_options.memory * k / sum(self.fits)
                sampler_options = replace(sampler_options, memory=memory)
                if k == likely_k:
                    self._fully_sampled_ks.add(k)
                else:
                    budget = _SECONDARY_EXTENSION_BUDGET
                    sampler_options = replace(sampler_options, extension_budget=budget)
            options = replace(self.options, sampler_options=sampler_options)
            tasks[f"{step_name}{k}"] = self.fits[k], self._get_previous_fit(k), options
        results = self.checkpoint.run_steps(
            lambda task: score_fit(model_frame, *task), tasks, remote=True
        )
        self.scores |= {k: Score(*result) for k, result in zip(ks, results)}

    def add_refits(self, ks: list[int], default_count: int) -> None:
        """Refit each K until it has ``self.bootstrap`` refits, or ``default_count`` if None."""
        count = default_count if self.bootstrap is None else self.bootstrap
        effort = EFFORTS[self.options.effort]
        for k in ks:
            existing_labels = self.refits.get(k, ())
            refitter = self.fits[k].model_frame.refitter
            if len(existing_labels) < count and isinstance(refitter.bound_model, BoundMixture):
                rngs = resampling.create_refit_rng(self.options.seed, k).spawn(count)
                refit = partial(
                    resampling.refit_labels, refitter, "map", effort, rngs[len(existing_labels) :]
                )
                labels = self.checkpoint.run_step(f"refits{k}-{count}", refit)
                self.refits[k] = np.array([*existing_labels, *labels])

    def complete_k(self, k: int) -> None:
        """Give ``k`` all the refits and the sampling time of a recommended K."""
        posterior = self.scores[k].posterior if k in self.scores else None
        has_longer_chains = k in self._fully_sampled_ks or self.options.bind_pymc_model is not None
        if posterior is not None and not has_longer_chains:
            convergence = get_convergence(posterior)
            if convergence.problems and convergence.is_unimodal and convergence.has_enough_draws:
                self._score_ks([k], k, "longer")
        is_slow = is_costly(self.fits[k].model_frame.bound_model)
        self.add_refits([k], DEFAULT_REFIT_COUNT // 2 if is_slow else DEFAULT_REFIT_COUNT)

    def _get_stability(self, k: int) -> Stability:
        is_sampled = k in self.scores and self.scores[k].posterior is not None
        is_trusted = is_sampled and self.scores[k].row["trusted"]
        result = self.scores[k].posterior if is_trusted else self.fits[k]
        cached = self._stabilities.get(k)
        if cached is None or cached.result is not result or cached.refits is not self.refits[k]:
            self._stabilities[k] = Stability(result, self.refits[k])
        return self._stabilities[k]

    def build_table(self) -> pd.DataFrame:
        """Return a row for each K that was fitted, without the columns that compare elpd."""
        rows = {}
        for k, fit in self.fits.items():
            problem = "" if fit.converged else "the fit did not converge"
            rows[k] = self.metrics[k] | {"trusted": not problem, "problem": problem}
            rows[k] |= {"effective_k": fit.effective_k, "recurrence": np.nan}
            rows[k]["concentration"] = np.mean(fit.concentration or np.nan)
            if k in self.scores:
                rows[k] |= self.scores[k].row
            if k in self.refits:
                measures = self._get_stability(k).measures
                rows[k] |= {"recurrence": measures.overall, "stability": measures.agreement}
                rows[k]["solid"] = int((measures.by_cluster >= MIN_SOLID_RECURRENCE).sum())
        return pd.DataFrame.from_dict(rows, "index")

    def build_sweep(
        self,
        recommendation: Recommendation,
        utilities: pd.Series | None = None,
        scan: ScanResult | None = None,
        is_decided_by_scan: bool = False,
    ) -> Sweep:
        """Return the result, with rows for the K that only ``scan`` has tried."""
        pointwise = scan.pointwise if scan is not None and is_decided_by_scan else self.pointwise
        table = self.build_table()
        if scan is not None:
            table = _merge_scan(table, scan, is_decided_by_scan)
        table = (
            compare_pointwise(pointwise).join(tabulate_gains(pointwise)).join(table, how="outer")
        )
        if utilities is not None:
            table["utility"] = utilities
        k_posterior = None if is_decided_by_scan else self._compute_k_posterior()
        if k_posterior is not None:
            table["p_k"] = k_posterior.probabilities
        posteriors = {k: k_score.posterior for k, k_score in sorted(self.scores.items())}
        return Sweep(
            table.rename_axis("k"),
            self.fits,
            {k: posterior for k, posterior in posteriors.items() if posterior is not None},
            pointwise,
            {k: self._get_stability(k).measures.by_cluster for k in sorted(self.refits)},
            k_posterior,
            self._describe_scoring_method(is_decided_by_scan),
            self.settings,
            recommendation,
            self.refits,
        )

    def _compute_k_posterior(self) -> KPosterior | None:
        """Return P(K | data), under the uniform prior of `posterior_k`."""
        sampler_options, seed = self.options.sampler_options, self.options.seed
        if not (self.settings["k_posterior"] and sampler_options):
            return None
        ks = np.arange(1, max(DEFAULT_MAX_K, max(self.fits) + _EXTRA_PRIOR_KS) + 1)
        prior_probabilities = (ks >= self.min_k) / (ks >= self.min_k).sum()
        if has_collapsed_k_sampler(self.model_frame):
            chain_settings = sampler_options.draws, sampler_options.tune, sampler_options.chains
            return sample_k(self.model_frame, prior_probabilities, None, *chain_settings, seed, 0.0)
        evidences = {k: k_score.evidence for k, k_score in self.scores.items() if k_score.evidence}
        if len(evidences) < len(self.scores):
            return None
        return combine_evidences(self.model_frame, evidences, prior_probabilities, seed)

    def _describe_scoring_method(self, is_decided_by_scan: bool) -> str:
        bound_model = self.bind_model(self.min_k)
        if bound_model.validation != BoundModel.validation:
            return bound_model.validation
        if is_decided_by_scan or self.options.sampler_options is None:
            folds = SCAN_FOLD_COUNT if is_decided_by_scan else self.options.folds
            return f"{folds}-fold {bound_model.validation}"
        return "LOO"


def _merge_scan(table: pd.DataFrame, scan: ScanResult, is_decided_by_scan: bool) -> pd.DataFrame:
    """Return ``table`` with rows for the K that were only scanned.

    The scan's recurrence takes precedence, because it is comparable across all K.
    """
    ks = table.index.union(scan.table.index)
    identified = table["identified"].combine_first(scan.table["identified"]).astype(bool)
    table = table.reindex(ks).fillna({"trusted": True, "problem": ""}).astype({"trusted": bool})
    recurrence = scan.table["recurrence"].combine_first(table["recurrence"])
    table = table.assign(identified=identified, recurrence=recurrence)
    return table if is_decided_by_scan else table.assign(held_out=scan.pointwise.sum())


def _fit_ks(
    model_frame: ModelFrame, ks: list[int], options: ScoringOptions, smaller_fit: Any
) -> dict[int, Any]:
    """Return the point fit at each K in ``ks``. Any ``smaller_fit`` is a warm start."""
    start_time = time.perf_counter()
    em_options = EMOptions(effort=EFFORTS[options.effort])
    frames = [model_frame.with_k(k) for k in ks]
    if options.bind_pymc_model is not None:
        fits: list[Any] = [
            fit_pymc_model(options.bind_pymc_model(k), em_options, options.seed) for k in ks
        ]
    elif isinstance(model_frame.model, FamilyModel):
        frames = [estimate_group_prior(frame) for frame in frames]
        optima = search_with_warm_starts(
            [frame.bound_model for frame in frames],
            em_options,
            options.seed,
            None if smaller_fit is None else smaller_fit.e_step_result.responsibilities,
        )
        fits = [
            build_em_fit(frame, optimum, "map", options.seed)
            for frame, optimum in zip(frames, optima)
        ]
    else:
        fits = [fit_model_frame(frame, em_options, options.seed) for frame in frames]
    seconds_per_fit = (time.perf_counter() - start_time) / len(ks)
    metadata = {"options": {"effort": options.effort}, "seconds": seconds_per_fit}
    return {fit.k: replace(fit, **metadata) for fit in fits}
