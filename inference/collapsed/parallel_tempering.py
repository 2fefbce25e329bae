"""Non-reversible parallel tempering (Syed and others, 2022) of the collapsed posterior.

The replica at temperature index r samples labels from p(rows, labels) raised to β_r. The inverse
temperatures decrease from β = 1 to β = 0, where the labels are uniform. Swaps are proposed between
adjacent temperatures, alternating between the even and the odd pairs, so that a replica tends to
keep its direction. A replica that travels from β = 0 to β = 1 supplies an independent state.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from urnmix.inference.collapsed import chain_state
from urnmix.inference.collapsed.polya_urn import Urn
from urnmix.inference.collapsed.transition_kernels import Chain, run_sweep, set_chain_labels
from urnmix.inference.parallel import executor
from urnmix.kernels.jit_cache import inlined, kernel, subroutine
from urnmix.models.families.conjugate import ConjugateFamily

MAX_TEMPERATURES = 80
_INITIAL_TEMPERATURE_COUNT = 12
# Temperatures per unit of the communication barrier (the sum of the rejection rates). At 2, half
# of all swaps are accepted, which minimizes the cost of a round trip.
_TEMPERATURES_PER_BARRIER = 2
_SCANS_PER_CHECKPOINT = 8
# The fields of `Urn` that differ between replicas.
_URN_STATE_FIELDS = ("counts", "totals", "sizes", "baseline", "stale", "total_histogram")
# A replica's direction. It is undefined until the replica first visits the hottest temperature.
_NO_DIRECTION, _COOLING, _HEATING = 0, 1, 2


class Replicas(NamedTuple):
    """The states of all replicas. The first axis of each array has one entry per replica."""

    urn_states: tuple[np.ndarray, ...]  # one array for each of `_URN_STATE_FIELDS`
    labels: np.ndarray
    log_joints: np.ndarray
    directions: np.ndarray
    replica_indices: np.ndarray  # the replica at each temperature


class TemperatureLadder:
    """Tempered replicas of one chain, all with the prior concentration of ``family``.

    A ladder that needs more than ``max_temperatures`` keeps the coldest ones, and then does not
    reach β = 0.
    """

    def __init__(
        self, family: ConjugateFamily, chain: Chain, max_temperatures: int, rng: np.random.Generator
    ) -> None:
        self.family = family
        self.max_temperatures = max_temperatures
        self.rng = rng
        self.scan_count = 0
        self._chain = chain_state.start_chain(family, chain.prior, chain.patterns, chain.labels)
        tokens_per_row = max(family.design.data.sum() / family.design.shape[0], 4)
        temperature_count = min(_INITIAL_TEMPERATURE_COUNT, max_temperatures)
        betas = np.append(np.geomspace(1, 1 / tokens_per_row, temperature_count - 1), 0)
        self._reset_replicas(betas, [chain.labels] * len(betas))

    def _reset_replicas(self, betas: np.ndarray, replica_labels: list[np.ndarray]) -> None:
        chains = [
            chain_state.start_chain(self.family, self._chain.prior, self._chain.patterns, labels)
            for labels in replica_labels
        ]
        self.inverse_temperatures = betas
        self.round_trips = 0
        # Arrays of shape (scans, temperatures), recorded since the temperatures last changed.
        self._log_joint_history: list[np.ndarray] = []
        self._replicas = Replicas(
            tuple(
                np.stack([getattr(chain.urn, name) for chain in chains])
                for name in _URN_STATE_FIELDS
            ),
            np.stack([chain.labels for chain in chains]),
            np.array([chain_state.compute_log_joint(self.family, chain) for chain in chains]),
            np.full(len(chains), _NO_DIRECTION),
            np.arange(len(chains)),
        )

    def run_scans(self, scan_count: int) -> None:
        """Run ``scan_count`` scans, each of which sweeps every replica and proposes swaps."""
        for first_scan in range(0, scan_count, _SCANS_PER_CHECKPOINT):
            executor.check_cancelled()
            batch_size = min(_SCANS_PER_CHECKPOINT, scan_count - first_scan)
            log_joints = np.empty((batch_size, len(self.inverse_temperatures)))
            self.round_trips += _run_scans(
                self._chain,
                self._replicas,
                self.inverse_temperatures,
                self.scan_count,
                log_joints,
                self.rng,
            )
            self.scan_count += batch_size
            self._log_joint_history.append(log_joints)

    def adapt_temperatures(self) -> None:
        """Respace the temperatures to equalize swap rejection rates, and clear the history."""
        log_joints = np.concatenate(self._log_joint_history)
        betas = self.inverse_temperatures
        log_odds = compute_swap_log_odds.py_func(
            -np.diff(betas), np.diff(log_joints[len(log_joints) // 2 :], axis=1)
        )
        rejection_rates = 1 - np.exp(np.minimum(log_odds, 0)).mean(0) + 1e-3
        if betas[-1] > 0:  # the barrier down to β = 0 is unknown: extrapolate from the last pair
            remaining_barrier = rejection_rates[-1] * betas[-1] / (betas[-2] - betas[-1])
            betas = np.append(betas, 0)
            rejection_rates = np.append(rejection_rates, max(remaining_barrier, 0.5))
        barrier = np.append(0, np.cumsum(rejection_rates))
        temperature_count = max(math.ceil(_TEMPERATURES_PER_BARRIER * barrier[-1]) + 1, 4)
        target_barrier = np.linspace(0, barrier[-1], temperature_count)[: self.max_temperatures]
        fractional_indices = np.interp(target_barrier, barrier, np.arange(len(barrier)))
        nearest_indices = np.minimum(
            fractional_indices.round().astype(int), len(self.inverse_temperatures) - 1
        )
        labels = self._replicas.labels[self._replicas.replica_indices[nearest_indices]]
        new_betas = np.interp(fractional_indices, np.arange(len(barrier)), betas)
        self._reset_replicas(new_betas, list(labels))

    def propose_chain_swap(self, family: ConjugateFamily, chain: Chain) -> None:
        """Propose a swap between ``chain``, with the prior of ``family``, and the β = 1 replica."""
        replicas = self._replicas
        cold_index = int(replicas.replica_indices[0])
        chain_labels = chain.labels.copy()
        replica_labels = replicas.labels[cold_index].copy()
        old_total = replicas.log_joints[cold_index] + chain_state.compute_log_joint(family, chain)
        urn_state = {
            name: states[cold_index] for name, states in zip(_URN_STATE_FIELDS, replicas.urn_states)
        }
        replica = self._chain._replace(
            urn=self._chain.urn._replace(**urn_state), labels=replicas.labels[cold_index]
        )
        set_chain_labels(replica, chain_labels)
        set_chain_labels(chain, replica_labels)
        replica_log_joint = chain_state.compute_log_joint(self.family, replica)
        new_total = replica_log_joint + chain_state.compute_log_joint(family, chain)
        if should_accept(new_total - old_total, self.rng):
            replicas.log_joints[cold_index] = replica_log_joint
        else:
            set_chain_labels(replica, replica_labels)
            set_chain_labels(chain, chain_labels)

    def estimate_log_evidence(self) -> float:
        """Estimate log Σ exp(L) over all labelings, where L is `chain_state.compute_log_joint`.

        Uses bridge sampling between adjacent temperatures:
        Z_r / Z_r+1 = E_r+1[exp(δL / 2)] / E_r[exp(−δL / 2)], with δ = β_r − β_r+1.
        """
        log_joints = np.concatenate(self._log_joint_history)
        half_steps = -np.diff(self.inverse_temperatures) / 2
        log_numerators = logsumexp(half_steps * log_joints[:, 1:], 0)
        log_denominators = logsumexp(-half_steps * log_joints[:, :-1], 0)
        k = len(self._chain.prior.log_new_cluster_factors)
        log_labeling_count = len(self._chain.labels) * math.log(k)
        return float(log_labeling_count + (log_numerators - log_denominators).sum())


def should_accept(log_odds: float, rng: np.random.Generator) -> bool:
    """Return True with probability min(1, exp(``log_odds``)): the Metropolis acceptance test."""
    return bool(log_odds > -rng.exponential())


@inlined
def compute_swap_log_odds(beta_difference: float, log_joint_difference: float) -> float:
    """Return the log acceptance ratio of a swap between two temperatures.

    ``beta_difference`` is colder minus hotter; ``log_joint_difference`` is hotter minus colder.
    """
    return beta_difference * log_joint_difference


@subroutine
def _get_replica_chain(chain: Chain, replicas: Replicas, index: int) -> Chain:
    """Return a chain whose mutable state is a view of replica ``index``."""
    template, states = chain.urn, replicas.urn_states
    urn = Urn(
        template.indptr,
        template.indices,
        template.values,
        template.tokens,
        template.bounds,
        template.block,
        template.prior,
        template.block_prior,
        template.implicit,
        template.has_homogeneous_items,
        states[0][index],
        states[1][index],
        states[2][index],
        states[3][index],
        states[4][index],
        states[5][index],
    )
    return Chain(urn, chain.prior, chain.patterns, replicas.labels[index], chain.scores)


@kernel
def _run_scans(
    chain: Chain,
    replicas: Replicas,
    betas: np.ndarray,
    first_scan: int,
    out: np.ndarray,
    rng: np.random.Generator,
) -> int:
    """Fill ``out`` (scans, temperatures) with log joints; return the completed round trips."""
    row_count, round_trips = len(chain.labels), 0
    order, uniforms, unused_normalizers = (
        np.arange(row_count),
        np.empty(row_count),
        np.empty(len(chain.urn.indptr)),
    )
    log_joints, replica_at, directions = (
        replicas.log_joints,
        replicas.replica_indices,
        replicas.directions,
    )
    for scan in range(len(out)):
        for index in range(len(betas)):
            for row in range(row_count):
                uniforms[row] = rng.random()
            replica = _get_replica_chain(chain, replicas, replica_at[index])
            log_joints[replica_at[index]] += run_sweep(
                replica, order, betas[index], uniforms, unused_normalizers
            )
            out[scan, index] = log_joints[replica_at[index]]
        for index in range((first_scan + scan) % 2, len(betas) - 1, 2):
            difference = log_joints[replica_at[index + 1]] - log_joints[replica_at[index]]
            if math.log(rng.random()) < compute_swap_log_odds(
                betas[index] - betas[index + 1], difference
            ):
                replica_at[index], replica_at[index + 1] = replica_at[index + 1], replica_at[index]
        if directions[replica_at[0]] == _COOLING:
            directions[replica_at[0]] = _HEATING
        round_trips += directions[replica_at[-1]] == _HEATING
        directions[replica_at[-1]] = _COOLING
    return round_trips
