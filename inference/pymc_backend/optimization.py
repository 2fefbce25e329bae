"""Optimization of a user's PyMC model, initialized at the modes of the built-in model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.em.options import EMOptions
from urnmix.inference.em.prior_assignment import list_alternative_orders
from urnmix.inference.parallel import executor
from urnmix.inference.pymc_backend.graph import PyMCGraph, Values

_MAX_EM_ITERATIONS = 25  # after these, quasi-Newton steps on the same objective converge faster
_TIE_TOLERANCE = 1e-3  # nats

type Objective = Callable[[np.ndarray], tuple[Any, np.ndarray]]


class NonFiniteDensityError(ValueError):
    """The user's density, or its gradient, is not finite at any initial position."""


def maximize_objective(
    objective: Objective, start: np.ndarray, max_iterations: int, tolerance: float
) -> Optimum:
    """Maximize ``objective`` by L-BFGS. The result's trace holds its value after each step."""
    from scipy.optimize import minimize

    def compute_loss(position: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(all="ignore"):
            value, gradient = objective(position)
        is_finite = np.isfinite(value) and np.isfinite(gradient).all()
        return (-float(value), -gradient) if is_finite else (1e100, np.zeros(len(position)))

    # SciPy passes an OptimizeResult only to a parameter with this name.
    def record_step(intermediate_result: Any) -> None:
        executor.check_cancelled()
        trace.append(-intermediate_result.fun)

    trace = [-compute_loss(start)[0]]
    options = {"maxiter": max_iterations, "ftol": tolerance / 100, "gtol": 1e-7}
    result = minimize(
        compute_loss, start, jac=True, method="L-BFGS-B", callback=record_step, options=options
    )
    return Optimum(result.x, trace, result.status != 1 and trace[-1] > -1e99)


def select_best_run(graph: PyMCGraph, runs: list[Optimum]) -> Optimum:
    """Return the best of ``runs``. Among tied relabelings, prefer descending mixing weights."""
    best_objective = max(run.objective for run in runs)
    if not best_objective > -1e99:
        raise NonFiniteDensityError(
            "The density of pymc_model, or its gradient, is not finite at any start. Replace hard "
            "constraints by transforms, keep probabilities away from 0 and 1, and see "
            "model.debug()."
        )
    tied_runs = [run for run in runs if run.objective > best_objective - _TIE_TOLERANCE]
    if not graph.exchangeability_classes.any() or "weights" not in graph.model.named_vars:
        return max(tied_runs, key=lambda run: run.objective)
    return max(
        tied_runs,
        key=lambda run: tuple(graph.add_deterministics(graph.to_values(run.parameters))["weights"]),
    )


class PositionInitializer:
    """Converts the built-in model's parameters to positions that approximate them in a PyMC model.

    Attributes
    ----------
    shared_names : list of str
        The variables that both models define.
    """

    def __init__(self, graph: PyMCGraph, bound_model: BoundModel) -> None:
        import pytensor.tensor as pt

        self.graph = graph
        self.bound_model = bound_model
        model = graph.model
        example = bound_model.unpack_parameters(bound_model.draw_prior(np.random.default_rng(0)))
        self.shared_names = [name for name in example if name in model.named_vars]
        user_variables = model.replace_rvs_by_values([model[name] for name in self.shared_names])
        targets = [pt.tensor(shape=(None,) * variable.ndim) for variable in user_variables]
        # On this scale, probabilities near 0, precisions and coefficients have similar influence.
        differences = (
            pt.arcsinh(30 * variable) - pt.arcsinh(30 * target)
            for variable, target in zip(user_variables, targets)
        )
        self._negative_distance = graph.compile_value_and_gradient(
            -sum((difference**2).sum() for difference in differences), targets
        )

    def build_initial_positions(
        self, mode: np.ndarray, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Return a position for each assignment of the mode's clusters to non-exchangeable ones."""
        orders = [
            np.arange(self.graph.k),
            *list_alternative_orders(self.graph.exchangeability_classes, rng),
        ]
        permuted_modes = (self.bound_model.permute_clusters(mode, order) for order in orders)
        return [
            self._find_nearest_position(self.bound_model.unpack_parameters(permuted_mode), rng)
            for permuted_mode in permuted_modes
        ]

    def _find_nearest_position(self, variables: Values, rng: np.random.Generator) -> np.ndarray:
        graph = self.graph
        initial_position = graph.origin + graph.optimized_mask * rng.normal(
            0, 0.3, len(graph.origin)
        )
        targets = {name: variables[name] for name in self.shared_names}

        def compute_objective(position: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._negative_distance(position, *targets.values())
            displacement = position - initial_position
            return value - 1e-3 * (displacement**2).sum(), gradient - 2e-3 * displacement

        nearest = maximize_objective(compute_objective, initial_position, 60, 1e-2).parameters
        # Shared variables that are free in the user's model can take the target values exactly.
        with np.errstate(all="ignore"):
            exact = graph.to_position(graph.to_values(nearest) | targets)
        return (
            np.where(graph.optimized_mask, exact, nearest) if np.isfinite(exact).all() else nearest
        )


def build_optimizer(
    graph: PyMCGraph,
    bound_model: BoundModel | None,
    likelihood_terms: Sequence[Any],
    options: EMOptions,
) -> Callable[[np.ndarray], Optimum]:
    """Return a function that optimizes the user's density from an initial position.

    Pass ``bound_model`` if ``likelihood_terms`` equal its likelihood. The function then runs EM,
    with the built-in E-step and a numerical M-step under the user's prior. Otherwise it runs L-BFGS
    on the full density.
    """
    import pytensor.tensor as pt

    model = graph.model
    jacobian = options.estimate == "map"
    stopping_criteria = options.max_iterations, options.tolerance
    if bound_model is None:
        density = graph.compile_value_and_gradient(model.logp(jacobian=jacobian), hot=True)
        return lambda start: maximize_objective(density, start, *stopping_criteria)
    prior = model.logp(
        [term for term in (*model.basic_RVs, *model.potentials) if term not in likelihood_terms],
        jacobian=jacobian,
    )
    weights, clusters = model.replace_rvs_by_values(
        [model["weights"], model[bound_model.family.variable]]
    )
    offset, coefficients = bound_model.family.symbolic_natural(
        {bound_model.family.variable: clusters}
    )
    sizes, statistics = pt.dvector(), pt.dmatrix()
    expected_log_joint = (
        (sizes * (pt.log(weights) + offset)).sum() + (statistics * coefficients).sum() + prior
    )
    compute_expectation = graph.compile_value_and_gradient(
        expected_log_joint, [sizes, statistics], hot=True
    )
    unpack_position = graph.compile_position_function([weights, clusters, prior])

    def e_step(position: np.ndarray) -> tuple[float, Objective]:
        """Return the log posterior at ``position``, and the objective of the M-step."""
        mixing_weights, cluster_values, log_prior = unpack_position(position)
        state = bound_model.e_step(
            np.vstack([np.log(mixing_weights), bound_model.family.pack_variable(cluster_values)])
        )
        return state.log_likelihood + log_prior, lambda candidate: compute_expectation(
            candidate, state.sizes, state.statistics
        )

    def compute_log_posterior(position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log posterior, and its gradient by Fisher's identity."""
        value, lower_bound = e_step(position)
        return value, lower_bound(position)[1]

    def run_em(position: np.ndarray) -> Optimum:
        trace = []
        for _ in range(min(_MAX_EM_ITERATIONS, options.max_iterations)):
            value, lower_bound = e_step(position)
            trace.append(float(value))
            position = maximize_objective(lower_bound, position, 10, 1e-6).parameters
        optimum = maximize_objective(compute_log_posterior, position, *stopping_criteria)
        return optimum._replace(trace=trace + optimum.trace)

    return run_em
