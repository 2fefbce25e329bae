"""Normal items, as a factor of a product family.

On each item's standardized scale::

    σ²_kj ~ InverseGamma(1, 0.02)        μ_kj ~ Normal(0, 10 σ_kj)

So the fit does not depend on the items' units, and no variance can reach 0.
"""

import math
from types import ModuleType
from typing import Any

import numpy as np
from scipy import sparse

from urnmix.models.families.factor import Factor
from urnmix.models.family import BatchFloat, Estimate

STANDARDIZED_VALUE_OFFSET = (
    2048.0  # added to the standardized values in the matrix, so that -1 can mean missing
)
_VARIANCE_PRIOR_SHAPE = 1.0
_VARIANCE_PRIOR_SCALE = 0.02
_DEFAULT_PRIOR_WEIGHT = 0.01  # κ, in μ ~ Normal(prior mean, σ / √κ)
_MIN_VARIANCE = 1e-4  # the lower bound in EM, without which the likelihood is unbounded


class Normal(Factor):
    """Real-valued items. The parameters are the standardized means, then the log variances.

    Attributes
    ----------
    scales : ndarray (items, 3)
        Each item's center and scale, and the step to which its values were rounded.
    user_prior : ndarray (2, items, 1 or K), optional
        Prior means in the items' units and their weights κ, with NaN for the default: the item's
        center, and κ = 0.01.
    """

    is_integer_valued = False
    supports_batches = True
    has_conditional = True

    def declare_part(self, k: int) -> tuple[Any, dict[str, Any]]:
        """Declare the prior. Return the parameters (size, K) and the named variables."""
        import pymc as pm

        center, scale, _ = self.scales.T
        variances = pm.InverseGamma(
            "standard_variances",
            _VARIANCE_PRIOR_SHAPE,
            _VARIANCE_PRIOR_SCALE,
            shape=(k, len(center)),
        )
        prior_sds = (variances / self.prior_weight.T) ** 0.5
        means = pm.Normal("standard_means", self.prior_mean.T, prior_sds)
        variables = {"components": center + scale * means, "sds": scale * variances**0.5}
        return pm.math.concatenate([means.T, variances.log().T]), variables

    def declare_part_likelihood(
        self, variables: dict[str, Any], labels: Any, rows: np.ndarray
    ) -> None:
        """Declare the values that are not missing as observed, in the items' units."""
        import pymc as pm

        row, item = np.nonzero(rows >= 0)
        center, scale, _ = self.scales.T
        means = variables["components"][labels[row], item]
        sds = variables["sds"][labels[row], item]
        values = (center + scale * (rows - STANDARDIZED_VALUE_OFFSET))[row, item]
        pm.Normal("observed_values", means, sds, observed=values)

    def maximize(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray | None,
        estimate: Estimate,
    ) -> np.ndarray:
        """Return the M-step update, μ = Σ x / (n + κ) and σ² = (Σ x² − μ Σ x + 0.04) / (n + 3).

        The sums include κ pseudo-observations at the prior mean. "ml" omits the prior's terms.
        """
        sums, squares, missing_counts = self._split_by_item(statistics)
        observed_counts = np.maximum(sizes[..., None, :] - missing_counts, 1e-12)
        if estimate == "ml":
            means = sums / observed_counts
            variances = (squares - means * sums) / observed_counts
        else:
            sums, squares = self._add_prior(sums, squares)
            means = sums / (observed_counts + self.prior_weight)
            scatter = squares - means * sums + 2 * _VARIANCE_PRIOR_SCALE
            variances = scatter / (observed_counts + 2 * _get_precision_exponent(estimate))
        return np.concatenate([means, np.log(np.maximum(variances, self._min_variances))], -2)

    def natural(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the offset and the coefficients of x, of x² and of the missing indicator.

        The coefficient of the missing indicator cancels the item's term in the offset.
        """
        return self._compute_natural(parameters, np)

    def build_symbolic_part(self, parameters: Any) -> tuple[Any, Any]:
        """Return `natural` in PyTensor."""
        import pytensor.tensor as pt

        return self._compute_natural(parameters, pt)

    def _compute_natural(self, parameters: Any, array_module: ModuleType) -> tuple[Any, Any]:
        item_count = len(self.scales)
        means = parameters[..., :item_count, :]
        log_variances = parameters[..., item_count:, :]
        precision = array_module.exp(-log_variances)
        log_normalizers = np.log(math.tau * self.scales[:, 1:2] ** 2)
        item_offsets = -(means**2 * precision + log_variances + log_normalizers) / 2
        coefficients = [means * precision, -precision / 2, -item_offsets]
        return item_offsets.sum(-2), array_module.concatenate(coefficients, axis=-2)

    def _split_by_item(self, table: np.ndarray) -> list[np.ndarray]:
        """Split the rows of ``table`` into consecutive parts that have one row for each item."""
        step = len(self.scales)
        return [table[..., start : start + step, :] for start in range(0, table.shape[-2], step)]

    def __init__(
        self, matrix: sparse.csr_array, scales: np.ndarray, user_prior: np.ndarray | None = None
    ) -> None:
        self.matrix = matrix
        self.scales = scales
        self.size = 2 * len(scales)
        self.user_prior = user_prior
        mean, weight = np.full((2, len(scales), 1), np.nan) if user_prior is None else user_prior
        self.prior_mean = np.nan_to_num((mean - scales[:, :1]) / scales[:, 1:2])
        self.prior_weight = np.nan_to_num(weight, nan=_DEFAULT_PRIOR_WEIGHT)
        cells = matrix.toarray()
        values = np.where(cells < 0, 0, cells - STANDARDIZED_VALUE_OFFSET)
        self.design = sparse.csr_array(np.hstack([values, values**2, cells < 0]))
        self.constant = np.zeros(len(cells))
        # Without this bound, a cluster of tied values would have a variance of 0.
        rounding_variances = (scales[:, 2:] / scales[:, 1:2]) ** 2 / 12
        self._min_variances = np.maximum(rounding_variances, _MIN_VARIANCE)

    def rebind(self, matrix: sparse.csr_array) -> Normal:
        """Return the same family and prior on other rows."""
        return Normal(matrix, self.scales, self.user_prior)

    def with_default_prior(self) -> Normal:
        """Return the same rows under the default prior."""
        return Normal(self.matrix, self.scales)

    @property
    def prior_tables(self) -> list[np.ndarray]:
        """The prior means and their weights."""
        return [self.prior_mean, self.prior_weight]

    def _add_prior(self, sums: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Add κ pseudo-observations at the prior mean to Σ x and Σ x²."""
        prior_sums = self.prior_weight * self.prior_mean
        return sums + prior_sums, squares + prior_sums * self.prior_mean

    def project_parameters(self, parameters: np.ndarray) -> np.ndarray:
        """Return ``parameters`` with the variances clipped to the M-step's lower bounds."""
        means, log_variances = self._split_by_item(parameters)
        return np.concatenate([means, np.maximum(log_variances, np.log(self._min_variances))], -2)

    def log_prior(self, parameters: np.ndarray, estimate: Estimate) -> BatchFloat:
        """Return the normal-inverse-gamma log density."""
        means, log_variances = self._split_by_item(parameters)
        scale = _VARIANCE_PRIOR_SCALE + self.prior_weight * (means - self.prior_mean) ** 2 / 2
        kernel = -_get_precision_exponent(estimate) * log_variances - scale * np.exp(-log_variances)
        shape = _VARIANCE_PRIOR_SHAPE
        constant = shape * math.log(_VARIANCE_PRIOR_SCALE) - math.lgamma(shape)
        return (kernel + constant + np.log(self.prior_weight / math.tau) / 2).sum((-2, -1))

    def gradient(
        self, parameters: np.ndarray, statistics: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        """Return the gradient of the log posterior with respect to μ and log σ²."""
        sums, squares, missing_counts = self._split_by_item(statistics)
        means, log_variances = self._split_by_item(parameters)
        observed_counts = sizes - missing_counts
        sums, squares = self._add_prior(sums, squares)
        residual_sums = sums - (observed_counts + self.prior_weight) * means
        precision = np.exp(-log_variances)
        scatter = squares - means * (sums + residual_sums) + 2 * _VARIANCE_PRIOR_SCALE
        exponent = _get_precision_exponent("map")
        log_variance_gradient = (scatter * precision - observed_counts) / 2 - exponent
        return np.concatenate([residual_sums * precision, log_variance_gradient])

    def draw_conditional(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Draw μ and log σ² from their normal-inverse-gamma posterior, given the labels."""
        sums, squares, missing_counts = self._split_by_item(statistics)
        observed_counts = np.maximum(sizes - missing_counts, 0)
        sums, squares = self._add_prior(sums, squares)
        weights = observed_counts + self.prior_weight
        scale = _VARIANCE_PRIOR_SCALE + np.maximum(squares - sums**2 / weights, 0) / 2
        variances = scale / rng.gamma(_VARIANCE_PRIOR_SHAPE + observed_counts / 2)
        means = rng.normal(sums / weights, np.sqrt(variances / weights))
        return np.concatenate([means, np.log(variances)])

    def draw_prior(self, k: int, rng: np.random.Generator) -> np.ndarray:
        """Draw μ and log σ² from the prior."""
        gamma_draws = rng.gamma(_VARIANCE_PRIOR_SHAPE, size=(len(self.scales), k))
        variances = _VARIANCE_PRIOR_SCALE / gamma_draws
        means = rng.normal(self.prior_mean, np.sqrt(variances / self.prior_weight))
        return np.concatenate([means, np.log(variances)])

    def simulate(
        self, parameters: np.ndarray, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> sparse.csr_array:
        """Draw new rows, rounded like the data, with the missing cells of ``matrix[rows]``."""
        means, log_variances = np.split(parameters.T[labels], 2, 1)
        center, scale, step = self.scales.T
        values = center + scale * rng.normal(means, np.exp(log_variances / 2))
        rounded_values = np.round(values / step) * step
        cells = np.maximum((rounded_values - center) / scale + STANDARDIZED_VALUE_OFFSET, 1)
        return sparse.csr_array(np.where(self.matrix[rows].toarray() < 0, -1, cells))

    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return the means as ``components``, and ``sds``, both in the items' units."""
        means, log_variances = np.split(parameters.swapaxes(-1, -2), 2, -1)
        center, scale, _ = self.scales.T
        return {"components": center + scale * means, "sds": scale * np.exp(log_variances / 2)}

    def pack_parameters(self, variables: dict[str, np.ndarray]) -> np.ndarray:
        """Invert `unpack_parameters`."""
        center, scale, _ = self.scales.T
        means = (variables["components"] - center) / scale
        log_variances = 2 * np.log(variables["sds"] / scale)
        return np.concatenate([means, log_variances], -1).swapaxes(-1, -2)

    def compute_part_cardinalities(self, counts: np.ndarray) -> np.ndarray:
        """Return a large number of possible values for each item."""
        return np.full(len(self.scales), 1e6)


def _get_precision_exponent(estimate: Estimate) -> float:
    """Return the exponent of 1 / σ² in the prior density."""
    exponent = _VARIANCE_PRIOR_SHAPE + 0.5
    return exponent + 1 if estimate == "map-simplex" else exponent
