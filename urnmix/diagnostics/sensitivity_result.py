"""The result of a prior sensitivity analysis."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from urnmix.plots.diagnostics import plot_sensitivity
from urnmix.utils.formatting import Block, Heading, Printable

_MIN_ROBUST_ARI = 0.9


@dataclass(frozen=True, repr=False, eq=False)
class Sensitivity(Printable):
    """Refits under other priors.

    Attributes
    ----------
    table : DataFrame
        For each refit: the ``prior`` changed, its ``factor`` and ``value``, the ``ari`` with the
        original partition, the largest ``weight_shift``, and the ``effective_k``.
    """

    table: pd.DataFrame

    @property
    def robust(self) -> bool:
        """Whether every refit has an ARI of at least 0.9 with the original partition."""
        return bool((self.table["ari"] >= _MIN_ROBUST_ARI).all())

    def build_blocks(self) -> list[Block]:
        """Return the blocks of the printed summary."""
        changed_refits = self.table[self.table["ari"] < _MIN_ROBUST_ARI]
        changes = ", ".join(
            f"{name} × {factor:g}" for name, factor in changed_refits["factor"].items()
        )
        conclusion = f"The partition changes with {changes}. Report the prior with the result."
        if self.robust:
            conclusion = "The partition barely depends on the prior."
        return [Heading("Sensitivity to the prior"), self.table, conclusion]

    def plot(self) -> Any:
        """Plot the agreement with the original partition against each change of prior."""
        return plot_sensitivity(self.table)
