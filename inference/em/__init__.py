"""Point estimation: the EM algorithm, and the global search for its best optimum."""

# Imported to register its singledispatch implementation, including in worker processes.
from urnmix.inference.em import group_effects_search  # noqa: F401
