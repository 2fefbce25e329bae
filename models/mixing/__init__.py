"""The mixing distributions: the prior probabilities of a row's cluster label."""
