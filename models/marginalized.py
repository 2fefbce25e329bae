"""A mixture in PyMC with its labels marginalized, in which a user may replace parts."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from urnmix.models.family import Family, build_csr, evaluate_constant
from urnmix.models.mixture import Mixture
from urnmix.models.model_data import ModelData
from urnmix.models.pymc_builder import build_log_likelihoods, declare_clusters

# A user's function that declares PyMC variables, and returns the weights or the components.
type PartBuilder = Callable[[], Any] | None


class InvalidPartError(ValueError):
    """The user's ``weights`` or ``components`` returned a value that the model cannot use."""


def build_marginalized_mixture(
    mixture: Mixture,
    data: ModelData,
    rows: np.ndarray | None,
    coords: dict[str, Any],
    weights: PartBuilder,
    components: PartBuilder,
) -> Any:
    """Return the PyMC model of ``mixture`` with its labels marginalized.

    It observes the unique rows at the indices ``rows``. If ``rows`` is None, the likelihood is a
    potential on the sparse unique rows instead. ``weights`` and ``components``, unless None,
    declare the user's variables and return them.
    """
    import pymc as pm

    family, group_effects, k = mixture.family, mixture.group_effects, mixture.k
    row_coords = {} if rows is None else {"row": range(len(rows))}
    with pm.Model(coords=coords | row_coords) as model:
        if weights is None:
            mixing_weights = mixture.mixing.declare_weights(k)
            if mixture.mixing.varies_by_row and rows is not None:
                mixing_weights = pm.Deterministic(
                    "row_weights", mixing_weights[rows], dims=("row", "cluster")
                )
        else:
            mixing_weights = _register_user_weights(weights())

        if components is None:
            declare_clusters(family, np.arange(1), coords)
            clusters = model[family.variable]
        else:
            user_value = components()
            has_nodes = isinstance(user_value, tuple)
            if has_nodes and (group_effects is not None or data.known_labels is not None):
                raise InvalidPartError(
                    "components= cannot return quadrature nodes for a model with known labels or "
                    "wording=."
                )
            mixing_weights, clusters = _register_user_clusters(family, mixing_weights, user_value)

        factors = [] if group_effects is None else [group_effects.declare_factors()]
        if rows is not None:
            _declare_observed_rows(mixture, data, rows, mixing_weights, clusters, *factors)
            return model
        log_joint = build_log_likelihoods(family, clusters, group_effects, *factors)
        log_joint += pm.math.log(mixing_weights) + data.compute_label_mask(k)
        pm.Potential("likelihood", pm.math.dot(data.row_weights, pm.math.logsumexp(log_joint, 1)))
    return model


def _ensure_named(name: str, variable: Any, dims: str | tuple[str, ...]) -> Any:
    """Return ``variable`` under ``name``: itself if it has that name, else a Deterministic."""
    import pymc as pm

    return variable if variable.name == name else pm.Deterministic(name, variable, dims=dims)


def _validate_shape(value: Any, name: str, allowed_dims: dict[str, tuple[str | None, ...]]) -> Any:
    """Return a user's variable as a tensor, if its shape matches one of ``allowed_dims``.

    The keys describe the shapes in the error message. A dimension of None may have any length.
    """
    import pymc as pm
    import pytensor.tensor as pt

    value = pt.as_tensor(value)
    coords = pm.modelcontext(None).coords
    shape = np.shape(pm.draw(value, mode="FAST_COMPILE", random_seed=0))
    for dims in allowed_dims.values():
        lengths = [len(coords.get(dim, ())) if dim else size for dim, size in zip(dims, shape)]
        if len(dims) == len(shape) and tuple(lengths) == shape:
            return value
    raise InvalidPartError(
        f"{name}= must return a variable over {' or '.join(allowed_dims)}, not of shape {shape}."
    )


def _register_user_weights(value: Any) -> Any:
    """Validate and name the user's mixing weights, which may vary by row; return them."""
    value = _validate_shape(
        value, "weights", {"(cluster)": ("cluster",), "(row, cluster)": ("row", "cluster")}
    )
    if value.ndim == 1:
        return _ensure_named("weights", value, "cluster")
    value = _ensure_named("row_weights", value, ("row", "cluster"))
    _ensure_named("weights", value.mean(0), "cluster")
    return value


def _register_user_clusters(family: Family, mixing_weights: Any, value: Any) -> tuple[Any, Any]:
    """Validate and name the user's components; return the likelihood's weights and clusters.

    If ``value`` is a tuple of quadrature nodes and their weights, each cluster is expanded to one
    cluster for each node.
    """
    import pytensor.tensor as pt

    dims = "cluster", "feature"
    if not isinstance(value, tuple):
        clusters = _validate_shape(value, "components", {"(cluster, feature)": dims})
        clusters = _ensure_named(family.variable, clusters, dims)
        family.declare_summaries(clusters)
        return mixing_weights, clusters
    nodes = _validate_shape(value[0], "components", {"(node, cluster, feature)": (None, *dims)})
    node_weights = pt.as_tensor(value[1]) / pt.sum(value[1])
    mean_clusters = _ensure_named(family.variable, pt.tensordot(node_weights, nodes, 1), dims)
    family.declare_summaries(mean_clusters)
    joint_weights = node_weights[:, None] * mixing_weights[..., None, :]
    expanded_weights = joint_weights.reshape((*tuple(mixing_weights.shape)[:-1], -1))
    return expanded_weights, nodes.reshape((-1, nodes.shape[2]))


def _declare_observed_rows(
    mixture: Mixture,
    data: ModelData,
    row_indices: np.ndarray,
    mixing_weights: Any,
    clusters: Any,
    *factors: Any,
) -> None:
    """Declare ``observed``, with the lengths and missing cells of the rows ``row_indices``."""
    import pymc as pm

    family, group_effects = mixture.family, mixture.group_effects
    label_mask = None
    if data.known_labels is not None:
        label_mask = np.asarray(data.compute_label_mask(mixture.k))[row_indices]
    column_count = family.matrix.shape[1]
    varies_by_row = mixing_weights.ndim > 1 or label_mask is not None or group_effects is not None

    def compute_logp(value: Any, rows: Any, weights: Any, clusters: Any, *factors: Any) -> Any:
        # The likelihood is built on a sparse matrix of the rows of ``value``. Without group
        # effects, equal rows are evaluated once.
        dense_rows = evaluate_constant(value).reshape(-1, column_count)
        clusters = clusters.reshape(clusters.shape[-2:])
        if group_effects is None:
            unique_rows, index = np.unique(dense_rows, axis=0, return_inverse=True)
            log_likelihoods = build_log_likelihoods(bind_dense_rows(family, unique_rows), clusters)
        else:
            index = np.arange(len(row_indices))
            value_family = bind_dense_rows(family, dense_rows)
            value_effects = group_effects.with_rows(value_family.matrix, row_indices)
            log_likelihoods = build_log_likelihoods(
                value_family, clusters, value_effects, factors[0].ravel()
            )
        if not varies_by_row:
            return pm.math.logsumexp(pm.math.log(weights.ravel()) + log_likelihoods, -1)[index]
        log_joint = pm.math.log(weights) + log_likelihoods[index]
        if label_mask is not None:
            log_joint = log_joint + label_mask
        return pm.math.logsumexp(log_joint, -1)

    def draw_rows(
        rows: np.ndarray,
        weights: np.ndarray,
        clusters: np.ndarray,
        *factors: np.ndarray,
        rng: np.random.Generator,
        size: tuple[int, ...] | None = None,
    ) -> np.ndarray:
        rows = rows.ravel()
        probabilities = np.broadcast_to(weights, (rows.size, weights.shape[-1]))
        labels = rng.multinomial(1, probabilities).argmax(1)
        if data.known_labels is not None:
            labels = np.where(data.known_labels[rows] < 0, labels, data.known_labels[rows])
        parameters = family.pack_variable(clusters.reshape(clusters.shape[-2:]))
        if group_effects is None:
            matrix = family.simulate(parameters, rows, labels, rng)
        else:
            log_factors = np.log(factors[0].ravel())
            matrix = group_effects.simulate(family, (parameters, log_factors), rows, labels, rng)
        return matrix.toarray().astype(np.int64)

    model = pm.modelcontext(None)
    input_signature = ",".join(["()", "(k)", "(k,d)", *("(p)" for _ in factors)])
    pm.CustomDist(
        "observed",
        *(row_indices, mixing_weights, clusters, *factors),
        logp=compute_logp,
        random=draw_rows,
        signature=f"{input_signature}->({column_count})",
        dtype="int64",
        observed=family.matrix[row_indices].toarray(),
        dims=("row", "item" if "item" in model.coords else "feature"),
    )


def bind_dense_rows(family: Family, rows: np.ndarray) -> Family:
    """Return ``family`` rebound to the dense integer matrix ``rows``."""
    matrix = sparse.csr_array(rows)
    return family.rebind(build_csr(matrix.data, matrix.indices, matrix.indptr, rows.shape[1]))
