"""The probability of credible intervals, which follows ArviZ's ``stats.ci_prob`` setting."""

import sys


def get_interval_probability() -> float:
    """Return ``stats.ci_prob``, or its default of 0.89 if ArviZ has not been imported."""
    arviz = sys.modules.get("arviz_base")
    return float(arviz.rcParams["stats.ci_prob"]) if arviz else 0.89


def get_interval_quantiles() -> list[float]:
    """Return the lower and upper quantile levels of the equal-tailed interval."""
    probability = get_interval_probability()
    return [round((1 - probability) / 2, 10), round((1 + probability) / 2, 10)]


def format_percent(proportion: float | None = None) -> str:
    """Format ``proportion``, by default the interval probability, as a percentage like "5.5%"."""
    if proportion is None:
        proportion = get_interval_probability()
    return f"{100 * proportion:.4g}%"
