"""Checks of a fitted model: predictive checks, stability and prior sensitivity."""
