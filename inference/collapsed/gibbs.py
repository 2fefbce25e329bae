"""The collapsed Gibbs sampler: sweeps, group label swaps and split-merge moves in one loop."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse

from urnmix.inference.bound_mixture import estimate_sweep_cost
from urnmix.inference.collapsed.chain_state import compute_level_counts, compute_log_joint
from urnmix.inference.collapsed.marginal_likelihood import resample_family_concentration
from urnmix.inference.collapsed.polya_urn import Urn, build_empty_urn, set_prior
from urnmix.inference.collapsed.transition_kernels import (
    Chain,
    compute_label_log_weights,
    count_occupied_clusters,
    propose_group_swap,
    propose_label_swap,
    propose_split_merge,
    run_sweep,
)
from urnmix.inference.parallel import executor
from urnmix.kernels.jit_cache import kernel, subroutine
from urnmix.kernels.simd import apply_softmax
from urnmix.models.families.conjugate import ConjugateFamily

_MAX_GROUP_SIZE = 24
_MIN_JUMP_PROPOSALS = 4  # per iteration; raised to the number that moves half of the rows
_ITERATION_COST = 150_000  # cheap sweeps are repeated up to this cost per iteration
_BATCH_COST = 60_000_000  # SIMD operations between two checks for Ctrl-C
_MAX_BATCH_LABELS = 6_000_000  # labels that a batch of partial-scan iterations may store


class Schedule(NamedTuple):
    """The number of moves of each type in one iteration."""

    sweeps: int = 1
    swaps: int = 0  # group label swaps
    splits: int = 1  # split-merge proposals
    # The probability of each ``move_type`` of `propose_split_merge`.
    move_type_probabilities: tuple[float, float, float] = (1 / 3, 1 / 3, 1 / 3)


class PartialScan(NamedTuple):
    """A scan that is complete every ``period`` iterations and otherwise sweeps ``active_rows``.

    Most long documents never change cluster. Any fixed subset of rows leaves the posterior
    invariant.
    """

    period: int = 1
    active_rows: np.ndarray = np.zeros(0, np.int64)
    # Iterations between split-merge moves, which cost as much as all other moves together.
    split_period: int = 1


class ModeJumps(NamedTuple):
    """Label swaps that map one known mode to another, concatenated in CSR style."""

    starts: np.ndarray  # (jumps + 1,): the offset of each jump in ``entries``
    entries: np.ndarray  # (3, entries): the row, and its label in each of the two modes

    @classmethod
    def from_modes(cls, modes: Sequence[np.ndarray] = ()) -> ModeJumps:
        """Return the jumps between all pairs of ``modes``, whose labels must be aligned.

        A pair of modes gives one jump for all rows that differ, and one for each pair of labels.
        """
        unique_jumps = {}
        for first_mode, second_mode in combinations(modes, 2):
            rows = np.flatnonzero(first_mode != second_mode)
            label_pairs = np.sort([first_mode[rows], second_mode[rows]], axis=0)
            full_jump = np.array([rows, *label_pairs], np.int64)
            pair_codes = full_jump[1] * len(first_mode) + full_jump[2]
            partial_jumps = [full_jump[:, pair_codes == code] for code in np.unique(pair_codes)]
            for jump in [full_jump, *partial_jumps]:
                if jump.shape[1] > 1:  # sweeps already move single rows
                    unique_jumps[jump.tobytes()] = jump
        return cls._from_arrays(list(unique_jumps.values()))

    @classmethod
    def from_cluster_pairs(cls, pairs: Sequence[Sequence[int]], row_count: int) -> ModeJumps:
        """Return one jump for each of the cluster ``pairs``, which swaps all of their rows."""
        all_rows = np.arange(row_count)
        return cls._from_arrays([np.array(np.broadcast_arrays(all_rows, *pair)) for pair in pairs])

    @classmethod
    def _from_arrays(cls, jumps: list[np.ndarray]) -> ModeJumps:
        starts = np.cumsum([0, *(jump.shape[1] for jump in jumps)])
        entries = np.concatenate([np.zeros((3, 0), np.int64), *jumps], axis=1)
        return cls(starts, np.ascontiguousarray(entries))


class Trace(NamedTuple):
    """The output of consecutive iterations of one chain."""

    labels: np.ndarray  # (iterations, observations)
    log_joint: np.ndarray  # (iterations,): as from `chain_state.compute_log_joint`
    occupied_counts: np.ndarray  # (iterations,): the number of non-empty clusters
    normalizers: np.ndarray  # (iterations, patterns): from `run_sweep`
    split_merge_changed: np.ndarray  # (iterations,): whether such a move changed the state


class Batch(NamedTuple):
    """The fields of a `Trace`, and the family with the concentration used throughout it."""

    labels: np.ndarray
    log_joint: np.ndarray
    occupied_counts: np.ndarray
    normalizers: np.ndarray
    split_merge_changed: np.ndarray
    family: ConjugateFamily


def find_rare_word_groups(family: ConjugateFamily, patterns: np.ndarray) -> sparse.csc_array:
    """Return one column per rare word or level, nonzero at the observations that contain it."""
    design = family.design
    pattern_counts = np.bincount(patterns, minlength=design.shape[0])
    entry_weights = np.repeat(pattern_counts, np.diff(design.indptr))
    document_frequencies = np.bincount(design.indices, entry_weights, design.shape[1])
    is_rare = (document_frequencies > 1) & (document_frequencies <= _MAX_GROUP_SIZE)
    return design[:, np.flatnonzero(is_rare)][patterns].tocsc()


def build_default_schedule(groups: sparse.csc_array, sweep_cost: int) -> Schedule:
    """Return a schedule whose group swaps visit a quarter of the rows; cheap sweeps repeat."""
    row_count, group_count = groups.shape
    swaps = min(group_count, math.ceil(row_count * group_count / max(4 * groups.nnz, 1)))
    sweeps = int(np.clip(_ITERATION_COST // max(sweep_cost, 1), 1, 20))
    return Schedule(sweeps, swaps, 1 + sweeps // 3)


def iter_batches(
    family: ConjugateFamily,
    chain: Chain,
    iterations: int,
    rng: np.random.Generator,
    schedule: Schedule | None = None,
    held_out: np.ndarray | None = None,
    jumps: ModeJumps | None = None,
    max_batch_size: int = 2**62,
    partial_scan: PartialScan | None = None,
    concentration_interval: int = 8,
) -> Iterator[Batch]:
    """Advance ``chain`` in place, yielding batches of at most ``max_batch_size`` iterations.

    The patterns ``held_out`` get the log normalizers that they would have as new rows. If the
    prior's concentration is sampled, it is drawn once in ``concentration_interval`` complete scans,
    and a later call must continue from the last batch's family.
    """
    held_out = np.zeros(0, np.int64) if held_out is None else held_out.astype(np.int64)
    jumps = jumps or ModeJumps.from_modes()
    partial_scan = partial_scan or PartialScan()
    groups = find_rare_word_groups(family, chain.patterns)
    k = len(chain.prior.log_new_cluster_factors)
    sweep_cost = estimate_sweep_cost(family, chain.patterns, k)
    schedule = schedule or build_default_schedule(groups, sweep_cost)
    if k == 1:
        schedule = Schedule(splits=0)
    elif chain.prior.exchangeable.sum() < 2:
        schedule = schedule._replace(splits=0)
    prior_column = min(int(chain.prior.exchangeable.argmax()), family.prior.shape[1] - 1)

    scratch_urn = build_empty_urn(_select_prior_column(family, prior_column), 3, len(chain.labels))
    group_starts = groups.indptr.astype(np.int64)
    group_rows = groups.indices.astype(np.int64)
    concentration_interval *= partial_scan.period
    iteration_cost = max(sweep_cost * schedule.sweeps, family.design.shape[0] * 10)
    batch_size = max(_BATCH_COST // iteration_cost, 1)
    batch_size = min(
        batch_size * partial_scan.period,
        max(batch_size, _MAX_BATCH_LABELS // len(chain.labels)),
        max_batch_size,
    )
    if family.samples_concentration:
        batch_size = min(batch_size, concentration_interval)
    for first_iteration in range(0, iterations, batch_size):
        executor.check_cancelled()
        iteration_count = min(batch_size, iterations - first_iteration)
        if family.samples_concentration and first_iteration % concentration_interval < batch_size:
            family = resample_family_concentration(family, compute_level_counts(family, chain), rng)
            set_prior(chain.urn, family)
            set_prior(scratch_urn, _select_prior_column(family, prior_column))
        trace = Trace(
            np.empty((iteration_count, len(chain.labels)), np.int32),
            np.empty(iteration_count),
            np.empty(iteration_count, np.int64),
            np.zeros((iteration_count, family.design.shape[0])),
            np.zeros(iteration_count, bool),
        )
        _run_iterations(
            chain,
            scratch_urn,
            group_starts,
            group_rows,
            jumps,
            held_out,
            schedule,
            partial_scan,
            first_iteration,
            float(compute_log_joint(family, chain)),
            trace,
            rng,
        )
        # Rounding errors would break the ties between equal states and bias rank statistics.
        trace.log_joint.round(4, out=trace.log_joint)
        yield Batch(*trace, family)


def _select_prior_column(family: ConjugateFamily, column: int) -> ConjugateFamily:
    """Return ``family`` with the prior of cluster ``column`` applied to every cluster."""
    if family.prior.shape[1] == 1:
        return family
    return family.with_prior(family.prior[:, column])


@subroutine
def _draw_uniforms(out: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    for index in range(len(out)):
        out[index] = rng.random()
    return out


@kernel
def _run_iterations(
    chain: Chain,
    scratch_urn: Urn,
    group_starts: np.ndarray,
    group_rows: np.ndarray,
    jumps: ModeJumps,
    held_out: np.ndarray,
    schedule: Schedule,
    partial_scan: PartialScan,
    first_iteration: int,
    current_log_joint: float,
    trace: Trace,
    rng: np.random.Generator,
) -> None:
    """Run as many iterations as ``trace`` has rows, and record each of them in it."""
    row_count = len(chain.labels)
    all_rows, order = np.arange(row_count), np.arange(row_count)
    uniforms, swap_uniforms = np.empty(row_count + 2), np.empty(3)
    seed_rows, workspace = np.zeros(4, np.int64), np.zeros((4, row_count), np.int64)
    jump_count = len(jumps.starts) - 1
    for iteration in range(len(trace.log_joint)):
        is_full_scan = (first_iteration + iteration) % partial_scan.period == 0
        for _ in range(schedule.swaps if is_full_scan and len(group_rows) else 0):
            group = int(rng.random() * (len(group_starts) - 1))
            members = group_rows[group_starts[group] : group_starts[group + 1]]
            current_log_joint += propose_group_swap(
                chain, members, _draw_uniforms(swap_uniforms, rng), workspace
            )
        for _ in range(
            min(
                jump_count,
                max(_MIN_JUMP_PROPOSALS, row_count * jump_count // (2 * jumps.starts[-1] + 1)),
            )
        ):
            jump = int(rng.random() * (len(jumps.starts) - 1))
            begin, end, table = jumps.starts[jump], jumps.starts[jump + 1], jumps.entries
            # A jump that moves all rows costs three sweeps, so propose it less often.
            if end - begin == row_count and rng.random() > 0.2:
                continue
            current_log_joint += propose_label_swap(
                chain, table[0, begin:end], table[1, begin:end], table[2, begin:end], rng.random()
            )
        should_split = (
            is_full_scan and (first_iteration + iteration) % partial_scan.split_period == 0
        )
        for _ in range(schedule.splits if should_split else 0):
            for last in range(row_count - 1, 0, -1):  # Fisher-Yates shuffle
                other = int(rng.random() * (last + 1))
                order[last], order[other] = order[other], order[last]
            for index in range(4):
                seed_rows[index] = int(rng.random() * row_count)
            uniform = rng.random()
            move_type = int(uniform >= schedule.move_type_probabilities[0]) + int(
                uniform >= 1 - schedule.move_type_probabilities[2]
            )
            _draw_uniforms(uniforms, rng)
            gain = propose_split_merge(
                chain, scratch_urn, order, seed_rows, move_type, uniforms, workspace
            )
            current_log_joint += gain
            trace.split_merge_changed[iteration] |= gain != 0
        for _ in range(schedule.sweeps):
            _draw_uniforms(uniforms, rng)
            current_log_joint += run_sweep(
                chain,
                all_rows if is_full_scan else partial_scan.active_rows,
                1.0,
                uniforms,
                trace.normalizers[iteration],
            )
        for row in range(row_count):
            trace.labels[iteration, row] = chain.labels[row]
        trace.log_joint[iteration], trace.occupied_counts[iteration] = (
            current_log_joint,
            count_occupied_clusters(chain),
        )
        for pattern in held_out:
            compute_label_log_weights(chain, pattern, -1, trace.occupied_counts[iteration])
            trace.normalizers[iteration, pattern] = apply_softmax(chain.scores, 1)
