"""Chain initialization: each chain starts at the best mode of an independent search.

Chains never share modes, because their agreement would then be no evidence about the search. A
chain whose mode is worse than the best one repeats its search independently. If its mode remains
far worse, the chain is restarted from the best chain's mode, and the result is flagged.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from urnmix.inference import genetic_search
from urnmix.inference.bound_mixture import ConjugateMixture, draw_labels
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.collapsed.chain_state import anneal_chain, start_model_chain
from urnmix.inference.collapsed.gibbs import ModeJumps
from urnmix.inference.collapsed.partition_crossover import PartitionCrossover
from urnmix.inference.collapsed.transition_kernels import Chain
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.em.high_dimensional import (
    build_partition_search,
    choose_max_rounds,
    choose_population_size,
)
from urnmix.inference.em.initialization import get_search_sample_size
from urnmix.inference.em.multistart import search_optimum
from urnmix.inference.em.optima import SearchResult, is_improvement
from urnmix.inference.em.options import EFFORTS, Effort, EMOptions, is_costly, should_use_threads
from urnmix.inference.em.prior_assignment import list_nonexchangeable_pairs
from urnmix.inference.parallel import executor, progress
from urnmix.inference.unique_rows import expand_counts

# EM restarts over all chains. They also find the modes that the chains are expected to visit.
_TOTAL_EM_RESTARTS = 16
_MAX_SWAP_PAIRS = 10  # pairs of non-exchangeable clusters for which Gibbs proposes a label swap
# A search has failed if it is this many nats, plus four standard deviations, below the best.
_FAILURE_MARGIN = 20.0
_TRIAL_SWEEPS = 12
_EFFORTS = {
    "low": EFFORTS["low"]._replace(population_size_range=(1, 4), max_rounds=2),
    "normal": EFFORTS["normal"]._replace(population_size_range=(2, 16), max_rounds=12),
    "high": EFFORTS["high"]._replace(population_size_range=(8, 32), max_rounds=40),
}


class ChainStart(NamedTuple):
    """The accumulated result of one chain's searches."""

    log_density: float  # the log density of the best mode
    standard_deviation: float  # approximate, of a chain's log joint around that mode
    optima: Sequence[Optimum] = ()  # from EM: the best optimum, then the alternative modes
    best_partitions: Sequence[genetic_search.Individual] = ()  # from partition searches, best first
    alternative_modes: dict[float, np.ndarray] | None = (
        None  # `PartitionCrossover.alternative_modes`
    )

    def is_far_below(self, best: ChainStart) -> bool:
        """Return whether this mode is so much worse than ``best`` that the search has failed."""
        return self.log_density < best.log_density - _FAILURE_MARGIN - 4 * best.standard_deviation


class RestartSummary(NamedTuple):
    """The `Convergence` fields that describe chains restarted from the best chain's mode."""

    restarted: int  # the number of such chains
    shortfall: float  # the nats by which the worst of them was below the best mode


@dataclass
class ChainInitializer:
    """Finds the starts of one model's chains, and keeps them for any later run.

    Attributes
    ----------
    known_optimum : Optimum, optional
        The result of a more thorough search. A chain whose EM search ends below it starts there.
    """

    known_optimum: Optimum | None = None
    _starts: dict[bool, tuple[list[ChainStart], RestartSummary]] = field(default_factory=dict)

    def get_starts(
        self,
        bound_model: BoundModel,
        is_collapsed: bool,
        effort: str,
        rngs: list[np.random.Generator],
    ) -> tuple[list[ChainStart], RestartSummary]:
        """Return the result of `find_starts`, which is computed once for each kind of search."""
        use_partitions = is_collapsed and should_search_partitions(bound_model)
        if use_partitions not in self._starts:
            self._starts[use_partitions] = find_starts(
                bound_model, is_collapsed, effort, rngs, self.known_optimum
            )
        return self._starts[use_partitions]


@singledispatch
def search_chain_start(
    bound_model: BoundModel, rng: np.random.Generator, chains: int = 4
) -> SearchResult:
    """Run the EM search that initializes one of ``chains`` chains."""
    low_effort = EFFORTS["low"]
    restarts = max(low_effort.restarts, _TOTAL_EM_RESTARTS // chains)
    effort = low_effort._replace(
        restarts=restarts, split_merge_trials=2, population_size_range=(2, 6)
    )
    return search_optimum(bound_model, EMOptions(effort=effort, tolerance=1e-7), rng)


def find_starts(
    bound_model: BoundModel,
    is_collapsed: bool,
    effort: str,
    rngs: list[np.random.Generator],
    known_optimum: Optimum | None = None,
) -> tuple[list[ChainStart], RestartSummary]:
    """Return one chain's start for each of ``rngs``, and a summary of the failed searches."""
    use_partitions = is_collapsed and should_search_partitions(bound_model)
    round_count = 2
    if use_partitions and isinstance(bound_model, ConjugateMixture):
        round_count = choose_max_rounds(
            build_partition_search(bound_model, rngs[0]), _EFFORTS[effort]
        )
    elif is_costly(bound_model):
        round_count = 1

    def run_search(previous: ChainStart | None, rng: np.random.Generator) -> ChainStart:
        with progress.suppress_progress():
            if use_partitions and isinstance(bound_model, ConjugateMixture):
                return _search_partitions(bound_model, _EFFORTS[effort], previous, rng)
            if effort == "high":
                result = search_optimum(bound_model, EMOptions(), rng)
            else:
                result = search_chain_start(bound_model, rng, len(rngs))
        optima = [result.best, *result.near_optimal_runs[1:]]
        if known_optimum is not None and is_improvement(known_optimum, result.best):
            optima.insert(0, known_optimum)
        start = ChainStart(optima[0].objective, math.sqrt(bound_model.n_free / 2), optima)
        return previous if previous and previous.log_density > start.log_density else start

    starts: dict[int, ChainStart] = {}
    pending_chains = list(range(len(rngs)))
    for round_index in range(round_count):
        tasks = [(starts.get(chain), rngs[chain].spawn(1)[0]) for chain in pending_chains]
        title = f"Searching for the chains' starts, K={bound_model.k}"
        starts |= zip(
            pending_chains,
            executor.map_with_progress(title, run_search, tasks, should_use_threads(bound_model)),
        )
        best = max(starts.values(), key=lambda start: start.log_density)
        if not use_partitions:
            pending_chains = [chain for chain, start in starts.items() if start.is_far_below(best)]
        # If searches are cheap, every chain runs two, which find more of the alternative modes.
        elif round_index > 0 or round_count < 4:
            pending_chains = [
                chain
                for chain, start in starts.items()
                if start.log_density < best.log_density - 0.1
            ]
        if not pending_chains:
            break
    shortfalls = [
        best.log_density - start.log_density
        for start in starts.values()
        if start.is_far_below(best)
    ]
    final_starts = [best if start.is_far_below(best) else start for start in starts.values()]
    return final_starts, RestartSummary(len(shortfalls), max(shortfalls, default=0.0))


def should_search_partitions(bound_model: BoundModel) -> bool:
    """Return whether collapsed chains are initialized by a partition search instead of EM."""
    is_eligible = (
        bound_model.k > 1
        and bound_model.is_high_dimensional
        and not bound_model.exchangeability_classes.any()
    )
    return bool(
        is_eligible and bound_model.n_observations <= 1.1 * get_search_sample_size(bound_model.k)
    )


def _search_partitions(
    bound_model: ConjugateMixture,
    effort: Effort,
    previous: ChainStart | None,
    rng: np.random.Generator,
) -> ChainStart:
    search = build_partition_search(bound_model, rng)
    previous_modes = dict(previous.alternative_modes or {}) if previous else {}
    previous_partitions = previous.best_partitions if previous else ()
    crossover = PartitionCrossover(search, search, alternative_modes=previous_modes)
    partition = genetic_search.run_genetic_search(
        crossover, choose_population_size(search, effort.population_size_range)
    )
    partitions = genetic_search.combine_search_results(crossover, [*previous_partitions, partition])
    chain = start_model_chain(bound_model, search.patterns, partitions[0].value)
    log_joint_offsets = np.cumsum([anneal_chain(chain, [1.0], rng) for _ in range(_TRIAL_SWEEPS)])
    # The mean distance of a chain's log joint below the mode approximates its variance.
    standard_deviation = math.sqrt(abs(log_joint_offsets[-4:].mean()))
    return ChainStart(
        partitions[0].fitness, standard_deviation, (), partitions, crossover.alternative_modes
    )


def start_collapsed_chain(
    bound_model: ConjugateMixture, start: ChainStart, rng: np.random.Generator
) -> tuple[Chain, ModeJumps]:
    """Return a collapsed chain at ``start``, and the jumps to its alternative modes."""
    if start.alternative_modes is None:
        pairs = rng.permutation(list_nonexchangeable_pairs(bound_model.exchangeability_classes))[
            :_MAX_SWAP_PAIRS
        ]
        jumps = ModeJumps.from_cluster_pairs(pairs.tolist(), bound_model.n_observations)
        return start_chain_from_parameters(bound_model, start.optima[0].parameters, rng), jumps
    search = build_partition_search(bound_model, rng)
    modes = PartitionCrossover(
        search, search, alternative_modes=start.alternative_modes
    ).find_modes()
    return start_model_chain(bound_model, search.patterns, modes[0]), ModeJumps.from_modes(modes)


def start_chain_from_parameters(
    bound_model: ConjugateMixture, parameters: np.ndarray, rng: np.random.Generator
) -> Chain:
    """Start a collapsed chain at labels that are drawn conditional on ``parameters``."""
    row_indices = expand_counts(bound_model.counts)
    responsibilities = bound_model.e_step(parameters, rows=True).responsibilities
    labels = draw_labels(responsibilities, row_indices, rng)
    return start_model_chain(bound_model, row_indices, labels)
