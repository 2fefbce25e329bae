"""All calls to nutpie. Some use its internals, which is why its version has an upper bound."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from urnmix.inference.parallel import executor
from urnmix.inference.parallel.progress import ProgressCallback

# Maps nutpie's names of sampler statistics to the names that are stored.
_STATISTIC_NAMES = {
    "logp": "lp",
    "diverging": "diverging",
    "energy": "energy",
    "n_steps": "n_steps",
}
_MAX_LOW_RANK_PARAMETERS = 200  # up to this many, a low-rank mass matrix is worth its cost

type Density = Callable[[np.ndarray], tuple[float, np.ndarray]]


def compile_pymc_model(model: Any) -> Any:
    """Compile a PyMC model with integer coordinates, since nutpie rejects tuples and dates."""
    import nutpie

    compiled = nutpie.compile_pymc_model(model)
    integer_coords = {name: pd.RangeIndex(len(labels)) for name, labels in compiled.coords.items()}
    return replace(compiled, _coords=integer_coords)


def run_nutpie(
    model: Any,
    dimension: int,
    tune: int,
    draws: int,
    target_accept: float,
    rng: np.random.Generator,
    advance: ProgressCallback,
) -> tuple[Any, dict[str, np.ndarray]]:
    """Run one chain of a compiled PyMC model, and return its posterior group and its statistics."""
    adaptation = _choose_adaptation(dimension)
    trace = _run_sampler(model, tune, draws, target_accept, rng, advance, adaptation=adaptation)
    statistics = {
        stored_name: trace.sample_stats[nutpie_name].values[0]
        for nutpie_name, stored_name in _STATISTIC_NAMES.items()
    }
    return trace.posterior, statistics


def sample_positions(
    model: Any,
    dimension: int,
    tune: int,
    draws: int,
    target_accept: float,
    rng: np.random.Generator,
    advance: ProgressCallback,
    is_whitened: bool,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Run one chain of a wrapped density; return its positions (draws, dimension) and statistics.

    If the density ``is_whitened``, only a diagonal mass matrix is adapted.
    """
    adaptation = "diag" if is_whitened else _choose_adaptation(dimension)
    # The raw trace avoids the construction of a DataTree, which takes as long as a small chain.
    trace = _run_sampler(
        model,
        tune,
        draws,
        target_accept,
        rng,
        advance,
        adaptation=adaptation,
        return_raw_trace=True,
    )
    (values,), (all_statistics,) = trace.get_arrow_trace()
    positions = pyarrow.array(values.column("position")).flatten().to_numpy()
    statistics = {
        stored_name: np.array(pyarrow.array(all_statistics.column(nutpie_name))[-draws:])
        for nutpie_name, stored_name in _STATISTIC_NAMES.items()
    }
    return positions.reshape(-1, dimension)[-draws:], statistics


def _choose_adaptation(dimension: int) -> str:
    return "low_rank" if dimension <= _MAX_LOW_RANK_PARAMETERS else "diag"


def _run_sampler(
    model: Any,
    tune: int,
    draws: int,
    target_accept: float,
    rng: np.random.Generator,
    advance: ProgressCallback,
    **settings: Any,
) -> Any:
    import nutpie

    reported_draws = 0

    def report_progress(chains: list[Any]) -> None:
        nonlocal reported_draws
        advance(chains[0].finished_draws - reported_draws)
        reported_draws = chains[0].finished_draws

    sampler = nutpie.sample(
        model,
        draws=draws,
        tune=tune,
        chains=1,
        cores=1,
        seed=int(rng.integers(2**62)),
        target_accept=target_accept,
        save_warmup=False,
        progress_bar=False,
        progress_callback=report_progress,
        blocking=False,
        **settings,
    )
    return _wait_for_sampler(sampler)


def _wait_for_sampler(sampler: Any) -> Any:
    """Wait for nutpie's thread, and stop it on cancellation or Ctrl-C."""
    try:
        while True:
            executor.check_cancelled()
            with suppress(TimeoutError):
                return sampler.wait(timeout=0.2)
    except CancelledError, KeyboardInterrupt:
        sampler.cancel()
        raise


def wrap_python_density(density: Density, initial_position: np.ndarray) -> Any:
    """Return a nutpie model for a Python function that returns a log density and its gradient."""
    from nutpie.compiled_pyfunc import from_pyfunc

    def evaluate_density(position: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(all="ignore"):  # a diverging trajectory may overflow
            return density(position)

    return from_pyfunc(
        len(initial_position),
        lambda: evaluate_density,
        lambda *seeds: lambda position: {"position": position.copy()},
        [np.dtype(float)],
        [(len(initial_position),)],
        ["position"],
        make_initial_point_fn=lambda seed: initial_position,
    )


def wrap_c_density(
    density: Any, expand_callback: Any, buffer: np.ndarray, initial_position: np.ndarray
) -> Any:
    """Return a nutpie model for two C callbacks, as `nutpie.compile_pymc_model` would.

    Nothing is compiled. ``density`` writes the log density and its gradient, ``expand_callback``
    writes the values to store for a draw, and both receive a pointer to ``buffer``.
    """
    from nutpie.compile_pymc import CompiledPyMCModel

    dimension = len(initial_position)
    return CompiledPyMCModel(
        dims={},
        compiled_logp_func=density,
        compiled_expand_func=expand_callback,
        initial_point_func=lambda seed: initial_position,
        shared_data={},
        shared_var_keys={},
        user_data=buffer,
        n_expanded=dimension,
        shape_info=(["position"], [slice(0, dimension)], [(dimension,)]),
        logp_func=None,
        expand_func=None,
        _n_dim=dimension,
        _shapes={"position": (dimension,)},
        _coords={},
        reparameterized_names=None,
    )
