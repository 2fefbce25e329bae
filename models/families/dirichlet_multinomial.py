"""The Dirichlet-multinomial mixture: a row of cluster k has word probabilities ~ Dirichlet(α_k).

With those probabilities marginalized, a row x of length n has::

    log p(x | α) = log n!/Πx_j! + Σ_j [log Γ(α_j + x_j) − log Γ(α_j)] − [log Γ(A + n) − log Γ(A)]

where A = Σ α_j. The design has one indicator for each (word, count) pair that occurs and one for
each row length, so the E-step is the shared linear kernel and the M-step does not read the rows.
"""

import copy
import math
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import gammaln

from urnmix.kernels import block_arithmetic
from urnmix.kernels.alpha_conditional import update_log_alpha
from urnmix.kernels.log_rising_factorial import (
    MIN_DIRICHLET_PARAMETER,
    compute_log_rising,
    compute_log_rising_derivatives,
)
from urnmix.kernels.row_simulation import draw_counts
from urnmix.models.families.multinomial import Multinomial, count_outcomes_per_third
from urnmix.models.family import (
    SMALLEST,
    Estimate,
    Family,
    build_csr,
    log_gamma_draws,
    pseudo_count,
)
from urnmix.models.priors import as_prior_table, broadcast_by_cluster

# The bounds on log α in EM. At the upper bound, the distribution is effectively a multinomial.
LOG_ALPHA_RANGE = math.log(SMALLEST), math.log(1e6)


class DirichletMultinomial(Family):
    """Overdispersed counts, with α ~ Gamma(prior, rate). The parameters are log α.

    Parameters
    ----------
    prior : float or ndarray (words, 1 or K)
        The shape of the Gamma prior.
    rate : float
        The rate of the Gamma prior.
    keys : ndarray, optional
        The design's columns, as sorted ``word << 32 | count``. The default is the pairs that occur.

    Attributes
    ----------
    pair_counts : ndarray (pairs,)
        The count of each (word, count) pair.
    pair_indptr : ndarray (words + 2,)
        Word w has the pairs ``pair_indptr[w]:pair_indptr[w + 1]``. The row lengths come last.
    """

    variable = "alpha"
    has_conditional = True

    def story(self, rows: np.ndarray, weight_prior: np.ndarray, coords: dict[str, Any]) -> Any:
        """Return the PyMC model of the mixture, with ``rows`` observed."""
        import pymc as pm

        lengths = rows.sum(1)
        with pm.Model(coords=coords) as model:
            weights = pm.Dirichlet("weights", weight_prior, dims="cluster")
            shape = self.declare_prior().T
            alpha = pm.Gamma("alpha", shape, self.rate, dims=("cluster", "feature"))
            self.declare_summaries(alpha)
            labels = pm.Categorical("labels", weights, dims="row")
            pm.DirichletMultinomial(
                "observed", lengths, alpha[labels], observed=rows, dims=("row", "feature")
            )
        return model

    def maximize(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray | None,
        estimate: Estimate,
    ) -> np.ndarray:
        """Return the M-step update, which is one ascent step because there is no closed form.

        If ``current`` is None, take four steps from the smoothed document frequencies.
        """
        if current is not None:
            return self._update_log_alpha(current, statistics, estimate)
        sums_by_word = np.add.reduceat(np.vstack([statistics, sizes]), self.pair_indptr[:-2])
        word_occurs = np.diff(self.pair_indptr)[:-1, None] > 0
        document_counts = sums_by_word[: self.size] * word_occurs
        log_alpha = np.log((document_counts + self.prior) / (sizes + 1))
        for _ in range(4):
            log_alpha = self._update_log_alpha(log_alpha, statistics, estimate)
        return log_alpha

    def _update_log_alpha(
        self, log_alpha: np.ndarray, statistics: np.ndarray, estimate: Estimate
    ) -> np.ndarray:
        """Return ``log_alpha`` after one Newton step on EM's lower bound.

        A cluster whose bound would decrease takes Minka's (2000) fixed-point step instead, which
        never decreases it.
        """
        exponent = pseudo_count(self.prior, estimate)
        rate = 0.0 if estimate == "ml" else self.rate

        def compute_bound(point: np.ndarray) -> np.ndarray:
            log_prior = (exponent * point - rate * np.exp(point)).sum(0)
            return np.einsum("ck,ck->k", statistics, self.natural(point)[1]) + log_prior

        alpha = np.exp(log_alpha)
        derivative, curvature = self._compute_derivatives(alpha, statistics)
        proportions = alpha / alpha.sum(0)
        positive_terms = derivative[:-1] + exponent
        negative_terms = proportions * derivative[-1] + rate * alpha
        gradient = positive_terms - negative_terms

        # The Hessian is diagonal plus rank one, so the Sherman-Morrison formula inverts it.
        diagonal = curvature[:-1] + exponent + np.maximum(-gradient, 0) + 1e-12
        denominator = np.maximum(1 - curvature[-1] * (proportions**2 / diagonal).sum(0), 1e-4)
        coupling = curvature[-1] * (proportions * gradient / diagonal).sum(0) / denominator
        newton_step = np.clip((gradient + proportions * coupling) / diagonal, -2, 2)
        newton_update = np.clip(log_alpha + newton_step, *LOG_ALPHA_RANGE)

        fixed_point_step = np.log((positive_terms + 1e-300) / (negative_terms + 1e-300))
        fixed_point_update = np.clip(log_alpha + fixed_point_step, *LOG_ALPHA_RANGE)
        is_improvement = compute_bound(log_alpha) <= compute_bound(newton_update)
        return np.where(is_improvement, newton_update, fixed_point_update)

    def __init__(
        self,
        matrix: sparse.csr_array,
        prior: ArrayLike,
        rate: float,
        keys: np.ndarray | None = None,
    ) -> None:
        row_count, self.size = matrix.shape
        self.matrix = matrix
        self.rate = rate
        self.bounds = np.array([0, self.size])
        self._set_prior(prior)
        self.lengths, self.constant = block_arithmetic.compute_lengths_and_log_coefficients(
            matrix.indptr, matrix.data
        )
        # A row's length is stored as the count of one extra word, whose α is A.
        row_ends = matrix.indptr[1:]
        words = np.insert(matrix.indices.astype(np.int64), row_ends, self.size)
        counts = np.insert(matrix.data, row_ends, self.lengths)
        pair_keys, columns = np.unique(words << 32 | counts, return_inverse=True)
        if keys is not None:
            columns = np.searchsorted(keys, pair_keys)[columns]
            pair_keys = keys
        self.column_keys = pair_keys
        self._natural_cache: list[tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]] = []
        self.pair_counts = (pair_keys & (2**32 - 1)).astype(float)
        self.pair_indptr = np.searchsorted(pair_keys >> 32, np.arange(self.size + 2))
        indptr = matrix.indptr + np.arange(row_count + 1)
        self.design = build_csr(np.ones(len(columns), np.int32), columns, indptr, len(pair_keys))

    def _set_prior(self, prior: ArrayLike) -> None:
        self.prior = as_prior_table(prior, self.size)
        terms = self.prior * math.log(self.rate) - gammaln(self.prior)
        self._log_normalizer = terms.sum(0).mean()

    def with_prior(self, prior: ArrayLike) -> Self:
        """Return the same rows with ``prior`` as the shape of the Gamma prior."""
        family = copy.copy(self)
        family._set_prior(prior)
        family.pooled = None
        vars(family).pop("_log_count_multinomial", None)  # the cached value has the old prior
        return family

    def rebind(
        self, matrix: sparse.csr_array, keys: np.ndarray | None = None
    ) -> DirichletMultinomial:
        """Return the same family and prior on other rows, optionally with the columns ``keys``."""
        family = DirichletMultinomial(matrix, self.prior, self.rate, keys)
        family.pooled = self.pooled
        return family

    def with_column_keys(self, keys: np.ndarray) -> DirichletMultinomial:
        """Return the same rows with one design column for each (word, count) pair in ``keys``."""
        return self.rebind(self.matrix, keys)

    def find_blank_rows(self) -> np.ndarray:
        """Mark the rows that have no tokens."""
        return self.lengths == 0

    def compute_part_cardinalities(self, counts: np.ndarray) -> np.ndarray:
        """Return the number of possible count vectors for each third of the longest row.

        The tokens of a row are dependent in this family, so only half of them are counted.
        """
        return count_outcomes_per_third(self.lengths[counts > 0].max(initial=0) // 2, self.size)

    @cached_property
    def _log_count_multinomial(self) -> Multinomial:
        log_counts = np.round(np.log2(1.0 + self.matrix.data))
        matrix = build_csr(log_counts, self.matrix.indices, self.matrix.indptr, self.size)
        return Multinomial(matrix, self.prior.mean(1))

    def get_conjugate_surrogate(self) -> Multinomial:
        """Return a multinomial family on the rounded log2(1 + count).

        Under overdispersion, a count carries about as much information as its logarithm would.
        """
        return self._log_count_multinomial

    def natural(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a zero offset and the log rising factorial of each (word, count) pair.

        The last four results are cached, because the M-step evaluates the same parameters as the
        E-steps before and after it.
        """
        for cached_parameters, result in self._natural_cache:
            if np.array_equal(cached_parameters, parameters):
                return result
        alpha_and_total = _append_totals(np.exp(parameters))
        coefficients = compute_log_rising(alpha_and_total, self.pair_indptr, self.pair_counts)
        result = np.zeros(parameters.shape[1]), coefficients
        self._natural_cache = [(parameters.copy(), result), *self._natural_cache[:3]]
        return result

    def get_log_rising_terms(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the ``indptr`` and ``counts`` for `compute_log_rising`, and the prior's rate."""
        return self.pair_indptr, self.pair_counts, self.rate

    def _compute_derivatives(
        self, alpha: np.ndarray, statistics: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return α ∂/∂α and −α² ∂²/∂α² of each word's terms, with the lengths' as a last row."""
        return compute_log_rising_derivatives(
            _append_totals(alpha), self.pair_indptr, self.pair_counts, statistics
        )

    def log_prior(self, parameters: np.ndarray, estimate: Estimate) -> float:
        """Return the Gamma log density."""
        exponent = pseudo_count(self.prior, estimate)
        shape_term = (parameters * exponent).sum()
        constant = parameters.shape[1] * self._log_normalizer
        return shape_term - self.rate * np.exp(parameters).sum() + constant

    def gradient(
        self, parameters: np.ndarray, statistics: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        """Return the gradient of the log posterior with respect to log α."""
        alpha = np.exp(parameters)
        derivative = self._compute_derivatives(alpha, statistics)[0]
        return derivative[:-1] + self.prior - alpha * (derivative[-1] / alpha.sum(0) + self.rate)

    def compute_information(
        self, parameters: np.ndarray, statistics: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the diagonal term of the negative Hessian at a mode, and the log determinant.

        The determinant includes the rank-one term, by the matrix determinant lemma.
        """
        alpha = np.exp(parameters)
        curvature = self._compute_derivatives(alpha, statistics)[1]
        diagonal = curvature[:-1] + self.prior
        rank_one_factor = 1 - curvature[-1] * ((alpha / alpha.sum(0)) ** 2 / diagonal).sum(0)
        log_determinant = np.log(diagonal).sum() + np.log(np.maximum(rank_one_factor, 1e-12)).sum()
        return diagonal, float(log_determinant)

    def draw_conditional(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Take Metropolis-Hastings steps on each α, and then on each cluster's scale."""
        log_alpha = current.T.copy()
        prior = broadcast_by_cluster(self.prior, len(sizes)).copy()
        pairs = self.pair_indptr, self.pair_counts, statistics
        update_log_alpha(log_alpha, prior, float(self.rate), *pairs, rng)
        return log_alpha.T

    def draw_prior(self, k: int, rng: np.random.Generator) -> np.ndarray:
        """Draw log α from the prior."""
        log_alpha = log_gamma_draws(broadcast_by_cluster(self.prior, k).T, rng) - math.log(
            self.rate
        )
        return np.maximum(log_alpha, LOG_ALPHA_RANGE[0])

    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return α / A as ``components`` (..., K, words), and A as ``precision`` (..., K)."""
        alpha = np.maximum(np.exp(parameters), 1e-290).swapaxes(-1, -2)
        precision = alpha.sum(-1)
        return {"components": alpha / precision[..., None], "precision": precision}

    def pack_parameters(self, variables: dict[str, np.ndarray]) -> np.ndarray:
        """Invert `unpack_parameters`."""
        return super().pack_parameters(variables) + np.log(variables["precision"])[..., None, :]

    def pack_variable(self, values: np.ndarray) -> np.ndarray:
        """Return the parameters at the ``values`` (K, words) of the PyMC variable ``alpha``."""
        return np.log(np.maximum(values, 1e-290)).T

    def declare_summaries(self, values: Any) -> None:
        """Declare ``precision`` and ``components`` in PyMC, as functions of α = ``values``."""
        import pymc as pm

        precision = pm.Deterministic("precision", values.sum(1), dims="cluster")
        pm.Deterministic("components", values / precision[:, None], dims=("cluster", "feature"))

    def simulate(
        self, parameters: np.ndarray, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> sparse.csr_array:
        """Draw new rows with the lengths of ``matrix[rows]``."""
        alpha = np.exp(parameters)
        return draw_counts(alpha, self.lengths[rows], labels, rng, alpha.sum(0))

    def symbolic_natural(self, model: Any) -> tuple[Any, Any]:
        """Return `natural` in PyTensor, as a function of ``model["alpha"]``."""
        import pytensor.tensor as pt

        alpha = model["alpha"]
        pair_words = np.repeat(np.arange(self.size + 1), np.diff(self.pair_indptr))
        pair_alpha = pt.concatenate([alpha.T, alpha.sum(1)[None]])[pair_words]
        log_rising = pt.gammaln(pair_alpha + self.pair_counts[:, None]) - pt.gammaln(pair_alpha)
        return 0.0, log_rising * np.where(pair_words < self.size, 1.0, -1.0)[:, None]


def _append_totals(alpha: np.ndarray) -> np.ndarray:
    """Return ``alpha`` with A = Σ α as a last row, bounded below by `MIN_DIRICHLET_PARAMETER`."""
    return np.maximum(np.concatenate((alpha, alpha.sum(0, keepdims=True))), MIN_DIRICHLET_PARAMETER)
