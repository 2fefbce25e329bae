"""The hidden Markov model: a mixture in which each step's label depends on the previous one.

``sequences`` has a row for each unique sequence. For each step, it holds the index of that step's
row in the family's matrix, plus 1.
"""

from bisect import bisect
from typing import Any

import numpy as np
from scipy import sparse

from urnmix.models.mixture import Mixture
from urnmix.models.model_data import ModelData
from urnmix.models.pymc_builder import build_log_likelihoods, declare_clusters, declare_observed


def build_generative_hmm(
    steps: Mixture, sequences: sparse.csr_array, coords: dict[str, Any]
) -> Any:
    """Return the generative PyMC model of ``sequences``, with an explicit state for each step."""
    import pymc as pm

    with pm.Model(coords=coords | {"row": range(sequences.nnz)}) as model:
        initial, transitions = steps.mixing.declare_weights(steps.k)  # see `MarkovMixing`
        labels = _declare_markov_chain("labels", initial, transitions, sequences.indices == 0)
        declare_observed(steps.family, sequences.data - 1, labels, coords)  # as in a mixture
    return model


def _declare_markov_chain(
    name: str, initial: Any, transitions: Any, is_first_step: np.ndarray
) -> Any:
    """Declare the states of the concatenated sequences, which start at ``is_first_step``."""
    import pymc as pm
    import pytensor.tensor as pt

    step_count = len(is_first_step)

    def compute_logp(states: Any, initial: Any, transitions: Any) -> Any:
        transition_probabilities = transitions[pt.roll(states, 1), states]
        return pt.log(pt.where(is_first_step, initial[states], transition_probabilities)).sum()

    def draw_chain(
        initial: np.ndarray,
        transitions: np.ndarray,
        rng: np.random.Generator,
        size: tuple[int, ...] | None = None,
    ) -> np.ndarray:
        return draw_states(np.vstack([initial, transitions]), is_first_step, rng.random(step_count))

    return pm.CustomDist(
        name,
        initial,
        transitions,
        logp=compute_logp,
        random=draw_chain,
        support_point=lambda rv, size, *parameters: pt.zeros(step_count, dtype="int64"),
        signature=f"(k),(k,k)->({step_count})",
        dtype="int64",
        dims="row",
    )


def draw_states(
    probabilities: np.ndarray, is_first_step: np.ndarray, uniforms: np.ndarray
) -> np.ndarray:
    """Draw the state of each step by inverse transform sampling of ``uniforms``.

    ``probabilities`` has the initial distribution π above the K rows of the transition matrix A.
    """
    cumulative = np.cumsum(probabilities[:, :-1], 1).tolist()
    states = [0]
    for is_first, uniform in zip(is_first_step.tolist(), uniforms.tolist()):
        row = 0 if is_first else states[-1] + 1
        states.append(bisect(cumulative[row], uniform))
    return np.array(states[1:], np.int64)


def build_marginalized_hmm(steps: Mixture, data: ModelData, coords: dict[str, Any]) -> Any:
    """Return the PyMC model with its states marginalized by the forward algorithm."""
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

    def run_forward_step(log_emission: Any, predicted: Any, transitions: Any) -> tuple[Any, Any]:
        log_joint = pt.log(predicted) + log_emission
        log_evidence = pt.logsumexp(log_joint, 1)
        return pt.dot(pt.exp(log_joint - log_evidence[:, None]), transitions), log_evidence

    with pm.Model(coords=coords) as model:
        initial, transitions = steps.mixing.declare_weights(steps.k)
        declare_clusters(steps.family, np.arange(1), coords)
        log_likelihoods = build_log_likelihoods(steps.family, model[steps.family.variable])
        # Past its end a sequence emits with probability 1, which does not change its likelihood.
        padded = pt.concatenate([pt.zeros((1, steps.k)), log_likelihoods])
        log_emissions = padded[data.matrix.toarray().T]
        first_prediction = pt.tile(initial, (len(data.counts), 1))
        _, log_evidence = pytensor.scan(
            run_forward_step,
            [log_emissions],
            [first_prediction, None],
            [transitions],
            return_updates=False,
        )
        pm.Potential("likelihood", pt.dot(log_evidence.sum(0), data.counts))
    return model
