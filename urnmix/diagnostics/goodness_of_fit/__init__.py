"""Tests of a latent class model against its contingency table."""
