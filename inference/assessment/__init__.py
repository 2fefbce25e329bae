"""Assessment of fits and chains: information criteria, LOO, resampling and predictive checks."""
