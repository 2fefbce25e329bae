"""Parallel execution on threads or a Dask cluster, and progress reporting."""
