"""Matplotlib figures, which result classes create in their ``plot`` methods."""
