"""k-means on rows of unit length, behind the interface of the probabilistic models."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from urnmix.inference.bound_model import BoundModel, EStepResult, ModelSpec
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.em.multistart import search_optimum
from urnmix.inference.em.optima import SearchResult
from urnmix.inference.em.options import EMOptions
from urnmix.inference.parallel import executor
from urnmix.models.model_data import ModelData

_CHEAP_SIZE = 5_000_000  # entries × K up to which k-means gets as many restarts as EM on items


@dataclass(frozen=True)
class KMeansSpec(ModelSpec):
    """k-means. Its family only describes the rows, and its mixing distribution is unused."""

    uses_tfidf: bool

    def bind_data(self, data: ModelData) -> BoundKMeans:
        """Bind the model to ``data``."""
        family = self.family.rebind(data.matrix)
        return BoundKMeans(self.k, self.mixing, family, data, self.uses_tfidf)


@dataclass(frozen=True)
class BoundKMeans(BoundModel):
    """Parameters have shape (features, K + 1): the centers, and then each feature's weight."""

    uses_tfidf: bool

    @property
    def spec(self) -> KMeansSpec:
        """The same model without its rows."""
        return KMeansSpec(self.k, self.mixing, self.family, self.uses_tfidf)

    def compute_squared_distances(self, parameters: np.ndarray) -> np.ndarray:
        """Return the squared distance from each row to each center, with shape (rows, K)."""
        rows = _normalize_rows(self.data.matrix, parameters[:, -1])
        centers = parameters[:, :-1]
        squared_norms = (np.diff(rows.indptr) > 0)[:, None] + (centers**2).sum(0)
        return np.maximum(squared_norms - 2 * (rows @ centers), 0)

    def e_step(self, parameters: np.ndarray, rows: bool = False) -> EStepResult:
        """Assign each row to its nearest center, and score it by minus the squared distance."""
        distances = self.compute_squared_distances(parameters)
        memberships = np.eye(self.k)[distances.argmin(1)]
        sizes = self.counts @ memberships
        return EStepResult(np.nan, sizes, np.empty(0), sizes[None], -distances.min(1), memberships)

    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return the clusters' proportions of the rows, and the centers scaled to sum to 1."""
        centers = np.maximum(parameters[:, :-1].T, 0) + 1e-300
        sizes = self.e_step(parameters).sizes
        components = centers / centers.sum(1, keepdims=True)
        return {"weights": sizes / sizes.sum(), "components": components}


@search_optimum.register
def _search_centers(
    bound_model: BoundKMeans, options: EMOptions, rng: np.random.Generator, hints: Any = ()
) -> SearchResult:
    """Return the best of several runs of scikit-learn's solver."""
    import sklearn.cluster
    from threadpoolctl import threadpool_limits

    matrix, counts = bound_model.data.matrix, bound_model.counts
    feature_weights = np.ones(matrix.shape[1])
    if bound_model.uses_tfidf:
        feature_weights += np.log((1 + counts.sum()) / (1 + counts @ (matrix > 0)))
    rows = _normalize_rows(matrix, feature_weights)
    k = min(bound_model.k, int(np.count_nonzero(counts)))

    def run_solver(run_rng: np.random.Generator) -> Any:
        seed = int(run_rng.integers(2**31))
        solver = sklearn.cluster.KMeans(k, n_init=1, tol=0, random_state=seed)
        with threadpool_limits(1, "openmp"):  # its sums depend on the number of threads
            return solver.fit(rows, sample_weight=counts)

    effort = options.effort
    run_count = effort.restarts if matrix.nnz * k < _CHEAP_SIZE else effort.searches
    with warnings.catch_warnings(action="ignore"):  # the fit reports empty clusters
        runs = executor.parallel_map(run_solver, rng.spawn(run_count))
    objectives = -np.array([run.inertia_ for run in runs])
    best = runs[objectives.argmax()]
    order = np.argsort(-np.bincount(best.labels_, counts, k), kind="stable")
    # Clusters beyond the number of unique rows repeat the first, and so never get a row.
    centers = best.cluster_centers_[np.append(order, np.full(bound_model.k - k, order[0]))]
    parameters = np.column_stack([centers.T, feature_weights])
    optimum = Optimum(parameters, [objectives.max()], best.n_iter_ < best.max_iter)
    return SearchResult(optimum, objectives)


def _normalize_rows(matrix: sparse.csr_array, feature_weights: np.ndarray) -> sparse.csr_array:
    from sklearn.preprocessing import normalize

    values = matrix.data * feature_weights[matrix.indices]
    weighted = sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)
    return normalize(weighted, copy=False)
