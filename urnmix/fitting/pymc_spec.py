"""A user's PyMC model as a function of K and the data, which can be built again on any rows."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import logsumexp

from urnmix.data.dataset import Dataset
from urnmix.errors import InvalidArgumentError, UnsupportedCombinationError
from urnmix.fitting.pymc_inference import fit_pymc_model
from urnmix.fitting.pymc_validation import BoundPyMCModel, bind_pymc_model
from urnmix.inference.assessment.refitting import Predictor, Refitter
from urnmix.inference.bound_model import EStepResult
from urnmix.inference.em.options import EMOptions
from urnmix.inference.mcmc.chains import SamplerOptions
from urnmix.inference.parallel import executor, progress
from urnmix.inference.pymc_backend.graph import Values
from urnmix.inference.pymc_backend.sampling import sample_pymc_graph
from urnmix.specifications.capabilities import Trait
from urnmix.specifications.model import Model, reuse_encoder
from urnmix.specifications.model_frame import ModelFrame
from urnmix.specifications.sequence_frame import SequenceFrame

_LOO_SAMPLER_OPTIONS = SamplerOptions("nuts", 400, 400, 1)


@dataclass(frozen=True, eq=False)
class PyMCSpec:
    """The argument ``pymc_model=``, with the data that its function is called on.

    Attributes
    ----------
    build_model : function
        Takes K and data, and returns a ``pymc.Model``.
    source : object
        The data, in the type that the function receives.
    is_rebuildable : bool
        False for a finished model or a function of K alone, which ignore the data.
    """

    build_model: Callable[[int, Any], Any]
    source: Any
    is_rebuildable: bool
    finished_model: Any = None  # used on the full data, in place of a call to `build_model`

    @classmethod
    def from_argument(cls, pymc_model: Any, source: Any) -> PyMCSpec:
        """Interpret a ``pymc.Model``, a function of K, or a function of K and the data."""
        if hasattr(pymc_model, "named_vars"):
            builder, names = getattr(pymc_model, "urnmix_builder", (None, None))
            if builder is not None and names == tuple(pymc_model.named_vars):
                return cls(builder, source, True, pymc_model)
            return cls(lambda k, data: pymc_model, source, False)
        if isinstance(pymc_model, type) or not callable(pymc_model):
            raise InvalidArgumentError(
                "pymc_model must be a pymc.Model, or a function of (k, data) that returns one, "
                f"not {type(pymc_model).__name__}."
            )
        if _requires_data(pymc_model):
            return cls(pymc_model, source, True)
        return cls(lambda k, data: pymc_model(k), source, False)

    @property
    def traits(self) -> set[str]:
        """The operation and the traits by which the capability table knows this argument."""
        traits: set[str] = {"pymc_model=", Trait.PYMC_MODEL}
        return traits if self.is_rebuildable else traits | {Trait.FIXED_PYMC_MODEL}

    def bind_data(self, model_frame: ModelFrame) -> BoundPyMCModel:
        """Build the model for the K of ``model_frame``, and match it to the frame's rows."""
        model_frame.require_support("pymc_model=")
        pymc_model = self.finished_model
        if pymc_model is None:
            with reuse_encoder(model_frame.encoder if self.is_rebuildable else None):
                pymc_model = self.build_model(model_frame.model.k, self.source)
        bound = bind_pymc_model(model_frame, pymc_model)
        if not self.is_rebuildable:
            return bound
        refitter = PyMCRefitter(bound.bound_model, bound, self, model_frame)
        return replace(bound, model_frame=replace(bound.model_frame, pymc_refitter=refitter))

    def with_source(self, source: Any) -> PyMCSpec:
        """Return the same function with other data."""
        return replace(self, source=source, finished_model=None)


@dataclass(frozen=True, eq=False)
class PyMCRefitter(Refitter):
    """Refits a user's PyMC model by calling their function on the selected rows.

    Attributes
    ----------
    source_frame : ModelFrame
        The frame whose rows are those of ``spec.source``. That of ``bound`` may have expanded them.
    """

    bound: BoundPyMCModel
    spec: PyMCSpec
    source_frame: ModelFrame

    def evaluate_variables(self, variables: Values) -> EStepResult:
        """Return the E-step on these rows, at the values of the model's free ``variables``."""
        graph = self.bound.graph
        for name, example in graph.test_points[0].items():
            if name not in variables or np.shape(variables[name]) != example.shape:
                raise UnsupportedCombinationError(
                    f"The shape of {name!r} in pymc_model depends on the rows, so a fit says "
                    "nothing about other rows. Integrate out any variable by row, and fix the "
                    "levels and groups outside the function."
                )
        free_values = {name: variables[name] for name in graph.test_points[0]}
        return self.bound.run_e_step(graph.add_deterministics(free_values))

    def refit_rows(
        self, counts: np.ndarray, options: EMOptions, rng: np.random.Generator
    ) -> Predictor:
        """Build and fit the model on other ``counts`` of the unique rows."""
        options = replace(options, effort=options.effort._replace(restarts=1))
        with progress.suppress_progress():
            fit = fit_pymc_model(self._bind_counts(counts), options, int(rng.integers(2**31)))

        def predict_rows(other: Refitter) -> EStepResult:
            if self.bound.model_frame.pymc_role == "prior":
                return other.bound_model.e_step(fit.parameters, rows=True)
            assert isinstance(other, PyMCRefitter)
            return other.evaluate_variables(fit.variables)

        return predict_rows

    def score_held_out(self, unique_rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sample without one observation of each of ``unique_rows``; return their log scores."""
        counts = self.bound_model.counts.copy()
        counts[unique_rows] -= 1
        training = self._bind_counts(counts)
        with progress.suppress_progress():
            draws = sample_pymc_graph(
                training.graph, training.bound_model, _LOO_SAMPLER_OPTIONS, rng
            )[0]
        scores = [
            self.evaluate_variables(
                {name: np.asarray(values[0, draw]) for name, values in draws.items()}
            ).row_log_likelihoods[unique_rows]
            for draw in range(draws["components"].shape[1])
        ]
        return logsumexp(scores, 0) - np.log(len(scores))

    def run_refits[Result](
        self, title: str, function: Callable[..., Result], tasks: Iterable[tuple]
    ) -> list[Result]:
        """Run the refits one by one in this process, since PyTensor is not thread-safe."""
        return executor.map_with_progress(title, function, tasks, False, False)

    def bind_new_rows(self, model_frame: ModelFrame, data: Any, dataset: Any) -> ModelFrame:
        """Return ``model_frame`` with the model built on ``data``, which ``dataset`` encodes."""
        source = dataset if isinstance(self.spec.source, Dataset) else data
        model_frame = replace(model_frame, auto_priors=frozenset(), pymc_role="")
        return self._bind_source(model_frame, source).model_frame

    def _bind_counts(self, counts: np.ndarray) -> BoundPyMCModel:
        frequency = self._distribute_counts(counts)
        model_frame = replace(self.source_frame, model=self.bound.model_frame.model)
        model_frame = replace(model_frame, auto_priors=frozenset()).select_rows(frequency)
        source, rows = self.spec.source, np.flatnonzero(frequency)
        if isinstance(source, Dataset) and source.weights is not None:
            return self._bind_source(
                model_frame, replace(source.take(rows), weights=frequency[rows])
            )
        source = _take_rows(source, np.repeat(rows, frequency[rows]))
        return self._bind_source(model_frame.repeat_rows(), source)

    def _bind_source(self, model_frame: ModelFrame, source: Any) -> BoundPyMCModel:
        try:
            return self.spec.with_source(source).bind_data(model_frame)
        except (ValueError, TypeError, IndexError, AssertionError) as error:
            raise UnsupportedCombinationError(
                f"pymc_model could not be built on {len(model_frame.ids):,} other rows ({error}) "
                "Its function must take everything by row from its argument data."
            ) from error

    def _distribute_counts(self, counts: np.ndarray) -> np.ndarray:
        """Return frequencies of the source's rows that add up to ``counts`` by unique row."""
        frequency = self.source_frame.data.frequency
        source_rows = np.repeat(np.arange(len(frequency)), frequency)
        observations = self.bound.model_frame.data.observations
        order = np.argsort(observations, kind="stable")
        sizes = np.bincount(observations, minlength=len(counts))
        # Take each unique row's observations in turn, and start again where `counts` has more.
        unique_rows = np.repeat(np.arange(len(counts)), counts.astype(np.int64))
        ranks = np.arange(len(unique_rows)) - np.searchsorted(unique_rows, unique_rows)
        selected = order[(np.cumsum(sizes) - sizes)[unique_rows] + ranks % sizes[unique_rows]]
        return np.bincount(source_rows[selected], minlength=len(frequency))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, so that a result stays picklable whatever the user's function is."""
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> PyMCRefitter:
        return self


def bind_pymc_argument(
    model: Model, pymc_model: Any, data: Any, weights: Any, covariates: Any
) -> tuple[PyMCSpec, ModelFrame]:
    """Return the specification for ``pymc_model=``, and the frame of the encoded ``data``.

    The user's function receives data of the type that they passed, if that has one entry for each
    row and no separate ``weights`` or ``covariates``. Otherwise it receives a `Dataset`.
    """
    model_frame = model.encode_data(data, weights, covariates)
    spec = PyMCSpec.from_argument(pymc_model, data)
    is_by_row = isinstance(
        data, Dataset | pd.DataFrame | np.ndarray | list | tuple
    ) or sparse.issparse(data)
    is_by_row = is_by_row and _count_rows(data) == len(model_frame.ids)
    if not spec.is_rebuildable or (is_by_row and weights is None and covariates is None):
        return spec, model_frame
    if isinstance(model_frame, SequenceFrame):  # a long table has no entry for each sequence
        return replace(spec, is_rebuildable=False), model_frame
    with warnings.catch_warnings(action="ignore"):  # encode_data has given them
        return replace(spec, source=model.read_data(data, weights, covariates)), model_frame


def _requires_data(function: Callable[..., Any]) -> bool:
    """Return whether ``function`` needs more than K, or names its second parameter data."""
    signature = inspect.signature(function)
    try:
        signature.bind(1)
    except TypeError:
        return True
    return list(signature.parameters)[1:2] == ["data"]


def _count_rows(source: Any) -> int:
    return source.shape[0] if sparse.issparse(source) else len(source)


def _take_rows(source: Any, rows: np.ndarray) -> Any:
    if isinstance(source, Dataset):
        return source.take(rows)
    if isinstance(source, pd.DataFrame):
        return source.iloc[rows]
    if sparse.issparse(source):
        return source.tocsr()[rows]
    if isinstance(source, np.ndarray):
        return source[rows]
    return [source[row] for row in rows]
