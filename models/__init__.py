"""The model definitions. Each file has a generative model in PyMC, followed by its M-step."""
