"""Helpers that derive other PyMC models from `Family.story`, so that it is defined only once."""

from typing import Any

import numpy as np
from scipy import sparse

from urnmix.models.families.group_effects import GroupEffects
from urnmix.models.family import Family

MAX_OBSERVED_CELLS = 5_000_000  # the maximum number of cells of a dense observed variable


def declare_dirichlet(name: str, prior: Any, dims: str | tuple[str, ...]) -> Any:
    """Declare a ``pm.Dirichlet`` over the clusters, or the constant 1 for a single cluster."""
    import pymc as pm

    if len(pm.modelcontext(None).coords["cluster"]) == 1:
        return pm.Deterministic(name, prior**0 * pm.math.ones(()), dims=dims)
    return pm.Dirichlet(name, prior, dims=dims)


def declare_clusters(family: Family, rows: np.ndarray, coords: dict[str, Any]) -> Any:
    """Add the family's priors to the current model; return the generative model they came from."""
    import pymc as pm
    from pymc.model.transform.optimization import freeze_dims_and_data

    model = pm.modelcontext(None)
    row_coords = coords | {"row": range(len(rows))}
    # Without a separate root model, the current model would register all of the variables.
    with pm.Model(model=None) as separate_model:
        family.story(family.matrix[rows].toarray(), np.ones(len(coords["cluster"])), row_coords)
    generative_model = freeze_dims_and_data(separate_model)
    for variable in [*generative_model.free_RVs, *generative_model.deterministics]:
        name = variable.name
        dims = generative_model.named_vars_to_dims.get(name)
        if variable in generative_model.deterministics:
            model.deterministics.append(variable)
            model.add_named_variable(variable, dims)
        elif name not in ("weights", "labels"):
            transform = generative_model.rvs_to_transforms[variable]
            model.register_rv(variable, name, dims=dims, default_transform=transform)
    return generative_model


def declare_observed(family: Family, rows: np.ndarray, labels: Any, coords: dict[str, Any]) -> None:
    """Add the family's priors to the current model, and observe its ``rows`` given ``labels``."""
    import pymc as pm
    from pytensor.graph.replace import graph_replace

    generative_model = declare_clusters(family, rows, coords)
    variables = graph_replace(generative_model.observed_RVs, {generative_model["labels"]: labels})
    for original, variable in zip(generative_model.observed_RVs, variables):
        values = generative_model.rvs_to_values[original].eval(mode="FAST_COMPILE")
        dims = generative_model.named_vars_to_dims.get(original.name)
        pm.modelcontext(None).register_rv(variable, original.name, observed=values, dims=dims)


def build_log_likelihoods(
    family: Family, clusters: Any, group_effects: GroupEffects | None = None, factors: Any = None
) -> Any:
    """Return log p(row | cluster) as a PyTensor expression that keeps the design sparse.

    ``clusters`` is the family's `variable`, and ``factors`` is the variable of ``group_effects``.
    """
    from pytensor.sparse import structured_dot

    if group_effects is None:
        offset, coefficients = family.symbolic_natural({family.variable: clusters})
        design = family.design
    else:
        offset, coefficients = 0.0, group_effects.build_symbolic_coefficients(clusters, factors)
        design = group_effects.design
    linear_terms = structured_dot(sparse.csr_matrix(design, dtype=float), coefficients)
    return offset + linear_terms + family.constant[:, None]
