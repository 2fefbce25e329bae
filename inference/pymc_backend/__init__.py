"""Fitting and sampling a user-defined PyMC model."""
