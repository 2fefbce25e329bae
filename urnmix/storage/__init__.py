"""Saving and loading results, including files from any earlier release."""
