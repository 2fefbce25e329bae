"""Sampler options, and running MCMC chains from independent initial points."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from urnmix.inference.bound_mixture import BoundMixture, ConjugateMixture
from urnmix.inference.bound_model import BoundModel, Sampler
from urnmix.inference.collapsed import gibbs
from urnmix.inference.collapsed.conditionals import compute_log_predictive, draw_parameters
from urnmix.inference.collapsed.parallel_tempering import MAX_TEMPERATURES, TemperatureLadder
from urnmix.inference.collapsed.partially_collapsed_gibbs import start_partially_collapsed_chain
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.em.options import should_use_threads
from urnmix.inference.mcmc import blocked_gibbs, nuts
from urnmix.inference.mcmc.initialization import ChainInitializer, ChainStart, start_collapsed_chain
from urnmix.inference.parallel import executor, progress
from urnmix.inference.parallel.progress import ProgressCallback
from urnmix.models.families.conjugate import ConjugateFamily

SAMPLER_NAMES = {
    "nuts": "NUTS",
    "blocked": "blocked Gibbs",
    "gibbs": "Gibbs",
    "tempered": "tempered Gibbs",
}
DEFAULT_MEMORY_BYTES = 1_000_000_000  # default bytes of draws that one posterior stores
MIN_STORED_DRAWS = 10  # draws stored per chain, regardless of the memory limit
_RETRY_TARGET_ACCEPT = 0.95  # for a second run after divergences
_LADDER_COST = 1_500_000  # budget of the ladder between two draws, unless one scan costs more
_CONCENTRATION_INTERVAL = 2  # draws between its updates; more would leave its ESS under 400
_SWAP_INTERVAL = 2  # draws between swap proposals with the ladder
# Adaptations of the ladder and the partial scan, each after twice as many iterations as the last.
_ADAPTATION_COUNT = 5
# Above this cost of a sweep, most iterations skip the rows that did not move during tuning.
_PARTIAL_SCAN_COST = 2_000_000
# If no split or merge is accepted in this many iterations, they are proposed less often.
_SPLIT_TRIAL_ITERATIONS = 200
_REDUCED_SPLIT_PERIOD = 8
_MIN_ROUND_TRIPS = 3  # in every chain's ladder, for the log evidence to be reported


@dataclass(frozen=True)
class SamplerOptions:
    """The settings of an MCMC run."""

    sampler: Sampler
    draws: int = 1000
    tune: int = 400
    chains: int = 4
    target_accept: float = 0.8
    memory: float = DEFAULT_MEMORY_BYTES
    effort: str = "normal"
    every_draw: bool = True  # whether to store every draw's pointwise likelihood, if that is cheap
    max_temperatures: int = MAX_TEMPERATURES  # the maximum number of temperatures in a ladder
    tempering_budget: float = 2.5e10  # the cost that sampler="auto" may spend on parallel tempering
    extension_budget: float = 6e10  # the cost of all longer runs, after one that has not converged
    steps_per_draw: int = 1  # the transitions of the sampler for each draw that is returned

    @property
    def is_collapsed(self) -> bool:
        """Whether the sampler marginalizes the parameters."""
        return self.sampler in ("gibbs", "tempered")

    @property
    def by_step(self) -> SamplerOptions:
        """The options in which ``draws`` and ``tune`` count every transition of the sampler."""
        step_count = self.steps_per_draw
        tune = self.tune * min(step_count, 2)
        return replace(self, draws=self.draws * step_count, tune=tune, steps_per_draw=1)

    @property
    def total_step_count(self) -> int:
        """The number of transitions in all chains together, including tuning."""
        return self.chains * (self.by_step.tune + self.by_step.draws)

    def compute_thinning(self, memory_fraction: float, value_count: int) -> int:
        """Return the thinning interval for draws of ``value_count`` floats.

        At that interval, the draws of all chains fit in ``memory_fraction`` of ``memory``.
        """
        bytes_per_draw = 8 * value_count * self.chains
        max_draws = max(int(memory_fraction * self.memory / bytes_per_draw), MIN_STORED_DRAWS)
        return math.ceil(self.draws / max_draws)


class Chains(NamedTuple):
    """The draws as they were sampled. Each array starts with the axes (chain, draw)."""

    parameters: np.ndarray  # (..., size, K), thinned
    # "lp" is invariant to relabeling. "pointwise" is included if the sampler computes it anyway.
    statistics: dict[str, np.ndarray]
    modes: Sequence[Optimum]  # found by the searches that initialized the chains
    convergence_fields: Mapping[str, Any] = MappingProxyType({})  # fields of `Convergence`


class _Thinning(NamedTuple):
    """The number of transitions between two stored values of each kind."""

    parameters: int
    pointwise: int


def estimate_sampling_cost(bound_model: BoundModel, options: SamplerOptions) -> float:
    """Estimate the CPU time of all chains together, in nanoseconds."""
    sampler = bound_model.samplers[0] if options.sampler == "auto" else options.sampler
    replica_count = 1
    if sampler == "tempered":
        sampler = "gibbs"
        replica_count += options.max_temperatures
    draw_cost = bound_model.estimate_draw_cost(sampler)
    return options.total_step_count * draw_cost * replica_count


def run_chains(
    bound_model: BoundModel,
    options: SamplerOptions,
    rng: np.random.Generator,
    initializer: ChainInitializer,
) -> Chains:
    """Run all chains, each from the result of an independent search for a mode."""
    stride = options.compute_thinning(0.6, bound_model.size * bound_model.k)
    stored_count = math.ceil(options.draws / stride)
    step_count, step_options = options.steps_per_draw, options.by_step
    pointwise_stride = compute_pointwise_thinning(bound_model, options, stride)
    thinning = _Thinning(stride * step_count, pointwise_stride * step_count)
    parameters = np.empty((options.chains, stored_count, bound_model.size, bound_model.k))
    runner = _select_chain_runner(bound_model, options)
    title = f"Sampling K={bound_model.k} by {SAMPLER_NAMES[options.sampler]}"
    rngs = rng.spawn(options.chains)
    is_collapsed = runner is _run_collapsed_chain
    starts, restarts = initializer.get_starts(bound_model, is_collapsed, options.effort, rngs)

    def store_parameters(task: tuple[int, np.random.Generator], result: dict[str, Any]) -> None:
        parameters[task[0]] = result.pop("parameters")

    with progress.track_stage(title, options.total_step_count) as advance:

        def run_chain(task: tuple[int, np.random.Generator]) -> dict[str, Any]:
            chain_index, chain_rng = task
            start = starts[chain_index]
            return runner(bound_model, step_options, thinning, start, chain_rng, advance)

        use_threads = bound_model.is_compiled or should_use_threads(bound_model)
        results = executor.parallel_map(
            run_chain, enumerate(rngs), use_threads, remote=True, on_result=store_parameters
        )
    convergence_fields = restarts._asdict()
    if options.sampler == "tempered":
        ladder_results = [result.pop("ladder") for result in results]
        convergence_fields |= _summarize_ladders(*zip(*ladder_results))
    statistics = {name: np.stack([result[name] for result in results]) for name in results[0]}
    for name in statistics.keys() - {"pointwise"}:
        statistics[name] = statistics[name][:, ::step_count].copy()
    modes = [optimum for start in starts for optimum in start.optima]
    return Chains(parameters, statistics, modes, convergence_fields)


def _select_chain_runner(
    bound_model: BoundModel, options: SamplerOptions
) -> Callable[..., dict[str, Any]]:
    if not (options.is_collapsed and isinstance(bound_model, BoundMixture)):
        return _run_uncollapsed_chain
    if isinstance(bound_model, ConjugateMixture):
        return _run_collapsed_chain
    return _run_partially_collapsed_chain


def _summarize_ladders(
    round_trips: Sequence[int], min_betas: Sequence[float], log_evidences: Sequence[float]
) -> dict[str, Any]:
    """Return the `Convergence` fields for parallel tempering, from one value per chain.

    The log evidence is included only if every ladder reaches β = 0 with enough round trips.
    """
    fields: dict[str, Any] = {"round_trips": list(round_trips), "hottest": max(min_betas)}
    if min(round_trips) >= _MIN_ROUND_TRIPS and max(min_betas) == 0:
        fields["log_evidence"] = float(np.mean(log_evidences))
        fields["evidence_spread"] = float(np.ptp(log_evidences))
    return fields


def compute_pointwise_thinning(
    bound_model: BoundModel, options: SamplerOptions, thinning: int
) -> int:
    """Return the thinning interval of the pointwise log-likelihood.

    It is a divisor or a multiple of the parameters' ``thinning``, so that LOO refits find draws
    that have both.
    """
    min_interval = options.compute_thinning(0.2, len(bound_model.counts))
    return next(
        interval
        for interval in itertools.count(min_interval)
        if thinning % interval == 0 or interval % thinning == 0
    )


@singledispatch
def run_uncollapsed(
    bound_model: BoundModel,
    start: np.ndarray,
    options: SamplerOptions,
    rng: np.random.Generator,
    advance: ProgressCallback,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Run one chain in parameter space, and return its unthinned draws and its statistics."""
    if options.sampler == "blocked":
        assert isinstance(bound_model, BoundMixture)
        return blocked_gibbs.run_chain(
            bound_model, start, options.tune, options.draws, rng, advance
        )
    return nuts.run_chain(
        bound_model, start, options.tune, options.draws, options.target_accept, rng, advance
    )


def _run_uncollapsed_chain(
    bound_model: BoundModel,
    options: SamplerOptions,
    thinning: _Thinning,
    start: ChainStart,
    rng: np.random.Generator,
    advance: ProgressCallback,
) -> dict[str, Any]:
    mode = start.optima[0].parameters
    draws, statistics = run_uncollapsed(bound_model, mode, options, rng, advance)
    # A nearly empty cluster creates a funnel, which needs a smaller step size.
    divergence_rate = np.mean(statistics.get("diverging", 0))
    if divergence_rate > 0.01 and options.target_accept < _RETRY_TARGET_ACCEPT:
        retry_options = replace(options, target_accept=_RETRY_TARGET_ACCEPT)
        draws, statistics = run_uncollapsed(
            bound_model, mode, retry_options, rng, progress.ignore_progress
        )
    if bound_model.family.samples_concentration and "concentration" not in statistics:
        clusters = bound_model.split_parameters(draws)[1]
        statistics["concentration"] = bound_model.concentration_grid.draw_concentrations(
            bound_model.family, clusters, rng
        )
    statistics |= bound_model.mixing.draw_hyperparameters(
        bound_model.split_parameters(draws)[0], rng
    )
    return statistics | {"parameters": draws[:: thinning.parameters]}


def _run_partially_collapsed_chain(
    bound_model: BoundMixture,
    options: SamplerOptions,
    thinning: _Thinning,
    start: ChainStart,
    rng: np.random.Generator,
    advance: ProgressCallback,
) -> dict[str, Any]:
    chain = start_partially_collapsed_chain(bound_model, start.optima[0].parameters, rng)
    stride, pointwise_thinning = thinning
    parameters = np.empty((math.ceil(options.draws / stride), bound_model.size, bound_model.k))
    history: dict[str, list[Any]] = defaultdict(list)
    for draw in range(-options.tune, options.draws):
        executor.check_cancelled()
        log_joint = chain.run_iteration()
        advance(1)
        if draw < 0:
            continue
        history["lp"].append(round(log_joint, 4))
        for name, value in chain.hyperparameters.items():
            history[name].append(value)
        if draw % pointwise_thinning == 0:
            history["pointwise"].append(chain.log_predictive.copy())
        if draw % stride == 0:
            parameters[draw // stride] = chain.draw_parameters()
    statistics = {name: np.array(values) for name, values in history.items()}
    return statistics | {"parameters": parameters}


def _run_collapsed_chain(
    bound_model: ConjugateMixture,
    options: SamplerOptions,
    thinning: _Thinning,
    start: ChainStart,
    rng: np.random.Generator,
    advance: ProgressCallback,
) -> dict[str, Any]:
    family = bound_model.family
    chain, jumps = start_collapsed_chain(bound_model, start, rng)
    ladder = None
    if options.sampler == "tempered":
        ladder = TemperatureLadder(family, chain, options.max_temperatures, rng)
    draw_cost = bound_model.estimate_draw_cost("gibbs")

    def iter_batches(
        family: ConjugateFamily, iteration_count: int, partial_scan: gibbs.PartialScan | None
    ) -> Iterator[gibbs.Batch]:
        for batch in gibbs.iter_batches(
            family,
            chain,
            iteration_count,
            rng,
            jumps=jumps,
            max_batch_size=_SWAP_INTERVAL if ladder else iteration_count,
            partial_scan=partial_scan,
            concentration_interval=_CONCENTRATION_INTERVAL,
        ):
            if ladder:
                scan_cost = draw_cost * len(ladder.inverse_temperatures)
                scans_per_draw = int(np.clip(_LADDER_COST // scan_cost, 1, 16))
                ladder.run_scans(scans_per_draw * len(batch.labels))
                ladder.propose_chain_swap(batch.family, chain)
            advance(len(batch.labels))
            yield batch

    stride, pointwise_thinning = thinning

    # Tune in windows of doubling length, and adapt after each window.
    partial_scan = None
    moved_mask = np.zeros(len(chain.labels), bool)
    previous_labels = chain.labels.copy()
    has_split_or_merged = False
    window_ends = np.unique(np.ceil(options.tune / 2 ** np.arange(_ADAPTATION_COUNT)).astype(int))
    for window_end, window_length in zip(window_ends, np.diff(window_ends, prepend=0).tolist()):
        for batch in iter_batches(family, window_length, partial_scan):
            moved_mask |= (batch.labels != previous_labels).any(0)
            previous_labels = batch.labels[-1]
            family = batch.family
            has_split_or_merged |= bool(batch.split_merge_changed.any())
        if ladder:
            ladder.adapt_temperatures()
        if draw_cost > _PARTIAL_SCAN_COST:
            # The pointwise likelihood is stored only at the iterations that scan all rows.
            partial_scan = gibbs.PartialScan(pointwise_thinning, np.flatnonzero(moved_mask))
        else:
            reduce_splits = window_end >= _SPLIT_TRIAL_ITERATIONS and not has_split_or_merged
            split_period = _REDUCED_SPLIT_PERIOD if reduce_splits else 1
            partial_scan = gibbs.PartialScan(split_period=split_period)

    parameters = np.empty((math.ceil(options.draws / stride), bound_model.size, bound_model.k))
    concentrations, log_joints, normalizers = [], [], []
    draw_count = 0
    for batch in iter_batches(family, options.draws, partial_scan):
        thinned_labels = batch.labels[-draw_count % stride :: stride]
        offset = math.ceil(draw_count / stride)
        concentration = batch.family.pooled.concentration if batch.family.pooled else 0
        concentrations += [concentration] * len(batch.labels)
        draw_parameters(
            replace(bound_model, family=batch.family),
            chain.patterns,
            thinned_labels,
            parameters[offset : offset + len(thinned_labels)],
            rng,
        )
        first_pointwise = -draw_count % pointwise_thinning
        normalizers.append(batch.normalizers[first_pointwise::pointwise_thinning].copy())
        log_joints.append(batch.log_joint)
        draw_count += len(batch.log_joint)

    row_count = bound_model.n_observations
    total_concentration = bound_model.mixing.get_concentrations(bound_model.k).sum()
    # The terms that `compute_log_joint` omits.
    constant = (
        bound_model.constant
        + gammaln(total_concentration)
        - gammaln(total_concentration + row_count)
    )
    result: dict[str, Any] = {}
    if family.samples_concentration:
        result["concentration"] = np.array(concentrations)
    if ladder:
        min_beta = float(ladder.inverse_temperatures[-1])
        result["ladder"] = ladder.round_trips, min_beta, ladder.estimate_log_evidence() + constant
    pointwise = compute_log_predictive(bound_model, np.concatenate(normalizers), row_count - 1)
    return result | {
        "parameters": parameters,
        "lp": np.concatenate(log_joints) + constant,
        "pointwise": pointwise,
    }
