"""Marks for single tests that trigger a `ConvergenceWarning`, which is otherwise an error."""

import pytest


def _build_filter(message):
    return pytest.mark.filterwarnings(f"ignore:{message}:urnmix.ConvergenceWarning")


ignore_iteration_limit = _build_filter("EM did not converge")
ignore_unidentified = _build_filter("The data do not identify")
ignore_mass_at_max_k = _build_filter(".* of the mass is at max_k")
ignore_short_chains = _build_filter("(Do not trust these draws|Cannot be trusted)")
ignore_multimodality = _build_filter("The chains (disagree|agree, but)")
ignore_pareto_k = _build_filter("The importance weights")
