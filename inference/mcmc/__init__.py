"""MCMC: chain initialization, samplers, relabeling and convergence diagnostics."""
