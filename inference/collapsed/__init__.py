"""Samplers and searches over the labels of a conjugate mixture, with parameters marginalized."""
