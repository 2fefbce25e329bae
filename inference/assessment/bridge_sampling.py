"""The evidence p(rows | K) of any mixture, by bridge sampling (Meng and Wong, 1996).

The posterior has one copy of each mode for every labelling of the clusters. The integral is taken
over the parameters that are already aligned with a fixed reference, and multiplied by the number of
labellings. That is exact whether or not the chains switch labels.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.mcmc import relabeling
from urnmix.inference.parallel import executor

MAX_PARAMETERS = 3000  # above this, the draws do not determine a useful proposal
MIN_DRAWS_PER_CHAIN = 20
_MAX_EVALUATIONS = 1000  # of the posterior density at its own draws, and as many at the proposal's
_MAX_OCCUPANCY_DRAWS = 250
_SHAPES = np.geomspace(0.1, 2000, 200)  # of the Gamma variable whose logarithm is a marginal
_MAX_SCORE = 7.0


class Evidence(NamedTuple):
    """An estimate of log p(rows | K), with its Monte Carlo standard error."""

    log_evidence: float
    mcse: float
    occupied_probability: float  # the posterior probability that every cluster has a row


@dataclass(frozen=True)
class _CopulaProposal:
    """A Gaussian copula with log-gamma marginals, which fit skewed log-odds and log rates.

    A coordinate is ``offset + scale × log g`` with g ~ Gamma(shape). ``scale`` may be negative.
    """

    shapes: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray
    eigenvalues: np.ndarray
    eigenvectors: np.ndarray

    @classmethod
    def from_points(cls, points: np.ndarray) -> Self:
        """Match the first three moments of ``points`` (draws, dimension), and their correlation."""
        means, deviations = points.mean(0), points.std(0) + 1e-12
        skewness = (((points - means) / deviations) ** 3).mean(0)
        shape_skewness = special.polygamma(2, _SHAPES) / special.polygamma(1, _SHAPES) ** 1.5
        shapes = np.interp(-np.abs(skewness), shape_skewness, _SHAPES)
        scales = np.where(skewness > 0, -1, 1) * deviations / np.sqrt(special.polygamma(1, shapes))
        offsets = means - scales * special.digamma(shapes)
        scores = _compute_normal_scores(shapes, (points - offsets) / scales)
        eigenvalues, eigenvectors = np.linalg.eigh(scores.T @ scores / len(scores))
        # Eigenvalues within the Marchenko-Pastur limits are sampling noise, and are pooled.
        noise_ratio = math.sqrt(2 * points.shape[1] / len(points))
        is_noise = np.abs(np.sqrt(np.abs(eigenvalues)) - 1) < noise_ratio
        if is_noise.any():
            eigenvalues[is_noise] = eigenvalues[is_noise].mean()
        return cls(shapes, scales, offsets, np.maximum(eigenvalues, 1e-6), eigenvectors)

    def draw_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return ``count`` independent draws."""
        noise = rng.normal(size=(count, len(self.shapes))) * np.sqrt(self.eigenvalues)
        scores = np.clip(noise @ self.eigenvectors.T, -_MAX_SCORE, _MAX_SCORE)
        values = special.gammaincinv(self.shapes, special.ndtr(scores))
        return self.offsets + self.scales * np.log(np.maximum(values, 1e-300))

    def compute_log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each of ``points``."""
        log_values = np.minimum((points - self.offsets) / self.scales, 300)
        marginals = self.shapes * log_values - np.exp(log_values)
        marginals -= special.gammaln(self.shapes) + np.log(np.abs(self.scales))
        scores = _compute_normal_scores(self.shapes, log_values)
        quadratic_form = np.square(scores @ self.eigenvectors) @ (1 / self.eigenvalues - 1)
        return marginals.sum(1) - (quadratic_form + np.log(self.eigenvalues).sum()) / 2


def _compute_normal_scores(shapes: np.ndarray, log_values: np.ndarray) -> np.ndarray:
    probabilities = special.gammainc(shapes, np.exp(np.minimum(log_values, 300)))
    return np.clip(special.ndtri(probabilities), -_MAX_SCORE, _MAX_SCORE)


class _LogOddsCoordinates:
    """The free parameters, each as its difference from the reference entry of its block."""

    def __init__(self, bound_model: BoundMixture, reference: np.ndarray) -> None:
        self.bound_model = bound_model
        self.shape = reference.shape
        is_reference = bound_model.get_reference_mask(reference).ravel()
        self.free_indices = np.flatnonzero(~is_reference)
        # Normalization shifts each block by its own constant, which identifies the blocks. An
        # unconstrained entry is not shifted, and gets the index of an appended 0.
        raw = np.random.default_rng(0).normal(size=self.shape)
        shifts = np.append((raw - bound_model.normalize_parameters(raw.copy())).ravel(), 0)
        candidates = np.append(np.flatnonzero(is_reference & (shifts[:-1] != 0)), reference.size)
        distances = np.abs(shifts[self.free_indices, None] - shifts[candidates])
        self.reference_indices = candidates[distances.argmin(1)]

    def to_points(self, draws: np.ndarray) -> np.ndarray:
        """Return the coordinates (draws, dimension) of parameters (draws, size, K)."""
        entries = np.pad(draws.reshape(len(draws), -1), ((0, 0), (0, 1)))
        return entries[:, self.free_indices] - entries[:, self.reference_indices]

    def to_parameters(self, points: np.ndarray) -> np.ndarray:
        """Invert `to_points`."""
        raw = np.zeros((len(points), math.prod(self.shape)))
        raw[:, self.free_indices] = points
        normalize = self.bound_model.normalize_parameters
        return np.array([normalize(entries.reshape(self.shape)) for entries in raw])


def estimate_evidence(
    bound_model: BoundMixture, draws: np.ndarray, rng: np.random.Generator
) -> Evidence:
    """Return the evidence, from relabelled posterior ``draws`` (chain, draw, size, K).

    The first half of each chain determines the proposal, and the second half enters the estimate.
    """
    chain_count, draw_count = draws.shape[:2]
    half = draw_count // 2
    step = math.ceil(chain_count * half / _MAX_EVALUATIONS)
    fitting_draws = draws[:, :half].reshape(-1, *draws.shape[2:]).copy()
    posterior_draws = draws[:, half::step].reshape(-1, *draws.shape[2:]).copy()
    reference = 2 * (special.logsumexp(fitting_draws / 2, 0) - math.log(len(fitting_draws)))

    def find_orders(parameters: np.ndarray) -> np.ndarray:
        return relabeling.compute_alignment(bound_model, parameters, reference, max_rounds=1)

    for parameters in (fitting_draws, posterior_draws):
        relabeling.permute_draws(bound_model, parameters, find_orders(parameters))
    coordinates = _LogOddsCoordinates(bound_model, reference)
    if not len(coordinates.free_indices):
        return Evidence(float(bound_model.e_step(posterior_draws[0]).log_likelihood), 0.0, 1.0)
    proposal = _CopulaProposal.from_points(coordinates.to_points(fitting_draws))
    points = proposal.draw_points(_MAX_EVALUATIONS, rng)
    with np.errstate(all="ignore"):  # a point far in the proposal's tail may overflow
        proposal_draws = coordinates.to_parameters(np.clip(points, -700, 300))
        is_aligned = (find_orders(proposal_draws) == np.arange(bound_model.k)).all(1)
        proposal_ratios = np.full(len(points), -np.inf)
        proposal_ratios[is_aligned] = _compute_log_joints(bound_model, proposal_draws[is_aligned])
        proposal_ratios -= proposal.compute_log_densities(points)
    posterior_ratios = _compute_log_joints(bound_model, posterior_draws)
    posterior_ratios -= proposal.compute_log_densities(coordinates.to_points(posterior_draws))
    log_integral, mcse = _solve_bridge(
        posterior_ratios.reshape(chain_count, -1), np.fmax(proposal_ratios, -np.inf)
    )
    class_sizes = np.unique(bound_model.exchangeability_classes, return_counts=True)[1]
    log_labelling_count = special.gammaln(class_sizes + 1).sum()
    occupied_probability = _estimate_occupied_probability(bound_model, posterior_draws, rng)
    return Evidence(float(log_integral + log_labelling_count), mcse, occupied_probability)


def _compute_log_joints(bound_model: BoundMixture, draws: np.ndarray) -> np.ndarray:
    """Return log p(rows, parameters) at ``draws``, as a density of the log-odds."""
    values = []
    for parameters in draws:
        executor.check_cancelled()
        values.append(bound_model.compute_log_density(parameters)[0])
    k = bound_model.k
    log_jacobian = bound_model.mixing.compute_log_jacobian(k) + k * bound_model.family.log_jacobian
    return np.array(values) - log_jacobian


def _solve_bridge(posterior_ratios: np.ndarray, proposal_ratios: np.ndarray) -> tuple[float, float]:
    """Return the log normalizing constant and its standard error (Frühwirth-Schnatter, 2004).

    The arguments are log(target / proposal) at the posterior draws (chain, draw), and at the
    proposal's draws.
    """
    from arviz_stats.base import array_stats
    from scipy.optimize import brentq

    def compute_terms(log_integral: float) -> tuple[np.ndarray, np.ndarray]:
        return (
            special.log_expit(log_integral - posterior_ratios),
            special.log_expit(proposal_ratios - log_integral),
        )

    def compute_imbalance(log_integral: float) -> float:
        posterior_mean, proposal_mean = (
            special.logsumexp(terms) - math.log(terms.size) for terms in compute_terms(log_integral)
        )
        return float(posterior_mean - proposal_mean)

    if not np.isfinite(proposal_ratios).any():
        return math.nan, math.nan
    ends = proposal_ratios.max(), np.median(posterior_ratios)
    log_integral = brentq(compute_imbalance, min(ends) - 50, max(ends) + 50)
    posterior_terms, proposal_terms = (
        np.exp(terms - terms.max()) for terms in compute_terms(log_integral)
    )
    ess = np.nan_to_num(array_stats.ess(posterior_terms, method="mean"), nan=1.0)
    relative_variance = posterior_terms.var() / posterior_terms.mean() ** 2 / ess
    relative_variance += proposal_terms.var() / proposal_terms.mean() ** 2 / len(proposal_terms)
    return log_integral, math.sqrt(relative_variance)


def _estimate_occupied_probability(
    bound_model: BoundMixture, draws: np.ndarray, rng: np.random.Generator
) -> float:
    """Return the fraction of label draws, given ``draws``, in which no cluster is empty."""
    counts = np.round(bound_model.counts).astype(np.int64)
    is_occupied = []
    for parameters in draws[:: math.ceil(len(draws) / _MAX_OCCUPANCY_DRAWS)]:
        responsibilities = bound_model.e_step(parameters, rows=True).responsibilities
        if (counts @ responsibilities).min() > 20:  # no cluster is empty, to within 1e-8
            is_occupied.append(1.0)
        else:
            label_counts = rng.multinomial(counts, responsibilities, size=(8, len(counts)))
            is_occupied.append(label_counts.any(1).all(1).mean())
    return float(np.mean(is_occupied))
