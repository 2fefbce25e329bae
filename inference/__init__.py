"""The algorithms that fit a model. None of them branches on the family."""
