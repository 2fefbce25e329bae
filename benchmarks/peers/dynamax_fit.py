"""Time dynamax, in its own environment: EM on weighted unique sequences, compiled once.

Restarts until a log-likelihood is within one nat of the target. Prints the seconds, the best
log-likelihood, the number of starts and dynamax's version.
"""

import sys
import time
from functools import partial
from importlib.metadata import version

import jax
import numpy as np
from dynamax.hidden_markov_model import CategoricalHMM

table = np.load(sys.argv[1])
k = int(sys.argv[2])
target = float(sys.argv[3])
max_starts = int(sys.argv[4])
sequences, counts = np.unique(table, axis=0, return_counts=True)
flat_priors = {f"{part}_concentration": 1 + 1e-6 for part in ("initial_probs", "transition_matrix")}
model = CategoricalHMM(
    k, 1, int(table.max()) + 1, emission_prior_concentration=1 + 1e-6, **flat_priors
)
_, properties = model.initialize(jax.random.key(0))


@jax.jit
def run_iterations(parameters):
    def run_iteration(current, _):
        statistics, scores = jax.vmap(partial(model.e_step, current))(sequences[..., None])
        weighted = jax.tree.map(lambda statistic: (statistic.T * counts).T, statistics)
        return model.m_step(current, properties, weighted, (None,) * 3)[0], counts @ scores

    return jax.lax.scan(run_iteration, parameters, length=20)


def run_em(seed):
    parameters = model.initialize(jax.random.key(seed))[0]
    previous_score = -np.inf
    while True:
        parameters, scores = run_iterations(parameters)
        if not float(scores[-1]) - previous_score > 0.2 or scores[-1] > target - 1:
            return float(scores[-1])
        previous_score = float(scores[-1])


run_em(0)  # compile before timing
start_time = time.perf_counter()
log_likelihoods = []
while len(log_likelihoods) < max_starts and max(log_likelihoods, default=-np.inf) < target - 1:
    log_likelihoods.append(np.nan_to_num(run_em(len(log_likelihoods) + 1), nan=-np.inf))
print(
    time.perf_counter() - start_time, max(log_likelihoods), len(log_likelihoods), version("dynamax")
)
