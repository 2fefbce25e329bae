"""The per-row results of posterior draws: memberships, labels and likelihoods."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any, Literal

import numpy as np

from urnmix.inference.bound_mixture import ConjugateMixture, draw_labels
from urnmix.inference.bound_model import BoundModel, EStepResult
from urnmix.inference.collapsed.conditionals import sample_collapsed_log_likelihoods
from urnmix.inference.em.options import MIN_THREADED_COST
from urnmix.inference.lazy_array import LazyArray
from urnmix.inference.parallel import executor

_BATCH_VALUES = 100_000  # responsibilities or parameters in one batch of draws

# "conditional" is log p(row | parameters), and "integrated" is log p(row | the other labels).
type RowOutput = Literal["memberships", "labels", "conditional", "integrated"]
# Maps a chain and some of its draws to their row log-likelihoods and responsibilities.
type BatchEStep = Callable[[int, Sequence[int]], tuple[np.ndarray, np.ndarray]]


def stack_e_steps(run_e_step: Callable[[int, int], EStepResult]) -> BatchEStep:
    """Return the `BatchEStep` that calls ``run_e_step(chain, draw)`` for each draw."""

    def run_e_steps(chain: int, draws: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        states = [run_e_step(chain, draw) for draw in draws]
        return (
            np.array([state.row_log_likelihoods for state in states]),
            np.array([state.responsibilities for state in states]),
        )

    return run_e_steps


def build_batch_e_step(bound_model: BoundModel, parameters: np.ndarray) -> BatchEStep:
    """Return the `BatchEStep` at ``parameters`` (chain, draw, size, K)."""
    if not bound_model.supports_batches:
        return stack_e_steps(lambda *index: bound_model.e_step(parameters[index], rows=True))

    def run_e_steps(chain: int, draws: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        state = bound_model.e_step(parameters[chain, list(draws)], rows=True)
        return state.row_log_likelihoods, state.responsibilities

    return run_e_steps


@dataclass(frozen=True)
class RowScorer:
    """Computes per-row outputs from the stored draws, each with random numbers of its own.

    Attributes
    ----------
    shape : tuple of int
        The numbers of chains and of stored draws.
    steps : dict
        For each output, the interval between the stored draws that it uses.
    rows : ndarray
        The unique row of each row that gets label draws.
    concentrations : ndarray (chain, draw), optional
        The concentration of the pooled prior, if it was sampled.
    """

    bound_model: BoundModel
    run_e_steps: BatchEStep
    shape: tuple[int, int]
    steps: dict[RowOutput, int]
    rows: np.ndarray
    concentrations: np.ndarray | None
    seed: int

    def compute_outputs(self, names: Sequence[RowOutput]) -> dict[RowOutput, np.ndarray]:
        """Return the outputs ``names`` from one pass over the draws, each with a chain axis."""
        use_threads = self.bound_model.e_step_cost > MIN_THREADED_COST / 20
        results = executor.parallel_map(
            partial(self._score_chain, names), range(self.shape[0]), use_threads
        )
        return {name: np.stack([result.pop(name) for result in results]) for name in names}

    def defer_output(self, name: RowOutput) -> LazyArray:
        """Return an output with the axes (chain, draw, row), which is computed when it is read."""
        draw_count = len(range(0, self.shape[1], self.steps[name]))
        row_count = len(self.rows if name == "labels" else self.bound_model.counts)
        dtype = self._label_dtype if name == "labels" else float
        shape = self.shape[0], draw_count, row_count
        return LazyArray(lambda: self.compute_outputs([name])[name], shape, dtype)

    @property
    def _label_dtype(self) -> np.dtype:
        return np.min_scalar_type(self.bound_model.k)

    def _score_chain(self, names: Sequence[RowOutput], chain: int) -> dict[RowOutput, np.ndarray]:
        bound_model = self.bound_model
        label_rng, integration_rng = np.random.default_rng([self.seed, chain]).spawn(2)
        values_per_draw = max(len(bound_model.counts), bound_model.size) * bound_model.k
        all_draws = range(0, self.shape[1], min(self.steps[name] for name in names))
        parts: dict[RowOutput, list[Any]] = defaultdict(list)
        responsibility_sum = np.zeros((len(bound_model.counts), bound_model.k))
        for batch in batched(all_draws, max(_BATCH_VALUES // values_per_draw, 1)):
            executor.check_cancelled()
            scores, responsibilities = self.run_e_steps(chain, batch)
            draws = np.array(batch)
            for name in names:
                is_used = draws % self.steps[name] == 0
                used = slice(None) if is_used.all() else is_used
                if not is_used.any():
                    continue
                if name == "conditional":
                    parts[name] += list(scores[used])
                elif name == "memberships":
                    responsibility_sum += responsibilities[used].sum(0)
                elif name == "labels":
                    parts[name] += [
                        draw_labels(probabilities, self.rows, label_rng).astype(self._label_dtype)
                        for probabilities in responsibilities[used]
                    ]
                else:
                    parts[name] += list(
                        self._integrate(responsibilities[used], chain, draws[used], integration_rng)
                    )
        memberships = responsibility_sum / len(range(0, self.shape[1], self.steps["memberships"]))
        outputs = {name: np.array(values) for name, values in parts.items()}
        outputs["memberships"] = memberships
        return outputs

    def _integrate(
        self, responsibilities: np.ndarray, chain: int, draws: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        assert isinstance(self.bound_model, ConjugateMixture)
        concentrations = None if self.concentrations is None else self.concentrations[chain, draws]
        return sample_collapsed_log_likelihoods(
            self.bound_model, responsibilities, concentrations, rng
        )
