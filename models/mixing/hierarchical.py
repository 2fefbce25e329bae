"""Mixing weights for each group of rows, which vary around shared weights.

::

    u_g ~ Dirichlet(κ, …, κ)        π_g ∝ shared weights × u_g        log κ ~ Uniform

A group's odds of any cluster, rare or common, vary by a factor of about 1 ± 1/√κ. The shared
weights may depend on covariates.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import gammaln, softmax

from urnmix.models.family import SMALLEST, Estimate, log_gamma_draws, pseudo_count
from urnmix.models.mixing.base import MixingDistribution
from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.models.mixing.multinomial_logit import MultinomialLogitMixing
from urnmix.models.model_data import ModelData
from urnmix.models.pymc_builder import declare_dirichlet
from urnmix.models.scale_moves import compute_ridge_mode, run_metropolis

_LOG_LIMITS = math.log(0.1), math.log(100)  # the range of the uniform prior on log κ


@dataclass(frozen=True)
class HierarchicalMixing(MixingDistribution):
    """Group-specific mixing weights.

    The parameters are those of the shared weights, followed by a row of log u for each group.
    Label counts have a row for each cell: a row of the data if there are covariates, and
    otherwise a group. The last group is then the unseen one.

    Attributes
    ----------
    shared : DirichletMixing or MultinomialLogitMixing
        The distribution of the shared weights.
    groups : ndarray (rows,)
        The group of each row. The index ``len(sizes)`` denotes a group unseen in training.
    sizes : ndarray (groups,)
        The number of training rows in each group.
    concentration : float
        κ.
    sampled : bool
        Whether samplers draw κ, with ``concentration`` as its initial value.
    """

    shared: MixingDistribution
    groups: np.ndarray
    sizes: np.ndarray
    concentration: float
    sampled: bool = False

    varies_by_row = True

    def declare_weights(self, k: int, name: str = "weights") -> Any:
        """Declare the hierarchy in the current PyMC model; return the weights (rows, K)."""
        import pymc as pm

        shared_weights = self.shared.declare_weights(k, "shared_weights")
        concentration = self.concentration
        if self.sampled:
            log_concentration = pm.Uniform("log_group_concentration", *_LOG_LIMITS)
            concentration = pm.Deterministic("group_concentration", log_concentration.exp())
        dims = "group", "cluster"
        factor_prior = concentration * np.ones((len(self.sizes), k))
        factors = declare_dirichlet("group_factors", factor_prior, dims)
        has_covariates = self.shared.varies_by_row
        unnormalized = shared_weights * factors[self.groups if has_covariates else slice(None)]
        cell_weights = unnormalized / unnormalized.sum(1, keepdims=True)
        group_weights = cell_weights
        if has_covariates:
            group_weights = pm.math.dot(self._group_mean_matrix.toarray(), cell_weights)
        group_weights = pm.Deterministic("group_weights", group_weights, dims=dims)
        mean_weights = pm.math.dot(self.sizes / self.sizes.sum(), group_weights)
        pm.Deterministic(name, mean_weights, dims="cluster")
        return cell_weights if has_covariates else cell_weights[self.groups]

    def maximize(
        self, label_counts: np.ndarray, current: np.ndarray | None, estimate: Estimate
    ) -> np.ndarray:
        """Update the group factors, and then the shared weights given them.

        u_gk ∝ (rows of group g in cluster k + κ) / (their expected number at u = 1, + Kκ).
        """
        shared_size = self.shared.size
        k = label_counts.shape[1]
        if current is None:
            initial_shared = self.shared.maximize(
                self.shared.aggregate_label_counts(label_counts), None, estimate
            )
            current = np.concatenate([initial_shared, np.full((len(self.sizes), k), -math.log(k))])
            current = self.maximize(label_counts, current, estimate)
        prior_count = pseudo_count(self.concentration, estimate)
        group_counts = self._sum_by_group(label_counts)
        shared_weights = np.exp(self.shared.compute_log_weights(current[:shared_size]))
        cell_factors = np.exp(self._get_cell_log_factors(current))
        normalizers = (shared_weights * cell_factors).sum(1, keepdims=True)
        rates = label_counts.sum(1, keepdims=True) / normalizers
        exposure = self._sum_by_group(rates * shared_weights)
        factors = (group_counts + prior_count + SMALLEST) / (exposure + k * prior_count + SMALLEST)

        if isinstance(self.shared, MultinomialLogitMixing):
            log_factors = self._factor_distribution.normalize_parameters(np.log(factors))
            regression = replace(self.shared, offsets=log_factors[self.groups].T)
            coefficients = regression.maximize(label_counts, current[:shared_size], estimate)
            return np.concatenate([coefficients, log_factors])

        assert isinstance(self.shared, DirichletMixing)
        shared_prior_counts = pseudo_count(self.shared.get_concentrations(k), estimate)
        shared_exposure = rates[:-1, 0] @ factors + shared_prior_counts.sum()
        shared_weights = (group_counts.sum(0) + shared_prior_counts + SMALLEST) / shared_exposure
        scale = compute_ridge_mode(
            shared_prior_counts - len(group_counts) * prior_count,
            shared_prior_counts.sum() * shared_weights,
            k * prior_count * factors.sum(0),
        )
        return self.normalize_parameters(
            np.log(np.vstack([shared_weights * scale, factors / scale]))
        )

    def draw_conditional(
        self, label_counts: np.ndarray, current: np.ndarray, rng: np.random.Generator
    ) -> tuple[Self, np.ndarray]:
        """Draw the shared weights, κ if it is sampled, and the factors, given ``label_counts``.

        The weights are represented as ratios of Gamma variables, with an auxiliary Gamma variable
        for each group's normalizer. Given those, the factors are marginalized in the Metropolis
        steps on the shared weights and on κ.
        """
        assert isinstance(self.shared, DirichletMixing)
        counts = label_counts[:-1]
        group_count, k = counts.shape
        concentration = self.concentration
        shared_prior = self.shared.get_concentrations(k)
        log_shared = current[0] + math.log(rng.gamma(shared_prior.sum()) + SMALLEST)
        log_factor_totals = log_gamma_draws(np.full((group_count, 1), k * concentration), rng)
        factors = np.exp(current[1:] + log_factor_totals)
        normalizers = factors @ np.exp(log_shared) + 1e-300
        rates = (rng.gamma(counts.sum(1)) * concentration / normalizers)[:, None]
        shared_shapes = counts.sum(0) + shared_prior
        factor_shapes = counts + concentration

        def compute_shared_log_density(log_values: np.ndarray) -> np.ndarray:
            values = np.exp(log_values)
            factor_terms = (factor_shapes * np.log(concentration + rates * values)).sum(0)
            return shared_shapes * log_values - values - factor_terms

        shared_information = shared_prior + (concentration * counts / factor_shapes).sum(0)
        log_shared = run_metropolis(compute_shared_log_density, log_shared, shared_information, rng)
        exposure = rates * np.exp(log_shared)
        nonzero_counts = counts[counts > 0]

        def compute_concentration_log_density(log_value: np.ndarray) -> np.ndarray:
            value = math.exp(np.clip(log_value, *_LOG_LIMITS))
            log_rising = gammaln(nonzero_counts + value).sum()
            log_rising -= len(nonzero_counts) * math.lgamma(value)
            rate_terms = counts.size * value * log_value
            rate_terms -= ((counts + value) * np.log(value + exposure)).sum()
            is_in_range = _LOG_LIMITS[0] <= log_value <= _LOG_LIMITS[1]
            return np.where(is_in_range, log_rising + rate_terms, -np.inf)

        if self.sampled:
            information = 0.3 + len(nonzero_counts) * 10 ** rng.uniform(-2, -0.3)
            log_concentration = run_metropolis(
                compute_concentration_log_density, np.log(concentration), information, rng
            )
            concentration = math.exp(log_concentration)
        log_factors = log_gamma_draws(counts + concentration, rng)
        log_factors -= np.log(concentration + exposure)
        parameters = self.normalize_parameters(np.vstack([log_shared, log_factors]))
        return replace(self, concentration=concentration), parameters

    @property
    def size(self) -> int:  # type: ignore[override]
        """The number of rows of the parameter array."""
        return self.shared.size + len(self.sizes)

    @property
    def n_free(self) -> int:
        """The number of free parameters of each cluster other than the reference cluster."""
        return self.size - 1  # the likelihood identifies only the shared weights times the factors

    @property
    def prior(self) -> np.ndarray:  # type: ignore[override]
        """The prior table of the shared weights."""
        return self.shared.prior

    @property
    def conjugate(self) -> bool:  # type: ignore[override]
        """Whether `redraw` applies, which requires Dirichlet-distributed shared weights."""
        return self.shared.conjugate

    def bind_data(self, data: ModelData) -> Self:
        """Return the same hierarchy for the groups and covariates of ``data``."""
        assert data.group_index is not None
        return replace(self, shared=self.shared.bind_data(data), groups=data.group_index)

    @property
    def hyperparameters(self) -> dict[str, float]:
        """κ as ``group_concentration``, if it is sampled."""
        return {"group_concentration": self.concentration} if self.sampled else {}

    @property
    def _factor_distribution(self) -> DirichletMixing:
        return DirichletMixing(self.concentration)

    @cached_property
    def _membership_matrix(self) -> sparse.csr_array:
        """The indicator matrix (groups + 1, rows), whose last row is the unseen group."""
        row_count = len(self.groups)
        shape = len(self.sizes) + 1, row_count
        return sparse.csr_array((np.ones(row_count), (self.groups, np.arange(row_count))), shape)

    @cached_property
    def _group_mean_matrix(self) -> sparse.csr_array:
        """The matrix (groups, rows) that averages over each group. Requires covariates."""
        assert isinstance(self.shared, MultinomialLogitMixing)
        member_counts = self._membership_matrix[:-1] * self.shared.counts
        return sparse.csr_array(member_counts / np.maximum(member_counts.sum(1), 1)[:, None])

    def select_rows(self, row_indices: np.ndarray) -> Self:
        """Return the same hierarchy for the rows at ``row_indices``."""
        shared = self.shared.select_rows(row_indices)
        return replace(self, shared=shared, groups=self.groups[row_indices])

    def with_flat_prior(self) -> Self:
        """Return the hierarchy with a flat prior on the shared weights, and with κ fixed."""
        return replace(self, shared=self.shared.with_flat_prior(), sampled=False)

    def aggregate_label_counts(self, row_label_counts: np.ndarray) -> np.ndarray:
        """Sum the label counts (rows, K) within each cell."""
        if self.shared.varies_by_row:
            return row_label_counts
        return self._membership_matrix @ row_label_counts

    def _sum_by_group(self, cell_values: np.ndarray) -> np.ndarray:
        """Sum ``cell_values`` within each group, and drop the unseen group."""
        if self.shared.varies_by_row:
            return (self._membership_matrix @ cell_values)[:-1]
        return cell_values[:-1]

    def _get_cell_log_factors(self, parameters: np.ndarray) -> np.ndarray:
        """Return log u for each cell, with 0 for the unseen group."""
        log_factors = np.vstack([parameters[self.shared.size :], np.zeros(parameters.shape[1])])
        return log_factors[self.groups] if self.shared.varies_by_row else log_factors

    def _compute_cell_log_weights(self, parameters: np.ndarray) -> np.ndarray:
        logits = self.shared.compute_log_weights(parameters[: self.shared.size])
        logits = logits + self._get_cell_log_factors(parameters)
        logits -= logits.max(1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    def compute_log_weights(self, parameters: np.ndarray) -> np.ndarray:
        """Return the log probabilities of the labels, with shape (rows, K).

        An unseen group gets the shared weights if there are covariates, and otherwise the mean of
        the groups' weights over the training rows.
        """
        cell_log_weights = self._compute_cell_log_weights(parameters)
        if self.shared.varies_by_row:
            return cell_log_weights
        mean_weights = self.sizes @ np.exp(cell_log_weights[:-1]) / self.sizes.sum()
        cell_log_weights[-1] = np.log(mean_weights + 1e-300)
        return cell_log_weights[self.groups]

    def log_prior(self, parameters: np.ndarray, estimate: Estimate) -> float:
        """Return the log prior density of the shared weights and the factors, at fixed κ."""
        shared_part, log_factors = np.split(parameters, [self.shared.size])
        log_density = self.shared.log_prior(shared_part, estimate)
        return log_density + self._factor_distribution.log_prior(log_factors, estimate)

    def gradient(self, parameters: np.ndarray, label_counts: np.ndarray) -> np.ndarray:
        """Return the gradient of the "map" objective with respect to ``parameters``, at fixed κ."""
        shared_part, log_factors = np.split(parameters, [self.shared.size])
        cell_weights = np.exp(self._compute_cell_log_weights(parameters))
        residuals = label_counts - cell_weights * label_counts.sum(1, keepdims=True)
        shared_gradient = self.shared.gradient(
            shared_part, self.shared.aggregate_label_counts(residuals)
        )
        group_residuals = self._sum_by_group(residuals)
        factor_gradient = self._factor_distribution.gradient(log_factors, group_residuals)
        return np.concatenate([shared_gradient, factor_gradient])

    def _evaluate_concentration_grid(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a grid of κ, and the log of each point's term in the integral over κ.

        A term is the prior density of the factors at that κ, divided by the density at
        ``concentration`` and by the number of points.
        """
        log_factors = parameters[self.shared.size :]
        group_count, k = log_factors.shape
        point_count = int(np.clip(7 * math.sqrt(log_factors.size), 48, 1000))
        midpoints = np.arange(point_count) + 0.5
        grid = np.exp(_LOG_LIMITS[0] + np.ptp(_LOG_LIMITS) * midpoints / point_count)
        concentrations = np.append(grid, self.concentration)
        log_normalizers = gammaln(k * concentrations) - k * gammaln(concentrations)
        log_densities = group_count * log_normalizers + concentrations * log_factors.sum()
        return grid, log_densities[:-1] - log_densities[-1] - math.log(point_count)

    def marginalize_hyperparameters(
        self, parameters: np.ndarray
    ) -> tuple[float, np.ndarray | float]:
        """Return what marginalizing κ on a grid adds to `log_prior` and to `gradient`."""
        if not self.sampled:
            return 0.0, 0.0
        grid, log_terms = self._evaluate_concentration_grid(parameters)
        grid_weights = np.exp(log_terms - log_terms.max())
        factors = np.exp(parameters[self.shared.size :])
        mean_shift = grid_weights @ grid / grid_weights.sum() - self.concentration
        gradient = np.zeros(parameters.shape)
        gradient[self.shared.size :] = mean_shift * (1 - factors.shape[1] * factors)
        return log_terms.max() + math.log(grid_weights.sum()), gradient

    def draw_hyperparameters(
        self, draws: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Draw κ, if it is sampled, given each of the parameter arrays in ``draws``."""
        if not self.sampled:
            return {}
        log_terms = np.array([self._evaluate_concentration_grid(draw)[1] for draw in draws])
        # Select a grid interval by the Gumbel-max trick, and then a uniform point within it.
        intervals = (log_terms + rng.gumbel(size=log_terms.shape)).argmax(1)
        positions = intervals + rng.random(len(log_terms))
        log_concentrations = _LOG_LIMITS[0] + np.ptp(_LOG_LIMITS) * positions / log_terms.shape[1]
        return {"group_concentration": np.exp(log_concentrations)}

    def compute_log_determinant(self, parameters: np.ndarray, label_counts: np.ndarray) -> float:
        """Return NaN, because the Laplace approximation is inaccurate for small groups."""
        return math.nan

    def compute_log_jacobian(self, k: int) -> float:
        """Return the sum of the constants of the shared weights and of each group's factors."""
        factor_constant = self._factor_distribution.compute_log_jacobian(k)
        return self.shared.compute_log_jacobian(k) + len(self.sizes) * factor_constant

    def normalize_parameters(self, raw: np.ndarray) -> np.ndarray:
        """Map any real array to valid shared parameters and log factors."""
        shared_part = self.shared.normalize_parameters(raw[: self.shared.size])
        log_factors = self._factor_distribution.normalize_parameters(raw[self.shared.size :])
        return np.concatenate([shared_part, log_factors])

    def get_reference_mask(self, parameters: np.ndarray) -> np.ndarray:
        """Mark the reference entries of the shared parameters and of each group's factors."""
        shared_part, log_factors = np.split(parameters, [self.shared.size])
        shared_mask = self.shared.get_reference_mask(shared_part)
        factor_mask = self._factor_distribution.get_reference_mask(log_factors)
        return np.concatenate([shared_mask, factor_mask])

    def draw_prior(self, k: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the parameters from the prior, under a new draw of κ if it is sampled."""
        concentration = math.exp(rng.uniform(*_LOG_LIMITS)) if self.sampled else self.concentration
        log_factors = DirichletMixing(concentration).draw_log_weights(
            np.zeros((len(self.sizes), k)), rng
        )
        return np.concatenate([self.shared.draw_prior(k, rng), log_factors])

    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return the named variables. ``weights`` is the mean of ``group_weights`` over rows."""
        shared_part, log_factors = np.split(parameters, [self.shared.size], -2)
        shared_variables = self.shared.unpack_parameters(shared_part)
        if self.shared.varies_by_row:
            draws = parameters.reshape(-1, *parameters.shape[-2:])
            cell_weights = (np.exp(self._compute_cell_log_weights(draw)) for draw in draws)
            group_weights = np.array([self._group_mean_matrix @ table for table in cell_weights])
        else:
            group_weights = softmax(shared_part + log_factors, -1)
        group_weights = np.maximum(group_weights.reshape(log_factors.shape), 1e-300)
        return shared_variables | {
            "weights": self.sizes / self.sizes.sum() @ group_weights,
            "shared_weights": shared_variables["weights"],
            "group_factors": np.maximum(np.exp(log_factors), 1e-300),
            "group_weights": group_weights,
        }

    def pack_parameters(self, variables: dict[str, np.ndarray]) -> np.ndarray:
        """Invert `unpack_parameters`."""
        shared_variables = variables | {"weights": variables["shared_weights"]}
        log_factors = np.log(np.maximum(variables["group_factors"], 1e-300))
        return np.concatenate([self.shared.pack_parameters(shared_variables), log_factors], -2)
