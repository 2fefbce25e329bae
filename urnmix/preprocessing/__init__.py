"""Conversion of a dataset to the matrices that a model takes."""
