"""Independent implementations against which the package is tested."""
