"""Fitting a model again to part of its rows, for cross-validation, stability and the bootstrap."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from urnmix.inference.bound_model import BoundModel, EStepResult
from urnmix.inference.em.multistart import search_optimum
from urnmix.inference.em.options import EMOptions, should_use_threads
from urnmix.inference.parallel import executor, progress

# A fit, as a function that runs its E-step on the rows of any refitter of the same model.
type Predictor = Callable[[Refitter], EStepResult]


@dataclass(frozen=True, eq=False)
class Refitter:
    """Refits a built-in model. A user's PyMC model has a subclass that builds it again."""

    bound_model: BoundModel

    def refit_rows(
        self, counts: np.ndarray, options: EMOptions, rng: np.random.Generator
    ) -> Predictor:
        """Fit the model to other ``counts`` of the rows, by a search that sees no other row."""
        training_data = self.bound_model.data.select_by_count(counts)
        training_model = self.bound_model.spec.bind_data(training_data)
        with progress.suppress_progress():
            parameters = search_optimum(training_model, options, rng).best.parameters

        def predict_rows(other: Refitter) -> EStepResult:
            return other.bound_model.with_structure_of(training_model).e_step(parameters, rows=True)

        return predict_rows

    def run_refits[Result](
        self, title: str, function: Callable[..., Result], tasks: Iterable[tuple]
    ) -> list[Result]:
        """Call ``function``, which refits the model, with each tuple of arguments in ``tasks``."""
        return executor.map_with_progress(
            title, function, tasks, should_use_threads(self.bound_model)
        )
