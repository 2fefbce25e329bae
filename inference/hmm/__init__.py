"""Inference for hidden Markov models: rows are sequences, whose labels follow a Markov chain."""

# Imported to register their singledispatch implementations.
from urnmix.inference.hmm import sampling, search, simulation  # noqa: F401
