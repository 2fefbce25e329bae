"""Blocked Gibbs sampling: all labels given the parameters, then all parameters given the labels.

The observations of one unique row get their labels from one multinomial draw, so the cost of a
sweep does not grow with their number.
"""

import math

import numpy as np

from urnmix.inference.bound_mixture import BoundMixture, ConjugateMixture
from urnmix.inference.mcmc import compiled_logp
from urnmix.inference.mcmc.blocked_gibbs_kernel import run_sweeps
from urnmix.inference.parallel import executor
from urnmix.inference.parallel.progress import ProgressCallback

_MAX_SWEEPS_PER_DRAW = 16
_SWEEPS_PER_AUTOCORRELATION_TIME = 0.75  # draws this far apart have about 60% efficiency
_MONITORED_PARAMETER_COUNT = 100
_CHUNK_COST = 5e7  # the cost of the sweeps between two checks for Ctrl-C


class BlockedChain:
    """One chain of any mixture whose family and mixing distribution have a `draw_conditional`."""

    def __init__(
        self, bound_model: BoundMixture, start: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.bound_model = bound_model
        self.parameters = start.copy()
        self.rng = rng
        self._mixing, self._family = bound_model.mixing, bound_model.family

    def fill_draws(self, draws: np.ndarray, log_densities: np.ndarray, sweep_count: int) -> None:
        """Fill ``draws`` and their ``log_densities``, with ``sweep_count`` sweeps after each."""
        for draw in range(len(draws)):
            draws[draw] = self.parameters
            mixing_part, family_part = self.bound_model.split_parameters(self.parameters)
            log_prior = self._mixing.log_prior(mixing_part, "map")
            log_prior += self._family.log_prior(family_part, "map")
            log_densities[draw] = log_prior + self._run_sweep()
            for _ in range(sweep_count - 1):
                self._run_sweep()

    def _run_sweep(self) -> float:
        """Draw every variable once, and return the log-likelihood before the sweep."""
        bound_model, rng = self.bound_model, self.rng
        state = bound_model.e_step(self.parameters, rows=True)
        counts = bound_model.counts.astype(np.int64)
        label_counts = rng.multinomial(counts, state.responsibilities)
        complete = bound_model.compute_statistics(label_counts / np.maximum(counts, 1)[:, None])
        mixing_part, family_part = bound_model.split_parameters(self.parameters)
        if self._family.samples_concentration:
            grid = bound_model.concentration_grid
            concentration = grid.draw_concentrations(bound_model.family, family_part[None], rng)[0]
            self._family = bound_model.family.with_concentration(concentration)
        self._mixing, mixing_part = self._mixing.draw_conditional(
            complete.label_counts, mixing_part, rng
        )
        family_part = self._family.draw_conditional(
            complete.statistics, complete.sizes, family_part, rng
        )
        self.parameters = np.concatenate([mixing_part, family_part])
        return state.log_likelihood

    def draw_parameters(
        self, draw_count: int, sweep_count: int, advance: ProgressCallback
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ``draw_count`` draws, ``sweep_count`` sweeps apart, and their densities."""
        draws, log_densities = np.empty((draw_count, *self.parameters.shape)), np.empty(draw_count)
        draw_cost = sweep_count * self.bound_model.estimate_blocked_sweep_cost()
        chunk_size = math.ceil(_CHUNK_COST / draw_cost)
        for start in range(0, draw_count, chunk_size):
            executor.check_cancelled()
            chunk = slice(start, start + chunk_size)
            self.fill_draws(draws[chunk], log_densities[chunk], sweep_count)
            advance(len(draws[chunk]))
        return draws, log_densities


class CompiledBlockedChain(BlockedChain):
    """One chain of a conjugate mixture, whose sweeps run in one kernel."""

    def __init__(
        self, bound_model: ConjugateMixture, start: np.ndarray, rng: np.random.Generator
    ) -> None:
        super().__init__(bound_model, start, rng)
        sections = compiled_logp.build_contrast_sections(bound_model.family)
        self._buffer = compiled_logp.pack_model(
            bound_model, start, np.zeros(0, np.int64), np.zeros(0), sections
        )

    def fill_draws(self, draws: np.ndarray, log_densities: np.ndarray, sweep_count: int) -> None:
        """Fill ``draws`` and their ``log_densities``, with ``sweep_count`` sweeps after each."""
        run_sweeps(self._buffer, self.parameters, sweep_count, draws, log_densities, self.rng)


def start_chain(
    bound_model: BoundMixture, start: np.ndarray, rng: np.random.Generator
) -> BlockedChain:
    """Return a chain at the parameters ``start``."""
    if isinstance(bound_model, ConjugateMixture):
        return CompiledBlockedChain(bound_model, start, rng)
    return BlockedChain(bound_model, start, rng)


def estimate_autocorrelation_time(draws: np.ndarray) -> float:
    """Return the median autocorrelation time of the parameters in ``draws`` (draws, size, K).

    The autocorrelations are summed up to the first that is not positive.
    """
    series = draws.reshape(len(draws), -1)
    series = np.exp(
        series[:, :: math.ceil(series.shape[1] / _MONITORED_PARAMETER_COUNT)].clip(max=50)
    )
    spectrum = np.fft.rfft(series - series.mean(0), 2 * len(series), 0)
    autocovariances = np.fft.irfft(np.abs(spectrum) ** 2, axis=0)[: len(series)]
    is_initial = np.minimum.accumulate(autocovariances) > 0
    sums = (autocovariances * is_initial).sum(0) / np.maximum(autocovariances[0], 1e-300)
    return max(float(np.median(2 * sums - 1)), 1.0)


def run_chain(
    bound_model: BoundMixture,
    start: np.ndarray,
    tune: int,
    draws: int,
    rng: np.random.Generator,
    advance: ProgressCallback,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Sample from ``start``; return parameters (draws, size, K) and sampler statistics.

    Tuning measures the autocorrelation, which sets the number of sweeps between two draws.
    """
    chain = start_chain(bound_model, start, rng)
    sweep_count = 1
    for window_length in (tune // 2, tune - tune // 2):
        if window_length:
            window = chain.draw_parameters(window_length, sweep_count, advance)[0]
            sweeps = sweep_count * estimate_autocorrelation_time(window)
            sweep_count = min(
                round(_SWEEPS_PER_AUTOCORRELATION_TIME * sweeps), _MAX_SWEEPS_PER_DRAW
            )
    parameters, log_densities = chain.draw_parameters(draws, sweep_count, advance)
    return parameters, {"lp": log_densities, "n_sweeps": np.full(draws, sweep_count)}
