"""Inference for latent Dirichlet allocation, in which each token has a separate label."""

# Imported to register their singledispatch implementations.
from urnmix.inference.lda import sampling, simulation  # noqa: F401
