"""Time polca on a CSV file of answers. Prints the seconds, the log-likelihood and its version."""

import statistics
import sys
import timeit
from functools import partial
from importlib.metadata import version

import polars
from pypolca import fit

answers = polars.read_csv(sys.argv[1])
k, start_count = map(int, sys.argv[2:])
formula = f"cbind({', '.join(answers.columns)}) ~ 1"
run_fit = partial(fit, formula, answers, nclass=k, nrep=start_count, calc_se=False, seed=1)
log_likelihood = run_fit().loglik
print(
    statistics.median(timeit.repeat(run_fit, repeat=3, number=1)), log_likelihood, version("polca")
)
